"""`compare`: several models' findings side by side."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from iclprobe.probes.theories.table import Roles
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.network.model import Model

from ..result import Result
from .budget import Budget
from .findings import Findings, assess

if TYPE_CHECKING:
    from ..report.page import Page

CLAIM = ["condition", "role", "queries"]
NOT_JUDGED = "not judged"


@dataclass(frozen=True)
class Comparison(Result):
    findings: Mapping[str, Findings]
    """By a name that is unique to each model."""

    def table(self, name: str) -> pd.DataFrame:
        """One of the findings' tables for all the models, with a `model` column."""
        tables = {model: found.tables[name] for model, found in self.findings.items()}
        return pd.concat(tables, names=["model"]).reset_index(level=0).reset_index(drop=True)

    @property
    def verdicts(self) -> pd.DataFrame:
        """A row for each claim and a column for each model."""
        every = self.table("verdicts")
        order = pd.MultiIndex.from_frame(every[CLAIM].drop_duplicates())
        wide = every.pivot(index=CLAIM, columns="model", values="verdict")
        wide = wide.reindex(index=order, columns=list(self.findings)).fillna(NOT_JUDGED)
        conditions = list(every["condition"].unique())
        return wide.reindex(conditions, level="condition")

    def differs(self) -> pd.Series:
        """For each claim, whether two models on which it was judged got different verdicts."""
        return self.verdicts.mask(self.verdicts == NOT_JUDGED).nunique(axis=1) > 1

    def _page(self) -> "Page":
        from ..report.comparison_page import comparison_page

        return comparison_page(self)

    def _summary(self) -> tuple[str, pd.DataFrame]:
        from ..report.comparison_page import opening

        return opening(self), self.verdicts.reset_index().rename_axis(columns=None)


def compare(
    models: Sequence[Model],
    roles: Roles = None,
    *,
    prompts: int | None = None,
    seed: int = 0,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Comparison:
    """Judge each model as `probe` does. Models of one task see the same prompts."""
    if len(models) < 2:
        raise InputError("a comparison needs two or more models; for one, use probe")
    if prompts is None:
        prompts = min(Budget.of(model).prompts for model in models)
    findings, seen = {}, Counter[str]()
    for model in models:
        on_stage(f"Judging {model.name}")
        name = model.name
        while name in findings:
            seen[model.name] += 1
            name = f"{model.name} ({seen[model.name] + 1})"
        findings[name] = assess(model, roles, prompts=prompts, seed=seed)
    return Comparison(findings)
