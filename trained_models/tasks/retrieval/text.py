"""Sparse retrieval written in words, for language models."""

from typing import ClassVar

import torch
from jaxtyping import Bool, Float, Int
from pydantic import Field
from torch import Tensor

from ...base.errors import require_known
from ..base import Batch
from ..tokens import START, WorthTask
from .sparse import Retrieval, coordinate_shares

# Model-written: short, common and unordered, so that each is one token and none predicts another.
_NOUNS = (
    *("cat", "road", "milk", "king", "door", "rain", "book", "ship"),
    *("tree", "hand", "gold", "bird", "fire", "wall", "song", "farm"),
)


class TextRetrieval(Retrieval, WorthTask):
    """Lines such as `cat road milk = road`, in which the label repeats one hidden column."""

    name: str = "text-retrieval"
    m: int = Field(5, ge=2)
    examples: int = Field(5, ge=2)

    conditions: ClassVar = ("word",)
    counterfactuals: ClassVar = {
        "relabel": "changes the hidden column and keeps the inputs",
        "move": "swaps two input columns in the context and keeps its labels",
    }

    @property
    def words(self) -> tuple[str | None, ...]:
        return (*(f" {noun}" for noun in _NOUNS), " =", "\n", START)

    @property
    def worth(self) -> Float[Tensor, " answer"]:
        steps = torch.linspace(-1, 1, len(_NOUNS), dtype=torch.float64)
        return steps / steps.square().mean().sqrt()

    @property
    def period(self) -> int:
        """Tokens in a line: its start, the inputs, the equals sign and the label."""
        return self.m + 3

    def sample(
        self, prompts: int, generator: torch.Generator, condition: str | None = None
    ) -> Batch:
        self.chosen_conditions(condition)
        x = torch.randint(len(_NOUNS), (prompts, self.examples, self.m), generator=generator)
        return self.batch(x, torch.randint(self.m, (prompts,), generator=generator))

    def batch(
        self, x: Int[Tensor, "batch example coordinate"], column: Int[Tensor, " batch"]
    ) -> Batch:
        """The prompts with these words, labelled by `column`."""
        y = x.take_along_dim(column[:, None, None], dim=-1)
        equals, newline, start = (torch.full_like(y, len(_NOUNS) + mark) for mark in range(3))
        opening = torch.cat([start[:, :1], newline[:, 1:]], dim=1)
        values = torch.cat([opening, x, equals, y], dim=-1).view(len(x), -1, 1).double()
        places = self._layout(len(x), first_input=1)
        return Batch(values, self.worth[y[..., 0]], *places, {"x": x, "column": column})

    def counterfactual(self, batch: Batch, name: str, generator: torch.Generator) -> Batch:
        require_known("counterfactual", name, self.counterfactuals)
        x, column = batch.hidden["x"], batch.hidden["column"]
        other = (column + torch.randint(1, self.m, column.shape, generator=generator)) % self.m
        if name == "relabel":
            return self.batch(x, other)
        swapped = torch.stack([column, other], dim=1)
        order = torch.arange(self.m).repeat(len(x), 1).scatter(1, swapped, swapped.flip(1))
        context = x[:, :-1].take_along_dim(order[:, None], dim=-1)
        return self.batch(torch.cat([context, x[:, -1:]], dim=1), other)

    def shares(
        self, batch: Batch, alone: bool = False
    ) -> Float[Tensor, "batch example coordinate"]:
        """Each column's posterior given the lines before, or with `alone`, given that one line."""
        return coordinate_shares(self.worth[batch.hidden["x"]], batch.targets, 1, alone)

    def ideal(self, batch: Batch) -> Float[Tensor, "batch example"]:
        return (self.shares(batch) * self.worth[batch.hidden["x"]]).sum(dim=-1)

    def context_free(self, batch: Batch) -> Float[Tensor, "batch example"]:
        return self.worth[batch.hidden["x"]].mean(dim=-1)

    def groups(self, batch: Batch) -> dict[str, Bool[Tensor, " batch"]]:
        return {str(j): batch.hidden["column"] == j for j in range(self.m)}

    def token_names(self) -> list[str]:
        return [
            name
            for i in range(self.examples)
            for name in (f"line{i}", *(f"x{i}.{j}" for j in range(self.m)), f"eq{i}", f"y{i}")
        ]
