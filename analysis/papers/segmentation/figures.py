"""The figures of the segmentation replications."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ...figures.curves import curves
from ...figures.style import PALETTE, panels, styled

_MAX_LABEL = 18


@styled
def chance_and_guarantee(table: pd.DataFrame) -> Figure:
    figure, axes = panels(1, 1, 3.3)
    ax = axes[0, 0]
    for colour, (c, line) in zip(PALETTE, table.groupby("c", sort=False), strict=False):
        ax.plot(line["examples"], line["chance"], color=colour, label=f"c = {c:.2f}")
        ax.fill_between(line["examples"], line["low"], line["high"], color=colour, alpha=0.2, lw=0)
        ax.plot(line["examples"], line["guarantee"], "--", color=colour)
    ax.set(xscale="log", xlabel="examples seen", ylabel="right pair", ylim=(-0.02, 1.02))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def chance_by_method(table: pd.DataFrame) -> Figure:
    figure = curves(table, "examples", "chance", "method", "prompts", ylabel="right pair")
    for ax in figure.axes:
        ax.set_ylim(-0.02, 1.02)
    return figure


@styled
def accuracy_by_delimiter(table: pd.DataFrame) -> Figure:
    """The layout of the paper's Figure 9: a panel for each kind of delimiter."""
    tasks = list(table["task"].unique())
    figure, axes = panels(1, table["varied"].nunique(), 3.6, sharey=True)
    for ax, (varied, own) in zip(axes[0], table.groupby("varied", sort=False), strict=True):
        bars = list(own.groupby("delimiter", sort=False))
        width = 0.8 / len(bars)
        for index, (delimiter, rows) in enumerate(bars):
            places = np.arange(len(tasks)) + (index + 0.5) * width - 0.4
            colour = PALETTE[index % len(PALETTE)]
            ax.bar(
                places, rows["accuracy"], 0.92 * width, color=colour, label=delimiter[:_MAX_LABEL]
            )
            ax.vlines(places, rows["low"], rows["high"], color="black", lw=1)
        slant = {"rotation": 40, "ha": "right"} if len(tasks) > 4 else {}
        ax.set_xticks(range(len(tasks)), [task[:_MAX_LABEL] for task in tasks], **slant)
        ax.legend(title=varied, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4)
    axes[0, 0].set(ylabel="accuracy", ylim=(0, 1.02))
    return figure
