"""Scoring attention that is predicted to follow a signed quantity, and not to pick out keys.

A weight cannot be negative, so a model splits such a quantity over heads, each with a sign, a scale
and a cut-off of its own. A head's weights are therefore regressed on the quantities' positive and
negative parts, across the role's keys. All prompts share the coefficients: a head that looks along
a fixed direction agrees with any one prompt's quantity by chance, but with a sign that varies.
Heads may also divide the keys among them, so each is fitted on those that it ever reaches. And a
head may give some positions more attention and smaller values, which moves just the same.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from iclprobe.trained_models.network.forward import keys_of
from iclprobe.trained_models.network.hooks import (
    attention_patterns,
    patterns_in,
    read_hooked,
    written_values,
)
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Head, name_heads
from iclprobe.trained_models.tasks import Batch

from .roles import Role

FITTING_PROMPTS, _REACH_PROMPTS = 256, 64
_FLAT = 0.01
"""Weights that differ by this share of their mean are as good as equal."""
Reach = Bool[Tensor, "head key"]
"""False at those of the role's keys where the head's weight is as good as 0 in every prompt."""
Gains = Float[Tensor, "head key"]
"""The relative size of a head's values, where that makes up for uneven attention. Otherwise 1."""
Counts = Int[Tensor, " query"]
"""The least count of keys by which each row's weights are multiplied."""
_EVENED = 0.5
"""The values make up for it if they leave under this share of the unevenness."""
_COLLINEAR = 1e-9
_MAX_POINTS = 2000


@dataclass(frozen=True)
class Rows:
    """The rows that a role scores. Weights are times the count of keys, so that rows compare."""

    used: Bool[Tensor, " query"]
    keys: Bool[Tensor, "batch row key"]
    counts: Int[Tensor, "batch 1 row 1"]
    weights: Float[Tensor, "batch head row key"]

    @classmethod
    def of(
        cls,
        role: Role,
        batch: Batch,
        patterns: Float[Tensor, "batch head query key"],
        least: Counts,
    ) -> Self:
        keys = role.predicted(batch) > 0
        keys &= keys.sum(dim=-1, keepdim=True) >= 2
        used = keys.any(dim=-1).any(dim=0)
        counts = (keys.sum(dim=-1).maximum(least) * keys.any(dim=-1))[:, None, used, None]
        return cls(used, keys[:, used], counts, patterns[:, :, used].double() * counts)

    def weighed(self, gains: Gains) -> Self:
        return replace(self, weights=self.weights * gains[:, None])

    def reached(self, reach: Reach | None = None) -> Bool[Tensor, "batch head row key"]:
        return self.keys[:, None] if reach is None else self.keys[:, None] & reach[:, None]

    def centred(
        self, values: Float[Tensor, "batch any row key"], reach: Reach | None = None
    ) -> Tensor:
        """Less each row's mean over its keys, and 0 at the other keys."""
        keys = self.reached(reach)
        mean = (values * keys).sum(-1, keepdim=True) / keys.sum(-1, keepdim=True).clamp(min=1)
        return (values - mean) * keys

    def parts(self, role: Role, batch: Batch) -> Float[Tensor, "batch part row key"]:
        """The regressors: each quantity's positive part, and then each one's negative part."""
        signed = torch.stack([own[:, self.used] for own in role.quantities(batch).values()], dim=1)
        return self.centred(torch.cat([signed, -signed], dim=1).relu())

    def gram(self, parts: Tensor, reach: Reach) -> Float[Tensor, "head part part"]:
        """Of the parts centred on each head's keys, without a copy of them for each head."""
        raw = torch.einsum("bprk,bqrk->kpq", parts, parts)
        sums = torch.einsum("bprk,hk->bhrp", parts, reach.double())
        means = sums / self.reached(reach).sum(dim=-1, keepdim=True).clamp(min=1)
        whole = torch.einsum("hk,kpq->hpq", reach.double(), raw)
        return whole - torch.einsum("bhrp,bhrq->hpq", sums, means)


