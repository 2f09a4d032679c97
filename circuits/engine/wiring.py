"""Interventions at edges.

An edge lets its target read a *gap* on top of the stream: the difference between two versions of
what its source writes. Other readers of the source do not see it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.errors import require_count
from iclprobe.trained_models.base.memory import require_memory
from iclprobe.trained_models.network.forward import Edit, Key, Layer, keeping, keys_of, order_of
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Edge, Site

from . import graph
from .fast import FastRun
from .run import Change, Run, Source, positions_of

MEMORY = 256 * 2**20
"""The default budget for activations, in bytes."""

Gaps = Float[Tensor, "source batch pos model"]
_OUTPUTS = {"q": "z", "k": "z", "v": "z", "mlp_in": "mlp", "resid": "resid"}


class Wire(NamedTuple):
    """An edge between single heads, as indices."""

    source: int
    target: Key
    head: int
    place: int
    """Which of the wiring's position masks it has."""


class Wiring:
    """Some of a model's edges, checked."""

    def __init__(self, model: Model, edges: Iterable[Edge]) -> None:
        model.require_fused()
        self.model, shape = model, model.shape
        singles = {edge: graph.expand(edge, shape) for edge in edges}
        used = {one.source.at(None) for own in singles.values() for one in own}
        self.sources = [site for site in graph.sources(shape) if site in used]
        self.written_at = [_source_key(site) for site in self.sources]
        index = {site: number for number, site in enumerate(self.sources)}
        places = {(edge.source.positions, edge.target.positions): edge for edge in singles}
        self._places, place = list(places.values()), {p: n for n, p in enumerate(places)}
        self._wires = {
            edge: [
                Wire(
                    index[one.source.at(None)],
                    _target_key(one.target, shape.n_layers),
                    one.target.head or 0,
                    place[edge.source.positions, edge.target.positions],
                )
                for one in own
            ]
            for edge, own in singles.items()
        }

    def wires(self, edges: Iterable[Edge]) -> list[Wire]:
        return [wire for edge in edges for wire in self._wires[edge]]

    def masks(self, run: Run) -> list[np.ndarray]:
        """Each place's mask, less the axes along which it is constant: that keeps sums cheap."""

        def mask(edge: Edge) -> np.ndarray:
            where = graph.edge_mask(edge, run.batch).numpy()
            where = where[:1] if (where == where[:1]).all() else where
            return where[:, :1] if (where == where[:, :1]).all() else where

        return run.once(self, lambda: [mask(edge) for edge in self._places])

    def gaps(self, difference: Callable[[Key], Tensor]) -> Gaps:
        """What each source would write of a difference in its output."""
        keys = dict.fromkeys(self.written_at)
        if not keys:
            return torch.empty(0, 0, 0, 0)
        return torch.cat([self._written(key, difference(key)) for key in keys])

    def update(self, gaps: Gaps, key: Key, rows: slice | list[int], difference: Tensor) -> None:
        gaps[self._own(key), :, rows] = self._written(key, difference)

    def edit(self, run: Run, wires: Sequence[Wire], gaps: Callable[[], Gaps]) -> Edit:
        """Lets one target read the gaps of `wires`. Wires that overlap count once."""
        (layer, name), masks = wires[0].target, self.masks(run)
        heads = sorted({wire.head for wire in wires})
        used = sorted({wire.source for wire in wires})
        extent = np.broadcast_shapes(*{masks[wire.place].shape for wire in wires})
        ones = np.zeros((len(heads), len(used), *extent), dtype=bool)
        for wire in wires:
            ones[heads.index(wire.head), bisect_left(used, wire.source)] |= masks[wire.place]
        chosen = slice(used[0], used[-1] + 1) if used[-1] - used[0] < len(used) else used

        def inputs(resid: Tensor, rows: slice | list[int]) -> Tensor:
            """[head, batch, row, model]. As an annotation, that would be built for every edit."""
            weights = resid.new_tensor(ones[..., rows] if extent[1] > 1 else ones)
            own = gaps()[:, :, rows][chosen]
            if len(own) == 1:
                return torch.addcmul(resid, weights[:, 0, ..., None], own)
            return torch.einsum("tsbp,sbpd->tbpd", weights, own).add_(resid)

        def edit(activation: Tensor, at: Layer) -> Tensor:
            if name not in ("q", "k", "v"):
                return inputs(activation, at.rows)[0]
            block = run.network.blocks[layer]
            resid, rows = (
                (at.at_rows(at["resid"]), at.rows) if name == "q" else (at["resid"], at.span)
            )
            fresh = block.heads.each(block.norms["attn"](inputs(resid, rows)), name, heads, rows)
            if fresh.shape == activation.shape:
                return fresh
            activation = activation.clone()
            activation[:, heads, -fresh.shape[2] :] = fresh
            return activation

        return edit

    def _own(self, key: Key) -> slice:
        first = self.written_at.index(key)
        return slice(first, first + self.written_at.count(key))

    def _written(self, key: Key, output: Tensor) -> Tensor:
        """`b_O` is no head's, so it is never patched."""
        if key[1] != "z":
            return output[None]
        heads = [site.head for site in self.sources[self._own(key)]]
        W_O = self.model.network.blocks[key[0]].heads.W_O
        return torch.einsum("bhpk,hkd->hbpd", output[:, heads], W_O[heads])


