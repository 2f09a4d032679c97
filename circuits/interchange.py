"""Interchange: does a site hold a hypothesis that the model applies to its own inputs?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.devices import usual_modes
from iclprobe.trained_models.base.intervals import MIN_PROMPTS, ratio_interval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site, name_sites
from iclprobe.trained_models.tasks import Batch, Task, require_patching

from .arguments import Group, Sites, as_groups, warn_if_moved
from .pairs import Pairs, unexplained
from .patching import changes

_ROUNDING = 1e-5


@dataclass(frozen=True)
class Donors:
    """Prompts, each with an unrelated donor: other inputs, and a hypothesis drawn afresh."""

    pairs: Pairs
    """Each prompt, and the prompt that puts the donor's context before its query."""
    donor: Batch

    @classmethod
    def sample(cls, task: Task, condition: str, prompts: int, generator: torch.Generator) -> Self:
        base, donor = (task.sample(prompts, generator, condition) for _ in range(2))
        joined = task.join(donor.copied(), base.copied())
        return cls(Pairs(task, condition, "interchange", base, joined), donor)

    def effects(self, moved: Float[Tensor, "batch patch"], alpha: float = 0.05) -> pd.DataFrame:
        """A row for each patch: `effect`, `applied` and `copied`, each with its interval."""
        task, table = self.pairs.task, self.pairs.effects(moved, alpha)
        own, applied, copied = (
            task.ideal(batch)[:, -1] for batch in (self.pairs.base, self.pairs.other, self.donor)
        )
        blind, donor_blind = (task.context_free(b)[:, -1] for b in (self.pairs.base, self.donor))
        # What the donor's context adds to the answer to either query, beside the two things that a
        # patch can do without it. The four are uncorrelated, so a regression tells them apart.
        parts = {"applied": applied - blind, "copied": copied - donor_blind}
        found = shares(moved, parts, [own - blind, donor_blind - blind], alpha)
        return table.drop(columns="counterfactual").join(found)


def shares(
    moved: Float[Tensor, "batch patch"],
    parts: Mapping[str, Tensor],
    nuisances: Sequence[Tensor],
    alpha: float = 0.05,
) -> pd.DataFrame:
    """Each part's coefficient, with `_low` and `_high`, in one regression of the changes on all."""
    design = torch.stack([*parts.values(), *nuisances], dim=1)
    columns: dict[str, Tensor] = {}
    for index, name in enumerate(parts):
        others = design[:, torch.arange(design.shape[1]) != index]
        both = torch.cat([design[:, index, None], moved], dim=1)
        part, rest = unexplained(both, others).tensor_split([1], dim=1)
        # As where the answer does not depend on the query, and so to apply is to copy.
        is_confounded = part.norm() <= _ROUNDING * design[:, index].norm()
        share = ratio_interval(rest * part, part**2 * ~is_confounded, alpha)
        columns |= {name: share.value, f"{name}_low": share.low, f"{name}_high": share.high}
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()})


@usual_modes()
def interchange(
    model: Model,
    sites: Sites | None = None,
    *,
    condition: str | None = None,
    prompts: int = 512,
    seed: int = 0,
) -> pd.DataFrame:
    """Patch each site from an unrelated prompt, and see whose inputs the answer comes from.

    The default sites are the residual stream at each layer and token region. Three measures,
    each with a 95% interval, are 0 where the patch changes nothing:

    - `effect`: the share of the change that the donor's context would make in the ideal
      prediction. Half of that change is losing the old answer, so erasing it, or copying the
      donor's, also scores about 0.5. To say where the hypothesis lives, read `applied`.
    - `applied`: 1 if the model applies the donor's hypothesis to its own query; 0 if it copies
      the donor's answer or only loses its own.
    - `copied`: 1 if it gives the donor's answer to the donor's query; 0 in the other two cases.

    The last two are NaN if the ideal answer does not depend on the query, as they are then one.
    """
    require_patching(model.task, prompts, MIN_PROMPTS)
    task, layers = model.task, range(model.shape.n_layers)
    if sites is None:
        sites = [Site("resid", layer, None, region) for layer in layers for region in task.regions]
    groups, tables = as_groups(sites), []
    for name in task.chosen_conditions(condition):
        donors = Donors.sample(task, name, prompts, stream(seed, "interchange", name))
        warn_if_moved(chain(*groups), donors.pairs.base, donors.donor)
        table = donors.effects(changes(model, donors.pairs.base, groups, donors.donor))
        tables.append(with_sites(table, groups))
    return pd.concat(tables, ignore_index=True)


def with_sites(table: pd.DataFrame, groups: list[Group]) -> pd.DataFrame:
    """Add each group's `site`, and the `layer` and `positions` that its sites share, if they do."""

    def shared(values: set[object]) -> object:
        return values.pop() if len(values) == 1 else None

    layers = [shared({site.layer for site in group}) for group in groups]
    positions = [shared({str(s).partition("@")[2] or "all" for s in group}) for group in groups]
    table.insert(1, "site", [name_sites(group) for group in groups])
    table.insert(2, "layer", layers)
    table.insert(3, "positions", positions)
    return table
