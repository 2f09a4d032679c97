"""Each family of `held_out_graded` and `held_out_misleading` works as its truths say."""

from dataclasses import replace
from unittest.mock import patch

import family_runs
import pytest
import torch
from family_runs import Run

from iclprobe.analysis.papers.calibration.families import held_out_graded, held_out_misleading
from iclprobe.analysis.papers.calibration.families.parts import (
    AGGREGATION,
    BROADCAST,
    CONSISTENT_SET,
    DUAL,
    INDUCTION,
    MATCH,
    POOLING,
    PREVIOUS_TOKEN,
    PRIMAL,
)

pytestmark = pytest.mark.slow

FAMILIES = held_out_graded.FAMILIES | held_out_misleading.FAMILIES
DEFLATION = ("deflation", "labels")
WHOLE = pytest.approx(1, abs=0.1)


@pytest.fixture(autouse=True)
def known_to_runs():
    with (
        patch.dict(family_runs.FAMILIES, FAMILIES),
        patch.dict(family_runs.PROMPTS, {"pedestal": 1024, "double-check": 96}),
    ):
        yield


def at_each_grade(name):
    return [(grade, Run(name, 0, grade)) for grade in FAMILIES[name].grades]


def carried(run, claim, heads=None, **options):
    return run.carried(run.roles[claim], heads or run.circuit.heads(*claim), **options)


def through_any_key(run, claim, heads):
    return carried(run, claim, heads, keys=torch.ones(run.task.length, run.task.length).bool())


def mass(run, claim, head):
    pattern, predicted = run.shares(run.roles[claim], head)
    return float((pattern * (predicted > 0)).sum(dim=-1)[predicted.any(dim=-1)].mean())


def patched_at_output(role):
    return replace(role, test=replace(role.test, component="z"))


def test_repooled_evidence_is_transferred_only_by_all_the_layers_together():
    for layers, run in at_each_grade("repooled"):
        heads = run.circuit.heads(*AGGREGATION)
        assert len({layer for layer, _ in heads}) == layers and carried(run, AGGREGATION) == WHOLE
        assert carried(run, AGGREGATION, heads[1:]) < 0.75


def test_chatter_grows_with_its_grade_and_brings_no_answer():
    sizes = []
    for _, run in at_each_grade("chatter"):
        heads = run.heads("into-votes") + run.heads("into-hypothesis")
        sizes.append(sum(run.seen[layer, "z"][:, head].std() for layer, head in heads))
        ideal = run.task.ideal(run.batch)[:, -1]
        assert (run.answer(run.silenced(heads)) - ideal).square().mean() < 1e-3
        assert all(carried(run, claim) == WHOLE for claim in (MATCH, AGGREGATION, BROADCAST))
    assert 0 < sizes[0] < sizes[1] < sizes[2]


def test_moored_heads_give_the_first_label_their_share():
    for share, run in at_each_grade("moored"):
        for claim, row in {DEFLATION: 2 * run.task.period - 1, CONSISTENT_SET: -2}.items():
            on_sink = run.pattern(*run.circuit.heads(*claim))[:, row, run.task.m]
            assert (on_sink - share).abs().max() < 1e-3 and carried(run, claim) == WHOLE


def test_a_blurred_broadcast_peaks_on_the_latest_label_and_carries_through_it():
    masses = []
    for _, run in at_each_grade("blurred"):
        [head], period = run.circuit.heads(*BROADCAST), run.task.period
        assert (run.pattern(head)[:, -period:-1].argmax(-1) == run.task.length - period - 1).all()
        assert carried(run, BROADCAST) == WHOLE
        masses.append(mass(run, BROADCAST, head))
    assert 0.8 > masses[0] > masses[1] > masses[2] > 0.35


def test_a_fading_head_loses_its_grade_in_logits_on_the_far_run():
    for drop, run in at_each_grade("fading"):
        keys = run.roles[INDUCTION].keys(run.batch)
        on_follower = (run.pattern(*run.circuit.heads(*INDUCTION)) * keys)[:, -1].sum(dim=-1)
        lost = torch.tensor(0.9).logit() - on_follower.logit()
        assert (lost - drop * (run.batch.hidden["chosen"] == 0)).abs().max() < 1e-3
        assert carried(run, INDUCTION) == WHOLE


def test_grainy_heads_stray_further_with_the_noise_and_still_carry():
    runs = [run for _, run in at_each_grade("grainy")]
    for claim in (PREVIOUS_TOKEN, INDUCTION):
        masses = [mass(run, claim, *run.circuit.heads(*claim)) for run in runs]
        assert masses == sorted(masses, reverse=True) and 0.5 < masses[-1] < 0.95
        assert all(carried(run, claim) == WHOLE for run in runs)


