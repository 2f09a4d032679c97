"""Which of many nearly collinear candidates a set of predictions resembles, up to scale."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.base.intervals import Estimate, mean_interval, ratio_interval

from .optimisers import Optimiser

_RATES = torch.logspace(-1.5, 0.7, 56, dtype=torch.float64)
_FINER = (_RATES[1] / _RATES[0]) ** torch.linspace(-1, 1, 17, dtype=torch.float64)
_DIVERGED = 1e6
_ROUNDING = 1e-11
"""A share of variance below this is float32's rounding, and tells no two candidates apart."""


@dataclass(frozen=True)
class Match:
    """Lines are fitted, and the best is chosen, on the first half of the prompts."""

    best: int
    errors: Float[Tensor, "held_out candidate"]
    """Squared errors on the second half, as shares of the variance of what is explained."""

    @property
    def error(self) -> Float[Tensor, " held_out"]:
        return self.errors[:, self.best]

    def tied(self) -> Bool[Tensor, " candidate"]:
        """The candidates that the held-out prompts do not show to be worse than the best."""
        return mean_interval(self.errors - self.error[:, None]).low <= _ROUNDING

    def span(self) -> tuple[int, int]:
        tied = self.tied().nonzero()
        return int(tied.min()), int(tied.max())


def match(found: Float[Tensor, " batch"], candidates: Float[Tensor, "batch candidate"]) -> Match:
    half, found, candidates = len(found) // 2, _finite(found), _finite(candidates)
    found, candidates = found - found[:half].mean(), candidates - candidates[:half].mean(dim=0)
    slope = found[:half] @ candidates[:half] / _positive(candidates[:half].square().sum(dim=0))
    errors = (found[:, None] - slope * candidates) ** 2 / _positive(found.square().mean())
    return Match(int(errors[:half].sum(dim=0).argmin()), errors[half:] + _ROUNDING)


def beyond(candidate: Match, optimum: Match) -> Estimate:
    """The share that a candidate explains of what the optimum leaves unexplained.

    Every iterate correlates almost perfectly with every other, so this is what tells them apart.
    It is 1 for the candidate itself, and at most 0 for the optimum plus unrelated noise.
    """
    return ratio_interval(optimum.error - candidate.error, optimum.error)


def fit_path(
    optimiser: Optimiser,
    x: Float[Tensor, "batch example coordinate"],
    y: Float[Tensor, "batch example"],
    layers: Float[Tensor, "batch layer"],
    optimum: Float[Tensor, " batch"],
    steps: int,
) -> tuple[float, list[Match]]:
    """One step size for all layers, and each layer's step at that size.

    Half the size and twice the steps give nearly the same iterate, so a size for each layer would
    leave the steps arbitrary. The size is NaN for an optimiser that has none.
    """
    half, rate = len(x) // 2, torch.tensor(torch.nan, dtype=torch.float64)
    left = _unexplained(layers[:half], optimum[:half, None])

    def best_of(rates: Tensor) -> Tensor:
        scores = optimiser.scores(x[:half], y[:half], rates, steps)
        misfit = _unexplained(layers[:half], scores.flatten(1)).unflatten(1, scores.shape[1:])
        return rates[(misfit.amin(dim=-1) / left).sum(dim=0).argmin()]

    if optimiser.has_rate:
        rate = best_of(best_of(_RATES) * _FINER)
    path = optimiser.scores(x, y, rate[None], steps)[:, 0]
    return float(rate), [match(layer, path) for layer in layers.T]


def _unexplained(
    found: Float[Tensor, "batch layer"], candidates: Float[Tensor, "batch candidate"]
) -> Float[Tensor, "layer candidate"]:
    def unit(columns: Tensor) -> Tensor:
        columns = columns - columns.mean(dim=0)
        return columns / _positive(columns.square().sum(dim=0)).sqrt()

    return 1 - (unit(found).T @ unit(_finite(candidates))) ** 2 + _ROUNDING


def _finite(candidates: Tensor) -> Tensor:
    return candidates.nan_to_num(_DIVERGED).clamp(-_DIVERGED, _DIVERGED)


def _positive(squares: Tensor) -> Tensor:
    return squares.clamp(min=1e-300)
