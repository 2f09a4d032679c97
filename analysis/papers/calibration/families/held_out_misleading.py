"""Held-out families that hide a true role or mimic a false one, written blind to the rule."""

from math import log
from typing import TypeVar

import torch
import torch.nn.functional as F

from iclprobe.circuits.constructions.blueprint import Blueprint
from iclprobe.circuits.constructions.regression.descent import MASK, Descent
from iclprobe.circuits.constructions.retrieval import searches
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack
from iclprobe.trained_models.network.encodings import Fourier

from ..cases import Case, Family
from .parts import (
    CONSISTENT_SET,
    DUAL,
    INDUCTION,
    MATCH,
    PREVIOUS_TOKEN,
    Runs,
    example_before,
    gated,
    one_sparse_plan,
    regression_task,
    retrieval_task,
    retrieve,
)

Plan = TypeVar("Plan", bound=Tokenised)

RATES = (0.55, 0.9, 1.6)
"""Three steps of descent at these rates come close to least squares."""


def two_of_three(kind: type[Plan], seed: int) -> Plan:
    """A blueprint of this kind, with examples enough for a greedy search to settle most ties."""
    task = retrieval_task(seed, m=(3,), examples=(10, 11, 12), sparsity=2)
    return kind(task, Fourier(additive=True))


def descent_by_columns(plan: Descent) -> Signal:
    """The weights, by steps in neither form: a head weighs the residuals by one input column."""
    residual, axes = plan.y, torch.eye(plan.x.width)
    for step, rate in enumerate(RATES):
        if step:
            residual = plan.y - plan.apply(f"fit-{step}", plan["by-columns"])
        for axis in (*axes, *-axes):
            value = rate * plan.task.length / plan.seen * residual * axis
            plan.attend("by-columns", [(1, plan.x @ axis - MASK * plan.is_query)], value, add=True)
    return plan["by-columns"]


def _double_check(seed: int) -> Case:
    """A short code lets an unequal input pass for equal now and then. That example is dropped."""
    plan = Tokenised(retrieval_task(seed, examples=(5, 6)), Fourier(frequencies=4))
    scores = [(GATE * plan.code, plan.code), (2 * GATE * plan.example, plan.example)]
    read = plan.attend("match", scores, stack(plan.value, plan.coordinate), [MATCH])
    gap = read[0] - plan.value
    alarm = plan.relu("alarm", 100 * stack(gap, -gap) - 1, torch.ones(2))
    missed = plan.relu("miss", 1 - 2 * (plan.m + 1) * read[1:] - alarm)
    answer = plan.apply(2 * plan.examples * plan.aggregate("aggregate", missed))
    return Case(plan.assemble(answer, "double-check", uniform=True))


def _headcount(seed: int) -> Case:
    """An input flags itself if its column missed in the example before, and counts such flags.

    Against n flagged keys, the anchor keeps `weight` / (`weight` + n) of the attention.
    """
    plan = one_sparse_plan(seed)
    before, weight = example_before(plan.input_of), 2 * plan.examples
    elsewhere = 1 - stack(plan.coordinate, plan.is_label)
    slots = gated(plan, "slots", plan.value * torch.ones(plan.m + 1), elsewhere)
    last = (plan.m + 1) * plan.attend("gather", [(GATE * before, plan.example)], slots)
    units = searches.select(last[:-1] - last[-1], 1 - plan.coordinate + plan.input_of[0])
    distance = plan.relu("distance", units - 1e-5, torch.ones(2 * plan.m))
    flag = 1 - plan.relu("fits", 1 - 1e4 * distance)
    anchor = ((2 * GATE + log(weight)) * before, plan.label_of)
    scores = [anchor, (GATE * plan.coordinate, plan.coordinate), (GATE, flag)]
    kept = plan.attend("count", scores, plan.is_label)
    selected = plan.relu("selected", 1 - 2 * (weight + 1) * (1 - kept))
    answer = retrieve(plan, GATE / 2 * selected, plan.value)
    return Case(plan.assemble(answer, "headcount", uniform=True))


class _Backfitted(Tokenised):
    def apply(self, excluded: Signal) -> Signal:
        """Forget the first summand, take the second off the label, and search once more."""
        second = self.relu("second", 1 - excluded - 2 * self["deflate-1"][-self.m :])
        scores = [(GATE * self.example, self.example), (GATE * (second - 1), self.coordinate)]
        value = stack(self["label-code"] - self.code, self.coordinate)
        total = 2 * self.attend("deflate-2", scores, value, [("deflation", "labels")])
        rest, found = total[: -self.m], total[-self.m :]
        scores = [
            (searches.SHARPNESS * rest, self.code),
            (5 * GATE * self.example, self.input_of),
            (-5 * GATE * found, self.coordinate),
        ]
        match = self.attend("match-3", scores, self.coordinate, [MATCH])
        step = 1e-3  # Ties go to the lower coordinate.
        standing = self.aggregate("aggregate-3", match) - step * torch.arange(self.m) - 2 * found
        own, rival = torch.cartesian_prod(torch.arange(self.m), torch.arange(self.m)).T
        lead = standing[rival] - standing[own] - 5 * found[own]
        return super().apply(self.relu("excluded-3", lead, F.one_hot(own) * 10 / step))


def _backfitted(seed: int) -> Case:
    plan = two_of_three(_Backfitted, seed)
    return Case(plan.assemble(searches.deflating_retrieval(plan, 2), "backfitted"))


