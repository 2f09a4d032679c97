"""The studies give the known answer on the constructions, and none on an untrained model."""

from functools import cache

import pandas as pd
import pytest
import torch

from iclprobe import load
from iclprobe.analysis.papers.regression.studies import rules
from iclprobe.analysis.papers.regression.studies.algorithms import study_algorithm
from iclprobe.analysis.papers.regression.studies.readings import Readings, shortened
from iclprobe.analysis.papers.regression.studies.section import section
from iclprobe.analysis.report.page import Page
from iclprobe.analysis.theory import named
from iclprobe.circuits.constructions.regression.descent import SQUARED_LOSS, Descent
from iclprobe.circuits.constructions.regression.named import Lasso, Logistic, Ridge
from iclprobe.probes.linear import untrained_twin
from iclprobe.trained_models.loading.wrapping import wrap
from iclprobe.trained_models.tasks.regression.families import (
    LinearRegression,
    NoiseMixture,
    TaskMixture,
)

RIDGE = "construction:ridge,d=3,examples=13,steps=4"
SELECT_TASK = "construction:select-task,d=3,examples=11,steps=3"


@cache
def studied(name, prompts=256):
    return study_algorithm(load(name), prompts=prompts)


def answers(tables):
    return tables["answers"].groupby("question")["answer"].agg(set).to_dict()


def sentences(model, tables):
    figures, context = section(model, {f"algorithm_{n}": t for n, t in tables.items()})
    return figures, context, " ".join(row["sentence"] for row in context["answers"])


def test_ridge_holds_step_l_at_layer_l_with_its_own_step_size():
    tables = studied(RIDGE, 512)
    assert answers(tables) == {"optimiser": {"gradient-descent"}, "w": {"used"}}
    steps = tables["steps"].query("optimiser == 'gradient-descent'")
    assert steps["layer"].tolist() == [1, 2, 3, 4, 5]
    assert steps["step"].tolist() == [1, 2, 3, 4, 4]
    assert steps["low"].min() > 0.8
    rate, _ = Ridge(d=3, examples=13).schedule
    assert steps["rate"].iloc[0] == pytest.approx(rate, rel=0.02)
    nearest = tables["estimators"].query("nearest and layer == 1")
    assert nearest["estimator"].tolist() == ["averaging"]


@pytest.mark.slow
@pytest.mark.parametrize("short", ["rate=0.01,steps=3", "steps=1"])
def test_a_descent_that_stops_short_of_the_optimum_still_uses_its_w(short):
    assert answers(studied(f"construction:ridge,d=3,examples=13,{short}", 1024))["w"] == {"used"}


def test_ridge_uses_only_the_querys_w_though_every_token_holds_it():
    tables = studied(RIDGE, 512)
    r2 = tables["w_probes"].set_index(["control", "positions", "layer"])["r2"].sort_index()
    assert min(r2["none", "context", 4], r2["none", "query", 4]) > 0.9
    assert max(r2["shuffled-labels"].max(), r2["none", "query", 0]) < 0.05
    applied = tables["w_swaps"].set_index(["patch", "positions", "layer"])["applied"].sort_index()
    assert applied["direction", "context"].abs().max() < 0.02
    # The whole context brings the donor's examples, on which the later steps descend.
    assert applied["whole", "context", 1] > 0.5
    # Each later step repairs some of the patch.
    assert applied["direction", "query"].is_monotonic_increasing
    assert applied["direction", "query", 4] > 0.7


@pytest.mark.slow
def test_select_task_tests_before():
    tables = studied(SELECT_TASK)
    assert answers(tables)["selection"] == {"testing-before"}
    r2 = tables["choice_probes"].query("control == 'none' and positions == 'query'")["r2"]
    assert (r2 > 0.99).tolist() == [False, False, True, True, True, True]
    swaps = tables["choice_swaps"].query("condition == 'classification'")
    row = swaps.query("layer == 2").set_index("patch")
    assert row.loc["direction", "switch_low"] > 0.3
    assert row.loc["direction", "bounded"] < 0.7
    assert swaps.query("patch == 'none'")["bounded"].item() == 1
    assert row.loc["whole", "copied"] > 0.7
    assert row.loc["direction", ["applied", "copied"]].abs().max() < 0.1
    # After the last step the flag only picks the link: the form changes, and the fit does not.
    last = swaps.query("layer == 5 and patch == 'direction'").iloc[0]
    assert last["bounded"] < 0.7
    assert abs(last["switch"]) < 0.1


