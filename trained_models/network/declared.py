"""The circuit that a construction was designed to have: the truth that probes are judged by."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator

from ..base.errors import InputError, require_known
from ..base.settings import Settings
from .architecture import Architecture
from .sites import HEAD_COMPONENTS, Edge, Head, Site, name_heads


def _head(data: Any) -> Head:
    text = name_heads([data]) if isinstance(data, tuple) and len(data) == 2 else data
    try:
        site = Site.parse(f"{text}.z")
    except InputError:
        site = Site("embed")
    if site.layer is None or site.head is None:
        raise InputError(f"{data!r:.60} is not a head; write one like L2H0")
    return site.layer, site.head


def _edge(data: Any) -> Edge:
    edge = data if isinstance(data, Edge) else Edge.parse(str(data))
    edge.check()
    for site in (edge.source, edge.target):
        if site.head is None and site.component in HEAD_COMPONENTS:
            raise InputError(f"{edge} names no head at {site}; write one like L0H0.z -> L1H0.v")
    return edge


StoredHead = Annotated[
    Head, PlainValidator(_head), PlainSerializer(lambda head: name_heads([head]), when_used="json")
]
StoredEdge = Annotated[Edge, PlainValidator(_edge), PlainSerializer(lambda edge: str(edge))]


class DeclaredRole(Settings):
    """The heads that play `role` at the token set `queries`."""

    role: str
    queries: str
    heads: tuple[StoredHead, ...] = Field(min_length=1)


class DeclaredSubspace(Settings):
    """The residual columns from `start` up to `stop` that hold `name`."""

    name: str
    start: int = Field(ge=0)
    stop: int = Field(ge=1)


class Circuit(Settings):
    roles: tuple[DeclaredRole, ...] = ()
    """A role that is absent is not played."""
    edges: tuple[StoredEdge, ...] = ()
    """The edges that carry something about the prompt to the prediction."""
    position_edges: tuple[StoredEdge, ...] = ()
    """Edges that are needed but carry position alone, so no other prompt can disturb them."""
    uniform: bool | None = None
    """Whether the retrieving heads weigh the consistent inputs equally; None if undefined."""
    subspaces: tuple[DeclaredSubspace, ...] = ()

    def columns(self, name: str) -> slice:
        """Where the residual stream holds a named subspace."""
        known = {space.name: slice(space.start, space.stop) for space in self.subspaces}
        require_known("subspace", name, known)
        return known[name]

    def heads(self, role: str, queries: str) -> tuple[Head, ...]:
        """The heads that play a role, which may be none."""
        entries = [entry for entry in self.roles if (entry.role, entry.queries) == (role, queries)]
        return tuple(head for entry in entries for head in entry.heads)

    def check(self, shape: Architecture) -> None:
        """Raise unless a model of this shape has every site that the circuit names."""
        heads = [Site("z", *head) for entry in self.roles for head in entry.heads]
        for site in (*heads, *_ends(self.edges), *_ends(self.position_edges)):
            site.check(shape)
        if both := set(self.edges) & set(self.position_edges):
            raise InputError(f"{min(map(str, both))} is in edges and position_edges; keep one")
        for space in self.subspaces:
            if not space.start < space.stop <= shape.d_model:
                raise InputError(
                    f"the subspace {space.name!r} has columns {space.start} to {space.stop}; "
                    f"give a range within the width of {shape.d_model}"
                )


def _ends(edges: Iterable[Edge]) -> Iterator[Site]:
    return (site for edge in edges for site in (edge.source, edge.target))
