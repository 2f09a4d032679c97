"""The task that a file of prompts sets a language model."""

from collections.abc import Mapping
from typing import ClassVar, Self

import torch
from jaxtyping import Float, Int
from pydantic import PrivateAttr
from torch import Tensor

from ...base.errors import InputError, require_known
from ...base.seeds import stream
from ..base import Batch, Task
from .grid import Grid
from .rows import AUTOMATIC_SETS, alike

_MAX_KEPT_LOGITS = 2**28


class PromptTask(Task):
    """A sample is some of the rows, each at most once. The prediction is the metric.

    The ideal prediction only says which answer is right: 1 for the prompt's own, and -1 for the
    other. So effects are shares of the model's own change.
    """

    name: str = "prompts"
    file: str
    rows: int
    metric: str
    shots: int | None = None

    conditions: ClassVar = ("text",)
    ideal_has_a_size: ClassVar = False

    _grid: Grid = PrivateAttr()
    _drawn_from: range | list[int] = PrivateAttr()
    _vocabulary: int = PrivateAttr()

    @classmethod
    def on(cls, grid: Grid, vocabulary: int) -> Self:
        prompts, rows = grid.prompts, len(grid.prompts.rows)
        if prompts.metric == "kl" and rows * vocabulary > _MAX_KEPT_LOGITS:
            raise InputError(
                f"with this model, kl takes at most {_MAX_KEPT_LOGITS // vocabulary:,} rows, and "
                f"{prompts.source} has {rows:,}; keep fewer"
            )
        task = cls(file=prompts.source, rows=rows, metric=prompts.metric, shots=prompts.shots)
        task._grid, task._drawn_from, task._vocabulary = grid, range(rows), vocabulary
        return task

    @property
    def grid(self) -> Grid:
        return self._grid

    @property
    def counterfactuals(self) -> Mapping[str, str]:  # type: ignore[override]
        return {name: own.does for name, own in self.grid.prompts.counterfactuals.items()}

    @property
    def spans(self) -> tuple[str, ...]:
        return tuple(name for name in self.grid.masks if name not in AUTOMATIC_SETS)

    @property
    def regions(self) -> tuple[str, ...]:  # type: ignore[override]
        """`changed` is left out where the spans cover it."""
        masks = {name: mask[0] for name, mask in self.grid.masks.items()}
        covered = torch.stack([masks[name] for name in (*self.spans, "last")]).any(dim=0)
        shown = masks | {"changed": masks["changed"] & ~covered}
        return tuple(name for name, mask in shown.items() if name != "start" and mask.any())

    @property
    def length(self) -> int:
        return self.grid.symbols.shape[-1]

    @property
    def outputs(self) -> int:
        return self._vocabulary

    @property
    def has_scalar_tokens(self) -> bool:
        return False

    @property
    def symbols(self) -> int:
        return len(self.grid.ids)

    @property
    def readout_positions(self) -> tuple[int, ...]:
        return (self.length - 1,)

    def sample(
        self, prompts: int, generator: torch.Generator, condition: str | None = None
    ) -> Batch:
        self.chosen_conditions(condition)
        order = torch.randperm(len(self._drawn_from), generator=generator)[:prompts]
        return self.batch(torch.tensor(self._drawn_from)[order])

    def kept_apart(self, is_for_testing: bool) -> Self:
        half, copies = self.model_copy(), alike(self.grid.prompts.rows)
        order = torch.randperm(len(copies), generator=stream(0, "halves"))
        half._drawn_from = [row for at in order[is_for_testing::2] for row in copies[at]]
        return half

    def batch(self, rows: Int[Tensor, " batch"], version: int | Tensor = 0) -> Batch:
        """Some rows' prompts or, from `version` 1 on, their counterfactuals."""
        grid = self.grid
        right = torch.tensor([1, *(own.answer for own in grid.prompts.counterfactuals.values())])
        masks = {name: mask[version, rows] for name, mask in grid.masks.items()}
        return Batch(
            values=grid.symbols[version, rows, :, None].double(),
            targets=right[version].double().expand(len(rows))[:, None],
            example_of=masks["last"].long(),
            masks=masks,
            hidden={"row": rows, "answers": grid.answers[rows], "signs": grid.signs[rows]},
            padding=grid.padding[version, rows] if grid.padding.any() else None,
        )

    def counterfactual(self, batch: Batch, name: str, generator: torch.Generator) -> Batch:
        require_known("counterfactual", name, self.counterfactuals)
        return self.batch(batch.hidden["row"], 1 + [*self.counterfactuals].index(name))

    def for_ablation(self, batch: Batch, drawn: Batch) -> Batch:
        """The rows may all have one answer, so half are their counterfactuals. None is its own."""
        return self.batch(batch.hidden["row"].roll(1), torch.arange(len(batch)) % 2)

    def ideal(self, batch: Batch) -> Float[Tensor, "batch example"]:
        return batch.targets

    def context_free(self, batch: Batch) -> Float[Tensor, "batch example"]:
        return torch.zeros_like(batch.targets)

    def token_names(self) -> list[str]:
        return ["start", *(str(at - self.length) for at in range(1, self.length - 1)), "last"]

    def words(self, batch: Batch) -> list[list[str | None]]:
        """Each cell's text, and None for padding."""
        tokens = self.grid.ids[batch.values[..., 0].long()]
        tokens = tokens if batch.padding is None else tokens.masked_fill(batch.padding, -1)
        spell = self.grid.spell
        return [[None if one < 0 else spell(one) for one in row] for row in tokens.tolist()]

    def spelt(self, tokens: Tensor, chosen: Tensor) -> str:
        """In quotation marks, so that a space shows."""
        return " ".join(repr(self.grid.spell(one)) for one in tokens[chosen].tolist())

    def read_predictions(
        self, outputs: Float[Tensor, "*stack batch read output"], batch: Batch
    ) -> Float[Tensor, "*stack batch read"]:
        if self.metric == "kl":  # `Model.read` adds the model's own unpatched predictions.
            intact = batch.hidden["intact"].to(outputs)
            return (intact.exp() * (outputs.log_softmax(dim=-1) - intact)).sum(dim=-1)
        if self.metric == "probability":
            return answer_probability(outputs, batch)
        return logit_difference(outputs, batch)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """So that a rise in loss is a fall in the metric."""
        return -predictions * targets


def logit_difference(logits: Float[Tensor, "*stack batch read output"], batch: Batch) -> Tensor:
    return (_of_answers(logits, batch) * batch.hidden["signs"][:, None].to(logits)).sum(dim=-1)


def answer_probability(logits: Float[Tensor, "*stack batch read output"], batch: Batch) -> Tensor:
    each = (_of_answers(logits, batch) - logits.logsumexp(dim=-1, keepdim=True)).exp()
    return (each * (batch.hidden["signs"][:, None] > 0).to(logits)).sum(dim=-1)


def _of_answers(logits: Tensor, batch: Batch) -> Tensor:
    answers = batch.hidden["answers"][:, None].to(logits.device)
    return logits.gather(-1, answers.expand(*logits.shape[:-1], -1))
