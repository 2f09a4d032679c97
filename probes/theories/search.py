"""The roles of the paper's two iterative searches: deflation (App. E) and bit search (App. F).

Each search repeats one step in several layers. A role covers all the rounds, since a single
round holds only part of the hypothesis, and the order of the rounds is arbitrary.
"""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval

from ..roles import CausalTest, Role
from .retrieval import own_inputs, rows_that_matter


def _known_at_labels(
    task: SparseRetrieval, batch: Batch
) -> Float[Tensor, "batch example coordinate"]:
    """The posterior after each example. The last one wraps round, but its label is not scored."""
    return task.consistent(batch).roll(-1, dims=1)


def _itself_and_summands(task: SparseRetrieval, batch: Batch) -> Float[Tensor, "batch query key"]:
    itself = rows_that_matter(batch) * torch.eye(task.length)
    return itself + own_inputs(batch, _known_at_labels(task, batch))


def _input_by_bits(task: SparseRetrieval, batch: Batch) -> Float[Tensor, "batch query key"]:
    """A search that tries 1 first, from the top bit down, ends at the highest consistent index."""
    index = ((_known_at_labels(task, batch) > 0) * torch.arange(task.m)).amax(dim=-1)
    bits = index[..., None] >> torch.arange(max(1, (task.m - 1).bit_length())) & 1
    ones = bits.double().mean(dim=-1).gather(1, batch.example_of)[..., None]
    itself = torch.eye(task.length)
    return rows_that_matter(batch) * (ones * itself.roll(-1, dims=1) + (1 - ones) * itself)


def deflation(task: SparseRetrieval) -> Role:
    return Role(
        "deflation",
        "labels",
        "a label attends evenly to itself and to the inputs of the hypothesis, to subtract them",
        "Lemma 8",
        weights=partial(_itself_and_summands, task),
        test=CausalTest("relabel", "z", "context-labels"),
        depends_on="content",
    )


def bit_search(task: SparseRetrieval) -> Role:
    return Role(
        "bit-search",
        "labels",
        "a label attends to its input for each bit of the index that is 1, and to itself for a 0",
        "Lemma 12",
        weights=partial(_input_by_bits, task),
        test=CausalTest("move", "pattern", "context-labels"),
        depends_on="content",
    )
