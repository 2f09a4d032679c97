"""What a user passes to a test at edges, checked and put in one form."""

from collections.abc import Iterable
from itertools import product

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Edge, Site

from .arguments import as_list
from .engine import graph

Edges = Edge | str | Iterable[Edge | str | Iterable[Edge | str]]
"""An edge, or a list of them. An inner list, or edges joined by ` + `, is patched together."""


def edge_groups(model: Model, edges: Edges | None, by_region: bool) -> list[list[Edge]]:
    entries = graph.all_edges(model.shape) if edges is None else as_list(edges)
    groups = [[edge for part in as_list(entry) for edge in _edges(part)] for entry in entries]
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


def _edges(given: object) -> list[Edge]:
    if isinstance(given, str):
        return [Edge.parse(text) for text in given.split(" + ")]
    if not isinstance(given, Edge):
        raise InputError(
            f"{given!r:.60} is not an edge; give an Edge, or text like embed -> L0H0.k"
        )
    return [given]
