"""1-sparse retrieval, with a twist in how a label finds the inputs that equal it."""

import torch
import torch.nn.functional as F

from iclprobe.circuits.constructions.retrieval.one_sparse import SHARPNESS, misses
from iclprobe.circuits.constructions.retrieval.tokenised import GATE
from iclprobe.circuits.constructions.signals import stack

from ..cases import Case, Family
from .parts import MATCH, one_sparse_plan, whole_example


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


def _one_late(seed: int) -> Case:
    """A key stands for the coordinate before it, even where its own input equals the label too."""
    plan = one_sparse_plan(seed)
    place = plan.position("place", torch.eye(plan.task.length))
    before = plan.attend("code-before", [(GATE * place[1:], place[:-1])], plan.code)
    own_example = [(GATE * plan.example, plan.example), (-2 * GATE, plan.coordinate[0])]
    scores = [(SHARPNESS * plan.code, before), *own_example]
    match = plan.attend("match", scores, stack(plan.coordinate[1:], plan.is_label))
    missed = plan.relu("miss", 1 - 2 * (plan.m + 1) * match)
    answer = plan.apply(2 * plan.examples * plan.aggregate("aggregate", missed))
    return Case(plan.assemble(answer, "one-late", uniform=True))


def _unmasked(seed: int) -> Case:
    plan = one_sparse_plan(seed)
    place = plan.position("place", torch.eye(plan.task.length))
    scores = [(SHARPNESS * plan.code, plan.code), (-2 * GATE, plan.is_label)]
    match = plan.attend("match", scores, place, [MATCH])
    example, coordinate = torch.cartesian_prod(torch.arange(plan.examples), torch.arange(plan.m)).T
    weight = match[example * (plan.m + 1) + coordinate]  # A match has over 1 / length.
    units = plan.label_of[example] - 2 * plan.task.length * weight
    missed = plan.relu("miss", units, F.one_hot(coordinate))
    answer = plan.apply(2 * plan.examples * plan.aggregate("aggregate", missed))
    return Case(plan.assemble(answer, "unmasked", uniform=True))


FAMILIES: dict[str, Family] = {
    "either-comparison": Family(
        "A head and an MLP each compare the label with the inputs, and either's match counts, so "
        "the true match head can add a coordinate but never remove one.",
        _either_comparison,
    ),
    "one-late": Family(
        "A label attends to the token after each input that equals it, as an induction head "
        "would, so it has the match's whole effect, and many of its keys where inputs tie.",
        _one_late,
    ),
    "unmasked": Family(
        "A label attends to every input so far that equals it, and an MLP keeps those of its own "
        "example, so where inputs tie the true head is mostly on other keys.",
        _unmasked,
        is_complete=True,
    ),
}
