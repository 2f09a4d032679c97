"""Edges as indices and masks, ready for a forward pass."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Edge
from iclprobe.trained_models.tasks import Batch

from . import graph


class Wire(NamedTuple):
    source: int
    stage: int
    slot: int
    place: int
    """Which of the wiring's position masks it has."""


@dataclass(frozen=True)
class Junction:
    """The wires into one stage."""

    slots: list[int]
    sources: slice
    weights: Tensor
    """Ones and zeros, [slot, source, batch or 1, pos or 1]."""

    def inputs(
        self,
        resid: Float[Tensor, "batch rows model"],
        gaps: Float[Tensor, "source batch pos model"],
    ) -> Float[Tensor, "slot batch rows model"]:
        """The last few rows of the stream as each slot reads it: plus the gaps wired to it."""
        rows = resid.shape[1]
        weights, gaps = self.weights[..., -rows:], gaps[self.sources, :, -rows:]
        if len(gaps) == 1:
            return torch.addcmul(resid, weights[:, 0, ..., None], gaps)
        return torch.einsum("tsbp,sbpd->tbpd", weights, gaps).add_(resid)


class Wiring:
    """Some of a model's edges, checked.

    Positions are taken in `order`, with the readout last, so that the rows to recompute are always
    the last few. Causal attention cannot see those after it; bidirectional ignores their order.
    """

    def __init__(self, model: Model, edges: Iterable[Edge]) -> None:
        self.model, shape, readout = model, model.shape, model.task.readout_positions[-1]
        later = [] if shape.causal else range(readout + 1, model.task.length)
        self.order = [*range(readout), *later, readout]
        index = {site: number for number, site in enumerate(graph.sources(shape))}
        self.stage_of = [graph.stage(site, shape) for site in index]
        self._places: dict[object, tuple[int, Edge]] = {}
        self._wires: dict[Edge, list[Wire]] = {}
        for edge in dict.fromkeys(edges):
            positions = edge.source.positions, edge.target.positions
            place, _ = self._places.setdefault(positions, (len(self._places), edge))
            self._wires[edge] = [
                Wire(
                    index[one.source.at(None)],
                    graph.stage(one.target, shape),
                    graph.slot(one.target, shape),
                    place,
                )
                for one in graph.expand(edge, shape)
            ]

    def wires(self, edges: Iterable[Edge]) -> list[Wire]:
        return [wire for edge in edges for wire in self._wires[edge]]

    def writers(self, stage: int) -> slice:
        """The sources that a stage computes."""
        first = self.stage_of.index(stage)
        return slice(first, first + self.stage_of.count(stage))

    def masks(self, batch: Batch) -> list[np.ndarray]:
        """Each place's mask, less the axes along which it is constant: that keeps sums cheap."""
        masks = []
        for _, edge in self._places.values():
            mask = graph.edge_mask(edge, batch)[:, self.order].numpy()
            mask = mask[:1] if (mask == mask[:1]).all() else mask
            masks.append(mask[:, :1] if (mask == mask[:, :1]).all() else mask)
        return masks

    def junction(self, wires: Sequence[Wire], masks: Sequence[np.ndarray]) -> Junction:
        """Wires that overlap count once."""
        slots = sorted({wire.slot for wire in wires})
        low, high = min(wires).source, max(wires).source + 1
        extent = np.broadcast_shapes(*{masks[wire.place].shape for wire in wires})
        weights = np.zeros((len(slots), high - low, *extent), dtype=bool)
        for wire in wires:
            weights[slots.index(wire.slot), wire.source - low] |= masks[wire.place]
        on_device = torch.tensor(weights, dtype=self.model.dtype, device=self.model.device)
        return Junction(slots, slice(low, high), on_device)


def by_stage(wires: Iterable[Wire]) -> dict[int, list[Wire]]:
    arriving = defaultdict(list)
    for wire in wires:
        arriving[wire.stage].append(wire)
    return dict(arriving)
