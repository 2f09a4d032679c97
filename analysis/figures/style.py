"""The look of every figure. Nothing is set on import, and pyplot's state is never touched."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import seaborn as sns
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.style import context as style_context
from matplotlib.ticker import LogLocator, NullFormatter

from .saving import NotebookFigure

# All of these stay readable with the common kinds of colour blindness.
PALETTE = sns.color_palette("colorblind")
SEQUENTIAL, DIVERGING, GREY = "Blues", "RdBu_r", "#6b7280"
VERDICT_COLOURS = {
    "supported": "#0173b2",
    "redundant": "#02805e",
    "minor": "#9ccbe8",
    "pattern-only": "#f2d27a",
    "inconclusive": "#dcdfe4",
    "refuted": "#b84a00",
}
MARKERS = "os^DvP<X>*"
WIDTH = 10.0
_MAX_TICKS, _MAX_ANNOTATED_CELLS, _MAX_VECTOR_CELLS = 32, 400, 4000

STYLE: dict[Any, Any] = {
    **sns.axes_style("ticks"),
    **sns.plotting_context("paper", font_scale=1.05),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1.0,  # The usual place. Finding it anew would measure every tick.
    "axes.prop_cycle": cycler(color=list(PALETTE)),
    "font.family": "DejaVu Sans",
    "image.cmap": SEQUENTIAL,  # Seaborn's own is unknown to a process that has not imported it.
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "text.hinting": "no_hinting",  # A PDF has the PNG's layout, so its text must be as wide.
    "text.parse_math": False,  # A model's name may hold dollar signs.
}

styled = style_context(STYLE, after_reset=True)
"""As a decorator: draw under our style alone, whatever the caller has set."""


def panels(
    rows: int, columns: int, height: float, width: float = WIDTH, **options: Any
) -> tuple[Figure, Any]:
    """A figure and its axes, always as a 2-D array."""
    figure = NotebookFigure(figsize=(width, height), layout="constrained")
    figure.style = STYLE
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def plain_log_labels(axis: Axis, dense: bool = True) -> None:
    """The usual labels of a log axis are maths, which our style leaves unparsed."""
    if dense:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def explain_blank(ax: Axes, why: str) -> None:
    ax.text(0.5, 0.5, why, ha="center", va="center", c=GREY, transform=ax.transAxes)


def prompts_title(condition: str) -> str:
    return f"{condition.capitalize()} prompts"


@styled
def name_prompts(figure: Figure, conditions: Sequence[str]) -> None:
    """Title a whole figure by its prompts, since its file travels without the caption."""
    figure.suptitle(" and ".join(name.capitalize() for name in conditions) + " prompts")


def grid(table: pd.DataFrame, rows: str, columns: str, values: str) -> pd.DataFrame:
    """A pivot that keeps the order of first appearance."""
    cells = table.pivot(index=rows, columns=columns, values=values)
    return cells.reindex(index=table[rows].unique(), columns=table[columns].unique())


def heatmap(
    ax: Axes, cells: pd.DataFrame, signed: bool = True, numbers: bool = True, ticks: str = "xy"
) -> None:
    """Cells from -1 or 0 to 1. Empty cells are grey; cells near 0 get no number."""
    labels = None
    if numbers and cells.size <= _MAX_ANNOTATED_CELLS:
        labels = cells.map(lambda value: f"{value:.2f}" if abs(value) >= 0.05 else "")
    sns.heatmap(
        cells.astype(float),
        ax=ax,
        cmap=DIVERGING if signed else SEQUENTIAL,
        vmin=-1 if signed else 0,
        vmax=1,
        annot=labels,
        fmt="",
        annot_kws={"fontsize": 7.5},
        cbar=False,
        xticklabels=False,
        yticklabels=False,
        rasterized=cells.size > _MAX_VECTOR_CELLS,
    )
    for blank in [text for text in ax.texts if not text.get_text()]:
        blank.remove()
    ax.set(xlabel="", ylabel="", facecolor="#eceef1")
    for name, axis, names in (("x", ax.xaxis, cells.columns), ("y", ax.yaxis, cells.index)):
        if name in ticks:
            axis.set_ticks(*_ticks(list(names)))
    ax.tick_params(length=0, left=False, bottom=False)


def colour_bar(
    figure: Figure, axes: Any, label: str, of: Axes | None = None, **options: Any
) -> None:
    """One bar beside heatmaps that share a scale: that `of` one of them, or else of the first."""
    every = list(getattr(axes, "flat", axes))
    bar = figure.colorbar((of or every[0]).collections[0], ax=every, label=label, **options)
    bar.ax.spines[:].set_visible(False)


def _ticks(labels: Sequence[object]) -> tuple[list[float], list[str]]:
    shown = range(0, len(labels), max(1, -(-len(labels) // _MAX_TICKS)))
    return [index + 0.5 for index in shown], [str(labels[index]) for index in shown]
