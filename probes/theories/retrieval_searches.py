"""What deflation and bit search (Abernethy et al. 2023, App. E and F) hold after each round.

Where inputs repeat a value, the coordinates that deflation picks need not be the hypothesis, nor
even consistent with the context. So no variable of the task describes a head that follows them.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.tasks import Batch, Task
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval, VectorRetrieval

from .retrieval import index_bits, own_inputs

_MAX_ROUNDS = 8
_TIE = 1e-9

ByCoordinate = Float[Tensor, "batch example coordinate"]


def deflation_rounds(batch: Batch) -> Iterator[tuple[ByCoordinate, ByCoordinate]]:
    """At each label: how often each input's value is left in it, and then the picks so far.

    Each example votes for its best matches, and the earliest coordinate with most votes is picked.
    """
    x, hypothesis = batch.hidden["x"], batch.hidden["hypothesis"][:, None]
    alike, picked = (x[..., None] == x[..., None, :]).double(), torch.zeros_like(x)
    while True:
        left = (alike @ (hypothesis - picked)[..., None])[..., 0]
        votes = F.normalize(_best(left, picked).double(), p=1, dim=-1).cumsum(dim=1)
        picked = picked + F.one_hot(_best(votes, picked).byte().argmax(dim=-1), x.shape[-1])
        yield left, picked


def _best(scores: ByCoordinate, picked: ByCoordinate) -> Tensor:
    scores = scores.masked_fill(picked > 0, -torch.inf)
    return scores >= scores.amax(dim=-1, keepdim=True) - _TIE


def search_quantities(task: Task, batch: Batch) -> dict[str, Float[Tensor, "batch query key"]]:
    if isinstance(task, VectorRetrieval):
        return _of_bit_search(task, batch) if task.sparsity == 1 else {}
    if isinstance(task, SparseRetrieval) and task.sparsity > 1:
        return _of_deflation(batch, min(task.sparsity, _MAX_ROUNDS))
    return {}


def _of_bit_search(task: VectorRetrieval, batch: Batch) -> dict[str, Tensor]:
    """Of the highest consistent index, at a label's own input."""
    own_input = batch.mask("labels")[..., None] * torch.eye(task.length).roll(-1, dims=1)
    bits = index_bits(task, batch).take_along_dim(batch.example_of[..., None], dim=1)
    return {
        f"index bit at place {place}": own_input * bit[..., None]
        for place, bit in enumerate(bits.unbind(dim=-1))
    }


def _of_deflation(batch: Batch, count: int) -> dict[str, Tensor]:
    """Over a token's own inputs. An input has what the label before it had."""
    found, is_label = {}, batch.mask("labels")[..., None]
    for number, (left, picked) in zip(range(1, count + 1), deflation_rounds(batch), strict=False):
        now, before = (own_inputs(batch, own) for own in (picked, picked.roll(1, dims=1)))
        found[f"deflated match at round {number}"] = own_inputs(batch, left) * is_label
        found[f"weight in deflation's set at round {number}"] = now.where(is_label, before)
    return found
