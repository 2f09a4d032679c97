"""From marked claims to rates. The family is the unit, as its models share their faults."""

from collections.abc import Iterator

import pandas as pd

from iclprobe.trained_models.base.intervals import Estimate

from .marking import WRONG_UP_TO

RATES = {
    "power": "true roles found",
    "whole": "true roles found with all their heads",
    "false": "false roles or heads accepted",
    "wrong": "generated wrong roles accepted",
    "uniformity": "claims of uniformity judged rightly",
}
_FAMILY = ["set", "family", "method"]


def by_family(claims: pd.DataFrame, near: pd.DataFrame) -> pd.DataFrame:
    """A row for each family, method and rate: its `hits`, of how many `claims`, and their share."""
    tables = [
        hit.groupby([rows[column] for column in _FAMILY], sort=False)
        .agg(hits="sum", claims="size")
        .assign(rate=rate)
        for rate, rows, hit in _events(claims, near)
    ]
    table = pd.concat(tables).reset_index()
    return table.assign(value=table["hits"] / table["claims"])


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
        (*key, len(own), own["hits"].sum(), own["claims"].sum(), *mean_share(own["value"]))
        for key, own in families.groupby(["set", "rate", "method"], sort=False)
    ]
    columns = ["set", "rate", "method", "families", "hits", "claims", "value", "low", "high"]
    table = pd.DataFrame(rows, columns=columns)
    return table.sort_values(columns[:3], ascending=[True, True, False], ignore_index=True)


def mean_share(shares: pd.Series) -> Estimate[float]:
    """Clopper-Pearson's interval, as if each family were all right or all wrong.

    That is the most that shares can vary, so it keeps a width even if no family errs.
    """
    from scipy.stats import beta

    hits, misses = shares.sum(), (1 - shares).sum()
    low = beta.ppf(0.025, hits, misses + 1) if hits else 0.0
    high = beta.ppf(0.975, hits + 1, misses) if misses else 1.0
    return Estimate(float(shares.mean()), float(low), float(high))
