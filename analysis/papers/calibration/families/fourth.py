"""The fourth round of families."""

from math import log

import torch
import torch.nn.functional as F

from iclprobe.circuits.constructions.regression.descent import MASK, Descent
from iclprobe.circuits.constructions.retrieval.one_sparse import SHARPNESS, inconsistent, misses
from iclprobe.circuits.constructions.retrieval.searches import deflating_retrieval, signs
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack
from iclprobe.trained_models.network.encodings import Fourier

from ..cases import Case, Family
from . import parts
from .parts import (
    BROADCAST,
    CONSISTENT_SET,
    DUAL,
    INDUCTION,
    MATCH,
    POOLING,
    PREVIOUS_TOKEN,
    PRIMAL,
    Runs,
)


def _asked(seed: int) -> Case:
    """The latest label outbids an input's own key just where it excludes that coordinate."""
    plan = parts.one_sparse_plan(seed)
    excluded = plan.is_label - plan.relu("consistent", plan.is_label - inconsistent(plan))
    itself = stack(plan.input_of, plan.coordinate)
    latest = (2 * GATE * parts.example_before(plan.input_of), plan.label_of)
    scores = [latest, (GATE * plan.coordinate, excluded), (1.25 * GATE * itself, itself)]
    is_out = plan.attend("broadcast", scores, plan.is_label, [BROADCAST])
    answer = parts.retrieve(plan, -GATE / 2 * is_out, plan.value)
    return Case(plan.assemble(answer, "asked", uniform=True))


def _unmasked(seed: int) -> Case:
    plan = parts.one_sparse_plan(seed)
    place = plan.position("place", torch.eye(plan.task.length))
    scores = [(SHARPNESS * plan.code, plan.code), (-2 * GATE, plan.is_label)]
    match = plan.attend("match", scores, place, [MATCH])
    example, coordinate = torch.cartesian_prod(torch.arange(plan.examples), torch.arange(plan.m)).T
    weight = match[example * (plan.m + 1) + coordinate]  # A match has over 1 / length.
    units = plan.label_of[example] - 2 * plan.task.length * weight
    missed = plan.relu("miss", units, F.one_hot(coordinate))
    answer = plan.apply(2 * plan.examples * plan.aggregate("aggregate", missed))
    return Case(plan.assemble(answer, "unmasked", uniform=True))


def _columns(seed: int) -> Case:
    """Each example has a slot, where the head's mean leaves its label less one of its inputs."""
    plan = parts.one_sparse_plan(seed)
    value, elsewhere = plan.value * torch.ones(plan.examples), 1 - torch.eye(plan.examples)
    labels = parts.gated(plan, "labels", value, plan.label_of @ elsewhere + plan.input_of.sum())
    inputs = parts.gated(plan, "inputs", value, plan.input_of @ elsewhere + plan.is_label)
    earlier = [(GATE * plan.coordinate, plan.coordinate), (-GATE * plan.input_of, plan.input_of)]
    gap = plan.attend("column", [(GATE + log(2), plan.is_label), *earlier], labels / 2 - inputs)
    distance = plan.relu("distance", stack(gap, -gap) - 1e-5, torch.ones(2 * plan.examples))
    answer = parts.retrieve(plan, GATE / 2 * plan.relu("selected", 1 - 1e4 * distance), plan.value)
    return Case(plan.assemble(answer, "columns", uniform=True))


def _wiped(seed: int) -> Case:
    """The wipe takes off whatever the broadcast wrote, so no change to that reaches the answer."""
    plan = parts.one_sparse_plan(seed)
    missed, itself = misses(plan), stack(plan.example, plan.coordinate, plan.is_label)
    so_far = plan.attend("so-far", [(GATE, plan.is_label)], missed)
    latest = (GATE * parts.example_before(plan.input_of), plan.label_of)
    draft = plan.attend("held", [latest], so_far, add=True)
    plan.attend("held", [(GATE * itself, itself)], -draft, add=True)
    earlier = (GATE * plan.input_of.sum(), plan.is_label)
    held = plan.attend("held", [earlier], missed, POOLING, add=True)
    penalty = GATE / 2 * plan.examples
    scores = [(2 * penalty * plan.input_of, plan.input_of), (-penalty * held, plan.coordinate)]
    answer = plan.attend("retrieve", scores, plan.value, [CONSISTENT_SET])
    return Case(plan.assemble(answer, "wiped", uniform=True))


class _Pipelined(Tokenised):
    def apply(self, excluded: Signal) -> Signal:
        """The mean of the two summands. The first sets off while the second is being found."""
        first, total = 2 * self["deflate-1"][-self.m :], 0 * self.value
        latest = (GATE * parts.example_before(self.input_of), self.label_of)
        for rank, others in enumerate((1 - first, excluded + first)):
            read = self.attend(f"broadcast-{rank}", [latest], others, [BROADCAST])
            own = self.relu(f"selected-{rank}", self.coordinate - read, torch.ones(self.m))
            scores = [(GATE * self.input_of, self.input_of), (GATE / 2, own)]
            total += self.attend(f"retrieve-{rank}", scores, self.value, [CONSISTENT_SET])
        return total / 2


def _pipelined(seed: int) -> Case:
    """A greedy search errs on Rademacher ties, and needs this many examples to do so rarely."""
    task = parts.retrieval_task(seed, m=(3,), examples=(7, 8, 9), sparsity=2)
    plan = _Pipelined(task, Fourier(frequencies=8, additive=True))
    return Case(plan.assemble(deflating_retrieval(plan, 2), "pipelined"))