@pytest.mark.slow
def test_select_ridge_validates_after():
    name = "construction:select-ridge,d=4,examples=17,steps=12,high_noise=1"
    tables = studied(name, 1024)
    assert answers(tables)["selection"] == {"validating-after"}
    switches = rules.switching(tables["choice_swaps"])
    assert set(switches["layer"]) == {14}  # Where the validation losses first stand.
    penalty = tables["choice_swaps"].set_index(["condition", "patch"])["penalty"]
    assert penalty["low-noise", "direction"] > penalty["low-noise", "none"]
    assert penalty["high-noise", "direction"] < penalty["high-noise", "none"]
    assert "the choice follows it" in sentences(load(name), tables)[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "built", "optimiser"),
    [
        ("logistic,heads=16", Logistic(), "gradient-descent"),
        ("lasso,steps=4,noise=0.5", Lasso(noise=0.5), "proximal-gradient"),
    ],
)
def test_the_other_optimisers_are_named_with_their_steps(name, built, optimiser):
    tables = studied(f"construction:{name}", 1024)
    assert answers(tables)["optimiser"] == {optimiser}
    steps = tables["steps"].query("optimiser == @optimiser")
    assert steps["step"].tolist() == [1, 2, 3, 4, 4]
    assert steps["rate"].iloc[0] == pytest.approx(built.schedule[0], rel=0.05)


@pytest.mark.slow
def test_a_rough_sigmoid_is_not_taken_for_another_penalty():
    tables = studied("construction:logistic", 1024)
    steps = tables["steps"].query("optimiser == 'gradient-descent'")
    (rate, penalty), row = Logistic().schedule, steps.iloc[0]
    assert steps["step"].tolist() == [1, 2, 3, 4, 4]
    assert row["penalty"] == pytest.approx(penalty) and row["rate_low"] < rate < row["rate_high"]
    assert "not pinned down" in sentences(load("construction:logistic"), tables)[2]


@pytest.mark.slow
def test_an_output_that_is_too_small_to_be_an_estimate_still_tells_the_step_size():
    steps = studied("construction:ridge,steps=6,rate=0.02", 1024)["steps"]
    assert steps["rate"].iloc[0] == pytest.approx(0.02, rel=0.02)


@pytest.mark.parametrize("rates", [(0.35, 0.3, 0.25), (0.45, 0.4, 0.35)])
def test_three_falling_steps_pin_no_other_penalty_down(rates):
    plan = Descent(LinearRegression(d=3, examples=13, layout="encoder", noise=0.5))
    w = plan.start
    for rate in rates:
        w = plan.step("w", w, SQUARED_LOSS, rate, 0.75)
    model = plan.assemble(plan.apply("prediction", w))
    row = study_algorithm(model, prompts=256)["steps"].iloc[0]
    assert not row["pinned"] or row["penalty"] == pytest.approx(0.75)


@pytest.mark.parametrize(("share", "answer"), [(0, "unused"), (-1, "undecided")])
def test_a_w_is_unused_if_it_is_ignored_and_not_if_it_is_negated(share, answer):
    plan = Descent(LinearRegression(d=3, examples=13, layout="encoder", noise=0.5))
    w = plan.start
    for _ in range(3):
        w = plan.step("w", w, SQUARED_LOSS, 0.4, 0.75)
    model = plan.assemble(plan.x[:1] + share * plan.apply("prediction", w), "ignores w")
    assert answers(study_algorithm(model, prompts=256))["w"] == {answer}


@pytest.mark.slow
def test_an_untrained_model_shows_nothing():
    model = untrained_twin(load(SELECT_TASK), seed=1)
    tables = study_algorithm(model, prompts=256)
    nothing = {"optimiser": {"none"}, "w": {"not-decodable"}, "selection": {"undecided"}}
    assert answers(tables) == nothing
    assert "no layer clearly holds an estimate" in sentences(model, tables)[2]


@pytest.mark.slow
def test_the_page_states_the_answers_and_their_numbers(tmp_path):
    tables = studied(SELECT_TASK)
    figures, context, _ = sentences(load(SELECT_TASK), tables)
    template = named("studies")["algorithms"].template
    Page(template, {}, tables, figures, {"study": context}).write(tmp_path)
    page = (tmp_path / "report.html").read_text()
    first = rules.switching(tables["choice_swaps"]).sort_values(["layer", "switch_low"])
    switch = first.query("layer == layer.min()")["switch"].iloc[-1]
    for text in ("testing-before", "the choice precedes the fit", f"{switch:.2f} ["):
        assert text in page
    assert page.count("<img") == 3


def test_other_tasks_get_no_study(random_model):
    assert named("studies", task=random_model().task) == {}


