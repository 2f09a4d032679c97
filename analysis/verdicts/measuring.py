"""Making all the measurements of a probe, or the few that a comparison needs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from math import nan
from pkgutil import resolve_name
from typing import Any

import pandas as pd
import torch

from iclprobe.circuits.engine.native import accelerated
from iclprobe.circuits.engine.threads import on_threads
from iclprobe.circuits.interchange import interchange
from iclprobe.circuits.subspace import subspace_interchange
from iclprobe.probes.attention import RoleScores
from iclprobe.probes.linear import linear_probes
from iclprobe.probes.roles import Quantities
from iclprobe.trained_models.base.errors import InputError, called
from iclprobe.trained_models.network.hooks import attention_patterns
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site, parse_heads
from iclprobe.trained_models.training.evaluation import behaviour

from .. import forks
from ..theory import Roles, Study, chosen_programs, chosen_quantities, named, theories_in
from . import causal, members
from .budget import Budget
from .edits import Edits, Heads
from .evidence import Sample, joined_tables
from .findings import Measurements, has_variables
from .other_heads import other_heads
from .programs import fidelities
from .rule import MOVED, PLAYED, THRESHOLDS
from .trial import RoleVerdicts, Trial

Tables = dict[str, pd.DataFrame]

_MAX_FITTED_PROMPTS, _SUBSPACE_RANK = 4096, 4
_CHANGE_GROUPS = ("lift", "rival", "fit", "adds")
"""Moving one of these needs new patches."""


def assess(
    model: Model, roles: Roles = None, prompts: int | None = None, seed: int = 0
) -> Measurements:
    """The behaviour, attention scores, verdicts and fidelities alone: what a comparison needs."""
    jobs = _Jobs(model, roles, Budget.of(model, prompts), seed, lambda stage: None)
    (judgement,) = jobs.trial.judge([THRESHOLDS])
    jobs.trial.forget_runs()
    scores = _by_name([*map(jobs.attention, model.task.conditions)])
    return jobs.found(_tables_of(judgement) | jobs.fidelities() | jobs.behaviour() | scores)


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
    jobs, quantities = _Jobs(model, roles, budget, seed, on_stage), chosen_quantities(task, roles)
    # The first job stays in this process, and the others need no TransformerLens.
    early = [jobs.behaviour_then_lens, jobs.fidelities]
    if budget.map != "none":
        early += [partial(jobs.patching, condition) for condition in task.conditions]
        early += [jobs.interchange] * task.can_join
    tables = _gathered(model, early)
    patching = tables.get("patching", _blank("patching"))
    tables |= _gathered(
        model, [partial(jobs.judged, c, patching, quantities) for c in task.conditions]
    )
    by_threshold = tables["thresholds"].groupby(["threshold", "value"], sort=False)
    tables["thresholds"] = joined_tables(rows for _, rows in by_threshold)
    tables |= jobs.fitted() if fits else {}
    tables |= study_tables(model, studies, budget.prompts, seed, on_stage)
    return replace(jobs.found(tables), fit=fit, studies=studies)


class _Jobs:
    """Each gives some tables, and draws its own prompts, so they can be done in any order."""

    def __init__(
        self, model: Model, roles: Roles, budget: Budget, seed: int, on_stage: Callable[[str], None]
    ) -> None:
        self.model, self.budget, self.seed, self.on_stage = model, budget, seed, on_stage
        self.trial = Trial(model, roles, budget.prompts, seed, budget.is_full, on_stage)
        self.programs = chosen_programs(model.task, roles)

    def found(self, tables: Tables) -> Measurements:
        sample = self.model, self.budget.prompts, self.seed, self.trial.roles
        return Measurements(*sample, tables, map=self.budget.map, programs=self.programs)

    def behaviour(self) -> Tables:
        self.on_stage("Measuring the loss")
        prompts = self.budget.behaviour_prompts
        return {"behaviour": behaviour(accelerated(self.model), prompts, self.seed)}

    def behaviour_then_lens(self) -> Tables:
        """Loading TransformerLens takes seconds, which every later fork would otherwise spend."""
        tables = self.behaviour()
        attention_patterns(self.model, next(iter(self.trial.testing.values())).batch[:1])
        return tables

    def fidelities(self) -> Tables:
        self.on_stage("Testing each program")
        return {"programs": fidelities(self.model, self.programs, self.budget, self.seed)}

    def patching(self, condition: str) -> Tables:
        self.on_stage(f"Mapping the effects on {condition} prompts")
        sample = Sample(self.model, (), condition, self.budget.map_prompts, self.seed, "map")
        return {"patching": causal.patching_map(sample, self.budget.is_full)}

    def interchange(self) -> Tables:
        self.on_stage("Moving the hypothesis between prompts")
        prompts = self.budget.map_prompts
        return {"interchange": interchange(self.model, prompts=prompts, seed=self.seed)}

    def attention(self, condition: str) -> Tables:
        sample, task = self.trial.testing[condition], self.model.task
        makers: dict[str, Callable[[RoleScores], pd.DataFrame]] = {
            "attention": RoleScores.table,
            "attention_by_example": RoleScores.table_by_example,
        }
        if groups := task.groups(sample.batch):
            by_group = partial(RoleScores.table_by_group, column=task.group_name, groups=groups)
            makers[f"attention_by_{task.group_name}"] = by_group
        tables = {n: joined_tables(map(own, sample.scores.values())) for n, own in makers.items()}
        for table in tables.values():
            table.insert(0, "condition", condition)
        return tables

    def judged(self, condition: str, patching: pd.DataFrame, quantities: Quantities) -> Tables:
        """One condition's verdicts, and all that rests on them."""
        model, trial, budget = self.model, self.trial, self.budget
        moved = [move for move in MOVED if budget.is_full or move[0] not in _CHANGE_GROUPS]
        judgement, *others = trial.judge([THRESHOLDS, *(MOVED[own] for own in moved)], condition)
        tables = _tables_of(judgement) | self.attention(condition)
        tables["thresholds"] = joined_tables(
            other.verdicts.assign(threshold=name, value=value)
            for (name, value), other in zip(moved, others, strict=True)
        )
        tables["patching"] = patching = patching[patching["condition"] == condition].copy()
        is_noise = patching["counterfactual"].isin(_noise(model, judgement))
        patching.loc[is_noise, ["effect", "low", "high"]] = nan
        self.on_stage(f"Patching and ablating on {condition} prompts")
        tables |= self._causal(condition, judgement, patching)
        trial.forget_runs()
        self.on_stage(f"Describing the other heads on {condition} prompts")
        return tables | other_heads(
            model, trial.roles, quantities, judgement.verdicts, patching, budget, self.seed
        )

    def _causal(self, condition: str, judgement: RoleVerdicts, patching: pd.DataFrame) -> Tables:
        """All that is measured on the testing prompts shares one set of unpatched runs."""
        fresh, verdicts = self.trial.testing[condition], judgement.verdicts
        strongest, losses = {}, {}
        if self.budget.map != "none":
            # A pattern that has no effect, or is not enough, explains nothing.
            placed = verdicts[~verdicts["verdict"].isin(("pattern-only", "refuted"))]
            explained = (*_heads_of(placed), *parse_heads(" ".join(verdicts["opposing"])))
            strongest = causal.strongest_sites(patching, explained, THRESHOLDS.unexplained)
        if groups := {role: own.heads for (_, role), own in judgement.groups.items() if own.heads}:
            reference = self.trial.choosing[condition].batch
            losses["ablation"] = causal.ablations(fresh, reference, groups, self.budget.is_full)
        if confinable := {
            role: heads
            for role, heads in groups.items()
            if role.keeps and not (self.model.config.is_signed or causal.lacks_keys(role, fresh))
        }:
            losses["knockout"] = causal.knockouts(fresh, confinable)
        runs = chain(zip(strongest.values()), *(own.runs for own in losses.values()))
        tables = beside_verdicts(self.trial, judgement, condition, runs)
        tables["unexplained"] = causal.unexplained_heads(strongest, fresh, THRESHOLDS.unexplained)
        for name in ("ablation", "knockout"):
            tables[name] = losses[name].table() if name in losses else _blank(name)
        return tables

    def fitted(self) -> Tables:
        model, seed, subspaces = self.model, self.seed, []
        self.on_stage("Fitting linear probes")
        prompts = min(self.budget.prompts, _MAX_FITTED_PROMPTS)
        linear = linear_probes(model, prompts=prompts, seed=seed)
        rank, count = min(_SUBSPACE_RANK, model.shape.d_model), self.budget.map_prompts
        for condition, site in _most_readable(linear) if model.task.can_join else ():
            self.on_stage(f"Learning a subspace at {site} on {condition} prompts")
            subspaces.append(
                subspace_interchange(
                    model, site, rank=rank, condition=condition, prompts=count, seed=seed
                )
            )
        return {"linear": joined_tables([linear]), "subspace": joined_tables(subspaces)}


