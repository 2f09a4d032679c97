"""Attention laid out for the eye: mean patterns, single prompts, and attention against values."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.hooks import attention_patterns
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Head, Site
from iclprobe.trained_models.tasks import Batch, Task

from .nulls import as_scored, as_shares
from .roles import Role

_MAX_POINTS = 6000


def showcase(task: Task, condition: str, seed: int, prompts: int) -> tuple[Batch, str]:
    """Prompts to draw, and a phrase that says which.

    They share one value of the hidden variable, or a mean over them would wash the pattern out.
    """
    batch = task.sample(prompts, stream(seed, "showcase", condition), condition)
    groups = [(name, own) for name, own in task.groups(batch).items() if own.any()]
    if not groups:
        return batch, f"{len(batch)} prompts"
    name, own = groups[len(groups) // 2]
    return batch[own], f"{int(own.sum())} prompts with hidden {task.group_name} {name}"


@dataclass(frozen=True)
class MeanPattern:
    """Queries by keys, both labelled by token, at the rows that a role scores."""

    predicted: pd.DataFrame
    observed: dict[str, pd.DataFrame]
    """For each head, by its title. A mean over heads can show a pattern that none of them has."""


def mean_patterns(
    model: Model, batch: Batch, wanted: Mapping[Role, Mapping[str, Head]]
) -> dict[Role, MeanPattern]:
    """For each role, its prediction and the mean attention of each of the titled heads."""
    sums = dict.fromkeys(wanted, torch.zeros(()))
    for chunk in batch.chunks(model.chunk_size):
        patterns = as_shares(model, attention_patterns(model, chunk))
        for role, heads in wanted.items():
            predicted = role.predicted(chunk)
            scored = predicted.any(dim=-1, keepdim=True)
            observed = [as_scored(role, patterns[:, *head]) * scored for head in heads.values()]
            sums[role] = sums[role] + torch.stack([x.sum(dim=0) for x in (predicted, *observed)])
    names, found = model.task.token_names(), {}
    for role, totals in sums.items():
        counts = totals[0].sum(dim=-1, keepdim=True)
        rows = counts[:, 0].numpy() > 0
        expected, *seen = (pd.DataFrame((x / counts).numpy(), names, names)[rows] for x in totals)
        found[role] = MeanPattern(expected, dict(zip(wanted[role], seen, strict=True)))
    return found


def mean_attention(model: Model, batch: Batch) -> Float[Tensor, "head query key"]:
    chunks = batch.chunks(model.chunk_size)
    total = sum((attention_patterns(model, chunk).sum(dim=0) for chunk in chunks), torch.zeros(()))
    return total.flatten(0, 1) / len(batch)


def attention_against_values(
    model: Model, site: Site, condition: str, seed: int, prompts: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A head's mean attention from the site's positions, and single weights with their values.

    A weight is given relative to the mean for its pair of positions, which takes position out.
    Pairs that get under half of uniform attention on average are left out, as is the diagonal.
    """
    assert site.layer is not None and site.head is not None
    prompts = min(prompts // 2, max(8, 2**22 // model.task.length**2))
    batch = model.task.sample(prompts, stream(seed, "values", condition), condition)
    chunks = batch.chunks(model.chunk_size)
    pattern = torch.cat(
        [attention_patterns(model, c)[:, site.layer, site.head].clone() for c in chunks]
    )
    mean, queries = pattern.mean(dim=0), site.mask(batch)
    names = model.task.token_names()
    table = pd.DataFrame(mean.numpy(), index=names, columns=names)[queries.any(dim=0).numpy()]

    relative = as_shares(model, mean) * (mean > 0).sum(dim=-1, keepdim=True)
    attended = (relative >= 0.5).fill_diagonal_(False)
    where = (queries[..., None] & attended).nonzero()
    where = where[torch.randperm(len(where), generator=stream(seed, "points"))[:_MAX_POINTS]]
    prompt, query, key = (where if model.task.has_scalar_tokens else where[:0]).unbind(dim=1)
    points = {
        "query": batch.values[prompt, query, 0],
        "key": batch.values[prompt, key, 0],
        "attention": pattern[prompt, query, key] / mean[query, key],
    }
    return table, pd.DataFrame({name: column.numpy() for name, column in points.items()})
