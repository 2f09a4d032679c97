"""The paths by which optimisers reach a task's estimator."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.tasks.regression.estimators import Objective
from iclprobe.trained_models.tasks.regression.linear import LinearTask

PENALTIES = torch.logspace(3, -2, 31, dtype=torch.float64)
"""The steps of the penalty path."""


class Tunings(NamedTuple):
    """Those of several runs. A penalty stands in place of the objective's own."""

    rates: Float[Tensor, " run"]
    penalties: Float[Tensor, " run"]


Iterates = Callable[[Objective, Tensor, Tensor, Tunings], Iterator[Tensor]]
"""From an objective, x and y to w at steps 1, 2, ..., as [batch, run, coordinate]."""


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
        settings: Tunings,
        steps: int,
    ) -> Float[Tensor, "batch run step"]:
        """w . x at the last example, for each iterate on those before it."""
        path = islice(self.iterates(self.objective, x[:, :-1], y[:, :-1], settings), steps)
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


def descent(
    objective: Objective, x: Tensor, y: Tensor, rate: float, steps: int
) -> Float[Tensor, "batch step coordinate"]:
    """w after each step, which is proximal for the Lasso."""
    settings = Tunings(*x.new_tensor([[rate], [objective.penalty]]))
    return torch.cat([*islice(_descent(objective, x, y, settings), steps)], dim=1)


def _descent(objective: Objective, x: Tensor, y: Tensor, settings: Tunings) -> Iterator[Tensor]:
    """From 0, on the objective divided by the number of examples."""
    rate, penalty = settings.rates[:, None] / x.shape[1], settings.penalties[:, None]
    gram, pull = x.mT @ x, objective.unsigned(y)[:, None] @ x
    w = x.new_zeros(len(x), len(rate), x.shape[-1])
    while True:
        fitted = w @ gram if objective.loss == "squared" else (w @ x.mT).sigmoid() @ x
        if objective.l1:
            w = w - rate * (fitted - pull)
            w = w.sign() * F.relu(w.abs() - rate * penalty)
        else:
            w = w - rate * (fitted - pull + penalty * w)
        yield w


def _newton_schulz(_: Objective, x: Tensor, y: Tensor, settings: Tunings) -> Iterator[Tensor]:
    """M <- 2 M - M S M from M = rate^2 S, which inverts the Hessian S.

    From M = rate I instead, step k is exactly step 2^k of gradient descent.
    """
    values, vectors = torch.linalg.eigh(x.mT @ x / x.shape[1])
    values = values[:, None] + settings.penalties[:, None] / x.shape[1]
    inverse, pull = settings.rates[:, None] ** 2 * values, y[:, None] @ x @ vectors / x.shape[1]
    while True:
        inverse = inverse * (2 - values * inverse)
        yield (inverse * pull) @ vectors.mT


def _newton_raphson(objective: Objective, x: Tensor, y: Tensor, _: Tunings) -> Iterator[Tensor]:
    w, penalty = x.new_zeros(len(x), 1, x.shape[-1]), objective.l2 * torch.eye(x.shape[-1]).to(x)
    while True:
        p = (w @ x.mT).sigmoid()
        gradient = (p - objective.unsigned(y)[:, None]) @ x + objective.l2 * w
        w = w - torch.linalg.solve((x.mT * p * (1 - p)) @ x + penalty, gradient.mT).mT
        yield w


def _penalty_path(objective: Objective, x: Tensor, y: Tensor, _: Tunings) -> Iterator[Tensor]:
    for penalty in PENALTIES.tolist():
        yield replace(objective, l2=penalty).minimiser(x, y)[:, None]