@dataclass(frozen=True, eq=False)
class Rewire:
    """Each of `edges` carries what it does in `source`."""

    wiring: Wiring
    edges: Sequence[Edge]
    source: Source

    def __call__(self, run: Run) -> Iterator[Change]:
        wiring, wires = self.wiring, self.wiring.wires(self.edges)
        if not wires:
            return
        intact, differs = run.once((wiring, run.values(self.source)), partial(self._gaps, run))
        masks, first = wiring.masks(run), min(order_of(wire.target) for wire in wires)
        # A source downstream of a patch no longer writes what it did, so its gap is taken anew.
        written = {wiring.written_at[wire.source] for wire in wires}
        stale = [key for key in written if order_of(key) > first]
        gaps = cache(intact.clone) if stale else lambda: intact
        for key in stale:
            yield Change(key, partial(self._note, key, gaps, run.value(self.source, key)), ())
        for target, own in by_target(wires).items():
            changed = np.zeros(differs.shape[1], dtype=bool)
            for source, place in {(wire.source, wire.place) for wire in own}:
                changed |= differs[source] & masks[place].any(axis=0)
            yield Change(target, wiring.edit(run, own, gaps), changed.nonzero()[0].tolist())

    def _gaps(self, run: Run) -> tuple[Tensor, np.ndarray]:
        gaps = self.wiring.gaps(lambda key: run.value(self.source, key) - run.activation(key))
        return gaps, gaps.any(dim=-1).any(dim=1).cpu().numpy()

    def _note(
        self, key: Key, gaps: Callable[[], Gaps], values: Tensor, output: Tensor, at: Layer
    ) -> Tensor:
        self.wiring.update(gaps(), key, at.rows, at.cut(values, key[1]) - output)
        return output


