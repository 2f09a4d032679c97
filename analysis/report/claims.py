"""The evidence for each claim, in sentences."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from iclprobe.probes.weighed import LEAST_ROOM
from iclprobe.trained_models.network.sites import name_heads, parse_heads

from ..phrases import interval, named, number
from ..verdicts.findings import CLAIM, Measurements, rows_of
from ..verdicts.rule import PLAYED, REASONS, THRESHOLDS
from ..verdicts.trial import with_ends

Row = dict[str, Any]
_PLAIN_LIFT = "which also counts rows that are not patched, and keys that carry nothing."


def claims(findings: Measurements) -> list[Row]:
    """For each claim: its `title`, `claim` and `source`, and a sentence for each condition."""
    found = []
    for role in findings.roles:
        rows = findings.verdicts[findings.verdicts["queries"] == role.queries]
        wordings = {
            role.name: (role.label, role.claim),
            f"{role.name}-uniformity": (None, "each such head gives its keys their shares"),
            f"{role.name}-output-uniformity": (None, "the output weighs them by those shares"),
        }
        for name, (title, claim) in wordings.items():
            if own := rows[rows["role"] == name].to_dict("records"):
                results = [row | {"sentence": result(findings, row)} for row in own]
                source = role.source + "; only observed" * role.observed_only
                words = {"title": title or name, "claim": claim, "source": source}
                found.append(words | {"results": results})
    return found


def result(findings: Measurements, row: Row) -> str:
    """The evidence for one row of the verdicts, to follow "On such prompts,"."""
    if row["measure"] != "effect":
        heads, who = row["heads"].split(), row["heads"] or "the output"
        if len(heads) > 1:
            who = f"the {'less' if len(heads) == 2 else 'least'} even of {named(heads)}"
        return (
            f"{who} overlaps the predicted "
            f"shares by {interval(row['effect'], row['low'], row['high'])}, where "
            f"{THRESHOLDS.uniform} is needed."
        )
    scores = rows_of(findings.tables["attention"], *(row[key] for key in CLAIM))
    if not row["heads"]:
        return _no_group(row, scores)
    placed = " ".join(row[name] for name in ("heads", "opposing", "dropped")).split()
    asides = {
        "Much on other keys, from which nothing is read": row["excused"].split(),
        "With the pattern but against the answer": row["opposing"].split(),
        "With the pattern but adding next to nothing": row["dropped"].split(),
        "Left out, as another pattern fits better": [
            head for head in row["with_pattern"].split() if head not in placed
        ],
    }
    notes = (f"{text}: {named(heads)}." for text, heads in asides.items() if heads)
    return " ".join([_tested(row), *notes, *_low_lift(row, scores)])


def _low_lift(row: Row, scores: pd.DataFrame) -> Iterator[str]:
    """A verdict rests on the patched rows alone, and the role may be false of the others."""
    lift = scores.set_index(["layer", "head"]).loc[list(parse_heads(row["heads"])), "lift"].max()
    if row["verdict"] in PLAYED and lift < THRESHOLDS.supported:
        yield f"The plain lift is only {number(lift)}, {_PLAIN_LIFT}"


def _tested(row: Row) -> str:
    transfer, imposed, ablated = (
        interval(*(row[column] for column in with_ends(name)))
        for name in ("transfer", "imposed", "ablated")
    )
    s = "s" * (len(row["heads"].split()) == 1)
    shown = f"{named(row['heads'].split())} show{s} the pattern"
    carried = f"transfer{s} {transfer} of the new answer under {row['weakest']}"
    kept = f"with the predicted shares put in, the model keeps {imposed} of what it can do"
    if row["into"]:
        carried += f", along the path into {named(row['into'].split(' + '))} alone"
    if row["other_route"]:
        carried += f", with the other route ({named(row['other_route'].split())}) ablated"
    match row["reason"]:
        case "other-route" if not row["other_route"]:
            return f"{shown} and {carried}, but when ablated, the model still keeps {ablated}."
        case "nothing" if row["transfer_high"] < -THRESHOLDS.minor:
            return f"{shown}, but work{s} against the answer: {transfer} under {row['weakest']}."
        case "nothing" | "small":
            return f"{shown}, but through the predicted keys {carried.replace(' ', ' only ', 1)}."
        case "not-enough":
            return f"{shown} and {carried}, but that pattern is not enough: {kept}."
        case "undecided" if row["transfer_low"] > THRESHOLDS.supported:
            return f"{shown} and {carried}; but {kept}, which does not decide."
        case "undecided" if row["transfer_high"] < THRESHOLDS.supported:
            return f"{shown} and {carried}: too little for support, and perhaps next to nothing."
        case "undecided":
            return f"{shown} and {carried}, which does not decide."
        case reason if row["verdict"] == "inconclusive":
            return f"{shown} and {carried}, but {REASONS[reason]}."
    return f"{shown} and {carried}."


def _no_group(row: Row, scores: pd.DataFrame) -> str:
    if row["reason"] == "rival":
        heads = row["with_pattern"].split()
        has = "has a weighed lift of" if len(heads) == 1 else "have weighed lifts of up to"
        text = f"{named(heads)} {has} {number(row['lift'])}, but another pattern fits better."
        counts_keys = float(scores["null"].min()) <= 1 - LEAST_ROOM
        return text + counts_keys * " Lift counts attention on these keys, however it is shared."
    if row["reason"] != "no-lift":
        return f"{REASONS[row['reason']]}."
    text = f"no head shows the pattern; the highest weighed lift is {number(row['lift'])}."
    for best in scores[scores["lift"] >= THRESHOLDS.lift].nlargest(1, "lift").itertuples():
        head = name_heads([(best.layer, best.head)])
        text += f" {head} has a plain lift of {number(best.lift)}, {_PLAIN_LIFT}"
    return text
