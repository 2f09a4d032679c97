"""s-sparse retrieval by iterative deflation, in 3s + 1 layers (App. E).

Each round matches what is left of the label against the inputs, averages the votes over the
labels so far, and takes the coordinate with the most. Between rounds, a head subtracts the
inputs found so far from the label.
"""

import torch
import torch.nn.functional as F

from ..signals import Signal, as_signal, stack
from .tokenised import GATE, Tokenised

SHARPNESS = 20.0
"""The logit of an input that is one of the label's summands. The paper's is 1."""


def deflating_retrieval(plan: Tokenised, sparsity: int, sharpness: float = SHARPNESS) -> Signal:
    """The sum of the inputs at the coordinates found. `plan` needs additive labels."""
    label = plan.token("label-code", slice(1 + plan.code.width, None))
    rest, found = label, as_signal(torch.zeros(plan.m))
    # A deflated label is a signed sum of under 2s codes, which bounds what a mask must outweigh.
    mask = GATE + 4 * sparsity * sharpness
    for size in range(1, sparsity + 1):
        scores = [
            (sharpness * rest, plan.code),
            (mask * plan.example, plan.input_of),
            (-mask * found, plan.coordinate),
        ]
        match = plan.attend(f"match-{size}", scores, plan.coordinate, [("label-match", "labels")])
        votes = plan.aggregate(f"aggregate-{size}", match)
        excluded = _extend(plan, f"excluded-{size}", votes, found)
        if size < sparsity:
            rest, found = _deflate(plan, label, excluded, size)
    return sparsity * plan.apply(excluded)


def _extend(plan: Tokenised, name: str, votes: Signal, found: Signal) -> Signal:
    """0 for the coordinates found and for the best of the others; far above 0 for the rest.

    A unit for each pair of coordinates measures how far the second is ahead of the first.
    Ties go to the lower one, by a step far below the least vote that one example can give.
    """
    m = plan.m
    step = 1 / (10 * plan.examples * m * m)
    standing = votes - step * torch.arange(m) - 2 * found
    own, rival = torch.cartesian_prod(torch.arange(m), torch.arange(m)).T
    lead = standing[rival] - standing[own] - 5 * found[own]
    return plan.relu(name, lead, F.one_hot(own) * (25 * GATE / step))


def _deflate(plan: Tokenised, label: Signal, excluded: Signal, size: int) -> tuple[Signal, Signal]:
    """Lemma 8: the label attends evenly to itself and to the `size` inputs found.

    Returns the label's code less theirs, and their coordinates as zeros and ones.
    """
    mean = plan.attend(
        f"deflate-{size}",
        [(GATE * plan.example, plan.example), (-excluded, plan.coordinate)],
        stack(label - plan.code, plan.coordinate),
        plays=[("deflation", "labels")],
    )
    total = (size + 1) * mean
    return total[: label.width], total[label.width :]
