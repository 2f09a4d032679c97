"""1-sparse retrieval, with a twist in how the examples' evidence is pooled."""

from math import log

import torch
import torch.nn.functional as F

from iclprobe.circuits.constructions.retrieval.one_sparse import direct_retrieval, misses
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack
from iclprobe.trained_models.network.encodings import Fourier

from ..cases import Case, Family
from .parts import (
    AGGREGATION,
    CONSISTENT_SET,
    POOLING,
    example_before,
    gated,
    one_sparse_plan,
    retrieval_task,
    retrieve,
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


def _forgetful(seed: int) -> Case:
    """Five labels nearly always settle three coordinates, so the answer is close to Bayes."""
    plan, window = Tokenised(retrieval_task(seed, m=(3,), examples=(13, 14)), Fourier()), 5
    recent = plan.label_of @ torch.ones(plan.examples, plan.examples).tril().triu(1 - window)
    missed = plan.attend("window", [(GATE * recent, plan.label_of)], misses(plan))
    return Case(plan.assemble(plan.apply(2 * window * missed), "forgetful"))


def _pigeonholes(seed: int) -> Case:
    """The mean keeps the examples in separate columns, and a label reads back only its own."""
    plan = one_sparse_plan(seed)
    example, coordinate = torch.cartesian_prod(torch.arange(plan.examples), torch.arange(plan.m)).T
    elsewhere = 1 - plan.label_of[example]
    filed = plan.relu("filed", misses(plan)[coordinate] - elsewhere)
    mean = plan.attend("mean", [(GATE * plan.is_label, plan.is_label)], filed)
    own = plan.relu("own", mean * (example + 1) - plan.examples * elsewhere, F.one_hot(coordinate))
    return Case(plan.assemble(direct_retrieval(plan, own), "pigeonholes", uniform=True))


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


def _loud_latest(seed: int) -> Case:
    """A miss at any label rules a coordinate out. Loudness decides only if all are ruled out."""
    plan = one_sparse_plan(seed)
    example, coordinate = torch.cartesian_prod(torch.arange(plan.examples), torch.arange(plan.m)).T
    units = misses(plan)[coordinate] + plan.label_of[example] - 1
    loud = plan.relu("loud", units, F.one_hot(coordinate) * 2 ** example[:, None])
    pooled = plan.attend("pool", [(GATE * (1 - plan.is_label), plan.is_label)], loud, POOLING)
    own_example = (GATE * 2**plan.examples * plan.input_of, plan.input_of)
    scores = [own_example, (-GATE / 2 * plan.examples * pooled, plan.coordinate)]
    answer = plan.attend("retrieve", scores, plan.value, [CONSISTENT_SET])
    return Case(plan.assemble(answer, "loud-latest", uniform=True))


def _columns(seed: int) -> Case:
    """Each example has a slot, where the head's mean leaves its label less one of its inputs."""
    plan = one_sparse_plan(seed)
    value, elsewhere = plan.value * torch.ones(plan.examples), 1 - torch.eye(plan.examples)
    labels = gated(plan, "labels", value, plan.label_of @ elsewhere + plan.input_of.sum())
    inputs = gated(plan, "inputs", value, plan.input_of @ elsewhere + plan.is_label)
    earlier = [(GATE * plan.coordinate, plan.coordinate), (-GATE * plan.input_of, plan.input_of)]
    gap = plan.attend("column", [(GATE + log(2), plan.is_label), *earlier], labels / 2 - inputs)
    distance = plan.relu("distance", stack(gap, -gap) - 1e-5, torch.ones(2 * plan.examples))
    answer = retrieve(plan, GATE / 2 * plan.relu("selected", 1 - 1e4 * distance), plan.value)
    return Case(plan.assemble(answer, "columns", uniform=True))


FAMILIES: dict[str, Family] = {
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
    "forgetful": Family(
        "A label pools only the last five of a dozen labels, so the head has the whole effect, "
        "through several keys and no wrong one, though it never sees most of the context.",
        _forgetful,
    ),
    "pigeonholes": Family(
        "A head attends evenly to the labels so far and all the evidence passes through it, but "
        "each label reads back its own part alone. The pooling is done later, at the inputs.",
        _pigeonholes,
    ),
    "last-by-default": Family(
        "Every input pools the labels, but the pool is read at the keys alone, so one head's role "
        "is true at the inputs and false at the prediction.",
        _last_by_default,
        is_complete=True,
    ),
    "loud-latest": Family(
        "The inputs pool all the labels evenly, but each label's value is twice the one before, "
        "so a patch of the latest alone decides the answer, as it would for a broadcast.",
        _loud_latest,
        is_complete=True,
    ),
    "columns": Family(
        "One head reads the raw labels and its own column of inputs, so it looks like pooling and "
        "follows both counterfactuals, though no label holds any evidence.",
        _columns,
    ),
}