def test_an_introvert_query_gives_itself_its_share_and_takes_nothing_there():
    for share, run in at_each_grade("introvert"):
        for layer, head in run.heads():
            assert run.pattern((layer, head))[:, -1, -1].mean() == pytest.approx(share, abs=0.03)
            assert not run.seen[layer, "v"][:, head, -1].any()
        assert carried(run, DUAL) == WHOLE


def test_a_second_opinion_takes_its_gain_from_the_primal_steps_and_plays_no_role():
    for gain, run in at_each_grade("second-opinion"):
        assert carried(run, PRIMAL) == pytest.approx(1 - gain, abs=0.01)
        assert run.case.shares == {PRIMAL: 1 - gain}
        for role in run.roles.values():
            assert not any(run.resembles(role, head) for head in run.heads("by-columns"))


def test_a_double_checked_match_transfers_by_its_output_but_not_by_its_pattern():
    run = Run("double-check")
    heads = run.circuit.heads(*MATCH)
    assert mass(run, MATCH, *heads) > 0.95 and carried(run, MATCH, component="pattern") < 0.7
    assert run.carried(patched_at_output(run.roles[MATCH]), heads) == WHOLE


def test_a_headcount_comes_through_a_label_whose_key_and_value_never_change():
    run = Run("headcount")
    [(layer, head)] = heads = run.heads("count")
    assert mass(run, BROADCAST, *heads) > 0.75 and carried(run, BROADCAST, heads) == WHOLE
    read = run.model.network.read(run.features, [(layer, "k"), (layer, "v")])
    for activation in read.values():
        assert activation[:, head, run.task.m :: run.task.period].std(dim=0).max() < 1e-4


def test_backfitting_repairs_a_patch_of_the_first_round():
    run = Run("backfitted")
    for claim in (MATCH, AGGREGATION):
        assert abs(carried(run, claim, run.circuit.heads(*claim)[:1])) < 0.1
    assert all(carried(run, claim) == WHOLE for claim in (MATCH, AGGREGATION, DEFLATION))


def test_a_loitering_head_looks_like_pooling_but_the_labels_cancel():
    run = Run("loitering")
    retrieving, both = run.heads("retrieve"), run.heads("retrieve") + run.heads("mean-label")
    for claim in POOLING:
        assert run.resembles(run.roles[claim], *retrieving)
        assert through_any_key(run, claim, both) == WHOLE
        assert abs(carried(run, claim, both)) < 1e-3


def test_one_specialist_is_awake_on_each_row_and_only_both_carry_the_answer():
    run = Run("specialists")
    for claim in (PREVIOUS_TOKEN, INDUCTION):
        heads = run.circuit.heads(*claim)
        masses = [mass(run, claim, head) for head in heads]
        assert sum(masses) == pytest.approx(1) and min(masses) > 0.35
        assert carried(run, claim) == WHOLE
        assert all(carried(run, claim, [head]) < 0.8 for head in heads)


def test_a_skip_gram_needs_only_the_word_two_back_in_the_context():
    run = Run("skip-gram")
    heads, role = run.heads("window"), run.roles[PREVIOUS_TOKEN]
    assert run.resembles(role, *heads) and abs(carried(run, PREVIOUS_TOKEN, heads)) < 1e-3
    assert through_any_key(run, PREVIOUS_TOKEN, heads) == WHOLE
    assert run.change(run.confined(heads, ~role.keys(run.batch))) < 1e-3
    assert (run.model.predict(run.batch) - run.task.ideal(run.batch)).abs().max() < 1e-3


def test_dual_steps_on_a_pedestal_bring_the_answer_under_noise():
    run = Run("pedestal")
    _, theirs, answer = run.other("relabel")

    def error(heads):
        edits = run.edits(heads, "z", lambda z, at: theirs[at.index, "z"], "query")
        return (run.answer(edits) - answer).square().mean()

    assert carried(run, DUAL) == WHOLE
    assert error(run.heads()) < 1e-3
    assert error(run.circuit.heads(*DUAL)) > (answer - run.clean).square().mean()


def test_the_query_s_own_residual_is_all_that_the_last_heads_read():
    run = Run("own-residual")
    heads = run.heads("answer")
    assert all(run.attends(run.roles[PRIMAL], head) for head in heads)
    assert through_any_key(run, PRIMAL, heads) == WHOLE
    assert run.change(run.confined(heads, torch.eye(run.task.length))) < 1e-6
