"""Held-out families on mechanisms that training could find, written without sight of the rule."""

from math import exp, log

import torch

from iclprobe.circuits.constructions.blueprint import Blueprint
from iclprobe.circuits.constructions.regression.descent import MASK, Descent
from iclprobe.circuits.constructions.retrieval.one_sparse import misses
from iclprobe.circuits.constructions.retrieval.searches import deflating_retrieval
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import Signal, as_signal, stack
from iclprobe.trained_models.network.encodings import Fourier
from iclprobe.trained_models.tasks.regression.families import LinearRegression

from ..cases import Case, Family
from .parts import (
    AGGREGATION,
    CONSISTENT_SET,
    DUAL,
    INDUCTION,
    MATCH,
    POOLING,
    PREVIOUS_TOKEN,
    PRIMAL,
    Runs,
    example_before,
    gated,
    one_sparse_plan,
    regression_task,
    retrieval_task,
)


def _product(plan: Blueprint, name: str, left: Signal, right: Signal) -> Signal:
    """Entry by entry in an MLP, as a difference of two piecewise linear squares."""
    knots = 0.75 * torch.arange(8)
    bends = 0.75 * (1 + (knots > 0)) / 4
    sums = (left + right, -left - right, left - right, right - left)
    hidden = stack(*(total - knot for total in sums for knot in knots))
    out = torch.cat([bends, bends, -bends, -bends])[:, None]
    return plan.relu(name, hidden, torch.kron(out, torch.eye(sums[0].width)))


def _in_softmax(task: LinearRegression) -> tuple[Blueprint, Signal, Signal, Signal]:
    """A blueprint, its inputs and labels, and a logit that hides the query."""
    plan = Blueprint(task, causal=False)
    x, y = plan.token("x", slice(task.d)), plan.token("y", slice(task.d, None))
    is_query = plan.position("is-query", torch.arange(task.length) == task.length - 1)
    return plan, x, y, -GATE * is_query


def _axis_by_axis(seed: int) -> Case:
    """Each pair weighs the examples by the current residual, and adds a part of the gradient."""
    plan = Descent(regression_task(seed))
    w, axes = plan.start, torch.eye(plan.x.width)
    for axis in [*axes, *axes]:
        value = 0.9 * plan.task.length / plan.seen * plan.x * axis
        for sign in (1, -1):
            scores = [(-sign * w, plan.x), (1, sign * plan.y - MASK * plan.is_query)]
            plan.attend("w", scores, sign * value, [PRIMAL], add=True)
        w = plan["w"]
    return Case(plan.assemble(_product(plan, "answer", plan.x, w).sum(), "axis-by-axis"))


def _recency(seed: int, ratio: float) -> Case:
    """Twins share the bias, so they differ by the residual alone: a step on a weighted loss."""
    plan, x, y, hidden = _in_softmax(regression_task(seed))
    bias = plan.position("bias", torch.linspace(0, log(ratio), plan.task.length))
    w = as_signal(torch.zeros(x.width))
    for slope in (0.3, 0.5, 0.7, 0.9):
        for sign in (1, -1):
            scores = [(-sign * slope * w, x), (1, sign * slope * y + bias + hidden)]
            plan.attend("w", scores, sign * 0.85 / (2 * slope) * x, [PRIMAL], add=True)
        w = plan["w"]
    return Case(plan.assemble(_product(plan, "answer", x, w).sum(), "recency"))


def _half_spaces(seed: int) -> Case:
    """The inputs are symmetric, so twice the sum over one half stands in for the sum over all."""
    plan = Descent(regression_task(seed))
    fit = 0 * plan.y
    for sign in (-1, 1) * 3:
        value = 2 * 0.5 * plan.task.length / plan.seen * (plan.y - fit)
        scores = [(sign * plan.x, plan.x), (-MASK, plan.is_query)]
        fit = plan.attend("fit", scores, sign * value, [DUAL], add=True)
    return Case(plan.assemble(fit, "half-spaces"))


