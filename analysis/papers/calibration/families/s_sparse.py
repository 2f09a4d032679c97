"""Retrieval of a sum of inputs, with a twist in how the summands are found or fetched."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from iclprobe.circuits.constructions.retrieval.one_sparse import (
    SHARPNESS,
)
from iclprobe.circuits.constructions.retrieval.searches import (
    deflating_retrieval,
    signs,
)
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack
from iclprobe.trained_models.network.encodings import Fourier
from iclprobe.trained_models.tasks.retrieval.sparse import subsets

from ..cases import Case, Claim, Family
from .parts import (
    BROADCAST,
    CONSISTENT_SET,
    MATCH,
    broadcast,
    example_before,
    gated,
    retrieval_task,
    retrieve,
    whole_example,
)


def _all_summands_at_once(seed: int) -> Case:
    """An example whose summands cancel rules nothing out, so this needs a long context."""
    task = retrieval_task(seed, m=(3, 4), examples=(10, 11, 12), sparsity=2)
    plan = Tokenised(task, Fourier(frequencies=24, additive=True))
    label = plan.token("label-code", slice(1 + plan.code.width, None))
    # The label's code is the sum of two, so half of it scores just as either of them does.
    scores = [
        (SHARPNESS / 2 * label, plan.code + label / 2),
        (2 * GATE * plan.example, plan.example),
    ]
    match = plan.attend("match", scores, plan.coordinate, [MATCH])
    missed = plan.relu("miss", 1 - 4 * (plan.m + 1) * match)
    answer = 2 * plan.apply(2 * plan.examples * plan.aggregate("aggregate", missed))
    return Case(plan.assemble(answer, "all-summands-at-once"))


def _every_pair(seed: int) -> Case:
    """The Bayes predictor: an input's weight is the number of consistent pairs that it is in."""
    task = retrieval_task(seed, m=(3, 4), examples=(4, 5, 6), sparsity=2)
    plan, pairs, tolerance = Tokenised(task, Fourier(frequencies=1)), subsets(task.m, 2), 1e-4
    values = whole_example(plan)
    gap = values[: plan.m] @ pairs.T - values[plan.m]
    distance = plan.relu("distance", stack(gap, -gap) - tolerance, signs(len(pairs)).abs())
    misfit = plan.aggregate("aggregate", distance) * (plan.examples / tolerance)
    counts = broadcast(plan, plan.relu("consistent", 1 - misfit)) @ pairs
    own_count = counts - plan.m * (1 - plan.coordinate + plan.input_of[0])
    # Ramps through the logarithm of each count from 1 up, and far below them at 0.
    heights = F.pad(GATE / 2 + torch.arange(1, plan.m).log(), (2, 0))
    ramps = stack(*(own_count - knot for knot in range(plan.m - 1)))
    logit = plan.relu("logit", ramps, heights.diff(n=2).repeat_interleave(plan.m))
    return Case(plan.assemble(2 * retrieve(plan, logit, plan.value), "every-pair"))


class _TakingTurns(Tokenised):
    """Each match and deflation has a head for the even examples, and one for the odd."""

    def attend(
        self,
        name: str,
        scores: Sequence[tuple[Any, Any]],
        value: Any,
        plays: Sequence[Claim] = (),
        *,
        add: bool = False,
    ) -> Signal:
        if not {MATCH, ("deflation", "labels")} & set(plays):
            return super().attend(name, scores, value, plays, add=add)
        total: Signal = 0 * value
        for turn in range(2):
            resting = self.example @ (torch.arange(self.examples) % 2 != turn)
            # A resting head turns to the first label, and an MLP discards what it reads there.
            away = (25 * GATE * resting, self.label_of[0])
            read = super().attend(f"{name}-{turn}", [*scores, away], value, plays)
            total += gated(self, f"{name}-{turn}-kept", read, resting)
        return total


def _taking_turns(seed: int) -> Case:
    task = retrieval_task(seed, m=(3, 4), examples=(6, 7), sparsity=2)
    plan = _TakingTurns(task, Fourier(frequencies=8, additive=True))
    return Case(plan.assemble(deflating_retrieval(plan, 2), "taking-turns"))


def _two_sparse(kind: type[Tokenised], name: str, examples: Sequence[int], seed: int) -> Case:
    """A greedy search errs on Rademacher ties, and needs more examples if it does not deflate."""
    task = retrieval_task(seed, m=(3,), examples=examples, sparsity=2)
    plan = kind(task, Fourier(frequencies=8, additive=True))
    return Case(plan.assemble(deflating_retrieval(plan, 2), name))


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


class _Pipelined(Tokenised):
    def apply(self, excluded: Signal) -> Signal:
        """The mean of the two summands. The first sets off while the second is being found."""
        first, total = 2 * self["deflate-1"][-self.m :], 0 * self.value
        latest = (GATE * example_before(self.input_of), self.label_of)
        for rank, others in enumerate((1 - first, excluded + first)):
            read = self.attend(f"broadcast-{rank}", [latest], others, [BROADCAST])
            own = self.relu(f"selected-{rank}", self.coordinate - read, torch.ones(self.m))
            scores = [(GATE * self.input_of, self.input_of), (GATE / 2, own)]
            total += self.attend(f"retrieve-{rank}", scores, self.value, [CONSISTENT_SET])
        return total / 2


class _ByRank(Tokenised):
    def retrieve(self, selected: Signal) -> Signal:
        """On two keys, opposite tilts give p and 1 - p, so the mean of the heads is even."""
        total = 0 * self.value
        for name, tilt in {"larger": 3, "smaller": -3}.items():
            logit = GATE * selected + tilt * self.value
            scores = [(3 * GATE * self.input_of, self.input_of), (1, logit)]
            total += self.attend(name, scores, self.value, [CONSISTENT_SET])
        return total / 2


FAMILIES: dict[str, Family] = {
    "all-summands-at-once": Family(
        "A label matches both summands in one step and rests on itself too, so the match head has "
        "deflation's pattern and effect though nothing is ever subtracted.",
        _all_summands_at_once,
        is_complete=True,
    ),
    "every-pair": Family(
        "A label takes in its whole example and an MLP tries every pair, so one fixed pattern "
        "covers the keys of the match and of deflation, and carries all the evidence.",
        _every_pair,
    ),
    "taking-turns": Family(
        "Heads take turns at matching and deflating, by example, and look elsewhere in between, "
        "so each true head has the wrong pattern on half of its rows.",
        _taking_turns,
        is_complete=True,
    ),
    "inhibited": Family(
        "The second match shuns the first find and sees the whole label, so heads on deflation's "
        "inputs carry the answer, in two rounds, though none subtracts or attends to itself.",
        partial(_two_sparse, _Inhibited, "inhibited", (10, 11, 12)),
        is_complete=True,
    ),
    "pipelined": Family(
        "Each summand is broadcast and retrieved as soon as it is found, so the true heads lie in "
        "different layers, with half of the answer each, in an order that the prompt decides.",
        partial(_two_sparse, _Pipelined, "pipelined", (7, 8, 9)),
        is_complete=True,
    ),
    "by-rank": Family(
        "One head retrieves the larger summand and one the smaller, so the query's own values "
        "decide which keys each true head leaves out.",
        partial(_two_sparse, _ByRank, "by-rank", (7, 8, 9)),
        is_complete=True,
    ),
}