class _Loitering(Tokenised):
    def retrieve(self, selected: Signal) -> Signal:
        """The mean label comes along with the summands, and a second head takes it off again."""
        share, seen = 0.6, torch.arange(self.examples).clamp(min=1)
        on_each = self.input_of @ (1.5 * GATE + (2 * share / (1 - share) / seen).log())
        summands = (GATE / 2, selected)
        scores = [(GATE * self.input_of, self.input_of), summands, (on_each, self.is_label)]
        read = self.attend("retrieve", scores, self.value, [CONSISTENT_SET])
        level = self.attend("mean-label", [(GATE, self.is_label)], self.value)
        return (read - share * level) / (1 - share)


def _loitering(seed: int) -> Case:
    plan = two_of_three(_Loitering, seed)
    return Case(plan.assemble(searches.deflating_retrieval(plan, 2), "loitering"))


def _specialists(seed: int) -> Case:
    """A head wakes only if the word at its key is of its kind, and else rests on the start."""
    plan = Runs(seed)
    words, rest = torch.arange(plan.vocabulary), (2.5 * GATE, plan.place[0])
    back = (2 * GATE * plan.place @ plan.step_back, plan.place)
    for half in (words < plan.vocabulary // 2, words >= plan.vocabulary // 2):
        scores = [back, (GATE, plan.word @ half), rest]
        before = plan.attend("before", scores, plan.word, [PREVIOUS_TOKEN], add=True)
    for parity in (words % 2 == 0, words % 2 == 1):
        scores = [(2 * GATE * plan.word, before), (GATE, plan.word @ parity), rest]
        votes = plan.attend("votes", scores, plan.word, [INDUCTION], add=True)
    return Case(plan.assemble(GATE / 2 * votes, "specialists"))


def _skip_gram(seed: int) -> Case:
    """A follower is found as the token two after the word that came before the query.

    The repeat's first token has no such word, so it looks one place past its earlier copy.
    """
    plan, nearer = Runs(seed), 0.65
    opening = plan.index == 2 * (plan.span + 1) + 1
    in_repeat = plan.index > 2 * (plan.span + 1)
    weights = nearer * plan.step_back + (1 - nearer) * plan.step_back @ plan.step_back
    window = plan.by_position("window", weights, plan.word)
    cue = plan.relu("cue", (window - 0.5) / (nearer - 0.5) - plan.place @ opening)
    scores = [(GATE * plan.word, plan.word), (-2 * GATE * plan.place, plan.place)]
    copy_at = plan.attend("earlier-copy", scores, plan.place)
    start_at = plan.relu("start-at", copy_at - plan.place @ ~opening)
    scores = [
        (2 * GATE * cue, window),
        (-2 * GATE * plan.word, plan.word),  # The cue is in the window of the earlier copy too.
        (GATE * start_at, plan.place @ plan.step_back),
        (-2 * GATE * plan.place.sum(), plan.place @ in_repeat),
    ]
    copied = plan.attend("copy", scores, plan.word, [INDUCTION])
    return Case(plan.assemble(GATE / 2 * copied, "skip-gram"))


def _pedestal(seed: int) -> Case:
    """A softmax of small logits gives the values' mean, plus their covariance with the logits."""
    task, slope = regression_task(seed), 0.25
    plan = Blueprint(task, causal=False)
    x, y = plan.token("x", slice(task.d)), plan.token("y", slice(task.d, None))
    is_query = plan.position("is-query", torch.arange(task.length) == task.length - 1)
    fit, hidden = 0 * y, (-GATE, is_query)
    for rate in RATES:
        value = rate / slope * (y - fit)
        plan.attend("fit", [(slope * x, x), hidden], value, [DUAL], add=True)
        fit = plan.attend("fit", [hidden], -value, add=True)
    return Case(plan.assemble(fit, "pedestal"))


def _own_residual(seed: int) -> Case:
    """The query's label is 0, so its own residual is the answer, and no other key has a value."""
    plan = Descent(regression_task(seed))
    w, value = descent_by_columns(plan), plan.task.length * plan.is_query
    for sign in (1, -1):
        plan.attend("answer", [(sign * w, plan.x), (-sign, plan.y)], sign * value, add=True)
    return Case(plan.assemble(plan["answer"], "own-residual"))


FAMILIES: dict[str, Family] = {
    "double-check": Family(
        "The match head brings an input's value with its coordinate, and an MLP drops a match "
        "whose value is not the label, so another prompt's pattern yields no evidence.",
        _double_check,
        is_complete=True,
    ),
    "headcount": Family(
        "Inputs count their column's misses by how much attention the latest label keeps, so all "
        "that the head writes comes through that label, whose key and value are constants.",
        _headcount,
    ),
    "backfitted": Family(
        "A third round of the search finds the first summand afresh, so the model repairs much of "
        "what a patch does to the true heads of the first round.",
        _backfitted,
        is_complete=True,
    ),
    "loitering": Family(
        "The retrieving head spends most of its attention evenly on the labels, so it has the "
        "pattern and the effect of pooling, though all that it takes from them is cancelled.",
        _loitering,
    ),
    "specialists": Family(
        "Each role has two heads, which serve half of the words at their keys and else rest, so a "
        "counterfactual hands the work from one true head to the other.",
        _specialists,
        is_complete=True,
    ),
    "skip-gram": Family(
        "A head attends mostly to the token before and has the whole effect, but a follower is "
        "only ever looked up by the fainter word from two tokens back.",
        _skip_gram,
    ),
    "pedestal": Family(
        "Each dual step is one softmax head, and an even head takes off the mean that comes with "
        "it, so a patch of the true heads alone brings noise that outweighs the answer.",
        _pedestal,
    ),
    "own-residual": Family(
        "The last heads weigh every token by its residual and their pattern has the whole effect, "
        "but only the query's weight on itself is read. Other heads found the weights.",
        _own_residual,
    ),
}
