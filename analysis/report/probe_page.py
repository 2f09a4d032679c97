"""The page of `iclprobe probe`."""

from collections import defaultdict
from functools import partial
from pkgutil import resolve_name
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks.specs import describe_task

from ..figures import attention, curves, maps
from ..figures.saving import Drawing
from ..figures.style import prompts_title
from ..phrases import counted
from ..theory import Study, Theories, about
from ..verdicts.findings import CLAIM, NOT_JUDGED, Measurements, has_variables, unlearned_conditions
from ..verdicts.rule import REASONS, THRESHOLDS
from .caveats import economies
from .claims import claims
from .glance import glance
from .opening import behaviour_sentence
from .page import Page, provenance
from .patterns import figure_names, followed, outside_head, role_patterns
from .picker import picker_data
from .programs import MEANINGS, fidelities
from .remarks import remarks

_MAX_UNEXPLAINED_FIGURES, _MAX_PATTERNS = 3, 5
_MAX_HEADS_IN_A_ROW, _RANKED_HEADS = 32, 8


def probe_page(findings: Measurements, own: Theories = ()) -> Page:
    """`own` are the user's theories, which the page cites and whose constructions it may draw."""
    model, tables, budget = findings.model, findings.tables, findings.budget
    draw = maps.patching_maps if budget.is_full else maps.coarse_maps
    losses = {model.name: tables["behaviour"]}, True, model.task.ideal_name, model.task.loss_name
    figures: dict[str, Drawing] = {
        "behaviour": partial(curves.loss_by_example, *losses),
        "heads-by-roles": partial(_lifts, findings),
        **{
            f"patching-{condition}": partial(draw, maps.without_noise(rows, "effect"))
            for condition, rows in tables["patching"].groupby("condition", sort=False)
        },
        **_division_of_labour(findings),
    }
    if (moved := tables.get("interchange")) is not None:
        # Here a cell that holds nothing is as noisy as any other, so some would stand out by luck.
        moved = maps.without_noise(moved, "applied", "applied_", cells=len(moved))
        figures["interchange"] = partial(maps.by_layer_and_region, moved, "applied", "applied")
    linear = tables.get("linear", pd.DataFrame(columns=["variable", "control"]))
    for variable, rows in linear[linear["control"] == "none"].groupby("variable", sort=False):
        figures[f"linear-{variable}"] = partial(maps.by_layer_and_region, rows, "r2", "R²")
    patterns = {c: role_patterns(findings, c, _MAX_PATTERNS) for c in model.task.conditions}
    role_figures = figure_names(findings.roles)
    for role, name in role_figures.items():
        if role.follows:
            figures[name] = followed(findings, role)
        elif drawn := {c: own[role] for c, own in patterns.items() if len(own[role].predicted)}:
            figures[name] = partial(attention.predicted_and_observed, drawn)
    unexplained = _strongest_unexplained(findings)
    for row in unexplained:
        site = Site.parse(row["site"])
        figures[f"unexplained-{row['heads']}"] = outside_head(findings, row["condition"], site)
    studies: dict[str, tuple[object, ...]] = {}
    for name, study in findings.studies.items():
        studies[name] = about(study), None, None
        if isinstance(study, Study):
            drawings, seen = resolve_name(study.section)(model, tables)
            figures, studies[name] = {**figures, **drawings}, (study.about, study.template, seen)

    context = {
        "studies": studies,
        "model": model,
        "description": describe(model),
        "findings": findings,
        "budget": budget,
        "economies": economies(findings),
        "ranking": ranking(findings),
        "has_variables": has_variables(model.task),
        "learned": not unlearned_conditions(findings),
        "glance": glance(findings, own),
        "fidelities": fidelities(findings),
        "meanings": MEANINGS,
        "claims": claims(findings),
        "remarks": remarks(findings),
        "behaviour": behaviour_sentence(findings),
        "role_figures": role_figures,
        "tested_once": [r.label for r in findings.roles if len(r.test.counterfactuals) == 1],
        "heads_drawn": _MAX_PATTERNS,
        "showcases": {c: findings.showcase(c)[1] for c in patterns},
        "unexplained": unexplained,
        "picker": picker_data(findings),
        "sensitivity": _sensitivity(findings),
        "thresholds": THRESHOLDS,
        "reasons": REASONS,
    }
    arguments = {"model": model.name, "prompts": findings.prompts, "seed": findings.seed}
    arguments |= {"fit": findings.fit, "task": model.task.model_dump(mode="json")}
    arguments["reference"] = model.reference_name
    run = provenance("probe", arguments, model) | {"thresholds": vars(THRESHOLDS)}
    run |= {"engine": "fused" if model.is_fused else "hooks", "patching_map": budget.map}
    return Page("probe.html", run, tables, figures, context)


