"""A circuit's nodes and edges: in one column, or by layer and head where they are many."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

from iclprobe.circuits.engine.graph import node
from iclprobe.trained_models.network.sites import Site

from .style import GREY, PALETTE, WIDTH, panels, styled

# By the component that an edge enters: its name, colour, and where on the node it arrives.
_PORTS = {
    "q": ("into Q", PALETTE[0], 0.09),
    "k": ("into K", PALETTE[1], -0.09),
    "v": ("into V", PALETTE[2], -0.27),
    "mlp": ("into an MLP or the readout", "#4b5563", -0.15),
    "readout": ("", "#4b5563", -0.15),
}
_HALF_WIDTH, _HALF_HEIGHT, _OUTLET, _REACH = 0.36, 0.38, 0.27, 0.72
_MAX_IN_A_COLUMN = 30


@dataclass(frozen=True)
class Drawing:
    title: str
    edges: pd.DataFrame
    """`source`, `target`, a `weight` from 0 to 1, and a `style`: solid, faint or position."""
    roles: Mapping[Site, Sequence[str]]

    @property
    def is_grid(self) -> bool:
        return len(_nodes(self)) > _MAX_IN_A_COLUMN


@styled
def diagram(drawings: Sequence[Drawing]) -> Figure:
    columns = [_nodes(drawing) for drawing in drawings]
    rows = max(
        1.6 * (2 + (nodes[-2].layer or 0)) if drawing.is_grid else len(nodes)
        for drawing, nodes in zip(drawings, columns, strict=True)
    )
    height = min(20.0, max(5.0, 1.1 + 0.46 * rows))
    is_wide = len(drawings) > 1 or drawings[0].is_grid
    figure, axes = panels(1, len(drawings), height, WIDTH if is_wide else 0.7 * WIDTH)
    for ax, drawing, nodes in zip(axes[0], drawings, columns, strict=True):
        if drawing.is_grid:
            _draw_grid(ax, drawing, nodes)
        else:
            _draw(ax, drawing, nodes, max(round(rows), 9))
    handles = [
        Line2D([], [], color=c, lw=2.2, label=name) for name, c, _ in _PORTS.values() if name
    ]
    if any((drawing.edges["style"] == "position").any() for drawing in drawings):
        handles.append(Line2D([], [], color=GREY, lw=1, ls=":", label="carries position alone"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure


def _nodes(drawing: Drawing) -> list[Site]:
    """In the order of the forward pass."""
    ends = [*drawing.edges["source"], *drawing.edges["target"]]
    inner = {site for end in ends if (site := node(Site.parse(end))).layer is not None}
    inner |= drawing.roles.keys()
    ordered = sorted(inner, key=lambda site: (site.layer, site.head is None, site.head))
    return [Site("embed"), *ordered, Site("readout")]


def _draw(ax: Axes, drawing: Drawing, nodes: Sequence[Site], rows: int) -> None:
    """Every panel spans `rows`, so that the embeddings and the readouts are level."""
    heights = {site: row * (rows - 1) / (len(nodes) - 1) for row, site in enumerate(nodes)}
    for site, height in heights.items():
        _box(ax, site, height, drawing.roles.get(site, ()))
    for edge in drawing.edges.sort_values("weight").itertuples():
        source, target = Site.parse(edge.source), Site.parse(edge.target)
        _, colour, offset = _PORTS[target.component]
        start, stop = heights[node(source)] + _OUTLET, heights[node(target)] + offset
        side = 1 if target.head is None else -1
        near = side * _HALF_WIDTH
        far = near + side * _REACH * (0.12 + ((stop - start) / rows) ** 0.7)
        points = [(near, start), (far, start), (far, stop), (near, stop)]
        _arrow(ax, points, colour, edge)
    ax.set(xlim=(-1, 1), ylim=(-0.6, rows - 0.4), title=drawing.title)
    ax.set_axis_off()


def _draw_grid(ax: Axes, drawing: Drawing, nodes: Sequence[Site]) -> None:
    """A row for each layer and a column for each head. Nodes with only faint edges are pale."""
    heads, top = 1 + max(site.head or 0 for site in nodes), 1 + (nodes[-2].layer or 0)
    places = {nodes[0]: ((heads - 1) / 2, -1.0), nodes[-1]: ((heads - 1) / 2, top + 0.3)}
    places |= {s: (heads + 0.3 if s.head is None else s.head, s.step) for s in nodes[1:-1]}
    solid = drawing.edges[drawing.edges["style"] != "faint"]
    strong = {node(Site.parse(end)) for end in (*solid["source"], *solid["target"])}
    size = min(8.0, 110 / heads, 200 / top)
    for site, (x, y) in places.items():
        roles, ink = drawing.roles.get(site, ()), "black" if site in strong else "#8a939e"
        face = "#dcecf7" if roles else "#eceef1" if site.head is None else "white"
        box = {"boxstyle": "round,pad=0.3", "fc": face, "ec": ink, "lw": 0.6}
        look: dict[str, Any] = {"ha": "center", "va": "center", "color": ink, "fontsize": size}
        ax.text(x, y, _name(site), weight="bold" if site in strong else None, bbox=box, **look)
        ax.text(x, y + 0.2, "\n".join(roles), ha="center", va="bottom", fontsize=0.8 * size)
    for edge in drawing.edges.sort_values("weight").itertuples():
        source, target = Site.parse(edge.source), Site.parse(edge.target)
        _, colour, offset = _PORTS[target.component]
        (x, start), (to, stop) = places[node(source)], places[node(target)]
        start, stop, to = start + 0.12, stop - 0.12, to - 1.2 * (offset + 0.09)
        bend = min(1.2, (stop - start) / 2)
        _arrow(ax, [(x, start), (x, start + bend), (to, stop - bend), (to, stop)], colour, edge)
    ax.set(xlim=(-0.6, heads + 1), ylim=(-1.4, top + 0.7), title=drawing.title)
    ax.set_axis_off()


def _arrow(ax: Axes, points: Sequence[tuple[float, float]], colour: Any, edge: Any) -> None:
    look = {
        "solid": {"lw": 0.7 + 1.9 * edge.weight, "alpha": 0.9, "arrowstyle": "-|>"},
        "faint": {"lw": 0.5, "alpha": 0.16, "arrowstyle": "-"},
        "position": {"lw": 0.9, "alpha": 0.8, "arrowstyle": "-", "linestyle": ":"},
    }[edge.style]
    path = Path(points, [Path.MOVETO, *[Path.CURVE4] * 3])
    ax.add_patch(FancyArrowPatch(path=path, color=colour, mutation_scale=8, **look))


def _name(site: Site) -> str:
    return str(site).removesuffix(".z").replace(".mlp", " MLP")


def _box(ax: Axes, site: Site, height: float, roles: Sequence[str]) -> None:
    is_head = site.head is not None
    face = "#dcecf7" if roles else "white" if is_head else "#eceef1"
    border = PALETTE[0] if roles else "#9aa5b1"
    corner, size = (-_HALF_WIDTH, height - _HALF_HEIGHT), (2 * _HALF_WIDTH, 2 * _HALF_HEIGHT)
    outline = "round,pad=0,rounding_size=0.025"
    ax.add_patch(FancyBboxPatch(corner, *size, outline, mutation_aspect=5, fc=face, ec=border))
    x, align = (0.02 - _HALF_WIDTH, "left") if roles else (0, "center")
    weight = "bold" if is_head else "normal"
    ax.text(x, height, _name(site), ha=align, va="center", weight=weight, fontsize=8.5)
    lines, small = "\n".join(roles), 7.5 if len(roles) < 3 else 18 / len(roles)
    ax.text(_HALF_WIDTH - 0.02, height, lines, ha="right", va="center", fontsize=small)
