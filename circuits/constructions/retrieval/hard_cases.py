"""Circuits for one-sparse retrieval in which attention, or a plain patch, tells the wrong story.

Each function adds a circuit to a `Tokenised` blueprint and returns its readout. Only the heads that
truly play a role declare it.

>>> plan = Tokenised(SparseRetrieval(m=4, examples=4), Fourier())
>>> model = plan.assemble(label_sink(plan, share=0.6))
"""

from math import log

import torch

from iclprobe.trained_models.base.errors import InputError

from ..signals import Signal, stack
from .one_sparse import (
    SHARPNESS,
    TOLERANCE,
    compared_in_mlps,
    inconsistent,
    misses,
    mlp_retrieval,
    uniform_retrieval,
)
from .searches import BOUND, select, signs
from .tokenised import GATE, Tokenised

_RETRIEVES = [("consistent-set", "prediction")]
_CHECKSUM_SLACK = 1e-3
"""Two sums of the same labels differ by rounding, which stays far below this."""


def label_sink(plan: Tokenised, share: float = 0.6) -> Signal:
    """The paper's circuit, with the selection passing through a head that seems to aggregate.

    An input puts `share` of that head's attention evenly on the earlier labels, whose values are
    exactly 0. All that the head carries comes from the input's own token.
    """
    selected = plan.selected(plan.broadcast(inconsistent(plan)))
    labels_seen = torch.arange(plan.examples).clamp(min=1)
    on_each_label = 2 * GATE + plan.input_of @ (_log_odds(share) - labels_seen.log())
    itself = stack(plan.input_of, plan.coordinate)
    carried = plan.attend(
        "carry", [(GATE * itself, itself), (on_each_label, plan.is_label)], selected
    )
    return plan.retrieve(carried / (1 - share))


def first_token_sink(plan: Tokenised, share: float = 0.8, level: float = 0.0) -> Signal:
    """The paper's circuit, whose aggregation and broadcast put `share` on the first token.

    That token's value is `level` in every column and every prompt, on the scale where a miss is 1.
    The next layer undoes the dilution, so the function and the four roles are unchanged.
    """
    first = plan.position("first", torch.arange(plan.task.length) == 0)
    odds = _log_odds(share)
    # The first input matches itself, and so misses every other coordinate.
    evidence = misses(plan) + first * (level - (torch.arange(plan.m) > 0).double())
    kind = stack(plan.is_label, plan.input_of, plan.coordinate)
    on_sink = plan.label_of @ (GATE + odds + torch.arange(1, plan.examples + 1).log())
    pooled = plan.attend(
        "aggregate",
        [(GATE * kind, kind), (on_sink, first)],
        evidence,
        plays=[("label-aggregation", "labels")],
    )
    # The first token attends to itself alone, so it again holds `level` after this.
    mean = (pooled - share * level * (plan.is_label + first)) / (1 - share)
    previous = plan.input_of @ torch.ones(plan.examples - 1).diag(-1)
    fetched = plan.attend(
        "broadcast",
        [(GATE * previous, plan.label_of), ((GATE + odds) * previous.sum(), first)],
        mean,
        plays=[("hypothesis-broadcast", "inputs")],
    )
    missed = (fetched - share * level * previous.sum()) / (1 - share)
    return plan.retrieve(plan.selected(2 * plan.examples * missed))


def per_coordinate_match(plan: Tokenised, heads: int | None = None) -> Signal:
    """`label-match` is shared among `heads` heads, by default one for each coordinate.

    A head sees only its own coordinates. Where none of them matches, the label attends to itself.
    """
    for own in _dealt(plan, heads):
        scores = [
            (SHARPNESS * plan.code, plan.code),
            (GATE * plan.example, plan.example),
            (GATE * plan.coordinate, plan.coordinate),
            (-(SHARPNESS + GATE) * plan.is_label, plan.coordinate @ ~own),
        ]
        plan.attend("match", scores, plan.coordinate, [("label-match", "labels")], add=True)
    miss = plan.relu("miss", 1 - 2 * (plan.m + 1) * plan["match"])
    return plan.apply(2 * plan.examples * plan.aggregate("aggregate", miss))


def per_coordinate_retrieve(plan: Tokenised, heads: int | None = None) -> Signal:
    """`consistent-set` is shared among `heads` heads, by default one for each coordinate.

    The head that owns the lowest consistent coordinate attends evenly to the whole set. The others
    rest on the first label, whose value is 0, and so seem to read the labels.
    """
    excluded = plan.broadcast(1 - plan.relu("consistent", 1 - inconsistent(plan)))
    selected, consistent = plan.selected(excluded), 1 - excluded
    lowest = plan.relu("lowest", consistent - consistent @ torch.ones(plan.m, plan.m).triu(1))
    # The first example has no label to rest on, so its values are 0 too, and it predicts 0.
    silent = plan.is_label + plan.input_of[0]
    value = plan.relu("input-value", select(plan.value, silent), signs(1))
    for own in _dealt(plan, heads):
        scores = [
            (GATE * plan.input_of, plan.input_of),
            (GATE / 2, selected),
            (3 * GATE * (1 - lowest @ own), plan.label_of[0]),
        ]
        plan.attend("retrieve", scores, value, _RETRIEVES, add=True)
    return plan["retrieve"]


