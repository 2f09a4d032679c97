"""Everything that is measured about a model, as tidy tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from math import nan
from pkgutil import resolve_name
from typing import Any

import pandas as pd

from iclprobe.circuits.engine.native import accelerated
from iclprobe.circuits.interchange import interchange
from iclprobe.circuits.subspace import subspace_interchange
from iclprobe.probes.linear import linear_probes
from iclprobe.probes.programs import Program
from iclprobe.probes.roles import Role
from iclprobe.probes.views import showcase
from iclprobe.trained_models.base.errors import InputError, called
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site, parse_heads
from iclprobe.trained_models.tasks import Batch, Task
from iclprobe.trained_models.training.evaluation import behaviour

from ..theory import Roles, Study, chosen_programs, chosen_quantities, named, theories_in
from . import causal, members
from .budget import Budget, Map
from .evidence import Edits, Heads, Sample, joined_tables
from .other_heads import other_heads
from .programs import fidelities
from .rule import MOVED, PLAYED, THRESHOLDS
from .trial import RoleVerdicts, Trial

_MAX_FITTED_PROMPTS, _SUBSPACE_RANK = 4096, 4
_CHANGE_GROUPS = ("lift", "rival", "fit", "adds")
"""Moving one of these needs new patches."""


@dataclass(frozen=True)
class Measurements:
    model: Model
    prompts: int
    seed: int
    roles: Sequence[Role] = field(repr=False)
    tables: dict[str, pd.DataFrame] = field(repr=False)
    fit: bool = False
    map: Map = "full"
    studies: Mapping[str, Any] = field(default_factory=dict, repr=False)
    programs: Sequence[Program] = field(default=(), repr=False)

    @property
    def budget(self) -> Budget:
        return Budget(self.prompts, self.map)

    @property
    def verdicts(self) -> pd.DataFrame:
        return self.tables["verdicts"]

    @cached_property
    def groups(self) -> dict[tuple[str, Role], Heads]:
        """The heads that were tested, by condition and role."""
        heads = self.verdicts.set_index(["condition", "role", "queries"])["heads"]
        return {
            (condition, role): parse_heads(heads[condition, role.name, role.queries])
            for condition in self.model.task.conditions
            for role in self.roles
        }

    def showcase(self, condition: str) -> tuple[Batch, str]:
        """The prompts that the report draws, and a phrase that says which."""
        return showcase(self.model.task, condition, self.seed, self.budget.showcase_prompts)


def has_variables(task: Task) -> bool:
    return bool(task.variables(task.sample(2, stream(0), task.conditions[0])))


def assess(
    model: Model, roles: Roles = None, prompts: int | None = None, seed: int = 0
) -> Measurements:
    """The behaviour, attention scores, verdicts and fidelities alone: what a comparison needs."""
    budget = Budget.of(model, prompts)
    trial = Trial(model, roles, budget.prompts, seed, full=budget.is_full)
    programs = chosen_programs(model.task, roles)
    (judgement,) = trial.judge([THRESHOLDS])
    trial.forget_runs()
    return _assessment(trial, judgement, programs, budget, seed)


def measure(
    model: Model,
    roles: Roles,
    prompts: int | None,
    seed: int,
    fit: bool,
    full: bool,
    on_stage: Callable[[str], None],
) -> Measurements:
    """All that `probe` reports."""
    budget, task = Budget.of(model, prompts, full), model.task
    studies = named("studies", theories_in(roles), task)
    if fits := fit and has_variables(task):
        model.require_fused()
    trial = Trial(model, roles, budget.prompts, seed, budget.is_full, on_stage)
    programs, quantities = chosen_programs(task, roles), chosen_quantities(task, roles)
    moved = [move for move in MOVED if budget.is_full or move[0] not in _CHANGE_GROUPS]
    judgement, *others = trial.judge([THRESHOLDS, *(MOVED[move] for move in moved)])
    on_stage("Measuring the loss, and testing each program")
    findings = _assessment(trial, judgement, programs, budget, seed)
    parts: dict[str, list[pd.DataFrame]] = {
        name: [] for name in ("heads", "outside", "patching", "unexplained", "ablation", "knockout")
    }
    parts["thresholds"] = [
        other.verdicts.assign(threshold=name, value=value)
        for (name, value), other in zip(moved, others, strict=True)
    ]
    for condition in task.conditions:
        on_stage(f"Patching and ablating on {condition} prompts")
        for name, table in _causal_tables(trial, judgement, condition, budget, seed).items():
            parts[name].append(table)
    trial.forget_runs()
    if task.can_join and budget.map != "none":
        on_stage("Moving the hypothesis between prompts")
        parts["interchange"] = [interchange(model, prompts=budget.map_prompts, seed=seed)]
    if fits:
        on_stage("Fitting linear probes")
        linear = linear_probes(model, prompts=min(budget.prompts, _MAX_FITTED_PROMPTS), seed=seed)
        parts["linear"], parts["subspace"] = [linear], []
        for condition, site in _most_readable(linear) if task.can_join else ():
            on_stage(f"Learning a subspace at {site} on {condition} prompts")
            rank, count = min(_SUBSPACE_RANK, model.shape.d_model), budget.map_prompts
            parts["subspace"].append(
                subspace_interchange(
                    model, site, rank=rank, condition=condition, prompts=count, seed=seed
                )
            )
    tables = {
        name: joined_tables(part, causal.COLUMNS.get(name, ())) for name, part in parts.items()
    }
    on_stage("Describing the other heads")
    tables |= other_heads(
        model, trial.roles, quantities, judgement.verdicts, tables["patching"], budget, seed
    )
    tables |= study_tables(model, studies, budget.prompts, seed, on_stage)
    return replace(findings, tables=findings.tables | tables, fit=fit, studies=studies)


def _causal_tables(
    trial: Trial, judgement: RoleVerdicts, condition: str, budget: Budget, seed: int
) -> dict[str, pd.DataFrame]:
    """All that is measured on the testing prompts shares one set of unpatched runs."""
    model, fresh = trial.model, trial.testing[condition]
    tables, strongest, losses = {}, {}, {}
    if budget.map != "none":
        mapped = Sample(model, (), condition, budget.map_prompts, seed, "map")
        tables["patching"] = patching = causal.patching_map(mapped, budget.is_full)
        is_noise = patching["counterfactual"].isin(_noise(model, judgement, condition))
        patching.loc[is_noise, ["effect", "low", "high"]] = nan
        own = judgement.verdicts[judgement.verdicts["condition"] == condition]
        # A pattern that has no effect, or is not enough, explains nothing.
        placed = own[~own["verdict"].isin(("pattern-only", "refuted"))]
        explained = (*_heads_of(placed), *parse_heads(" ".join(own["opposing"])))
        strongest = causal.strongest_sites(patching, explained, THRESHOLDS.unexplained)
    if groups := {
        r: g.heads for (c, r), g in judgement.groups.items() if c == condition and g.heads
    }:
        reference = trial.choosing[condition].batch
        losses["ablation"] = causal.ablations(fresh, reference, groups, budget.is_full)
    if confinable := {
        role: heads
        for role, heads in groups.items()
        if role.keeps and not (model.config.is_signed or causal.lacks_keys(role, fresh))
    }:
        losses["knockout"] = causal.knockouts(fresh, confinable)
    runs = chain(zip(strongest.values()), *(own.runs for own in losses.values()))
    tables |= beside_verdicts(trial, judgement, condition, runs)
    tables["unexplained"] = causal.unexplained_heads(strongest, fresh, THRESHOLDS.unexplained)
    return tables | {name: own.table() for name, own in losses.items()}


def beside_verdicts(
    trial: Trial, judgement: RoleVerdicts, condition: str, also: Iterable[Edits] = ()
) -> dict[str, pd.DataFrame]:
    """The groups' `heads` one by one, and the heads `outside` those that play a role.

    The runs in `also` are made with theirs.
    """
    fresh, noise = trial.testing[condition], _noise(trial.model, judgement, condition)
    groups = [
        group
        for (own, role), group in judgement.groups.items()
        if own == condition and group.heads and not noise & {*role.test.counterfactuals}
    ]
    played = judgement.verdicts.query(f"condition == @condition and verdict in {PLAYED}")
    runs = chain(members.runs(fresh, groups), also)
    outside = causal.heads_outside(fresh, _heads_of(played), runs)
    lifts = trial.choosing[condition].lifts
    return {
        "heads": members.each_head(fresh, groups, lifts, THRESHOLDS.apart),
        "outside": outside[~outside["counterfactual"].isin(noise)],
    }


def _noise(model: Model, judgement: RoleVerdicts, condition: str) -> set[str]:
    """The counterfactuals under which an effect would be a share of next to nothing."""
    failed = judgement.gates.query("condition == @condition and not passed")["counterfactual"]
    return set(failed) if model.reference == "model" else set()


def study_tables(
    model: Model,
    studies: Mapping[str, Any],
    prompts: int,
    seed: int,
    on_stage: Callable[[str], None],
) -> dict[str, pd.DataFrame]:
    tables: dict[str, pd.DataFrame] = {}
    for name, study in studies.items():
        if isinstance(study, Study):
            tables |= resolve_name(study.tables)(model, prompts, seed, on_stage)
            continue
        on_stage(f"Running the study {name}")
        table = called(f"study {name}", study, model, prompts, seed)
        if not isinstance(table, pd.DataFrame):
            raise InputError(f"study {name} gives a {type(table).__name__}; return a DataFrame")
        tables[f"study_{name}"] = _with_index(table)
    return tables


def _with_index(table: pd.DataFrame) -> pd.DataFrame:
    """An index is neither written nor shown, and that of a `groupby` holds the rows' names."""
    names = [*table.index.names]
    is_telling = any(names) or not pd.api.types.is_integer_dtype(table.index)
    new = [at for at, own in enumerate(names) if own is None or own not in [*table, *names[:at]]]
    return table.reset_index(new) if is_telling and new else table


