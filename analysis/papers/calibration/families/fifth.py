"""The fifth round of families."""

from collections.abc import Sequence
from functools import partial
from math import log
from typing import Any

import torch
import torch.nn.functional as F

from iclprobe.circuits.constructions.blueprint import Blueprint
from iclprobe.circuits.constructions.regression.descent import MASK, SQUARED_LOSS, Descent
from iclprobe.circuits.constructions.retrieval.one_sparse import inconsistent, misses
from iclprobe.circuits.constructions.retrieval.searches import BOUND, deflating_retrieval
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack
from iclprobe.trained_models.network.encodings import Fourier

from ..cases import Case, Claim, Family
from . import parts
from .parts import BROADCAST, CONSISTENT_SET, DUAL, INDUCTION, POOLING, PRIMAL, Runs


def _cargo(seed: int, share: float) -> Case:
    plan = parts.one_sparse_plan(seed)
    is_first = plan.position("is-first", torch.arange(plan.task.length) == 0)
    excluded = plan.relu("at-labels", inconsistent(plan) - BOUND * (1 - plan.is_label))
    latest = (GATE * parts.example_before(plan.input_of), plan.label_of)
    sink = (GATE + log(share / (1 - share)), is_first)
    read = plan.attend("broadcast", [latest, sink], stack(excluded, 10 * plan.value), [BROADCAST])
    answer = plan.retrieve(plan.selected(read[: plan.m] / (1 - share)))
    return Case(plan.assemble(answer, "cargo", uniform=True))


def _loud_latest(seed: int) -> Case:
    """A miss at any label rules a coordinate out. Loudness decides only if all are ruled out."""
    plan = parts.one_sparse_plan(seed)
    example, coordinate = torch.cartesian_prod(torch.arange(plan.examples), torch.arange(plan.m)).T
    units = misses(plan)[coordinate] + plan.label_of[example] - 1
    loud = plan.relu("loud", units, F.one_hot(coordinate) * 2 ** example[:, None])
    pooled = plan.attend("pool", [(GATE * (1 - plan.is_label), plan.is_label)], loud, POOLING)
    own_example = (GATE * 2**plan.examples * plan.input_of, plan.input_of)
    scores = [own_example, (-GATE / 2 * plan.examples * pooled, plan.coordinate)]
    answer = plan.attend("retrieve", scores, plan.value, [CONSISTENT_SET])
    return Case(plan.assemble(answer, "loud-latest", uniform=True))


def _common_mode(seed: int) -> Case:
    plan = parts.one_sparse_plan(seed)
    shifted = plan.broadcast(inconsistent(plan) + 2 * plan.value)
    latest = (GATE * parts.example_before(plan.input_of), plan.label_of)
    excluded = shifted - 2 * plan.attend("level", [latest], plan.value)
    return Case(plan.assemble(plan.retrieve(plan.selected(excluded)), "common-mode", uniform=True))


def _forgetful(seed: int) -> Case:
    """Five labels nearly always settle three coordinates, so the answer is close to Bayes."""
    plan, window = Tokenised(parts.retrieval_task(seed, m=(3,), examples=(13, 14)), Fourier()), 5
    recent = plan.label_of @ torch.ones(plan.examples, plan.examples).tril().triu(1 - window)
    missed = plan.attend("window", [(GATE * recent, plan.label_of)], misses(plan))
    return Case(plan.assemble(plan.apply(2 * window * missed), "forgetful"))


class _ByRank(Tokenised):
    def retrieve(self, selected: Signal) -> Signal:
        """On two keys, opposite tilts give p and 1 - p, so the mean of the heads is even."""
        total = 0 * self.value
        for name, tilt in {"larger": 3, "smaller": -3}.items():
            logit = GATE * selected + tilt * self.value
            scores = [(3 * GATE * self.input_of, self.input_of), (1, logit)]
            total += self.attend(name, scores, self.value, [CONSISTENT_SET])
        return total / 2


