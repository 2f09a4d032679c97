"""One-sparse retrieval when x is one token: the index is found bit by bit (App. F)."""

import torch
import torch.nn.functional as F

from iclprobe.trained_models.tasks.retrieval.sparse import VectorRetrieval

from ..blueprint import Blueprint
from ..signals import Signal, as_signal, stack
from .tokenised import GATE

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