def _assessment(
    trial: Trial, judgement: RoleVerdicts, programs: Sequence[Program], budget: Budget, seed: int
) -> Measurements:
    task = trial.model.task
    scored = [(sample, s) for sample in trial.testing.values() for s in sample.scores.values()]

    def by_condition(table: Callable[..., pd.DataFrame]) -> pd.DataFrame:
        joined = joined_tables(
            table(sample, s).assign(condition=sample.condition) for sample, s in scored
        )
        return joined[["condition", *joined.columns.drop("condition")]]

    tables = {
        "verdicts": judgement.verdicts,
        "gate": judgement.gates,
        "programs": fidelities(trial.model, programs, budget, seed),
        "behaviour": behaviour(accelerated(trial.model), budget.behaviour_prompts, seed),
        "attention": by_condition(lambda _, scores: scores.table()),
        "attention_by_example": by_condition(lambda _, scores: scores.table_by_example()),
    }
    if task.groups(scored[0][0].batch):
        tables[f"attention_by_{task.group_name}"] = by_condition(
            lambda sample, scores: scores.table_by_group(task.group_name, task.groups(sample.batch))
        )
    return Measurements(
        trial.model, budget.prompts, seed, trial.roles, tables, map=budget.map, programs=programs
    )


def _heads_of(verdicts: pd.DataFrame) -> Heads:
    return parse_heads(" ".join(verdicts["heads"]))


