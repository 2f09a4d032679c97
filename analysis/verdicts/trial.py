"""Joining pattern evidence and causal evidence into verdicts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from iclprobe.probes.attention import SCORES
from iclprobe.probes.roles import Role, check_roles
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.intervals import (
    MIN_PROMPTS,
    RELIABLE_PROMPTS,
    Estimate,
    lowest,
)
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site, name_heads, name_sites, parse_heads
from iclprobe.trained_models.tasks.prompts.rows import alike
from iclprobe.trained_models.tasks.prompts.task import PromptTask

from ..theory import Roles, chosen_roles
from .budget import require_probe_limits, require_probe_memory
from .doubts import doubt
from .edits import Edits, Heads, Whole, path_of, sites_of
from .evidence import Sample
from .groups import Group, choose
from .rule import PLAYED, THRESHOLDS, Thresholds
from .shortlist import Shortlist

_MIN_AMBIGUOUS_PROMPTS = 10
_ADDRESS = ("condition", "role", "queries", "layer", "head", "example")


def with_ends(name: str) -> tuple[str, str, str]:
    """The columns of an estimate."""
    return name, f"{name}_low", f"{name}_high"


def ends(name: str, estimate: Estimate[float]) -> dict[str, float]:
    return dict(zip(with_ends(name), estimate, strict=True))


_TEXT = (
    *("with_pattern", "dropped", "reason", "opposing"),
    *("other_route", "excused", "weakest", "into"),
)
VERDICT_COLUMNS = (
    *("condition", "role", "queries", "heads", "counterfactual", "site"),
    *("effect", "low", "high", "verdict", "measure", "pairs", *_TEXT, "lift"),
    *(column for name in ("transfer", "imposed", "ablated") for column in with_ends(name)),
)


@dataclass(frozen=True)
class RoleVerdicts:
    verdicts: pd.DataFrame
    """A row for each condition and claim. docs/reference/verdicts.md has the columns."""
    gates: pd.DataFrame
    groups: dict[tuple[str, Role], Group]
    """By condition and role."""


class Trial:
    """Groups are chosen on one sample and tested on a fresh one, under any thresholds."""

    def __init__(
        self,
        model: Model,
        roles: Roles = None,
        prompts: int = 1024,
        seed: int = 0,
        full: bool = True,
        on_stage: Callable[[str], None] = lambda stage: None,
    ) -> None:
        self.model, self.full, self.on_stage, task = model, full, on_stage, model.task
        self.roles = chosen_roles(task, roles)
        _check(model, self.roles, prompts)
        on_stage("Drawing the prompts")
        self.choosing, self.testing = (
            {c: Sample(model, self.roles, c, prompts, seed, purpose) for c in task.conditions}
            for purpose in ("choose", "test")
        )
        for sample in self.testing.values():
            _require_changes(sample)
        # Choosing takes many patches, and needs no intervals from them.
        few = max(RELIABLE_PROMPTS, prompts // 4)
        self.trying = dict(self.choosing)
        for condition in task.conditions if few < prompts else ():
            self.trying[condition] = Sample(model, self.roles, condition, few, seed, "choose")
            self.choosing[condition].engine.prompts = 0  # No patch would use its runs again.

    def judge(self, variants: Sequence[Thresholds], only: str | None = None) -> list[RoleVerdicts]:
        """A judgement under each set of thresholds, in every condition or `only` one.

        Each patch is run once for all the sets.
        """
        groups: list[dict[tuple[str, Role], Group]] = [{} for _ in variants]
        effects = []
        for condition in self.model.task.chosen_conditions(only):
            fresh = self.testing[condition]
            self.on_stage(f"Choosing each role's heads on {condition} prompts")
            # Each sample is done with before the next is run, so that only one's runs are kept.
            with self.trying[condition].engine.with_more_room():
                self._require_finite(self.trying[condition].intact)
                chosen = self._choose(condition, variants)
            self.on_stage(f"Testing each role on {condition} prompts")
            effects.append(fresh.whole_prompt_effects())
            self._require_finite(torch.tensor(effects[-1]["effect"].to_numpy()))
            for index, role in product(range(len(variants)), self.roles):
                groups[index][condition, role] = chosen[index, role]
            fresh.prepare(edits for group in chosen.values() for edits in _runs(group, fresh))
        gates = pd.concat(effects, ignore_index=True)
        return [self._judgement(gates, *pair) for pair in zip(groups, variants, strict=True)]

    def _require_finite(self, numbers: Tensor) -> None:
        if not numbers.isfinite().all():
            raise InputError(
                f"no effect can be measured on {self.model.name}: its predictions are not finite"
            )

    def _choose(
        self, condition: str, variants: Sequence[Thresholds]
    ) -> dict[tuple[int, Role], Group]:
        """A path waits for the group into which it leads: that of the first thresholds."""
        sample, trying = self.choosing[condition], self.trying[condition]
        chosen: dict[tuple[int, Role], Group] = {}
        paths = [role for role in self.roles if role.test.into]
        for roles in ([role for role in self.roles if role not in paths], *([p] for p in paths)):
            wanted = list(product(range(len(variants)), roles))
            shortlists = [Shortlist(sample, role, variants[index]) for index, role in wanted]
            chosen.update(zip(wanted, choose(shortlists, trying, self.full), strict=True))
            for role, own in product(roles, (trying, self.testing[condition])):
                heads = (*own.players.get(role.name, ()), *chosen[0, role].heads)
                own.players[role.name] = tuple(dict.fromkeys(heads))
        return chosen

    def forget_runs(self) -> None:
        for sample in self.testing.values():
            sample.forget_runs()

    def corrected_alpha(self, thresholds: Thresholds) -> float:
        """Bonferroni's correction, over every claim that could be judged.

        A claim's own tests need none among them, since it must pass them all.
        """
        claims = sum(1 + 2 * role.claims_uniformity for role in self.roles)
        return thresholds.alpha / (claims * len(self.testing))

    def _judgement(
        self, gates: pd.DataFrame, groups: dict[tuple[str, Role], Group], thresholds: Thresholds
    ) -> RoleVerdicts:
        is_own = self.model.reference == "model"
        passed = thresholds.passed(gates, is_own)
        gates = gates.assign(passed=passed & (not self.model.config.sees_answers))
        rows = []
        for (condition, role), group in groups.items():
            row = {
                "condition": condition,
                "role": role.name,
                "queries": role.queries,
                "counterfactual": role.test.counterfactual,
                "site": name_sites(sites_of(role.test, group.heads)),
                "measure": "effect",
                "into": name_sites(self.testing[condition].readers(role.test)),
                "lift": pd.Series(self.choosing[condition].lifts[role].value).max(),
            }
            for name in ("heads", "with_pattern", "dropped", "opposing", "other_route", "excused"):
                row[name] = name_heads(getattr(group, name))
            if group.heads:
                own = gates[gates["condition"] == condition]
                if is_own:  # A model need not follow every counterfactual, only those in use.
                    own = own[own["counterfactual"].isin(role.test.counterfactuals)]
                row |= self._tested(condition, group, thresholds, own)
            else:
                row["verdict"], row["reason"] = self._without_heads(condition, group, thresholds)
            rows.append(row)
            has_shares = role.claims_uniformity and not self.model.config.is_signed
            if has_shares and row["verdict"] in PLAYED:
                rows += self._uniformity_rows(condition, role, group.heads, thresholds)
        blank = dict.fromkeys(("heads", "counterfactual", "site", *_TEXT), "")
        verdicts = pd.DataFrame([blank | row for row in rows], columns=VERDICT_COLUMNS)
        return RoleVerdicts(verdicts.assign(pairs=verdicts["pairs"].astype("Int64")), gates, groups)

    def _without_heads(
        self, condition: str, group: Group, thresholds: Thresholds
    ) -> tuple[str, str]:
        lifts = self.choosing[condition].lifts[group.role]
        if lifts.value.isnan().all():
            return "inconclusive", "unscored"
        if group.needs_idle_heads:
            return "inconclusive", "idle-heads"
        if group.with_pattern:
            return "refuted", "rival"
        if (lifts.high >= thresholds.lift).any():
            return "inconclusive", "near-lift"
        return "refuted", "no-lift"

    def _tested(
        self, condition: str, group: Group, thresholds: Thresholds, gates: pd.DataFrame
    ) -> dict[str, Any]:
        sample, alpha, role = self.testing[condition], self.corrected_alpha(thresholds), group.role
        transfers = sample.transfers(role, group.heads, group.given, alpha)
        found = {
            "transfer": lowest(transfers.values()),
            "imposed": sample.kept(group.imposed, alpha),
            "ablated": sample.kept_at_best(group.ablations, alpha),
        }
        verdict, reason = thresholds.on_group(found["transfer"], found["imposed"])
        if verdict in PLAYED and _is_spare(group, sample, thresholds, alpha):
            verdict, reason = "redundant", "other-route"
        if why := doubt(verdict, found["transfer"], group, sample, gates, thresholds):
            verdict, reason = "inconclusive", why
        return {
            **sample.effect(_whole(group), alpha),
            **{column: x for name, own in found.items() for column, x in ends(name, own).items()},
            "weakest": min(transfers, key=lambda name: transfers[name].value),
            "verdict": verdict,
            "reason": reason,
        }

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
        claims = {"uniformity": (name_heads(heads), [float(x[members].min()) for x in each])}
        if self.model.task.has_scalar_tokens:  # Otherwise a key has no one weight in the output.
            claims["output-uniformity"] = "", list(sample.output_uniformity(role, alpha).at())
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


def as_judged(verdicts: pd.DataFrame) -> pd.DataFrame:
    """With the `value`, `low` and `high` that each verdict rests on: a transfer, or an overlap."""
    is_role, names = verdicts["measure"] == "effect", ("effect", "low", "high")
    found = [
        verdicts[transfer].where(is_role, verdicts[overlap])
        for transfer, overlap in zip(with_ends("transfer"), names, strict=True)
    ]
    return verdicts.assign(**dict(zip(Estimate._fields, found, strict=True)))


def _is_spare(group: Group, sample: Sample, thresholds: Thresholds, alpha: float) -> bool:
    """Whether some ablation keeps the answer, and the part of it that the role is about."""

    def survives(way: Edits) -> bool:
        return sample.kept(way, alpha / len(group.ablations)).low >= thresholds.kept

    return bool(group.other_route) or any(
        survives(way)
        and survives(wide)
        and sample.change_kept(way, group.role.test.counterfactual) > thresholds.supported
        for way, wide in zip(group.ablations, group.wide_ablations, strict=True)
    )


def _whole(group: Group) -> Whole:
    test = group.role.test
    return Whole(sites_of(test, group.heads), test.counterfactual, path_of(test))


def _runs(group: Group, sample: Sample) -> Iterator[Edits]:
    if group.heads:
        yield from ((_whole(group),), group.imposed, *group.ablations)
        yield from sample.transfer_runs(group.role, group.heads, group.given)


def _require_changes(sample: Sample) -> None:
    changed = sample.model.reference_name if sample.model.has_estimator else "the ideal prediction"
    more = "use more prompts, " * (len(sample.batch) < RELIABLE_PROMPTS)
    for name in (name for name, pairs in sample.pairs.items() if not pairs.gap.any()):
        raise InputError(
            f"no effect can be measured under {name!r}, which changed {changed} in none of "
            f"{len(sample.batch):,} {sample.condition} prompts; {more}make it bring targets and "
            "hidden up to date, or take it out of the task's counterfactuals"
        )


def _check(model: Model, roles: Sequence[Role], prompts: int) -> None:
    require_probe_limits(model.name, model.shape, prompts)
    require_probe_memory(model.task, model.shape, prompts)
    if not (examples := model.task.sample(MIN_PROMPTS, stream(0)).example_of).any():
        raise InputError(f"{model.name} has one example a prompt, so there is no context to probe")
    if examples.min() < 0:
        raise InputError(f"task {model.task.name!r} has a negative example_of; count from 0")
    check_roles(model.task, roles)
    if model.task.group_name in (*_ADDRESS, *SCORES, "fit"):
        raise InputError(f"a column is named {model.task.group_name!r} already; change group_name")
    if isinstance(task := model.task, PromptTask):
        if task.metric != "logit-difference":
            raise InputError("roles are judged on the logit difference; drop them, or the metric")
        if (rows := len(alike(task.grid.prompts.rows))) < MIN_PROMPTS:
            raise InputError(
                f"{task.file} has {rows} different rows, and a role is chosen on one half and "
                f"tested on the other; give at least {MIN_PROMPTS}"
            )
    for role in (role for role in roles if role.test.into):
        if not model.is_fused or model.shape.normalises_stream:
            raise InputError(
                f"role {role.name!r} is tested along a path, which needs edges, and {model.name} "
                "has none; leave out into"
            )
        for head in parse_heads(role.test.into):
            Site("z", *head).check(model.shape)
