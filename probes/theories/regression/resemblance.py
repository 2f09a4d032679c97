"""Which step of an optimiser's path some predictions resemble."""

from dataclasses import dataclass
from math import isclose, log

import torch
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from torch import Tensor

from iclprobe.trained_models.base.intervals import Estimate, mean_interval, ratio_interval

from .optimisers import Optimiser, Tunings

_LOG_RATES = torch.linspace(-4.5, 1.6, 62, dtype=torch.float64)
_SIMPLEX, _NUDGE, _REACH, _ROUNDS = 0.05, 1e-6, 0.3, 8
_MAX_PROMPTS, _FEW_PROMPTS = 512, 128
_DIVERGED, _NARROW = 1e6, 0.2
TELLING_STEPS = 3
"""Up to scale, two steps fit any size and test nothing. A fitted penalty takes one more."""
_ALIKE = 4
"""A fit is about as good if each layer's squared error is within this factor of the best's."""
_SEARCHED = log(4e-10)
"""Few points are brought to a smaller error than this, so one that has it may be as good."""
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


@dataclass(frozen=True)
class FittedPath:
    rate: Estimate[float]
    """Its ends span the sizes that fit about as well."""
    penalty: float
    is_pinned: bool
    """Whether all that fit about as well have nearly this size and this penalty."""
    layers: list[Match]


def fit_path(
    optimiser: Optimiser,
    x: Float[Tensor, "batch example coordinate"],
    y: Float[Tensor, "batch example"],
    layers: Float[Tensor, "batch layer"],
    steps: int,
) -> FittedPath:
    """One step size and one penalty for all layers, and each layer's step at those.

    Half the size and twice the steps give nearly the same iterate, so a size for each layer would
    leave the steps arbitrary. Both are NaN for an optimiser that has no size.
    """
    count, alike = min(len(x) // 2, _MAX_PROMPTS), Tunings(*x.new_full((2, 1), torch.nan))
    if optimiser.has_rate:
        alike = _Search(optimiser, x[:count], y[:count], layers[:count], steps).alike()
    path = optimiser.scores(x, y, Tunings(*(own[:1] for own in alike)), steps)[:, 0]
    rate, penalty = (Estimate(*map(float, (own[0], *own.aminmax()))) for own in alike)
    widths = (rate.high - rate.low) / rate.value, (penalty.high - penalty.low) / (penalty.value + 1)
    matches = [match(layer, path) for layer in layers.T]
    needed = TELLING_STEPS + (not isclose(penalty.value, optimiser.objective.penalty))
    is_pinned = max(widths) < _NARROW and max(fit.best for fit in matches) + 1 >= needed
    return FittedPath(rate, penalty.value, is_pinned, matches)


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

    def alike(self) -> Tunings:
        """Those that fit about as well as the best. The first is the one to state.

        That has the objective's own penalty if it can: a free one takes up a model's other errors.
        """
        own = self.optimiser.objective.penalty / (self.x.shape[1] - 1)
        points, errors = self._tried(own)
        ranked = _misfits(errors).amin(dim=1).argsort()
        usual = self._polished(points[ranked][points[ranked, 1] == own][0], free=1)
        points = torch.cat([usual[None], points[ranked]])
        each = torch.cat([self._errors(usual[None]), errors[:, ranked]], dim=1).amin(dim=-1)
        most = each[:, each.sum(dim=0).argmin(), None] + log(_ALIKE)
        near, nearly = (points[(each <= e).all(dim=0)] for e in (most, most.clamp(_SEARCHED)))
        return self._settings(torch.cat([near, nearly]))

    def _tried(self, penalty: float) -> tuple[Tensor, Tensor]:
        """Points and their errors: a grid, and then twice a search for each number of steps."""
        points = torch.cartesian_prod(_LOG_RATES, self.x.new_tensor([penalty, 0]))
        errors, counts = self._errors(points), torch.arange(1, self.steps + 1).double()
        starts = points[_misfits(errors).argmin(dim=0)]

        def best_with(new: Tensor) -> tuple[Tensor, int]:
            nonlocal points, errors
            points, errors = torch.cat([points, new]), torch.cat([errors, self._errors(new)], dim=1)
            index, step = divmod(int(_misfits(errors).argmin()), self.steps)
            return points[index], step + 1

        for _ in range(2):
            new = self._fitted_to_last_layer(starts)
            best, _ = best_with(torch.cat([new, new.index_fill(1, torch.tensor(1), penalty)]))
            best, count = best_with(self._polished(best, free=2)[None])
            starts = best.repeat(self.steps, 1)
            starts[:, 0] += (count / counts).log()  # As far, in other numbers of steps.
        return points, errors

    def _polished(self, point: Float[Tensor, " 2"], free: int) -> Float[Tensor, " 2"]:
        """With its first `free` numbers moved to the nearest least misfit."""

        def joined(numbers: ArrayLike) -> Tensor:
            return torch.cat([point.new_tensor(numbers), point[free:]])

        def misfit(numbers: ArrayLike) -> float:
            return float(_misfits(self._errors(joined(numbers)[None])).min())

        simplex = (point[:free] + _SIMPLEX * torch.eye(free + 1, free).to(point).flip(0)).numpy()
        options = {"initial_simplex": simplex, "xatol": 1e-3, "fatol": torch.inf}
        return joined(minimize(misfit, simplex[0], method="Nelder-Mead", options=options).x)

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
            reach = _REACH * (1 + points * points.new_tensor([0, 1]))
            points = points + (weights[:, :2] / weights[:, 2:]).nan_to_num().clamp(-reach, reach)
            points[:, 1].relu_()
        return points

    def _errors(self, points: Float[Tensor, "point 2"]) -> Float[Tensor, "layer point step"]:
        """As logs, so that a layer counts for more the more exactly it can be read."""
        scores = self.optimiser.scores(self.x, self.y, self._settings(points), self.steps)
        return _unexplained(self.layers, scores.flatten(1)).unflatten(1, scores.shape[1:]).log()

    def _settings(self, points: Float[Tensor, "point 2"]) -> Tunings:
        return Tunings(points[:, 0].exp(), (self.x.shape[1] - 1) * points[:, 1].relu())


def _misfits(errors: Float[Tensor, "layer point step"]) -> Float[Tensor, "point last_step"]:
    return errors[:-1].amin(dim=-1, keepdim=True).sum(dim=0) + errors[-1]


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
