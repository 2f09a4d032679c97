"""A run's snapshots against the step: loss, lift, effect and fidelity."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .style import GREY, MARKERS, PALETTE, explain_blank, panels, prompts_title, styled


@styled
def along_training(
    learning: pd.DataFrame, roles: pd.DataFrame, programs: pd.DataFrame, loss_name: str = "loss"
) -> Figure:
    """A column for each condition. Each table has `step` and `condition`."""
    conditions = learning["condition"].unique()
    labels = [f"{loss_name}\nat the last example", "best lift", "effect, as transfer"]
    labels += ["fidelity"] * (len(programs) > 0)
    height = 1 + 1.9 * len(labels)
    figure, axes = panels(len(labels), len(conditions), height, sharex=True, sharey="row")
    roles = roles.assign(name=roles["role"] + " (" + roles["queries"] + ")")
    programs = programs.rename(columns={"program": "name", "fidelity": "value"})
    names = list(roles["name"].unique())
    for (loss, lift, transfer, *rest), condition in zip(axes.T, conditions, strict=True):
        curve, own, told = (t[t["condition"] == condition] for t in (learning, roles, programs))
        loss.plot(curve["step"], curve["loss"], "o-", color="black", ms=3, label="model")
        loss.plot(curve["step"], curve["ideal_loss"], "--", color=GREY, label="ideal")
        loss.plot(curve["step"], curve["context_free_loss"], ":", color=GREY, label="no context")
        loss.set_title(prompts_title(condition))
        _lines(lift, own.assign(value=own["lift"], low=own["lift"], high=own["lift"]), names)
        _lines(transfer, own, names)
        _note_if_blank(transfer, own, "no role has a group of heads to test")
        for fidelity in rest:
            _lines(fidelity, told, list(programs["name"].unique()))
            _note_if_blank(fidelity, told, "these prompts cannot tell the programs apart")
        start = curve["step"][curve["learned"] < 0.1].max()
        end = curve["step"].shift(-1).ffill()[curve["learned"] < 0.9].max()
        for ax in (loss, lift, transfer, *rest):
            ax.axvspan(start, end, color="#eceef1", lw=0, zorder=0)
        ax.set_xlabel("training step")
    # A wide interval early in a run must not flatten the rest.
    for row, values in zip(
        axes[1:], (roles["lift"], roles["value"], programs["value"]), strict=False
    ):
        row[0].set_ylim(min([-0.1, *values.dropna()]) - 0.05, max([1, *values.dropna()]) + 0.05)
    for row, label in zip(axes, labels, strict=True):
        row[0].set_ylabel(label)
        if label != labels[2]:  # Transfers share the legend of the lifts.
            row[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    return figure


def _note_if_blank(ax: Axes, table: pd.DataFrame, note: str) -> None:
    if table["value"].isna().all():
        explain_blank(ax, note)


def _lines(ax: Axes, table: pd.DataFrame, names: list[str]) -> None:
    for name, rows in table.groupby("name", sort=False):
        index = names.index(name)
        colour, marker = PALETTE[index % len(PALETTE)], MARKERS[index % len(MARKERS)]
        ax.plot(rows["step"], rows["value"], color=colour, marker=marker, ms=3, label=name)
        ax.fill_between(rows["step"], rows["low"], rows["high"], fc=colour, alpha=0.15)
