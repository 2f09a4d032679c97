"""Attention against the roles."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclprobe.probes.views import MeanPattern

from .style import GREY, SEQUENTIAL, WIDTH, colour_bar, grid, heatmap, panels, prompts_title, styled
from .ticks import label_cells

_DIFFERENCE = "observed − predicted"
_TOKEN_SIZE = 6


def labelled(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(
        name="L" + table["layer"].astype(str) + "H" + table["head"].astype(str),
        label=table["role"] + " (" + table["queries"] + ")",
    )


@styled
def heads_by_roles(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """Each head's lift on each role, with a panel for each titled attention table."""
    grids = {title: grid(labelled(t), "label", "name", "lift") for title, t in tables.items()}
    columns = min(2, len(grids)) if max(g.shape[1] for g in grids.values()) <= 10 else 1
    rows = -(-len(grids) // columns)
    height = rows * (0.75 + 0.3 * max(len(cells) for cells in grids.values())) + 0.2
    figure, axes = panels(rows, columns, height)
    for index, (title, cells) in enumerate(grids.items()):
        ax = axes.flat[index]
        heatmap(ax, cells, numbers=cells.shape[1] <= 20)
        ax.set_title(title)
        ax.tick_params(axis="x", rotation=90 if cells.shape[1] > 16 else 0, labelsize=8)
        if index % columns and cells.index.equals(list(grids.values())[index - 1].index):
            ax.set_yticks([])
    for ax in axes.flat[len(grids) :]:
        ax.set_visible(False)
    colour_bar(figure, axes, "lift", shrink=min(1, 2.5 / height), pad=0.02)
    return figure


@styled
def predicted_and_observed(patterns: Mapping[str, MeanPattern]) -> Figure:
    """For each condition, the prediction and each head. A lone head has its difference too."""
    maps: list[tuple[str, str, pd.DataFrame] | None] = []
    for condition, pattern in patterns.items():
        own = {"predicted": pattern.predicted}
        own |= {f"observed in {head}": cells for head, cells in pattern.observed.items()}
        if len(pattern.observed) == 1:
            own[_DIFFERENCE] = next(iter(pattern.observed.values())) - pattern.predicted
        maps += [(prompts_title(condition), title, cells) for title, cells in own.items()]
        maps += [None] * (-len(maps) % 3)
    tallest = max(len(pattern.predicted) for pattern in patterns.values())
    rows = len(maps) // 3
    figure, axes = panels(rows, 3, rows * (1.1 + 0.1 * min(tallest, 32)) + 0.7)
    scales = {}
    for index, (ax, drawn) in enumerate(zip(axes.flat, maps, strict=True)):
        ax.set_visible(drawn is not None)
        if drawn:
            prompts, title, cells = drawn
            names = {"name_rows": not index % 3, "name_keys": not any(maps[index + 3 :: 3])}
            _token_map(ax, cells, f"{prompts}\n{title}", title == _DIFFERENCE, **names)
            scales["difference" if title == _DIFFERENCE else "attention"] = ax
    for (name, ax), columns in zip(scales.items(), (axes[:, :2], axes[:, 2:]), strict=False):
        place = {"location": "bottom", "pad": 0.02, "shrink": 0.6 / columns.shape[1], "aspect": 25}
        colour_bar(figure, columns, name, of=ax, **place)
    return figure


@styled
def against_quantities(points: Mapping[str, pd.DataFrame]) -> Figure:
    """A row for each condition, and in it a panel for each head: its weights and what they follow.

    A theory that a head bears out shows as a curve, and one that it does not as a cloud.
    """
    columns = max(table["head"].nunique() for table in points.values())
    width = WIDTH * max(columns, 2) / 4
    figure, axes = panels(len(points), columns, 2.4 * len(points), width)
    for row, (condition, table) in zip(axes, points.items(), strict=True):
        heads = table.groupby("head", sort=False)
        for ax, (head, own) in zip(row, heads, strict=False):
            ax.scatter(own["value"], own["attention"], s=5, alpha=0.3, lw=0, rasterized=True)
            ax.set(title=head, xlabel=own["quantity"].iloc[0])
            low, high = min(own["attention"].min(), 0), max(own["attention"].max(), 0)
            margin = 0.04 * (high - low or 1)
            ax.set_ylim(low - margin, (high if high > low else 1) + margin)
        for ax in row[len(heads) :]:
            ax.set_visible(False)
        row[0].set_ylabel(f"{prompts_title(condition)}\nattention")
    return figure


@styled
def side_by_side(patterns: Mapping[str, Mapping[str, pd.DataFrame]]) -> Figure:
    """For each condition, its titled attention maps, three to a row."""
    maps: list[tuple[str, pd.DataFrame] | None] = []
    for condition, own in patterns.items():
        maps += [(f"{prompts_title(condition)}\n{title}", cells) for title, cells in own.items()]
        maps += [None] * (-len(maps) % 3)
    rows, tallest = len(maps) // 3, max(len(drawn[1]) for drawn in maps if drawn)
    lines = max(drawn[0].count("\n") for drawn in maps if drawn)
    figure, axes = panels(rows, 3, rows * (0.9 + 0.16 * lines + 0.1 * min(tallest, 32)) + 0.1)
    for ax, drawn in zip(axes.flat, maps, strict=True):
        ax.set_visible(drawn is not None)
        if drawn:
            _token_map(ax, drawn[1], drawn[0])
    colour_bar(figure, axes, "attention", pad=0.01, shrink=min(1, 1.5 / rows))
    return figure


def _token_map(
    ax: Axes,
    cells: pd.DataFrame,
    title: str,
    signed: bool = False,
    name_rows: bool = True,
    name_keys: bool = True,
) -> None:
    """Rows that are labelled by prompt and query are single prompts, with lines between them."""
    heatmap(ax, cells, signed=signed, numbers=False, ticks="")
    ax.set_title(title, fontsize=9.5)
    if name_keys:
        ax.set_xlabel("key", fontsize=8, labelpad=1)
        label_cells(ax.xaxis, list(cells.columns), _TOKEN_SIZE)
    queries = "query"
    if cells.index.nlevels > 1:
        starts = np.flatnonzero(np.diff(cells.index.get_level_values(0))) + 1
        ax.hlines(starts, 0, cells.shape[1], color=GREY, lw=0.6)
        queries += f", in {len(starts) + 1} prompts" if len(starts) else ", in one prompt"
    if name_rows:
        ax.set_ylabel(queries, fontsize=8)
        label_cells(ax.yaxis, list(cells.index.get_level_values(-1)), _TOKEN_SIZE)


@styled
def division_of_labour(splits: Mapping[str, pd.DataFrame]) -> Figure:
    """Lift of the heads that hold a role. Each table is split by the column that names it."""
    tables = {by: labelled(table.assign(group=table[by])) for by, table in splits.items()}
    members = next(iter(tables.values())).drop_duplicates(["condition", "label", "name"])
    counts = members.groupby("condition", sort=False).size().clip(upper=32)
    height = sum(0.75 + 0.21 * count for count in counts)
    figure, axes = panels(len(counts), len(splits), height, height_ratios=list(counts + 1))
    for row, condition in zip(axes, counts.index, strict=True):
        for ax, (by, table) in zip(row, tables.items(), strict=True):
            own = table[table["condition"] == condition]
            cells = grid(own.assign(row=own["label"] + "  " + own["name"]), "row", "group", "lift")
            cells = cells.sort_index(axis=1) if by == "example" else cells
            heatmap(ax, cells, ticks="xy" if ax is row[0] else "x")
            ax.set_title(f"{prompts_title(condition)}, by {by}")
    colour_bar(figure, axes, "lift", shrink=min(1, 2.5 / height), pad=0.02)
    return figure


@styled
def mean_and_single(mean: pd.DataFrame, single: pd.DataFrame, title: str) -> Figure:
    """Where a head looks on average, and in one prompt."""
    figure, axes = panels(1, 2, 3.3)
    _head_map(figure, axes[0, 0], mean, "mean attention")
    _head_map(figure, axes[0, 1], single, "in one prompt")
    figure.suptitle(title)
    return figure


def _head_map(figure: Figure, ax: Axes, cells: pd.DataFrame, title: str) -> None:
    _token_map(ax, cells, title)
    if not np.allclose(cells.sum(axis=1), 1, atol=1e-3):  # ReLU weights have no natural scale.
        ax.collections[0].set_clim(0, cells.to_numpy().max() or 1)
    colour_bar(figure, [ax], "", pad=0.02)


@styled
def against_values(mean: pd.DataFrame, points: pd.DataFrame, title: str) -> Figure:
    """Where a head looks on average, and how its attention moves with the tokens' values."""
    figure, axes = panels(1, 3, 3.3)
    _head_map(figure, axes[0, 0], mean, "mean attention")
    figure.suptitle(title)
    plane, gap = axes[0, 1:]
    points = points.assign(gap=points["key"] - points["query"])
    discrete = points["key"].nunique() <= 8
    shown = points.groupby(["query", "key"], as_index=False).mean() if discrete else points
    dots = plane.scatter(
        *(shown[name] for name in ("query", "key")),
        c=shown["attention"],
        s=900 if discrete else 7,
        cmap=SEQUENTIAL,
        vmin=0,
        vmax=np.quantile(shown["attention"], 0.99),
        linewidths=0,
        rasterized=True,
    )
    plane.margins(0.4 if discrete else 0.03)
    plane.set(xlabel="query token's value", ylabel="key token's value", title="relative attention")
    figure.colorbar(dots, ax=plane, pad=0.02).ax.spines[:].set_visible(False)
    sns.scatterplot(points, x="gap", y="attention", s=5, alpha=0.25, lw=0, rasterized=True, ax=gap)
    bins = points["gap"] if discrete else pd.qcut(points["gap"], 24, duplicates="drop")
    trend = points.groupby(bins.rename("bin"), observed=True).mean()
    gap.plot(trend["gap"], trend["attention"], color="black", label="mean")
    gap.set(xlabel="key's value − query's value", ylabel="relative attention", ylim=(0, None))
    gap.legend()
    figure.set_layout_engine("constrained", wspace=0.06)
    return figure
