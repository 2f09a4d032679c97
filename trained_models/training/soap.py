"""SOAP (Vyas et al. 2024): Adam in the eigenbases of the gradient's covariance along each axis.

The steps and the stored state are those of `pytorch_optimizer.SOAP`. That takes one tensor at a
time, which costs a small model a third of each step; here all those of one shape go together.
"""

from collections import defaultdict
from collections.abc import Iterable
from math import prod
from typing import Any

import torch
from torch import Tensor

RENEW_EVERY = 10
_MAX_AXIS = 10_000
"""A longer axis is left unrotated."""


class Soap(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Tensor], betas: tuple[float, float], eps: float) -> None:
        super().__init__(params, {"lr": 0.0, "betas": betas, "eps": eps, "step": 0})
        self.stacks: list[_Stack] = []

    @torch.no_grad()
    def observe(self) -> None:
        """Take in the gradients, before `step`. This part never changes, so a graph can hold it."""
        (group,) = self.param_groups
        if group["step"]:
            self.stacks = self.stacks or self._stacked(group)
            for stack in self.stacks:
                stack.observe(group)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        (first, second), step = group["betas"], group["step"]
        if not step:  # The first gradient only sets up the bases.
            for parameter in _with_gradients(group):
                self.state[parameter] = _first_state(parameter.grad, second)
        for stack in self.stacks:
            rate = group["lr"] * (1 - second**step) ** 0.5 / (1 - first**step)
            torch._foreach_add_(stack.parameters, stack.directions, alpha=-rate)
            if step % RENEW_EVERY == 0:
                stack.renew_bases()
        group["step"] += 1

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.stacks = []

    def _stacked(self, group: dict[str, Any]) -> list["_Stack"]:
        alike = defaultdict(list)
        for parameter in _with_gradients(group):
            alike[parameter.shape].append(parameter)
        return [_Stack(own, [self.state[each] for each in own]) for own in alike.values()]


class _Stack:
    """Parameters of one shape. Their states become views of its own, which change in place."""

    def __init__(self, parameters: list[Tensor], states: list[dict[str, Any]]) -> None:
        self.parameters = parameters
        self.mean, self.square = _shared(states, "exp_avg"), _shared(states, "exp_avg_sq")
        axes = [axis for axis, basis in enumerate(states[0]["Q"]) if len(basis) > 1]
        self.spreads, self.bases = (
            {axis + 1: _shared([state[key] for state in states], axis) for axis in axes}
            for key in ("GG", "Q")
        )

    def observe(self, group: dict[str, Any]) -> None:
        first, second = group["betas"]
        gradient = torch.stack([parameter.grad for parameter in self.parameters])  # type: ignore[misc]
        self.mean.lerp_(gradient, 1 - first)
        self.square.lerp_(self.rotated(gradient).square(), 1 - second)
        scaled = self.rotated(self.mean) / self.square.sqrt().add_(group["eps"])
        self.directions = self.rotated(scaled, back=True).unbind()
        for axis, spread in self.spreads.items():
            rows = gradient.movedim(axis, 1).flatten(2)
            spread.baddbmm_(rows, rows.mT, beta=second, alpha=1 - second)

    def renew_bases(self) -> None:
        """One power iteration, with the largest directions first."""
        for axis, basis in self.bases.items():
            image = self.spreads[axis] @ basis
            order = (basis * image).sum(dim=1).argsort(descending=True)
            basis.copy_(torch.linalg.qr(_reordered(image, order, 2)).Q)
            self.square.copy_(_reordered(self.square, order, axis))

    def rotated(self, stack: Tensor, back: bool = False) -> Tensor:
        shape = stack.shape
        for axis, basis in self.bases.items():
            turn, before = basis.mT if back else basis, prod(shape[1:axis])
            if axis == len(shape) - 1:
                stack = stack.view(len(stack), before, -1) @ turn
            else:
                stack = turn.mT[:, None] @ stack.view(len(stack), before, shape[axis], -1)
        return stack.view(shape)


def _with_gradients(group: dict[str, Any]) -> list[Any]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def _first_state(gradient: Tensor, decay: float) -> dict[str, Any]:
    rows = [gradient.movedim(axis, 0).flatten(1) for axis in range(gradient.ndim)]
    spreads: list[Any] = [(1 - decay) * r @ r.T if len(r) <= _MAX_AXIS else [] for r in rows]
    # In float64, since the first covariances have low rank, where float32 may not converge.
    bases: list[Any] = [
        torch.linalg.eigh(own.double()).eigenvectors.flip(-1).to(own) if len(own) else []
        for own in spreads
    ]
    return {"exp_avg": 0 * gradient, "exp_avg_sq": 0 * gradient, "GG": spreads, "Q": bases}


def _shared(holders: list[Any], key: str | int) -> Tensor:
    """The stack of each holder's tensor, which is replaced by its row of the stack."""
    stack = torch.stack([holder[key] for holder in holders])
    for holder, row in zip(holders, stack, strict=True):
        holder[key] = row
    return stack


def _reordered(stack: Tensor, order: Tensor, axis: int) -> Tensor:
    index = order.view(len(order), -1, *[1] * (stack.ndim - 2)).movedim(1, axis)
    return stack.gather(axis, index.expand_as(stack))