def _neighbourly(seed: int) -> Case:
    """Weighted normal equations have the same solution under any weights, so the tilt is idle."""
    d = 2
    plan, x, y, hidden = _in_softmax(regression_task(seed).model_copy(update={"d": d}))
    row, column = torch.cartesian_prod(torch.arange(d), torch.arange(d)).T
    terms = _product(plan, "terms", stack(x, x[row]), stack(*[y] * d, x[column]))
    pooled = plan.attend("moments", [(0.1 * x, x), (1, hidden)], terms)
    w = 0.3 * pooled[:d]
    for step, rate in enumerate((0.45, 0.8, 1.4)):
        fitted = _product(plan, f"fitted-{step}", pooled[d:], w[column]) @ torch.eye(d)[row]
        w += rate * (pooled[:d] - fitted)
    return Case(plan.assemble(_product(plan, "answer", x, w).sum(), "neighbourly"))


def _lukewarm(seed: int, temperature: float) -> Case:
    """An equal input gets as much attention as the label gives itself, and any other gets less."""
    plan = one_sparse_plan(seed)
    scores = [(plan.code / temperature, plan.code), (GATE * plan.example, plan.example)]
    read = plan.attend("match", scores, stack(plan.is_label, plan.coordinate), [MATCH])
    shortfall = 1e3 * (exp(-0.05 / temperature) * read[0] - read[1:])
    missed = plan.relu("miss", shortfall) - plan.relu("excess", shortfall - 1)
    answer = plan.apply(2 * plan.examples * plan.aggregate("aggregate", missed))
    return Case(plan.assemble(answer, "lukewarm", uniform=True))


def _tally(seed: int) -> Case:
    """Of what the labels pool, only 1 / n is read: the level of one miss in the inputs' pool."""
    plan = one_sparse_plan(seed)
    value = stack(plan.label_of[0], misses(plan))
    pooled = plan.attend("pool", [(GATE, plan.is_label)], value, POOLING)
    latest = plan.attend("latest", [(GATE * example_before(plan.input_of), plan.label_of)], pooled)
    consistent = plan.relu("consistent", latest[0] - pooled[1:])
    gain = GATE / 2 * plan.examples
    scores = [((GATE + gain) * plan.input_of, plan.input_of), (gain * consistent, plan.coordinate)]
    answer = plan.attend("retrieve", scores, plan.value, [CONSISTENT_SET])
    return Case(plan.assemble(answer, "tally", uniform=True))


class _Dilated(Tokenised):
    stride: int

    def aggregate(self, name: str, evidence: Signal) -> Signal:
        """Every label so far votes in one head. A head with none of its own yet takes the rest."""
        for phase in range(self.stride):
            own = self.label_of @ (torch.arange(self.examples) % self.stride == phase)
            scores = [(GATE / 2, 2 * self.is_label + own)]
            self.attend(name, scores, evidence / self.stride, [AGGREGATION], add=True)
        return self[name]


class _Damped(Tokenised):
    def retrieve(self, selected: Signal) -> Signal:
        """MLPs choose what the answer holds. The head on those inputs only ever takes some away."""
        own = (GATE * self.input_of, self.input_of)
        kept = gated(self, "kept", self.value, 1 - selected)
        kept += 2 / self.m * gated(self, "no-context", self.value, 1 - self.input_of[0])
        self.attend("answer", [own], 1.5 * self.m / 2 * kept, add=True)
        return self.attend("answer", [own, (GATE / 2, selected)], -0.5 * self.value, add=True)


def _dilated(seed: int, stride: float) -> Case:
    task = retrieval_task(seed, m=(3,), examples=(8, 9, 10), sparsity=2)
    plan = _Dilated(task, Fourier(additive=True))
    plan.stride = round(stride)
    return Case(plan.assemble(deflating_retrieval(plan, 2), "dilated"))


