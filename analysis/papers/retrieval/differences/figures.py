"""The figures of the one-difference study."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from ....figures.curves import shared_legend
from ....figures.style import GREY, MARKERS, PALETTE, colour_bar, heatmap, panels, styled

Panel = tuple[pd.DataFrame, Mapping[str, str], float]
"""Some runs, the columns to draw with their names, and the criterion."""


@styled
def by_arm(parts: Mapping[str, Panel]) -> Figure:
    """A row for each arm, and a mark for each seed. That of a run which did not learn is hollow."""
    names = list(dict.fromkeys(arm for runs, _, _ in parts.values() for arm in runs["change"]))
    labels = list(dict.fromkeys(label for _, own, _ in parts.values() for label in own.values()))
    figure, axes = panels(1, len(parts), 1.7 + 0.3 * len(names), sharey=True)
    for ax, (title, (runs, columns, criterion)) in zip(axes[0], parts.items(), strict=True):
        height = runs["change"].map(names.index) + 0.2 * (runs["seed"] - runs["seed"].mean())
        for column, label in columns.items():
            series = labels.index(label)
            style = {"marker": MARKERS[series], "color": PALETTE[series], "ls": "", "ms": 4.5}
            kept, values = runs["has_learned"], runs[column].clip(lower=-1)
            ax.plot(values[kept], height[kept], label=label, **style)
            ax.plot(values[~kept], height[~kept], mfc="none", **style)
        for row in range(1, len(names), 2):
            ax.axhspan(row - 0.5, row + 0.5, color="#f1f2f4", lw=0, zorder=0)
        ax.axvline(criterion, color=GREY, ls="--", lw=1)
        ax.set(title=title, ylim=(len(names) - 0.5, -0.5))
        ax.set_xlim(min(ax.get_xlim()[0], -0.05), 1.05)
        ax.set_yticks(range(len(names)), names)
    shared_legend(figure, axes, columns=len(labels))
    return figure


@styled
def by_layer(weights: Mapping[str, pd.DataFrame]) -> Figure:
    figure, axes = panels(1, len(weights), 3.6, sharey=True)
    for index, (ax, (name, cells)) in enumerate(zip(axes[0], weights.items(), strict=True)):
        heatmap(ax, cells, ticks="x" if index else "xy")
        ax.set(title=name, xlabel="input")
    axes[0, 0].set_yticks([row + 0.5 for row in range(len(cells))], cells.index)
    colour_bar(figure, axes, "multiple of an even share")
    return figure
