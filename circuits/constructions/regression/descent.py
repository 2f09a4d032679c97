"""Gradient descent on the context, one step a layer, and algorithm selection (Bai et al. 2023).

Every token holds the same w. A head reads w at its query and an example at each key, weighs the
example by one ReLU of a sum that gives the loss's derivative, and adds the weighted inputs to w.
Unlike in the slides, a position code hides the query from those ReLUs.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.regression.linear import LinearTask

from ..blueprint import Blueprint
from ..signals import Signal, as_numbers, as_signal, stack

MASK = 1e4
"""Taken off the logit of a key that a head must not see, so logits must stay under it."""
_SIGMOID_UNITS = 64
_SIGMOID_MASK = 64.0
"""It shares a float32 bias with the knots, which `MASK` would round."""


class Ramp(NamedTuple):
    """One term of a loss's derivative: `height` * relu(`fit` * x.w + `label` * y + `shift`)."""

    height: float
    fit: float = 0.0
    label: float = 0.0
    shift: float = 0.0


SQUARED_LOSS = (Ramp(1, fit=1, label=-1), Ramp(-1, fit=-1, label=1))
"""x.w - y, exactly."""


def log_loss(ramps: int) -> list[Ramp]:
    """sigmoid(x.w) - y for labels 0 and 1: one ramp for the label, and `ramps` for the sigmoid."""
    pieces = zip(*(part.tolist() for part in sigmoid_pieces(ramps)), strict=True)
    # The label's head reads no w. Coming last, it waits for the layer of those that do.
    return [*(Ramp(bend, fit=1, shift=-knot) for knot, bend in pieces), Ramp(-1, label=1)]


@cache
def sigmoid_pieces(count: int) -> tuple[Float[Tensor, " piece"], Float[Tensor, " piece"]]:
    """Knots and bends such that sum(bend * relu(s - knot)) is near sigmoid(s) for every s.

    It is 0 before the first knot, 1 after the last, and a least-squares fit between them. The knots
    thin out as the root of the curvature does, so the error falls as 1 / count^2.
    """
    knots = 2 * ((as_numbers(torch.arange(count)) + 0.5) / count).logit()
    grid = torch.linspace(knots[0], knots[-1], 64 * count, dtype=torch.float64)
    hats = as_numbers(np.stack([np.interp(grid, knots, row) for row in np.eye(count)], axis=1))
    inner = hats[:, 1:-1].pinverse() @ (grid.sigmoid() - hats[:, -1])
    heights = torch.cat([as_numbers([0]), inner, as_numbers([1])])
    return knots, F.pad(heights.diff() / knots.diff(), (1, 1)).diff()


def sigmoid_error(count: int) -> float:
    """The largest distance of those pieces from the sigmoid."""
    knots, bends = sigmoid_pieces(count)
    grid = torch.cat([knots, torch.linspace(0, float(knots[-1]), 20_001, dtype=torch.float64)])
    return float(((grid[:, None] - knots).relu() @ bends - grid.sigmoid()).abs().max())


@torch.no_grad()
def held_by_layer(model: Model, batch: Batch, name: str) -> Float[Tensor, "batch stage size"]:
    """A subspace at the last token, as each layer finds it and as the last one leaves it."""
    if (circuit := model.config.circuit) is None:
        raise InputError(f"{model.name} declares no subspaces; use a construction")
    keys, chunks = [(layer, "resid") for layer in range(model.shape.n_layers + 1)], []
    for chunk in batch.chunks(model.chunk_size):
        streams = model.network.read(model.encode(chunk), keys).values()
        chunks.append(torch.stack([resid[:, -1, circuit.columns(name)] for resid in streams], 1))
    return torch.cat(chunks).cpu().double()


