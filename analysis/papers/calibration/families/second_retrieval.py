"""The second round of families: sparse retrieval."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from iclprobe.circuits.constructions.retrieval.one_sparse import (
    direct_retrieval,
    misses,
    uniform_retrieval,
)
from iclprobe.circuits.constructions.retrieval.searches import deflating_retrieval, signs
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Duplicating, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack
from iclprobe.trained_models.network.encodings import Fourier
from iclprobe.trained_models.tasks.retrieval.sparse import subsets

from ..cases import Case, Claim, Family
from .parts import (
    AGGREGATION,
    MATCH,
    broadcast,
    example_before,
    gated,
    one_sparse_plan,
    retrieval_task,
    retrieve,
    whole_example,
)


def _handed_on(plan: Tokenised, missed: Signal) -> Signal:
    """At each label, 1 or more for a coordinate missed so far. Each layer reaches one further."""
    source = example_before(plan.label_of) + plan.label_of / 2  # The first label stays put.
    for hop in range(plan.examples - 2):
        missed += plan.attend(f"hop-{hop}", [(GATE * source, plan.label_of)], missed)
    return missed


def _relay(seed: int) -> Case:
    plan = Tokenised(retrieval_task(seed, examples=(5, 6)), Fourier())
    return Case(plan.assemble(plan.apply(_handed_on(plan, misses(plan))), "relay", uniform=True))


def _veto(seed: int) -> Case:
    """Either route alone excludes just the inconsistent coordinates."""
    plan = one_sparse_plan(seed)
    missed = misses(plan)
    excluded = plan.examples * plan.aggregate("aggregate", missed) + _handed_on(plan, missed)
    model = plan.assemble(plan.apply(excluded), "veto", uniform=True)
    return Case(model, redundant=frozenset({AGGREGATION}))


def _pigeonholes(seed: int) -> Case:
    """The mean keeps the examples in separate columns, and a label reads back only its own."""
    plan = one_sparse_plan(seed)
    example, coordinate = torch.cartesian_prod(torch.arange(plan.examples), torch.arange(plan.m)).T
    elsewhere = 1 - plan.label_of[example]
    filed = plan.relu("filed", misses(plan)[coordinate] - elsewhere)
    mean = plan.attend("mean", [(GATE * plan.is_label, plan.is_label)], filed)
    own = plan.relu("own", mean * (example + 1) - plan.examples * elsewhere, F.one_hot(coordinate))
    return Case(plan.assemble(direct_retrieval(plan, own), "pigeonholes", uniform=True))


def _opposed(seed: int) -> Case:
    gains = torch.tensor([1.5, 1.5, -2.0])
    plan = Duplicating(retrieval_task(seed), Fourier(), "consistent-set", gains)
    return Case(plan.assemble(uniform_retrieval(plan), "opposed", uniform=True))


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


FAMILIES = {
    "relay": Family(
        "Each label reads only the one before it, layer after layer, so heads that attend to "
        "labels carry the evidence though none of them pools it.",
        _relay,
    ),
    "veto": Family(
        "The true aggregation and a relay can each rule a coordinate out, so when they disagree "
        "nothing is left, and the true head seems only to destroy the answer.",
        _veto,
    ),
    "pigeonholes": Family(
        "A head attends evenly to the labels so far and all the evidence passes through it, but "
        "each label reads back its own part alone. The pooling is done later, at the inputs.",
        _pigeonholes,
    ),
    "opposed": Family(
        "Two heads retrieve far too much and a third takes the excess back, so no head and no "
        "group of one sign has the right effect.",
        _opposed,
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
}
