"""A discovered circuit: its edges' scores, and the tests of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .style import GREY, PALETTE, SEQUENTIAL, panels, styled

FLOOR = 1e-5
"""Scores below this are drawn at it."""
MAX_SOURCES, MAX_TARGETS = 44, 72
_MAX_ROWS = 24
_IN, _OUT = PALETTE[0], "#a8b0ba"


@styled
def edge_matrix(
    edges: pd.DataFrame, column: str, sources: Sequence[str], targets: Sequence[str]
) -> Figure:
    """Of a large model, only the sources and targets that have the highest values of `column`."""

    def strongest(names: Sequence[str], end: str, count: int) -> Sequence[str]:
        top = edges.groupby(end)[column].max().nlargest(count).index
        return names if len(names) <= count else [name for name in names if name in top]

    sources = strongest(sources, "source", MAX_SOURCES)
    targets = strongest(targets, "target", MAX_TARGETS)
    edges = edges[edges["source"].isin(sources) & edges["target"].isin(targets)]
    cells = edges.pivot(index="source", columns="target", values=column).clip(lower=FLOOR)
    cells = cells.reindex(index=sources, columns=targets)
    figure, axes = panels(1, 1, min(9.0, 2.0 + 0.2 * len(sources)))
    ax, norm = axes[0, 0], LogNorm(FLOOR / 4, max(1.0, edges[column].max()))
    name = "score" if column == "score" else "estimated score"
    colours = sns.color_palette(SEQUENTIAL, as_cmap=True)
    mesh = ax.pcolormesh(np.ma.masked_invalid(cells), cmap=colours, norm=norm, ec="white", lw=0.4)
    bar = figure.colorbar(mesh, ax=ax, label=name, pad=0.01, aspect=30, format="{x:g}")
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
        axis.set_ticks(np.arange(len(names)) + 0.5, names, rotation=turn, fontsize=8)
    ax.set(xlabel="target", ylabel="source")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper left")
    return figure


@styled
def faithfulness(curve: pd.DataFrame, size: int) -> Figure:
    """Below it, the share of the metric that is recovered, if the curve has one."""
    has_metric = "recovered" in curve
    figure, axes = panels(1 + has_metric, 1, 3.4 + 2.2 * has_metric, sharex=True)
    ax, x = axes[0, 0], curve["size"]
    _against_random(ax, curve, size, ("faithfulness", ""), ("random", "random_"))
    ax.plot(x, curve["random_best"], ":", color=GREY, label="random edges, best draw")
    figure.legend(loc="outside right upper")
    if has_metric:
        names = [(name, f"{name}_") for name in ("recovered", "random_recovered")]
        _against_random(axes[1, 0], curve, size, *names)
        axes[1, 0].set_ylabel("share of the metric recovered")
    axes[-1, 0].set_xlabel("edges kept")
    if 0 < 5 * size < x.max():  # A small circuit would be lost in the corner.
        axes[-1, 0].set_xlabel(f"edges kept (logarithmic beyond {2 * size})")
        ax.set_xscale("symlog", linthresh=2 * size, linscale=1.5)
        ticks = [0, size, *x[x >= 2 * size]]
        ax.set_xticks(ticks, map(str, ticks))
        ax.minorticks_off()
    # Zero ablation can send predictions far out, which would flatten the part that matters.
    lowest = -3.5 if has_metric else -2.5
    ax.set(ylabel="faithfulness", ylim=(max(lowest, ax.get_ylim()[0]), 1.12 + 0.1 * has_metric))
    ax.set_xlim(left=-0.02 * min(x.max(), 4 * size or x.max()))
    return figure


def _against_random(ax: Axes, curve: pd.DataFrame, size: int, *columns: tuple[str, str]) -> None:
    """`columns` are the ranked edges' and the random ones', each with its interval's prefix."""
    x, looks = curve["size"], (("top-ranked edges", _IN), ("random edges, mean", GREY))
    for (column, prefix), (label, colour) in zip(columns, looks, strict=True):
        ax.plot(x, curve[column], "o-", ms=3.5, color=colour, label=label)
        band = curve[f"{prefix}low"], curve[f"{prefix}high"]
        ax.fill_between(x, *band, color=colour, alpha=0.18, lw=0)
    own, label = curve[columns[0][0]][x == size], f"the circuit ({size} edges)"
    ax.plot(size, own, "o", ms=10, mfc="none", mec="black", label=label)
    for level in (0, 1):
        ax.axhline(level, color="#c9ced6", lw=0.7, zorder=0)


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
    figure.legend(loc="outside lower center", ncols=2)
    return figure


@styled
def minimality(table: pd.DataFrame, threshold: float) -> Figure:
    """The costliest edges by name, and beside them all the edges if there are more."""
    table = table.sort_values("drop", ascending=False, ignore_index=True)
    named = table if len(table) <= _MAX_ROWS + 8 else table.head(_MAX_ROWS)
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
    ax = axes[0, -1]
    if len(table) > _MAX_ROWS:
        ax.set_xscale("symlog", linthresh=10.0 ** np.ceil(np.log10(threshold)))
        ax.xaxis.set_major_formatter("{x:g}")
    if len(table) > len(named):
        ax.axvline(threshold, color="black", lw=0.8, ls="--", label="pruning threshold")
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(ylabel=f"all {len(table)} edges, by rank")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


@styled
def attribution(edges: pd.DataFrame) -> Figure:
    """Each edge's estimate against its score, and how many of the top edges the estimate finds.

    The second is left out unless every edge has an exact score.
    """
    is_whole, edges = edges["score"].notna().all(), edges.dropna(subset="score")
    figure, axes = panels(1, 2, 4.0) if is_whole else panels(1, 1, 4.0)
    left, right = axes[0, 0], axes[0, -1]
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
    if not is_whole:
        left.set_box_aspect(1)
        return figure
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
