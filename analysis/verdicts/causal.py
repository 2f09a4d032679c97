"""The causal tables of a report: patching maps, unexplained heads, ablations and knockouts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import pandas as pd
import torch
from torch import Tensor

from iclprobe.circuits.engine import ablated
from iclprobe.circuits.engine.interventions import Confine, Patch
from iclprobe.circuits.patching import loss_rises, patch_effects
from iclprobe.probes.roles import Role
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Head, Site, name_heads, name_sites
from iclprobe.trained_models.tasks import Batch

from .edits import Edits, Heads, Whole, outputs_of, sites_of
from .evidence import Sample

COLUMNS = {
    "patching": ("counterfactual", "site", "effect", "low", "high"),
    "unexplained": ("heads", "counterfactual", "site", "effect", "low", "high", "pairs"),
    "knockout": ("role", "queries", "heads", "intact_loss", "loss", "rise", "low", "high"),
    "outside": ("heads", "counterfactual", "effect", "low", "high", "pairs"),
}
"""Beside `condition`, what these tables have even when they are empty."""


def patching_map(sample: Sample, full: bool = True) -> pd.DataFrame:
    """Every node, alone, in every region. A row with no head patches all of the layer's heads.

    Unless `full`, only the residual stream, and the heads' outputs in the last region.
    """
    shape, regions = sample.model.shape, sample.model.task.regions
    nodes = _nodes(sample.model) if full else [Site("resid", at) for at in range(shape.n_layers)]
    sites = [site.at(region) for region in regions for site in nodes]
    if not full:
        sites += [Site("z", *head, regions[-1]) for head in shape.heads]
    address = pd.DataFrame([vars(site) for site in sites]).astype({"head": "Int64"})
    return pd.concat(
        patch_effects(sample.model, pairs, [[site] for site in sites]).join(address)
        for pairs in sample.pairs.values()
    )


def _nodes(model: Model) -> list[Site]:
    shape = model.shape
    heads = [*range(shape.n_heads), None] if shape.n_heads > 1 else [0]
    whole = ("resid",) if shape.attn_only else ("resid", "mlp")
    return [
        site
        for layer in range(shape.n_layers)
        for site in (
            *(Site(component, layer) for component in whole),
            *(Site(component, layer, head) for component in ("z", "pattern") for head in heads),
        )
    ]


def strongest_sites(
    patching: pd.DataFrame, explained: Heads, threshold: float
) -> dict[Head, Whole]:
    """Of the heads with no role that may have a large effect, of either sign."""
    singles = patching.dropna(subset="head").sort_values(
        "effect", key=abs, ascending=False, kind="stable"
    )
    return {
        head: Whole((Site.parse(best.site),), best.counterfactual)
        for best in singles.drop_duplicates(["layer", "head"]).itertuples()
        if (head := (int(best.layer), int(best.head))) not in explained
        and max(best.high, -best.low) >= threshold
    }


def unexplained_heads(
    strongest: dict[Head, Whole], fresh: Sample, threshold: float
) -> pd.DataFrame:
    """Measured again on `fresh` prompts, so that being the largest of many inflates no effect."""
    rows = [
        {**found, "heads": name_heads([head]), "site": name_sites(patch.sites)}
        for head, patch in strongest.items()
        if abs((found := fresh.effect(patch, 0.05))["effect"]) >= threshold
    ]
    return pd.DataFrame(rows, columns=["condition", *COLUMNS["unexplained"]])


def heads_outside(sample: Sample, explained: Heads, also: Iterable[Edits] = ()) -> pd.DataFrame:
    """All the heads with no role, patched together: many may share a step and be small alone.

    The runs in `also` are made with these, and so share the unpatched ones.
    """
    others = [head for head in sample.model.shape.heads if head not in explained]
    patches = [Whole(outputs_of(others), name) for name in sample.pairs if others]
    sample.prepare([*((patch,) for patch in patches), *also])
    rows = [{**sample.effect(patch, 0.05), "heads": name_heads(others)} for patch in patches]
    return pd.DataFrame(rows, columns=["condition", *COLUMNS["outside"]])


@dataclass(frozen=True)
class Losses:
    """Edits of a sample's prompts, each with the row of `names` that says what it is."""

    sample: Sample
    names: pd.DataFrame
    runs: Sequence[Edits]

    def table(self) -> pd.DataFrame:
        sample = self.sample
        sample.prepare(self.runs)
        predictions = sample.intact + torch.stack([*map(sample.moved, self.runs)], dim=1)
        return self.names.join(loss_rises(sample.model, sample.batch, predictions, sample.intact))


def ablations(sample: Sample, reference: Batch, groups: dict[Role, Heads], full: bool) -> Losses:
    """Necessity: each group's tested site under resample ablation, and if `full`, mean too."""
    rows, runs = [], []
    for kind in ("mean", "resample") if full else ("resample",):
        source = ablated(sample.model, reference, kind, sample.engine)
        for role, heads in groups.items():
            sites = sites_of(role.test, heads)
            rows.append(
                _name(sample, [role], heads) | {"ablation": kind, "site": name_sites(sites)}
            )
            runs.append((Patch(sites, source),))
    return Losses(sample, pd.DataFrame(rows), runs)


def lacks_keys(role: Role, sample: Sample) -> bool:
    """Whether a role that pools several keys never has more than one, as in very short prompts."""
    chunks = sample.batch.chunks(sample.model.chunk_size)
    return bool(role.keeps) and not any((role.keys(c).sum(dim=-1) > 1).any() for c in chunks)


def knockouts(sample: Sample, groups: dict[Role, Heads]) -> Losses:
    """Confine each group to its role's kept keys, and then all the groups of one role at once.

    One group alone can understate the use of the other keys, as another may have gathered them.
    """
    cases = [[role] for role in groups]
    for name in dict.fromkeys(role.name for role in groups):
        if len(together := [role for role in groups if role.name == name]) > 1:
            cases.append(together)

    def confined(roles: list[Role]) -> Confine:
        def among(batch: Batch) -> Tensor:
            return reduce(or_, (role.keys(batch) for role in roles))

        def kept(batch: Batch) -> Tensor:
            each = (r.keeps(batch) & batch.mask(r.queries)[..., None] for r in roles if r.keeps)
            return reduce(or_, each)

        sites = [Site("pattern", *head, role.queries) for role in roles for head in groups[role]]
        return Confine(sites, among, kept)

    names = pd.DataFrame(
        _name(sample, roles, sorted({head for role in roles for head in groups[role]}))
        for roles in cases
    )
    return Losses(sample, names, [(confined(roles),) for roles in cases])


def _name(sample: Sample, roles: Sequence[Role], heads: Sequence[Head]) -> dict[str, str]:
    return {
        "condition": sample.condition,
        "role": roles[0].name,
        "queries": " + ".join(role.queries for role in roles),
        "heads": name_heads(heads),
    }
