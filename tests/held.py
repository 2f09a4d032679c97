"""Which claims of the replications held at seed 0, so that none can flip unnoticed.

When one should flip, update the docs and then `python tests/held.py EXPERIMENT...`, which reruns
those experiments and rewrites their rows of `held.csv`.
"""

import sys
from pathlib import Path

import pandas as pd

FILE = Path(__file__).with_suffix(".csv")


def results(claims):
    """`held` as a word, as in the report: a missing value would not compare."""
    words = claims["held"].astype("boolean").map({True: "held", False: "failed"})
    return claims[["experiment", "claim"]].assign(held=words.fillna("undecided"))


def pinned():
    return pd.read_csv(FILE)


def assert_pinned(claims, names):
    """`claims` is the table of a replication of the experiments `names`."""
    expected = pinned()[lambda rows: rows["experiment"].isin(names)]
    then, now = (set(rows.itertuples(False, None)) for rows in (expected, results(claims)))
    assert now == then, (
        f"pinned: {sorted(then - now)}\nfound: {sorted(now - then)}\n"
        f"If that is right, update the docs and run: python tests/held.py {' '.join(names)}"
    )


def pin(claims):
    kept = pinned()[lambda rows: ~rows["experiment"].isin(claims["experiment"])]
    rows = pd.concat([kept, results(claims)]).sort_values("experiment", kind="stable")
    rows.to_csv(FILE, index=False)


if __name__ == "__main__":
    import iclprobe.analysis.papers  # noqa: F401
    from iclprobe.analysis.replicate.replication import replicate

    pin(replicate(sys.argv[1:]).claims)
