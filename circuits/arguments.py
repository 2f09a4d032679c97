"""What a user passes to a causal test, checked and put in one form."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import TypeVar

import torch

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Edge, Site
from iclprobe.trained_models.tasks import Batch, require_patching

from .engine import graph
from .pairs import Pairs

Address = TypeVar("Address", Site, Edge)

Group = Sequence[Site]
"""Sites that are patched together."""
Sites = Site | str | Iterable[Site | str | Iterable[Site | str]]
"""A site, or a list of them. An inner list, or `"L0.mlp + L1.mlp"`, is patched together."""
Edges = Edge | str | Iterable[Edge | str | Iterable[Edge | str]]
"""An edge, or a list of them. An inner list, or edges joined by ` + `, is patched together."""


def as_groups(sites: Sites) -> list[Group]:
    groups: list[Group] = [_group(entry, Site, "L2H0.z@labels") for entry in as_list(sites)]
    if not groups or not all(groups):
        raise InputError("a list of sites is empty; give at least one, like L2H0.z@labels")
    return groups


def edge_groups(model: Model, edges: Edges | None, by_region: bool) -> list[list[Edge]]:
    entries = graph.all_edges(model.shape) if edges is None else as_list(edges)
    groups = [_group(entry, Edge, "embed -> L0H0.k") for entry in entries]
    if not groups or not all(groups):
        raise InputError("a list of edges is empty; give at least one, like L0H0.z -> L1H0.v")
    if not by_region:
        return groups
    if placed := [edge for group in groups for edge in group if edge != graph.everywhere(edge)]:
        raise InputError(f"{placed[0]} already has positions; drop them, or drop by_region")
    return [
        [Edge(edge.source, edge.target.at(region)) for edge in group]
        for group, region in product(groups, model.task.regions)
    ]


def single_sites(given: object) -> list[Site | Edge]:
    sites: list[Site | Edge] = []
    for site in as_list(given):
        if isinstance(site, str) and " + " not in site:
            site = Edge.parse(site) if "->" in site else Site.parse(site.strip())
        if not isinstance(site, Site | Edge):
            raise InputError(
                f"{site!r:.60} is not one node or edge; estimates do not add up along a path, "
                "so patch a set exactly"
            )
        sites.append(site)
    if not sites:
        raise InputError("the list of sites is empty; give at least one, or None for all")
    return sites


def chosen_pairs(
    model: Model, counterfactual: str | None, condition: str | None, prompts: int, seed: int
) -> Iterator[Pairs]:
    """The same prompts for nodes and for edges, so that they can be compared row by row."""
    require_patching(model.task, prompts, 2)
    task = model.task
    for name in task.chosen_conditions(condition):
        for change in task.counterfactuals if counterfactual is None else [counterfactual]:
            generator = stream(seed, "patch", name, change)
            yield Pairs.sample(task, name, change, prompts, generator, model)


def ablation_prompts(
    model: Model, condition: str | None, prompts: int, seed: int, borrowing: Sequence[Site] = ()
) -> Iterator[tuple[str, Batch, Batch]]:
    """Each condition, its prompts and as many unrelated ones: the same for nodes and for edges.

    The sites in `borrowing` will take their values from those.
    """
    require_patching(model.task, prompts, 2)
    for name in model.task.chosen_conditions(condition):
        generator = stream(seed, "ablate", name)
        batch, reference = (model.task.sample(prompts, generator, name) for _ in range(2))
        reference = model.task.for_ablation(batch, reference)
        warn_if_moved(borrowing, batch, reference, stacklevel=5)
        yield name, batch, reference


def warn_if_moved(
    sites: Iterable[Site], batch: Batch, unrelated: Batch, stacklevel: int = 4
) -> None:
    for site in {own.positions: own for own in sites}.values():
        if not torch.equal(site.mask(batch), site.mask(unrelated)):
            warnings.warn(
                f"the tokens of {site} are at other places in other prompts, so they get the "
                "values of other tokens, and the result may mislead; use prompts of one layout, "
                "or patch",
                stacklevel=stacklevel,
            )


def _group(entry: object, kind: type[Address], example: str) -> list[Address]:
    group = []
    for given in as_list(entry):
        if isinstance(given, str):
            group += [kind.parse(text.strip()) for text in given.split(" + ")]
        elif isinstance(given, kind):
            group.append(given)
        else:
            name = "a Site" if kind is Site else "an Edge"
            raise InputError(
                f"{given!r:.60} is not {name.lower()}; give {name}, or text like {example}"
            )
    return group


def as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