@dataclass(frozen=True)
class Fit:
    """Each head's coefficients, on the prompt's own quantities and on another prompt's."""

    role: Role
    counts: Counts
    reach: Reach
    gains: Gains
    own: Float[Tensor, "head part"]
    null: Float[Tensor, "head part"]
    means: Float[Tensor, "head_or_part key"]
    """Of the heads' weights and then the parts, over the prompts; 0 unless a bias is allowed."""
    products: Float[Tensor, "head_or_part head_or_part"]
    """Of the same, less those means, and centred on all of the role's keys."""

    def rows(self, batch: Batch, patterns: Float[Tensor, "batch head query key"]) -> Rows:
        return Rows.of(self.role, batch, patterns, self.counts)

    def terms(
        self, rows: Rows, batch: Batch, other: Batch
    ) -> dict[str, Float[Tensor, "batch head row"]]:
        """Each row's squared deviation from its mean, and how much of it each fit explains."""
        rows = rows.weighed(self.gains)
        observed = self._observed(rows)

        def explained(coefficients: Tensor, source: Batch) -> Tensor:
            fitted = self._deviations(rows, coefficients, source)
            return (fitted * (2 * observed - fitted)).sum(dim=-1)

        # A sink hardly raises the floor, yet a mere trace of attention on the keys stays under it.
        level = rows.weights.where(rows.reached(), _FLAT * rows.weights).sum(dim=-1)
        floor = (_FLAT * level) ** 2 / rows.reached(self.reach).sum(dim=-1).clamp(min=1)
        spread = observed.square().sum(dim=-1) + floor
        fit, null = explained(self.own, batch), explained(self.null, other)
        return {
            "rows": rows.reached().any(dim=-1),
            "spread": spread,
            "fit": fit,
            "null": null,
            "above_null": fit - null,
            "room": spread - null,
        }

    def fitted(self, rows: Rows, batch: Batch) -> Float[Tensor, "batch head row key"]:
        """The attention that the fit predicts, given each row's mean and any bias."""
        rows = rows.weighed(self.gains)
        usual = rows.weights * rows.reached() - self._observed(rows)
        scale = rows.counts.clamp(min=1) * self.gains[:, None]
        return (usual + self._deviations(rows, self.own, batch)) / scale

    def _observed(self, rows: Rows) -> Tensor:
        return rows.centred(rows.weights - self.means[: len(self.own), None], self.reach)

    def _deviations(self, rows: Rows, coefficients: Tensor, source: Batch) -> Tensor:
        parts = rows.parts(self.role, source) - self.means[len(self.own) :, None]
        return rows.centred(torch.einsum("hp,bprk->bhrk", coefficients, parts), self.reach)

    def of(self, heads: list[int]) -> Self:
        kept = [*heads, *range(len(self.own), len(self.products))]
        own = {n: getattr(self, n)[heads] for n in ("reach", "gains", "own", "null")}
        return replace(self, **own, means=self.means[kept], products=self.products[kept][:, kept])

    @property
    def together(self) -> float:
        """The best fit of any blend of the heads: their squared canonical correlation.

        A head may serve some of the keys, or some of a product's terms. Their sum serves all.
        """
        heads, parts = slice(len(self.own)), slice(len(self.own), None)
        on_heads = _inverse(self.products[heads, heads]) @ self.products[heads, parts]
        on_parts = _inverse(self.products[parts, parts]) @ self.products[parts, heads]
        return float(torch.linalg.eigvals(on_parts @ on_heads).real.max())

    def imposed(self, batch: Batch, patterns: Float[Tensor, "batch head query key"]) -> Tensor:
        """The patterns, with the fitted weights at the role's keys."""
        rows, found = self.rows(batch, patterns), patterns.clone()
        fitted = self.fitted(rows, batch).to(patterns)
        found[:, :, rows.used] = fitted.where(rows.keys[:, None], patterns[:, :, rows.used])
        return found


