"""1-sparse retrieval, with a twist in how the consistent inputs are fetched."""

import torch

from iclprobe.circuits.constructions.retrieval.one_sparse import inconsistent, uniform_retrieval
from iclprobe.circuits.constructions.retrieval.searches import select, signs
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Duplicating, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack
from iclprobe.trained_models.network.encodings import Fourier

from ..cases import Case, Family
from .parts import (
    CONSISTENT_SET,
    broadcast,
    gated,
    one_sparse_plan,
    retrieval_task,
    retrieve,
    retrieve_remaining,
)


def _mean_of_scaled(plan: Tokenised, value: Signal, selected: Signal, count: Signal) -> Signal:
    """MLPs make each input its own term of the answer, so a head need only add them all up."""
    counts = torch.arange(1, plan.m + 1)
    other_count = plan.relu(
        "other-count", 2 * stack(count - counts, counts - count) - 1, signs(plan.m).abs()
    )
    units = select(value / counts, other_count + 1 - selected)
    term = plan.relu("term", units, signs(plan.m).sum(dim=1))
    return plan.m * plan.attend("mean", [(GATE * plan.input_of, plan.input_of)], term)


def _consistent_at_inputs(plan: Tokenised) -> tuple[Signal, Signal]:
    """At each input: 1 if its coordinate is consistent, and how many coordinates are."""
    consistent = broadcast(plan, plan.relu("consistent", 1 - inconsistent(plan)))
    selected = plan.relu("selected", consistent + plan.coordinate - 1, torch.ones(plan.m))
    return selected, consistent.sum()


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


def _opposed(seed: int) -> Case:
    gains = torch.tensor([1.5, 1.5, -2.0])
    plan = Duplicating(retrieval_task(seed), Fourier(), "consistent-set", gains)
    return Case(plan.assemble(uniform_retrieval(plan), "opposed", uniform=True))


def _in_series(seed: int) -> Case:
    plan = one_sparse_plan(seed)
    found = retrieve_remaining(plan, broadcast(plan, inconsistent(plan)), plan.coordinate)
    scores = [(GATE * plan.input_of, plan.input_of), (GATE / 2 * plan.m * found, plan.coordinate)]
    answer = plan.attend("fetch", scores, plan.value, [CONSISTENT_SET])
    return Case(plan.assemble(answer, "in-series", uniform=True))


FAMILIES: dict[str, Family] = {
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
    "opposed": Family(
        "Two heads retrieve far too much and a third takes the excess back, so no head and no "
        "group of one sign has the right effect.",
        _opposed,
        is_complete=True,
    ),
    "in-series": Family(
        "One head finds the consistent inputs and a second follows it there to fetch them, so "
        "each has the whole effect, and the first moves no input's value.",
        _in_series,
        is_complete=True,
    ),
}
