"""The two iterative searches: deflation (App. E), and bit search when x is one token (App. F).

Each round of deflation matches what is left of the label against the inputs, averages the votes
over the labels so far, and takes the coordinate with the most. Between rounds, a head subtracts the
inputs found so far from the label. That takes 3s + 1 layers.
"""

import torch
import torch.nn.functional as F

from iclprobe.trained_models.tasks.retrieval.sparse import VectorRetrieval

from ..blueprint import Blueprint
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


TOLERANCE = 1e-5
"""An input this far from its label rules its coordinate out."""
BOUND = 1e3
"""What a closed gate subtracts from an input, so inputs must be smaller."""


def select(x: Signal, excluded: Signal) -> Signal:
    """Hidden units whose ReLUs, times `signs`, are `x` where `excluded` is 0 (Lemma 13)."""
    return stack(x - BOUND * excluded, -x - BOUND * excluded)


def signs(width: int) -> torch.Tensor:
    return torch.cat([torch.eye(width), -torch.eye(width)])


def bit_search(plan: Blueprint, task: VectorRetrieval) -> Signal:
    """The next input at the highest consistent coordinate, in ceil(log2 m) + 3 layers."""
    m, position = task.m, torch.arange(task.length)
    x, y = plan.token("x", slice(m)), plan.token("y", slice(m, None))
    example = plan.position("example", F.one_hot(position // 2))
    is_label = plan.position("is-label", position % 2)
    own_example = (2 * GATE * example, example)

    # The examples are pooled first: bits chosen one example at a time need not agree.
    gap = plan.attend("fetch", [own_example, (GATE, 1 - is_label)], x) - y
    distance = plan.relu("distance", stack(gap, -gap), signs(m).abs())
    pooled = plan.attend(
        "aggregate", [(GATE * is_label, is_label)], distance, [("label-aggregation", "labels")]
    )
    misfit = pooled * (task.examples / TOLERANCE)

    # `differs` counts, for each coordinate, the bits found so far that its index does not have.
    differs = as_signal(torch.zeros(m))
    for place in reversed(range((m - 1).bit_length())):
        has_bit = torch.arange(m) >> place & 1
        candidates = plan.relu(f"candidates-{place}", 1 - misfit - differs, has_bit)
        # Lemma 12: the label attends to its input if a candidate has this bit, else to itself.
        scores = [(2 * m * GATE * example, example), (GATE * (2 * candidates - 1), 1 - is_label)]
        bit = plan.attend(f"bit-{place}", scores, 1 - is_label, [("bit-search", "labels")])
        differs = differs + has_bit + bit * (1 - 2 * has_bit)

    previous = example @ torch.ones(task.examples - 1).diag(-1)
    excluded = plan.attend(
        "broadcast",
        [(GATE * previous, example), (GATE * (1 - is_label), is_label)],
        differs,
        plays=[("hypothesis-broadcast", "inputs")],
    )
    # The first example has no hypothesis to apply, and predicts the mean of its inputs.
    units = select(stack(x, x.sum() / m), stack(excluded + example[0], 1 - example[0]))
    return plan.relu("answer", units, signs(m + 1).sum(dim=1))