def _gathered(model: Model, jobs: Sequence[Callable[[], Tables]]) -> Tables:
    """The jobs' tables, joined by name.

    A small model's time goes to Python, which threads cannot share, so it gets a process for each
    of its conditions.
    """
    threads, is_small = torch.get_num_threads(), Budget.of(model).is_full
    may_fork = forks.are_allowed() and is_small and model.device.type == "cpu"
    processes = min(threads, len(model.task.conditions)) if may_fork else 1
    with on_threads(threads // processes):
        return _by_name(forks.shared(jobs, processes))


def _by_name(parts: Sequence[Tables]) -> Tables:
    names = dict.fromkeys(chain(*parts))
    return {name: joined_tables(part[name] for part in parts if name in part) for name in names}


def _tables_of(judgement: RoleVerdicts) -> Tables:
    return {"verdicts": judgement.verdicts, "gate": judgement.gates}


def _blank(name: str) -> pd.DataFrame:
    return joined_tables((), causal.COLUMNS.get(name, ()))


def beside_verdicts(
    trial: Trial, judgement: RoleVerdicts, condition: str, also: Iterable[Edits] = ()
) -> dict[str, pd.DataFrame]:
    """The groups' `heads` one by one, and the heads `outside` those that play a role.

    The `judgement` is of that `condition` alone. The runs in `also` are made with theirs.
    """
    fresh, noise = trial.testing[condition], _noise(trial.model, judgement)
    groups = [
        group
        for (_, role), group in judgement.groups.items()
        if group.heads and not noise & {*role.test.counterfactuals}
    ]
    played = judgement.verdicts.query(f"verdict in {PLAYED}")
    runs = chain(members.runs(fresh, groups), also)
    outside = causal.heads_outside(fresh, _heads_of(played), runs)
    lifts = trial.choosing[condition].lifts
    return {
        "heads": members.each_head(fresh, groups, lifts, THRESHOLDS.apart),
        "outside": outside[~outside["counterfactual"].isin(noise)],
    }


def _noise(model: Model, judgement: RoleVerdicts) -> set[str]:
    """The counterfactuals under which an effect would be a share of next to nothing."""
    failed = judgement.gates.query("not passed")["counterfactual"]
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


def _heads_of(verdicts: pd.DataFrame) -> Heads:
    return parse_heads(" ".join(verdicts["heads"]))


def _most_readable(linear: pd.DataFrame) -> list[tuple[str, Site]]:
    """In each region, the earliest layer from which the first hidden variable is read best."""
    first = linear["variable"].iloc[0]
    found = linear[linear["variable"] == first].query("control == 'none' and low > 0").round(2)
    best = found.sort_values(["r2", "layer"], ascending=[False, True])
    best = best.drop_duplicates(["condition", "positions"]).sort_index()
    return [(r.condition, Site("resid", r.layer, None, r.positions)) for r in best.itertuples()]
