"""The figures of the calibration."""

import textwrap
from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...figures.style import GREY, MARKERS, PALETTE, panels, styled
from ...verdicts.rule import THRESHOLDS
from .marking import METHODS, WRONG_UP_TO
from .rates import RATES

_LOOKS = {
    method: {"color": PALETTE[index], "marker": MARKERS[index], "ms": 5.5 - index, "label": method}
    for index, method in enumerate(METHODS)
}
_SHARE_LIMITS = (-0.05, 1.05)


@styled
def rates_by_family(table: pd.DataFrame) -> Figure:
    rates = [rate for rate in ("power", "false", "wrong") if rate in set(table["rate"])]
    families = list(table["family"].unique())
    figure, axes = panels(1, len(rates), 1.2 + 0.25 * len(families), sharey=True)
    for ax, rate in zip(axes[0], rates, strict=True):
        for index, (method, look) in enumerate(_LOOKS.items()):
            rows = table[(table["rate"] == rate) & (table["method"] == method)]
            places = rows["family"].map(families.index) + 0.22 * (index - 1)
            ax.plot(rows["value"], places, ls="", **look)
        for place in range(0, len(families), 2):
            ax.axhspan(place - 0.5, place + 0.5, color="#f3f4f6", lw=0, zorder=0)
        ax.set(title=RATES[rate], xlabel="share of claims", xlim=_SHARE_LIMITS)
    axes[0, 0].set_yticks(range(len(families)), families)
    axes[0, 0].set_ylim(len(families) - 0.5, -0.5)
    return _with_legend(figure)


@styled
def accepted_by_size(roles: pd.DataFrame, near: pd.DataFrame) -> Figure:
    """How often a role is accepted, by what its heads carry, and by how like the truth it is."""
    figure, axes = panels(1, 2, 3.2, sharey=True)
    by_share, by_likeness = axes[0]
    _lines(by_share, _binned(roles["share"]), roles["accepted"], roles["method"])
    by_share.set(title="power against effect size", xlabel="share of the answer, by design")
    by_share.set_ylabel("share of roles accepted")
    _lines(by_likeness, _binned(near["likeness"]), near["accepted"], near["method"])
    by_likeness.set(title="generated roles", xlabel="likeness to the truth")
    for ax, threshold in ((by_share, THRESHOLDS.supported), (by_likeness, WRONG_UP_TO)):
        ax.axvline(threshold, color=GREY, ls=":", lw=1)
    return _with_legend(figure)


@styled
def right_by_grade(roles: pd.DataFrame, labels: Mapping[str, str]) -> Figure:
    """A panel for each graded family. `labels` says what its grade measures."""
    rows = -(-len(labels) // 4)
    figure, axes = panels(rows, 4, 0.4 + 2.2 * rows, sharey=True)
    for ax, (family, label) in zip(axes.flat, labels.items(), strict=False):
        own = roles[(roles["family"] == family) & roles["learned"]]
        _lines(ax, own["grade"], own["found"].where(own["true"], ~own["false"]), own["method"])
        ax.set(title=family, xlabel=textwrap.fill(label, 32))
    for ax in axes[:, 0]:
        ax.set_ylabel("share of claims right")
    for ax in axes.flat[len(labels) :]:
        ax.set_visible(False)
    return _with_legend(figure)


def _binned(shares: pd.Series) -> pd.Series:
    """The middle of each tenth. One that ends at a threshold has nothing above it."""
    return (-(-10 * shares.round(6) // 1)).clip(1, 10) / 10 - 0.05


def _lines(ax: Axes, x: pd.Series, hit: pd.Series, methods: pd.Series) -> None:
    for method, look in _LOOKS.items():
        shares = hit[methods == method].astype(float).groupby(x).mean()
        ax.plot(shares.index, shares, lw=1.2, **look)
    ax.set_ylim(*_SHARE_LIMITS)


def _with_legend(figure: Figure) -> Figure:
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=len(METHODS))
    return figure
