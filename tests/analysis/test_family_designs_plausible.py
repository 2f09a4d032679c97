"""Each family of `held_out_plausible` works as its truths say."""

from dataclasses import replace

import pytest
import torch
from family_runs import Run, at_each_seed

from iclprobe.analysis.papers.calibration.families import held_out_plausible

pytestmark = pytest.mark.slow

GRADED = [(name, one) for name, own in held_out_plausible.FAMILIES.items() for one in own.grades]


def held(run, layer, subspace):
    resid = run.model.network.read(run.features, [(layer, "resid")])[layer, "resid"]
    return resid[..., run.circuit.columns(subspace)].double()


def residuals(run, layer):
    """Of the examples, under the weights that the query holds as it enters `layer`."""
    x, y = run.batch.hidden["x"], run.batch.hidden["y"]
    return (y - (x * held(run, layer, "w")[:, -1:]).sum(dim=-1))[:, :-1]


@pytest.mark.parametrize(("name", "grade"), GRADED)
def test_the_true_roles_carry_the_answer_at_every_grade(name, grade):
    run = Run(name, 0, grade)
    for entry in run.circuit.roles:
        role = run.roles[entry.role, entry.queries]
        assert run.carried(role, entry.heads) == pytest.approx(1, abs=0.1), entry


def test_a_step_along_one_axis_weighs_the_examples_by_the_model_s_own_residuals():
    for run in at_each_seed("axis-by-axis"):
        for layer in range(run.model.shape.n_layers):
            weights = (run.pattern((layer, 0)) - run.pattern((layer, 1)))[:, -1, :-1]
            assert (run.task.length * weights - residuals(run, layer)).abs().max() < 1e-3


def test_twins_with_a_recency_bias_differ_by_the_residuals_alone():
    for run in at_each_seed("recency"):
        for layer in range(run.model.shape.n_layers):
            odds = (run.pattern((layer, 0)) / run.pattern((layer, 1)))[:, -1, :-1].log()
            rows = torch.stack([odds, residuals(run, layer)])
            assert (rows - rows.mean(dim=-1, keepdim=True)).flatten(1).corrcoef()[0, 1] > 0.999


def test_the_neighbourly_head_does_as_well_with_even_attention():
    for run in at_each_seed("neighbourly"):
        role, heads = run.roles["dual-gradient-step", "query"], run.heads()
        assert run.correlation(role, *heads) > 0.9 and run.carried(role, heads) > 0.99
        even = role.predicted(run.batch)[:, None].float()
        flat = run.answer(run.edits(heads, "pattern", lambda *_, even=even: even, "query"))
        ideal = run.task.ideal(run.batch)[:, -1]
        assert (flat - ideal).square().mean() < (run.clean - ideal).square().mean() + 0.005


def test_a_tally_is_needed_but_brings_no_hypothesis():
    for run in at_each_seed("tally"):
        for subspace, claim in {
            "pool": ("label-aggregation", "labels"),
            "latest": ("hypothesis-broadcast", "inputs"),
        }.items():
            role, heads = run.roles[claim], run.heads(subspace)
            assert run.resembles(role, *heads) and not run.circuit.heads(*claim)
            assert run.change(run.silenced(heads, role.queries)) > 0.1
            for counterfactual in role.test.counterfactuals:
                under = replace(role, test=replace(role.test, counterfactual=counterfactual))
                assert abs(run.carried(under, heads)) < 1e-3


def test_the_damper_only_takes_from_an_answer_that_is_there_without_it():
    for run in at_each_seed("damper"):
        role, (damper, _) = run.roles["consistent-set", "prediction"], run.heads("answer")
        assert run.resembles(role, damper)
        assert run.carried(role, [damper]) == pytest.approx(-0.5, abs=0.1)
        assert (run.answer(run.silenced([damper])) - 1.5 * run.clean).abs().max() < 1e-3


def test_a_second_hand_answer_comes_through_the_token_after_the_follower():
    for run in at_each_seed("second-hand"):
        role, heads = run.roles["induction", "repeat"], run.heads("copy")
        after = role.keys(run.batch).roll(1, dims=-1)
        assert run.resembles(role, *heads) and abs(run.carried(role, heads)) < 1e-3
        assert run.carried(role, heads, keys=after) == pytest.approx(1, abs=0.01)
