"""Heatmaps of effects and scores: by layer and region, and by layer and head."""

from collections.abc import Sequence
from statistics import NormalDist

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .style import WIDTH, colour_bar, explain_blank, grid, heatmap, panels, prompts_title, styled

_COLUMNS = 2


def without_noise(
    table: pd.DataFrame, value: str, prefix: str = "", cells: int = 1
) -> pd.DataFrame:
    """Sets to 0, which is drawn blank, each `value` that is not shown to differ from 0.

    The 95% intervals, `prefix` + `low` and `high`, are first widened as Bonferroni's correction for
    so many `cells` would widen a normal one.
    """
    quantile = NormalDist().inv_cdf
    wider = quantile(0.025 / cells) / quantile(0.025)
    low, high = (table[value] + wider * (table[prefix + e] - table[value]) for e in ("low", "high"))
    return table.assign(**{value: table[value].mask((low <= 0) & (high >= 0), 0.0)})


@styled
def lift_by_layer_and_head(attention: pd.DataFrame) -> Figure:
    """A panel for each role and condition."""
    claims = attention.groupby(["role", "queries", "condition"], sort=False)
    rows, columns = -(-len(claims) // _COLUMNS), min(_COLUMNS, len(claims))
    figure, axes = panels(rows, columns, rows * _height(attention))
    for ax, ((role, queries, condition), table) in zip(axes.flat, claims, strict=False):
        _layers_by_heads(ax, table, "lift")
        ax.set_title(f"{role} ({queries}), {prompts_title(condition)}")
    for ax in axes.flat[len(claims) :]:
        ax.set_visible(False)
    colour_bar(figure, axes, "lift", shrink=0.7 / rows, pad=0.02)
    return figure


@styled
def coarse_maps(table: pd.DataFrame) -> Figure:
    """One condition's map. For each counterfactual: the residual stream, and single heads."""
    maps = list(table.groupby("counterfactual", sort=False))
    figure, axes = panels(len(maps), 2, len(maps) * _height(table), width_ratios=[2, 3])
    for (stream, heads), (name, rows) in zip(axes, maps, strict=True):
        heatmap(stream, grid(rows[rows["component"] == "resid"], "layer", "positions", "effect"))
        stream.set(title=f"{name}: residual stream", ylabel="layer")
        stream.tick_params(axis="x", labelsize=7.5)
        single = rows[rows["component"] == "z"]
        _layers_by_heads(heads, single, "effect")
        heads.set_title(f"{name}: head output at {single['positions'].iloc[0]}")
    colour_bar(figure, axes, "effect", shrink=0.7 / len(maps), pad=0.02)
    figure.suptitle(prompts_title(table["condition"].iloc[0]))
    return figure


def _layers_by_heads(ax: Axes, table: pd.DataFrame, value: str) -> None:
    heatmap(ax, grid(table, "layer", "head", value))
    ax.set(xlabel="head", ylabel="layer")


def _height(table: pd.DataFrame) -> float:
    return 0.9 + 0.22 * min(table["layer"].nunique(), 32)


_COMPONENTS = {"resid": "residual stream", "z": "head output", "pattern": "pattern", "mlp": "MLP"}


@styled
def patching_maps(table: pd.DataFrame) -> Figure:
    """One condition's map: a row of panels for each counterfactual, a panel for each component."""
    head = table["head"].map(lambda head: "" if pd.isna(head) else f"H{int(head)}")
    table = table.assign(name="L" + table["layer"].astype(str) + head.astype(str))
    counterfactuals = table["counterfactual"].unique()
    components = [name for name in _COMPONENTS if name in set(table["component"])]
    tallest = min(table.groupby("component")["name"].nunique().max(), 40)
    height = len(counterfactuals) * (0.4 + 0.22 * tallest) + 1.1
    figure, axes = panels(len(counterfactuals), len(components), height, sharex=True)
    for row, counterfactual in zip(axes, counterfactuals, strict=True):
        for ax, component in zip(row, components, strict=True):
            own = (table["counterfactual"] == counterfactual) & (table["component"] == component)
            heatmap(ax, grid(table[own], "name", "positions", "effect"))
            ax.set_title(f"{counterfactual}: {_COMPONENTS[component]}")
    for ax in axes[-1]:
        for label in ax.get_xticklabels():
            label.set(rotation=35, ha="right", rotation_mode="anchor")
    colour_bar(figure, axes, "effect", shrink=min(1, 2.5 / height), pad=0.02)
    figure.suptitle(prompts_title(table["condition"].iloc[0]))
    return figure


@styled
def by_layer_and_region(table: pd.DataFrame, value: str, label: str) -> Figure:
    """A panel for each condition, with regions as rows and layers as columns."""
    conditions = table["condition"].unique()
    figure, axes = panels(1, len(conditions), 0.9 + 0.32 * table["positions"].nunique())
    for ax, condition in zip(axes[0], conditions, strict=True):
        cells = grid(table[table["condition"] == condition], "positions", "layer", value)
        heatmap(ax, cells, ticks="xy" if ax is axes[0, 0] else "x")
        ax.set(title=prompts_title(condition), xlabel="residual stream entering layer")
        if cells.eq(0).all(axis=None):
            explain_blank(ax, "no cell stands out from the noise")
    colour_bar(figure, axes, label, pad=0.02)
    return figure


@styled
def heads_by_region(table: pd.DataFrame, counterfactual: str) -> Figure:
    """Single heads' effects: a panel for each token set."""
    regions = table.groupby("positions", sort=False)
    columns = min(_COLUMNS if table["head"].nunique() > 6 else 4, len(regions))
    rows = -(-len(regions) // columns)
    figure, axes = panels(rows, columns, rows * _height(table), WIDTH * (1 if columns > 1 else 0.6))
    for ax, (region, own) in zip(axes.flat, regions, strict=False):
        _layers_by_heads(ax, own, "effect")
        ax.set_title(f"at {region}")
    for ax in axes.flat[len(regions) :]:
        ax.set_visible(False)
    colour_bar(figure, axes, "effect", shrink=0.7 / rows, pad=0.02)
    figure.suptitle(f"Head outputs, patched from the {counterfactual} prompt")
    return figure


@styled
def layers_by_region(table: pd.DataFrame, counterfactual: str, regions: Sequence[str]) -> Figure:
    """Whole layers' effects: a panel for each component."""
    parts = table.groupby("component", sort=False)
    figure, axes = panels(1, len(parts), _height(table) + 0.5)
    for ax, (component, own) in zip(axes[0], parts, strict=True):
        heatmap(ax, grid(own, "layer", "positions", "effect").reindex(columns=regions))
        ax.set(title="all heads" if component == "z" else _COMPONENTS[component], ylabel="layer")
        for label in ax.get_xticklabels():
            label.set(rotation=35, ha="right", rotation_mode="anchor")
    colour_bar(figure, axes, "effect", shrink=0.7, pad=0.02)
    figure.suptitle(f"Patched from the {counterfactual} prompt")
    return figure
