"""Roles that are near a model's true ones, as a researcher's first guess might be."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.probes.nulls import as_scored, as_shares, normalised, visible_keys
from iclprobe.probes.roles import Role
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.hooks import attention_patterns
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch

Keys = Bool[Tensor, "batch query key"]
Usual = Bool[Tensor, "1 query key"]
"""The keys that the true role predicts in any prompt."""
Quantity = Float[Tensor, "batch query key"]


def _with_its_examples(keys: Keys, batch: Batch, usual: Usual) -> Keys:
    same = batch.example_of[:, :, None] == batch.example_of[:, None]
    return keys.double() @ same.double() > 0


def _first(keys: Tensor, count: int) -> Tensor:
    return keys & (keys.cumsum(dim=-1) <= count)


def _folded(keys: Keys, batch: Batch, usual: Usual) -> Keys:
    """Right on most prompts. The last third of the candidates give way to the one before them."""
    rank, count = usual.cumsum(dim=-1), usual.sum(dim=-1, keepdim=True)
    last = (2 * count + 2) // 3
    is_beyond = (keys & (rank > last)).any(dim=-1, keepdim=True)
    return (keys & (rank <= last)) | (is_beyond & usual & (rank == last))


def _positions(keys: Tensor) -> Tensor:
    return torch.arange(keys.shape[-1])


_KEYS: Mapping[str, Callable[[Keys, Batch, Usual], Tensor]] = {
    "also the token before": lambda keys, batch, usual: keys | keys.roll(-1, dims=-1),
    "also the first token": lambda keys, batch, usual: keys | (_positions(keys) == 0),
    "also itself": lambda keys, batch, usual: keys | torch.eye(keys.shape[-1], dtype=torch.bool),
    "the whole example": _with_its_examples,
    "every candidate": lambda keys, batch, usual: usual,
    "the first two candidates": lambda keys, batch, usual: _first(usual, 2),
    "never the last candidates": _folded,
    "the first key only": lambda keys, batch, usual: _first(keys, 1),
    "the last key only": lambda keys, batch, usual: _first(keys.flip(-1), 1).flip(-1),
    "later keys more": lambda keys, batch, usual: keys * 4.0 ** keys.cumsum(dim=-1),
}
_QUANTITIES: Mapping[str, Callable[[Quantity], Quantity]] = {
    "its sign": torch.sign,
    "its size": torch.abs,
    "its cube": lambda quantity: quantity**3,
    "plus its neighbour's": lambda quantity: quantity + quantity.roll(1, dims=-1),
    "at every other key": lambda quantity: quantity * (_positions(quantity) % 2),
}


def near_roles(model: Model, true: Sequence[Role]) -> Iterator[Role]:
    """Each true role, changed in each way. It has one counterfactual, as a guess would."""
    task = model.task
    prompts = [task.sample(64, stream(0, "near roles", c), c) for c in task.conditions]
    for role in true:
        base = replace(role, test=replace(role.test, also=()), keeps=None, picks=False)
        if role.follows:
            for name, change in _QUANTITIES.items():
                follows = partial(_changed_quantities, role, change)
                yield replace(base, name=f"{role.name}, {name}", follows=follows)
            continue
        usual = torch.cat([role.keys(batch) for batch in prompts]).any(dim=0, keepdim=True)
        for name, keys in _KEYS.items():
            weights = partial(_changed_keys, role, keys, usual, visible_keys(model, prompts[0])[0])
            is_fixed = all(((own := weights(batch)) == own[:1]).all() for batch in prompts)
            yield replace(
                base,
                name=f"{role.name}, {name}",
                weights=weights,
                depends_on="position" if is_fixed else "content",
            )


def _changed_keys(
    role: Role, change: Callable[..., Tensor], usual: Usual, visible: Tensor, batch: Batch
) -> Float[Tensor, "batch query key"]:
    keys = role.keys(batch)
    return change(keys, batch, usual) * visible * keys.any(dim=-1, keepdim=True)


def _changed_quantities(
    role: Role, change: Callable[[Quantity], Quantity], batch: Batch
) -> dict[str, Quantity]:
    return {name: change(own * role.keys(batch)) for name, own in role.quantities(batch).items()}


def likenesses(
    model: Model, batch: Batch, near: Sequence[Role], true: Sequence[Role]
) -> dict[Role, float]:
    """How like the truth each role is, from 0 to 1. It uses nothing of the verdict rule.

    That is its largest overlap with a true role, or with the attention of a head or a group that
    plays one. For quantities it is the largest squared correlation.
    """
    assert model.config.circuit is not None
    shares = as_shares(model, attention_patterns(model, batch))
    truths = []
    for role in (role for role in true if not role.follows):
        heads = [shares[:, *head] for head in model.config.circuit.heads(role.name, role.queries)]
        truths += [role.predicted(batch), *heads, torch.stack(heads).mean(dim=0)]
    return {
        role: max(
            _correlations(role, true, batch) if role.follows else _overlaps(role, truths, batch)
        )
        for role in near
    }


def _overlaps(role: Role, truths: Sequence[Tensor], batch: Batch) -> Iterator[float]:
    own = role.as_patched.predicted(batch)
    if role.claims_uniformity:  # Its shares are a claim of their own.
        own = normalised(own.sign())
    for truth in truths:
        shared = torch.minimum(normalised(as_scored(role, own)), as_scored(role, truth))
        yield float(shared.sum() / own.sum())


def _correlations(role: Role, true: Sequence[Role], batch: Batch) -> Iterator[float]:
    keys = role.as_patched.keys(batch)
    own = torch.stack([quantity[keys] for quantity in role.quantities(batch).values()])
    for other in (other for other in true if other.follows):
        theirs = torch.stack([quantity[keys] for quantity in other.quantities(batch).values()])
        both = torch.cat([own, theirs]).corrcoef()[: len(own), len(own) :]
        yield float(both.nan_to_num().square().max())
