"""Repeated tokens: the task of an induction circuit (Elhage et al. 2021)."""

from typing import ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from pydantic import Field, model_validator
from torch import Tensor

from ..base.errors import require_known
from ..base.seeds import uniform
from .base import Batch
from .tokens import START, WorthTask

_TOKEN_NOTE = (
    "The prediction is the right token's probability less that of the other run's token, under "
    "a softmax over the task's vocabulary, with a sign that tells the two apart. So an effect "
    "is the share of the probability that moves from one follower to the other."
)


class Induction(WorthTask):
    """Two runs of `span` random tokens, each with a follower, and then one of the runs again.

    Which run comes again is drawn for each prompt, so no fixed offset finds the answer. No token
    occurs twice before the repeat, and one follower is worth 1 and the other -1.

    A prediction is the right token's probability, less that of the other run's token at the same
    step, times the right one's worth. So any third token counts for nothing. At the last step those
    two are the followers, and a prompt is read just as its counterfactuals are. That takes the
    prompt, so use `read_predictions`: `readout` gives only the mean worth of all the tokens.

    With `reads="parity"` that mean is the prediction, and is what training fits. It would pass a
    wrong token of the right parity, so it is for models that were made for it.
    """

    name: str = "induction"
    span: int = Field(20, ge=2)
    vocabulary: int = Field(1000, ge=2, le=8192, multiple_of=2)
    reads: Literal["token", "parity"] = "token"

    former_settings: ClassVar = {"reads": "parity"}
    conditions: ClassVar = ("random-token",)
    counterfactuals: ClassVar = {
        "relabel": "swaps the two followers and keeps the runs",
        "move": "swaps the two runs and keeps the followers",
    }
    regions: ClassVar = ("runs", "followers", "repeat", "query")
    group_name: ClassVar = "run"

    @model_validator(mode="after")
    def _check_vocabulary(self) -> Self:
        if self.vocabulary < (least := 4 * (self.span + 1)):
            raise ValueError(f"a span of {self.span} needs a vocabulary of {least}; raise it")
        return self

    @property
    def readout_note(self) -> str:  # type: ignore[override]
        return _TOKEN_NOTE if self.reads == "token" else WorthTask.readout_note

    @property
    def words(self) -> tuple[str | None, ...]:
        return (*[None] * self.vocabulary, START)

    @property
    def worth(self) -> Float[Tensor, " answer"]:
        return 2 * (torch.arange(self.vocabulary) % 2).double() - 1

    @property
    def length(self) -> int:
        return 3 * (self.span + 1)

    @property
    def readout_positions(self) -> tuple[int, ...]:
        return tuple(range(self.length - self.span, self.length))

    def sample(
        self, prompts: int, generator: torch.Generator, condition: str | None = None
    ) -> Batch:
        self.chosen_conditions(condition)
        draws = uniform(generator, prompts, self.vocabulary // 2)
        pairs = draws.topk(2 * (self.span + 1)).indices.view(prompts, 2, -1)
        odd = torch.randint(2, pairs.shape, generator=generator)
        odd[:, 1, -1] = 1 - odd[:, 0, -1]
        return self.batch(2 * pairs + odd, torch.randint(2, (prompts,), generator=generator))

    def batch(self, runs: Int[Tensor, "batch 2 token"], chosen: Int[Tensor, " batch"]) -> Batch:
        """The prompts with these runs, each ending in its follower, that repeat run `chosen`."""
        again = runs[torch.arange(len(runs)), chosen]
        symbols = torch.cat([runs.flatten(1), again[:, :-1]], dim=1)
        position = torch.arange(self.length).expand(len(runs), -1)
        example = position[:1] - self.readout_positions[0]
        context = (position[:1] > 0) & (example < 0)
        followers = context & (position[:1] % (self.span + 1) == 0)
        masks = {
            "context": context,
            "runs": context & ~followers,
            "followers": followers,
            "repeat": example >= 0,
            "query": example == self.span - 1,
        }
        return Batch(
            values=F.pad(symbols, (1, 0), value=self.vocabulary)[..., None].double(),
            targets=self.worth[again[:, 1:]],
            example_of=example.clamp(min=0).expand_as(position),
            masks={name: mask.expand_as(position) for name, mask in masks.items()},
            hidden={"runs": runs, "chosen": chosen},
        )

    def counterfactual(self, batch: Batch, name: str, generator: torch.Generator) -> Batch:
        require_known("counterfactual", name, self.counterfactuals)
        runs, chosen = batch.hidden["runs"], batch.hidden["chosen"]
        spans, followers = runs.split(self.span, dim=-1)
        if name == "relabel":
            return self.batch(torch.cat([spans, followers.flip(1)], dim=-1), chosen)
        return self.batch(torch.cat([spans.flip(1), followers], dim=-1), 1 - chosen)

    def ideal(self, batch: Batch) -> Float[Tensor, "batch example"]:
        return batch.targets

    def context_free(self, batch: Batch) -> Float[Tensor, "batch example"]:
        return torch.zeros_like(batch.targets)

    def read_predictions(
        self, outputs: Float[Tensor, "*stack batch read output"], batch: Batch
    ) -> Float[Tensor, "*stack batch read"]:
        if self.reads == "parity" or type(self).readout is not WorthTask.readout:
            return self.readout(outputs)
        read = slice(-outputs.shape[-2], None)
        tokens = self._right_and_rival(batch)[:, read].to(outputs.device)
        both = self.probabilities(outputs).gather(-1, tokens.expand(*outputs.shape[:-1], 2))
        return (both[..., 0] - both[..., 1]) * batch.targets[:, read].to(outputs)

    def training_loss(
        self, outputs: Float[Tensor, "batch example output"], batch: Batch
    ) -> Float[Tensor, "batch example"]:
        if self.reads == "parity":
            return super().training_loss(outputs, batch)
        return self.cross_entropy(outputs, self._right_and_rival(batch)[..., 0])

    def _right_and_rival(self, batch: Batch) -> Int[Tensor, "batch example 2"]:
        following = batch.hidden["runs"][..., 1:].mT
        return following.where(batch.hidden["chosen"][:, None, None] == 0, following.flip(-1))

    def groups(self, batch: Batch) -> dict[str, Bool[Tensor, " batch"]]:
        return {name: batch.hidden["chosen"] == index for index, name in enumerate("ab")}

    def token_names(self) -> list[str]:
        steps = [*map(str, range(self.span)), "+"]
        return ["start", *(run + step for run in "abr" for step in steps)][:-1]
