"""The model as a graph: what writes to the residual stream, what reads it, and the edges between.

Stages count the steps of a forward pass: 2l for layer l's heads, 2l + 1 for its MLP, and last the
readout. An edge runs from a source to a target at any later stage.
"""

from collections.abc import Sequence
from dataclasses import replace

from jaxtyping import Bool
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.network.architecture import Architecture
from iclprobe.trained_models.network.sites import HEAD_COMPONENTS, Edge, Site
from iclprobe.trained_models.tasks import Batch

EMBED, READOUT = Site("embed"), Site("readout")
SOURCES = ("embed", "z", "mlp")
TARGETS = ("q", "k", "v", "mlp", "readout")


def stage(site: Site, shape: Architecture) -> int:
    if site.layer is None:
        return -1 if site.component == "embed" else 2 * shape.n_layers
    return 2 * site.layer + (site.component == "mlp")


def precedes(source: Site, target: Site, shape: Architecture) -> bool:
    """A parallel block's MLP does not read its own layer's heads."""
    beside = shape.parallel_attn_mlp and target.component == "mlp"
    return stage(source, shape) < stage(target, shape) - beside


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
    return [
        Edge(source, target)
        for target in targets(shape)
        for source in writers
        if precedes(source, target, shape)
    ]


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
            "and MLPs write, and it has no edges; name nodes, such as L0H0.z"
        )
    if edge.source.component not in SOURCES or edge.target.component not in TARGETS:
        raise InputError(
            f"no edge {edge}: an edge runs from one of {', '.join(SOURCES)} "
            f"to one of {', '.join(TARGETS)}"
        )
    edge.source.check(shape)
    edge.target.check(shape)
    if not precedes(edge.source, edge.target, shape):
        raise InputError(f"no edge {edge}: the source must be computed before the target")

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
