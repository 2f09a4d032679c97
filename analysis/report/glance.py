"""The first screen of a probe's report: its questions, each answered in a line or two."""

from typing import Any

import pandas as pd

from iclprobe.probes.roles import Role

from ..phrases import listed, number, on
from ..theory import Theories, theories
from ..verdicts.circuit_study import construction_for
from ..verdicts.findings import Measurements, verdicts_of
from ..verdicts.programs import BEST
from ..verdicts.rule import PLAYED
from .caveats import caveats
from .diagram import diagram
from .opening import learning
from .programs import fidelities, program_sentence

_GLOSSARY = {
    "redundant": "it holds, but another route suffices too",
    "minor": "the heads carry a small part of the answer",
    "pattern-only": "heads have the pattern, but carry next to nothing by it",
}
"""For the verdicts whose names do not explain them."""


def glance(findings: Measurements, own: Theories = ()) -> dict[str, Any]:
    """What `glance.html` shows. `own` are the user's theories."""
    steps = [role for role in findings.roles if not role.observed_only]
    observed = [role for role in findings.roles if role.observed_only]
    given = set(findings.verdicts["verdict"])
    programs = {program.name: program for program in findings.programs}
    leading = (row for row in fidelities(findings) if row["verdict"] in BEST)
    return {
        "papers": _papers(findings, own),
        "learning": learning(findings),
        "caveats": caveats(findings),
        "program": program_sentence(findings),
        "leaders": dict.fromkeys((programs[row["program"]], row["verdict"]) for row in leading),
        "steps": {role: verdicts_of(findings, role) for role in steps},
        "observed": {role: verdicts_of(findings, role) for role in observed},
        "glossary": {name: words for name, words in _GLOSSARY.items() if name in given},
        "score": _score(findings, steps),
        "outside": _outside(findings.tables["outside"], findings.tables["unexplained"]),
        "diagram": diagram(findings, construction_for(findings.model.task, own)),
    }


def _papers(findings: Measurements, own: Theories) -> list[str]:
    """Whose roles were tested. A user may have passed others in place of the paper's."""

    def words(role: Role) -> tuple[str, ...]:
        return role.label, role.claim, role.source

    task, papers = findings.model.task, []
    tested = set(map(words, findings.roles))
    for theory in theories(own, task):
        roles = theory.roles(task) if theory.roles else None
        if shared := tested & set(map(words, roles or ())):
            papers.append(theory.citation or f"the theory “{theory.name}”")
            tested -= shared
    return [*dict.fromkeys(papers), *["roles of your own"] * bool(tested)]


def _score(findings: Measurements, steps: list[Role]) -> str:
    """How many hold under every condition, and how many under only some."""
    held = [[own in PLAYED for own in verdicts_of(findings, role).values()] for role in steps]
    always, ever = sum(map(all, held)), sum(map(any, held))
    if ever == always:
        return f"{always} of {len(steps)}."
    return f"{always} of {len(steps)} on every kind of prompt, and {ever - always} on only some."


def _outside(table: pd.DataFrame, singly: pd.DataFrame) -> str:
    """Under the counterfactual that shows the most."""
    effects = [
        f"{number(max(rows['effect'], key=abs))} {on([condition])}"
        for condition, rows in table.dropna(subset="effect").groupby("condition", sort=False)
    ]
    if not effects:
        return ""
    by_size = singly.sort_values("effect", key=abs, ascending=False)
    strongest = "".join(
        f" The strongest unexplained head is {head}." for head in by_size["heads"][:1]
    )
    return (
        f"Patching all the heads outside the supported roles has an effect of {listed(effects)}, "
        f"where 1 is the whole answer, even if they only pass it on.{strongest}"
    )