class CircuitRun:
    """A run's last prediction when every edge but a few carries what it does in `source`.

    This is `Rewire` from the other side: each input starts as the empty circuit's, and a kept edge
    adds its gap. A source is computed only if the circuit joins it to the readout, and only if its
    inputs differ from those of the circuit before, so similar circuits are best run in a row.
    """

    @torch.no_grad()
    def __init__(self, wiring: Wiring, run: FastRun, source: Source) -> None:
        self.wiring, self.run, self.values = wiring, run, partial(run.value, source)
        shape, outputs = run.model.shape, {(0, "resid"): run.activation((0, "resid"))}

        def replaced(key: Key, output: Tensor, at: Layer) -> Tensor:
            outputs[key] = output
            return self.values(key)

        self.empty: dict[Key, Tensor] = {}
        inputs = [*keys_of(shape, ("resid", "q", "k", "v", "mlp_in")), (run.depth, "resid")]
        edits = {key: partial(replaced, key) for key in keys_of(shape, ("z", "mlp"))}
        run.network.run(self.values((0, "resid")), keeping(inputs, self.empty) | edits)
        self.gaps = wiring.gaps(lambda key: outputs[key] - self.values(key))
        self.made_from: dict[Key, object] = {key: set() for key in outputs}
        self.version = dict.fromkeys(outputs, 0)
        self.has_gap: list[bool] = self.gaps.flatten(1).any(dim=1).tolist()
        self.span = slice(first_difference(run, source, outputs), run.stop)

    @torch.no_grad()
    def __call__(self, wires: Sequence[Wire]) -> Float[Tensor, " batch"]:
        written_at, final = self.wiring.written_at, (self.run.depth, "resid")
        arriving = self.live(wires)
        for key in (key for key in dict.fromkeys(written_at) if key in arriving):
            inputs = {(wire, self.version[written_at[wire.source]]) for wire in arriving[key]}
            if inputs != self.made_from[key]:
                at = self._layer(key[0], arriving[key])
                gap = at[key[1]] - at.cut(self.values(key), key[1])
                self.wiring.update(self.gaps, key, at.rows, gap)
                self.made_from[key], self.version[key] = inputs, self.version[key] + 1
        return self.run.predicted(self._layer(final[0], arriving[final])["resid"])

    def live(self, wires: Sequence[Wire]) -> dict[Key, list[Wire]]:
        """The wires on a path from a gap to the readout, by the output that each leads to."""
        into: dict[tuple[Key, int], list[Wire]] = defaultdict(list)
        for wire in wires:
            layer, name = wire.target
            into[(layer, _OUTPUTS[name]), wire.head].append(wire)
        own = zip(self.wiring.written_at, self.wiring.sources, strict=True)
        nodes = [*((key, site.head or 0) for key, site in own), ((self.run.depth, "resid"), 0)]
        reached = [*self.has_gap, True]
        for index, node in enumerate(nodes):
            into[node] = [wire for wire in into[node] if reached[wire.source]]
            reached[index] |= bool(into[node])
        arriving: dict[Key, list[Wire]] = {}
        joined = {len(nodes) - 1}
        for index, node in reversed(list(enumerate(nodes))):
            if index in joined:
                arriving.setdefault(node[0], []).extend(into[node])
                joined.update(wire.source for wire in into[node])
        return arriving

    def _layer(self, index: int, wires: Sequence[Wire]) -> Layer:
        run = self.run
        edits = {
            target: self.wiring.edit(run, own, lambda: self.gaps)
            for target, own in by_target(wires).items()
        }
        if index == run.depth:
            return Layer(index, run.readout, run.readout, None, edits, self.empty)
        rows = run.readout if index == run.depth - 1 else self.span
        return Layer(index, self.span, rows, run.network.blocks[index], edits, self.empty)


def first_difference(run: FastRun, source: Source, keys: Iterable[Key]) -> int:
    """The position before which `source` agrees with `run` at `keys`, so that nothing can move."""
    start = run.readout.start if run.model.shape.causal else 0
    for key in keys:
        differs = run.value(source, key)[..., :start, :] != run.activation(key)[..., :start, :]
        start = min([start, *positions_of(differs.any(dim=-1))])
    return start


def by_target(wires: Iterable[Wire]) -> Mapping[Key, list[Wire]]:
    arriving = defaultdict(list)
    for wire in wires:
        arriving[wire.target].append(wire)
    return arriving


def chunk_size(model: Model, memory: int, backward: bool = True) -> int:
    """How many prompts fit in `memory`: two runs, the sources' outputs, and a `backward` pass."""
    require_count("memory", memory, 1)
    shape, length = model.shape, model.task.length
    per_head = 6 * shape.d_model * backward + 12 * shape.d_head + 3 * length
    per_layer = 8 * shape.d_model + shape.n_heads * per_head + 2 * shape.mlp_width
    per_token = shape.n_layers * per_layer + 4 * len(graph.sources(shape)) * shape.d_model
    per_prompt = length * (per_token + shape.d_vocab) * model.dtype.itemsize
    if per_prompt > memory and model.device.type == "cpu":
        what = f"a run on one prompt of {length:,} tokens"
        require_memory(per_prompt, what, "use shorter prompts, or a smaller model")
    return max(1, memory // per_prompt)


def _source_key(site: Site) -> Key:
    return (0, "resid") if site.layer is None else (site.layer, site.component)


def _target_key(site: Site, depth: int) -> Key:
    if site.layer is None:
        return depth, "resid"
    return site.layer, "mlp_in" if site.component == "mlp" else site.component
