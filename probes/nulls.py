"""Attention as shares of a row, and the mass that a head would have without playing a role."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch

from .roles import Role

_LEAST_DIFFERENCE, _TINY = 0.02, 1e-30


class OtherKeys:
    """Given chunk after chunk, it gives each row the keys of the last prompt that scored it.

    Where queries move, the neighbouring prompt seldom has the same rows. The batch's last prompt
    stands before its first.
    """

    def __init__(self, role: Role, batch: Batch) -> None:
        self.role, self.latest = role, scored_keys(role, batch[-1:])

    def __call__(self, chunk: Batch) -> Bool[Tensor, "batch query key"]:
        every = torch.cat([self.latest, scored_keys(self.role, chunk)])
        source = (torch.arange(len(every))[:, None] * every.any(dim=-1)).cummax(dim=0).values
        filled = every[source, torch.arange(every.shape[-1])]
        self.latest = filled[-1:].clone()
        return filled[:-1]


class Null(NamedTuple):
    is_even: bool
    """Whether it is the mass of even attention, and not that on another prompt's keys."""
    room: float
    """What the predicted pattern itself has above it. With none, a lift would be rounding."""
    other_keys: OtherKeys


def null_of(model: Model, role: Role, batch: Batch) -> Null:
    """Another prompt's keys, if the role asks for that and they differ. A kernel's hardly do."""
    other_keys = OtherKeys(role, few := batch[:RELIABLE_PROMPTS])
    rows, shared, off_theirs, off_own = _TINY, _TINY, 0.0, 0.0
    for own in few.chunks(model.chunk_size):
        predicted, theirs = role.predicted(own), other_keys(own)
        in_both = predicted * theirs.any(dim=-1, keepdim=True)
        even = as_scored(role, normalised(visible_keys(model, own)))
        rows, shared = rows + float(predicted.sum()), shared + float(in_both.sum())
        off_theirs += float((in_both * ~theirs).sum())
        off_own += float((even * (predicted == 0) * predicted.any(dim=-1, keepdim=True)).sum())
    is_even = role.depends_on == "position" or off_theirs < _LEAST_DIFFERENCE * shared
    return Null(is_even, off_own / rows if is_even else off_theirs / shared, OtherKeys(role, batch))


def scored_keys(role: Role, batch: Batch) -> Bool[Tensor, "batch query key"]:
    keys = role.keys(batch)
    return keys & ~torch.eye(keys.shape[-1], dtype=torch.bool) if role.ignores_self else keys


def on_other_keys(attention: Tensor, keys: Bool[Tensor, "... key"], otherwise: Tensor) -> Tensor:
    return (attention * keys).sum(dim=-1).where(keys.any(dim=-1), otherwise)


def visible_keys(model: Model, batch: Batch) -> Float[Tensor, "prompts query key"]:
    """For each prompt, or once for all if none is padded."""
    every = torch.ones(1, model.task.length, model.task.length, dtype=torch.float64)
    every = every if batch.padding is None else every * ~batch.padding[:, None]
    return every.tril() if model.shape.causal else every


def as_shares(model: Model, patterns: Float[Tensor, "... query key"]) -> Tensor:
    """Each weight's size as a share of its row. A silent row has no share on any key."""
    return patterns if model.config.attention == "softmax" else normalised(patterns.abs())


def as_scored(role: Role, patterns: Float[Tensor, "... query key"]) -> Tensor:
    """Attention as `role` sees it: without the diagonal and renormalised, if it ignores self."""
    if not role.ignores_self:
        return patterns
    return normalised(patterns * (1 - torch.eye(patterns.shape[-1])))


def normalised(weights: Tensor) -> Tensor:
    total = weights.sum(dim=-1, keepdim=True)
    return weights / total.where(total > 0, 1.0)