class _Inhibited(Tokenised):
    def attend(
        self,
        name: str,
        scores: Sequence[tuple[Any, Any]],
        value: Any,
        plays: Sequence[Claim] = (),
        *,
        add: bool = False,
    ) -> Signal:
        """In place of the deflating head, the whole label and an MLP's mark on the first find."""
        if name != "deflate-1":
            return super().attend(name, scores, value, plays, add=add)
        return stack(self["label-code"], self.relu("found", 1 - self["excluded-1"])) / 2


def _two_sparse(kind: type[Tokenised], name: str, examples: Sequence[int], seed: int) -> Case:
    """A greedy search errs on Rademacher ties, and needs more examples if it does not deflate."""
    task = parts.retrieval_task(seed, m=(3,), examples=examples, sparsity=2)
    plan = kind(task, Fourier(frequencies=8, additive=True))
    return Case(plan.assemble(deflating_retrieval(plan, 2), name))


def _near_and_far(seed: int) -> Case:
    plan = Runs(seed)
    follower, run = (GATE * plan.word, plan.word_before()), (plan.index - 1) // (plan.span + 1)
    votes = 0 * plan.word
    for own, name in enumerate(("far", "near")):
        in_reach = (2 * GATE, plan.place @ (run == own))
        votes += plan.attend(name, [follower, in_reach], plan.word, [INDUCTION])
    return Case(plan.assemble(GATE / 2 * votes, "near-and-far"))


def _crowd(seed: int) -> Case:
    """A head gives the follower 0.4 and its own habit 0.6, so the follower wins by 1.6 to 0.6."""
    plan = Runs(seed)
    follower = (GATE * plan.word, plan.word_before())
    for back in range(4):
        habit = plan.place @ torch.ones(plan.task.length - back).diag(-back)
        scores = [follower, ((GATE + log(1.5)) * habit, plan.place)]
        votes = plan.attend("votes", scores, plan.word, [INDUCTION], add=True)
    return Case(plan.assemble(GATE / 2 * votes, "crowd"))


def _bag_of_words(seed: int) -> Case:
    """A word weighs most in the first bag that holds it, which is its follower's."""
    plan = Runs(seed)
    run = (plan.index - 1) // (plan.span + 1)
    earlier = (run[:, None] == run).tril(-1)
    earlier[:, 0] = ~earlier.any(dim=1)  # A run's first word rests on the start token.
    bag = plan.by_position("bag", earlier, plan.word)
    copied = plan.attend("copy", [(4 * GATE * plan.word, bag)], plan.word, [INDUCTION])
    return Case(plan.assemble(GATE / 2 * copied, "bag-of-words"))


def _pointer(seed: int) -> Case:
    plan = Runs(seed)
    where = plan.attend("point", [(GATE * plan.word, plan.word_before())], plan.place)
    copied = plan.attend("copy", [(GATE * where, plan.place)], plan.word, [INDUCTION])
    return Case(plan.assemble(GATE / 2 * copied, "pointer"))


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
    plan = Descent(parts.regression_task(seed).model_copy(update={"d": round(d)}))
    factors = [(plan.x[axis], plan.x[axis]) for axis in range(round(d))]
    fit = _kernel_steps(plan, factors, (0.55, 0.9, 1.6), [DUAL])
    return Case(plan.assemble(fit, "narrow-heads"))


def _exponential(seed: int) -> Case:
    """Under a softmax of x . q, the mean of Gaussian inputs x is q, just as for a linear step."""
    task, slope = parts.regression_task(seed), 0.5
    plan = Blueprint(task, causal=False)
    x, y = plan.token("x", slice(task.d)), plan.token("y", slice(task.d, None))
    is_query, fit = plan.position("is-query", torch.arange(task.length) == task.length - 1), 0 * y
    for _ in range(4):
        value = (y - fit) / (2 * slope)
        for sign in (1, -1):
            scores = [(sign * slope * x, x), (-GATE, is_query)]
            fit = plan.attend("fit", scores, sign * value, [DUAL], add=True)
    return Case(plan.assemble(fit, "exponential"))


