"""The paths by which an optimiser could reach a task's estimator, one prediction for each step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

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
    rate, gram, pull = rates[:, None] / x.shape[1], x.mT @ x, y[:, None] @ x
    w = x.new_zeros(len(x), len(rates), x.shape[-1])
    while True:
        fitted = w @ gram if objective.loss == "squared" else objective.link(w @ x.mT) @ x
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
        gradient = (p - y[:, None]) @ x + objective.l2 * w
        w = w - torch.linalg.solve((x.mT * p * (1 - p)) @ x + penalty, gradient.mT).mT
        yield w


def _penalty_path(objective: Objective, x: Tensor, y: Tensor, _: Tensor) -> Iterator[Tensor]:
    for penalty in PENALTIES.tolist():
        yield replace(objective, l2=penalty).minimiser(x, y)[:, None]
