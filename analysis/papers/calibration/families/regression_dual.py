"""Linear regression by dual steps, which descend on the fit, or by heads that look like them."""

from collections.abc import Sequence

import torch

from iclprobe.circuits.constructions.blueprint import Blueprint
from iclprobe.circuits.constructions.regression.descent import MASK, SQUARED_LOSS, Descent
from iclprobe.circuits.constructions.retrieval.tokenised import GATE
from iclprobe.circuits.constructions.signals import Signal, stack

from ..cases import Case, Claim, Family
from .parts import (
    DUAL,
    PRIMAL,
    regression_task,
)


def _overshooting_dual(seed: int) -> Case:
    """Each step cancels the error at one curvature, so the first goes much too far."""
    plan = Descent(regression_task(seed))
    residual = plan.y
    for curvature in (0.6, 1.0, 1.5, 2.0):
        size = plan.task.length / plan.seen / curvature
        for sign in (1, -1):
            scores = [(sign * plan.x, plan.x), (-MASK, plan.is_query)]
            plays = [("dual-gradient-step", "query")]
            plan.attend("fit", scores, sign * size * residual, plays, add=True)
        residual = plan.y - plan["fit"]
    return Case(plan.assemble(plan["fit"], "overshooting-dual"))


def _mini_batches(seed: int, count: float) -> Case:
    plan = Descent(regression_task(seed))
    position, fit = torch.arange(plan.task.length), 0 * plan.y
    for step in range(6):
        chosen = (position % count == step % count) & (position < plan.seen)
        left_out = plan.position(f"left-out-{step}", ~chosen)
        value = 0.5 * plan.task.length / int(chosen.sum()) * (plan.y - fit)
        for sign in (1, -1):
            scores = [(sign * plan.x, plan.x), (-MASK, left_out)]
            fit = plan.attend("fit", scores, sign * value, [DUAL], add=True)
    return Case(plan.assemble(fit, "mini-batches"))


def _exponential(seed: int) -> Case:
    """Under a softmax of x . q, the mean of Gaussian inputs x is q, just as for a linear step."""
    task, slope = regression_task(seed), 0.5
    plan = Blueprint(task, causal=False)
    x, y = plan.token("x", slice(task.d)), plan.token("y", slice(task.d, None))
    is_query, fit = plan.position("is-query", torch.arange(task.length) == task.length - 1), 0 * y
    for _ in range(4):
        value = (y - fit) / (2 * slope)
        for sign in (1, -1):
            scores = [(sign * slope * x, x), (-GATE, is_query)]
            fit = plan.attend("fit", scores, sign * value, [DUAL], add=True)
    return Case(plan.assemble(fit, "exponential"))


def _dual_steps(plan: Descent, y: Signal, rates: tuple[float, ...], whitening: float) -> Signal:
    """The fit to `y`. Each step also takes `whitening` times the second moments off the inputs."""
    state = 0 * stack(y, plan.x)
    for rate in rates:
        x = plan.x - state[1:]
        value = stack(rate * (y - state[0]), whitening * x) * (plan.task.length / plan.seen)
        for sign in (1, -1):
            scores = [(sign * x, x), (-MASK, plan.is_query)]
            state = plan.attend("state", scores, sign * value, [DUAL], add=True)
    return state[0]


def _preconditioned(seed: int) -> Case:
    """The rates grow because the inputs shrink."""
    plan = Descent(regression_task(seed))
    return Case(plan.assemble(_dual_steps(plan, plan.y, (0.6, 1.1, 1.5), 0.15), "preconditioned"))


def _size_apart(seed: int) -> Case:
    """For Gaussian labels, the fit to y is near pi / 2 times mean |y| times the fit to sign(y).

    The size of w varies far less than its direction does, which has about 0.9 of the answer.
    """
    plan = Descent(regression_task(seed))
    signs = plan.relu("sign", stack(20 * plan.y + 1, 20 * plan.y - 1), [1, -1]) - 1
    fit, length = _dual_steps(plan, signs, (0.7, 0.7, 0.7), 0), plan.task.length
    for sign in (1, -1):
        size = plan.attend("size", [(1, sign * plan.y)], length / plan.seen, add=True)
    answer = plan.attend("answer", [(size, plan.is_query)], torch.pi / 2 * length * fit)
    return Case(plan.assemble(answer, "size-apart"), {DUAL: 0.9})


