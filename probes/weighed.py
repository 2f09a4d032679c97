"""Attention weighed by what it moves, on the rows that a role's test patches.

A head parks spare attention on a *sink*: a key whose value the counterfactuals leave as it was.
That hides the pattern of a head that does its job with the rest, so it is discounted here.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce, wraps
from itertools import chain
from typing import TypeVar, cast

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.base.intervals import Estimate, ratio_interval
from iclprobe.trained_models.network.forward import Key
from iclprobe.trained_models.network.hooks import attention_patterns, written_values
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Head
from iclprobe.trained_models.tasks import Batch

from .nulls import as_shares, normalised, null_of, on_other_keys, visible_keys
from .roles import Role

_VALUE_PROMPTS, _KEPT_PROMPTS, _KEPT_WEIGHTS = 64, 256, 2**23
_LEAST_WEIGHT = 0.01
"""Of a sink. At 0, a trace of attention on the role's keys would be the whole pattern."""
LEAST_ROOM = 0.15
"""With less above the even null, the keys say little, and the overlap stands for the lift."""
_BACKGROUND = 0.5
"""A key outside the role is background if it has under this share of its row's largest weight."""
_ROUNDING = 1e-4
"""A value that changes by this share of the head's usual size has not changed."""

Runs = Callable[[Batch, slice], Callable[[Key], Tensor]]
"""The activations of some of a batch's prompts. The caller may have them already."""
Found = TypeVar("Found")
_OfHeads = Callable[["Weighed", Sequence[Head]], Found]


def _remembered(method: _OfHeads[Found]) -> _OfHeads[Found]:
    """Judging under other thresholds asks about the same heads again."""

    @wraps(method)
    def once(self: "Weighed", heads: Sequence[Head]) -> Found:
        if (key := (method, *heads)) not in self.found:
            self.found[key] = method(self, heads)
        return cast(Found, self.found[key])

    return once


@dataclass(frozen=True)
class Weighed:
    """One role. Rows are pooled, so a head that rests on most prompts is judged where it works."""

    heads: Sequence[Head]
    above_null: Float[Tensor, "batch head"]
    room: Float[Tensor, "batch head"]
    attention: Float[Tensor, "kept head row key"]
    predicted: Float[Tensor, "kept row key"]
    seen: Bool[Tensor, "kept row key"]
    is_late: Bool[Tensor, " row"]
    """Whether only the last prediction, which is all that a test measures, can read the row."""
    found: dict[Hashable, object] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def lift(self) -> Estimate:
        return ratio_interval(self.above_null, self.room)

    @_remembered
    def overlap(self, heads: Sequence[Head]) -> float:
        """Of the heads' summed attention with the predicted shares."""
        summed = self._summed(heads)
        wanted = summed.sum(dim=-1, keepdim=True) * self.predicted
        return float(torch.minimum(summed, wanted).sum() / summed.sum())

    @_remembered
    def mass(self, heads: Sequence[Head]) -> float:
        summed = self._summed(heads)
        return float((summed * (self.predicted > 0)).sum() / summed.sum())

    @_remembered
    def rival(self, heads: Sequence[Head]) -> float:
        """The overlap of the best simple rival: in each row, an even spread over any of the keys.

        The best single key is one such rival. So is the true pattern, if the role has keys too
        many or too few.
        """
        rising = self._summed(heads).sort(dim=-1).values
        counts = torch.arange(rising.shape[-1], 0, -1)
        even = rising.sum(dim=-1, keepdim=True) / counts
        # Of the `counts` largest weights, those under `even` count whole, and the others as `even`.
        first = rising.shape[-1] - counts
        capped = torch.searchsorted(rising, even).maximum(first)
        below = torch.nn.functional.pad(rising.cumsum(dim=-1), (1, 0))
        overlaps = below.gather(-1, capped) - below[..., :-1] + even * (rising.shape[-1] - capped)
        return float(overlaps.amax(dim=-1).sum() / rising.sum())

    @_remembered
    def row_by_row(self, heads: Sequence[Head]) -> "Weighed":
        """With every row counting alike for these heads together, even where they all rest.

        A role that never names some of the true keys makes them look like sinks.
        """
        total = self._summed(heads).sum(dim=-1)[:, None, :, None]
        own = self.of(heads)
        return replace(own, attention=own.attention / total.where(total > 0, 1.0))

    @_remembered
    def of(self, heads: Sequence[Head]) -> "Weighed":
        own = [self.heads.index(head) for head in heads]
        parts = {name: getattr(self, name)[:, own] for name in ("above_null", "room", "attention")}
        return replace(self, heads=heads, **parts)

    @_remembered
    def with_sinks(self, heads: Sequence[Head]) -> "Weighed":
        """As if every key outside the role were a sink to these heads.

        A late row in which a head never attends to the role's keys is not scored: it rests there.
        """
        if not heads:
            return self
        keys, attention = self.predicted > 0, self.attention.clone()
        for own in (attention[:, self.heads.index(head)] for head in heads):
            works = ((own * keys).sum(dim=-1) > _LEAST_WEIGHT * own.sum(dim=-1)).any(dim=0)
            discounted = _discounted(own, self.seen, torch.where(keys, 1, _LEAST_WEIGHT))
            own.copy_(discounted * (works | ~self.is_late)[:, None])
        return replace(self, attention=attention)

    def _summed(self, heads: Sequence[Head]) -> Float[Tensor, "kept row key"]:
        """Less the background, which would blur the difference between a role and its rivals."""
        summed = self.attention[:, [self.heads.index(head) for head in heads]].sum(dim=1)
        stands_out = summed >= _BACKGROUND * summed.amax(dim=-1, keepdim=True)
        return summed * (stands_out | (self.predicted > 0))


