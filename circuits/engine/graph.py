"""The model as a graph: what writes to the stream, what reads it, and the edges between."""

from collections.abc import Sequence
from dataclasses import replace

from jaxtyping import Bool
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.network.architecture import Architecture
from iclprobe.trained_models.network.sites import HEAD_COMPONENTS, Edge, Site
from iclprobe.trained_models.tasks import Batch

EMBED, READOUT = Site("embed"), Site("readout")


def sources(shape: Architecture) -> list[Site]:
    return [EMBED, *_by_layer(shape, "z")]


def targets(shape: Architecture) -> list[Site]:
    return [*_by_layer(shape, "qkv"), READOUT]


def _by_layer(shape: Architecture, components: str) -> list[Site]:
    sites = []
    for layer in range(shape.n_layers):
        sites += [Site(part, layer, head) for head in range(shape.n_heads) for part in components]
        sites += [] if shape.attn_only else [Site("mlp", layer)]
    return sites


def all_edges(shape: Architecture) -> list[Edge]:
    writers = sources(shape)
    pairs = (Edge(source, target) for target in targets(shape) for source in writers)
    return [edge for edge in pairs if edge.runs_forward(shape.parallel_attn_mlp)]


def node(site: Site) -> Site:
    """The head, MLP, embedding or readout that an end of an edge belongs to."""
    component = "z" if site.component in HEAD_COMPONENTS else site.component
    return Site(component, site.layer, site.head)


def everywhere(edge: Edge) -> Edge:
    return Edge(edge.source.at(None), edge.target.at(None))


def expand(edge: Edge, shape: Architecture) -> list[Edge]:
    """`edge` with each head named. Raises unless the model has it."""
    if shape.normalises_stream:
        raise InputError(
            "this model normalises its stream itself, so the stream is no sum of what its heads "
            "and MLPs write, and it has no edges; use probe, or patch its nodes"
        )
    edge.check(shape.parallel_attn_mlp)
    edge.source.check(shape)
    edge.target.check(shape)

    def heads(site: Site) -> list[Site]:
        if site.head is None and site.component in HEAD_COMPONENTS:
            return [replace(site, head=head) for head in range(shape.n_heads)]
        return [site]

    return [Edge(source, target) for source in heads(edge.source) for target in heads(edge.target)]


def edge_mask(edge: Edge, batch: Batch) -> Bool[Tensor, "batch pos"]:
    """Where `edge` lies. Only attention crosses positions, so both of its ends lie there."""
    return edge.source.mask(batch) & edge.target.mask(batch)


def require_positions(edges: Sequence[Edge], batch: Batch) -> None:
    for edge in {(edge.source.positions, edge.target.positions): edge for edge in edges}.values():
        if not edge_mask(edge, batch).any():
            raise InputError(
                f"{edge} lies at no position: an edge stays at its token, so name the positions "
                "at one end only (for k and v, they are the keys)"
            )