def _quorum(seed: int) -> Case:
    """Both softmaxes saturate, so two heads outvote the third."""
    plan = Runs(seed)
    back = (GATE * plan.place @ plan.step_back, plan.place)
    for _ in range(3):
        before = plan.attend("before", [back], plan.word, [PREVIOUS_TOKEN], add=True)
    for _ in range(3):
        votes = plan.attend("votes", [(GATE * plan.word, before)], plan.word, [INDUCTION], add=True)
    return Case(plan.assemble(GATE / 2 * votes, "quorum"))


def _long_prefix(seed: int) -> Case:
    """The nearer word counts double, so it decides wherever the two disagree."""
    plan = Runs(seed)
    in_repeat = plan.index > 2 * (plan.span + 1)
    source = (plan.index - 2 + in_repeat.long()).clamp(min=0)
    older = plan.by_position("older", F.one_hot(source, plan.task.length), plan.word)
    prefix = [(GATE * plan.word, plan.word_before()), (GATE / 2 * older, older)]
    copied = plan.attend("copy", [*prefix, (-GATE, plan.place @ in_repeat)], plan.word, [INDUCTION])
    model = plan.assemble(GATE / 2 * copied, "long-prefix")
    return Case(model, redundant=frozenset({PREVIOUS_TOKEN}))


def _shortlist(seed: int) -> Case:
    """The head's pattern is the same in every prompt, and it is never told which run came again."""
    plan = Runs(seed)
    run, offset = (plan.index - 1) // (plan.span + 1), (plan.index - 1) % (plan.span + 1)
    in_run = plan.place @ torch.stack([run == 0, run == 1], dim=1)
    filed = plan.relu("filed", stack(plan.word - in_run[1], plan.word - in_run[0]))
    candidates = (offset[:, None] + 1 == offset) & (run[:, None] == 2) & (run >= 0) & (run < 2)
    both = plan.by_position("both", candidates, filed)
    scores = [(GATE * plan.word, plan.word), (-GATE * plan.place, plan.place)]
    again = plan.attend("again", scores, in_run)
    units = 2 * both - again[torch.tensor([1, 0]).repeat_interleave(plan.vocabulary)]
    chosen = plan.relu("chosen", units, signs(plan.vocabulary).abs())
    return Case(plan.assemble(GATE / 2 * chosen, "shortlist"))


def _mini_batches(seed: int, count: float) -> Case:
    plan = Descent(parts.regression_task(seed))
    position, fit = torch.arange(plan.task.length), 0 * plan.y
    for step in range(6):
        chosen = (position % count == step % count) & (position < plan.seen)
        left_out = plan.position(f"left-out-{step}", ~chosen)
        value = 0.5 * plan.task.length / int(chosen.sum()) * (plan.y - fit)
        for sign in (1, -1):
            scores = [(sign * plan.x, plan.x), (-MASK, left_out)]
            fit = plan.attend("fit", scores, sign * value, [DUAL], add=True)
    return Case(plan.assemble(fit, "mini-batches"))


def _crosstalk(seed: int) -> Case:
    """The answer is that of primal descent, whatever the size of the leak.

    The residual is a small part of any head's weights, so the primal role is left unmarked.
    """
    plan = Descent(parts.regression_task(seed))
    w, leak, value = plan.start, 2 * plan.x, 0.7 * plan.task.length / plan.seen * plan.x
    for _ in range(4):
        for query, key, gain in ((leak - w, plan.y, 1), (leak, 0, -1)):
            for sign in (1, -1):
                scores = [(sign * query, plan.x), (1, sign * key - MASK * plan.is_query)]
                plan.attend("w", scores, gain * sign * value, add=True)
        w = plan["w"]
    return Case(plan.assemble(plan.apply("answer", w), "crosstalk"), unclear=frozenset({PRIMAL}))


FAMILIES: dict[str, Family] = {
    "asked": Family(
        "An input attends to the latest label only if that excludes it, so the hypothesis comes "
        "through the label's key, and the true head's values are constants.",
        _asked,
        is_complete=True,
    ),
    "unmasked": Family(
        "A label attends to every input so far that equals it, and an MLP keeps those of its own "
        "example, so where inputs tie the true head is mostly on other keys.",
        _unmasked,
        is_complete=True,
    ),
    "columns": Family(
        "One head reads the raw labels and its own column of inputs, so it looks like pooling and "
        "follows both counterfactuals, though no label holds any evidence.",
        _columns,
    ),
    "wiped": Family(
        "The paper's aggregation and broadcast write the hypothesis just where the retrieving "
        "head reads it, but a later head wipes it first, as heads that free memory do.",
        _wiped,
    ),
    "pipelined": Family(
        "Each summand is broadcast and retrieved as soon as it is found, so the true heads lie in "
        "different layers, with half of the answer each, in an order that the prompt decides.",
        _pipelined,
        is_complete=True,
    ),
    "quorum": Family(
        "Each role has three heads and the majority wins, so no one of them has any effect.",
        _quorum,
        is_complete=True,
    ),
    "long-prefix": Family(
        "The induction head matches the last two words, and either is enough, so the "
        "previous-token head decides the answer though removing it changes nothing.",
        _long_prefix,
    ),
    "shortlist": Family(
        "A head fetches the next word of both runs by position and an MLP chooses afterwards, so "
        "the whole answer comes through the follower, which attention never picks out.",
        _shortlist,
    ),
    "mini-batches": Family(
        "Each dual step sees one batch of the examples, so a true head ignores most of its keys.",
        _mini_batches,
        grades=(2, 3, 4),
        graded_by="batches that the examples are dealt among",
        is_complete=True,
    ),
    "crosstalk": Family(
        "The query's input leaks into the logits of primal steps and other heads cancel it, so "
        "the heads with the whole effect look like a dual step, but have no label in their values.",
        _crosstalk,
    ),
}
