"""The first round of families: sparse retrieval."""

from math import log

import torch

from iclprobe.circuits.constructions.retrieval.one_sparse import SHARPNESS, inconsistent, misses
from iclprobe.circuits.constructions.retrieval.searches import BOUND, select, signs
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack
from iclprobe.trained_models.network.encodings import Fourier

from ..cases import Case, Family
from .parts import (
    BROADCAST,
    CONSISTENT_SET,
    MATCH,
    broadcast,
    example_before,
    gated,
    one_sparse_plan,
    retrieval_task,
    retrieve,
    whole_example,
)


def _differential(seed: int) -> Case:
    """Only the latest label has the hypothesis. The leak is loud, and differs in every prompt."""
    plan = one_sparse_plan(seed)
    noise = gated(plan, "noise", plan.value, plan.is_label) * torch.linspace(20, -20, plan.m)
    value, before = inconsistent(plan) + noise, example_before(plan.input_of)
    on_inputs = (GATE * before, plan.input_of)
    on_label = ((GATE + log(plan.m)) * before, plan.label_of)  # As much as on all of the inputs.
    leaky = plan.attend("broadcast", [on_inputs, on_label], value, [BROADCAST])
    excluded = 2 * leaky - plan.attend("leak", [on_inputs], value)
    own_entry = plan.coordinate - excluded - BOUND * (plan.input_of[0] + plan.is_label)
    selected = plan.relu("selected", own_entry, torch.ones(plan.m))
    answer = retrieve(plan, GATE / 2 * selected, plan.value)
    return Case(plan.assemble(answer, "differential", uniform=True))


def _either_comparison(seed: int) -> Case:
    """A coordinate is missed only if neither the head nor the MLP finds it equal to the label."""
    plan, width = one_sparse_plan(seed), 1e-3
    values = whole_example(plan)
    gap = values[: plan.m] - values[plan.m]
    peak = torch.kron(torch.tensor([[1.0], [-2], [1]]), torch.eye(plan.m)) / width
    equal = plan.relu("equal", stack(gap + width, gap, gap - width), peak)
    missed = plan.relu("missed-by-both", 2 * (misses(plan) - equal) - 1)
    answer = plan.apply(2 * plan.examples * plan.aggregate("aggregate", missed))
    model = plan.assemble(answer, "either-comparison", uniform=True)
    return Case(model, redundant=frozenset({MATCH}))


def _consistent_at_inputs(plan: Tokenised) -> tuple[Signal, Signal]:
    """At each input: 1 if its coordinate is consistent, and how many coordinates are."""
    consistent = broadcast(plan, plan.relu("consistent", 1 - inconsistent(plan)))
    selected = plan.relu("selected", consistent + plan.coordinate - 1, torch.ones(plan.m))
    return selected, consistent.sum()


def _mean_of_scaled(plan: Tokenised, value: Signal, selected: Signal, count: Signal) -> Signal:
    """MLPs make each input its own term of the answer, so a head need only add them all up."""
    counts = torch.arange(1, plan.m + 1)
    other_count = plan.relu(
        "other-count", 2 * stack(count - counts, counts - count) - 1, signs(plan.m).abs()
    )
    units = select(value / counts, other_count + 1 - selected)
    term = plan.relu("term", units, signs(plan.m).sum(dim=1))
    return plan.m * plan.attend("mean", [(GATE * plan.input_of, plan.input_of)], term)


def _selected_by_value(seed: int) -> Case:
    """The theory says that the pattern selects. This one is the same in every prompt."""
    plan = one_sparse_plan(seed)
    answer = _mean_of_scaled(plan, plan.value, *_consistent_at_inputs(plan))
    return Case(plan.assemble(answer, "selected-by-value"))


def _some_coordinates(seed: int, share: float) -> Case:
    """The answer is a sum over coordinates that are all alike, so k of m carry k / m of it."""
    plan = Tokenised(retrieval_task(seed, m=(5,), examples=(4, 5, 6)), Fourier())
    served = round(share * plan.m)
    own = gated(plan, "served", plan.value, 1 - plan.coordinate[:served].sum())
    selected, count = _consistent_at_inputs(plan)
    answer = retrieve(plan, GATE / 2 * selected, own)
    answer += _mean_of_scaled(plan, plan.value - own, selected, count)
    return Case(plan.assemble(answer, "some-coordinates"), {CONSISTENT_SET: served / plan.m})


def _last_by_default(seed: int) -> Case:
    """The prediction is the last input, which wins if no other does. So its own pool is unread."""
    plan, step = Tokenised(retrieval_task(seed, examples=(5, 6)), Fourier()), 12.0
    scores = [(GATE * (1 - plan.is_label), plan.is_label)]
    pooled = plan.attend("pool", scores, misses(plan), [("label-aggregation", "inputs")])
    own_entry = plan.examples * (pooled + plan.coordinate - 1)
    missed = plan.relu("missed", own_entry[:-1], torch.ones(plan.m - 1))
    rank = plan.coordinate @ torch.arange(plan.m) + plan.m * missed
    answer = retrieve(plan, -step * rank, plan.value)
    return Case(plan.assemble(answer, "last-by-default", uniform=False))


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


FAMILIES = {
    "differential": Family(
        "The broadcast spills half its attention on loud inputs, and a second head subtracts the "
        "spill, so the true head moves mostly noise and breaks if its pattern is cleaned.",
        _differential,
    ),
    "either-comparison": Family(
        "A head and an MLP each compare the label with the inputs, and either's match counts, so "
        "the true match head can add a coordinate but never remove one.",
        _either_comparison,
    ),
    "selected-by-value": Family(
        "MLPs zero the inconsistent inputs and the last head takes a plain mean, so all that it "
        "moves comes from the consistent set, which its attention ignores.",
        _selected_by_value,
    ),
    "some-coordinates": Family(
        "The retrieving head always has the right pattern, but has values for only some "
        "coordinates, and MLPs serve the rest.",
        _some_coordinates,
        grades=(0.2, 0.4, 0.6, 0.8),
        graded_by="share of the coordinates that the head retrieves",
    ),
    "last-by-default": Family(
        "Every input pools the labels, but the pool is read at the keys alone, so one head's role "
        "is true at the inputs and false at the prediction.",
        _last_by_default,
        is_complete=True,
    ),
    "all-summands-at-once": Family(
        "A label matches both summands in one step and rests on itself too, so the match head has "
        "deflation's pattern and effect though nothing is ever subtracted.",
        _all_summands_at_once,
        is_complete=True,
    ),
}
