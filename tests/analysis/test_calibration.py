from dataclasses import replace

import pytest

from iclprobe.analysis.papers.retrieval import calibration
from iclprobe.analysis.papers.retrieval.calibration import marked
from iclprobe.analysis.replicate.experiment import Setup
from iclprobe.analysis.verdicts.rule import THRESHOLDS
from iclprobe.circuits.constructions.retrieval.controls import CONTROLS


def test_the_marking_sees_a_rule_that_is_too_lax_or_too_strict():
    variants = [THRESHOLDS, replace(THRESHOLDS, adds=-1.0), replace(THRESHOLDS, supported=1.5)]
    shipped, lax, strict = marked(CONTROLS["decoy"](0), 0, variants)
    assert (shipped["found"] == shipped["true"]).all() and not shipped["false"].any()
    assert shipped["attention_false"].any()
    assert lax["false"].any()
    assert strict["true"].any() and not strict["found"].any()


def test_a_head_that_carries_the_hypothesis_by_attending_to_itself_is_no_aggregator():
    (claims,) = marked(CONTROLS["self-carrier"](0), 0, [THRESHOLDS])
    rows = claims.query("role == 'label-aggregation' and queries == 'labels'")
    assert rows["attention_false"].all() and (rows["with_pattern"] != rows["heads"]).all()
    assert set(rows["verdict"]) <= {"refuted", "pattern-only"}


@pytest.mark.slow
def test_the_verdicts_meet_their_targets_on_unseen_cases():
    outcome = calibration.run(Setup())
    power, false, _, attention_false = outcome.claims
    assert (
        outcome.tables["families"].query("rate == 'power' and method == 'verdicts'")["models"].sum()
        >= 200
    )
    assert power.measured >= 0.95 and false.measured <= 0.05
    assert attention_false.measured > false.high