class Descent(Blueprint):
    """A blueprint for an encoder with ReLU attention, with its embeddings in place."""

    def __init__(self, task: LinearTask) -> None:
        super().__init__(task, attention="relu", causal=False)
        self.seen = task.examples - 1
        self.x, self.y = self.token("x", slice(task.d)), self.token("y", slice(task.d, None))
        self.is_query = self.position("is-query", torch.arange(task.length) == self.seen)
        self.start = as_signal(torch.zeros(task.d))

    def step(
        self,
        name: str,
        w: Signal,
        loss: Sequence[Ramp],
        rate: float,
        penalty: float = 0.0,
        *,
        held_out: tuple[Signal, int] | None = None,
        off: Signal | float = 0.0,
    ) -> Signal:
        """Add to `name` one step from `w` on (the summed losses + penalty |w|^2 / 2) / their count.

        `held_out` marks and counts the examples to leave out. Where `off` is 1, nothing is added.
        """
        left_out, count = held_out or (0.0, 0)
        size = rate * self.task.length / (self.seen - count)  # Attention divides by the length.
        switch = [(-MASK * off, 1)] if isinstance(off, Signal) else []
        for ramp in loss:
            fit = [(ramp.fit * w, self.x)] if ramp.fit and w.reads else []
            if not (fit or ramp.label or ramp.shift > 0):
                continue  # At w = 0 it is silent.
            key = ramp.label * self.y + ramp.shift - MASK * (self.is_query + left_out)
            plays = [("gradient-step", "query")] if fit or ramp.label else []
            value = -size * ramp.height * self.x
            self.attend(name, [*fit, (1, key), *switch], value, plays, add=True)
        if penalty and w.reads:
            self.attend(name, [(1, self.is_query), *switch], -size * penalty * w, add=True)
        return self[name]

    def soft_threshold(self, name: str, level: float) -> Signal:
        """Move each entry of `name` toward 0 by `level`, and no further."""
        w = self[name]
        out = torch.kron(torch.tensor([[1.0], [-1], [-1], [1]]), torch.eye(w.width))
        return self.relu(name, stack(w - level, -w - level, w, -w), out, add=True)

    def apply(self, name: str, w: Signal) -> Signal:
        """At each token, its own x times the query token's w: the halves of a signed logit."""
        for sign in (1, -1):
            scores = [(sign * self.x, w), (-MASK, 1 - self.is_query)]
            self.attend(name, scores, sign * self.task.length, add=True)
        return self[name]

    def sigmoid(self, name: str, logit: Signal, off: Signal | float = 0.0) -> Signal:
        """In the MLP, to within 2e-4. It is 0 where `off` is 1, for logits up to 50."""
        knots, bends = sigmoid_pieces(_SIGMOID_UNITS)
        return self.relu(name, logit - knots - _SIGMOID_MASK * off, bends)


TIE = 1e-4
"""A lead of this much in validation loss moves the prediction by up to 1 toward the leader's."""
NEAR_BINARY = 1e-3
"""Labels this far from 0 and 1, on average, are not binary at all."""


def validated_ridge(
    plan: Descent, penalties: Sequence[float], rate: float, steps: int, validation: int
) -> Signal:
    """Run a ridge for each penalty, and predict with the best on the last `validation` examples."""
    position = torch.arange(plan.task.length)
    held = plan.position("held-out", (plan.seen - validation <= position) & (position < plan.seen))
    predictions, losses = [], []
    for index, penalty in enumerate(penalties):
        w = plan.start
        for _ in range(steps):
            w = plan.step(f"w{index}", w, SQUARED_LOSS, rate, penalty, held_out=(held, validation))
        predictions.append(plan.apply(f"prediction{index}", w))
        error = predictions[-1] - plan.y
        for half in (error, -error):  # relu(e) e + relu(-e) (-e) is e^2.
            scores = [(1, half), (-MASK, 1 - held)]
            plan.attend(f"loss{index}", scores, half * plan.task.length / validation, add=True)
        losses.append(plan[f"loss{index}"])
    return _of_the_lowest(plan, predictions, losses)


def _of_the_lowest(plan: Descent, values: Sequence[Signal], losses: Sequence[Signal]) -> Signal:
    """Each value in turn challenges the best so far. A near tie gives something between the two."""
    best, lowest = values[0], losses[0]
    for index in range(1, len(values)):
        lead = plan.relu(f"lead{index}", lowest - losses[index])
        gap, reach = values[index] - best, lead / TIE
        beyond = plan.relu(f"beyond{index}", stack(gap - reach, -gap - reach), [1, -1])
        best, lowest = values[index] - beyond, lowest - lead
    return best


def binary_test(plan: Descent) -> Signal:
    """Exactly 1 where every label is 0 or 1, and exactly 0 once they are `NEAR_BINARY` away."""
    y = plan.y
    distance = plan.relu("distance", stack(-y, y, y - 0.5, y - 1), [1, 1, -2, 2])
    scores = [(1, 1 - plan.is_query)]
    mean = plan.attend("mean-distance", scores, distance * plan.task.length / plan.seen)
    return plan.relu("binary", 1 - mean / NEAR_BINARY)


def linked(plan: Descent, logit: Signal, binary: Signal) -> Signal:
    """The sigmoid of `logit` where `binary` is 1, and `logit` itself where it is 0."""
    plain = plan.relu("plain", stack(logit, -logit) - MASK * binary, [1, -1])
    return plain + plan.sigmoid("probability", logit, off=1 - binary)
