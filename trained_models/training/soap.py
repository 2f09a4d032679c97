"""SOAP (Vyas et al. 2024): Adam in the eigenbases of the gradient's covariance along each axis.

The steps and the stored state are those of `pytorch_optimizer.SOAP`. That takes one tensor at a
time, which costs a small model a third of each step; here all those of one shape go together.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

RENEW_EVERY = 10
_MAX_AXIS = 10_000
"""A longer axis is left unrotated."""

Axes = list[Tensor | None]
"""For each axis of a stack of tensors, a stack of square matrices."""


class Soap(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Tensor], betas: tuple[float, float], eps: float) -> None:
        super().__init__(params, {"lr": 0.0, "betas": betas, "eps": eps, "step": 0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,), alike = self.param_groups, defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                alike[parameter.shape].append(parameter)
        for parameters in alike.values():
            gradient = torch.stack([parameter.grad for parameter in parameters])
            if group["step"]:
                self._update(parameters, gradient, group)
            else:  # The first gradient only sets up the bases.
                spreads = [_times(1 - group["betas"][1], own) for own in _covariances(gradient)]
                bases = [own if own is None else _eigenvectors(own) for own in spreads]
                self._keep(parameters, 0 * gradient, 0 * gradient, spreads, bases)
        group["step"] += 1

    def _update(self, parameters: list[Tensor], gradient: Tensor, group: dict[str, Any]) -> None:
        (first, second), step = group["betas"], group["step"]
        states = [self.state[parameter] for parameter in parameters]
        mean, square = (torch.stack([s[key] for s in states]) for key in ("exp_avg", "exp_avg_sq"))
        spreads, bases = (_stacked([state[key] for state in states]) for key in ("GG", "Q"))

        mean.lerp_(gradient, 1 - first)
        square.lerp_(_rotated(gradient, bases).square(), 1 - second)
        scaled = _rotated(mean, bases) / (square.sqrt() + group["eps"])
        change = _rotated(scaled, [own if own is None else own.mT for own in bases])
        rate = group["lr"] * (1 - second**step) ** 0.5 / (1 - first**step)
        torch._foreach_add_(parameters, change.unbind(), alpha=-rate)

        for axis, (spread, new) in enumerate(zip(spreads, _covariances(gradient), strict=True)):
            if spread is None or new is None or (basis := bases[axis]) is None:
                continue
            spread.lerp_(new, 1 - second)
            if step % RENEW_EVERY == 0:  # One power iteration, with the largest directions first.
                image = spread @ basis
                order = (basis * image).sum(dim=1).argsort(descending=True)
                bases[axis] = torch.linalg.qr(_reordered(image, order, 2)).Q
                square = _reordered(square, order, axis + 1)
        self._keep(parameters, mean, square, spreads, bases)

    def _keep(
        self, parameters: list[Tensor], mean: Tensor, square: Tensor, spreads: Axes, bases: Axes
    ) -> None:
        for row, parameter in enumerate(parameters):
            self.state[parameter] = {"exp_avg": mean[row], "exp_avg_sq": square[row]} | {
                key: [[] if own is None else own[row] for own in axes]
                for key, axes in (("GG", spreads), ("Q", bases))
            }


def _times(factor: float, stack: Tensor | None) -> Tensor | None:
    return None if stack is None else factor * stack


def _stacked(each: Sequence[Sequence[Any]]) -> Axes:
    return [torch.stack(own) if len(own[0]) else None for own in zip(*each, strict=True)]


def _covariances(stack: Tensor) -> Axes:
    rows = (stack.movedim(axis, 1).flatten(2) for axis in range(1, stack.ndim))
    return [own @ own.mT if own.shape[1] <= _MAX_AXIS else None for own in rows]


def _eigenvectors(spread: Tensor) -> Tensor:
    """In float64, since the first covariances have low rank, where float32 may not converge."""
    return torch.linalg.eigh(spread.double()).eigenvectors.flip(-1).to(spread)


def _rotated(stack: Tensor, bases: Axes) -> Tensor:
    """Each axis in turn moves to the end and is rotated there, so they end in their first order."""
    for basis in bases:
        stack = stack.movedim(1, -1)
        stack = stack if basis is None else (stack.flatten(1, -2) @ basis).view(stack.shape)
    return stack


def _reordered(stack: Tensor, order: Tensor, axis: int) -> Tensor:
    index = order.view(len(order), -1, *[1] * (stack.ndim - 2)).movedim(1, axis)
    return stack.take_along_dim(index, axis)
