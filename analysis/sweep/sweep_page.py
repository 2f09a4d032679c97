"""The page of `iclprobe sweep`: a comparison that opens with how often each verdict holds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from ..report.comparison_page import comparison_page
from ..report.page import Page, provenance
from ..report.sentences import counted
from ..verdicts.findings import CLAIM
from ..verdicts.rule import VERDICTS
from .results import Sweep

# With no finished run these tables have no rows, and a script can still read them.
_EMPTY = {
    "verdicts": [*CLAIM, "heads", "counterfactual", "site", "effect", "low", "high", "verdict"],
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
    )


def claims(sweep: Sweep, among: str) -> list[dict[str, Any]]:
    """For each claim, the number of runs judged, and its row of `shares` for each verdict."""
    chosen = sweep.shares[sweep.shares["among"] == among]
    return [
        dict(zip(CLAIM, claim, strict=True))
        | {"judged": rows["judged"].iloc[0], "verdicts": rows.to_dict("records")}
        for claim, rows in chosen.groupby(CLAIM, sort=False)
    ]
