"""Joining pattern evidence and causal evidence into verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from iclprobe.probes.roles import Role, check_roles
from iclprobe.trained_models.base.errors import InputError, require_count
from iclprobe.trained_models.base.intervals import MAX_PROMPTS, MIN_PROMPTS
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import name_heads, name_sites

from ..theory import Roles, chosen_roles
from .evidence import Heads, Sample, sites_of
from .rule import THRESHOLDS, Thresholds, candidates, heads_with_lift, lacks_keys, pruned, subgroups

# Each head's scores are kept for each prompt, for the bootstrap: about 1 KB in all.
_MAX_PROMPTS_TIMES_HEADS = 1_000_000
_MIN_AMBIGUOUS_PROMPTS = 10
_COLUMNS = (
    *("condition", "role", "queries", "heads", "counterfactual", "site"),
    *("effect", "low", "high", "verdict", "measure", "pairs", "with_pattern", "dropped"),
)


@dataclass(frozen=True)
class RoleVerdicts:
    verdicts: pd.DataFrame
    """A row for each condition and claim. `measure` says what `effect` holds, `with_pattern`
    lists the heads with enough lift, and `dropped` those pruned for adding nothing."""
    gates: pd.DataFrame
    groups: dict[tuple[str, Role], Heads]
    """The heads that were tested, by condition and role."""


class Trial:
    """Groups are chosen on one sample and tested on a fresh one, under any thresholds."""

    def __init__(
        self,
        model: Model,
        roles: Roles = None,
        prompts: int = 1024,
        seed: int = 0,
        prunes: bool = True,
    ) -> None:
        self.model, self.prunes, task = model, prunes, model.task
        self.roles = chosen_roles(task, roles)
        _check(model, self.roles, prompts)
        self.choosing, self.testing = (
            {c: Sample(model, self.roles, c, prompts, seed, purpose) for c in task.conditions}
            for purpose in ("choose", "test")
        )

    def _whole_prompt_effects(self) -> pd.DataFrame:
        effects = pd.concat(
            [sample.whole_prompt_effects() for sample in self.testing.values()], ignore_index=True
        )
        if effects["effect"].isna().any():
            raise InputError(
                f"no effect can be measured on {self.model.name}: its predictions are not finite, "
                "or no counterfactual changes the ideal prediction"
            )
        return effects

    def judge(self, variants: Sequence[Thresholds]) -> list[RoleVerdicts]:
        """A judgement under each set of thresholds. Each patch is run once for all of them."""
        gates = self._whole_prompt_effects()
        groups: list[dict[tuple[str, Role], Heads]] = [{} for _ in variants]
        for condition, sample in self.choosing.items():
            offered = {
                (index, role): candidates(role, sample.scores, thresholds.lift)
                for index, thresholds in enumerate(variants)
                for role in self.roles
            }
            sample.prepare(
                (role.test, part)
                for (_, role), heads in offered.items()
                if self.prunes
                for part in subgroups(heads)
            )
            for (index, role), heads in offered.items():
                effect = partial(sample.effect, role.test)
                kept = pruned(heads, effect, variants[index]) if self.prunes else heads
                groups[index][condition, role] = kept
            self.testing[condition].prepare(
                (role.test, heads)
                for chosen in groups
                for role in self.roles
                if (heads := chosen[condition, role])
            )
        return [self._judgement(gates, *pair) for pair in zip(groups, variants, strict=True)]

    def corrected_alpha(self, thresholds: Thresholds) -> float:
        """Bonferroni's correction, over every claim that could be judged."""
        claims = sum(1 + 2 * role.claims_uniformity for role in self.roles)
        return thresholds.alpha / (claims * len(self.testing))

    def _judgement(
        self, gates: pd.DataFrame, groups: dict[tuple[str, Role], Heads], thresholds: Thresholds
    ) -> RoleVerdicts:
        gates = gates.assign(
            passed=gates["effect"].map(thresholds.passes_gate)
            & (not self.model.config.sees_answers)
        )
        learned = gates.groupby("condition")["passed"].all()
        rows = []
        for (condition, role), heads in groups.items():
            row = self._role_row(condition, role, heads, thresholds, bool(learned[condition]))
            rows.append(row)
            has_shares = role.claims_uniformity and not self.model.config.is_signed
            if has_shares and row["verdict"] == "supported":
                rows += self._uniformity_rows(condition, role, heads, thresholds)
        verdicts = pd.DataFrame(rows, columns=_COLUMNS).astype({"pairs": "Int64"})
        text = ["heads", "counterfactual", "site", "with_pattern", "dropped"]
        return RoleVerdicts(verdicts.fillna(dict.fromkeys(text, "")), gates, groups)

    def _role_row(
        self, condition: str, role: Role, heads: Heads, thresholds: Thresholds, learned: bool
    ) -> dict[str, Any]:
        scores = self.choosing[condition].scores
        offered = candidates(role, scores, thresholds.lift)
        row = {
            "condition": condition,
            "role": role.name,
            "queries": role.queries,
            "heads": name_heads(heads),
            "counterfactual": role.test.counterfactual,
            "site": name_sites(sites_of(role.test, heads)),
            "measure": "effect",
            "with_pattern": name_heads(heads_with_lift(scores[role], thresholds.lift)),
            "dropped": name_heads(head for head in offered if head not in heads),
        }
        if not heads:
            # With no row to score, or no room above the null, the pattern was never looked for.
            unscored = scores[role].mean("lift").isnan().all()
            close = candidates(role, scores, thresholds.lift, at_best=True)
            return row | {"verdict": "inconclusive" if unscored or close else "refuted"}
        found = self.testing[condition].estimate(role.test, heads, self.corrected_alpha(thresholds))
        supportable = learned and not lacks_keys(role, scores[role])
        verdict = thresholds.on_effect(found["low"], found["high"], supportable)
        return row | found.to_dict() | {"verdict": verdict}

    def _uniformity_rows(
        self, condition: str, role: Role, heads: Heads, thresholds: Thresholds
    ) -> list[dict[str, Any]]:
        """Head by head: the mean of two heads that each pick one key can look uniform."""
        sample, alpha = self.testing[condition], self.corrected_alpha(thresholds)
        scores = sample.scores[role]
        if scores.by_prompt["ambiguous"][:, 0].count_nonzero() < _MIN_AMBIGUOUS_PROMPTS:
            return []
        members = [scores.heads.index(head) for head in heads]
        each = sample.head_uniformity(role, alpha / len(heads))
        output = sample.output_uniformity(role, alpha)
        claims = {
            "uniformity": (name_heads(heads), [float(x[members].min()) for x in each]),
            "output-uniformity": ("", list(output.at())),
        }
        return [
            {
                "condition": condition,
                "role": f"{role.name}-{measure}",
                "queries": role.queries,
                "heads": names,
                "measure": measure,
                "verdict": thresholds.on_uniformity(*numbers[1:]),
                **dict(zip(("effect", "low", "high"), numbers, strict=True)),
            }
            for measure, (names, numbers) in claims.items()
        ]


def judge(model: Model, roles: Roles = None, prompts: int = 1024, seed: int = 0) -> RoleVerdicts:
    """The verdicts alone, without the rest of a report."""
    return Trial(model, roles, prompts, seed).judge([THRESHOLDS])[0]


def _check(model: Model, roles: Sequence[Role], prompts: int) -> None:
    require_count("prompts", prompts, MIN_PROMPTS, MAX_PROMPTS)
    if prompts > (most := _MAX_PROMPTS_TIMES_HEADS // len(model.shape.heads)):
        raise InputError(f"with {model.name}'s many heads, prompts must be at most {most:,}")
    if not model.task.sample(1, stream(0)).example_of.any():
        raise InputError(f"{model.name} has one example a prompt, so there is no context to probe")
    check_roles(model.task, roles)
