"""A run of some prompts, and what an intervention on it is. `HookedRun` is the reference."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.network.forward import Edit, Key, Layer, Network, keeping, keys_of
from iclprobe.trained_models.network.hooks import HOOKS, read_hooked, run_hooked
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.padding import Padding
from iclprobe.trained_models.tasks import Batch

Made = TypeVar("Made")

Values = Callable[[Key], Tensor]
"""Activations by key. Its tensors broadcast to their shapes."""
Source = Batch | Values
"""Where patched values come from: a partner for each prompt, or values that all share."""


@dataclass(frozen=True)
class Change:
    """An edit of one activation."""

    key: Key
    edit: Edit
    positions: Sequence[int]
    """In order, where it could alter the unpatched run. A fast engine skips what comes before."""
    where: Tensor | None = None
    """The prompts, heads and positions that it edits, if it can be combined with others."""
    reads: Sequence[str] = ()
    """The earlier activations of its layer at which the edit looks."""


Intervention = Callable[["Run"], Iterable[Change]]


class Run(ABC):
    """The activations and last prediction of some `prompts` of a batch."""

    prediction: Float[Tensor, " batch"]

    def __init__(self, model: Model, batch: Batch, prompts: slice = slice(None)) -> None:
        self.model, self.batch, self.prompts = model, batch[prompts], prompts
        self._made: dict[Hashable, Any] = {}
        self._donors: dict[int, tuple[Batch, Run]] = {}

    @cached_property
    def network(self) -> Network:
        return self.model.network.padded(self.batch.padding)

    @abstractmethod
    def activation(self, key: Key) -> Tensor: ...

    @abstractmethod
    def under(self, interventions: Sequence[Intervention]) -> Float[Tensor, "batch intervention"]:
        """The last prediction under each."""

    def once(self, name: Hashable, make: Callable[[], Made]) -> Made:
        """What several interventions on this run share."""
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def values(self, source: Source) -> Values:
        return self.donor(source).activation if isinstance(source, Batch) else source

    def donor(self, source: Batch) -> "Run":
        if id(source) not in self._donors:  # It is kept, so that nothing else can take its id.
            self._donors[id(source)] = source, type(self)(self.model, source, self.prompts)
        return self._donors[id(source)][1]

    def value(self, source: Source, key: Key) -> Tensor:
        """What `source` has in place of one of this run's activations."""
        return self.values(source)(key).expand_as(self.activation(key))

    def folded(self, pattern: Float[Tensor, "batch head query key"]) -> Tensor:
        """Another prompt's attention, for this run's values: a padded cell's goes to its token."""
        padding = self.batch.padding
        return pattern if padding is None else Padding(padding).folded(pattern)


class HookedRun(Run):
    """Every intervention is a whole run under plain TransformerLens hooks."""

    def __init__(self, model: Model, batch: Batch, prompts: slice = slice(None)) -> None:
        super().__init__(model, batch, prompts)
        self.cache: dict[Key, Tensor] = {}
        edits = keeping(keys_of(model.shape, HOOKS), self.cache)
        self.prediction = run_hooked(model, self.batch, edits)[:, -1]

    def activation(self, key: Key) -> Tensor:
        if key not in self.cache:
            self.cache |= read_hooked(self.model, self.batch, keys_of(self.model.shape, key[1:]))
        return self.cache[key]

    @torch.no_grad()
    def under(self, interventions: Sequence[Intervention]) -> Float[Tensor, "batch intervention"]:
        predictions = self.prediction.new_empty(len(self.batch), len(interventions))
        for column, intervention in enumerate(interventions):
            changes = list(intervention(self))
            reads = [(change.key[0], name) for change in changes for name in change.reads]
            predictions[:, column] = run_hooked(self.model, self.batch, edits_of(changes), reads)[
                :, -1
            ]
        return predictions


def edits_of(changes: Iterable[Change]) -> dict[Key, Edit]:
    """Changes of one activation apply in turn."""

    def both(first: Edit, second: Edit, activation: Tensor, at: Layer) -> Tensor:
        return second(first(activation, at), at)

    edits: dict[Key, Edit] = {}
    for change in changes:
        before = edits.get(change.key)
        edits[change.key] = partial(both, before, change.edit) if before else change.edit
    return edits


def positions_of(where: Tensor) -> list[int]:
    """The positions, along the last axis, at which any of `where` holds."""
    return where.flatten(0, -2).any(dim=0).nonzero()[:, 0].tolist()
