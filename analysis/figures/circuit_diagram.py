"""A circuit as a column of nodes, with each edge an arc beside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Drawing:
    title: str
    edges: pd.DataFrame
    """`source`, `target`, a `weight` from 0 to 1, and a `style`: solid, faint or position."""
    roles: Mapping[Site, Sequence[str]]


@styled
def diagram(drawings: Sequence[Drawing]) -> Figure:
    columns = [_nodes(drawing) for drawing in drawings]
    rows = max(map(len, columns))
    height = min(20.0, max(5.0, 1.1 + 0.46 * rows))
    figure, axes = panels(1, len(drawings), height, WIDTH if len(drawings) > 1 else 0.7 * WIDTH)
    for ax, drawing, nodes in zip(axes[0], drawings, columns, strict=True):
        _draw(ax, drawing, nodes, max(rows, 9))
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
        look = {
            "solid": {"lw": 0.7 + 1.9 * edge.weight, "alpha": 0.9, "arrowstyle": "-|>"},
            "faint": {"lw": 0.5, "alpha": 0.16, "arrowstyle": "-"},
            "position": {"lw": 0.9, "alpha": 0.8, "arrowstyle": "-", "linestyle": ":"},
        }[edge.style]
        path = Path(points, [Path.MOVETO, *[Path.CURVE4] * 3])
        ax.add_patch(FancyArrowPatch(path=path, color=colour, mutation_scale=8, **look))
    ax.set(xlim=(-1, 1), ylim=(-0.6, rows - 0.4), title=drawing.title)
    ax.set_axis_off()


def _box(ax: Axes, site: Site, height: float, roles: Sequence[str]) -> None:
    is_head = site.head is not None
    face = "#dcecf7" if roles else "white" if is_head else "#eceef1"
    border = PALETTE[0] if roles else "#9aa5b1"
    corner, size = (-_HALF_WIDTH, height - _HALF_HEIGHT), (2 * _HALF_WIDTH, 2 * _HALF_HEIGHT)
    outline = "round,pad=0,rounding_size=0.025"
    ax.add_patch(FancyBboxPatch(corner, *size, outline, mutation_aspect=5, fc=face, ec=border))
    name = str(site).removesuffix(".z").replace(".mlp", " MLP")
    x, align = (0.02 - _HALF_WIDTH, "left") if roles else (0, "center")
    weight = "bold" if is_head else "normal"
    ax.text(x, height, name, ha=align, va="center", weight=weight, fontsize=8.5)
    lines, small = "\n".join(roles), 7.5 if len(roles) < 3 else 18 / len(roles)
    ax.text(_HALF_WIDTH - 0.02, height, lines, ha="right", va="center", fontsize=small)