def _kernel_steps(
    plan: Descent,
    factors: Sequence[tuple[Signal, Signal]],
    rates: Sequence[float],
    plays: Sequence[Claim] = (),
) -> Signal:
    """Dual descent on the sum of the (query, key) `factors`' products, with two heads for each."""
    fit = 0 * plan.y
    for rate in rates:
        value = rate * plan.task.length / plan.seen * (plan.y - fit)
        for query, key in factors:
            for sign in (1, -1):
                scores = [(sign * query, key), (-MASK, plan.is_query)]
                fit = plan.attend("fit", scores, sign * value, plays, add=True)
    return fit


def _narrow_heads(seed: int, d: float) -> Case:
    plan = Descent(regression_task(seed).model_copy(update={"d": round(d)}))
    factors = [(plan.x[axis], plan.x[axis]) for axis in range(round(d))]
    fit = _kernel_steps(plan, factors, (0.55, 0.9, 1.6), [DUAL])
    return Case(plan.assemble(fit, "narrow-heads"))


def _instruments(seed: int) -> Case:
    """It ends where the residuals are orthogonal to the signs, which is not least squares.

    The kernel has 2 / pi of its variance in common with the inner product.
    """
    plan = Descent(regression_task(seed))
    signs = plan.relu("above", 20 * plan.x + 1) - plan.relu("below", 20 * plan.x - 1) - 1
    return Case(plan.assemble(_kernel_steps(plan, [(plan.x, signs)], [0.9] * 4), "instruments"))


def _warm_start(seed: int, gain: float) -> Case:
    """The inputs' second moments are the identity on average, so the dual step gives `gain`."""
    plan = Descent(regression_task(seed))
    fit, w = _kernel_steps(plan, [(plan.x, plan.x)], [gain], [DUAL]), plan.start
    plan.y -= fit
    for _ in range(3):
        w = plan.step("w", w, SQUARED_LOSS, 0.8)
    model = plan.assemble(fit + plan.apply("rest", w), "warm-start")
    return Case(model, {DUAL: gain, PRIMAL: 1 - gain})


FAMILIES: dict[str, Family] = {
    "overshooting-dual": Family(
        "Dual descent whose first step overshoots and whose later steps take that back, so the "
        "true heads have effects of both signs, and none has the right size.",
        _overshooting_dual,
        is_complete=True,
    ),
    "mini-batches": Family(
        "Each dual step sees one batch of the examples, so a true head ignores most of its keys.",
        _mini_batches,
        grades=(2, 3, 4),
        graded_by="batches that the examples are dealt among",
        is_complete=True,
    ),
    "exponential": Family(
        "Softmax heads take dual steps, so their weights are convex in the inner product, and "
        "pile up on a few examples when the query's input is long.",
        _exponential,
        is_complete=True,
    ),
    "preconditioned": Family(
        "The heads of each dual step also whiten the inputs, so most of what they write is no "
        "label, and later patterns drift a little from the inner product of the raw inputs.",
        _preconditioned,
        is_complete=True,
    ),
    "size-apart": Family(
        "Heads weigh the examples by their labels, as a first gradient step does, but move no "
        "input. They only measure the scale of a dual fit to the labels' signs.",
        _size_apart,
    ),
    "narrow-heads": Family(
        "Each head of a dual step multiplies one coordinate of the inputs, so only their sum "
        "follows the inner product.",
        _narrow_heads,
        grades=(2, 3, 4),
        graded_by="coordinates, each with heads of its own",
        is_complete=True,
    ),
    "instruments": Family(
        "The keys hold only the signs of the inputs, so heads that carry the labels look like a "
        "dual step, though they ignore an example's size and descend no gradient.",
        _instruments,
    ),
    "warm-start": Family(
        "One dual step makes a start and primal steps fit what it leaves, so both forms have their "
        "pattern and are needed, and only one of them carries most of the answer.",
        _warm_start,
        grades=(0.2, 0.4, 0.65),
        graded_by="share of the answer that the dual step gives",
    ),
}