def test_a_causal_model_is_read_early_in_its_own_prompts(random_model):
    model = random_model(task=NoiseMixture(d=2, examples=9))
    short = shortened(model)
    readings = Readings.take(short, "low-noise", 8, seed=0)
    x, noise = (readings.batch.hidden[name] for name in ("x", "noise"))
    x, noise = torch.cat([x, x[:, :4]], dim=1), torch.cat([noise, noise[:, :4]], dim=1)
    full = model.task.batch(x, readings.batch.hidden["w"], noise, torch.zeros(16, dtype=int))
    torch.testing.assert_close(readings.outputs, model.predict(full)[:, 4])
    encoder = random_model(task=LinearRegression(d=2, examples=9, layout="encoder"))
    assert shortened(encoder) is encoder


def test_a_logit_is_read_as_it_is_and_no_switch_is_tested_on_it(random_model):
    model = random_model(task=TaskMixture(d=2, examples=4, signs="exact"))
    readings = Readings.take(model, "classification", 16, seed=0)
    logits = model.logits(readings.held_out)[:, -1, 0].double()
    torch.testing.assert_close(readings.estimates[:, -1], logits, atol=1e-4, rtol=0)
    assert answers(study_algorithm(model, prompts=256)).keys() == {"optimiser", "w"}


def progress(*r2):
    table = pd.DataFrame({"condition": "a", "control": "none", "layer": range(len(r2)), "r2": r2})
    return table.assign(low=table["r2"] - 0.01, high=table["r2"] + 0.01)


def patches(layer, switch_low=0.5, lead_low=0.2, copied=0.0):
    kinds = ["direction", "random", "same-condition"]
    table = pd.DataFrame({"condition": "a", "layer": layer, "patch": kinds, "applied": 0.0})
    return table.assign(switch_low=switch_low, lead_low=[None, lead_low, 0.3], copied=copied)


@pytest.mark.parametrize(
    ("swaps", "answer"),
    [
        (patches(1), "testing-before"),
        (patches(2), "undecided"),
        (patches(3), "validating-after"),
        (pd.concat([patches(2), patches(3)], ignore_index=True), "undecided"),
        (patches(1, switch_low=0.05), "undecided"),
        (patches(1, lead_low=-0.1), "undecided"),
        (patches(1, lead_low=float("nan")), "undecided"),
        (patches(1, copied=0.4), "undecided"),
    ],
)
def test_the_rule_for_selection(swaps, answer):
    assert rules.which_mechanism(progress(0, 0.1, 0.8, 0.98, 0.985), swaps) == answer


def test_a_fit_that_the_last_layer_improves_was_not_finished():
    assert rules.which_mechanism(progress(0, 0.1, 0.8, 0.9, 0.99), patches(3)) == "undecided"


@pytest.mark.parametrize(
    ("r2", "applied", "random", "answer"),
    [
        (0.3, 0.9, 0.0, "not-decodable"),
        (0.5, 0.9, 0.0, "undecided"),
        (0.9, 0.9, 0.0, "used"),
        (0.9, 0.3, 0.0, "partly-used"),
        (0.9, 0.48, 0.0, "undecided"),
        (0.9, 0.9, -0.8, "undecided"),
        (0.9, 0.0, 0.0, "unused"),
    ],
)
def test_the_rule_for_w(r2, applied, random, answer):
    swaps = pd.DataFrame({"patch": ["direction", "random"], "applied": [applied, random]})
    swaps = swaps.assign(applied_low=swaps["applied"] - 0.05, applied_high=swaps["applied"] + 0.05)
    swaps = swaps.assign(condition="a", layer=1, positions="query", attainable=1)
    assert rules.use_of_weights(progress(0, r2), swaps) == answer


@pytest.mark.parametrize(
    ("steps", "lead", "answer"),
    [
        ([1, 2, 3], 0.1, "a"),
        ([1, 2, 3], 0, "undecided"),
        ([1, 2, 2], 1, "none"),
        ([3, 2, 1], 1, "none"),
    ],
)
def test_the_rule_for_optimisers(steps, lead, answer):
    leads = pd.DataFrame({"optimiser": "a", "low": [0.2, lead]})
    table = pd.DataFrame({"optimiser": "a", "step": steps, "low": 0.9})
    assert rules.which_optimiser(table, leads) == answer


@pytest.mark.lens
@pytest.mark.slow
def test_a_model_under_plain_hooks_gives_the_same_tables():
    fused = load(RIDGE)
    hooked = wrap(fused.hooked(), fused.task, engine="hooks")
    assert not hooked.is_fused
    tables = study_algorithm(hooked, prompts=256)
    for name in ("answers", "steps", "w_swaps"):
        pd.testing.assert_frame_equal(tables[name], studied(RIDGE)[name], atol=1e-3)
    assert set(tables["layers"]["control"]) == {"none"}
