"""Fitting a head's attention logits as a sum of a few terms.

The logits go through the head's own kind of attention, and the fit minimises that kind's convex
matching loss: cross-entropy for a softmax, and squared error for linear attention. Least squares on
the logits themselves would be ruled by keys that get no attention.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.network.config import Config
from iclprobe.trained_models.tasks import Batch

from .vocabulary import Rows, Term

MAX_TERMS = 6
_LEAST_GAIN = 0.03
"""A term must remove this share of the loss that the others leave."""
_SLACK = 0.02
"""Terms are dropped while they cost this much overlap in all, and none is added this near to 1."""
_TRIED = 4
"""How many of the terms that look best from the slopes are fitted in full, at each step."""
_KIN = 0.95
"""Terms that are correlated more than this are easily taken for one another."""
_TIE = 2e-4
"""Losses this close are equal, and the earlier term is taken."""
_CONVERGED = 1e-3
"""A fit ends when a step would remove less than this share of its loss."""
_ROUGH, _EXACT = 1e-4, 1e-11
"""The losses that count as 0 in the search, and in the end. A construction can feel a tiny leak."""
_STEPS, _ENTRIES_AT_ONCE = 25, 2**18


class Part(NamedTuple):
    term: Term
    weight: float
    twins: tuple[Term, ...] = ()
    """The terms that the prompts cannot tell from it."""


@dataclass(frozen=True, eq=False)
class Formula:
    """The logits are `constant` plus each part's weight times its term.

    The main part is first. Terms that read more lead, since a match with an offset has the key's
    value as a term too, and is still a match. Among like terms, the one most missed leads.
    """

    config: Config
    constant: float = 0.0
    parts: tuple[Part, ...] = ()

    def pattern(self, rows: Rows) -> Float[Tensor, "row key"]:
        visible = rows.visible(self.config.model.causal)
        start = visible.double() * self.constant
        logits = sum((part.weight * part.term(rows) for part in self.parts), start)
        return _attended(self.config, logits, visible) / _divisor(self.config, visible)

    def rewrite(
        self, queries: str, batch: Batch, patterns: Float[Tensor, "batch 1 query key"]
    ) -> Float[Tensor, "batch 1 query key"]:
        """With the formula's pattern in the rows of a token set. Those rows are never read."""
        task, patterns = self.config.task, patterns.clone()
        for some in batch.mask(queries).nonzero().split(_ENTRIES_AT_ONCE // task.length):
            rows = Rows(task, batch, *some.T)
            patterns[rows.prompt, 0, rows.query] = self.pattern(rows).to(patterns)
        return patterns


def overlap(a: Float[Tensor, "row key"], b: Float[Tensor, "row key"]) -> float:
    """For rows that sum to 1, the mean of sum(min(a, b)). Two silent patterns agree."""
    return 1 - float((a - b).abs().sum()) / (float(a.abs().sum() + b.abs().sum()) or 1)


def fit_formula(
    config: Config,
    terms: Sequence[Term],
    rows: Rows,
    pattern: Float[Tensor, "row key"],
    choose: bool = True,
) -> Formula:
    """To `choose`, terms are added one at a time, and then those that add little are dropped.

    Otherwise all are used, in the order given.
    """
    visible = rows.visible(config.model.causal)
    columns = torch.stack([visible.double(), *(term(rows) * visible for term in terms)])
    search = _Search(config, columns, pattern.double() * _divisor(config, visible), visible)
    found = search.chosen() if choose else search.solve([*range(len(columns))])
    found = search.descend(found.columns, found.weights, _EXACT)
    weights = (found.weights * search.unit / search.sizes[found.columns]).tolist()
    parts = {
        column: Part(terms[column - 1], weight, tuple(terms[c - 1] for c in search.twins(column)))
        for column, weight in zip(found.columns[1:], weights[1:], strict=True)
    }
    order = list(parts)
    if choose:
        order.sort(key=lambda own: (-parts[own].term.reads, search.without(found, own).overlap))
    return Formula(config, weights[0], tuple(parts[column] for column in order))


def _divisor(config: Config, visible: Bool[Tensor, "row key"]) -> Tensor | int:
    """Without a softmax, weights are divided by the number of keys."""
    return 1 if config.attention == "softmax" else visible.sum(dim=-1, keepdim=True)


def _attended(config: Config, logits: Tensor, visible: Tensor) -> Tensor:
    if config.attention == "softmax":
        return logits.masked_fill(~visible, -torch.inf).softmax(dim=-1)
    return (logits.relu() if config.attention == "relu" else logits) * visible


class _Solution(NamedTuple):
    columns: list[int]
    """The first is 0, the constant."""
    weights: Tensor
    logits: Tensor
    loss: float
    overlap: float


class _Search:
    """The columns, and weights that are not shares, are scaled so that a row's norm is about 1."""

    def __init__(self, config: Config, columns: Tensor, target: Tensor, visible: Tensor) -> None:
        self.config, self.visible, self.is_softmax = config, visible, config.attention == "softmax"
        target = F.normalize(target, p=1, dim=-1) if self.is_softmax else target
        self.unit = 1.0 if self.is_softmax else float(_row_norm(target)) or 1.0
        self.sizes = _row_norm(columns).clamp(min=1e-30)
        self.columns, self.target = columns / self.sizes[:, None, None], target / self.unit
        self._at_best = -torch.xlogy(target, target) if self.is_softmax else -(self.target**2) / 2
        # A softmax ignores a constant in each row, and the other kinds have one constant.
        axes = (-1,) if self.is_softmax else (-2, -1)
        means = self.columns.sum(axes, keepdim=True) / visible.sum(axes, keepdim=True)
        centred = F.normalize(((self.columns - means) * visible).flatten(1), eps=1e-6)
        self.alike = centred @ centred.T
        self.repeats = (self.alike > 1 - 1e-6).tril(-1).any(dim=1)
        self._solved: dict[frozenset[int], _Solution] = {}

    def twins(self, column: int) -> list[int]:
        same = (self.alike[column] > 1 - 1e-6).nonzero()[:, 0].tolist()
        return [other for other in same if other != column]

    def chosen(self) -> _Solution:
        return self.exchanged(self.pruned(self.exchanged(self.grown())))

    def grown(self) -> _Solution:
        found = self.solve([0])
        while len(found.columns) <= MAX_TERMS and found.overlap < 1 - _SLACK:
            start = F.pad(found.weights, (0, 1))
            tried = [self.solve([*found.columns, new], start) for new in self._promising(found)]
            if (better := _improving(found, tried)) is None:
                break
            found = better
        return found

    def exchanged(self, found: _Solution) -> _Solution:
        """Slopes cannot rank terms that are much alike, such as a descent's steps. Fits can."""
        for place in range(1, len(found.columns)):
            while better := _improving(found, list(self._with_kin(found, place))):
                found = better
        return found

    def _with_kin(self, found: _Solution, place: int) -> Iterator[_Solution]:
        likeness = self.alike[found.columns[place]] * ~self.repeats
        likeness[found.columns] = 0
        nearest = likeness.topk(min(_TRIED, len(likeness)))
        for kin in sorted(nearest.indices[nearest.values > _KIN].tolist()):
            columns = [kin if at == place else own for at, own in enumerate(found.columns)]
            yield self.descend(columns, found.weights, _ROUGH)

    def pruned(self, found: _Solution) -> _Solution:
        """A rough fit's overlap can be too low, so a term whose loss is not missed goes too."""
        enough, allowed = found.overlap - _SLACK, found.loss + _TIE
        while True:
            fewer = [self.without(found, column) for column in found.columns[:0:-1]]
            if not (fewer := [s for s in fewer if s.overlap >= enough or s.loss <= allowed]):
                return found
            found = max(fewer, key=lambda own: own.overlap)

    def without(self, found: _Solution, column: int) -> _Solution:
        return self.solve([own for own in found.columns if own != column])

    def _promising(self, found: _Solution) -> list[int]:
        """By the score test, and in the vocabulary's order.

        Of twins, only the first is offered. Of two opposites, only the one that is favoured.
        """
        gradient, shared, diagonal = self._slopes(self.columns, found.logits, found.columns)
        made_up = _divided(shared, shared[:, found.columns], _ROUGH)
        left = diagonal - (shared * made_up).sum(dim=0)
        # The fit is rough, and the slope that it leaves would flatter terms that add nothing.
        gradient = gradient - gradient[found.columns] @ made_up
        gain = gradient.square() / (left.clamp(min=0) + 1e-5)
        avoided = (self.alike < 1e-6 - 1).any(dim=1) & (gradient > 0)
        gain[self.repeats | avoided | (self.alike.diag() < 0.5)] = 0
        gain[found.columns] = 0
        best = gain.topk(min(_TRIED, len(gain)))
        return sorted(best.indices[best.values > 0].tolist())

    def solve(self, chosen: list[int], start: Tensor | None = None) -> _Solution:
        if (key := frozenset(chosen)) not in self._solved:
            start = self.sizes.new_zeros(len(chosen)) if start is None else start
            self._solved[key] = self.descend(chosen, start, _ROUGH)
        return self._solved[key]

    def descend(self, chosen: list[int], weights: Tensor, floor: float) -> _Solution:
        """Newton's method, with steps shortened until the loss falls."""
        columns = self.columns[chosen]
        logits = torch.tensordot(weights, columns, 1)
        loss = self._loss(logits)
        for _ in range(_STEPS):
            gradient, curvature, _ = self._slopes(columns, logits)
            step = _divided(gradient, curvature, floor)
            if gradient @ step < _CONVERGED * loss + floor:
                break
            for _ in range(_STEPS):
                moved = torch.tensordot(weights - step, columns, 1)
                if (new := self._loss(moved)) < loss:
                    weights, logits, loss = weights - step, moved, new
                    break
                step = step / 4
            else:
                break
        fit = overlap(_attended(self.config, logits, self.visible), self.target)
        return _Solution(chosen, weights, logits, loss, fit)

    def _loss(self, logits: Tensor) -> float:
        """For one row. It is 0 where the pattern is met."""
        if self.is_softmax:
            potential = logits.masked_fill(~self.visible, -torch.inf).logsumexp(dim=-1).sum()
        else:
            potential = _attended(self.config, logits, self.visible).square().sum() / 2
        return float(potential - (self.target * logits + self._at_best).sum()) / len(logits)

    def _slopes(
        self, columns: Tensor, logits: Tensor, rows: list[int] | slice = slice(None)
    ) -> tuple[Tensor, Tensor, Tensor]:
        """In the columns' weights: the loss's gradient, and its Hessian's `rows` and diagonal."""
        fitted, flat = _attended(self.config, logits, self.visible), columns.flatten(1)
        weighed = columns * (fitted if self.is_softmax else (logits >= 0) | self.config.is_signed)
        curvature = weighed[rows].flatten(1) @ flat.T
        diagonal = torch.linalg.vecdot(weighed.flatten(1), flat)
        if self.is_softmax:
            means = weighed.sum(dim=-1)
            curvature -= means[rows] @ means.T
            diagonal -= means.square().sum(dim=-1)
        gradient = flat @ (fitted - self.target).flatten()
        return gradient / len(logits), curvature / len(logits), diagonal / len(logits)


def _improving(found: _Solution, tried: list[_Solution]) -> _Solution | None:
    """The best of those tried, if it is clearly better."""
    least = min((own.loss for own in tried), default=found.loss)
    enough = min((1 - _LEAST_GAIN) * found.loss - _EXACT, least + _TIE)
    return next((own for own in tried if own.loss < enough), None)


def _row_norm(rows: Tensor) -> Tensor:
    return rows.square().sum(dim=-1).mean(dim=-1).sqrt()


def _divided(wanted: Tensor, curvature: Tensor, floor: float) -> Tensor:
    """The ridge is for the directions in which the loss is flat."""
    ridge = 1e-3 * floor * torch.eye(len(curvature), dtype=curvature.dtype)
    return torch.linalg.solve(curvature + ridge, wanted)
