"""The page of `iclprobe replicate`."""

from collections import Counter
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ..report.page import Page, interval, number, provenance
from .experiment import Claim, Exhibit
from .replication import Replication


def replication_page(replication: Replication) -> Page:
    tables, figures = {"claims": replication.claims}, dict[str, Figure]()
    sections = []
    for name, writeup in replication.writeups.items():
        exhibits = {f"{name}-{key}": exhibit for key, exhibit in writeup.exhibits.items()}
        for key, exhibit in exhibits.items():
            if isinstance(exhibit.content, Figure):
                figures[key] = exhibit.content
            else:
                tables[key] = exhibit.content
        saved = {f"{name}-{key}": table for key, table in writeup.tables.items()}
        tables |= saved
        shown = [_shown(key, exhibit) for key, exhibit in exhibits.items()]
        sections.append({"name": name, "writeup": writeup, "exhibits": shown, "saved": list(saved)})

    setup = replication.setup
    arguments = {
        "experiments": list(replication.writeups),
        "seed": setup.seed,
        "retrain": setup.retrain and str(setup.retrain),
        **setup.own,
    }
    models = {m.name: m for writeup in replication.writeups.values() for m in writeup.models}
    run = provenance("replicate", arguments, *models.values()) | {"device": setup.device}
    context = {
        "opening": opening(replication),
        "claims": claim_rows(replication),
        "sections": sections,
    }
    return Page("replication.html", run, tables, figures, context)


def opening(replication: Replication) -> str:
    counts = Counter(row["result"] for row in claim_rows(replication))
    total = counts.total()
    text = (
        f"Of {total} claim{'s' * (total != 1)}, {counts['held']} held and {counts['failed']} failed"
    )
    return text + (
        f"; the data leave {counts['undecided']} undecided." if counts["undecided"] else "."
    )


def claim_rows(replication: Replication) -> list[dict[str, str]]:
    return [
        {
            "experiment": name,
            "claim": claim.claim,
            "source": claim.source,
            "measure": claim.measure,
            "measured": measurement(claim),
            "result": "undecided" if claim.held is None else "held" if claim.held else "failed",
        }
        for name, writeup in replication.writeups.items()
        for claim in writeup.claims
    ]


def measurement(claim: Claim) -> str:
    numbers = claim.measured, claim.low, claim.high
    return interval(*numbers, digits=_digits(max(map(abs, numbers))))


def _digits(size: float) -> int:
    """Three decimals, so that 0.797 does not read as meeting 0.8; none on a count of steps."""
    return 0 if size >= 100 else 4 if 1e-4 < size < 1e-2 else 3


def _shown(name: str, exhibit: Exhibit) -> dict[str, Any]:
    shown: dict[str, Any] = {"name": name, "caption": exhibit.caption, "columns": [], "rows": []}
    if isinstance(table := exhibit.content, pd.DataFrame):
        shown["columns"] = [str(column).replace("_", " ") for column in table.columns]
        shown["rows"] = [[_cell(value) for value in row] for row in table.itertuples(index=False)]
    return shown


def _cell(value: Any) -> str:
    if pd.isna(value):
        return number(value)
    return number(value, _digits(abs(value))) if isinstance(value, float) else str(value)
