import numpy as np
import pytest
import scipy.stats
import torch

from iclprobe.trained_models.base.intervals import (
    mean_interval,
    proportion,
    quantile_interval,
    ratio_interval,
    student_interval,
)
from iclprobe.trained_models.base.seeds import stream


@pytest.mark.parametrize("alpha", [0.05, 0.005])
def test_the_interval_agrees_with_scipy(alpha):
    top, bottom = torch.rand(2, 300, generator=stream(0), dtype=torch.float64)
    theirs = scipy.stats.bootstrap(
        (top.numpy(), bottom.numpy()),
        lambda a, b, axis: a.sum(axis) / b.sum(axis),
        paired=True,
        method="percentile",
        confidence_level=1 - alpha,
        rng=np.random.default_rng(0),
    ).confidence_interval
    ours = ratio_interval(top, bottom, alpha)
    assert ours.value == pytest.approx(top.sum() / bottom.sum())
    tolerance = 0.06 * (theirs.high - theirs.low)
    assert (float(ours.low), float(ours.high)) == pytest.approx(tuple(theirs), abs=tolerance)


def test_the_interval_covers_the_truth_as_often_as_it_says():
    estimate = mean_interval(torch.randn(200, 2000, generator=stream(0)))
    covered = (estimate.low < 0) & (estimate.high > 0)
    assert covered.float().mean() == pytest.approx(0.95, abs=0.02)


def test_a_zero_denominator_gives_nan_and_spares_the_other_columns():
    estimate = ratio_interval(torch.ones(20, 2), torch.tensor([[0.0, 2.0]] * 20))
    for numbers in (estimate.value, estimate.low, estimate.high):
        assert numbers[0].isnan() and numbers[1] == 0.5


def test_the_closed_form_intervals_have_their_textbook_values():
    assert proportion(5, 5) == pytest.approx((1, 0.025**0.2, 1))
    assert student_interval([1.0, 3.0]) == pytest.approx((2, 2 - 12.7062, 2 + 12.7062), abs=1e-4)
    assert quantile_interval(np.arange(1, 101), 0.5) == (50, 40, 61)


def test_an_entry_of_an_estimate_is_three_floats():
    found = mean_interval(torch.tensor([[1.0, 0.1]], dtype=torch.float64).expand(2, -1)).at(1)
    assert found == (0.1, 0.1, 0.1) and {type(part) for part in found} == {float}
