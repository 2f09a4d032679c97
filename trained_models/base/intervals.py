"""Every interval. Unless it says otherwise it is 95%, and prompts are the independent unit.

The functions that need `scipy.stats` import it themselves, as that takes a second.
"""

from collections.abc import Iterable
from math import inf
from statistics import NormalDist
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

MIN_PROMPTS, MAX_PROMPTS = 16, 100_000
RELIABLE_PROMPTS = 256
"""With fewer, a sample too often lacks the rare prompts that carry a skewed effect, and then its
interval is too narrow. The calibration uses this many."""
_NUMBERS_AT_ONCE = 2**17
_ROUNDING = 1e-4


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

    This is a widened jackknife. Each prompt is left out in turn, and its *pull* is how far putting
    it back moves the ratio. The pulls' squares sum to the variance. A sample that is short of rare,
    large prompts has too small a variance just when it is furthest from the truth. So each end
    allows for more prompts like the one that pulls hardest that way: moving the ratio by d would
    add d * pull to the variance, and the end is the d that is z such errors away. For a count of
    rare events, the upper end is Wilson's. On tame data the interval is wider than it need be.

    Unless a denominator is negative, the ends stay within the prompts' own ratios, so a bounded
    score keeps its bounds. If all prompts agree, the interval has no width: it cannot allow for a
    kind of prompt that was never drawn.

    The two broadcast. Where the denominator sums to 0, all three numbers are NaN.

    >>> hits = (torch.arange(256) < 8).double()
    >>> [round(x, 3) for x in ratio_interval(hits, torch.ones(256)).at()]
    [0.031, 0.01, 0.061]
    """
    numerator, denominator = torch.broadcast_tensors(numerator.double(), denominator.double())
    prompts, shape = len(numerator), numerator.shape[1:]
    z = -NormalDist().inv_cdf(alpha / 2)
    # A few columns at a time: there can be one for each edge of a language model.
    columns = max(16, _NUMBERS_AT_ONCE // prompts)
    tops, bottoms = (x.reshape(prompts, -1).split(columns, 1) for x in (numerator, denominator))
    found = [_jackknife(top, bottom, z) for top, bottom in zip(tops, bottoms, strict=True)]
    return Estimate(*torch.cat(found, dim=1).reshape(3, *shape))


def mean_interval(values: Float[Tensor, "batch ..."], alpha: float = 0.05) -> Estimate:
    return ratio_interval(values, torch.ones_like(values), alpha)


def pooled_ratio(top: Tensor, bottom: Tensor) -> Estimate[float]:
    """Of two sums over prompts, and over whatever else each prompt holds."""
    top, bottom = (x.double().reshape(len(x), -1).sum(dim=1) for x in (top, bottom))
    return ratio_interval(top, bottom).at()


def highest(several: Iterable[Estimate]) -> Estimate[float]:
    """Its high end is under a bound if all are, and its low end above one if any is. NaN stays."""
    return Estimate(*np.max([*several], axis=0).tolist())


def lowest(several: Iterable[Estimate]) -> Estimate[float]:
    return Estimate(*np.min([*several], axis=0).tolist())


def proportion(hits: float, trials: int) -> Estimate[float]:
    """A share of independent trials, with its exact (Clopper-Pearson) interval.

    A trial may be a part of a hit. The interval is then as if each were all right or all wrong,
    which is the most that they can vary.
    """
    from scipy.stats import beta

    misses = trials - hits
    low = beta.ppf(0.025, hits, misses + 1) if hits else 0.0
    high = beta.ppf(0.975, hits + 1, misses) if misses else 1.0
    return Estimate(float(hits / trials), float(low), float(high))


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


def _jackknife(
    top: Float[Tensor, "batch column"], bottom: Float[Tensor, "batch column"], z: float
) -> Float[Tensor, "3 column"]:
    """The rows are the value, the low end and the high end."""
    top_sum, bottom_sum = top.sum(dim=0), bottom.sum(dim=0)
    value = torch.where(bottom_sum != 0, top_sum / bottom_sum, torch.nan)
    # A prompt that holds the whole denominator cannot be left out.
    pulls = (value - (top_sum - top) / (bottom_sum - bottom)).nan_to_num(0, 0, 0)
    variance = pulls.square().sum(dim=0)
    # The roots of d^2 = z^2 (variance + d * pull), for the strongest pull down and up.
    shift = z**2 / 2 * torch.stack([-pulls.amin(dim=0), pulls.amax(dim=0)]).clamp(min=0)
    down, up = shift + (shift**2 + z**2 * variance).sqrt()
    found = torch.stack([value, value - down, value + up])

    own = top / bottom.abs()  # A prompt with 0 / 0 bounds nothing. `abs` is for -0.0.
    least, most = own.nan_to_num(inf, inf, -inf), own.nan_to_num(-inf, inf, -inf)
    is_average = bottom.amin(dim=0) >= 0
    bounds = torch.stack([least.amin(dim=0), most.amax(dim=0)])
    # Prompts that do not move set a bound of 0. Their rounding must not make it exclude 0.
    bounds = bounds.where(~(bounds.abs() < _ROUNDING * value.abs()), 0.0)
    return found.clamp(*bounds).where(is_average, found)
