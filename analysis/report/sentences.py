"""A probe's results in plain sentences, generated from its tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS
from iclprobe.trained_models.training.evaluation import PLATEAU, share_learned

from ..verdicts.budget import USUAL_PROMPTS
from ..verdicts.findings import Measurements
from ..verdicts.rule import THRESHOLDS
from .page import interval, number, spoken

Row = dict[str, Any]


def listed(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def on(conditions: Iterable[str]) -> str:
    return f"on {listed(map(spoken, conditions))} prompts"


def unlearned_conditions(findings: Measurements) -> list[str]:
    gates = findings.tables["gate"]
    return list(gates.loc[~gates["passed"], "condition"].unique())


def opening(findings: Measurements) -> str:
    """Whether the model has learned the task, which claims it bears out, and any caveat."""
    conditions, failed = findings.model.task.conditions, unlearned_conditions(findings)
    parts = [_learning(findings, failed)]
    if passed := [condition for condition in conditions if condition not in failed]:
        parts.append(_tally(findings, passed))
    if findings.prompts < RELIABLE_PROMPTS:
        parts.append(
            f"With under {RELIABLE_PROMPTS} prompts the intervals are too narrow and the gate is "
            "noisy, so take this as a preview."
        )
    if not findings.budget.is_full:
        parts.append("For its size it got a coarser probe, in which groups are not pruned.")
    return " ".join(parts)


def economies(findings: Measurements) -> list[str]:
    """What the model's size made the probe leave out."""
    budget, region = findings.budget, findings.model.task.regions[-1]
    if budget.is_full:
        return []
    mapped = {
        "coarse": "The patching map has only the residual stream, and single heads' outputs at "
        f"“{region}”. A head that matters elsewhere, or through its pattern alone, is not found.",
        "none": "There is no patching map or interchange, so heads that matter but fit no role "
        "are not looked for.",
    }
    return [
        f"Each sample has {budget.prompts} prompts, where a small model gets {USUAL_PROMPTS:,}."
        * (budget.prompts < USUAL_PROMPTS),
        "Groups are not pruned: all heads with a pattern are patched together, and some of them "
        "may add nothing.",
        mapped[budget.map],
        "Ablation is by resampling only, and the thresholds that choose the groups are not moved.",
    ]


def _learning(findings: Measurements, failed: Sequence[str]) -> str:
    if findings.model.config.sees_answers:
        return (
            "This model is bidirectional, so it can read the labels that it is to predict. It "
            "fails the gate for that reason, and no role can be supported."
        )
    gates = findings.tables["gate"]
    worst = gates.loc[(gates["effect"] - 1).abs().groupby(gates["condition"]).idxmax()]
    follows = listed(f"{row.effect:z.0%} {on([row.condition])}" for row in worst.itertuples())
    evidence = f"when the context changes the ideal prediction, its own follows by {follows}"
    gate = f"the gate is {THRESHOLDS.gate:.0%} to {1 / THRESHOLDS.gate:.0%}"
    if len(failed) == len(worst):
        return (
            f"This model has not learned the task: {evidence}, and {gate}. No role can be "
            "supported, however plausible its attention looks."
        )
    if failed:
        return (
            f"This model has not learned the task {on(failed)}, so no role can be supported "
            f"there: {evidence}, and {gate}."
        )
    # The gate is a slope, and cannot see an error that does not depend on the context.
    shares = share_learned(findings.tables["behaviour"])
    if far := list(shares.index[shares < PLATEAU]):
        ideal = findings.model.task.ideal_name
        return (
            f"This model uses its context, but its loss is far from {ideal} {on(far)}: {evidence}."
        )
    return f"This model has learned the task: {evidence}."


def _tally(findings: Measurements, conditions: Sequence[str]) -> str:
    verdicts = findings.verdicts
    supported = verdicts[verdicts["verdict"] == "supported"].groupby(["role", "queries"])
    where = {key: list(rows["condition"]) for key, rows in supported}
    names = [
        role.label + ("" if len(own) == len(findings.model.task.conditions) else f" {on(own)}")
        for role in findings.roles
        if (own := where.get((role.name, role.queries)))
    ]
    if not names:
        return f"None of the theory's roles is supported {on(conditions)}."
    roles = counted(len(findings.roles), "role")
    return f"Of the theory's {roles}, the evidence supports {listed(names)}."


