from dataclasses import replace
from math import nan

import held
import pandas as pd
import pytest

from iclprobe.analysis.loading import load
from iclprobe.analysis.papers.calibration import experiment, rates
from iclprobe.analysis.papers.calibration.cases import Case
from iclprobe.analysis.papers.calibration.families.settling import FAMILIES
from iclprobe.analysis.papers.calibration.marking import (
    ATTENTION,
    SHIPPED,
    VERDICTS,
    WHOLE_HEADS,
    WRONG_UP_TO,
    marked,
    marked_near_roles,
    side_by_side,
)
from iclprobe.analysis.papers.calibration.wrong_roles import near_roles
from iclprobe.analysis.replicate.replication import replicate
from iclprobe.analysis.theory import roles_for
from iclprobe.analysis.verdicts.rule import THRESHOLDS
from iclprobe.analysis.verdicts.trial import judge
from iclprobe.trained_models.base.intervals import proportion


@pytest.fixture(scope="module")
def decoy():
    return Case(load("construction:one-sparse-decoy,m=3,examples=4"))


def of(table, method=VERDICTS):
    return table[table["method"] == method]


@pytest.mark.slow
def test_the_marking_sees_a_rule_that_is_too_lax_or_too_strict(decoy):
    every = marked(decoy, 0)
    assert (of(every)["found"] == of(every)["true"]).all() and not of(every)["false"].any()
    assert of(every, ATTENTION)["false"].any() and not of(every, WHOLE_HEADS)["false"].any()
    variants = {"lax": replace(THRESHOLDS, adds=0.0), "strict": replace(THRESHOLDS, kept=1.5)}
    moved = marked(decoy, 0, {**SHIPPED, **variants}).assign(set="", family="", seed=0, grade=nan)
    found = rates.by_thresholds(moved, moved.assign(likeness=1.0)).set_index("thresholds")
    assert found.loc["as shipped", ["models", "power", "false"]].tolist() == [1, 1, 0]
    assert found.loc["lax", "false"] > 0 and found.loc["strict", "power"] == 0


@pytest.mark.slow
def test_the_table_of_claims_keeps_the_columns_of_the_release(decoy):
    every = marked(decoy, 0).assign(family="", seed=0, grade=nan)
    table = side_by_side(every)
    released = (
        "condition role queries heads counterfactual site effect low high verdict measure pairs "
        "with_pattern dropped true found false attention_found attention_false thresholds"
    )
    assert set(released.split()) <= set(table) and len(table) == len(of(every))
    roles = table[table["measure"] == "effect"]
    assert list(roles["attention_false"]) == list(of(every, ATTENTION)["false"])
    assert table.drop(roles.index)["attention_false"].tolist() == [False, False]


@pytest.mark.slow
def test_the_marking_holds_the_verdicts_to_redundancy_and_to_half_the_answer(decoy):
    spare, small = ("label-match", "labels"), ("consistent-set", "prediction")
    rows = of(marked(replace(decoy, redundant=frozenset({spare}), shares={small: 0.4}), 0))
    marks = rows.groupby("role")[["true", "found", "false"]].all()
    assert marks.loc["label-match"].tolist() == [True, False, False]
    assert marks.loc["consistent-set"].tolist() == [False, False, True]


@pytest.mark.slow
def test_a_head_that_carries_the_hypothesis_by_attending_to_itself_is_no_aggregator():
    claims = marked(FAMILIES["self-carrier"].build(0), 0)
    rows = claims.query("role == 'label-aggregation' and queries == 'labels'")
    assert of(rows, ATTENTION)["false"].all()
    assert set(of(rows)["verdict"]) <= {"refuted", "pattern-only"}


ALIKE_BUT_UNTRUE = ["label-aggregation, the whole example", "consistent-set, later keys more"]
"""Their likeness is 1, yet one is even over every key, and the other has the wrong shares."""


@pytest.mark.parametrize(
    "family",
    ["induction", *(pytest.param(f, marks=pytest.mark.slow) for f in ("ridge", "shuffled"))],
)
def test_generated_wrong_roles_fool_the_old_rule_and_not_the_verdicts(family):
    near = marked_near_roles(FAMILIES[family].build(0), 0)
    wrong, same = near[near["likeness"] <= WRONG_UP_TO], near[near["likeness"] > 0.999]
    assert of(wrong, WHOLE_HEADS)["accepted"].mean() > 0.5
    assert not of(wrong)["accepted"].any()
    assert of(same[~same["role"].isin(ALIKE_BUT_UNTRUE)])["accepted"].all()


@pytest.mark.slow
def test_near_roles_are_judged_as_if_each_were_alone():
    case = FAMILIES["induction"].build(0)
    together = of(marked_near_roles(case, 0))
    near = near_roles(case.model, roles_for(case.model.task))
    alone = pd.concat(judge(case.model, [role], 256).verdicts for role in near)
    assert list(alone["verdict"]) == list(together["verdict"])
    assert len(set(alone["verdict"])) > 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", [100, 101])
@pytest.mark.parametrize(
    "name",
    ["chaperone", "loud-keys", "recency", "unit-query", "aliased", "two-uses", "need-to-know"],
)
def test_a_family_that_led_to_a_change_is_judged_rightly(name, seed):
    family = experiment.SETS[experiment.SETTLING][name]
    for grade in [(own,) for own in family.grades] or [()]:
        rows = of(marked(family.build(seed, *grade), seed))
        assert list(rows["found"]) == list(rows["true"]) and not rows["false"].any()


def test_a_large_family_counts_as_one():
    families = pd.DataFrame({"hits": [100, 0, 1], "claims": [100, 1, 1], "value": [1.0, 0.0, 1.0]})
    (row,) = rates.overall(families.assign(set="", rate="", method="")).itertuples()
    assert (row.value, row.low, row.high) == pytest.approx(proportion(2, 3))


def test_no_family_is_both_held_out_and_settled_on():
    held_out, settling = experiment.SETS.values()
    assert len(held_out) >= 25 and not held_out.keys() & settling.keys()


@pytest.mark.slow
def test_the_held_out_rates_are_those_in_the_manual(monkeypatch):
    # No claim rests on the settling families, which take most of the time. A few stand in.
    few = {name: FAMILIES[name] for name in ("decoy", "ridge", "share")}
    monkeypatch.setitem(experiment.SETS, experiment.SETTLING, few)
    claims = replicate(["calibration"]).claims
    held.assert_pinned(claims, ["calibration"])
    # Each margin is about one borderline claim, which another processor's rounding may tip.
    power, false, wrong = claims["measured"][:3]
    assert power == pytest.approx(0.951, abs=0.03) and false == pytest.approx(0.005, abs=0.012)
    assert wrong <= 0.02