def weigh(
    model: Model, batch: Batch, partners: Mapping[str, Batch], roles: Sequence[Role], runs: Runs
) -> dict[Role, Weighed]:
    """`partners` has each counterfactual's prompts."""
    weights = _key_weights(model, batch, partners, roles, runs)
    size, heads = model.chunk_size, model.shape.heads
    nulls = {role: null_of(model, role, batch) for role in roles}
    cells = {role: _cells(model, role, batch) for role in roles}
    sums = {role: torch.zeros(2, len(batch), len(heads), dtype=torch.float64) for role in roles}
    kept: dict[Role, list[tuple[Tensor, ...]]] = {role: [] for role in roles}
    for start in range(0, len(batch) if roles else 0, size):
        prompts = slice(start, start + size)
        shares = as_shares(model, attention_patterns(model, batch[prompts])).flatten(1, 2)
        for role in roles:
            rows = cells[role].any(dim=-1)
            seen = _seen(model, role, batch[prompts])[:, None, rows]
            predicted = _visible(model, role, batch[prompts])[:, rows]
            factors = weights[role][:, None].where(~cells[role][rows], 1.0)
            attention = _discounted(shares[:, :, rows], seen, factors)
            attention *= predicted.any(dim=-1)[:, None, :, None]
            keys, total = (predicted > 0)[:, None], attention.sum(dim=-1)
            mass = (attention * keys).sum(dim=-1)
            null = total * (normalised(seen) * keys).sum(dim=-1)
            if not nulls[role].is_even:
                theirs = nulls[role].other_keys(batch[prompts])
                null = on_other_keys(attention, theirs[:, None, rows], null)
            elif nulls[role].room < LEAST_ROOM and not role.is_loose:
                wanted = total[..., None] * predicted[:, None]
                mass, null = attention.minimum(wanted).sum(dim=-1), 0 * total
            elif not nulls[role].room:
                mass = null = total
            sums[role][:, prompts] = torch.stack([mass - null, total - null]).sum(dim=-1)
            if start < _KEPT_PROMPTS and start * attention[0].numel() < _KEPT_WEIGHTS:
                is_seen = (seen[:, 0] > 0).expand_as(predicted)
                kept[role].append((attention, predicted.to(attention), is_seen))
    is_late = torch.arange(model.task.length) > [-1, *model.task.readout_positions][-2]
    found = {}
    for role in roles:
        (above_null, room), late = sums[role], is_late[cells[role].any(dim=-1)]
        attention, predicted, seen = map(torch.cat, zip(*kept[role], strict=True))
        found[role] = Weighed(heads, above_null, room, attention, predicted, seen, late)
    return found


