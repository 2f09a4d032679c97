"""How closely each head's attention follows each role."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.base.intervals import Estimate, ratio_interval
from iclprobe.trained_models.network.hooks import attention_patterns
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Head
from iclprobe.trained_models.tasks import Batch

from .fit import Fit, fit_heads
from .nulls import Null, as_scored, as_shares, normalised, null_of, on_other_keys, visible_keys
from .roles import Role

# Each score is a ratio of two sums over rows.
_RATIOS = {
    "mass": ("mass", "rows"),
    "null": ("null", "rows"),
    "lift": ("above_null", "room"),
    "overlap": ("overlap", "rows"),
    "uniformity": ("uniformity", "ambiguous"),
}
_FIT_RATIOS = {"fit": ("fit", "spread"), "null": ("null", "spread"), "lift": _RATIOS["lift"]}
SCORES = ("mass", "null", "lift", "overlap", "uniformity")


@dataclass(frozen=True)
class RoleScores:
    """One role's sums over rows for every head, kept by prompt and by example."""

    role: Role
    heads: Sequence[Head]
    by_prompt: dict[str, Float[Tensor, "batch head"]]
    by_example: dict[str, Float[Tensor, "example head"]]
    fit: Fit | None

    @property
    def columns(self) -> tuple[str, ...]:
        return (*SCORES, "fit") if self.role.follows else SCORES

    def mean(self, score: str) -> Float[Tensor, " head"]:
        top, bottom = self._sides(self.by_prompt, score)
        return _ratio(top.sum(dim=0), bottom.sum(dim=0))

    def interval(self, score: str, alpha: float = 0.05) -> Estimate:
        return ratio_interval(*self._sides(self.by_prompt, score), alpha)

    def table(self) -> pd.DataFrame:
        """A row for each head, with a 95% interval on each score."""
        ends = {
            f"{score}_{name}": end.numpy()
            for score in self.columns
            for name, end in zip(("low", "high"), self.interval(score)[1:], strict=True)
        }
        return self._table(self.by_prompt, slice(None), ends)

    def table_by_example(self) -> pd.DataFrame:
        rows = self.by_example["rows"][:, 0]
        return pd.concat(
            self._table(self.by_example, [example], {"example": example})
            for example in range(len(rows))
            if rows[example] or not rows.any()
        )

    def table_by_group(self, column: str, groups: dict[str, Tensor]) -> pd.DataFrame:
        return pd.concat(
            self._table(self.by_prompt, prompts, {column: group})
            for group, prompts in groups.items()
        )

    def _table(
        self, sums: dict[str, Tensor], chosen: slice | list[int] | Tensor, more: dict[str, object]
    ) -> pd.DataFrame:
        table: dict[str, object] = {"role": self.role.name, "queries": self.role.queries}
        table["layer"], table["head"] = zip(*self.heads, strict=True)
        for score in self.columns:
            top, bottom = (side[chosen].sum(dim=0) for side in self._sides(sums, score))
            table[score] = _ratio(top, bottom).numpy()
        return pd.DataFrame(table | more)

    def _sides(self, sums: dict[str, Tensor], score: str) -> tuple[Tensor, Tensor]:
        """A score's numerator and denominator. One that means nothing for this role is 0 / 0."""
        if self.role.follows and score not in _FIT_RATIOS:
            return 0 * sums["rows"], 0 * sums["rows"]
        top, bottom = (_FIT_RATIOS if self.role.follows else _RATIOS)[score]
        return sums[top], sums[bottom]


def score_heads(
    model: Model, batch: Batch, roles: Sequence[Role], allows_bias: bool = False
) -> dict[Role, RoleScores]:
    """Score every head against every role, on attention read through TransformerLens hooks."""
    examples, size = int(batch.example_of.max()) + 1, model.chunk_size
    # Filled in place: small tensors kept from each chunk would fragment the heap.
    blank = partial(torch.empty, len(batch), len(model.shape.heads), dtype=torch.float32)
    by_prompt: dict[Role, dict[str, Tensor]] = {role: defaultdict(blank) for role in roles}
    by_example: dict[Role, dict[str, Tensor]] = {role: {} for role in roles}
    fits = fit_heads(model, batch, roles, allows_bias)

    rolled = batch.rolled()
    nulls = {role: null_of(model, role, batch) for role in roles if role not in fits}
    for start in range(0, len(batch), size):
        prompts = slice(start, start + size)
        chunk, other = batch[prompts], rolled[prompts]
        patterns = attention_patterns(model, chunk, signed=True).flatten(1, 2)
        shares = as_shares(model, patterns)
        terms = {
            role: _fit_terms(fits[role], patterns, chunk, other)
            if role in fits
            else _row_terms(role, shares, chunk, model, nulls[role])
            for role in roles
        }
        in_example = torch.nn.functional.one_hot(chunk.example_of, examples).double()
        for role in roles:
            for name, term in terms[role].items():
                by_prompt[role][name][prompts] = term.sum(dim=-1)
                sums = torch.einsum("bhq,bqe->eh", term, in_example)
                by_example[role][name] = by_example[role].get(name, 0) + sums
    return {
        role: RoleScores(role, model.shape.heads, dict(sums), by_example[role], fits.get(role))
        for role, sums in by_prompt.items()
    }


