"""Held-out families that dress a true circuit up by degrees, written without sight of the rule."""

from collections.abc import Sequence
from math import log
from typing import Any

import torch

from iclprobe.circuits.constructions.blueprint import Blueprint
from iclprobe.circuits.constructions.disguises import noisy, rotated
from iclprobe.circuits.constructions.regression.descent import SQUARED_LOSS, Descent
from iclprobe.circuits.constructions.retrieval.one_sparse import misses
from iclprobe.circuits.constructions.retrieval.searches import deflating_retrieval
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack
from iclprobe.trained_models.base.seeds import normal, stream
from iclprobe.trained_models.network.encodings import Fourier

from ..cases import Case, Claim, Family
from .held_out_misleading import RATES, descent_by_columns, two_of_three
from .parts import (
    AGGREGATION,
    BROADCAST,
    CONSISTENT_SET,
    DUAL,
    INDUCTION,
    PREVIOUS_TOKEN,
    PRIMAL,
    Runs,
    broadcast,
    gated,
    one_sparse_plan,
    regression_task,
    retrieval_task,
)


def _repooled(seed: int, layers: float) -> Case:
    """A miss stays above 0 however often it is averaged, and a match stays at 0."""
    plan = one_sparse_plan(seed)
    kind, held = stack(plan.is_label, plan.input_of, plan.coordinate), misses(plan)
    for _ in range(round(layers)):
        held = plan.attend("held", [(GATE * kind, kind)], held, [AGGREGATION], add=True)
    return Case(plan.assemble(plan.apply(2 * plan.examples * held), "repooled", uniform=True))


def _chatter(seed: int, level: float) -> Case:
    """Nothing rounds the votes once they are cast, so the noise reaches the last softmax."""
    plan = Tokenised(retrieval_task(seed, m=(3, 4), examples=(7, 8, 9)), Fourier())
    generator = stream(seed, "held-out", "chatter")
    token = stack(plan.value, plan.position("place", torch.eye(plan.task.length))) / 2**0.5

    def noise(name: str) -> Signal:
        query, key, value = (token @ normal(generator, token.width, plan.m) for _ in range(3))
        scores = [(query, key), (GATE * plan.example, plan.example)]
        return plan.attend(name, scores, level * value)

    votes = plan.aggregate("aggregate", noise("into-votes") - misses(plan))
    read = broadcast(plan, votes) + noise("into-hypothesis") / 4
    scores = [(8 * GATE * plan.input_of, plan.input_of), (GATE * read, plan.coordinate)]
    answer = plan.attend("retrieve", scores, plan.value, [CONSISTENT_SET])
    return Case(plan.assemble(answer, "chatter"))


class _Moored(Tokenised):
    share: float

    def attend(
        self,
        name: str,
        scores: Sequence[tuple[Any, Any]],
        value: Any,
        plays: Sequence[Claim] = (),
        *,
        add: bool = False,
    ) -> Signal:
        """The first label's value is 0. It keeps its own half of its deflation in an MLP."""
        logit_of_both_keys = {"deflate-1": GATE + log(2), "retrieve": 1.5 * GATE + log(2)}
        if name not in logit_of_both_keys:
            return super().attend(name, scores, value, plays, add=add)
        odds, is_sink, is_early = self.share / (1 - self.share), self.label_of[0], self.example[0]
        withheld = gated(self, f"{name}-withheld", value, 1 - is_sink)
        sink = ((logit_of_both_keys[name] + log(odds)) * (1 - is_early), is_sink)
        read = super().attend(name, [*scores, sink], value - withheld, plays)
        return read + odds * gated(self, f"{name}-restored", read, is_early) + withheld / 2


def _moored(seed: int, share: float) -> Case:
    plan = two_of_three(_Moored, seed)
    plan.share = share
    return Case(plan.assemble(deflating_retrieval(plan, 2), "moored"))


class _Blurred(Tokenised):
    blur: float

    def broadcast(self, excluded: Signal) -> Signal:
        """Inputs offer nothing. The latest label gets over 1 / 4, and older ones under 1 / 8."""
        index = torch.arange(self.task.length)
        latest = (self.m + 1) * torch.arange(self.examples) - 1
        bump = self.input_of @ (-(latest[:, None] - index).abs() / self.blur)
        place = self.position("place", torch.eye(self.task.length))
        chosen = self.relu("chosen", self.is_label - excluded)
        read = self.attend("broadcast", [(bump, place)], chosen, [BROADCAST])
        return self.relu("too-faint", 2 - 8 * read)


def _blurred(seed: int, blur: float) -> Case:
    plan = two_of_three(_Blurred, seed)
    plan.blur = blur
    return Case(plan.assemble(deflating_retrieval(plan, 2), "blurred"))