def _most_readable(linear: pd.DataFrame) -> list[tuple[str, Site]]:
    """In each region, the earliest layer from which the first hidden variable is read best."""
    first = linear["variable"].iloc[0]
    found = linear[linear["variable"] == first].query("control == 'none' and low > 0").round(2)
    best = found.sort_values(["r2", "layer"], ascending=[False, True])
    best = best.drop_duplicates(["condition", "positions"]).sort_index()
    return [(r.condition, Site("resid", r.layer, None, r.positions)) for r in best.itertuples()]


CLAIM = ["condition", "role", "queries"]
NOT_JUDGED = "not judged"


def rows_of(table: pd.DataFrame, condition: str, role: str, queries: str) -> pd.DataFrame:
    """Those of one claim."""
    return table[(table[CLAIM] == [condition, role, queries]).all(axis=1)]


def verdicts_of(findings: Measurements, role: Role) -> dict[str, str]:
    """The role's verdict under each condition."""
    rows = findings.verdicts
    own = rows[(rows["role"] == role.name) & (rows["queries"] == role.queries)]
    return dict(zip(own["condition"], own["verdict"], strict=True))


def unlearned_conditions(findings: Measurements) -> list[str]:
    gates = findings.tables["gate"]
    if findings.model.reference == "model":  # Each role needs only its own counterfactuals.
        passed = gates_in_use(findings).groupby("condition", sort=False)["passed"].any()
        return list(passed.index[~passed])
    return list(gates.loc[~gates["passed"], "condition"].unique())


def gates_in_use(findings: Measurements) -> pd.DataFrame:
    used = {name for role in findings.roles for name in role.test.counterfactuals}
    return findings.tables["gate"][findings.tables["gate"]["counterfactual"].isin(used)]


@dataclass(frozen=True)
class Lineup:
    """Several models' measurements side by side."""

    findings: Mapping[str, Measurements]
    """By a name that is unique to each model."""

    def table(self, name: str) -> pd.DataFrame:
        """One of the findings' tables for all the models, with a `model` column."""
        tables = {model: found.tables[name] for model, found in self.findings.items()}
        return pd.concat(tables, names=["model"]).reset_index(level=0).reset_index(drop=True)

    @property
    def steps(self) -> dict[str, int]:
        """Each model's training step, if they are all snapshots of one run. Otherwise empty."""
        records = {name: found.model.config.training or {} for name, found in self.findings.items()}
        steps = {name: own["step"] for name, own in records.items() if "step" in own}
        kinds = [(own.get("recipe"), own.get("origin")) for own in records.values()]
        is_one_run = all(kind[0] and kind == kinds[0] for kind in kinds)
        return steps if is_one_run and 1 < len(set(steps.values())) == len(records) else {}

    @property
    def verdicts(self) -> pd.DataFrame:
        """A row for each claim and a column for each model."""
        every = self.table("verdicts")
        if every.empty:
            return pd.DataFrame(columns=[*CLAIM, *self.findings]).set_index(CLAIM)
        order = pd.MultiIndex.from_frame(every[CLAIM].drop_duplicates())
        wide = every.pivot(index=CLAIM, columns="model", values="verdict")
        wide = wide.reindex(index=order, columns=list(self.findings)).fillna(NOT_JUDGED)
        conditions = list(every["condition"].unique())
        return wide.reindex(conditions, level="condition")

    def differs(self) -> pd.Series:
        """For each claim, whether two models on which it was judged got different verdicts."""
        return self.verdicts.mask(self.verdicts == NOT_JUDGED).nunique(axis=1) > 1
