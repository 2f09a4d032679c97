"""1-sparse retrieval, with a twist in how the hypothesis reaches the inputs."""

from math import log

import torch

from iclprobe.circuits.constructions.retrieval.one_sparse import inconsistent, misses
from iclprobe.circuits.constructions.retrieval.searches import BOUND
from iclprobe.circuits.constructions.retrieval.tokenised import GATE
from iclprobe.circuits.constructions.signals import stack

from ..cases import Case, Family
from .parts import (
    BROADCAST,
    CONSISTENT_SET,
    POOLING,
    example_before,
    gated,
    one_sparse_plan,
    retrieve,
    retrieve_remaining,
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


def _common_mode(seed: int) -> Case:
    plan = one_sparse_plan(seed)
    shifted = plan.broadcast(inconsistent(plan) + 2 * plan.value)
    latest = (GATE * example_before(plan.input_of), plan.label_of)
    excluded = shifted - 2 * plan.attend("level", [latest], plan.value)
    return Case(plan.assemble(plan.retrieve(plan.selected(excluded)), "common-mode", uniform=True))


def _cargo(seed: int, share: float) -> Case:
    plan = one_sparse_plan(seed)
    is_first = plan.position("is-first", torch.arange(plan.task.length) == 0)
    excluded = plan.relu("at-labels", inconsistent(plan) - BOUND * (1 - plan.is_label))
    latest = (GATE * example_before(plan.input_of), plan.label_of)
    sink = (GATE + log(share / (1 - share)), is_first)
    read = plan.attend("broadcast", [latest, sink], stack(excluded, 10 * plan.value), [BROADCAST])
    answer = plan.retrieve(plan.selected(read[: plan.m] / (1 - share)))
    return Case(plan.assemble(answer, "cargo", uniform=True))


def _two_jobs(seed: int) -> Case:
    plan = one_sparse_plan(seed)
    # The first example has no label to share its attention with, so it offers half as much.
    closed = stack(plan.is_label + plan.input_of[0], 1 - plan.input_of[0])
    own = gated(plan, "own", stack(2 * plan.value, plan.value), closed).sum()
    itself = stack(plan.input_of, plan.coordinate)
    latest = (2 * GATE * example_before(plan.input_of), plan.label_of)
    value = stack(inconsistent(plan), own)
    read = plan.attend("broadcast", [(GATE * itself, itself), latest], value, [BROADCAST])
    answer = retrieve_remaining(plan, read[: plan.m], read[plan.m])
    return Case(plan.assemble(answer, "two-jobs", uniform=True))


def _asked(seed: int) -> Case:
    """The latest label outbids an input's own key just where it excludes that coordinate."""
    plan = one_sparse_plan(seed)
    excluded = plan.is_label - plan.relu("consistent", plan.is_label - inconsistent(plan))
    itself = stack(plan.input_of, plan.coordinate)
    latest = (2 * GATE * example_before(plan.input_of), plan.label_of)
    scores = [latest, (GATE * plan.coordinate, excluded), (1.25 * GATE * itself, itself)]
    is_out = plan.attend("broadcast", scores, plan.is_label, [BROADCAST])
    answer = retrieve(plan, -GATE / 2 * is_out, plan.value)
    return Case(plan.assemble(answer, "asked", uniform=True))


def _wiped(seed: int) -> Case:
    """The wipe takes off whatever the broadcast wrote, so no change to that reaches the answer."""
    plan = one_sparse_plan(seed)
    missed, itself = misses(plan), stack(plan.example, plan.coordinate, plan.is_label)
    so_far = plan.attend("so-far", [(GATE, plan.is_label)], missed)
    latest = (GATE * example_before(plan.input_of), plan.label_of)
    draft = plan.attend("held", [latest], so_far, add=True)
    plan.attend("held", [(GATE * itself, itself)], -draft, add=True)
    earlier = (GATE * plan.input_of.sum(), plan.is_label)
    held = plan.attend("held", [earlier], missed, POOLING, add=True)
    penalty = GATE / 2 * plan.examples
    scores = [(2 * penalty * plan.input_of, plan.input_of), (-penalty * held, plan.coordinate)]
    answer = plan.attend("retrieve", scores, plan.value, [CONSISTENT_SET])
    return Case(plan.assemble(answer, "wiped", uniform=True))


FAMILIES: dict[str, Family] = {
    "differential": Family(
        "The broadcast spills half its attention on loud inputs, and a second head subtracts the "
        "spill, so the true head moves mostly noise and breaks if its pattern is cleaned.",
        _differential,
    ),
    "common-mode": Family(
        "The raw label leaks into the broadcast, and a second head with its pattern takes that "
        "off, so a head with no hypothesis makes the true head's patch work better.",
        _common_mode,
    ),
    "cargo": Family(
        "The broadcast rests on a sink whose value is large and differs in every prompt, but is "
        "written where nothing reads it.",
        _cargo,
        grades=(0.3, 0.6, 0.85),
        graded_by="share of attention on the sink",
        is_complete=True,
    ),
    "two-jobs": Family(
        "The broadcast spends half its attention on passing each input's own value along, so the "
        "true head is needed at other keys too, and breaks if it is given the predicted pattern.",
        _two_jobs,
    ),
    "asked": Family(
        "An input attends to the latest label only if that excludes it, so the hypothesis comes "
        "through the label's key, and the true head's values are constants.",
        _asked,
        is_complete=True,
    ),
    "wiped": Family(
        "The paper's aggregation and broadcast write the hypothesis just where the retrieving "
        "head reads it, but a later head wipes it first, as heads that free memory do.",
        _wiped,
    ),
}
