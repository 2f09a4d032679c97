"""Counterfactual pairs of prompts, and the effect that a patch has on them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.errors import require_known
from iclprobe.trained_models.base.intervals import Estimate, ratio_interval
from iclprobe.trained_models.tasks import Batch, Task

_ROUNDING = 1e-12
_LEAST_NEWS = 0.05
"""With less of its variance left by the old answer, the new one is as good as fixed by it."""


@dataclass(frozen=True)
class Pairs:
    task: Task
    condition: str
    counterfactual: str
    base: Batch
    other: Batch

    @classmethod
    def sample(
        cls,
        task: Task,
        condition: str,
        counterfactual: str,
        prompts: int,
        generator: torch.Generator,
    ) -> Self:
        require_known("condition", condition, task.conditions)
        base = task.sample(prompts, generator, condition)
        other = task.counterfactual(base, counterfactual, generator)
        return cls(task, condition, counterfactual, base, other)

    @cached_property
    def gap(self) -> Float[Tensor, " batch"]:
        """How the counterfactual changes the ideal last prediction."""
        gap = self.task.ideal(self.other)[:, -1] - self.task.ideal(self.base)[:, -1]
        return gap.where(gap.abs() > _ROUNDING, 0.0)

    def effect(self, changes: Float[Tensor, "batch patch"]) -> Float[Tensor, " patch"]:
        """The share of the ideal change that each patch brings about.

        Dividing by the model's own change instead would give a stalled model an effect of 1.
        """
        return self.gap @ changes / self.gap.square().sum()

    def effects(self, changes: Float[Tensor, "batch patch"], alpha: float = 0.05) -> pd.DataFrame:
        """A row for each patch: `effect` with its interval, and the `pairs` whose gap is not 0."""
        gap = self.gap[:, None]
        estimate = ratio_interval(changes * gap, gap**2, alpha)
        return pd.DataFrame(
            {
                "condition": self.condition,
                "counterfactual": self.counterfactual,
                "effect": estimate.value.numpy(),
                "low": estimate.low.numpy(),
                "high": estimate.high.numpy(),
                "pairs": int(gap.count_nonzero()),
            }
        )

    @cached_property
    def news(self) -> Float[Tensor, " batch"] | None:
        """The part of the new ideal answer that cannot be had by losing or negating the old one.

        None if there is no such part, as where a counterfactual flips a choice of two.
        """
        new, blind = (f(self.other)[:, -1] for f in (self.task.ideal, self.task.context_free))
        news = unexplained(new, self._without_news)
        least = _LEAST_NEWS * (new - blind).square().sum() + _ROUNDING
        return news if news.square().sum() > least else None

    @cached_property
    def only_erases(self) -> bool:
        """Whether the new answer needs no context, so that to destroy is to carry."""
        is_blind = self._learned.square().sum() <= _LEAST_NEWS * self.gap.square().sum()
        return self.news is None and bool(is_blind)

    @cached_property
    def _learned(self) -> Float[Tensor, " batch"]:
        return self._from_context(self.task.ideal(self.other)[:, -1])

    def _from_context(self, answers: Float[Tensor, " batch"]) -> Float[Tensor, " batch"]:
        """The part of `answers` that needs the context, in the pairs where the ideal changes."""
        is_new = self.gap != 0
        return unexplained(answers * is_new, self._without_news[:, 1:] * is_new[:, None])

    @cached_property
    def _without_news(self) -> Float[Tensor, "batch regressor"]:
        """What a broken model can still give: the old answer, one that ignores context, a bias."""
        old = self.task.ideal(self.base)[:, -1]
        blind = [self.task.context_free(batch)[:, -1] for batch in (self.base, self.other)]
        return torch.stack([old, *blind, torch.ones_like(old)], dim=1)

    def transfer(self, moved: Float[Tensor, " batch"]) -> float:
        """The share of the new answer that a patch brings in. With no `news`, its effect."""
        wanted = self.gap if self.news is None else self.news
        return float(wanted @ moved / wanted.square().sum())

    def transfer_interval(
        self, moved: Float[Tensor, " batch"], erased: Float[Tensor, " batch"], alpha: float
    ) -> Estimate[float]:
        """`erased` is how the prediction moves when the same site is mean-ablated.

        With no `news`, that tells carrying from destroying: a carrier's patch brings the new answer
        beyond its ablation, and a site that only breaks the answer does so either way.
        """
        if self.news is not None:
            brought = unexplained(moved, self._without_news) * self.news
            return ratio_interval(brought, self.news**2, alpha).at()
        effect = ratio_interval(moved * self.gap, self.gap**2, alpha).at()
        if self.only_erases:
            return effect
        brought = self._from_context(moved - erased) * self._learned
        beyond = ratio_interval(brought, self._learned**2, alpha).at()
        # The contrast only takes credit away, and never turns a patch that does nothing negative.
        return Estimate(*(min(own, max(more, 0)) for own, more in zip(effect, beyond, strict=True)))


def unexplained(values: Tensor, by: Float[Tensor, "batch regressor"]) -> Tensor:
    """What a least-squares fit leaves of `values`."""
    return values - by @ (torch.linalg.pinv(by) @ values)
