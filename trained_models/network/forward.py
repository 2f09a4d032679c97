"""The one forward pass. It starts at any layer and position, and reads or edits any activation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from . import parts
from .architecture import Architecture, Attention
from .padding import Padding
from .parts import Heads, Rows, Weights

Key = tuple[int, str]
"""A layer and one of `COMPONENTS`. The `resid` of layer `n_layers` is the final stream."""
Cache = Mapping[Key, Tensor]
"""Activations at all of a prompt's positions."""
Edit = Callable[[Tensor, "Layer"], Tensor]
"""Gives the activation to go on with. It must leave the one that it is given as it was."""
Edits = Mapping[Key, Edit]

COMPONENTS = {"resid": 0, "q": 1, "k": 1, "v": 1, "pattern": 2, "z": 3, "mlp_in": 4, "mlp": 5}
"""Each with its order in a layer. `q`, `k`, `v` and `z` are [batch, head, pos, d_head], `pattern`
is [batch, head, query, key], and the others are [batch, pos, d_model]."""

NOTHING: Mapping[Any, Any] = MappingProxyType({})
_NORM_PLACES = {
    "input": ("attn", "mlp"),
    "stream-before": ("entry", "middle"),
    "stream-after": ("middle", "exit"),
}


@dataclass
class Layer:
    """One layer of one pass. `layer[name]` is an activation, computed and edited on first use."""

    index: int
    span: slice
    """The positions of the stream that enters it."""
    rows: Rows
    """The positions, within `span`, at which its output is wanted."""
    block: "Block | None" = None
    edits: Edits = field(default_factory=dict)
    known: Cache = field(default_factory=dict)
    """Activations that are taken as they are, so that what leads to them is never computed."""
    past: Cache = field(default_factory=dict)
    """Holds the keys and values of the positions before `span`."""
    values: dict[str, Tensor] = field(default_factory=dict)
    unedited: Mapping[str, Tensor] = field(default_factory=dict)
    """For a block that computes several activations at once."""

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.values:
            if (self.index, name) in self.known:
                return self.take(name, self.cut(self.known[self.index, name], name))
            assert self.block is not None
            return self.take(name, self.block.compute(name, self))
        return self.values[name]

    @cached_property
    def projected(self) -> Mapping[str, Tensor]:
        assert self.block is not None
        return self.block.heads.projected(self.block.norms["attn"](self["stream"]))

    def take(self, name: str, value: Tensor) -> Tensor:
        edit = self.edits.get((self.index, name))
        self.values[name] = value if edit is None else edit(value, self)
        return self.values[name]

    def cut(self, whole: Tensor, name: str) -> Tensor:
        """The part of a whole prompt's tensor that lines up with this pass's activation `name`."""
        keys = slice(self.span.stop)
        positions = self.span if name == "resid" else keys if name in ("k", "v") else self.rows
        return whole[..., positions, keys if name == "pattern" else slice(None)]

    def at_rows(self, spanned: Tensor) -> Tensor:
        """From the positions of `span` to those of `rows`."""
        rows, start = self.rows, self.span.start
        if isinstance(rows, slice):
            return spanned[..., rows.start - start : rows.stop - start, :]
        return spanned[..., [row - start for row in rows], :]

    def after_past(self, name: str, spanned: Tensor) -> Tensor:
        if not self.span.start:
            return spanned
        earlier = self.past[self.index, name][..., : self.span.start, :]
        return torch.cat([earlier.expand(*spanned.shape[:-2], -1, -1), spanned], dim=-2)

    def mask(self, heads: Heads) -> Float[Tensor, "*batch query key"]:
        return heads.mask(self.rows, self.span.stop, self["q"])


