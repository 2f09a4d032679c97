"""How often a construction applies a hypothesis that its context has already ruled out."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.intervals import proportion
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval

TOLERANCE = 1e-3
"""How far the applied hypothesis may be from a label that it explains."""


@torch.no_grad()
def applied_hypothesis(model: Model, batch: Batch) -> Float[Tensor, "batch example coordinate"]:
    """The weight that each prediction gives each of its inputs, from the retrieving head."""
    task, circuit, network = model.task, model.config.circuit, model.network
    heads = circuit.heads("consistent-set", "prediction") if circuit else ()
    if not isinstance(task, SparseRetrieval) or len(heads) != 1:
        raise InputError(f"{model.name} must declare one consistent-set head; use a construction")
    (layer, head), chunks = heads[0], []
    for chunk in batch.chunks(model.chunk_size):
        resid = network.embed(model.encode(chunk))
        for block in network.blocks[: layer + 1]:
            q, k, v = block.qkv(resid)
            pattern = block.pattern(q, k, network.mask(task.length))
            resid = resid + block.attn_out(pattern @ v)
            resid = resid if model.shape.attn_only else resid + block.mlp(resid)
        rows = pattern[:, head, list(task.readout_positions)].unflatten(-1, (task.examples, -1))
        chunks.append(rows.diagonal(dim1=1, dim2=2).mT[..., : task.m])
    return task.sparsity * torch.cat(chunks).cpu().double()


def inconsistency(
    model: Model, condition: str = "rademacher", prompts: int = 1024, seed: int = 0
) -> pd.DataFrame:
    """By `example`: the prompts whose applied hypothesis contradicts an earlier example.

    The columns are `failures`, `prompts`, their `rate`, and its exact 95% bounds `low` and `high`.
    """
    batch = model.task.sample(prompts, stream(seed, "inconsistency", condition), condition)
    explained = applied_hypothesis(model, batch) @ batch.hidden["x"].mT
    wrong = (explained - batch.targets[:, None]).abs() > TOLERANCE
    counts = wrong.tril(-1).any(dim=-1).sum(dim=0).tolist()
    rows = [
        (example, count, prompts, *proportion(count, prompts))
        for example, count in enumerate(counts)
    ]
    return pd.DataFrame(rows[1:], columns=["example", "failures", "prompts", "rate", "low", "high"])
