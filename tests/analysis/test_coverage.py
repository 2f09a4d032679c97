"""The simulation of how often intervals miss."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

from iclprobe.analysis.papers.calibration import coverage
from iclprobe.trained_models.base.intervals import ratio_interval
from iclprobe.trained_models.base.seeds import stream


def test_the_old_method_is_scipys_percentile_bootstrap():
    top, bottom = torch.rand(2, 100, 1, generator=stream(0), dtype=torch.float64)
    ours = coverage._percentiles((top, bottom), coverage._resamples(100, stream(1)))
    for alpha, ends in zip(coverage.NOMINAL, ours, strict=True):
        low, high = scipy.stats.bootstrap(
            (top[:, 0].numpy(), bottom[:, 0].numpy()),
            lambda a, b, axis: a.sum(axis) / b.sum(axis),
            paired=True,
            method="percentile",
            confidence_level=1 - alpha,
            rng=np.random.default_rng(0),
        ).confidence_interval
        assert ends[:, 0].tolist() == pytest.approx([low, high], abs=0.06 * (high - low))


def test_the_simulated_miss_rate_is_the_binomial_one():
    pool = coverage.mean((torch.arange(100) < 4).double())
    table = pd.DataFrame(coverage.misses(pool, 64, stream(0)))
    every_count = (torch.arange(64)[:, None] < torch.arange(65)).double()
    rows = table[table["method"] == coverage.NEW]
    assert list(rows["nominal"]) == list(coverage.NOMINAL)
    for row in rows.itertuples():
        _, low, high = ratio_interval(every_count, torch.ones(64, 1), row.nominal)
        missing = np.flatnonzero((low > 0.04) | (high < 0.04))
        exact = scipy.stats.binom.pmf(missing, 64, 0.04).sum()
        assert row.missed == pytest.approx(exact, abs=3 * (exact / row.trials) ** 0.5)


@pytest.mark.slow
def test_intervals_are_too_narrow_only_where_a_few_prompts_carry_everything():
    table = coverage.coverage(0)
    too_narrow = table[table["low"] > table["nominal"]]
    new, old = (too_narrow[too_narrow["method"] == name] for name in (coverage.NEW, coverage.OLD))
    assert set(zip(new["distribution"], new["prompts"], strict=True)) == {
        ("an event in 1% of prompts", 256),
        ("an exponential loss in 5% of prompts", 256),
    }
    assert old["distribution"].nunique() > table["distribution"].nunique() / 2
