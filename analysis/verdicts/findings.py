"""Everything that is measured about a model, as tidy tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from iclprobe.probes.programs import Program
from iclprobe.probes.roles import Role
from iclprobe.probes.views import showcase
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import parse_heads
from iclprobe.trained_models.tasks import Batch, Task

from .budget import Budget, Map
from .edits import Heads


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
