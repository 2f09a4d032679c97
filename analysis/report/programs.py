"""Which program a model runs, in sentences generated from the table of fidelities."""

from collections import defaultdict
from typing import Any

import pandas as pd

from ..phrases import interval, listed, number, on, spoken
from ..verdicts.findings import Measurements
from ..verdicts.programs import BEST
from ..verdicts.rule import THRESHOLDS

Row = dict[str, Any]

MEANINGS = {
    "runs": f"its fidelity is shown to be {THRESHOLDS.faithful} or more",
    "partial": "its fidelity is high, but its own predictions are not the model's",
    "closest": f"it beats every rival, but is not shown to reach {THRESHOLDS.faithful}",
    "beaten": "a rival is shown to be more faithful",
    "no-match": f"its fidelity is shown to be under {THRESHOLDS.minor}",
    "undecided": "the intervals do not decide",
    "cannot-tell": "these prompts give too few swaps that test it, or a rival would pass for it",
}


def fidelities(findings: Measurements) -> list[Row]:
    """The table's rows, of which there may be none."""
    return findings.tables.get("programs", pd.DataFrame()).to_dict("records")


def program_sentence(findings: Measurements) -> str:
    """Which program the model runs and how faithfully, for each condition. Or nothing."""
    by_condition = defaultdict(list)
    for row in fidelities(findings):
        by_condition[row["condition"]].append(row)
    tested = {c: [r for r in own if pd.notna(r["fidelity"])] for c, own in by_condition.items()}
    parts = [f"On {spoken(c)} prompts {_outcome(rows)}." for c, rows in tested.items() if rows]
    if untested := [condition for condition, rows in tested.items() if not rows]:
        is_alone = len(by_condition[untested[0]]) == 1
        fact = "The program cannot be tested" if is_alone else "The programs cannot be told apart"
        parts.append(f"{fact} {on(untested)}.")
    return " ".join(parts)


def _outcome(rows: list[Row]) -> str:
    rows = sorted(rows, key=lambda row: -row["fidelity"])
    best, leaders = rows[0], [row for row in rows if row["verdict"] in BEST]
    if all(row["verdict"] == "no-match" for row in rows):
        names = listed(row["program"] for row in rows)
        return (
            f"it runs none of the programs tested ({names}): no fidelity reaches {THRESHOLDS.minor}"
        )
    if best["verdict"] == "partial" and not leaders:
        return (
            f"{best['program']} has fidelity {_fidelity(best)}, but its own predictions are not "
            "the model's"
        )
    if best["verdict"] == "cannot-tell" and not leaders:
        return (
            f"{best['program']} has fidelity {_fidelity(best)}, but cannot be told from "
            f"{listed(best['alike'].split())}"
        )
    if best["fidelity"] < THRESHOLDS.minor:
        return "it is not shown to run any program"
    if not leaders:
        return (
            f"it is not shown to run any program; the highest fidelity is {_fidelity(best)}, "
            f"for {best['program']}"
        )
    named = listed(f"{row['program']}, with fidelity {_fidelity(row)}" for row in leaders)
    rivals = [f"{number(r['fidelity'])} for {r['program']}" for r in rows if r not in leaders]
    against = f", against {listed(rivals)}" if rivals else ""
    if leaders[0]["verdict"] == "runs":
        return f"it runs {named}{against}"
    return f"no program is shown to reach {THRESHOLDS.faithful}. The closest is {named}{against}"


def _fidelity(row: Row) -> str:
    return interval(row["fidelity"], row["low"], row["high"])