class Block:
    """A layer's parts, and how each activation follows from the others."""

    def __init__(self, shape: Architecture, weights: Weights, attention: Attention) -> None:
        self.shape, self.heads = shape, Heads(shape, weights, attention)
        self.norms: dict[str, parts.Part] = dict.fromkeys(
            ("entry", "attn", "middle", "mlp", "exit"), parts.unchanged
        )
        first, second = _NORM_PLACES[shape.norm_placement]
        self.norms[first] = parts.norm(shape, weights, "ln1")
        if not shape.attn_only:
            self.norms[second] = parts.norm(shape, weights, "ln2")
            self.mlp = parts.mlp(shape, weights, "mlp")

    def compute(self, name: str, at: Layer) -> Tensor:
        shape, heads, norms = self.shape, self.heads, self.norms
        match name:
            case "stream":
                return norms["entry"](at["resid"])
            case "q":
                return at.at_rows(heads.chosen(at.projected[name], name, at.span))
            case "k" | "v":
                return at.after_past(name, heads.chosen(at.projected[name], name, at.span))
            case "pattern":
                mask = at.mask(heads)
                return heads.pattern(heads.scores(at["q"], at["k"], mask), mask)
            case "z":
                return at["pattern"] @ at["v"]
            case "middle":
                return norms["middle"](at.at_rows(at["stream"]) + heads.written(at["z"]))
            case "mlp_in":
                return at.at_rows(at["stream"]) if shape.parallel_attn_mlp else at["middle"]
            case "mlp":
                return self.mlp(norms["mlp"](at["mlp_in"]))
            case "out":
                return at["middle"] if shape.attn_only else norms["exit"](at["middle"] + at["mlp"])
        raise KeyError(name)


class Network:
    """A differentiable view of the weights. It computes what TransformerLens computes."""

    padding: Padding | None = None

    def __init__(self, shape: Architecture, weights: Weights, attention: Attention) -> None:
        self.shape, self.weights = shape, weights
        by_layer: list[dict[str, Tensor]] = [{} for _ in range(shape.n_layers)]
        for name, weight in weights.items():
            if name.startswith("blocks."):
                _, layer, own = name.split(".", 2)
                by_layer[int(layer)][own] = weight
        self.blocks = [Block(shape, own, attention) for own in by_layer]
        self.unembed = parts.readout(shape, weights)

    def padded(self, cells: Bool[Tensor, "batch pos"] | None) -> Self:
        """The same weights, for the one batch that has this padding."""
        if cells is None:
            return self
        network = copy(self)
        network.padding, network.blocks = Padding(cells), [copy(block) for block in self.blocks]
        for block in network.blocks:
            block.heads = copy(block.heads)
            block.heads.padding = network.padding
        return network

    def embed(
        self, features: Float[Tensor, "batch pos feature"]
    ) -> Float[Tensor, "batch pos model"]:
        resid, positions = features @ self.weights["embed.W_E"], self.weights.get("pos_embed.W_pos")
        at = slice(features.shape[1]) if self.padding is None else self.padding.positions
        return resid if positions is None else resid + positions[at]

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
        """The stream that leaves `layers` (by default all), at `rows` (by default all).

        `resid` enters the first of them, and begins at position `start`. An edit of the stream
        that leaves them applies too. See `Layer` for `past` and `known`.
        """
        layers = range(len(self.blocks)) if layers is None else layers
        span = slice(start, start + resid.shape[-2])
        for index in layers:
            wanted = rows if rows is not None and index == layers[-1] else span
            at = Layer(index, span, wanted, self.blocks[index], edits, known, past)
            at.take("resid", resid)
            resid = at["out"]
        leaving: Any = span if rows is None or not layers else rows
        return Layer(layers.stop, leaving, leaving, edits=edits).take("resid", resid)

    def __call__(
        self,
        features: Float[Tensor, "batch pos feature"],
        positions: Sequence[int],
        edits: Edits = NOTHING,
    ) -> Float[Tensor, "batch read output"]:
        """The outputs at `positions`. The last layer is computed there alone."""
        return self.unembed(self.run(self.embed(features), edits, rows=list(positions)))

    def read(self, features: Float[Tensor, "batch pos feature"], keys: Iterable[Key]) -> Cache:
        """Some activations, at all positions. Layers past the last of them are not run."""
        kept: dict[Key, Tensor] = {}
        edits = keeping(keys, kept)
        depth = max(layer + (name != "resid") for layer, name in edits)
        self.run(self.embed(features), edits, layers=range(depth))
        return kept


def order_of(key: Key) -> tuple[int, int]:
    """Sorts activations as the pass reaches them."""
    return key[0], COMPONENTS[key[1]]


def keys_of(shape: Architecture, components: Iterable[str] = COMPONENTS) -> list[Key]:
    """Those of the components that the model has, in each layer."""
    own = [name for name in components if not (shape.attn_only and name.startswith("mlp"))]
    return [(layer, name) for layer in range(shape.n_layers) for name in own]


def keeping(keys: Iterable[Key], kept: dict[Key, Tensor]) -> dict[Key, Edit]:
    """Edits that change nothing, and put each activation in `kept`."""

    def keep(key: Key, activation: Tensor, at: Layer) -> Tensor:
        kept[key] = activation
        return activation

    return {key: partial(keep, key) for key in keys}
