"""The forward pass, with all that no edit touches handed to `native.c`. It has no gradients."""

import ctypes
from collections.abc import Iterable
from typing import Any

from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.network.forward import (
    NOTHING,
    Block,
    Cache,
    Edits,
    Key,
    Layer,
    Network,
)
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.parts import Rows

from .kernel import Kernel, Taps, by_prompt
from .wide import cheapest, is_wide

_OF_HEADS = ("q", "k", "v", "pattern", "z")


class Accelerator(Network):
    """A `past` must be what its own `read` gave."""

    def __init__(self, model: Model, library: ctypes.CDLL) -> None:
        vars(self).update(vars(model.network))
        self.plain, self.has_run = model.network, False
        self.blocks = [_NativeBlock(block, self) for block in model.network.blocks]
        # Where nothing is read or edited, a wide head's memory is the normed stream itself.
        self.exact, self.cheap = (Kernel(own, library) for own in (model.network, cheapest(model)))
        self.cheap_memory = "normed" if is_wide(model) else "memory"

    def padded(self, cells: Bool[Tensor, "batch pos"] | None) -> Any:
        return self if cells is None else self.plain.padded(cells)

    def run(
        self,
        resid: Float[Tensor, "... pos model"],
        edits: Edits = NOTHING,
        *,
        layers: range | None = None,
        start: int = 0,
        rows: Rows | None = None,
        past: Cache = NOTHING,
        known: Cache = NOTHING,
    ) -> Float[Tensor, "... row model"]:
        layers = range(len(self.blocks)) if layers is None else layers
        if edits or known or not layers:
            return super().run(
                resid, edits, layers=layers, start=start, rows=rows, past=past, known=known
            )
        span = slice(start, start + resid.shape[1])
        if isinstance(rows, list):
            return self.run(resid, layers=layers, start=start, past=past)[:, rows]
        taps = [self.recalled(past, at, start, self.cheap_memory) for at in layers]
        return self.leaving(self.cheap, resid, layers.start, start, rows or span, taps)

    def read(self, features: Float[Tensor, "batch pos feature"], keys: Iterable[Key]) -> Cache:
        """Every activation, whichever are asked for."""
        resid, width = self.embed(features), self.shape.d_model
        span, streams = slice(0, resid.shape[1]), ["normed", "out"]
        streams += [] if self.shape.attn_only else ["mlp_in", "mlp"]
        taps = [
            self.blank_heads(resid, span, span.stop)
            | {name: resid.new_empty(len(resid), span.stop, width) for name in streams}
            for _ in self.blocks
        ]
        self.exact.run(resid, 0, 0, span, taps)
        self.has_run, cache = True, {(0, "resid"): resid}
        for layer, own in enumerate(taps):
            cache[layer + 1, "resid"] = own.pop("out")
            cache |= {(layer, name): x for name, x in (own | self.by_head(own)).items()}
        return cache

    def leaving(
        self, kernel: Kernel, resid: Tensor, layer: int, start: int, rows: slice, taps: list[Taps]
    ) -> Float[Tensor, "batch row model"]:
        out = resid.new_empty(len(resid), rows.stop - rows.start, resid.shape[2])
        kernel.run(resid, layer, start, rows, [*taps[:-1], {**taps[-1], "out": out}])
        self.has_run = True
        return out

    @staticmethod
    def recalled(past: Cache, layer: int, start: int, name: str) -> Taps:
        return {"past": past[layer, name]} if start else {}

    def blank_heads(self, resid: Tensor, rows: slice, keys: int) -> dict[str, Tensor]:
        shape, count = self.shape, rows.stop - rows.start
        mixing = shape.n_heads * shape.d_head
        sizes = {"q": mixing, "pattern": shape.n_heads * keys, "z": mixing}
        blank = {name: resid.new_empty(len(resid), count, size) for name, size in sizes.items()}
        return blank | {"memory": resid.new_empty(len(resid), keys, 2 * mixing)}

    def by_head(self, taps: Taps) -> dict[str, Tensor]:
        """As `COMPONENTS` has them."""
        own = {**taps, **dict(zip("kv", taps["memory"].chunk(2, dim=-1), strict=True))}
        return {n: own[n].unflatten(2, (self.shape.n_heads, -1)).transpose(1, 2) for n in _OF_HEADS}


class _NativeBlock(Block):
    """Natively up to the layer's first edit and after its last, and in torch between them."""

    def __init__(self, block: Block, network: Accelerator) -> None:
        vars(self).update(vars(block))
        self.network = network

    def compute(self, name: str, at: Layer) -> Tensor:
        edited = {own for layer, own in at.edits if layer == at.index} - {"resid"}
        if name == "out" and not edited & {"mlp_in", "mlp"}:
            return self._out(at, bool(edited))
        if name in _OF_HEADS and not edited & {"q", "k", "v", *["pattern"] * (name == "z")}:
            return self._heads(at)[name]
        return super().compute(name, at)

    def _out(self, at: Layer, is_edited: bool) -> Tensor:
        network, rows, start = self.network, at.rows, at.span.start
        assert isinstance(rows, slice)
        if not is_edited:
            layers = range(at.index, at.index + 1)
            return network.run(at["resid"], layers=layers, start=start, rows=rows, past=at.past)
        given = {"given": by_prompt(at["z"].transpose(1, 2).flatten(2))}
        resid = at.at_rows(at["resid"])
        return network.leaving(network.exact, resid, at.index, rows.start, rows, [given])

    def _heads(self, at: Layer) -> Taps:
        """All at once, as they were before any edit."""
        network, rows, start = self.network, at.rows, at.span.start
        assert isinstance(rows, slice)
        if not at.unedited:
            taps = network.blank_heads(at["resid"], rows, at.span.stop)
            past = network.recalled(at.past, at.index, start, "memory")
            network.exact.run(at["resid"], at.index, start, rows, [{**taps, **past}])
            at.unedited = network.by_head(taps)
        return at.unedited
