"""What each layer computes, where w lives, and where an algorithm is chosen."""

from collections.abc import Mapping

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from iclprobe.analysis.figures.style import (
    GREY,
    PALETTE,
    colour_bar,
    explain_blank,
    grid,
    heatmap,
    panels,
    prompts_title,
    styled,
)

Tables = Mapping[str, pd.DataFrame]
_ENTERING = "stream entering layer"
_MAX_NUMBERED_LAYERS = 16
_CONTROL_NAMES = {"none": "", "untrained-model": ", untrained", "shuffled-labels": ", shuffled"}
_PATCH_COLOURS = {"direction": PALETTE[0], "same-condition": PALETTE[1], "random": GREY}


@styled
def layers(tables: Tables) -> Figure:
    """A row for each condition: the estimate's error, its estimators, and its optimisers' steps."""
    conditions, output = tables["layers"]["condition"].unique(), tables["layers"]["layer"].max()
    figure, axes = panels(len(conditions), 3, 2.9 * len(conditions), width_ratios=[3, 3, 4])
    for (left, middle, right), condition in zip(axes, conditions, strict=True):
        progress, known, steps = (
            _of(tables[n], condition) for n in ("layers", "estimators", "steps")
        )
        for control, rows in progress.groupby("control", sort=False):
            name, colour = ("model", PALETTE[0]) if control == "none" else ("untrained", GREY)
            errors = rows.assign(error=1 - rows["r2"], low=1 - rows["high"], high=1 - rows["low"])
            _line(left, errors, "error", name, colour)
        left.set(title=prompts_title(condition), ylabel="1 − R² against the optimum")
        for index, (name, rows) in enumerate(known.groupby("estimator", sort=False)):
            _line(middle, rows, "unexplained", name, PALETTE[index % len(PALETTE)])
        middle.set(title="Which estimator?", ylabel="share left unexplained")
        for ax in (left, middle):
            ax.set(yscale="log", xlabel=_ENTERING)
            ax.set_ylim(top=min(2, ax.get_ylim()[1]))
            # The usual labels of a log axis are maths, which our style leaves unparsed.
            ax.yaxis.set_major_formatter("{x:g}")
            ax.yaxis.set_minor_formatter("{x:g}" if _under_a_decade(ax) else "")
            _layer_ticks(ax, output)
            if ax.lines:
                ax.legend(fontsize=7, loc="lower left")
        if steps.empty:
            for ax in (middle, right):
                _empty(ax, "no layer holds an estimate")
            continue
        _steps(right, steps, output)
    return figure


@styled
def weights(tables: Tables) -> Figure:
    """A row for each condition: where w is read, and what a swap does there."""
    conditions = tables["w_probes"]["condition"].unique()
    height = 0.9 + 0.62 * tables["w_probes"]["positions"].nunique()
    figure, axes = panels(len(conditions), 2, height * len(conditions))
    for (left, right), condition in zip(axes, conditions, strict=True):
        probes, swaps = (_of(tables[name], condition) for name in ("w_probes", "w_swaps"))
        every = _probes(left, probes)
        left.set_title(f"{prompts_title(condition)}: R² of w")
        if swaps.empty:
            _empty(right, "no site to patch")
            continue
        clear = (swaps["applied_low"] > 0) | (swaps["applied_high"] < 0)
        names = swaps["positions"] + ", " + swaps["patch"]
        cells = swaps.assign(name=names, applied=swaps["applied"].where(clear, 0.0))
        cells = grid(cells, "name", "layer", "applied").reindex(columns=every)
        heatmap(right, cells, numbers=len(every) <= _MAX_NUMBERED_LAYERS)
        right.set(title="The donor's w, applied", xlabel=_ENTERING)
    colour_bar(figure, axes, "R², or share applied", pad=0.02)
    return figure


