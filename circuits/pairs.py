"""Counterfactual pairs of prompts, and the effect that a patch has on them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.base.errors import require_known
from iclprobe.trained_models.base.intervals import Estimate, ratio_interval
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch, Task

_ROUNDING, _FLOAT32_ROUNDING = 1e-12, 1e-5
_LEAST_NEWS = 0.05
"""With less of its variance left by the old answer, the new one is as good as fixed by it."""
_MUCH_NEWS = 0.5
"""Where an answer must change, a choice of three has 0.75 of its variance left, and of two none."""
_UNCHANGED = 0.01
"""An answer is unchanged if it moves by under this share of the usual change."""
_FEW = 0.1
"""With this share unchanged, a patch that only breaks the others gets a transfer under 0.2."""


@dataclass(frozen=True)
class Pairs:
    """The ideal says in which direction a prediction should move, and the reference how far."""

    task: Task
    condition: str
    counterfactual: str
    base: Batch
    other: Batch
    model: Model | None = None
    """It names the reference. With none, that is the ideal predictor."""
    predict: Callable[[Batch], Float[Tensor, " batch"]] | None = None
    """A quicker way to that model's last prediction on `base` and `other`."""

    @classmethod
    def sample(
        cls,
        task: Task,
        condition: str,
        counterfactual: str,
        prompts: int,
        generator: torch.Generator,
        model: Model | None = None,
    ) -> Self:
        require_known("counterfactual", counterfactual, task.counterfactuals)
        base = task.sample(prompts, generator, condition)
        other = task.counterfactual(base, counterfactual, generator)
        return cls(task, condition, counterfactual, base, other, model)

    @property
    def is_own(self) -> bool:
        """Whether effects are shares of the model's own change."""
        return self.model is not None and self.model.reference == "model"

    def _wanted(self, batch: Batch) -> Float[Tensor, " batch"]:
        return (self.model.wanted(batch) if self.model else self.task.ideal(batch))[:, -1]

    def _predicted(self, batch: Batch) -> Float[Tensor, " batch"]:
        assert self.model is not None
        return self.predict(batch) if self.predict else self.model.predict(batch)[:, -1]

    @cached_property
    def reached(self) -> tuple[Float[Tensor, " batch"], Float[Tensor, " batch"]]:
        """The reference's last prediction on the prompts, and on their counterfactuals."""
        predict = self._predicted if self.is_own else self._wanted
        return predict(self.base), predict(self.other)

    @cached_property
    def change(self) -> Float[Tensor, " batch"]:
        """How the counterfactual changes the reference's last prediction."""
        return self.reached[1] - self.reached[0] if self.is_own else self.gap

    @cached_property
    def gap(self) -> Float[Tensor, " batch"]:
        """How the counterfactual changes the ideal last prediction."""
        old = self._wanted(self.base)
        gap = self._wanted(self.other) - old
        is_rounding = gap.norm() < _FLOAT32_ROUNDING * old.norm()
        return gap.where((gap.abs() > _ROUNDING * old.abs().mean()) & ~is_rounding, 0.0)

    def effect(self, changes: Float[Tensor, "batch patch"]) -> Float[Tensor, " patch"]:
        """The share of the reference's change that each patch brings about."""
        return self.gap @ changes / (self.gap @ self.change)

    def effects(
        self, changes: Float[Tensor, "batch patch"], alpha: float = 0.05, own: Tensor | None = None
    ) -> pd.DataFrame:
        """A row for each patch: `effect` with its interval, and the `pairs` whose gap is not 0.

        `own` is `change`, where the caller has it already.
        """
        gap, change = self.gap[:, None], (self.change if own is None else own)[:, None]
        estimate = ratio_interval(changes * gap, change * gap, alpha)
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

    def whole_effect(self, intact: Float[Tensor, "batch 1"]) -> pd.DataFrame:
        """The effect of running the counterfactual prompt itself, for the gate.

        Against the model's own change that would always be 1, so it is then against the ideal.
        """
        if not self.is_own:
            return self.effects(self._predicted(self.other)[:, None] - intact)
        both = torch.stack(self.reached)
        if not self.task.ideal_has_a_size:  # From a logit difference to one of probabilities.
            both = (both / 2).tanh()
        return self.effects(both.diff(dim=0).T, own=self.gap)

    @cached_property
    def news(self) -> Float[Tensor, " batch"] | None:
        """The part of the new ideal answer that cannot be had by losing or negating the old one.

        None if there is no such part, as where a counterfactual flips a choice of two.
        """
        new, blind = self._wanted(self.other), self.task.context_free(self.other)[:, -1]
        news = self._unexplained_in(self.telling, new)
        least = _LEAST_NEWS * (new - blind).square() + _ROUNDING * new.square()
        return news if news.square().sum() > least[self.telling].sum() else None

    @cached_property
    def telling(self) -> Bool[Tensor, " batch"]:
        """The pairs on which a transfer is measured.

        Where many keep their answer, to break just the others would pass for news. So those many
        are left out, unless the rest are a choice of two, which would then have no news at all.
        """
        changes = self.gap.abs() > _UNCHANGED * self.gap.square().mean().sqrt()
        news = self._unexplained_in(changes, new := self._wanted(self.other))
        learned = unexplained(new * changes, self._without_news[:, 1:] * changes[:, None])
        has_news = news.square().sum() > _MUCH_NEWS * learned.square().sum()
        are_many = (~changes).double().mean() > _FEW
        return changes if are_many and has_news else torch.ones_like(changes)

    def _unexplained_in(self, pairs: Bool[Tensor, " batch"], values: Tensor) -> Tensor:
        return unexplained(values * pairs, self._without_news * pairs[:, None])

    @cached_property
    def only_erases(self) -> bool:
        """Whether the new answer needs no context, so that to destroy is to carry."""
        is_blind = self._learned @ self._shown <= _LEAST_NEWS * (self.gap @ self.change)
        return self.news is None and bool(is_blind)

    @cached_property
    def _learned(self) -> Float[Tensor, " batch"]:
        return self._from_context(self._wanted(self.other))

    @cached_property
    def _shown(self) -> Float[Tensor, " batch"]:
        """`_learned`, as far as the reference shows it."""
        return self._from_context(self.reached[1])

    def _from_context(self, answers: Float[Tensor, " batch"]) -> Float[Tensor, " batch"]:
        """The part of `answers` that needs the context, in the pairs where the ideal changes."""
        is_new = self.gap != 0
        return unexplained(answers * is_new, self._without_news[:, 1:] * is_new[:, None])

    @cached_property
    def _without_news(self) -> Float[Tensor, "batch regressor"]:
        """What a broken model can still give: the old answer, one that ignores context, a bias."""
        old = self._wanted(self.base)
        blind = [self.task.context_free(batch)[:, -1] for batch in (self.base, self.other)]
        # Where each prompt has answers of its own, no bias favours the right one.
        bias = torch.full_like(old, self.task.ideal_has_a_size)
        return torch.stack([old, *blind, bias], dim=1)

    def transfer(self, moved: Float[Tensor, " batch"]) -> float:
        """The share of the new answer that a patch brings in. With no `news`, its effect."""
        wanted = self.gap if self.news is None else self.news
        return float(wanted @ moved / (wanted @ self.change))

    def transfer_interval(
        self, moved: Float[Tensor, " batch"], erased: Float[Tensor, " batch"], alpha: float
    ) -> Estimate[float]:
        """`erased` is how the prediction moves when the same site is mean-ablated.

        With no `news`, that tells carrying from destroying: a carrier's patch brings the new answer
        beyond its ablation, and a site that only breaks the answer does so either way. If ablation
        itself brings the new answer, the two look alike, and the interval leaves room for both.
        """
        if self.news is not None:
            brought, whole = (self._unexplained_in(self.telling, x) for x in (moved, self.change))
            return ratio_interval(brought * self.news, whole * self.news, alpha).at()
        effect = ratio_interval(moved * self.gap, self.change * self.gap, alpha).at()
        if self.only_erases:
            return effect
        # Without a size for the answers, ignorance is midway between the two.
        whole = self._shown if self.task.ideal_has_a_size else self.change / 2
        ignorant = self.change - whole

        def further(by: Tensor, past: Tensor) -> Estimate[float]:
            new = self._from_context(by - past) * self._learned
            return ratio_interval(new, whole * self._learned, alpha).at()

        beyond = further(moved, erased)
        if further(erased, ignorant).low > _LEAST_NEWS:
            beyond = beyond._replace(high=max(beyond.high, further(moved, ignorant).high))
        # The contrast only takes credit away, and never turns a patch that does nothing negative.
        return Estimate(*(min(own, max(more, 0)) for own, more in zip(effect, beyond, strict=True)))


def unexplained(values: Tensor, by: Float[Tensor, "batch regressor"]) -> Tensor:
    """What a least-squares fit leaves of `values`."""
    return values - by @ (torch.linalg.pinv(by) @ values)
