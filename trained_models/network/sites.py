"""Addresses of activations, and of the edges between them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Self

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from ..base.errors import InputError, require_known
from ..tasks import Batch
from .architecture import Architecture

Head = tuple[int, int]

HEAD_COMPONENTS = ("q", "k", "v", "pattern", "z")
LAYER_COMPONENTS = ("resid", "mlp")
MODEL_COMPONENTS = ("embed", "readout")

_SOURCES, _TARGETS = ("embed", "z", "mlp"), ("q", "k", "v", "mlp", "readout")
_TEXT = re.compile(r"(?:L(\d+)(?:H(\d+))?\.)?(\w+)(?:@(.+))?")


@dataclass(frozen=True)
class Site:
    """An activation at some positions, printed and parsed as `L6H0.pattern@query-prediction`.

    `resid` is the stream entering a layer, `z` a head's output before `W_O`, `pattern` its
    attention, and `mlp` the MLP's output. `q`, `k`, `v`, `embed` and `readout` are ends of edges.
    No `head` means all of the layer's heads. `positions` is the name of one of the task's token
    sets, or indices, or None for every position; for a pattern they are the queries. An index
    from 0 on counts a prompt's own tokens, without padding.
    """

    component: str
    layer: int | None = None
    head: int | None = None
    positions: str | tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        known = (*HEAD_COMPONENTS, *LAYER_COMPONENTS, *MODEL_COMPONENTS)
        require_known("component", self.component, known)
        if (self.layer is None) != (self.component in MODEL_COMPONENTS):
            needs = "needs a" if self.layer is None else "takes no"
            raise InputError(f"a site at {self.component!r} {needs} layer")
        if self.head is not None and self.component not in HEAD_COMPONENTS:
            raise InputError(f"a site at {self.component!r} takes no head")
        if not isinstance(self.positions, str | None):  # Indices or a mask, which must be hashable.
            given = np.array([*self.positions] if np.iterable(self.positions) else [self.positions])
            indices = np.flatnonzero(given) if given.dtype == bool else given
            object.__setattr__(self, "positions", tuple(map(int, indices)))

    def __str__(self) -> str:
        head = "" if self.head is None else f"H{self.head}"
        name = self.component if self.layer is None else f"L{self.layer}{head}.{self.component}"
        if isinstance(self.positions, tuple):
            return f"{name}@{','.join(map(str, self.positions))}"
        return name if self.positions is None else f"{name}@{self.positions}"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _TEXT.fullmatch(text)):
            raise InputError(f"{text!r} is not a site; write one like L2H0.z@labels or L1.mlp")
        layer, head, component, positions = match.groups()
        if positions and re.fullmatch(r"-?\d+(,-?\d+)*", positions):
            positions = tuple(int(index) for index in positions.split(","))
        return cls(component, int(layer) if layer else None, int(head) if head else None, positions)

    def at(self, positions: str | tuple[int, ...] | None) -> Self:
        return replace(self, positions=positions)

    def check(self, shape: Architecture) -> None:
        """Raise unless the model has this site."""
        if self.layer is not None and not 0 <= self.layer < shape.n_layers:
            raise InputError(f"no site {self}: the layers are 0 to {shape.n_layers - 1}")
        if self.head is not None and not 0 <= self.head < shape.n_heads:
            raise InputError(f"no site {self}: the heads are 0 to {shape.n_heads - 1}")
        if self.component == "mlp" and shape.attn_only:
            raise InputError(f"no site {self}: the model is attention-only")

    @property
    def step(self) -> float:
        """When the forward pass reaches it, as an end of an edge."""
        if self.layer is None:
            return -1 if self.component == "embed" else inf
        return self.layer + (self.component == "mlp") / 2

    def mask(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        if isinstance(self.positions, str):
            return batch.mask(self.positions)
        length = batch.values.shape[1]
        indices = range(length) if self.positions is None else self.positions
        if not all(-length <= index < length for index in indices):
            raise InputError(f"no site {self}: the positions are 0 to {length - 1}")
        places = torch.arange(length).expand(len(batch), -1)
        chosen = torch.tensor(indices, dtype=torch.long)
        if self.positions is None or batch.padding is None:
            return torch.isin(places[0], chosen % length).expand_as(places)
        own = (~batch.padding).cumsum(dim=-1) - 1  # Or one long prompt would move all the indices.
        return torch.isin(places - length, chosen) | (torch.isin(own, chosen) & ~batch.padding)


@dataclass(frozen=True)
class Edge:
    """What `source` (`embed`, a head's `z`, an `mlp`) writes, as read by `target` alone.

    A target is a head's `q`, `k` or `v`, an `mlp`, or the `readout`.
    """

    source: Site
    target: Site

    def __str__(self) -> str:
        return f"{self.source} -> {self.target}"

    @classmethod
    def parse(cls, text: str) -> Self:
        source, arrow, target = text.partition("->")
        if not arrow:
            raise InputError(f"{text!r} is not an edge; write one like L0H0.z -> L1H0.v")
        return cls(Site.parse(source.strip()), Site.parse(target.strip()))

    def runs_forward(self, parallel: bool = False) -> bool:
        """A `parallel` block's MLP does not read its own layer's heads."""
        return (
            self.source.step < self.target.step - (parallel and self.target.component == "mlp") / 2
        )

    def check(self, parallel: bool = False) -> None:
        if self.source.component not in _SOURCES or self.target.component not in _TARGETS:
            raise InputError(
                f"no edge {self}: an edge runs from one of {', '.join(_SOURCES)} "
                f"to one of {', '.join(_TARGETS)}"
            )
        if not self.runs_forward(parallel):
            raise InputError(f"no edge {self}: the source must be computed before the target")


def name_heads(heads: Iterable[Head]) -> str:
    return " ".join(f"L{layer}H{head}" for layer, head in heads)


def parse_heads(text: str) -> tuple[Head, ...]:
    return tuple((int(layer), int(head)) for layer, head in re.findall(r"L(\d+)H(\d+)", text))


def name_sites(sites: Sequence[Site]) -> str:
    return " + ".join(map(str, sites))