def claims(findings: Measurements) -> list[Row]:
    """For each claim: its `title`, `claim` and `source`, and a sentence for each condition."""
    found = []
    for role in findings.roles:
        rows = findings.verdicts[findings.verdicts["queries"] == role.queries]
        wordings = {
            role.name: (role.label, role.claim),
            f"{role.name}-uniformity": (None, "each such head spreads its attention evenly"),
            f"{role.name}-output-uniformity": (None, "the output weighs those inputs equally"),
        }
        for name, (title, claim) in wordings.items():
            if own := rows[rows["role"] == name].to_dict("records"):
                results = [row | {"sentence": _result(findings, row)} for row in own]
                words = {"title": title or name, "claim": claim, "source": role.source}
                found.append(words | {"results": results})
    return found


def _result(findings: Measurements, row: Row) -> str:
    value = interval(row["effect"], row["low"], row["high"])
    if row["measure"] != "effect":
        many = len(row["heads"].split()) > 1
        who = f"the less even of {listed(row['heads'].split())}" if many else row["heads"]
        who = who.replace("less", "least") if len(row["heads"].split()) > 2 else who
        return (
            f"{who or 'the output'} overlaps the predicted shares by {value}, where "
            f"{THRESHOLDS.uniform} is needed."
        )
    if not row["heads"]:
        return _no_group(findings, row)
    heads = row["heads"].split()
    shown = f"{listed(heads)} {'show' if len(heads) > 1 else 'shows'} the pattern"
    patching = f"patching {'them' if len(heads) > 1 else 'it'}"
    sentence = {
        "supported": f"{shown}, and {patching} has an effect of {value}.",
        "minor": f"{shown}, and {patching} has a small effect, {value}.",
        "pattern-only": f"{shown}, but {patching} has next to no effect, {value}.",
        "inconclusive": f"{shown}, but the effect of {value} does not decide.",
    }[row["verdict"]]
    if row["verdict"] == "inconclusive" and row["low"] > THRESHOLDS.supported:
        reason = "these prompts never offer more than one key to pool"
        if row["condition"] in unlearned_conditions(findings):
            reason = "the model fails the gate"
        sentence = f"{shown} with an effect of {value}, but {reason}."
    if row["high"] < -THRESHOLDS.minor:
        sentence = f"{shown}, but {patching} works against the ideal change, {value}."
    if row["dropped"]:
        sentence += f" The pattern in {listed(row['dropped'].split())} adds nothing."
    return sentence


def _no_group(findings: Measurements, row: Row) -> str:
    scores = findings.tables["attention"]
    keys = ["condition", "role", "queries"]
    best = scores.loc[(scores[keys] == pd.Series(row)[keys]).all(axis=1), "lift"].max()
    if pd.isna(best):
        return "there is no room above the null to score the pattern."
    if row["verdict"] == "inconclusive":
        return (
            f"a head is too near the lift of {THRESHOLDS.lift} to say whether it shows the pattern."
        )
    if row["with_pattern"]:
        heads = listed(row["with_pattern"].split())
        return f"the weight on these keys in {heads} fits another pattern better."
    return f"no head shows the pattern; the highest lift is {number(best)}."


def remarks(findings: Measurements) -> list[str]:
    """What a reader should know beside the verdicts."""
    found = []
    for head, rows in findings.tables["unexplained"].groupby("heads", sort=False):
        row = rows.loc[rows["effect"].abs().idxmax()]
        found.append(
            f"{head} matters but fits no role {on(rows['condition'])}: patching "
            f"{row['site']} under {row['counterfactual']} has an effect of "
            f"{interval(row['effect'], row['low'], row['high'])} {on([row['condition']])}."
        )
    knockout = findings.tables["knockout"]
    for condition, rows in knockout.groupby("condition", sort=False):
        row = rows.iloc[-1]
        keeps = next(
            role.keeps_name for role in findings.roles if role.keeps and role.name == row["role"]
        )
        reading = (
            "so the model relies on more than that"
            if row["low"] > 0.01
            else "so no more is shown to be needed"
        )
        found.append(
            f"Confined to {keeps}, the {row['role']} heads take the loss "
            f"{on([condition])} from {number(row['intact_loss'], 3)} to "
            f"{number(row['loss'], 3)}, {reading}."
        )
    return found


def behaviour_sentence(findings: Measurements) -> str:
    table = findings.tables["behaviour"]
    last = table[table["example"] == table["example"].max()].set_index("condition")
    ideal = findings.model.task.ideal_name
    parts = (
        f"{number(last.loc[condition, 'loss'], 3)} {on([condition])} ({ideal} "
        f"{number(last.loc[condition, 'ideal_loss'], 3)}"
        + (")" if pd.isna(share) else f"; {share:z.0%} of the way there from ignoring the context)")
        for condition, share in share_learned(table).items()
    )
    return f"At the last example the loss is {listed(parts)}."
