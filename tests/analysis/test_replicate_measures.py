"""The replications' measures, against closed forms and against the constructions."""

from itertools import permutations
from math import inf, isnan, log, nan, pi

import pandas as pd
import pytest
import torch

from iclprobe.analysis.loading import load
from iclprobe.analysis.papers.retrieval import (
    deflation,
    estimators,
    formation,
    label_noise,
    measures,
    sample_complexity,
    universality,
)
from iclprobe.analysis.papers.retrieval import trained_attention as retrieval_figures
from iclprobe.analysis.replicate.experiment import Setup, judged
from iclprobe.trained_models.base.intervals import Estimate, highest, log_slope, lowest
from iclprobe.trained_models.base.seeds import stream


def prompts(inputs, epsilon, m, sparsity, examples=5, size=20_000):
    generator = stream(1, inputs)
    x = estimators.draw(inputs, epsilon, generator, size, examples, m)
    return x, (x * estimators.draw_hypotheses(size, m, sparsity, generator)[:, None]).sum(dim=-1)


def mean_error(inputs, epsilon, m, sparsity):
    x, y = prompts(inputs, epsilon, m, sparsity)
    weights = estimators.consistent(x, y, sparsity, epsilon)
    return estimators.error_of_a_draw(weights, x, y, sparsity).mean(dim=0).tolist()


def test_equation_3_on_rademacher_inputs():
    # A wrong coordinate errs by 1 on average, and each survives n examples with probability 2^-n.
    wrong = [1 - (1 - (1 - 2**-n) ** 5) / (5 * 2**-n) for n in range(5)]
    assert mean_error("rademacher", 0.1, 5, 1) == pytest.approx(wrong, abs=0.015)


def test_equation_3_needs_one_gaussian_example():
    # Of the 6 pairs, 4 have one wrong coordinate and 1 has two. k wrong err by 2 sqrt(k / pi).
    blind = (4 * 2 * (1 / pi) ** 0.5 + 2 * (2 / pi) ** 0.5) / 6
    assert mean_error("gaussian", 1e-9, 4, 2) == pytest.approx([blind, 0, 0, 0, 0], abs=0.015)


def test_equation_3_tolerates_epsilon():
    survives = [(1 - 0.75**2) ** n for n in range(5)]
    expected = [p / 2 / 3 for p in survives]  # The rival is drawn half the time, and errs by 1/3.
    assert mean_error("uniform", 0.25, 2, 1) == pytest.approx(expected, abs=0.004)


@pytest.mark.parametrize("inputs", estimators.INPUTS)
def test_one_rival_takes_a_geometric_number_of_examples(inputs):
    needed = estimators.examples_needed(inputs, 2, 1, 0.125, 20_000, stream(0)).double()
    assert needed.mean() == pytest.approx(1 / estimators.disagreement(inputs, 0.125), rel=0.02)


def test_several_rivals_take_the_longest_of_their_lives():
    needed = estimators.examples_needed("rademacher", 8, 1, 0.125, 20_000, stream(0)).double()
    assert needed.mean() == pytest.approx(sum(1 - (1 - 2**-n) ** 7 for n in range(60)), rel=0.01)


@pytest.mark.parametrize("inputs", estimators.INPUTS)
def test_a_wrong_coordinate_is_outside_the_theorems_guarantee(inputs):
    epsilons = [point.epsilon for points in estimators.SWEEPS.values() for point, _ in points]
    for epsilon in (min(epsilons), max(epsilons)):
        x = estimators.draw(inputs, epsilon, stream(0), 2, 50_000)
        assert (x[0] - x[1]).abs().mean() > 2 * epsilon


def test_the_exponent_of_a_power_law_and_its_interval():
    rows = pd.DataFrame({"size": [1, 4], "needed": [3, 24], "standard_error": [0.09, 0.96]})
    margin = 1.96 * 0.05 / log(4)  # Relative errors of 3% and 4%.
    slope = log_slope(rows["size"], rows["needed"], rows["standard_error"])
    assert slope == pytest.approx((1.5, 1.5 - margin, 1.5 + margin), abs=1e-4)


def test_lemma_6_reaches_the_disagreement_at_its_examples():
    examples = estimators.lemma_6("rademacher", estimators.Point(m=5))
    assert 20 * log(5 / 0.05) / (3 * examples) == pytest.approx(0.5)


def test_cumulative_weight_outvotes_a_label_that_empties_equation_3():
    x = torch.tensor([[[1, 2, 3], [4, 5, 6], [7, 8, 9], [0, 0, 0]]]).double()
    y = torch.tensor([[2, 4, 8, 0]]).double()
    assert estimators.cumulative_weight(x, y, 0.1)[0, 2:].tolist() == [[0.5, 0.5, 0], [0, 1, 0]]
    assert estimators.consistent(x, y, 1, 0.1)[0, 3].tolist() == pytest.approx([1 / 3] * 3)


def test_label_noise_reaches_every_predictor(monkeypatch):
    monkeypatch.setattr(label_noise, "PROMPTS", 64)
    models = label_noise.constructions()
    clean, some, noise = (label_noise.errors(models, "gaussian", rate, 0) for rate in (0, 0.2, 1))
    for name in clean:
        assert clean[name][:, 1:].max() < 1e-3
        assert noise[name][:, 1:].mean() > 0.6
    assert torch.allclose(some[label_noise.STRICT], some[label_noise.EQ_3], atol=1e-3)
    assert some[label_noise.FIRST][:, :2].equal(some[label_noise.EQ_3][:, :2])
    assert some[label_noise.VOTING][:, -1].mean() < 0.1 < some[label_noise.EQ_3][:, -1].mean()


