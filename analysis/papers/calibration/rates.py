"""From marked claims to rates. The family is the unit, as its models share their faults."""

from collections.abc import Iterator

import pandas as pd

from iclprobe.trained_models.base.intervals import Estimate, proportion

from .marking import MODEL, VERDICTS, WRONG_UP_TO

RATES = {
    "power": "true roles found",
    "whole": "true roles found with all their heads",
    "false": "false roles or heads accepted",
    "wrong": "generated wrong roles accepted",
    "uniformity": "claims of uniformity judged rightly",
}
_FAMILY, _ESTIMATE = ["set", "family", "method"], list(Estimate._fields)


def by_family(claims: pd.DataFrame, near: pd.DataFrame) -> pd.DataFrame:
    """A row for each family, method and rate: its `hits`, of how many `claims`, and their share."""
    found = [
        (
            *key,
            rate,
            own["hit"].sum(),
            len(own),
            models,
            *proportion(own["hit"].mean() * models, models),
        )
        for rate, rows, hit in _events(claims, near)
        for key, own in rows.assign(hit=hit).groupby(_FAMILY, sort=False)
        for models in [len(own.drop_duplicates(MODEL))]
    ]
    return pd.DataFrame(found, columns=[*_FAMILY, "rate", "hits", "claims", "models", *_ESTIMATE])


def _events(
    claims: pd.DataFrame, near: pd.DataFrame
) -> Iterator[tuple[str, pd.DataFrame, pd.Series]]:
    # Where a model fails the gate, no rule is meant to accept anything, right or wrong.
    claims, near = claims[claims["learned"]], near[near["learned"]]
    roles, even = (claims[(claims["measure"] == "effect") == own] for own in (True, False))
    true = roles[roles["true"]]
    false = roles[~roles["true"] | roles["false"]]
    wrong = near[near["likeness"] <= WRONG_UP_TO]
    yield "power", true, true["found"]
    yield "whole", true, true["whole"]
    yield "false", false, false["false"]
    yield "wrong", wrong, wrong["accepted"]
    yield "uniformity", even, even["accepted"] == even["true"]


def overall(families: pd.DataFrame) -> pd.DataFrame:
    """For each set, method and rate, the mean of the families' shares, with its interval."""
    rows = [
        (*key, len(own), *own[["hits", "claims"]].sum(), *proportion(own["value"].sum(), len(own)))
        for key, own in families.groupby(["set", "rate", "method"], sort=False)
    ]
    columns = ["set", "rate", "method", "families", "hits", "claims", *_ESTIMATE]
    table = pd.DataFrame(rows, columns=columns)
    return table.sort_values(columns[:3], ascending=[True, True, False], ignore_index=True)


def by_thresholds(claims: pd.DataFrame, near: pd.DataFrame) -> pd.DataFrame:
    """The verdicts' rates with each threshold moved, on the families that were judged so."""
    claims, rows = claims[claims["method"] == VERDICTS], []
    moved = claims[claims.groupby("family")["thresholds"].transform("nunique") > 1]
    for name, own in moved.groupby("thresholds", sort=False):
        found = by_family(own, near[:0]).groupby("rate")["value"].mean()
        rows.append({"thresholds": name, "models": len(own.drop_duplicates(MODEL)), **found})
    return pd.DataFrame(rows, columns=["thresholds", "models", "power", "false", "uniformity"])
