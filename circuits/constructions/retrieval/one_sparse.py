"""One-sparse retrieval in four layers: match, aggregate, broadcast, retrieve (App. D)."""

import torch

from ..signals import Signal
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
