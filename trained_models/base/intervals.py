"""Every interval. Unless it says otherwise it is 95%, and prompts are the unit that is resampled.

The functions that need `scipy.stats` import it themselves, as that takes a second.
"""

from collections.abc import Iterator
from functools import lru_cache
from statistics import NormalDist
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from .seeds import stream

MIN_PROMPTS, MAX_PROMPTS = 16, 100_000
RELIABLE_PROMPTS = 256
"""With fewer, the intervals of skewed effects are too narrow. The calibration uses this many."""
_RESAMPLES_IN_A_TAIL = 25
_DRAWS_AT_ONCE, _DRAWS_KEPT = 2**18, 2**25


Number = TypeVar("Number", bound=Tensor | float)


class Estimate(NamedTuple, Generic[Number]):
    value: Number
    low: Number
    high: Number

    def at(self, *index: int) -> "Estimate[float]":
        """One entry of an estimate of tensors."""
        return Estimate(*(float(torch.as_tensor(part)[index]) for part in self))


def ratio_interval(
    numerator: Float[Tensor, "batch ..."],
    denominator: Float[Tensor, "batch ..."],
    alpha: float = 0.05,
) -> Estimate:
    """sum(numerator) / sum(denominator) over prompts, with a 1 - `alpha` interval.

    The two broadcast. Where the denominator sums to 0, all three numbers are NaN.
    """
    numerator, denominator = torch.broadcast_tensors(numerator.double(), denominator.double())
    prompts, shape = len(numerator), numerator.shape[1:]
    top, bottom = numerator.reshape(prompts, -1), denominator.reshape(prompts, -1)
    resamples = round(2 * _RESAMPLES_IN_A_TAIL / alpha)
    draw = _kept_counts if resamples * prompts <= _DRAWS_KEPT else _counts
    tails = torch.tensor([alpha / 2, 1 - alpha / 2], dtype=torch.float64)

    def bounds(*sides: Tensor) -> Tensor:
        both = torch.cat(sides, dim=1)
        sums = torch.cat([counts.double() @ both for counts in draw(prompts, resamples)])
        return _ratio(*sums.chunk(2, dim=1)).nanquantile(tails, dim=0)

    # A few columns at a time: there can be one for each edge of a language model.
    low, high = torch.cat(list(map(bounds, top.split(512, 1), bottom.split(512, 1))), dim=1)
    value = _ratio(top.sum(dim=0), bottom.sum(dim=0))
    return Estimate(value.reshape(shape), low.reshape(shape), high.reshape(shape))


def mean_interval(values: Float[Tensor, "batch ..."], alpha: float = 0.05) -> Estimate:
    return ratio_interval(values, torch.ones_like(values), alpha)


def pooled_ratio(top: Tensor, bottom: Tensor) -> Estimate[float]:
    """Of two sums over prompts, and over whatever else each prompt holds."""
    top, bottom = (x.double().reshape(len(x), -1).sum(dim=1) for x in (top, bottom))
    return ratio_interval(top, bottom).at()


def proportion(hits: int, trials: int) -> Estimate[float]:
    """A share of independent trials, with its exact (Clopper-Pearson) interval."""
    from scipy.stats import binomtest

    return Estimate(hits / trials, *binomtest(hits, trials).proportion_ci())


def student_interval(values: Any) -> Estimate[float]:
    """The mean of a few independent runs. One NaN among them makes all three numbers NaN."""
    from scipy.stats import sem, t

    mean, margin = np.asarray(values).mean(), t.ppf(0.975, len(values) - 1) * sem(values)
    return Estimate(float(mean), float(mean - margin), float(mean + margin))


def normal_interval(value: float, standard_error: float) -> Estimate[float]:
    margin = NormalDist().inv_cdf(0.975) * standard_error
    return Estimate(value, value - margin, value + margin)


def quantile_interval(values: np.ndarray, share: float) -> Estimate[float]:
    """From the order statistics, so it assumes no distribution."""
    from scipy.stats import quantile_test

    value = np.quantile(values, share, method="inverted_cdf")
    return Estimate(value, *quantile_test(values, p=share).confidence_interval())


def log_slope(sizes: Any, means: Any, standard_errors: Any) -> Estimate[float]:
    """The least-squares slope of log `means` on log `sizes`.

    The slope is linear in independent means, so their errors carry over. The interval covers
    sampling, and not how far the curve is from a power law.
    """
    x = np.log(np.asarray(sizes, dtype=float))
    weights = (x - x.mean()) / ((x - x.mean()) ** 2).sum()
    error = float(np.linalg.norm(weights * standard_errors / means))
    return normal_interval(float(weights @ np.log(means)), error)


def _counts(prompts: int, resamples: int) -> Iterator[Tensor]:
    """How often each resample draws each prompt, a few resamples at a time."""
    generator, size = stream(0, "bootstrap"), max(16, _DRAWS_AT_ONCE // prompts)
    for start in range(0, resamples, size):
        draws = torch.randint(prompts, (min(size, resamples - start), prompts), generator=generator)
        yield torch.zeros_like(draws).scatter_add_(1, draws, torch.ones_like(draws)).byte()


@lru_cache(maxsize=6)
def _kept_counts(prompts: int, resamples: int) -> list[Tensor]:
    return list(_counts(prompts, resamples))


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    return torch.where(bottom != 0, top / bottom, torch.nan)