def as_predicted(
    model: Model, role: Role, batch: Batch, patterns: Float[Tensor, "batch head query key"]
) -> Float[Tensor, "batch head query key"]:
    """The heads' attention, moved among the role's keys until its sum has the predicted shares.

    Heads that divide the keys among them, and add up to the prediction, are left as they are.
    """
    predicted = _visible(model, role, batch)[:, None].to(patterns)
    on_keys = patterns * (predicted > 0)
    mass = on_keys.sum(dim=-1, keepdim=True)
    lacking = mass.sum(dim=1, keepdim=True) * predicted - on_keys.sum(dim=1, keepdim=True)
    return patterns + normalised(mass.abs().transpose(1, -1)).transpose(1, -1) * lacking


def _visible(model: Model, role: Role, batch: Batch) -> Float[Tensor, "batch query key"]:
    return normalised(role.predicted(batch) * _seen(model, role, batch))


def _seen(model: Model, role: Role, batch: Batch) -> Float[Tensor, "prompts query key"]:
    return visible_keys(model, batch) * (1 - role.ignores_self * torch.eye(model.task.length))


def _cells(model: Model, role: Role, batch: Batch) -> Tensor:
    """The pairs of a query and a key that the role predicts in any prompt."""
    found = (_visible(model, role, chunk).any(dim=0) for chunk in batch.chunks(model.chunk_size))
    return reduce(torch.logical_or, found)


def _discounted(shares: Tensor, seen: Tensor, factors: Tensor) -> Tensor:
    """Only a key's attention above the row's median is discounted: an even head has no sink.

    The median leaves out the largest weight, or in a short row the sink itself would raise it.
    """
    largest = (shares * (seen > 0)).argmax(dim=-1, keepdim=True)
    others = shares.where(seen > 0, torch.nan).scatter(-1, largest, torch.nan)
    median = others.nanmedian(dim=-1, keepdim=True).values.nan_to_num(1)
    return (shares - (shares - median).relu() * (1 - factors.to(shares))) * (seen > 0)


def _key_weights(
    model: Model, batch: Batch, partners: Mapping[str, Batch], roles: Sequence[Role], runs: Runs
) -> dict[Role, Float[Tensor, "head key"]]:
    """How far each key's value moves, beside what the role says is moved.

    The mean is geometric: a value that any one counterfactual leaves alone is not the answer.
    Where a pattern is patched, the values need only differ from another prompt's.
    """
    others: dict[str | None, Batch] = {None: batch[:_VALUE_PROMPTS].rolled()}
    others.update(partners.items())
    names = {r: (None,) if r.test.component == "pattern" else r.test.counterfactuals for r in roles}
    moved: dict[str | None, Tensor] = defaultdict(partial(torch.zeros, ()))
    claimed: dict[tuple[Role, str | None], Tensor] = defaultdict(partial(torch.zeros, ()))
    size = torch.zeros(())
    for prompts in model.chunks(min(len(batch), _VALUE_PROMPTS)) if roles else ():
        own = written_values(model, runs(batch, prompts))
        size = size + own.square().sum(dim=(0, -1)).mean(dim=-1, keepdim=True)
        for name in dict.fromkeys(chain(*names.values())):
            partner = others[name][prompts]
            theirs = written_values(model, runs(others[name], prompts))
            moved[name] = moved[name] + (theirs - own).square().sum(dim=(0, -1))
            for role in (role for role in roles if name in names[role]):
                before, after = (role.predicted(b)[:, None] for b in (batch[prompts], partner))
                gaps = (after.to(own) @ theirs - before.to(own) @ own).square().sum(dim=(0, -1))
                rows = max(1, int(before.any(dim=-1).any(dim=0).sum()))
                claimed[role, name] = claimed[role, name] + gaps.sum(dim=-1, keepdim=True) / rows
    floor = _ROUNDING**2 * size + torch.finfo(torch.float32).tiny
    weights = {}
    for role, tested in names.items():
        ratios = [(moved[name] + floor) / (claimed[role, name] + floor) for name in tested]
        weights[role] = (torch.stack(ratios).log().mean(dim=0) / 2).exp().clamp(_LEAST_WEIGHT, 1)
    return weights
