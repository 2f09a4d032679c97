"""A head that departs from a pattern is excused only if the departure is not read."""

from dataclasses import replace
from math import log

import pytest
import torch

from iclprobe.analysis.api import probe
from iclprobe.analysis.loading import load
from iclprobe.analysis.papers.calibration.families.parts import example_before
from iclprobe.analysis.papers.calibration.families.sets import SETTLING
from iclprobe.analysis.papers.calibration.wrong_roles import near_roles
from iclprobe.analysis.report.claims import claims
from iclprobe.analysis.theory import roles_for
from iclprobe.analysis.verdicts.trial import judge
from iclprobe.circuits.constructions.retrieval.one_sparse import inconsistent, misses
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import stack
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.network.encodings import Fourier

pytestmark = pytest.mark.lens

BROADCAST, POOLING = ("hypothesis-broadcast", "inputs"), ("label-aggregation", "inputs")


def reading_labels(on_first, on_others, value):
    """The inputs read the labels. These weights are relative to the latest label's."""
    plan = Tokenised(SparseRetrieval(m=3, examples=5), Fourier())
    latest = (log(1 / on_others) * example_before(plan.input_of), plan.label_of)
    scores = [(GATE, plan.is_label), latest, (log(on_first / on_others), plan.label_of[0])]
    read = plan.attend("read", scores, value(plan))
    return plan.assemble(plan.retrieve(plan.selected(1e3 * read[: plan.m])), "reading")


def from_the_last_label(plan):
    """The first label's value moves as much, and is written where nothing reads it."""
    excluded = inconsistent(plan)
    wanted = plan.relu("wanted", excluded - 20 * (1 - plan.label_of[-2]) - 0.01)
    return stack(wanted, excluded)


def from_every_label(plan):
    return plan.relu("wanted", misses(plan) - 0.01)


def rows(model, claim):
    role = next(r for r in roles_for(model.task) if (r.name, r.queries) == claim)
    return judge(model, [role], 128).verdicts


def outcomes(verdicts):
    is_excused = (verdicts["excused"] != "") & (verdicts["excused"] == verdicts["heads"])
    return set(zip(verdicts["reason"], is_excused, strict=True))


@pytest.mark.parametrize("on_first", [2, 5])
def test_attention_to_a_key_that_is_not_read_is_excused(on_first):
    found = rows(reading_labels(on_first, 1e-6, from_the_last_label), BROADCAST)
    assert outcomes(found) == {("carries", True)}


def test_attention_to_a_key_that_is_read_is_not_excused():
    found = rows(reading_labels(2, 1e-6, from_every_label), BROADCAST)
    assert outcomes(found) == {("rival", False)} and not found["excused"].any()


def test_a_role_with_one_of_several_averaged_keys_is_not_excused():
    """With three inputs, a patch through either prompt's first key moves all of the answer."""
    model = load("construction:one-sparse,m=3,examples=3")
    true = next(role for role in roles_for(model.task) if role.name == "consistent-set")
    first = next(role for role in near_roles(model, [true]) if "first key only" in role.name)
    found = judge(model, [first], 128).verdicts.query("condition == 'rademacher'")
    assert outcomes(found) == {("rival", False)}


def test_keys_that_are_only_outvoted_are_not_excused():
    found = rows(SETTLING["loud-latest"].build(100).model, BROADCAST)
    assert outcomes(found) == {("rival", False)}


def test_a_trace_of_attention_on_a_roles_other_keys_is_no_pooling():
    found = rows(reading_labels(3, 1e-3, from_the_last_label), POOLING)
    assert outcomes(found) == {("rival", False)}


def test_a_head_does_not_rest_where_it_serves_earlier_predictions():
    model = load("construction:one-sparse,m=3,examples=5")
    true = next(role for role in roles_for(model.task) if (role.name, role.queries) == BROADCAST)

    def right_only_at_the_end(batch):
        first = true.keys(batch).any(dim=-1, keepdim=True) & (torch.arange(model.task.length) == 0)
        return true.keys(batch).where(batch.example_of[..., None] >= 3, first)

    role = replace(true, weights=right_only_at_the_end, test=replace(true.test, positions="inputs"))
    assert set(judge(model, [role], 128).verdicts["verdict"]) == {"refuted"}


@pytest.mark.slow
def test_a_report_names_the_excused_heads():
    model = SETTLING["aliased"].build(0, 3).model
    previous, induction = (c["results"][0]["sentence"] for c in claims(probe(model, prompts=128)))
    assert "nothing is read: L0H0 and L0H1." in previous and "is read" not in induction
