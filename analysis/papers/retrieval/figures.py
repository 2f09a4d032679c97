"""The figures of the retrieval replications."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
import seaborn as sns
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from ...figures.curves import shared_legend
from ...figures.style import GREY, PALETTE, VERDICT_COLOURS, panels, prompts_title, styled

_DARK = ("supported", "redundant", "refuted")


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
            if not pd.isna(row.value):
                ink = "white" if row.verdict in _DARK else "black"
                ax.text(x, y, f"{row.value:z.2f}", ha="center", va="center", c=ink, size=7.5)
        ax.set(title=prompts_title(condition), xlim=(-0.5, len(runs) - 0.5))
        ax.set_xticks(range(len(runs)), runs, rotation=40, ha="right", rotation_mode="anchor")
        ax.set_yticks(range(len(claims)), claims)
        ax.set_ylim(len(claims) - 0.5, -0.5)
        ax.tick_params(length=0)
        ax.spines[:].set_visible(False)
    key = [Patch(color=colour, label=verdict) for verdict, colour in VERDICT_COLOURS.items()]
    figure.legend(handles=key, loc="outside lower center", ncols=len(key))
    return figure


@dataclass(frozen=True)
class Profile:
    title: str
    attention: Float[Tensor, "example key"]
    marked: Sequence[int]


@dataclass(frozen=True)
class Row:
    title: str
    losses: pd.DataFrame
    profiles: Sequence[Profile]


@styled
def loss_and_attention(rows: Sequence[Row]) -> Figure:
    """The layout of the paper's Figure 3: the loss, then attention by token at some layers."""
    figure, axes = panels(len(rows), 1 + len(rows[0].profiles), 0.5 + 2.1 * len(rows))
    for (first, *others), row in zip(axes, rows, strict=True):
        losses = dict(list(row.losses.groupby("predictor")))
        model = losses["model"]
        first.plot(model["example"], model["loss"], "o-", color="black", ms=4, label="model")
        first.fill_between(*(model[c] for c in ("example", "low", "high")), color=GREY, alpha=0.3)
        for name, style in (("Bayes", "--"), ("no context", ":")):
            first.plot(losses[name]["example"], losses[name]["loss"], style, color=GREY, label=name)
        first.set(title=row.title, xlabel="examples seen", ylabel="loss", xticks=model["example"])
        first.set_ylim(bottom=-0.03)
        for ax, profile in zip(others, row.profiles, strict=True):
            for token in profile.marked:
                ax.axvspan(token - 0.5, token + 0.5, color="#e4e7eb", lw=0)
            for example, weights in enumerate(profile.attention):
                ax.plot(weights, lw=1.2, label=f"example {example}")
            ax.set(title=profile.title.replace(" (", "\n("), xlabel="token", ylim=(0, 1.03))
            ax.set_xticks(profile.marked)
        others[0].set_ylabel("attention")
    shared_legend(figure, axes, columns=8)
    return figure


@styled
def spread(
    attention: Mapping[str, Float[Tensor, "prompt key"]], predicted: Float[Tensor, " key"]
) -> Figure:
    figure, axes = panels(1, len(attention), 2.8, sharey=True)
    keys = range(len(predicted))
    for ax, (title, rows) in zip(axes[0], attention.items(), strict=True):
        ax.bar(keys, rows.mean(dim=0), color=sns.set_hls_values(PALETTE[0], l=0.8))
        ax.plot(keys, rows.T, ".", color=PALETTE[0], ms=3, alpha=0.5)
        ax.plot(keys, predicted, "_", color="black", ms=13, mew=1.5)
        ax.set(title=title, xlabel="token", xticks=keys)
    axes[0, 0].set(ylabel="attention", ylim=(-0.02, 1.02))
    return figure
