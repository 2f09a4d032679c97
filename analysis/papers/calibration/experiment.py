"""How often the verdicts are right, on models whose truth is known."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from math import nan
from typing import NamedTuple

import pandas as pd

from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS, Estimate

from ...processes import mapped
from ...replicate.experiment import Claim, Exhibit, Setup, Writeup, judged
from ...verdicts.rule import MOVED
from . import figures, known_programs, rates
from .cases import Family
from .coverage import coverage
from .families import sets, settling
from .marking import (
    AS_SHIPPED,
    ATTENTION,
    MODEL,
    SHIPPED,
    VERDICTS,
    WRONG_UP_TO,
    marked,
    marked_near_roles,
    side_by_side,
)

HELD_OUT, SETTLING = "held out", "settling"
SETS: Mapping[str, Mapping[str, Family]] = {HELD_OUT: sets.HELD_OUT, SETTLING: sets.SETTLING}
TARGETS = {"power": {"least": 0.95}, "false": {"most": 0.02}, "wrong": {"most": 0.02}}
_CLAIMS = {
    (VERDICTS, "power"): "The verdicts find the true roles",
    (VERDICTS, "false"): "The verdicts support nothing false",
    (VERDICTS, "wrong"): "The verdicts reject wrong roles that are tested alone",
    (ATTENTION, "power"): "Attention alone finds the true roles",
    (ATTENTION, "false"): "Attention alone accepts nothing false",
}
_MOVED = {**SHIPPED, **{f"{name} = {value}": own for (name, value), own in MOVED.items()}}
_SEEDS = {HELD_OUT: 2, SETTLING: 1}
_FIRST_SEED = 100
"""The rule was settled on lower ones."""
_MAX_WORKERS = 8  # Each takes about 1 GB.


class Job(NamedTuple):
    set: str
    family: str
    seed: int
    grade: float | None
    tries_near_roles: bool


def run(setup: Setup) -> Writeup:
    """The verdict rule on models whose mechanism is known."""
    under_all, near, programs = judge_all(list(jobs(setup.seed)), setup)
    claims = under_all[under_all["thresholds"] == AS_SHIPPED]
    families = rates.by_family(claims, near)
    overall = rates.overall(families)
    setup.announce("Calibration: the coverage of the intervals")
    covered = coverage(setup.seed)
    roles = claims[claims["measure"] == "effect"]
    every = {name: family for own in SETS.values() for name, family in own.items()}
    shared = roles[roles["family"].isin(roles.loc[roles["share"] % 1 > 0, "family"])]
    return Writeup(
        title="Calibration of the verdicts",
        method=(
            f"Three rules judge {len(claims.drop_duplicates(MODEL))} "
            f"models whose circuit is known, on {RELIABLE_PROMPTS} prompts a sample: the verdicts, "
            "the old rule (of version 0.1, which patched whole heads), and attention alone. The "
            f"verdict rule was settled on {len(SETS[SETTLING])} families, and the claims are about "
            f"{len(SETS[HELD_OUT])} others that were held out. A rate is the mean of the families' "
            "own shares. A true role must be found with no wrong head, and called redundant if it "
            "is. Wrong roles are made by changing true ones, and each is tested alone. Prompts on "
            "which a model fails the gate are left out."
        ),
        remarks=[
            "The family is the unit of each interval. So few families cannot prove a rate as "
            "small as 2%, even with no error, and the claims then stay undecided.",
            "Most held-out families were written to mislead, so the rates are no forecast for an "
            "ordinary model. Thirteen more were misjudged, led to changes of the rule, and count "
            "as settling; the manual has the worse rates with them.",
        ],
        claims=list(_claims(overall)),
        exhibits={
            "rates": Exhibit(
                overall.assign(rate=overall["rate"].map(rates.RATES)),
                "Each rate, with its 95% interval. Hits and claims are totals over the families.",
            ),
            "families": Exhibit(
                figures.rates_by_family(families[families["set"] == HELD_OUT]),
                "The held-out families. Those named planted are trained. A family with no true "
                "role has no power, and wrong roles are made only where every head is known.",
            ),
            "effect-size": Exhibit(
                figures.accepted_by_size(shared[shared["learned"] & (shared["share"] > 0)], near),
                "Left: the families whose heads carry only a share of the answer; a role should "
                "be accepted above the dotted line; a point may rest on just two claims. Right: "
                "generated roles on the held-out families, by their overlap with the truth; up to "
                f"{WRONG_UP_TO} they are wrong. Each point stands for a range of 0.1.",
            ),
            "grades": Exhibit(
                figures.right_by_grade(
                    roles, {name: own.graded_by for name, own in every.items() if own.grades}
                ),
                "The graded families of both sets, on the prompts where the model passes the gate.",
            ),
            "settling-families": Exhibit(
                figures.rates_by_family(families[families["set"] == SETTLING]),
                "The families on which the rule was settled, at new seeds. They flatter it.",
            ),
            "settling": Exhibit(
                rates.by_thresholds(under_all, near),
                "The verdicts' rates with one threshold moved at a time, on the first "
                f"{len(settling.FAMILIES)} of those families.",
            ),
            "programs-named": Exhibit(
                known_programs.counts(programs),
                "How often a program gets each verdict, where every head has a role and the roles "
                "make up one program. These have the usual number of prompts.",
            ),
            "misses": Exhibit(
                _worst_coverage(covered),
                "How often an interval misses the truth in simulation, on the distributions that "
                "were held out when the method was chosen: their median, and the worst.",
            ),
            "about": Exhibit(
                pd.DataFrame(
                    {"set": name, "family": family, "about": own.about}
                    for name, members in SETS.items()
                    for family, own in members.items()
                ),
                "What each family's models do.",
            ),
        },
        tables={
            "verdicts": side_by_side(claims),
            "near-roles": near,
            "programs": programs,
            "families": families,
            "coverage": covered,
        },
    )


def jobs(seed: int) -> Iterator[Job]:
    """Near roles are many, so a held-out family tries them once, at its middle grade."""
    for name, members in SETS.items():
        first = _FIRST_SEED + abs(seed) * _SEEDS[name]
        for family, own in members.items():
            grades = own.grades or (None,)
            tried = (
                (first, grades[len(grades) // 2]) if own.is_complete and name == HELD_OUT else ()
            )
            for case in product(range(first, first + _SEEDS[name]), grades):
                yield Job(name, family, *case, case == tried)


def judge_all(todo: list[Job], setup: Setup) -> list[pd.DataFrame]:
    """The marked claims of each model's own theory, its near roles, and its programs."""
    workers, found = _MAX_WORKERS if setup.device == "cpu" else 1, []
    for tables in mapped(partial(_judge, device=setup.device), todo, workers):
        found.append(tables)
        setup.announce(f"Calibration: {len(found)} of {len(todo)} models judged")
    return [pd.concat(own, ignore_index=True) for own in zip(*found, strict=True)]


