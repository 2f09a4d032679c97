"""The causal tables of a report: patching maps, unexplained heads, ablations and knockouts."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from operator import or_

import pandas as pd
from torch import Tensor

from iclprobe.circuits.engine import Ablation, changes_under
from iclprobe.circuits.engine.interventions import Confine
from iclprobe.circuits.patching import ablation_losses, loss_rises, patch_effects
from iclprobe.probes.roles import Role
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site, name_heads
from iclprobe.trained_models.tasks import Batch

from .evidence import Edits, Heads, Sample, Whole, outputs_of, sites_of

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


def unexplained_heads(
    patching: pd.DataFrame, fresh: Sample, explained: Heads, threshold: float
) -> pd.DataFrame:
    """Heads with a large effect, of either sign, and no role.

    Each head's strongest site is picked from the map, and then measured on `fresh` prompts, so
    that being the largest of many does not inflate it.
    """
    singles = patching.dropna(subset="head").sort_values(
        "effect", key=abs, ascending=False, kind="stable"
    )
    strongest = {
        Whole((Site.parse(best.site),), best.counterfactual): (head, best.site)
        for best in singles.drop_duplicates(["layer", "head"]).itertuples()
        if (head := (int(best.layer), int(best.head))) not in explained
        and max(best.high, -best.low) >= threshold
    }
    fresh.prepare((patch,) for patch in strongest)
    rows = [
        {**found, "heads": name_heads([head]), "site": site}
        for patch, (head, site) in strongest.items()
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


def ablations(
    sample: Sample, reference: Sample, groups: dict[Role, Heads], full: bool = True
) -> pd.DataFrame:
    """Necessity: each group's tested site under resample ablation, and if `full`, mean too."""
    kinds: tuple[Ablation, ...] = ("mean", "resample") if full else ("resample",)
    sites = [sites_of(role.test, heads) for role, heads in groups.items()]
    names = _names(sample.condition, [([role], heads) for role, heads in groups.items()])
    losses = partial(ablation_losses, sample.model, sample.batch, reference.batch, sites)
    return pd.concat(names.join(losses(kind, sample.engine, sample.intact)) for kind in kinds)


def lacks_keys(role: Role, sample: Sample) -> bool:
    """Whether a role that pools several keys never has more than one, as in very short prompts."""
    chunks = sample.batch.chunks(sample.model.chunk_size)
    return bool(role.keeps) and not any((role.keys(c).sum(dim=-1) > 1).any() for c in chunks)


def knockouts(sample: Sample, groups: dict[Role, Heads]) -> pd.DataFrame:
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

    moved = changes_under(sample.model, sample.batch, [*map(confined, cases)], sample.engine)
    predictions = sample.intact + moved
    heads = [tuple(sorted({head for role in roles for head in groups[role]})) for roles in cases]
    names = _names(sample.condition, list(zip(cases, heads, strict=True)))
    return names.join(loss_rises(sample.model, sample.batch, predictions, sample.intact))


def _names(condition: str, cases: Sequence[tuple[list[Role], Heads]]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "condition": condition,
            "role": roles[0].name,
            "queries": " + ".join(role.queries for role in roles),
            "heads": name_heads(heads),
        }
        for roles, heads in cases
    )
