"""Counterfactual pairs of prompts, and the effect that a patch has on them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.errors import require_known
from iclprobe.trained_models.base.intervals import ratio_interval
from iclprobe.trained_models.tasks import Batch, Task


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
        return gap.where(gap.abs() > 1e-12, 0.0)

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