def overlap_within(
    weights: Float[Tensor, "... key"], predicted: Float[Tensor, "... key"]
) -> Tensor:
    """The overlap with `predicted` after renormalising `weights` on its keys."""
    return torch.minimum(normalised(weights * (predicted > 0)), predicted).sum(dim=-1)


def _row_terms(
    role: Role,
    patterns: Float[Tensor, "batch head query key"],
    batch: Batch,
    model: Model,
    baseline: Null,
) -> dict[str, Float[Tensor, "batch head query"]]:
    """Each row's part in the sums of `_RATIOS`, and 0 on the rows that are not scored."""
    predicted = role.predicted(batch)
    used: Bool[Tensor, " query"] = predicted.any(dim=-1).any(dim=0)
    predicted = predicted[:, None, used]
    observed = as_scored(role, patterns)[:, :, used].double()
    keys = predicted > 0
    mass = (observed * keys).sum(dim=-1)
    even = as_scored(role, normalised(visible_keys(model, batch)))
    null = (even[:, None, used] * keys).sum(dim=-1)
    if not baseline.is_even:
        null = on_other_keys(observed, baseline.other_keys(batch)[:, None, used], otherwise=null)
    ambiguous = keys.sum(dim=-1) >= 2
    terms = {
        "rows": torch.ones_like(mass),
        "mass": mass,
        "null": null,
        "above_null": (mass - null) * (baseline.room > 0),
        "room": (1 - null) * (baseline.room > 0),
        "overlap": torch.minimum(observed, predicted).sum(dim=-1),
        "ambiguous": ambiguous,
        "uniformity": ambiguous * overlap_within(observed, predicted),
    }
    return _on_all_rows({name: term * keys.any(dim=-1) for name, term in terms.items()}, used)


def _fit_terms(
    fit: Fit, patterns: Float[Tensor, "batch head query key"], batch: Batch, other: Batch
) -> dict[str, Float[Tensor, "batch head query"]]:
    rows = fit.rows(batch, patterns)
    return _on_all_rows(fit.terms(rows, batch, other), rows.used)


def _on_all_rows(terms: dict[str, Tensor], used: Bool[Tensor, " query"]) -> dict[str, Tensor]:
    stacked = torch.stack(torch.broadcast_tensors(*(term.double() for term in terms.values())))
    spread = stacked.new_zeros(*stacked.shape[:3], len(used))
    spread[..., used] = stacked
    return dict(zip(terms, spread, strict=True))


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    return torch.where(bottom > 0, top.double() / bottom, torch.nan)


def output_uniformity(model: Model, batch: Batch, role: Role, alpha: float) -> Estimate:
    """The overlap of the output's weights with the predicted shares, on rows with several keys.

    A key's weight is the change in the prediction over the change in the key's value, when that
    value is negated. Negating keeps a Gaussian or Rademacher prompt in its distribution, and says
    nothing of a value of 0. The weights may all be negative.
    """

    def overlap_and_rows(rows: slice) -> torch.Tensor:
        chunk = batch[rows]
        predicted = role.predicted(chunk)[:, list(model.task.readout_positions)]
        has_a_zero = ((predicted > 0) & (chunk.values[:, None, :, 0] == 0)).any(dim=-1)
        ambiguous = ((predicted > 0).sum(dim=-1) >= 2) & ~has_a_zero
        wanted = (predicted > 0) & ambiguous[..., None]
        prompts, keys = wanted.any(dim=1).nonzero().unbind(dim=1)
        weights = torch.zeros_like(predicted)
        if len(prompts):
            copies, at = chunk[prompts], (torch.arange(len(keys)), keys)
            flipped = copies.values.index_put(at, -copies.values[at])
            moved = model.predict(replace(copies, values=flipped)) - model.predict(chunk)[prompts]
            weights[prompts, :, keys] = moved / (2 * flipped[at][:, :1])
        overlaps = [ambiguous * overlap_within(w.relu(), predicted) for w in (weights, -weights)]
        return torch.stack([*overlaps, ambiguous.double()], dim=-1).sum(dim=1)

    *by_sign, rows = model.in_chunks(len(batch), overlap_and_rows).unbind(dim=1)
    return ratio_interval(max(by_sign, key=lambda own: float(own.sum())), rows, alpha)
