"""`replicate`: run named experiments, gather their claims, and make the page."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from math import inf
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from iclprobe.trained_models.base.errors import InputError, called, require_known
from iclprobe.trained_models.base.intervals import Estimate

from ..phrases import counted, digits_for, interval
from ..report.page import Page, provenance
from ..theory import Experiment, Theories, about, named, theories
from .experiment import Claim, Setup, Writeup, judged
from .stored import require_replaceable

_COLUMNS = ["experiment", "claim", "measured", "low", "high", "held", "source", "measure"]


@dataclass(frozen=True)
class Replication:
    setup: Setup
    writeups: Mapping[str, Writeup]

    @property
    def claims(self) -> pd.DataFrame:
        """`held` is True, False, or missing where the interval does not decide."""
        rows = [
            {"experiment": name, **asdict(claim)}
            for name, writeup in self.writeups.items()
            for claim in writeup.claims
        ]
        return pd.DataFrame(rows, columns=_COLUMNS).astype({"held": "boolean"})


def chosen(names: Sequence[str], setup: Setup, own: Theories = ()) -> list[str]:
    """The experiments named, each once. If none is: all that can use the user's own material."""
    every = named("experiments", own)
    for name in names:
        require_known("experiment", name, every)

    def taking(option: str) -> list[str]:
        return [name for name, one in every.items() if option in getattr(one, "takes", ())]

    # Whoever brings experiments has come for those.
    usual = [name for name in every if name not in named("experiments")] or every
    able = [name for name in usual if all(name in taking(option) for option in setup.own)]
    names = list(dict.fromkeys(names or able))
    for option in (*setup.own, *["retrain"] * (setup.retrain is not None)):
        if not set(names) & set(taking(option)):
            raise InputError(f"--{option} is for {', '.join(taking(option))}; name one, or drop it")
    return names


def replicate(
    names: Sequence[str] = (), setup: Setup | None = None, own: Theories = ()
) -> Replication:
    setup, writeups = setup or Setup(), {}
    names = chosen(names, setup, own)
    for one in map(named("experiments", own).get, names):
        if setup.retrain and isinstance(one, Experiment) and "retrain" in one.takes:
            require_replaceable(one.shipped, setup.retrain)
    for name in names:
        setup.announce(f"Running {name}")
        theory = next(theory for theory in theories(own) if name in theory.experiments)
        one = theory.experiments[name]
        writeup = one.run(setup) if isinstance(one, Experiment) else _plain(name, one, setup)
        writeups[name] = replace(writeup, citation=theory.citation)
    return Replication(setup, writeups)


def _plain(name: str, experiment: Callable[..., Any], setup: Setup) -> Writeup:
    """A user's function gives measurements and their bounds, and they are judged as ours are."""
    table = called(f"experiment {name}", experiment, setup.seed, setup.device)
    try:
        claims = []
        for row in table.to_dict("records"):
            found = Estimate(*(float(row[key]) for key in ("measured", "low", "high")))
            bounds = {key: float(row[key]) for key in ("least", "most") if pd.notna(row.get(key))}
            if not bounds:
                raise ValueError
            _require_order(name, row["claim"], found, bounds)
            source, measure = row.get("source", name), row.get("measure", "measured")
            claims.append(judged(str(row["claim"]), source, measure, found, **bounds))
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"experiment {name} must give a DataFrame with a claim in each row, and the numbers "
            "measured, low, high, and least or most"
        ) from None
    return Writeup(name, about(experiment), claims)


def _require_order(name: str, claim: str, found: Estimate, bounds: Mapping[str, float]) -> None:
    """Swapped ends, or half-widths in their place, would let a false claim hold."""
    least, most = bounds.get("least", -inf), bounds.get("most", inf)
    if found.low > found.value or found.value > found.high or least > most:
        raise InputError(
            f"experiment {name}, claim {claim!r:.60}: low, measured and high must rise, as must "
            "least and most; give the interval's ends"
        )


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