def rescaled(role: Role) -> Role:
    """With each quantity at one size in every row, as a norm on the query would leave it."""

    def follows(batch: Batch) -> dict[str, Tensor]:
        keys, quantities = role.keys(batch), role.quantities(batch)
        size = keys.sum(dim=-1, keepdim=True).sqrt()
        return {name: size * F.normalize(own * keys, dim=-1) for name, own in quantities.items()}

    return replace(role, follows=follows)


def fit_heads(
    model: Model, batch: Batch, roles: Sequence[Role], allows_bias: bool = False
) -> dict[Role, Fit]:
    """Least squares on the first prompts of `batch`, for those of `roles` that follow something.

    With `allows_bias`, what a head gives a position in every prompt, as by a preference for recent
    examples, counts neither for the fit nor against it.
    """
    if not (roles := [role for role in roles if role.follows]):
        return {}
    batch, size = batch[:FITTING_PROMPTS], model.chunk_size
    counts = {role: _least_counts(model, role, batch) for role in roles}
    reach, gains = _reaches_and_gains(model, batch[:_REACH_PROMPTS], counts)
    totals: dict[Role, dict[str, Tensor]] = {role: {} for role in roles}
    for chunk, other in zip(batch.chunks(size), batch.rolled().chunks(size), strict=True):
        patterns = attention_patterns(model, chunk, signed=True).flatten(1, 2)
        for role, total in totals.items():
            rows = Rows.of(role, chunk, patterns, counts[role]).weighed(gains[role])
            parts = torch.stack([rows.parts(role, chunk), rows.parts(role, other)])
            for name, own in _moments(rows, parts, reach[role]).items():
                total[name] = total.get(name, 0) + own
    return {
        r: Fit(r, counts[r], reach[r], gains[r], *_solved(reach[r], totals[r], allows_bias))
        for r in roles
    }


def _least_counts(model: Model, role: Role, batch: Batch) -> Counts:
    """Only under a softmax do more keys get less each. Otherwise a row has one count for all."""
    if model.config.attention == "softmax":
        return torch.zeros(model.task.length, dtype=torch.long)
    each = [role.keys(chunk).sum(dim=-1) for chunk in batch.chunks(model.chunk_size)]
    return torch.cat(each).amax(dim=0)


def _moments(
    rows: Rows, parts: Float[Tensor, "own_or_null batch part row key"], reach: Reach
) -> dict[str, Tensor]:
    both = torch.cat([rows.centred(rows.weights), parts[0]], dim=1)
    return {
        "grams": torch.stack([rows.gram(own, reach) for own in parts]),
        "pulls": torch.einsum("bhrk,sbprk->shp", rows.centred(rows.weights, reach), parts),
        "products": torch.einsum("bprk,bqrk->pq", both, both),
        "sums": both.sum(dim=(0, 2)),
        "counts": rows.keys.sum(dim=(0, 1)),
    }


