"""From a measurement to a claim. The criterion is printed from the bounds that decide it."""

from collections.abc import Iterable
from math import inf, isfinite, isnan, nan
from typing import NamedTuple, Self

from torch import Tensor

from iclprobe.trained_models.base.intervals import Estimate, ratio_interval

from .outcome import Claim, within


class Measured(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, estimate: Estimate, *index: int) -> Self:
        return cls(*(float(x[index]) for x in (estimate.value, estimate.low, estimate.high)))


def ratio(top: Tensor, bottom: Tensor) -> Measured:
    """Of two sums over prompts, and over whatever else each prompt holds."""
    top, bottom = (x.double().reshape(len(x), -1).sum(dim=1) for x in (top, bottom))
    return Measured.of(ratio_interval(top, bottom))


def highest(several: Iterable[Measured]) -> Measured:
    """The largest of several quantities: a cap holds for it only if it holds for each."""
    columns = zip(*several, strict=True)
    return Measured(*(nan if any(map(isnan, column)) else max(column) for column in columns))


def lowest(several: Iterable[Measured]) -> Measured:
    negated = highest(Measured(*(-x for x in one)) for one in several)
    return Measured(*(-x for x in negated))


def judged(
    claim: str, source: str, measure: str, found: Measured, least: float = -inf, most: float = inf
) -> Claim:
    sides = {"at least": least, "at most": most}
    bounds = [f"{side} {bound:g}" for side, bound in sides.items() if isfinite(bound)]
    held = within(found.low, found.high, least, most)
    return Claim(claim, source, f"{measure}; {' and '.join(bounds)}", *found, held)