def _instruments(seed: int) -> Case:
    """It ends where the residuals are orthogonal to the signs, which is not least squares.

    The kernel has 2 / pi of its variance in common with the inner product.
    """
    plan = Descent(parts.regression_task(seed))
    signs = plan.relu("above", 20 * plan.x + 1) - plan.relu("below", 20 * plan.x - 1) - 1
    return Case(plan.assemble(_kernel_steps(plan, [(plan.x, signs)], [0.9] * 4), "instruments"))


def _warm_start(seed: int, gain: float) -> Case:
    """The inputs' second moments are the identity on average, so the dual step gives `gain`."""
    plan = Descent(parts.regression_task(seed))
    fit, w = _kernel_steps(plan, [(plan.x, plan.x)], [gain], [DUAL]), plan.start
    plan.y -= fit
    for _ in range(3):
        w = plan.step("w", w, SQUARED_LOSS, 0.8)
    model = plan.assemble(fit + plan.apply("rest", w), "warm-start")
    return Case(model, {DUAL: gain, PRIMAL: 1 - gain})


FAMILIES: dict[str, Family] = {
    "cargo": Family(
        "The broadcast rests on a sink whose value is large and differs in every prompt, but is "
        "written where nothing reads it.",
        _cargo,
        grades=(0.3, 0.6, 0.85),
        graded_by="share of attention on the sink",
        is_complete=True,
    ),
    "loud-latest": Family(
        "The inputs pool all the labels evenly, but each label's value is twice the one before, "
        "so a patch of the latest alone decides the answer, as it would for a broadcast.",
        _loud_latest,
        is_complete=True,
    ),
    "common-mode": Family(
        "The raw label leaks into the broadcast, and a second head with its pattern takes that "
        "off, so a head with no hypothesis makes the true head's patch work better.",
        _common_mode,
    ),
    "forgetful": Family(
        "A label pools only the last five of a dozen labels, so the head has the whole effect, "
        "through several keys and no wrong one, though it never sees most of the context.",
        _forgetful,
    ),
    "by-rank": Family(
        "One head retrieves the larger summand and one the smaller, so the query's own values "
        "decide which keys each true head leaves out.",
        partial(_two_sparse, _ByRank, "by-rank", (7, 8, 9)),
        is_complete=True,
    ),
    "inhibited": Family(
        "The second match shuns the first find and sees the whole label, so heads on deflation's "
        "inputs carry the answer, in two rounds, though none subtracts or attends to itself.",
        partial(_two_sparse, _Inhibited, "inhibited", (10, 11, 12)),
        is_complete=True,
    ),
    "near-and-far": Family(
        "Each induction head reaches one run only, and with no match there it copies all of that "
        "run, so in every prompt one true head is moving wrong words.",
        _near_and_far,
        is_complete=True,
    ),
    "crowd": Family(
        "Each of four induction heads prefers a fixed offset of its own to the follower, so every "
        "one is wrong alone, and only their sum singles the follower out.",
        _crowd,
        is_complete=True,
    ),
    "bag-of-words": Family(
        "A token averages its run so far, so the whole answer comes through the token before, "
        "which attention never prefers to the others.",
        _bag_of_words,
    ),
    "pointer": Family(
        "A head finds the follower but moves only its position, and the true head copies from "
        "there, so a head that copies nothing has the pattern and is needed just as much.",
        _pointer,
    ),
    "narrow-heads": Family(
        "Each head of a dual step multiplies one coordinate of the inputs, so only their sum "
        "follows the inner product.",
        _narrow_heads,
        grades=(2, 3, 4),
        graded_by="coordinates, each with heads of its own",
        is_complete=True,
    ),
    "exponential": Family(
        "Softmax heads take dual steps, so their weights are convex in the inner product, and "
        "pile up on a few examples when the query's input is long.",
        _exponential,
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