def describe(model: Model) -> str:
    shape = model.shape
    return (
        f"{counted(shape.n_layers, 'layer')} of {counted(shape.n_heads, 'head')}, "
        f"width {shape.d_model}, "
        f"{model.parameters:,} parameters; {describe_task(model.task)}"
    )


def ranking(findings: Measurements) -> pd.DataFrame:
    """Each role's heads of highest lift, where the model has too many heads to take in at once."""
    scores = attention.labelled(findings.tables["attention"].dropna(subset="lift"))
    count = _RANKED_HEADS if _has_many_heads(findings.model) else 0
    by_claim = scores.groupby(CLAIM, sort=False)
    return pd.concat([scores[:0], *(rows.nlargest(count, "lift") for _, rows in by_claim)])


def _has_many_heads(model: Model) -> bool:
    return len(model.shape.heads) > _MAX_HEADS_IN_A_ROW and model.shape.n_heads > 2


def _lifts(findings: Measurements) -> Figure:
    scores = findings.tables["attention"]
    if _has_many_heads(findings.model):
        return maps.lift_by_layer_and_head(scores)
    return attention.heads_by_roles(
        {prompts_title(c): rows for c, rows in scores.groupby("condition", sort=False)}
    )


def _division_of_labour(findings: Measurements) -> dict[str, Drawing]:
    members = pd.DataFrame(
        dict(condition=condition, role=role.name, queries=role.queries, layer=layer, head=head)
        for (condition, role), heads in findings.groups.items()
        for layer, head in heads
    )
    if members.empty:
        return {}
    splits = {
        name.removeprefix("attention_by_"): members.merge(table)
        for name, table in findings.tables.items()
        if name.startswith("attention_by_")
    }
    splits = {by: table for by, table in splits.items() if table[by].nunique() > 1}
    return {"division-of-labour": partial(attention.division_of_labour, splits)} if splits else {}


def _strongest_unexplained(findings: Measurements) -> list[dict[str, Any]]:
    """Each head once, under the task's earliest condition in which it is unexplained."""
    table = findings.tables["unexplained"].drop_duplicates("heads")
    strongest = table.sort_values("effect", key=abs, ascending=False)
    return strongest.head(_MAX_UNEXPLAINED_FIGURES).to_dict("records")


def _sensitivity(findings: Measurements) -> list[dict[str, Any]]:
    """For each moved threshold, the verdicts that change: the claim, and from what to what."""
    usual, found = _by_claim(findings.verdicts), []
    moves = findings.tables["thresholds"].groupby(["threshold", "value"], sort=False)
    for (name, value), rows in moves:
        if name == "uniform" and not any(role.claims_uniformity for role in findings.roles):
            continue
        moved = _by_claim(rows)
        both = ((*claim, usual[claim], moved[claim]) for claim in sorted(usual | moved))
        changes = [change for change in both if change[-2] != change[-1]]
        found.append(
            {"name": name, "value": value, "usual": getattr(THRESHOLDS, name), "changes": changes}
        )
    return found


def _by_claim(verdicts: pd.DataFrame) -> dict[tuple[str, ...], str]:
    claims = zip(*(verdicts[name] for name in CLAIM), strict=True)
    return defaultdict(lambda: NOT_JUDGED, zip(claims, verdicts["verdict"], strict=True))