def _fading(seed: int, drop: float) -> Case:
    """A follower in the near run gets 0.9. The skip connection suppresses the query's own word."""
    plan = Runs(seed)
    slope = drop / (plan.span + 1)
    scores = [
        (GATE * plan.word, plan.word_before()),
        ((GATE - log(9) - slope * plan.span) * plan.place, plan.place),
        (slope, plan.place @ plan.index),
    ]
    copied = plan.attend("copy", scores, plan.word, [INDUCTION])
    return Case(plan.assemble(3 * GATE * (copied - plan.word), "fading"))


def _grainy(seed: int, level: float) -> Case:
    """The logits are of the size that training gives, so the noise shows in both patterns."""
    plan, logit = Runs(seed), 4.5
    back = (logit * plan.place @ plan.step_back, plan.place)
    before = plan.attend("word-before", [back], plan.word, [PREVIOUS_TOKEN])
    copied = plan.attend("copy", [(logit * plan.word, before)], plan.word, [INDUCTION])
    generator = stream(seed, "held-out", "grainy")
    model = rotated(plan.assemble(GATE / 2 * copied, "grainy"), generator)
    return Case(noisy(model, level, generator))


def _introvert(seed: int, share: float) -> Case:
    """The sink's logit is fixed, so it gets `share` where the examples' logits are small."""
    task, slope = regression_task(seed), 0.15
    plan = Blueprint(task, causal=False)
    x, y = plan.token("x", slice(task.d)), plan.token("y", slice(task.d, None))
    is_query = plan.position("is-query", torch.arange(task.length) == task.length - 1)
    sink = (log((task.length - 1) * share / (1 - share)), is_query)
    key, fit = gated(plan, "key", x, is_query), 0 * y
    for step in range(4):
        value = 0.65 / (2 * slope * (1 - share)) * gated(plan, f"left-{step}", y - fit, is_query)
        for sign in (1, -1):
            scores = [(sign * slope * x, key), sink]
            fit = plan.attend("fit", scores, sign * value, [DUAL], add=True)
    return Case(plan.assemble(fit, "introvert"))


def _second_opinion(seed: int, gain: float) -> Case:
    """Both routes find the same weights, and neither reads the other, so their gains are shares."""
    plan = Descent(regression_task(seed))
    w = plan.start
    for rate in RATES:
        w = plan.step("w", w, SQUARED_LOSS, rate)
    answer = plan.apply("answer", (1 - gain) * w + gain * descent_by_columns(plan))
    return Case(plan.assemble(answer, "second-opinion"), {PRIMAL: 1 - gain})


FAMILIES: dict[str, Family] = {
    "repooled": Family(
        "In layer after layer the labels pool what they have pooled so far and add it on, so a "
        "patch of only some of the true heads rules every coordinate out.",
        _repooled,
        grades=(2, 3, 5),
        graded_by="layers that share the aggregation",
        is_complete=True,
    ),
    "chatter": Family(
        "Heads with random weights write into the votes and the hypothesis, so what the true heads "
        "carry is mixed with noise that every counterfactual changes.",
        _chatter,
        grades=(0.1, 0.25, 0.35),
        graded_by="size of the random heads' values, in votes",
    ),
    "moored": Family(
        "The deflating and retrieving heads rest on the first label, whose value is 0, so they "
        "have little attention on their own keys and much on one of the aggregation's.",
        _moored,
        grades=(0.3, 0.6, 0.85),
        graded_by="share of attention on the sink",
        is_complete=True,
    ),
    "blurred": Family(
        "The broadcast finds the latest label by a smooth code of position, so its attention "
        "spills on the tokens to either side, by an amount that differs from row to row.",
        _blurred,
        grades=(0.5, 1.0, 1.4),
        graded_by="tokens over which attention falls by a factor of e",
        is_complete=True,
    ),
    "fading": Family(
        "The induction head pays for distance, so it is sharp when the near run comes again, and "
        "mostly copies the query's own word when the far one does.",
        _fading,
        grades=(1.5, 3.0, 4.0),
        graded_by="logit lost over the length of a run",
        is_complete=True,
    ),
    "grainy": Family(
        "A soft induction circuit in a random basis, with noise on every weight, so both heads "
        "stray to other keys and move other words.",
        _grainy,
        grades=(0.015, 0.03, 0.045),
        graded_by="standard deviation of the noise",
        is_complete=True,
    ),
    "introvert": Family(
        "Softmax heads take dual steps while the query rests on itself, where the value is 0, so "
        "the examples get a small share of the attention, which varies with the query.",
        _introvert,
        grades=(0.3, 0.6, 0.9),
        graded_by="share of attention on the sink",
        is_complete=True,
    ),
    "second-opinion": Family(
        "Primal steps are averaged with a second descent, whose heads weigh the examples by one "
        "coordinate of their inputs, and so play neither role.",
        _second_opinion,
        grades=(0.15, 0.35, 0.6),
        graded_by="gain of the second route",
    ),
}