def raw_label(plan: Tokenised) -> Signal:
    """No label holds a hypothesis: each input compares its own column with the labels.

    One head has the pattern of `hypothesis-broadcast`, but copies the latest label's raw value.
    An input that fits only that label is the second choice, so a patch of the head from a
    relabelled prompt brings the new answer, just as a patch of a hypothesis would.
    """
    previous = plan.input_of @ torch.ones(plan.examples - 1).diag(-1)
    own_column = (GATE * plan.coordinate, plan.coordinate)
    label = plan.attend("label", [(GATE * previous, plan.label_of)], plan.value)
    above = plan.attend("above", [(GATE * previous, plan.input_of), own_column], plan.value)
    silent = plan.is_label + plan.input_of[0]
    distance = plan.relu("distance", select(above - label, silent), signs(1).abs())
    pooled = plan.examples * plan.attend("pool", [own_column], distance)
    fits = 1 - stack(distance, pooled) / TOLERANCE - silent
    return plan.retrieve(plan.relu("selected", fits, torch.ones(2)))


def first_label(plan: Tokenised) -> Signal:
    """Reads the first example's matches and nothing else, so no head aggregates.

    The first label is among the labels so far, so the head that reads it has all its mass there.
    One example settles the hypothesis for Gaussian inputs, but not for Rademacher ones.
    """
    excluded = plan.attend("first", [(GATE, plan.label_of[0])], misses(plan))
    return plan.retrieve(plan.selected(excluded))


def checksum(plan: Tokenised, factor: float = -1.0) -> Signal:
    """The paper's circuit, and a head that averages the raw labels only to have them checked.

    Two other heads find the same mean from all the context's tokens, less its inputs. If the two
    disagree, which no real prompt brings about, the answer is multiplied by `factor`.
    """
    answer = uniform_retrieval(plan)
    earlier = GATE * plan.example @ torch.ones(plan.examples, plan.examples).tril(-1)
    labels = plan.attend("mean-label", [(GATE, plan.is_label)], plan.value)
    tokens = plan.attend("mean-token", [(earlier, plan.example)], plan.value)
    inputs = plan.attend("mean-input", [(earlier, plan.input_of)], plan.value)
    gap = labels - ((plan.m + 1) * tokens - plan.m * inputs)
    beyond = stack(gap, -gap) - _CHECKSUM_SLACK - BOUND * plan.input_of[0]
    alarm = plan.relu("alarm", beyond / _CHECKSUM_SLACK, torch.ones(2))
    checked = plan.relu("checked", select(answer, alarm), signs(1))
    return factor * answer + (1 - factor) * checked


def two_routes(plan: Tokenised, gain: float = 1.2) -> Signal:
    """The paper's circuit and a comparison in the MLPs both select inputs for the last head.

    Either is enough alone. The second's logits are `gain` times the first's, so when a patch makes
    them disagree, the first wins under a gain of 1 and loses above it.
    """
    if gain <= 0:
        raise InputError(f"a gain of {gain} leaves no second route; give one above 0")
    first = plan.selected(plan.broadcast(inconsistent(plan)))
    _, misfit = compared_in_mlps(plan)
    own_entry = plan.coordinate - misfit - plan.input_of[0]
    second = plan.relu("also-selected", own_entry, torch.ones(plan.m))
    logit = GATE / 2 / min(1, gain)  # The weaker route is as sharp as the paper's is alone.
    scores = [
        ((GATE + logit * (1 + gain)) * plan.input_of, plan.input_of),
        (logit, first + gain * second),
    ]
    return plan.attend("retrieve", scores, plan.value, _RETRIEVES)


def blended(plan: Tokenised, share: float) -> Signal:
    """The paper's circuit gives `share` of the answer, and one that plays no role the rest."""
    return share * uniform_retrieval(plan) + (1 - share) * mlp_retrieval(plan)


def _log_odds(share: float) -> float:
    """The lead in logits that gives a sink `share` of the attention."""
    if not 0 <= share < 1:
        raise InputError(f"a sink cannot take a share of {share}; give 0 or more, and under 1")
    return log(share / (1 - share)) if share else -GATE


def _dealt(plan: Tokenised, heads: int | None) -> torch.Tensor:
    """A row for each head, which marks the coordinates dealt to it."""
    heads = plan.m if heads is None else heads
    if not 1 <= heads <= plan.m:
        raise InputError(f"{heads} heads cannot share {plan.m} coordinates; give 1 to {plan.m}")
    return torch.arange(plan.m) % heads == torch.arange(heads)[:, None]
