"""The data behind the report's picker of heads and prompts."""

import base64
from typing import Any

import torch
from torch import Tensor

from iclprobe.probes.fit import Fit, fit_heads
from iclprobe.probes.views import mean_attention
from iclprobe.trained_models.network.hooks import attention_patterns
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import name_heads
from iclprobe.trained_models.tasks import Batch

from ..verdicts.findings import Measurements

_SINGLE_PROMPTS = 5
_MAX_CELLS = 3_000_000


def picker_data(findings: Measurements) -> dict[str, Any] | None:
    """Attention in bytes, or None where even one head would make the page too large.

    A large model shows as many heads as fit, those with a role first.
    """
    model, task = findings.model, findings.model.task
    shown_prompts = {c: findings.showcase(c) for c in task.conditions}
    # A role that follows a quantity predicts other rows for each head.
    fitted_rows = sum(
        max(
            int(role.predicted(batch).any(dim=-1).any(dim=0).sum())
            for batch, _ in shown_prompts.values()
        )
        for role in findings.roles
        if role.follows
    )
    rows = _MAX_CELLS // (len(task.conditions) * (_SINGLE_PROMPTS + 1) * task.length)
    room = (rows - len(findings.roles) * task.length) // (task.length + fitted_rows)
    if room < 1:
        return None
    with_role = [head for heads in findings.groups.values() for head in heads]
    heads = sorted(list(dict.fromkeys([*with_role, *model.shape.heads]))[:room])
    shown = [model.shape.heads.index(head) for head in heads]

    conditions = {}
    for condition, (batch, description) in shown_prompts.items():
        singles = batch[:_SINGLE_PROMPTS]
        observed = torch.cat(
            [mean_attention(model, batch)[None], attention_patterns(model, singles).flatten(1, 2)]
        )
        predicted = [
            torch.cat([role.predicted(batch).mean(dim=0)[None], role.predicted(singles)])
            for role in findings.roles
        ]
        fits = fit_heads(model, batch, findings.roles)
        conditions[condition] = {
            "prompts": [f"mean of {description}", *(f"prompt {i}" for i in range(len(singles)))],
            "values": [None, *singles.values.round(decimals=2).tolist()],
            "observed": _pack(observed[:, shown]),
            "predicted": _pack(torch.stack(predicted, dim=1)),
            "fitted": [
                _fitted(model, batch, fits[role], shown) if role in fits else None
                for role in findings.roles
            ],
        }
    verdicts = findings.verdicts.query("measure == 'effect' and heads != ''")
    start = verdicts.sort_values("effect").iloc[-1] if len(verdicts) else None
    names = [name_heads([head]) for head in heads]
    return {
        "tokens": task.token_names(),
        "heads": names,
        "normalised": model.config.attention == "softmax",
        "roles": [role.label for role in findings.roles],
        "by_content": [bool(r.follows) or r.depends_on == "content" for r in findings.roles],
        "conditions": conditions,
        "start": {}
        if start is None
        else {
            "condition": start["condition"],
            "head": start["heads"].split()[0],
            "role": f"{start['role']} ({start['queries']})",
        },
    }


def _fitted(model: Model, batch: Batch, fit: Fit, shown: list[int]) -> dict[str, Any]:
    """What the fit predicts for each head, at the `queries` that the role scores."""
    queries = fit.role.predicted(batch).any(dim=-1).any(dim=0)
    total = torch.zeros(())
    singles: list[Tensor] = []
    for chunk in batch.chunks(model.chunk_size):
        patterns = attention_patterns(model, chunk, signed=True).flatten(1, 2)
        rows, fitted = fit.rows(chunk, patterns), torch.zeros_like(patterns)
        fitted[:, :, rows.used] = fit.fitted(rows, chunk).to(fitted.dtype)
        fitted = (fitted.abs() if model.config.is_signed else fitted)[:, :, queries][:, shown]
        total = total + fitted.sum(dim=0)
        singles += list(fitted[: _SINGLE_PROMPTS - len(singles)])
    weights = torch.stack([total / len(batch), *singles]).relu()
    return {"queries": queries.nonzero()[:, 0].tolist(), **_pack(weights)}


def _pack(weights: Tensor) -> dict[str, str]:
    """Each row in 255ths of its largest weight, as ReLU weights can be of any size."""
    tops = weights.amax(dim=-1, keepdim=True)
    arrays = {
        "cells": (255 * weights / tops.where(tops > 0, 1.0)).round().byte().numpy(),
        "tops": tops.numpy().astype("<f4"),
    }
    return {name: base64.b64encode(array.tobytes()).decode() for name, array in arrays.items()}
