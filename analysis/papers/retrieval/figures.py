"""Verdicts along one training run, and across many runs."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from ...figures.style import PALETTE, VERDICT_COLOURS, panels, prompts_title, styled

_MARKERS = "os^DvP<X>*"
_DARK = ("supported", "refuted")


@styled
def roles_along_training(roles: pd.DataFrame, learning: pd.DataFrame) -> Figure:
    """A column for each condition, with the learning, the lifts and the effects by step."""
    conditions = learning["condition"].unique()
    figure, axes = panels(3, len(conditions), 7.0, sharex=True, sharey="row")
    for column, condition in zip(axes.T, conditions, strict=True):
        top, middle, bottom = column
        curve = learning[learning["condition"] == condition]
        top.plot(curve["step"], curve["learned"], "o-", color="black", ms=3)
        top.set(title=prompts_title(condition), ylim=(-0.1, 1.08))
        own = roles[roles["condition"] == condition].groupby(["role", "queries"], sort=False)
        for index, ((role, queries), rows) in enumerate(own):
            colour = PALETTE[index % len(PALETTE)]
            look = {"color": colour, "marker": _MARKERS[index % len(_MARKERS)], "ms": 3}
            middle.plot(rows["step"], rows["lift"], label=f"{role} ({queries})", **look)
            bottom.plot(rows["step"], rows["effect"], **look)
            bottom.fill_between(rows["step"], rows["low"], rows["high"], fc=colour, alpha=0.15)
        start = curve["step"][curve["learned"] < 0.1].max()
        end = curve["step"].shift(-1).ffill()[curve["learned"] < 0.9].max()
        for ax in column:
            ax.axvspan(start, end, color="#eceef1", lw=0, zorder=0)
        bottom.set_xlabel("training step")
    for ax, label in zip(axes[:, 0], ("way to Bayes", "best lift", "effect"), strict=True):
        ax.set_ylabel(label)
    figure.legend(*axes[1, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


@styled
def verdicts_by_run(verdicts: pd.DataFrame) -> Figure:
    """A row for each claim and a column for each run, in a panel for each condition."""
    labels = verdicts["role"] + " (" + verdicts["queries"] + ")"
    claims, runs = list(labels.unique()), list(verdicts["model"].unique())
    by_condition = verdicts.assign(label=labels).groupby("condition", sort=False)
    figure, axes = panels(1, by_condition.ngroups, 1.9 + 0.3 * len(claims), sharey=True)
    for ax, (condition, rows) in zip(axes[0], by_condition, strict=True):
        for row in rows.itertuples():
            x, y = runs.index(row.model), claims.index(row.label)
            cell = Rectangle((x - 0.5, y - 0.5), 1, 1, fc=VERDICT_COLOURS[row.verdict], ec="white")
            ax.add_patch(cell)
            if not pd.isna(row.effect):
                ink = "white" if row.verdict in _DARK else "black"
                ax.text(x, y, f"{row.effect:z.2f}", ha="center", va="center", c=ink, size=7.5)
        ax.set(title=prompts_title(condition), xlim=(-0.5, len(runs) - 0.5))
        ax.set_xticks(range(len(runs)), runs, rotation=40, ha="right", rotation_mode="anchor")
        ax.set_yticks(range(len(claims)), claims)
        ax.set_ylim(len(claims) - 0.5, -0.5)
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
    key = [Patch(color=colour, label=verdict) for verdict, colour in VERDICT_COLOURS.items()]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key))
    return figure
