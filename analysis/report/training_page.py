"""The page of `iclprobe compare` when its models are snapshots of one training run."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from iclprobe.trained_models.training.evaluation import LEARNED, at_last_example, share_learned
from iclprobe.trained_models.training.folder import schedule

from ..figures.training import along_training
from ..phrases import listed, on
from ..verdicts.findings import CLAIM, Lineup
from ..verdicts.programs import BEST
from ..verdicts.rule import PLAYED
from ..verdicts.trial import as_judged
from .caveats import on_model, preview
from .page import Page, provenance
from .probe_page import describe

_TABLES = ("verdicts", "gate", "programs", "behaviour", "attention")


def training_page(run: Lineup) -> Page:
    tables = _by_step(run)
    first = next(iter(run.findings.values()))
    context = {
        "title": f"{len(run.findings)} snapshots of one run",
        "opening": opening(run),
        "description": describe(first.model),
        "origin": first.model.origin,
        "prompts": first.prompts,
    }
    arguments = {"models": list(run.findings), "prompts": first.prompts, "seed": first.seed}
    record = provenance("compare", arguments, *(found.model for found in run.findings.values()))
    figures = {"training": training_figure(tables, first.model.task.loss_name)}
    return Page("training.html", record, tables | {"onsets": onsets(run)}, figures, context)


def opening(run: Lineup) -> str:
    steps, first = sorted(run.steps.values()), next(iter(run.findings.values()))
    text = f"These are {len(steps)} snapshots of one run, from step {steps[0]:,} to {steps[-1]:,}"
    planned, _ = schedule((first.model.config.training or {})["recipe"])
    text += f" of {planned:,}." if planned > steps[-1] else "."
    every = onsets(run)
    for condition in first.model.task.conditions:
        rows = every[every["condition"] == condition].itertuples()
        events = [f"{row.event} from step {row.step:,}" for row in rows]
        where = on([condition])
        said = listed(events or ["the task is not learned at the last snapshot"])
        text += f" {where[0].upper()}{where[1:]}, {said}."
    if first.model.reference != "ideal":
        text += f" Effects are measured against {first.model.reference_name}."
    caveats = preview(first.prompts), on_model(first.model)
    return " ".join(filter(None, (text, *caveats)))


def onsets(run: Lineup) -> pd.DataFrame:
    """For each thing that holds at the last snapshot, the step from which it always does."""
    tables = _by_step(run)
    learning, programs = _learning(tables["behaviour"]), tables["programs"]
    roles = tables["verdicts"].query("measure == 'effect'")
    events = pd.concat(
        [
            learning.assign(event="the task is learned", holds=learning["learned"] >= LEARNED),
            programs.assign(
                event=programs["program"] + " is the best program",
                holds=programs["verdict"].isin(BEST),
            ),
            roles.assign(
                event=roles["role"] + " (" + roles["queries"] + ") is played",
                holds=roles["verdict"].isin(PLAYED),
            ),
        ],
        ignore_index=True,
    )[::-1]
    keys = ["condition", "event"]
    lasting = events[events.groupby(keys)["holds"].cummin()]
    return lasting.groupby(keys, as_index=False)["step"].min().sort_values(["condition", "step"])


def training_figure(tables: Mapping[str, pd.DataFrame], loss_name: str = "loss") -> Figure:
    """From a comparison's tables, each with a `step` column."""
    roles = as_judged(tables["verdicts"]).query("measure == 'effect'")
    roles = roles[["step", *CLAIM, "lift", "value", "low", "high"]]
    return along_training(_learning(tables["behaviour"]), roles, tables["programs"], loss_name)


def _learning(behaviour: pd.DataFrame) -> pd.DataFrame:
    each = (at_last_example(rows) for _, rows in behaviour.groupby("step"))
    return pd.concat(last.assign(learned=share_learned(last).to_numpy()) for last in each)


def _by_step(run: Lineup) -> dict[str, pd.DataFrame]:
    tables = {name: run.table(name) for name in _TABLES}
    return {
        name: table.assign(step=table["model"].map(run.steps)).sort_values("step", kind="stable")
        for name, table in tables.items()
    }