@styled
def choice(tables: Tables, variable: str) -> Figure:
    """Where the condition is read, and how far patching it switches each condition's algorithm."""
    figure, axes = panels(1, 3, 3.0, width_ratios=[4, 3, 3])
    every = _probes(axes[0, 0], tables["choice_probes"], numbered=9)
    axes[0, 0].set_title(f"R² of the {variable}")
    swaps = tables["choice_swaps"]
    for ax, condition in zip(axes[0, 1:], tables["layers"]["condition"].unique(), strict=True):
        if swaps.empty:
            _empty(ax, "no site to patch")
            continue
        for shift, (patch, colour) in enumerate(_PATCH_COLOURS.items(), start=-1):
            rows = _of(swaps, condition).query("patch == @patch")
            at = rows["layer"].astype(float) + 0.15 * shift
            ax.vlines(at, rows["switch_low"], rows["switch_high"], color=colour)
            sns.scatterplot(x=at, y=rows["switch"], color=colour, label=patch, legend=False, ax=ax)
        ax.axhline(0, color="black", lw=0.6)
        ax.set(title=prompts_title(condition), xlabel=_ENTERING, ylabel="switch", ylim=(-0.5, 1.25))
        _layer_ticks(ax, len(every), ends_in_output=False)
    if not swaps.empty:
        figure.legend(*axes[0, 1].get_legend_handles_labels(), loc="outside lower right", ncols=3)
    return figure


def _steps(ax: Axes, steps: pd.DataFrame, output: int) -> None:
    cells, numbers = (grid(steps, "optimiser", "layer", name) for name in ("beyond", "step"))
    heatmap(ax, cells.rename(columns={output: "out"}), signed=False, numbers=False)
    for row, name in enumerate(cells.index if cells.shape[1] <= _MAX_NUMBERED_LAYERS else ()):
        for column, layer in enumerate(cells.columns):
            share = cells.loc[name, layer]
            text = f"{numbers.loc[name, layer]}" + f"\n{share:z.2f}" * (cells.shape[1] <= 9)
            colour = "white" if share > 0.6 else "black"
            ax.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, size=7)
    ax.set(title="Which step, and how closely?", xlabel=_ENTERING)
    ax.set_yticklabels([name.replace("-", "\n") for name in cells.index])


def _probes(ax: Axes, probes: pd.DataFrame, numbered: int = _MAX_NUMBERED_LAYERS) -> list[int]:
    named = probes.assign(name=probes["positions"] + probes["control"].map(_CONTROL_NAMES))
    cells = grid(named, "name", "layer", "r2")
    heatmap(ax, cells, numbers=cells.shape[1] <= numbered)
    ax.set_xlabel(_ENTERING)
    return list(cells.columns)


def _line(ax: Axes, rows: pd.DataFrame, y: str, name: str, colour: tuple[float, ...] | str) -> None:
    style = {"marker": "o", "markersize": 4, "color": colour, "label": name}
    sns.lineplot(x=rows["layer"].to_numpy(), y=rows[y].to_numpy(), legend=False, ax=ax, **style)
    ax.fill_between(rows["layer"], rows["low"], rows["high"], color=colour, alpha=0.2, lw=0)


def _layer_ticks(ax: Axes, depth: int, ends_in_output: bool = True) -> None:
    gap = 1 + depth // 12
    ticks = {layer: str(layer) for layer in range(0, depth - gap + 1, gap)}
    if ends_in_output:
        ticks[depth] = "out"
    ax.set_xticks(list(ticks), list(ticks.values()))
    ax.set_xlim(-0.5, depth + ends_in_output - 0.5)


def _under_a_decade(ax: Axes) -> bool:
    low, high = ax.get_ylim()
    return high < 10 * low


def _empty(ax: Axes, text: str) -> None:
    ax.clear()
    ax.set_axis_off()
    explain_blank(ax, text)


def _of(table: pd.DataFrame, condition: str) -> pd.DataFrame:
    return table[table["condition"] == condition]
