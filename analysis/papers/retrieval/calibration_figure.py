"""Power and false claims, by family of known models."""

import pandas as pd
from matplotlib.figure import Figure

from ...figures.style import PALETTE, panels, styled

_TITLES = {"power": "every true claim found", "false": "any false claim or head accepted"}


@styled
def rates_by_family(table: pd.DataFrame) -> Figure:
    families = list(table["family"].unique())
    figure, axes = panels(1, 2, 1.2 + 0.26 * len(families), sharey=True)
    for ax, (rate, title) in zip(axes[0], _TITLES.items(), strict=True):
        methods = table[table["rate"] == rate].groupby("method", sort=False)
        for index, (method, rows) in enumerate(methods):
            ax.errorbar(
                rows["value"],
                rows["family"].map(families.index) + 0.3 * index - 0.15,
                xerr=[rows["value"] - rows["low"], rows["high"] - rows["value"]],
                fmt="os"[index],
                color=PALETTE[index],
                label=method,
            )
        ax.set(title=title, xlabel="share of models", xlim=(-0.04, 1.04))
    axes[0, 0].set_yticks(range(len(families)), families)
    axes[0, 0].invert_yaxis()
    figure.legend(*axes[0, 1].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
