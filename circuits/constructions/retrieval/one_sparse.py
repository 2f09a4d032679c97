"""One-sparse retrieval by match, aggregate, broadcast and retrieve (App. D), and by its rivals."""

import torch

from ..signals import Signal, stack
from .searches import select, signs
from .tokenised import GATE, Tokenised

SHARPNESS = 40.0
"""The logit of a perfect match. Codes with an inner product above about 0.95 count as equal."""


def misses(plan: Tokenised) -> Signal:
    """At each label: 0 for the coordinates whose input equals it, and 1 for the others.

    The label shares its attention evenly with those inputs (Lemma 1), so each gets at least
    1 / (m + 1), and the MLP thresholds at half of that.
    """
    scores = [
        (SHARPNESS * plan.code, plan.code),
        (GATE * plan.example, plan.example),
        (GATE * plan.coordinate, plan.coordinate),  # An input attends to itself alone.
    ]
    match = plan.attend("match", scores, plan.coordinate, plays=[("label-match", "labels")])
    return plan.relu("miss", 1 - 2 * (plan.m + 1) * match)


def inconsistent(plan: Tokenised) -> Signal:
    """At each label: 0 for the coordinates that have matched so far, and 2 or more for the rest."""
    return 2 * plan.examples * plan.aggregate("aggregate", misses(plan))


def all_but_first(consistent: Signal) -> Signal:
    """From zeros and ones: 0 at the first one, and 1 or more elsewhere."""
    return 1 - consistent + consistent @ torch.ones(consistent.width, consistent.width).triu(1)


def uniform_retrieval(plan: Tokenised) -> Signal:
    """The mean of the consistent inputs, which is the Bayes prediction."""
    return plan.apply(inconsistent(plan))


def argmax_retrieval(plan: Tokenised) -> Signal:
    """Equation 12, with ties going to the lowest coordinate."""
    return plan.apply(all_but_first(plan.relu("consistent", 1 - inconsistent(plan))))


TOLERANCE = 1e-4
"""An input this far from its label rules its coordinate out."""


def stay(plan: Tokenised, name: str, value: Signal) -> Signal:
    """A head by which every token attends to itself alone, and so copies `value`."""
    slot = stack(plan.coordinate, plan.is_label)
    return plan.attend(name, [(GATE * plan.example, plan.example), (GATE * slot, slot)], value)


def direct_retrieval(plan: Tokenised, evidence: Signal | None = None) -> Signal:
    """Figure 3's circuit: the inputs average the earlier labels' misses, with no broadcast.

    Labels attend to no other label. The prediction turns its own average into the last query.
    """
    pooled = plan.attend(
        "aggregate",
        [(GATE * (1 - plan.is_label), plan.is_label)],
        misses(plan) if evidence is None else evidence,
        plays=[("label-aggregation", "inputs"), ("label-aggregation", "prediction")],
    )
    # With no label yet, the prediction averages its example's inputs, which miss all alike.
    penalty = GATE / 2 * plan.examples
    scores = [
        ((GATE + penalty) * plan.input_of, plan.input_of),
        (-penalty * pooled, plan.coordinate),
    ]
    return plan.attend("retrieve", scores, plan.value, plays=[("consistent-set", "prediction")])


def column_retrieval(plan: Tokenised) -> Signal:
    """No token holds a match: each input fetches its column's earlier inputs, and their labels.

    Two heads for each distance back write the gap between them, and an MLP adds up its sizes.
    """
    gaps = []
    for back in range(1, plan.examples):
        earlier = GATE * plan.input_of @ torch.ones(plan.examples - back).diag(-back)
        column = [(earlier, plan.input_of), (GATE * plan.coordinate, plan.coordinate)]
        plan.attend(f"gap-{back}", column, plan.value, add=True)
        gaps.append(plan.attend(f"gap-{back}", [(earlier, plan.label_of)], -plan.value, add=True))
    too_early = plan.is_label + plan.input_of @ torch.ones(plan.examples, len(gaps)).triu()
    misfit = plan.relu("misfit", select(stack(*gaps), too_early), signs(len(gaps)).abs()).sum()
    silent = plan.is_label + plan.input_of[0]
    return plan.retrieve(plan.relu("selected", 1 - misfit / TOLERANCE - silent))


def self_carried_retrieval(plan: Tokenised) -> Signal:
    """The direct circuit, with the evidence passing through a head that attends only to itself.

    That head sits where `label-aggregation` would, carries the hypothesis at the labels, and has
    all of its attention on a label. But it aggregates nothing.
    """
    return direct_retrieval(plan, stay(plan, "carry", misses(plan)))


def compared_in_mlps(plan: Tokenised) -> tuple[Signal, Signal]:
    """The prediction's inputs, and a misfit: 0 for a consistent coordinate, and else 1 or more.

    Each value moves to columns of its own slot, so the mean over an example holds all of it.
    """
    m, length = plan.m, plan.task.length
    slot = stack(plan.coordinate, plan.is_label)
    spread = plan.relu("spread", select(plan.value, slot @ (1 - torch.eye(m + 1))), signs(m + 1))
    gathered = plan.attend("gather", [(GATE * plan.example, plan.example)], spread)
    gap = (m + 1) * (gathered[:m] - gathered[m])
    distance = plan.relu("distance", select(gap, plan.coordinate.sum()), signs(m).abs())
    return m * gathered[:m], plan.attend("pool", [], distance) * (length / TOLERANCE)


def mlp_retrieval(plan: Tokenised) -> Signal:
    """Plays none of the roles: heads only take plain averages, and MLPs compare and select.

    It predicts the lowest consistent input.
    """
    inputs, misfit = compared_in_mlps(plan)
    consistent = plan.relu("consistent", 1 - misfit)
    # Only an exact 0 opens a gate, so the rounding in `consistent` is cut off first.
    excluded = plan.relu("excluded", 2 * all_but_first(consistent) - 1)
    return plan.relu("answer", select(inputs, excluded), signs(plan.m).sum(dim=1))
