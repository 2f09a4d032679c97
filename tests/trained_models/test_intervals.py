import numpy as np
import pytest
import scipy.stats
import torch
from scipy.stats import binomtest

from iclprobe.trained_models.base.intervals import (
    mean_interval,
    proportion,
    quantile_interval,
    ratio_interval,
    student_interval,
)
from iclprobe.trained_models.base.seeds import stream


@pytest.mark.parametrize("alpha", [0.05, 0.005])
def test_on_many_tame_prompts_the_interval_is_the_delta_methods(alpha):
    top, bottom = torch.rand(2, 50_000, generator=stream(0), dtype=torch.float64)
    value = float(top.sum() / bottom.sum())
    error = scipy.stats.sem((top - value * bottom).numpy()) / float(bottom.mean())
    theirs = scipy.stats.norm.interval(1 - alpha, value, error)
    ours = ratio_interval(top, bottom, alpha).at()
    assert ours.value == pytest.approx(value)
    assert ours[1:] == pytest.approx(theirs, abs=0.03 * (theirs[1] - value))


@pytest.mark.parametrize("hits", [1, 5, 20])
def test_the_far_end_for_rare_events_is_wilsons(hits):
    theirs = scipy.stats.binomtest(hits, 4096).proportion_ci(0.997, "wilson").high
    events = (torch.arange(4096) < hits).double()
    assert mean_interval(events, 0.003).at().high == pytest.approx(theirs, rel=0.005)
    assert mean_interval(-events, 0.003).at().low == pytest.approx(-theirs, rel=0.005)


@pytest.mark.parametrize("alpha", [0.05, 0.05 / 16])
@pytest.mark.parametrize(
    "law",
    [scipy.stats.norm(), scipy.stats.lognorm(1), scipy.stats.t(3), scipy.stats.bernoulli(0.04)],
    ids=lambda law: law.dist.name,
)
def test_the_interval_covers_the_truth_and_is_not_much_wider_than_it_must_be(law, alpha):
    samples = torch.tensor(law.rvs((256, 4000), random_state=0)).double()
    _, low, high = mean_interval(samples, alpha)
    assert ((low > law.mean()) | (high < law.mean())).double().mean() <= alpha
    assert (high - low).mean() < 1.7 * 2 * scipy.stats.norm.isf(alpha / 2) * law.std() / 16


@pytest.mark.parametrize("signed", [False, True])
def test_exact_data_give_no_width(signed):
    bottom = torch.randn(64, generator=stream(0), dtype=torch.float64) ** 2 - 0.1 * signed
    bottom[::3] = 0
    assert ratio_interval(0.7 * bottom, bottom, 1e-4).at() == pytest.approx((0.7,) * 3, abs=1e-12)


def test_a_bounded_score_keeps_its_bounds():
    found = mean_interval((torch.arange(16) > 0).double(), 0.001).at()
    assert 0 <= found.low < found.value < found.high == 1


def test_a_column_has_the_same_interval_alone_and_among_many():
    top, bottom = torch.rand(2, 256, 30, 40, generator=stream(0))
    alone = ratio_interval(top[:, -1, 7], bottom[:, -1, 7]).at()
    assert ratio_interval(top, bottom).at(-1, 7) == pytest.approx(alone)


def test_a_zero_denominator_gives_nan_and_spares_the_other_columns():
    estimate = ratio_interval(torch.ones(20, 2), torch.tensor([[0.0, 2.0]] * 20))
    for numbers in (estimate.value, estimate.low, estimate.high):
        assert numbers[0].isnan() and numbers[1] == 0.5


def test_the_closed_form_intervals_have_their_textbook_values():
    assert proportion(5, 5) == pytest.approx((1, 0.025**0.2, 1))
    for hits in range(8):
        assert proportion(hits, 7)[1:] == pytest.approx(binomtest(hits, 7).proportion_ci())
    assert student_interval([1.0, 3.0]) == pytest.approx((2, 2 - 12.7062, 2 + 12.7062), abs=1e-4)
    assert quantile_interval(np.arange(1, 101), 0.5) == (50, 40, 61)


def test_an_entry_of_an_estimate_is_three_floats():
    found = mean_interval(torch.tensor([[1.0, 0.1]], dtype=torch.float64).expand(2, -1)).at(1)
    assert found == (0.1, 0.1, 0.1) and {type(part) for part in found} == {float}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("rounding", [1e-7, 0, -1e-7])
def test_rounding_does_not_decide_whether_an_interval_excludes_zero(rounding, sign):
    moved = sign * torch.tensor([1.0, *[rounding] * 5])
    found = ratio_interval(moved, torch.ones(6)).at()
    assert found.low * found.high == 0 and abs(found.value) > 0.1