def _judge(job: Job, device: str) -> list[pd.DataFrame | None]:
    family = SETS[job.set][job.family]
    case = family.build(job.seed, *[job.grade] * (job.grade is not None))
    case = replace(case, model=case.model.to(device))
    grade = nan if job.grade is None else job.grade
    names = {"set": job.set, "family": job.family, "seed": job.seed, "grade": grade}
    tables = (
        marked(case, job.seed, _MOVED if job.family in settling.FAMILIES else SHIPPED),
        marked_near_roles(case, job.seed) if job.tries_near_roles else None,
        known_programs.marked_programs(case.model, job.seed) if family.is_complete else None,
    )
    return [None if table is None else table.assign(**names) for table in tables]


def _claims(overall: pd.DataFrame) -> Iterator[Claim]:
    found = overall[overall["set"] == HELD_OUT].set_index(["method", "rate"])
    for (method, rate), text in _CLAIMS.items():
        row, bound = found.loc[method, rate], TARGETS[rate]
        measure = f"share of {rates.RATES[rate]}, over {row['families']} held-out families"
        yield judged(text, "iclprobe", measure, Estimate(*row[["value", "low", "high"]]), **bound)


def _worst_coverage(covered: pd.DataFrame) -> pd.DataFrame:
    cells = covered[covered["held_out"]].groupby(["method", "nominal", "prompts"], sort=False)
    return cells["missed"].agg(median="median", worst="max").sort_index().reset_index()