@pytest.mark.parametrize(("inputs", "epsilon"), [("rademacher", 1e-5), ("rare", 0.125)])
def test_the_construction_has_the_error_of_equation_3(inputs, epsilon):
    case = sample_complexity.Case("construction:one-sparse", "", inputs, epsilon)
    _, times = sample_complexity.compare(load(case.model), case, 0, 64)
    assert times == pytest.approx((1, 1, 1), abs=1e-4)


def test_deflation_fails_only_where_values_repeat(monkeypatch):
    monkeypatch.setattr(deflation, "CASES", (("rademacher", 4, 1), ("rademacher", 5, 2)))
    assert [claim.held for claim in deflation.run(Setup()).claims] == [True, False]


@pytest.mark.lens
def test_figure_measures_on_the_bayes_construction():
    on = measures.Measures(load("construction:one-sparse"), "rademacher", 256, 0)
    assert on.loss_once_identified() == pytest.approx((0, 0, 0), abs=1e-6)
    assert on.way_to_bayes() == pytest.approx((1, 1, 1), abs=1e-6)
    assert on.score(measures.RETRIEVAL, 4).value == pytest.approx(1, abs=1e-4)
    # With five coordinates, n examples leave one with probability (1 - 2^-n)^4.
    identified = (on.lag >= 0).double().mean(dim=0).tolist()
    assert identified == pytest.approx([(1 - 2**-n) ** 4 for n in range(5)], abs=0.08)
    settling = on.settling([4]).pivot(index="lag", columns="of", values="attention")
    assert settling["layer 4"].tolist() == pytest.approx(settling["theory"].tolist(), abs=1e-4)
    assert settling.loc[-1, "layer 4"] <= 0.5 < 0.999 < settling.loc[0, "layer 4"]


@pytest.mark.lens
def test_the_figure_claims_tell_an_even_spread_from_an_argmax(monkeypatch):
    bayes, argmax = "construction:one-sparse", "construction:one-sparse-argmax"
    settings = {
        "MIXED": (bayes, argmax),
        "SINGLE": {"gaussian": argmax, "rademacher": bayes},
        "PAPER_LAYERS": {measures.RETRIEVAL: 1, measures.AGGREGATION: 3},
        "PROMPTS": 64,
    }
    for name, value in settings.items():
        monkeypatch.setattr(retrieval_figures, name, value)
    claims = {claim.claim: claim for claim in retrieval_figures.run(Setup()).claims}

    for model, overlap in ((bayes, 1), (argmax, 1 / 3)):
        best = f"{model}: layer 4 (the best match)"
        assert claims[f"{best} attends to the consistent inputs"].held
        assert (
            claims[f"{model}: layer 1 (the paper's) attends to the consistent inputs"].held is False
        )
        assert claims[f"{best} settles on the answer as soon as it is identifiable"].held
        assert claims[f"{best} spreads evenly over the consistent inputs"].held is (model == bayes)
        own_prompt = claims[f"{best} spreads evenly on the paper's own prompt"]
        assert (own_prompt.low, own_prompt.high) == pytest.approx((overlap, overlap), abs=1e-4)
    # An argmax is perfect where one example decides, and far from Bayes where it does not.
    assert claims["Gaussian-trained learns from a single Gaussian example"].held
    assert claims["Gaussian-trained fails on Rademacher"].held


@pytest.mark.parametrize(
    ("present", "between"),
    [("0011", (10, 20)), ("0101", (20, 30)), ("1111", (0, 0)), ("0110", (30, inf))],
)
def test_an_onset_is_the_last_change(present, between):
    assert formation.onset(pd.Series([x == "1" for x in present], [0, 10, 20, 30])) == between


@pytest.mark.parametrize(
    ("pattern_from", "fall_at", "held"),
    [
        (40, 40, True),
        (0, 40, False),
        (70, 40, False),
        (50, 40, None),
        (inf, 80, False),
        (0, inf, None),
    ],
)
def test_a_pattern_comes_with_the_fall_or_does_not(pattern_from, fall_at, held):
    steps = pd.DataFrame({"step": range(0, 81, 5), "condition": "gaussian"})
    roles = pd.concat(
        steps.assign(role=role, queries="prediction", has_group=steps["step"] >= pattern_from)
        for role in ("consistent-set", "label-aggregation")
    )
    learning = steps.assign(learned=(steps["step"] >= fall_at).astype(float))
    assert [claim.held for claim in formation.timing(roles, learning)] == [held, held]


def test_shares_count_the_runs_in_which_a_claim_was_judged():
    runs = pd.DataFrame({"model": list("abcd"), "shape": ["deep", "deep", "wide", "wide"]})
    verdicts = pd.DataFrame({"model": list("abc"), "verdict": ["supported", "minor", "supported"]})
    table = universality.shares(verdicts.assign(condition="c", role="r", queries="q"), runs)
    (row,) = table.itertuples()
    assert (row.default_shape, row.other_shapes, row.judged) == ("1 of 2", "1 of 1", 3)
    assert (row.share, row.high) == pytest.approx((2 / 3, 0.975 ** (1 / 3)))


def test_a_claim_states_the_bound_that_decides_it():
    several = [Estimate(0.6, 0.3, 0.9), Estimate(0.5, 0.4, 0.7)]
    assert (highest(several), lowest(several)) == ((0.6, 0.4, 0.9), (0.5, 0.3, 0.7))
    claims = [judged("c", "s", "m", several[1], least=bound) for bound in (0.4, 0.5, 0.8)]
    assert [claim.held for claim in claims] == [True, None, False]
    assert claims[2].measure == "m; at least 0.8"
    for pair in permutations([several[0], Estimate(nan, nan, nan)]):
        assert isnan(highest(pair).value) and isnan(lowest(pair).value)
        assert judged("c", "s", "m", highest(pair), most=1).held is None
