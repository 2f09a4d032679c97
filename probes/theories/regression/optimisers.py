"""The paths by which optimisers reach a task's estimator, and which step predictions resemble."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.base.intervals import Estimate, mean_interval, ratio_interval
from iclprobe.trained_models.tasks.regression.estimators import Objective
from iclprobe.trained_models.tasks.regression.linear import LinearTask

PENALTIES = torch.logspace(3, -2, 31, dtype=torch.float64)
"""The steps of the penalty path."""

Iterates = Callable[[Objective, Tensor, Tensor, Tensor], Iterator[Tensor]]
"""From an objective, x, y and step sizes to w at steps 1, 2, ..., as [batch, rate, coordinate]."""


@dataclass(frozen=True)
class Optimiser:
    name: str
    objective: Objective
    iterates: Iterates
    has_rate: bool = True

    def scores(
        self,
        x: Float[Tensor, "batch example coordinate"],
        y: Float[Tensor, "batch example"],
        rates: Float[Tensor, " rate"],
        steps: int,
    ) -> Float[Tensor, "batch rate step"]:
        """w . x at the last example, for each iterate on those before it."""
        path = islice(self.iterates(self.objective, x[:, :-1], y[:, :-1], rates), steps)
        return torch.stack([(w @ x[:, -1, :, None])[..., 0] for w in path], dim=-1)


def objectives(task: LinearTask) -> dict[str, Objective]:
    """By condition, on the whole context."""
    return {name: task.objective(name, task.examples - 1) for name in task.conditions}


def optimisers(objective: Objective) -> list[Optimiser]:
    """The rivals. The penalty path is a control: stopping early is much like a higher penalty."""
    smooth, squared = replace(objective, l1=0.0), objective.loss == "squared"
    return [
        *([Optimiser("proximal-gradient", objective, _descent)] if objective.l1 else []),
        Optimiser("gradient-descent", smooth, _descent),
        Optimiser("newton", smooth, _newton_schulz if squared else _newton_raphson, squared),
        Optimiser("penalty-path", smooth, _penalty_path, has_rate=False),
    ]


def _descent(objective: Objective, x: Tensor, y: Tensor, rates: Tensor) -> Iterator[Tensor]:
    """From 0, on the objective divided by the number of examples."""
    rate, gram, pull = rates[:, None] / x.shape[1], x.mT @ x, objective.unsigned(y)[:, None] @ x
    w = x.new_zeros(len(x), len(rates), x.shape[-1])
    while True:
        fitted = w @ gram if objective.loss == "squared" else (w @ x.mT).sigmoid() @ x
        w = w - rate * (fitted - pull + objective.l2 * w)
        if objective.l1:
            w = w.sign() * F.relu(w.abs() - rate * objective.l1)
        yield w


def _newton_schulz(objective: Objective, x: Tensor, y: Tensor, rates: Tensor) -> Iterator[Tensor]:
    """M <- 2 M - M S M from M = rate^2 S, which inverts the Hessian S.

    From M = rate I instead, step k is exactly step 2^k of gradient descent.
    """
    values, vectors = torch.linalg.eigh(x.mT @ x / x.shape[1])
    values = values[:, None] + objective.l2 / x.shape[1]
    inverse, pull = rates[:, None] ** 2 * values, y[:, None] @ x @ vectors / x.shape[1]
    while True:
        inverse = inverse * (2 - values * inverse)
        yield (inverse * pull) @ vectors.mT


def _newton_raphson(objective: Objective, x: Tensor, y: Tensor, _: Tensor) -> Iterator[Tensor]:
    w, penalty = x.new_zeros(len(x), 1, x.shape[-1]), objective.l2 * torch.eye(x.shape[-1])
    while True:
        p = (w @ x.mT).sigmoid()
        gradient = (p - objective.unsigned(y)[:, None]) @ x + objective.l2 * w
        w = w - torch.linalg.solve((x.mT * p * (1 - p)) @ x + penalty, gradient.mT).mT
        yield w


def _penalty_path(objective: Objective, x: Tensor, y: Tensor, _: Tensor) -> Iterator[Tensor]:
    for penalty in PENALTIES.tolist():
        yield replace(objective, l2=penalty).minimiser(x, y)[:, None]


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
