"""Prompts of different lengths on one grid of positions.

A padded cell repeats the next real token, at that token's position, and no other cell attends to
it. So it has that token's activations, and a patch that falls on one never brings in nonsense.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

Hook = Callable[..., Tensor | None]


@dataclass(frozen=True, eq=False)
class Padding:
    cells: Bool[Tensor, "batch pos"]

    @cached_property
    def positions(self) -> Int[Tensor, "batch pos"]:
        """Each cell's position in its own prompt."""
        real = (~self.cells).long()
        return real.cumsum(dim=-1) - real

    @cached_property
    def visible(self) -> Bool[Tensor, "batch 1 query key"]:
        itself = torch.eye(self.cells.shape[1], dtype=torch.bool)
        return (~self.cells[:, None, None] | itself).tril()

    def packed(self, gridded: Tensor) -> Tensor:
        """[batch, pos, ...] with the real cells first. A causal model never sees the others."""
        return taken(gridded, self.cells.byte().argsort(dim=-1, stable=True))

    def folded(self, pattern: Float[Tensor, "batch head query key"]) -> Tensor:
        """Another prompt's attention, with what falls on a padded cell moved to its token."""
        cells = self.packed(torch.arange(self.cells.shape[1]).expand_as(self.cells))
        keys = taken(cells, self.positions)[:, None, None].to(pattern.device)
        return torch.zeros_like(pattern).scatter_add_(-1, keys.expand_as(pattern), pattern)

    def on_grid(self, name: str, hook: Hook) -> Hook:
        """A TransformerLens hook for packed prompts, from one that expects the grid."""

        def on_tokens(activation: Tensor, **point: Any) -> Tensor | None:
            edited = hook(taken(activation, self.positions), **point)
            return None if edited is None else self.packed(edited)

        def on_pattern(pattern: Tensor, **point: Any) -> Tensor | None:
            keys = self.positions[:, None, None].to(pattern.device).expand_as(pattern)
            rows = taken(pattern.transpose(1, 2), self.positions).transpose(1, 2)
            edited = hook(rows.gather(-1, keys) * self.visible.to(pattern), **point)
            if edited is None:
                return None
            summed = torch.zeros_like(edited).scatter_add_(-1, keys, edited)
            return self.packed(summed.transpose(1, 2)).transpose(1, 2)

        return on_pattern if name.endswith("pattern") else on_tokens


def taken(tensor: Tensor, positions: Int[Tensor, "batch taken"]) -> Tensor:
    """[batch, pos, ...] at each prompt's own positions."""
    return tensor[torch.arange(len(tensor))[:, None], positions]
