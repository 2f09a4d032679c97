"""Which step of an optimiser's path some predictions resemble."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from torch import Tensor

from iclprobe.trained_models.base.intervals import Estimate, mean_interval, ratio_interval

from .optimisers import Optimiser, Tunings

_LOG_RATES = torch.linspace(-4.5, 1.6, 62, dtype=torch.float64)
_SIMPLEX = [[0, 0], [0.05, 0], [0, 0.05]]
_NUDGE, _REACH, _ROUNDS = 1e-6, 0.3, 8
_MAX_PROMPTS, _FEW_PROMPTS = 512, 128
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
    steps: int,
) -> tuple[float, float, list[Match]]:
    """One step size and one penalty for all layers, and each layer's step at those.

    Half the size and twice the steps give nearly the same iterate, so a size for each layer would
    leave the steps arbitrary. Both are NaN for an optimiser that has no size.
    """
    count, found = min(len(x) // 2, _MAX_PROMPTS), Tunings(*x.new_full((2, 1), torch.nan))
    if optimiser.has_rate:
        found = _Search(optimiser, x[:count], y[:count], layers[:count], steps).best()
    path = optimiser.scores(x, y, found, steps)[:, 0]
    return float(found.rates), float(found.penalties), [match(layer, path) for layer in layers.T]


@dataclass(frozen=True)
class _Search:
    """A point is the log of a step size, and the penalty for each example.

    The misfit has a narrow dip for each number of steps that the last layer may have taken, so
    each of those numbers gets a search of its own.
    """

    optimiser: Optimiser
    x: Float[Tensor, "batch example coordinate"]
    y: Float[Tensor, "batch example"]
    layers: Float[Tensor, "batch layer"]
    steps: int

    def best(self) -> Tunings:
        own = self.optimiser.objective.penalty / (self.x.shape[1] - 1)
        coarse = torch.cartesian_prod(_LOG_RATES, self.x.new_tensor([own, 0]))
        starts = coarse[self._misfits(coarse).argmin(dim=0)]
        points = torch.cat([starts, self._fitted_to_last_layer(starts)])
        best = points[self._misfits(points).amin(dim=1).argmin()].numpy()
        options = {"initial_simplex": best + _SIMPLEX, "xatol": 1e-3, "fatol": torch.inf}
        found = minimize(self._misfit, best, method="Nelder-Mead", options=options)
        return self._settings(self.x.new_tensor(found.x)[None])

    def _fitted_to_last_layer(self, points: Float[Tensor, "step 2"]) -> Float[Tensor, "step 2"]:
        """Point k, moved by Gauss and Newton's method until its step k fits that layer best."""
        x, y, last = (own[:_FEW_PROMPTS] for own in (self.x, self.y, self.layers[:, -1]))
        nudges = _NUDGE * torch.eye(3, 2, dtype=points.dtype)
        for _ in range(_ROUNDS):
            settings = self._settings((points[:, None] + nudges).flatten(0, 1))
            scores = _finite(self.optimiser.scores(x, y, settings, self.steps))
            scores = scores.unflatten(1, (-1, 3)).diagonal(dim1=1, dim2=3).permute(2, 0, 1)
            scores[..., :2] = (scores[..., :2] - scores[..., 2:]) / _NUDGE
            weights = torch.linalg.pinv(scores - scores.mean(dim=1, keepdim=True)) @ last
            points = points + (weights[:, :2] / weights[:, 2:]).nan_to_num().clamp(-_REACH, _REACH)
            points[:, 1].relu_()
        return points

    def _misfit(self, point: ArrayLike) -> float:
        return float(self._misfits(self.x.new_tensor(point)[None]).min())

    def _misfits(self, points: Float[Tensor, "point 2"]) -> Float[Tensor, "point last_step"]:
        """Logs are summed, so that a layer counts for more the more exactly it can be read."""
        scores = self.optimiser.scores(self.x, self.y, self._settings(points), self.steps)
        each = _unexplained(self.layers, scores.flatten(1)).unflatten(1, scores.shape[1:]).log()
        return each[:-1].amin(dim=-1, keepdim=True).sum(dim=0) + each[-1]

    def _settings(self, points: Float[Tensor, "point 2"]) -> Tunings:
        return Tunings(points[:, 0].exp(), (self.x.shape[1] - 1) * points[:, 1].relu())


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
