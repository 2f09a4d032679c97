"""Classical estimators of a linear model's weights, each fitted to many data sets at once.

A penalty is added to the *sum* of the losses, so the Bayes penalty does not depend on their number.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from ...base.errors import InputError
from .posteriors import in_parts

Inputs = Float[Tensor, "batch seen coordinate"]
Labels = Float[Tensor, "batch seen"]
Coefficients = Float[Tensor, "batch coordinate"]
Fit = Callable[[Tensor, Tensor], Tensor]
"""From inputs and labels to weights."""

_TOLERANCE = 1e-7
_MAX_KINKS_A_WEIGHT, _MAX_NEWTON_STEPS, _MAX_HALVINGS = 50, 200, 40


@dataclass(frozen=True)
class Objective:
    """The sum of losses, plus l2 |w|^2 / 2 or l1 |w|_1. The squared loss is halved."""

    loss: Literal["squared", "logistic"] = "squared"
    l2: float = 0.0
    l1: float = 0.0
    is_signed: bool = False
    """Whether the logistic loss has labels -1 and 1, in place of 0 and 1."""

    def __post_init__(self) -> None:
        if self.l1 and (self.l2 or self.loss != "squared"):
            raise InputError("l1 goes with the squared loss alone; drop it, or the other term")

    @property
    def penalty(self) -> float:
        return self.l1 or self.l2

    def minimiser(self, x: Inputs, y: Labels) -> Coefficients:
        return torch.cat([self._minimiser(*part) for part in in_parts(x, y)])

    def _minimiser(self, x: Inputs, y: Labels) -> Coefficients:
        if self.loss == "logistic":
            return logistic(x, self.unsigned(y), self.l2)
        return lasso(x, y, self.l1) if self.l1 else ridge(x, y, self.l2)

    def link(self, signal: Tensor) -> Tensor:
        """The label's mean for `signal` = w . x."""
        if self.loss == "squared":
            return signal
        return (signal / 2).tanh() if self.is_signed else signal.sigmoid()

    def unsigned(self, y: Tensor) -> Tensor:
        """Labels, or their means, with the classes at 0 and 1."""
        return (y + 1) / 2 if self.is_signed else y


def averaging(x: Inputs, y: Labels) -> Coefficients:
    """The mean of y x: one gradient step of size 1 from 0."""
    return _correlation(x, y) / max(x.shape[1], 1)


def least_squares(x: Inputs, y: Labels) -> Coefficients:
    """Of several exact fits, the shortest."""
    return (torch.linalg.pinv(x) @ y[..., None])[..., 0]


def ridge(x: Inputs, y: Labels, penalty: float) -> Coefficients:
    """Minimises (|y - x w|^2 + penalty |w|^2) / 2."""
    if penalty == 0:
        return least_squares(x, y)
    _require_positive(penalty)
    return torch.linalg.solve(x.mT @ x + penalty * _identity(x), _correlation(x, y))


def lasso(x: Inputs, y: Labels, penalty: float) -> Coefficients:
    """Minimises |y - x w|^2 / 2 + penalty |w|_1, exactly, by following the path of solutions.

    As the penalty falls, w moves in a straight line until a weight wakes or returns to 0.
    """
    _require_positive(penalty)
    gram, pull = x.mT @ x, _correlation(x, y)
    fitted, w, signs = (torch.zeros_like(pull) for _ in range(3))
    level, prompts = pull.abs().amax(dim=1, keepdim=True).clamp(min=penalty), torch.arange(len(x))
    for _ in range(_MAX_KINKS_A_WEIGHT * x.shape[-1]):
        active = signs != 0
        system = gram.where(active[:, None] & active[..., None], _identity(x))
        direction = torch.linalg.solve(system, signs)
        drift = (gram @ direction[..., None])[..., 0]
        # How far the penalty can fall until each weight takes the sign -1, 0 or 1.
        gaps = torch.stack([level + pull, w * signs, level - pull], dim=-1).clamp(min=0)
        speeds = torch.stack([1 + drift, -direction * signs, 1 - drift], dim=-1)
        possible = torch.stack([~active, active, ~active], dim=-1) & (speeds > 1e-9)
        fall, event = (gaps / speeds).where(possible, torch.inf).flatten(1).min(1, keepdim=True)
        going = (fall < level - penalty)[:, 0]
        fall = fall.minimum(level - penalty)
        w, pull, level = w + fall * direction, pull - fall * drift, level - fall
        fitted[prompts] = w
        if not going.any():
            return fitted
        signs = signs.scatter(1, event // 3, (event % 3 - 1).to(signs))
        state = (gram, pull, w * signs.abs(), signs, level, prompts)
        gram, pull, w, signs, level, prompts = (part[going] for part in state)
    raise InputError(f"the Lasso did not converge with penalty {penalty:g}; raise it")


def logistic(x: Inputs, y: Labels, penalty: float) -> Coefficients:
    """Minimises the log loss on labels 0 and 1, plus penalty |w|^2 / 2, by Newton's method."""
    _require_positive(penalty)

    def objective(w: Tensor) -> Tensor:
        logits = (x @ w[..., None])[..., 0]
        losses = -F.logsigmoid(-logits) - y * logits
        return losses.sum(dim=1) + penalty * w.square().sum(dim=1) / 2

    w = x.new_zeros(len(x), x.shape[-1])
    for _ in range(_MAX_NEWTON_STEPS):
        p = (x @ w[..., None]).sigmoid()
        hessian = (x * p * (1 - p)).mT @ x + penalty * _identity(x)
        step = torch.linalg.solve(hessian, _correlation(x, y - p[..., 0]) - penalty * w)
        if step.abs().max() < _TOLERANCE:
            return w + step
        ceiling = objective(w) + 1e-9
        for _ in range(_MAX_HALVINGS):
            if not (overshoots := objective(w + step) > ceiling).any():
                break
            step[overshoots] /= 2
        w = w + step
    raise InputError(f"logistic regression did not converge with penalty {penalty:g}; raise it")


def _correlation(x: Inputs, y: Labels) -> Coefficients:
    return (y[:, None] @ x)[:, 0]


def _identity(x: Inputs) -> Float[Tensor, "coordinate coordinate"]:
    return torch.eye(x.shape[-1], dtype=x.dtype)


def _require_positive(penalty: float) -> None:
    if not 0 < penalty < torch.inf:
        raise InputError(f"the penalty is {penalty:g}; give a positive number")
