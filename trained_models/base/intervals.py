"""Percentile bootstrap intervals. Prompts are the unit that is resampled."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch
from jaxtyping import Float
from torch import Tensor

from .seeds import stream

MIN_PROMPTS, MAX_PROMPTS = 16, 100_000
RELIABLE_PROMPTS = 256
"""With fewer, the intervals of skewed effects are too narrow. The calibration uses this many."""
_RESAMPLES_IN_A_TAIL = 25
_DRAWS_AT_ONCE, _DRAWS_KEPT = 2**18, 2**25


@dataclass(frozen=True)
class Estimate:
    value: Tensor
    low: Tensor
    high: Tensor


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
    sides = torch.cat([top, bottom], dim=1)
    sums = torch.cat([counts.double() @ sides for counts in draw(prompts, resamples)])
    tails = torch.tensor([alpha / 2, 1 - alpha / 2], dtype=torch.float64)
    columns = _ratio(*sums.chunk(2, dim=1)).split(512, dim=1)  # nanquantile has a size limit.
    low, high = torch.cat([part.nanquantile(tails, dim=0) for part in columns], dim=1)
    value = _ratio(top.sum(dim=0), bottom.sum(dim=0))
    return Estimate(value.reshape(shape), low.reshape(shape), high.reshape(shape))


def mean_interval(values: Float[Tensor, "batch ..."], alpha: float = 0.05) -> Estimate:
    return ratio_interval(values, torch.ones_like(values), alpha)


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
