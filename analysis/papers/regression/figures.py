"""Distances along an optimiser's path, which span many orders of magnitude."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from ...figures.replication import curves
from ...figures.style import styled


@styled
def distances_by_step(table: pd.DataFrame, ylabel: str) -> Figure:
    """A panel for each `construction` and a curve for each `line`, under its `bound` if any."""
    bounds = table.assign(mean=table["bound"]) if "bound" in table else None
    columns = ("step", "mean", "line", "construction")
    figure = curves(table, *columns, xlabel="step (layer)", ylabel=ylabel, reference=bounds)
    for ax in figure.axes:
        ax.autoscale(axis="y")
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(NullFormatter())
    return figure
