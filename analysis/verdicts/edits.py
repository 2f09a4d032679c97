"""What a test does to a model, in terms of roles and heads. A `Sample` runs these."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from iclprobe.circuits.engine.interventions import Confine, Patch
from iclprobe.probes.nulls import scored_keys
from iclprobe.probes.roles import CausalTest, Role
from iclprobe.trained_models.network.sites import Head, Site
from iclprobe.trained_models.tasks import Batch

Heads = tuple[Head, ...]
Sites = tuple[Site, ...]


def sites_of(test: CausalTest, heads: Heads) -> Sites:
    return tuple(Site(test.component, layer, head, test.positions) for layer, head in heads)


def path_of(test: CausalTest) -> CausalTest | None:
    return test if test.into else None


def outputs_of(heads: Iterable[Head]) -> Sites:
    return tuple(Site("z", *head) for head in heads)


@dataclass(frozen=True)
class Whole:
    """The sites are patched from a counterfactual or, with none, mean-ablated."""

    sites: Sites
    counterfactual: str | None = None
    test: CausalTest | None = None
    """If that is a path, only its readers see the change."""


@dataclass(frozen=True)
class Through:
    """What the heads take from the role's keys is patched from a counterfactual."""

    role: Role
    heads: Heads
    counterfactual: str
    only: int | None = None
    """Through one of each row's keys alone, by its index among them: -1 is the last."""

    def keys(self, batch: Batch) -> Bool[Tensor, "batch query key"]:
        """The one that `only` names."""
        assert self.only is not None
        keys = self.role.keys(batch)
        rank = keys.cumsum(dim=-1)
        return keys & (rank == self.only + 1 + (self.only < 0) * rank[..., -1:])


@dataclass(frozen=True)
class Imposed:
    """The role's predicted pattern stands in the heads' place."""

    role: Role
    heads: Heads
    is_flat: bool = False
    """For a role that follows a quantity: the weights without the quantity stand there instead."""


@dataclass(frozen=True)
class Cut:
    """In the role's rows, a head's attention is zeroed on the role's keys, or else off them."""

    role: Role
    head: Head
    is_on_keys: bool

    def rewrite(self, batch: Batch, patterns: Tensor) -> Tensor:
        keys = scored_keys(self.role, batch)
        others = ~keys & keys.any(dim=-1, keepdim=True)
        if self.role.ignores_self:
            others &= ~torch.eye(keys.shape[-1], dtype=torch.bool)
        return patterns * ~(keys if self.is_on_keys else others)[:, None]


@dataclass(frozen=True)
class Silenced:
    """The sites are set to zero."""

    sites: Sites


Edit = Whole | Through | Imposed | Cut | Silenced | Patch | Confine
Edits = tuple[Edit, ...]
"""Made together, in one run."""


def throughs(role: Role, heads: Heads) -> list[Through]:
    return [Through(role, heads, name) for name in role.test.counterfactuals]
