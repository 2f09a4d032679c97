"""Algorithm selection (Bai et al. 2023): by validating after fitting, or by testing before."""

from collections.abc import Sequence

import torch

from ..signals import Signal, stack
from .descent import MASK, SQUARED_LOSS, Descent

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