def _damper(seed: int) -> Case:
    task = retrieval_task(seed, m=(3,), examples=(7, 8, 9), sparsity=2)
    plan = _Damped(task, Fourier(additive=True))
    return Case(plan.assemble(deflating_retrieval(plan, 2), "damper"))


def _aliased(seed: int, period: float) -> Case:
    """The periods are coprime, so the word before is the only one that both heads bring."""
    plan = Runs(seed)
    beyond = plan.index[:, None] - plan.index - 1
    one, other = (
        plan.by_position(f"every-{own}", beyond % own == 0, plan.word, [PREVIOUS_TOKEN])
        for own in (round(period), round(period) + 1)
    )
    in_both = one - plan.relu("in-one-alone", one - other)
    copied = plan.attend("copy", [(3 * GATE * plan.word, in_both)], plan.word, [INDUCTION])
    return Case(plan.assemble(GATE / 2 * copied, "aliased"))


def _second_hand(seed: int) -> Case:
    """A key's value is the word before it, so the follower hands over only the query's own word."""
    plan, on_follower = Runs(seed), 0.7
    before = plan.word_before()
    two_before = plan.by_position("two-before", plan.step_back, before)
    key = (GATE + log(on_follower)) * before + (GATE + log(1 - on_follower)) * two_before
    copied = plan.attend("copy", [(plan.word, key)], before)
    answer = (copied - on_follower * plan.word) / (1 - on_follower)
    return Case(plan.assemble(GATE / 2 * answer, "second-hand"))


FAMILIES: dict[str, Family] = {
    "axis-by-axis": Family(
        "Each layer's primal step moves one coordinate of the weights, so the true heads follow "
        "residuals that no descent on all the coordinates passes through.",
        _axis_by_axis,
        is_complete=True,
    ),
    "recency": Family(
        "Softmax heads take primal steps under a bias for recent examples, so position explains "
        "more of their attention as the residuals shrink.",
        _recency,
        grades=(1.5, 2, 3),
        graded_by="factor by which the last position is preferred to the first",
        is_complete=True,
    ),
    "half-spaces": Family(
        "Each dual step is one ReLU head with no twin, so it sees half of the examples, and every "
        "other head attends to those least like the query and copies with a negative sign.",
        _half_spaces,
        is_complete=True,
    ),
    "neighbourly": Family(
        "One head pools the moments that MLPs then solve. It leans to examples like the query and "
        "carries every label, as a dual step does, but even attention would do as well.",
        _neighbourly,
    ),
    "lukewarm": Family(
        "The match head only mildly prefers an equal input and an MLP sharpens that, so much of "
        "its attention is on wrong inputs, by the chance overlaps of their codes.",
        _lukewarm,
        grades=(0.3, 0.6, 1.0),
        graded_by="temperature of the match",
        is_complete=True,
    ),
    "tally": Family(
        "The labels pool the evidence and the inputs fetch it from the latest, and both steps are "
        "needed, but only for a count of the examples. The hypothesis is the inputs' own pool.",
        _tally,
    ),
    "dilated": Family(
        "Each aggregating head pools every few labels and their votes add, so no true head sees "
        "most of the context, and the others outvote a patch of one.",
        _dilated,
        grades=(2, 3, 4),
        graded_by="heads that the labels are dealt among",
        is_complete=True,
    ),
    "damper": Family(
        "The only head that picks out the consistent inputs is a negative one, with a large "
        "effect: it tones down an answer that MLPs select and a plain mean fetches.",
        _damper,
    ),
    "aliased": Family(
        "Two previous-token heads read periodic position codes, so each attends as much to tokens "
        "whole periods further back, and a patch of one leaves no word that both agree on.",
        _aliased,
        grades=(3, 4, 5),
        graded_by="the shorter period, in tokens",
        is_complete=True,
    ),
    "second-hand": Family(
        "A head attends mostly to the follower and has the whole effect, but reads what the "
        "previous-token head wrote, so the answer comes from the token after the follower.",
        _second_hand,
    ),
}
