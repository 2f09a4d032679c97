"""What a sweep found, and its page: a comparison that opens with how often each verdict holds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from iclprobe.trained_models.base.intervals import proportion
from iclprobe.trained_models.training.evaluation import share_learned

from ..phrases import counted
from ..report.caveats import caveats
from ..report.comparison_page import comparison_page
from ..report.page import Page, provenance
from ..verdicts.findings import CLAIM, Lineup, unlearned_conditions
from ..verdicts.programs import COLUMNS as PROGRAM_COLUMNS
from ..verdicts.rule import VERDICTS
from ..verdicts.trial import VERDICT_COLUMNS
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
        found = self.comparison.findings[run.name]
        behaviour = found.tables["behaviour"]
        trained_on = behaviour[behaviour["condition"].isin(task.training_conditions)]
        return row | {
            "status": "finished",
            "excess": trained_on["excess"].mean(),
            "learned": share_learned(trained_on).min(),
            "fails_gate": " ".join(unlearned_conditions(found)),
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


# With no finished run these tables have no rows, and a script can still read them.
_EMPTY = {
    "verdicts": VERDICT_COLUMNS,
    "programs": PROGRAM_COLUMNS,
    "gate": ["condition", "counterfactual", "effect", "passed"],
    "behaviour": ["condition", "example", "loss", "ideal_loss", "excess"],
    "attention": [*CLAIM, "layer", "head", "mass", "null", "lift", "overlap", "uniformity"],
}


def sweep_page(sweep: Sweep, config: Path, scheduler: str | None = None) -> Page:
    if sweep.comparison.findings:
        page = comparison_page(sweep.comparison, "sweep")
    else:
        empty = {name: pd.DataFrame(columns=["model", *rest]) for name, rest in _EMPTY.items()}
        page = Page("", provenance("sweep", {}), empty, {})
    first = sweep.grid[0]
    probing = {"prompts": first.prompts, "seed": first.probe_seed}
    run = {
        **page.run,
        "arguments": {"config": str(config), "scheduler": scheduler, **probing},
        "seed": first.probe_seed,
        # Where the runs were probed, which need not be where the page is drawn.
        "device": ", ".join(sorted({where.device for where in sweep.workplaces.values()}))
        or page.run["device"],
        "recipes": {run.name: run.recipe.model_dump(mode="json") for run in sweep.grid},
    }
    for record, name in zip(run["models"], sweep.comparison.findings, strict=True):
        record["accelerator"] = sweep.workplaces[name].accelerator
    run.pop("accelerator", None)
    context = {
        **page.context,
        "title": f"{config.stem}: {counted(len(sweep.grid), 'run')}",
        "opening": opening(sweep),
        "errors": sweep.errors,
        "unlearned": {n: unlearned_conditions(own) for n, own in sweep.comparison.findings.items()},
        "verdict_names": VERDICTS,
        "shares": {among: claims(sweep, among) for among in ("all", "learned")},
    }
    tables = {**page.tables, "runs": sweep.runs, "shares": sweep.shares}
    return replace(page, template="sweep.html", run=run, tables=tables, context=context)


def opening(sweep: Sweep) -> str:
    finished, total = len(sweep.comparison.findings), len(sweep.grid)
    text = f"{finished} of {counted(total, 'run')} finished"
    text += f", and {len(sweep.errors)} failed." if sweep.errors else "."
    if not finished:
        return text
    if unlearned := int((sweep.runs["fails_gate"] != "").sum()):
        text += (
            f" Of the finished, {unlearned} {'has' if unlearned == 1 else 'have'} not learned "
            "the task on at least one kind of prompt."
        )
    supported = sweep.shares.query("among == 'all' and verdict == 'supported'")["share"]
    always, never = int((supported == 1).sum()), int((supported == 0).sum())
    return (
        f"{text} Of {counted(len(supported), 'claim')}, the number supported in every run judged "
        f"is {always}; in some, {len(supported) - always - never}; in none, {never}."
    ) + _caveats(sweep)


def _caveats(sweep: Sweep) -> str:
    """What a probe of each run would say, with the number of runs that it holds for."""
    findings = sweep.comparison.findings
    found = Counter(text for own in findings.values() for text in caveats(own))
    found.update(
        "The curriculum did not finish, so the model never saw the whole task."
        for run in sweep.grid
        if run.name in findings and run.recipe.ends_in_curriculum()
    )
    return "".join(f" For {counted(runs, 'run')}: {text}" for text, runs in found.items())


def claims(sweep: Sweep, among: str) -> list[dict[str, Any]]:
    """For each claim, the number of runs judged, and its row of `shares` for each verdict."""
    chosen = sweep.shares[sweep.shares["among"] == among]
    return [
        dict(zip(CLAIM, claim, strict=True))
        | {"judged": rows["judged"].iloc[0], "verdicts": rows.to_dict("records")}
        for claim, rows in chosen.groupby(CLAIM, sort=False)
    ]