def _solved(
    reach: Reach, moments: dict[str, Tensor], allows_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A bias is allowed for by taking each key's mean over the prompts off both sides."""
    heads, counts = len(reach), moments["counts"].double()
    means = allows_bias * moments["sums"] / counts.clamp(min=1)
    of_weights, of_parts, reached = means[:heads], means[heads:], (reach * counts)[:, None]
    level = (of_parts * reached).sum(-1, keepdim=True) / reached.sum(-1, keepdim=True).clamp(min=1)
    sums = (of_parts - level) * reached
    grams = moments["grams"] - sums @ of_parts.T
    pulls = moments["pulls"][..., None] - sums @ of_weights[..., None]
    own, null = (_inverse(grams) @ pulls)[..., 0]
    products = moments["products"] - means @ moments["sums"].T
    return own, null, means, products


def _reaches_and_gains(
    model: Model, batch: Batch, roles: Mapping[Role, Counts]
) -> tuple[dict[Role, Reach], dict[Role, Gains]]:
    sizes, squares, counts = ({role: torch.zeros(()) for role in roles} for _ in range(3))
    for chunk in batch.chunks(model.chunk_size):
        seen = read_hooked(model, chunk, keys_of(model.shape, ["pattern", "v"]))
        patterns = patterns_in(seen).flatten(1, 2)
        values = written_values(model, seen.__getitem__).double().square().sum(dim=-1)
        for role, least in roles.items():
            rows = Rows.of(role, chunk, patterns, least)
            sizes[role] = sizes[role] + (rows.weights.abs() * rows.reached()).sum(dim=(0, 2))
            squares[role] = squares[role] + (values[:, :, None] * rows.reached()).sum(dim=(0, 2))
            counts[role] = counts[role] + rows.keys.sum(dim=(0, 1))
    reach, gains = {}, {}
    for role, count in counts.items():
        total = sizes[role].sum(dim=-1, keepdim=True)
        reach[role] = sizes[role] * count.sum() >= _FLAT * total * count
        keys = reach[role] & (count > 0)
        gains[role] = _gains(sizes[role] / count, (squares[role] / count).sqrt(), keys)
    return reach, gains


def _gains(
    attention: Float[Tensor, "head key"],
    values: Float[Tensor, "head key"],
    keys: Bool[Tensor, "head key"],
) -> Gains:
    """From the usual sizes of both at each of the `keys`.

    Values that differ under even attention are what the head carries, and no part of its pattern.
    """

    def relative(sizes: Tensor) -> Tensor:
        return sizes / sizes.where(keys, torch.nan).nanmean(dim=-1, keepdim=True)

    def unevenness(sizes: Tensor) -> Tensor:
        return (relative(sizes) - 1).where(keys, 0.0).norm(dim=-1, keepdim=True)

    is_evened = unevenness(attention * values) < _EVENED * unevenness(attention)
    return relative(values).clamp(min=_FLAT).where(keys & is_evened, 1.0)


def against_quantities(
    model: Model, batch: Batch, role: Role, heads: Sequence[Head]
) -> pd.DataFrame:
    """Single weights of each head, beside the one `quantity` whose `value` explains them best."""
    keys = role.predicted(batch) > 0
    batch = batch[: max(1, int(_MAX_POINTS * len(batch) / max(1, int(keys.sum()))))]
    index = [model.shape.heads.index(head) for head in heads]
    chunks = batch.chunks(model.chunk_size)
    patterns = torch.cat(
        [attention_patterns(model, c, signed=True).flatten(1, 2)[:, index] for c in chunks]
    )
    rows = Rows.of(role, batch, patterns, _least_counts(model, role, batch))
    quantities = role.quantities(batch)
    parts = rows.parts(role, batch).unflatten(1, (2, -1))
    pulls = torch.einsum("bhrk,bpsrk->shp", rows.weights, parts)
    inverses = _inverse(torch.einsum("bpsrk,bqsrk->spq", parts, parts))
    names = [list(quantities)[i] for i in (pulls @ inverses * pulls).sum(dim=-1).argmax(dim=0)]
    return pd.concat(
        pd.DataFrame(
            {
                "head": name_heads([head]),
                "quantity": name,
                "value": quantities[name][:, rows.used][rows.keys].numpy(),
                "attention": pattern[:, rows.used][rows.keys].numpy(),
            }
        )
        for head, name, pattern in zip(heads, names, patterns.unbind(dim=1), strict=True)
    )


def _inverse(gram: Float[Tensor, "... part part"]) -> Float[Tensor, "... part part"]:
    """Of the correlations, so that a quantity's units do not decide whether it is used."""
    variances = gram.diagonal(dim1=-2, dim2=-1)
    scale = variances.rsqrt().where(variances > 0, 0.0)
    outer = scale[..., None] * scale[..., None, :]
    return torch.linalg.pinv(gram * outer, rtol=_COLLINEAR, hermitian=True) * outer
