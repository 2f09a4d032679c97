"""Patching and ablation at edges, over any number of prompts under a memory budget."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.errors import require_known
from iclprobe.trained_models.network.hooks import Key
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Edge
from iclprobe.trained_models.tasks import Batch

from .engine.circuit_run import CircuitRun
from .engine.edge_run import EdgeRun
from .engine.graph import require_positions
from .engine.hooked_run import Source
from .engine.threads import spread
from .engine.trace import MEMORY, chunk_size, chunks, trace
from .engine.wiring import Wiring

ABLATIONS = {
    "resample": "what it carries on an unrelated prompt",
    "mean": "its average over unrelated prompts, position by position",
    "zero": "zero",
}
"""What each ablation replaces an edge's value by."""


def edge_changes(
    model: Model,
    batch: Batch,
    groups: Sequence[Sequence[Edge]],
    source: Batch | Source,
    memory: int = MEMORY,
) -> Float[Tensor, "batch group"]:
    """How the last prediction moves when each group's edges carry values from `source`."""
    return _changes(EdgeRun, model, batch, groups, source, memory)


def circuit_changes(
    model: Model,
    batch: Batch,
    circuits: Sequence[Sequence[Edge]],
    source: Batch | Source,
    memory: int = MEMORY,
) -> Float[Tensor, "batch group"]:
    """How the last prediction moves when the edges outside each circuit carry `source`."""
    return _changes(CircuitRun, model, batch, circuits, source, memory)


def _changes(
    engine: type[EdgeRun] | type[CircuitRun],
    model: Model,
    batch: Batch,
    groups: Sequence[Sequence[Edge]],
    source: Batch | Source,
    memory: int,
) -> Float[Tensor, "batch group"]:
    edges = [edge for group in groups for edge in group]
    wiring = Wiring(model, edges)
    require_positions(edges, batch)
    wired = [wiring.wires(group) for group in groups]

    def moved(chunk: Batch, values: Source) -> Tensor:
        run = engine(wiring, chunk, values)
        # A circuit builds on the one before it, so only patches can run side by side.
        patched = spread(run, wired, model.device) if engine is EdgeRun else map(run, wired)
        predictions = torch.stack([run.prediction, *patched], dim=1).cpu().double()
        return predictions[:, 1:] - predictions[:, :1]

    return torch.cat([moved(*chunk) for chunk in chunks(model, batch, source, memory)])


@torch.no_grad()
def ablated_values(
    model: Model, reference: Batch, kind: str, memory: int = MEMORY
) -> Batch | Source:
    """The source for an ablation. `reference` holds prompts unrelated to those being patched."""
    require_known("ablation", kind, ABLATIONS)
    if kind == "resample":
        return reference
    if kind == "zero":
        return lambda key: torch.zeros((), dtype=model.dtype, device=model.device)
    means: dict[Key, Tensor] = {}
    for chunk in reference.chunks(chunk_size(model, memory)):
        for key, value in trace(model, chunk).nodes.items():
            means[key] = value.sum(dim=0) / len(reference) + means.get(key, 0.0)
    return means.__getitem__
