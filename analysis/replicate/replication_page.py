"""The page of `iclprobe replicate`."""

from collections import Counter

from matplotlib.figure import Figure

from ..report.page import Page, digits_for, interval, provenance
from ..report.sentences import counted
from .experiment import Claim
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
        sections.append({"name": name, "writeup": writeup, "exhibits": exhibits, "saved": saved})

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
    total = counted(counts.total(), "claim")
    undecided = f"; the data leave {counts['undecided']} undecided" * (counts["undecided"] > 0)
    return f"Of {total}, {counts['held']} held and {counts['failed']} failed{undecided}."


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
    return interval(*numbers, digits=digits_for(max(map(abs, numbers))))
