"""A discovered circuit: its diagram, its edges' scores, and the tests of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from iclprobe.circuits.engine.graph import node
from iclprobe.trained_models.network.sites import Site

from .style import GREY, PALETTE, SEQUENTIAL, WIDTH, panels, styled

FLOOR = 1e-5
"""Scores below this are drawn at it."""
_MAX_ROWS, _MAX_LABELS = 24, 72
_IN, _OUT = PALETTE[0], "#a8b0ba"


@styled
def edge_matrix(edges: pd.DataFrame, sources: Sequence[str], targets: Sequence[str]) -> Figure:
    cells = edges.pivot(index="source", columns="target", values="score").clip(lower=FLOOR)
    cells = cells.reindex(index=sources, columns=targets)
    figure, axes = panels(1, 1, min(9.0, 2.0 + 0.2 * len(sources)))
    ax, norm = axes[0, 0], LogNorm(FLOOR / 4, max(1.0, edges["score"].max()))
    colours = sns.color_palette(SEQUENTIAL, as_cmap=True)
    mesh = ax.pcolormesh(np.ma.masked_invalid(cells), cmap=colours, norm=norm, ec="white", lw=0.4)
    bar = figure.colorbar(mesh, ax=ax, label="score", pad=0.01, aspect=30, format="{x:g}")
    bar.ax.spines[:].set_visible(False)
    bar.minorticks_off()
    scale = min(1.0, 36 / len(targets))
    marks: dict[str, tuple[str, dict[str, Any]]] = {
        "in_circuit": (
            "in the circuit",
            {"s": 16 * scale, "fc": "white", "ec": "black", "lw": 0.5},
        ),
        "declared": ("declared", {"s": 110 * scale, "marker": "s", "fc": "none", "ec": PALETTE[1]}),
    }
    for column, (label, look) in marks.items():
        if len(rows := edges[edges[column].eq(True)]):
            x = cells.columns.get_indexer(rows["target"]) + 0.5
            ax.scatter(x, cells.index.get_indexer(rows["source"]) + 0.5, label=label, **look)
    for axis, names, turn in ((ax.xaxis, targets, 90), (ax.yaxis, sources, 0)):
        shown = slice(0, None, -(-len(names) // _MAX_LABELS))
        axis.set_ticks(np.arange(len(names))[shown] + 0.5, names[shown], rotation=turn, fontsize=8)
    ax.set(xlabel="target", ylabel="source")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper left")
    return figure


@styled
def faithfulness(curve: pd.DataFrame, size: int) -> Figure:
    figure, axes = panels(1, 1, 3.4)
    ax, x = axes[0, 0], curve["size"]
    for column, prefix, label, colour in (
        ("faithfulness", "", "top-ranked edges", _IN),
        ("random", "random_", "random edges, mean", GREY),
    ):
        ax.plot(x, curve[column], "o-", ms=3.5, color=colour, label=label)
        band = curve[f"{prefix}low"], curve[f"{prefix}high"]
        ax.fill_between(x, *band, color=colour, alpha=0.18, lw=0)
    ax.plot(x, curve["random_best"], ":", color=GREY, label="random edges, best draw")
    own = curve[x == size]
    label = f"the circuit ({size} edges)"
    ax.plot(own["size"], own["faithfulness"], "o", ms=10, mfc="none", mec="black", label=label)
    for level in (0, 1):
        ax.axhline(level, color="#c9ced6", lw=0.7, zorder=0)
    ax.set_xlabel("edges kept")
    if 0 < 5 * size < x.max():  # A small circuit would be lost in the corner.
        ax.set_xlabel(f"edges kept (logarithmic beyond {2 * size})")
        ax.set_xscale("symlog", linthresh=2 * size, linscale=1.5)
        ticks = [0, size, *x[x >= 2 * size]]
        ax.set_xticks(ticks, map(str, ticks))
        ax.minorticks_off()
    # Zero ablation can send predictions far out, which would flatten the part that matters.
    ax.set(ylabel="faithfulness", ylim=(max(-2.5, ax.get_ylim()[0]), 1.12))
    ax.set_xlim(left=-0.02 * min(x.max(), 4 * size or x.max()))
    figure.legend(loc="outside right upper")
    return figure


@styled
def completeness(table: pd.DataFrame) -> Figure:
    widest = table["gap"].abs().nlargest(_MAX_ROWS + 4).index
    rows = table.loc[widest].sort_index()
    figure, axes = panels(1, 2, 1.2 + 0.19 * len(rows), sharey=True, width_ratios=(2, 1))
    left, right = axes[0]
    y = np.arange(len(rows))
    _dots(left, rows, "model", y + 0.15, "model_", color=PALETTE[1], label="the model without them")
    _dots(left, rows, "circuit", y - 0.15, "circuit_", color=_IN, label="the circuit without them")
    _dots(right, rows, "gap", y, color="#374151")
    right.axvline(0, color="#c9ced6", lw=0.8, zorder=0)
    right.set_xlim(min(-0.1, right.get_xlim()[0]), max(0.1, right.get_xlim()[1]))
    names = [f"{row.removed} ({row.size})" for row in rows.itertuples()]
    left.set_yticks(y, names, fontsize=8)
    left.set(xlabel="faithfulness", ylabel="edges removed (how many)", ylim=(len(rows) - 0.3, -0.7))
    right.set(xlabel="gap: model − circuit")
    figure.legend(loc="outside upper center", ncols=2)
    return figure


@styled
def minimality(table: pd.DataFrame, threshold: float) -> Figure:
    """The costliest edges by name, and beside them all the edges if there are more."""
    table = table.sort_values("drop", ascending=False, ignore_index=True)
    named = table.head(_MAX_ROWS)
    figure, axes = panels(1, 1 + (len(table) > len(named)), 1.3 + 0.19 * max(len(named), 5))
    for ax, rows, size in zip(axes[0], (named, table), (4.0, 2.0), strict=False):
        for needed, label, colour in ((True, "above 0", _IN), (False, "not above 0", _OUT)):
            if len(own := rows[rows["needed"] == needed]):
                label = f"interval {label}" if ax is axes[0, -1] else ""
                _dots(
                    ax, own, "drop", own.index + 1, color=colour, label=label, ms=size, lw=size / 4
                )
        ax.axvline(0, color="#c9ced6", lw=0.8, zorder=0)
        ax.set(xlabel="drop in the circuit's faithfulness", ylim=(len(rows) * 1.02 + 0.7, 0))
    axes[0, 0].set_yticks(named.index + 1, named["source"] + " → " + named["target"], fontsize=8)
    if len(table) > len(named):
        ax = axes[0, 1]
        ax.set_xscale("symlog", linthresh=10.0 ** np.ceil(np.log10(threshold)))
        ax.axvline(threshold, color="black", lw=0.8, ls="--", label="pruning threshold")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(ylabel=f"all {len(table)} edges, by rank")
    figure.legend(loc="outside upper center", ncols=3)
    return figure


@styled
def attribution(edges: pd.DataFrame) -> Figure:
    """Each edge's estimate against its score, and how many of the top edges the estimate finds."""
    figure, axes = panels(1, 2, 4.0)
    left, right = axes[0]
    scores = edges[["score", "attribution"]].clip(lower=FLOOR)
    for inside, label, colour in ((False, "other edges", _OUT), (True, "in the circuit", _IN)):
        own = scores[edges["in_circuit"] == inside]
        left.scatter(own["score"], own["attribution"], s=14, color=colour, lw=0, label=label)
    limits = FLOOR / 2, 2 * max(1.0, scores.max(axis=None))
    left.plot(limits, limits, color="black", lw=0.7, zorder=0)
    left.set(xscale="log", yscale="log", xlim=limits, ylim=limits)
    left.set(xlabel="exact score", ylabel="attribution's estimate")
    left.minorticks_off()
    for axis in (left.xaxis, left.yaxis):
        axis.set_major_formatter("{x:g}")
    left.legend(loc="upper left")
    counts = range(1, int((edges["score"] > FLOOR).sum()) + 1)
    right.plot(counts, [found_share(edges, count) for count in counts], ".-", ms=3, color=_IN)
    right.set(
        xlabel="k", ylabel="share of the exact top k in attribution's top k", ylim=(-0.03, 1.03)
    )
    right.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def found_share(edges: pd.DataFrame, count: int) -> float:
    """An estimate at the floor finds nothing, whatever place a tie gives it."""
    estimated = edges[edges["attribution"] > FLOOR].nlargest(count, "attribution")
    return len(edges.nlargest(count, "score").index.intersection(estimated.index)) / count


def _dots(ax: Axes, rows: pd.DataFrame, column: str, y: Any, prefix: str = "", **look: Any) -> None:
    width = look.pop("lw", 1.0)
    ax.hlines(y, rows[f"{prefix}low"], rows[f"{prefix}high"], color=look["color"], lw=width)
    ax.plot(rows[column], y, "o", ms=look.pop("ms", 4), **look)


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
