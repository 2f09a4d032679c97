"""One sample of prompts, and what has been measured on it."""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from iclprobe.circuits.engine import changes_under, interventions
from iclprobe.circuits.pairs import Pairs
from iclprobe.probes.attention import RoleScores, output_uniformity, score_heads
from iclprobe.probes.roles import CausalTest, Role
from iclprobe.trained_models.base.intervals import Estimate
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Head, Site

Heads = tuple[Head, ...]
Patch = tuple[CausalTest, Heads]


def sites_of(test: CausalTest, heads: Heads) -> list[Site]:
    return [Site(test.component, layer, head, test.positions) for layer, head in heads]


class Sample:
    """Prompts drawn for one `purpose`, independent of those for any other."""

    def __init__(
        self,
        model: Model,
        roles: Sequence[Role],
        condition: str,
        prompts: int,
        seed: int,
        purpose: str,
    ) -> None:
        self.model, self.roles, self.condition = model, roles, condition
        task, generator = model.task, stream(seed, purpose, condition)
        self.batch = task.sample(prompts, generator, condition)
        self.pairs = {
            name: Pairs(
                task, condition, name, self.batch, task.counterfactual(self.batch, name, generator)
            )
            for name in task.counterfactuals
        }
        self._changes: dict[Patch, Tensor] = {}
        # Judging under other thresholds asks for the same intervals again.
        self.estimate = cache(self._estimate)
        self.head_uniformity = cache(self._head_uniformity)
        self.output_uniformity = cache(partial(output_uniformity, model, self.batch))

    @cached_property
    def scores(self) -> dict[Role, RoleScores]:
        return score_heads(self.model, self.batch, self.roles)

    @cached_property
    def intact(self) -> Float[Tensor, "batch 1"]:
        """The last prediction, with nothing patched."""
        return self.model.predict(self.batch)[:, -1:]

    def prepare(self, patches: Iterable[Patch]) -> None:
        """Run many patches at once, which shares the unpatched runs among them."""
        if new := [patch for patch in dict.fromkeys(patches) if patch not in self._changes]:
            patched = [
                interventions.Patch(sites_of(test, heads), self.pairs[test.counterfactual].other)
                for test, heads in new
            ]
            moved = changes_under(self.model, self.batch, patched)
            self._changes |= zip(new, moved.split(1, dim=1), strict=True)

    def effect(self, test: CausalTest, heads: Heads) -> float:
        self.prepare([(test, heads)])
        return float(self.pairs[test.counterfactual].effect(self._changes[test, heads]))

    def _estimate(self, test: CausalTest, heads: Heads, alpha: float) -> pd.Series:
        """The effect with its interval, as a row of `Pairs.effects`."""
        self.prepare([(test, heads)])
        return self.pairs[test.counterfactual].effects(self._changes[test, heads], alpha).iloc[0]

    def _head_uniformity(self, role: Role, alpha: float) -> Estimate:
        return self.scores[role].interval("uniformity", alpha)

    def whole_prompt_effects(self) -> pd.DataFrame:
        """The effect of running each counterfactual prompt itself."""
        return pd.concat(
            pairs.effects(self.model.predict(pairs.other)[:, -1:] - self.intact)
            for pairs in self.pairs.values()
        )


def joined_tables(
    tables: Iterable[pd.DataFrame], columns_if_none: Sequence[str] = ()
) -> pd.DataFrame:
    """Empty tables are left out, as they would change the columns' types."""
    every = list(tables) or [pd.DataFrame(columns=["condition", *columns_if_none])]
    return pd.concat([table for table in every if len(table)] or every[:1], ignore_index=True)
