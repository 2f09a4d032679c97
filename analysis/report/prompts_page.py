"""The page for a user's own prompts: of one model, or of several side by side."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
import torch

from iclprobe.trained_models.base.intervals import MIN_PROMPTS, RELIABLE_PROMPTS
from iclprobe.trained_models.network.sites import Site, name_heads

from ..figures import maps
from ..phrases import interval, listed, number
from ..verdicts.findings import Lineup, Measurements
from ..verdicts.own_prompts import PROMPT, attention_from, task_of, top_heads
from ..verdicts.rule import THRESHOLDS
from .claims import claims
from .opening import tally
from .page import Page, provenance
from .probe_page import describe
from .remarks import on_groups

_EXAMPLES, _NAMED_HEADS, _WORST_ROWS, _LEAST_SHARE = 2, 4, 5, 0.05
METRICS = {
    "logit-difference": "the logit difference",
    "probability": "the answer's probability",
    "kl": "minus the KL divergence from the prediction on the prompt",
}


def prompts_page(every: Mapping[str, Measurements]) -> Page:
    first, is_one = next(iter(every.values())), len(every) == 1
    figures: dict[str, Any] = {}
    sections = []
    for index, (name, found) in enumerate(every.items()):
        prefix = "" if is_one else f"{index + 1}-"
        own = {prefix + key: figure for key, figure in _figures(found)}
        figures |= own
        sections.append(_section(name, found) | {"prefix": prefix, "drawn": own})
    shared = [name for name in first.tables if all(name in f.tables for f in every.values())]
    tables = first.tables if is_one else {name: Lineup(every).table(name) for name in shared}
    arguments: dict[str, Any] = {"model": first.model.name} if is_one else {"models": list(every)}
    arguments |= {"prompts": first.prompts, "seed": first.seed}
    arguments |= {"task": first.model.task.model_dump(mode="json")}
    models = [found.model for found in every.values()]
    run = provenance("probe" if is_one else "compare", arguments, *models)
    context = {"sections": sections, "thresholds": THRESHOLDS, "metrics": METRICS}
    return Page("prompts.html", run, tables, figures, context)


def _figures(found: Measurements) -> Iterator[tuple[str, Any]]:
    for name, rows in found.tables["patching"].groupby("counterfactual", sort=False):
        if name in _moving(found):
            rows = maps.without_noise(rows, "effect")
            yield f"heads-{name}", maps.heads_by_region(rows.dropna(subset="head"), name)
            if len(layers := rows[rows["head"].isna()]):
                yield (
                    f"layers-{name}",
                    maps.layers_by_region(layers, name, found.model.task.regions),
                )
    if found.roles:
        yield "heads-by-roles", maps.lift_by_layer_and_head(found.tables["attention"])


def _moving(found: Measurements) -> list[str]:
    """The counterfactuals that are shown to move the metric."""
    changes = found.tables["changes"]
    return list(changes["counterfactual"][changes["change_low"] * changes["change_high"] > 0])


def _section(name: str, found: Measurements) -> dict[str, Any]:
    task, rows = task_of(found.model), found.tables["rows"]
    own = rows[rows["version"] == PROMPT]
    return {
        "name": name,
        "found": found,
        "task": task,
        "description": describe(found.model).partition(";")[0],
        "summary": summary(found),
        "warnings": warnings(found),
        "notes": notes(found),
        "first_row": rows[rows["row"] == own["row"].iloc[0]],
        "worst_rows": own.nsmallest(_WORST_ROWS, "logit_difference"),
        "heads": list(_heads(found)),
        "claims": claims(found),
        "remarks": on_groups(found) if found.roles else [],
    }


def opening(found: Measurements) -> str:
    return " ".join([*summary(found), *warnings(found), *notes(found)])


def summary(found: Measurements) -> list[str]:
    """What the model does, which heads matter most, and which roles hold."""
    prompt, *others = found.tables["behaviour"].itertuples()

    def difference(row: Any) -> str:
        return interval(row.logit_difference, row.logit_difference_low, row.logit_difference_high)

    under = listed(f"{difference(row)} on the {row.version} prompts" for row in others)
    text = [
        f"The model prefers the answer to the other one in {prompt.prefers_answer:.0%} of "
        f"{prompt.rows:,} rows, and makes it its top token in {prompt.top_is_answer:.0%}. The "
        f"logit difference is {difference(prompt)}, against {under}."
    ]
    if len(top := _shown_heads(found)):
        sides = {"The largest effects are those of": 1, "Working against the change:": -1}
        for words, sign in sides.items():
            if len(own := top[sign * top["effect"] > 0].head(_NAMED_HEADS)):
                each = (f"{_named(row)} ({number(row.effect)})" for row in own.itertuples())
                text.append(f"{words} {listed(each)}.")
    return text + [tally(found, found.model.task.conditions)] * bool(found.roles)


def _named(row: Any) -> str:
    return f"{name_heads([(int(row.layer), int(row.head))])} at {row.positions}"


def _shown_heads(found: Measurements) -> pd.DataFrame:
    """The top heads whose effects can be told from 0, if effects mean anything."""
    top = top_heads(found.tables["patching"])
    return top[top["counterfactual"].isin(_moving(found)) & (top["low"] * top["high"] > 0)]


def warnings(found: Measurements) -> list[str]:
    """What makes the numbers mean less than they seem to."""
    task, prompt, text = task_of(found.model), found.tables["behaviour"].iloc[0], []
    if not prompt["logit_difference_low"] > 0:
        text.append(
            "The model is not shown to prefer the right answer, so it may not do this task."
        )
    for row in found.tables["changes"].itertuples():
        if row.counterfactual not in _moving(found):
            text.append(
                f"The {row.counterfactual} prompts are not shown to move {METRICS[task.metric]} "
                f"({interval(row.change, row.change_low, row.change_high)}). Effects would be "
                "shares of noise, so none is drawn for them."
            )
    if found.roles:
        gates = found.tables["gate"].set_index("counterfactual")
        used = {name for role in found.roles for name in role.test.counterfactuals}
        text += [
            f"The {row.Index} prompts move only {interval(row.effect, row.low, row.high)} of the "
            f"two answers' probability, and must clearly pass {THRESHOLDS.own_gate}, so no role "
            "that is tested on them can be supported."
            for row in gates.itertuples()
            if row.Index in used and not row.passed
        ]
    return text


def notes(found: Measurements) -> list[str]:
    """How the file was read, and what was left out."""
    task, patching = task_of(found.model), found.tables["patching"]
    fewest = int(patching["pairs"].min())
    mapped = set(patching.dropna(subset="head")["positions"])
    is_probe = patching["head"].isna().any()
    tested = found.tables["gate"]["pairs"].min() if found.roles else found.prompts
    masks = {role.test.positions: task.grid.masks[role.test.positions][0] for role in found.roles}
    moving = [repr(name) for name, mask in masks.items() if (mask != mask[0]).any()]
    cases = {
        f"{found.prompts:,} of its {task.rows:,} rows were drawn at random; --prompts sets how "
        "many.": found.prompts < task.rows,
        f"The few-shot roles need {MIN_PROMPTS} pairs and the logit difference, and were not "
        "tested.": task.shots and not found.roles,
        f"For the model's size, the maps before the last token use {fewest} rows; --full gives "
        "them all.": fewest < found.prompts,
        "For the model's size, single heads were patched at the last token only; --full patches "
        "them everywhere.": is_probe and len(mapped) < len(task.regions),
        f"The tokens of {' and '.join(moving)} are at other places in other rows, so an ablation "
        "there puts in other words, and a redundant role may pass for supported.": moving,
        f"With under {RELIABLE_PROMPTS} rows in a sample, the intervals can be too narrow.": (
            min(tested, found.prompts) < RELIABLE_PROMPTS
        ),
    }
    return [*task.grid.notes, *(text for text, holds in cases.items() if holds)]


def _heads(found: Measurements) -> Iterator[dict[str, Any]]:
    """Each top head, with its attention on the words of the first rows."""
    task, top, attended = task_of(found.model), _shown_heads(found), found.tables["attended"]
    if top.empty:
        return
    batch, sites = task.batch(torch.arange(_EXAMPLES)), [*map(Site.parse, top["site"])]
    seen, words = attention_from(found.model, batch, sites), task.words(batch)
    for index, (row, site) in enumerate(zip(top.itertuples(), sites, strict=True)):
        shares = attended[(attended["site"] == row.site) & (attended["attention"] >= _LEAST_SHARE)]
        examples = zip(words, seen[:, index].tolist(), site.mask(batch).tolist(), strict=True)
        yield {
            "name": _named(row),
            "row": row,
            "shares": shares.sort_values("attention", ascending=False),
            "examples": [
                [cell for cell in zip(*example, strict=True) if cell[0] is not None]
                for example in examples
                if any(example[2])
            ],
        }
