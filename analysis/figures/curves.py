"""Lines with their intervals: loss by example, and the curves of the replications."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .style import GREY, MARKERS, PALETTE, panels, plain_log_labels, prompts_title, styled


@styled
def loss_by_example(
    tables: Mapping[str, pd.DataFrame], references: bool, ideal_name: str, loss_name: str = "loss"
) -> Figure:
    """A panel for each condition and a line for each model. The first gives the references."""
    first = next(iter(tables.values()))
    conditions = list(dict.fromkeys(c for table in tables.values() for c in table["condition"]))
    figure, axes = panels(1, len(conditions), 3.1 + 0.2 * (len(tables) // 4), sharey=True)
    for ax, condition in zip(axes[0], conditions, strict=True):
        for index, (name, table) in enumerate(tables.items()):
            rows, colour = table[table["condition"] == condition], PALETTE[index % len(PALETTE)]
            marker = MARKERS[index % len(MARKERS)]
            sns.lineplot(
                rows, x="example", y="loss", marker=marker, color=colour, legend=False, ax=ax
            )
            ax.lines[-1].set_label(name.lstrip("_"))
            band = rows["example"], rows["low"], rows["high"]
            if len(rows) == 1:
                ax.vlines(*band, color=colour)
            else:
                ax.fill_between(*band, color=colour, alpha=0.2, lw=0)
            if not references:
                _reference(ax, rows, "ideal_loss", ls="--", color=colour, lw=1)
        if references:
            rows = first[first["condition"] == condition]
            label = ideal_name.removeprefix("the ")
            _reference(ax, rows, "ideal_loss", ls="--", color="black", label=label)
            _reference(ax, rows, "context_free_loss", ls=":", color=GREY, label="no context")
        ax.set(title=prompts_title(condition), xlabel="examples seen", ylabel=loss_name)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _reference(ax: Axes, rows: pd.DataFrame, column: str, **style: Any) -> None:
    """A line through one point would not show, so that one gets some width."""
    if len(rows) == 1:
        rows = rows.iloc[[0, 0]].assign(example=lambda twice: twice["example"] + [-0.5, 0.5])
    ax.plot(rows["example"], rows[column], **style)


@styled
def curves(
    table: pd.DataFrame,
    x: str,
    y: str,
    hue: str,
    panel: str | None = None,
    *,
    xlabel: str = "examples seen",
    ylabel: str | None = None,
    dashed: str | None = None,
    reference: pd.DataFrame | None = None,
    logarithmic: bool = False,
) -> Figure:
    """A line for each `hue`, in a band from `low` to `high`.

    The line named `dashed` is black. `reference` has a dashed line in the colour of each other.
    """
    parts = dict(list(table.groupby(panel, sort=False))) if panel else {"": table}
    figure, axes = panels(1, len(parts), 3.3)
    # Panels that all have the first line share their colours and one legend.
    shared = all(set(rows[hue]) & set(table[hue].iloc[:1]) for rows in parts.values())
    for ax, (title, rows) in zip(axes[0], parts.items(), strict=True):
        names = [name for name in (table if shared else rows)[hue].unique() if name != dashed]
        for name, line in rows.groupby(hue, sort=False):
            if name == dashed:
                ax.plot(line[x], line[y], "--", color="black", label=name, zorder=3)
                continue
            index = names.index(name)
            colour, marker = PALETTE[index % len(PALETTE)], MARKERS[index % len(MARKERS)]
            ax.plot(line[x], line[y], marker=marker, ms=3.5, color=colour, label=name)
            ax.fill_between(line[x], line["low"], line["high"], color=colour, alpha=0.2, lw=0)
            if reference is not None:
                beside = reference[(reference[panel] == title) & (reference[hue] == name)]
                ax.plot(beside[x], beside[y], "--", color=colour, lw=1)
        ax.set(title=title, xlabel=xlabel)
        if logarithmic:
            ax.set(xscale="log", yscale="log")
            plain_log_labels(ax.xaxis)
            plain_log_labels(ax.yaxis)
        else:
            ax.set_ylim(bottom=-0.03 * ax.get_ylim()[1])
        if pd.api.types.is_integer_dtype(rows[x]):
            ax.xaxis.set_major_locator(MaxNLocator(7, integer=True))
        if not shared:
            ax.legend()
    axes[0, 0].set_ylabel(ylabel or y)
    if shared:
        shared_legend(figure, axes, columns=4 if panel else 2)
    return figure


def shared_legend(figure: Figure, axes: Any, columns: int) -> None:
    handles = {
        label: handle
        for ax in axes.flat
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=columns)
