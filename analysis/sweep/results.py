"""What a sweep found: a table of its runs, and how often each verdict holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from iclprobe.trained_models.base.intervals import proportion
from iclprobe.trained_models.training.evaluation import share_learned

from ..verdicts.findings import CLAIM, Lineup
from ..verdicts.rule import VERDICTS
from .grid import GridRun
from .store import Workplace

_RUN_COLUMNS = (
    *("model", "task", "shape", "n_layers", "n_heads", "d_model", "seed", "status"),
    *("excess", "learned", "fails_gate", "device", "error"),
)
_SHARE_COLUMNS = ("among", *CLAIM, "verdict", "runs", "judged", "share", "low", "high")


@dataclass(frozen=True)
class Sweep:
    grid: Sequence[GridRun]
    comparison: Lineup
    """Of the finished runs."""
    errors: Mapping[str, str]
    """Why each failed run failed."""
    workplaces: Mapping[str, Workplace]
    """Where each finished run was probed."""
    reused: Sequence[str]
    """The runs that were finished before this call."""

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run. `excess` is the mean squared distance to the ideal over all
        examples, and `learned` the lowest share of the way there, on its training prompts."""
        return pd.DataFrame(map(self._row, self.grid), columns=_RUN_COLUMNS)

    @cached_property
    def shares(self) -> pd.DataFrame:
        if not self.comparison.findings:
            return pd.DataFrame(columns=_SHARE_COLUMNS)
        return verdict_shares(self.comparison.table("verdicts"), self.comparison.table("gate"))

    def _row(self, run: GridRun) -> dict[str, Any]:
        task, shape = run.recipe.task, run.recipe.model
        row = {
            "model": run.name,
            "task": run.task,
            "shape": run.shape,
            **shape.model_dump(include={"n_layers", "n_heads", "d_model"}),
            "seed": run.recipe.seed,
            "device": self.workplaces[run.name].device if run.name in self.workplaces else "",
            "error": self.errors.get(run.name, ""),
        }
        if run.name in self.errors:
            return row | {"status": "failed", "fails_gate": ""}
        tables = self.comparison.findings[run.name].tables
        behaviour, gates = tables["behaviour"], tables["gate"]
        trained_on = behaviour[behaviour["condition"].isin(task.training_conditions)]
        return row | {
            "status": "finished",
            "excess": trained_on["excess"].mean(),
            "learned": share_learned(trained_on).min(),
            "fails_gate": " ".join(gates.loc[~gates["passed"], "condition"].unique()),
        }


def verdict_shares(verdicts: pd.DataFrame, gates: pd.DataFrame) -> pd.DataFrame:
    """For each claim and verdict, its share of the runs on which the claim was judged, with a 95%
    Clopper-Pearson interval.

    A model that fails the gate supports no claim at all, so the shares come twice: `among` all the
    runs, and among those that pass the gate on the claim's prompts (`learned`).
    """
    passed = gates.groupby(["model", "condition"])["passed"].all()
    verdicts = verdicts.join(passed, on=["model", "condition"])
    rows = []
    for among, chosen in {"all": verdicts, "learned": verdicts[verdicts["passed"]]}.items():
        for _, condition in chosen.groupby("condition", sort=False):
            for claim, judged in condition.groupby(CLAIM, sort=False)["verdict"]:
                for verdict in VERDICTS:
                    count, total = int((judged == verdict).sum()), len(judged)
                    rows.append((among, *claim, verdict, count, total, *proportion(count, total)))
    return pd.DataFrame(rows, columns=_SHARE_COLUMNS)
