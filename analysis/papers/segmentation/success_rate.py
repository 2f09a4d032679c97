"""Theorem 5: the chance of finding the right delimiters, against the number of examples."""

from math import nan
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

from iclprobe.trained_models.base.intervals import Estimate, lowest, mean_interval, proportion

from ...figures.curves import curves
from ...figures.style import PALETTE, panels, styled
from ...replicate import stored
from ...replicate.experiment import Claim, Exhibit, Setup, Writeup, judged
from . import ambiguous_text
from .ambiguous_text import ARBITRARY, EVERY
from .synthetic_source import TRUE, Source

NAME = "segmentation"
SHIPPED = Path(__file__).with_name("results") / NAME
SOURCES = (Source(0.7), Source(0.6), Source(0.55))
PROMPTS, DELTA, RELIABLE, _GAIN = 4000, 0.05, 0.9, 0.01
_METHODS = {"likelihood": "likelihood under the model", "counting": "counting delimiters"}


def synthetic_curves(seed: int) -> pd.DataFrame:
    rows = []
    for source in SOURCES:
        lengths = {round(2 ** (step / 2)) for step in range(40)} | {source.enough(DELTA)}
        for n in sorted(lengths):
            chance = proportion(source.successes(n, PROMPTS, seed), PROMPTS)
            rows.append((source.c, source.nu, n, *chance, source.guarantee(n)))
    return pd.DataFrame(rows, columns=["c", "nu", "examples", "chance", "low", "high", "guarantee"])


def text_curves(trials: pd.DataFrame) -> pd.DataFrame:
    rows = [
        (kind, method, examples, *proportion(int(own[column].sum()), len(own)))
        for column, method in _METHODS.items()
        for (kind, examples), own in trials.groupby(["prompts", "examples"], sort=False)
    ]
    return pd.DataFrame(rows, columns=["prompts", "method", "examples", "chance", "low", "high"])


def run(setup: Setup) -> Writeup:
    """Theorem 5: the right delimiters against examples. Shipped tables, or --lm."""
    if setup.lm is not None and setup.retrain is None:
        found = ambiguous_text.remake(setup)
    else:
        found = stored.obtain(SHIPPED, setup, ambiguous_text.remake)
    trials, synthetic = found.tables["trials"], synthetic_curves(setup.seed)
    text, warnings = text_curves(trials), _warnings(trials)
    caption = "How often a prompt was called ambiguous, over all lengths."
    return Writeup(
        title="Finding the delimiters",
        method=(
            "Synthetic prompts hold each of four delimiters once an example, so all 12 pairs are "
            "feasible. p0 is a bigram table, and c and nu come from enumerating the 16 examples. "
            f"Each point has {PROMPTS:,} prompts, and a tie counts as wrong. Text prompts are "
            "model-written, and their labels hold a decoy, as in “Paris, France” or “3/4”; an "
            "arbitrary one is drawn as the true delimiter is, as in “Paris | France”. They "
            "are read by iclprobe segment with its defaults, and by a baseline that takes the most "
            "frequent pair that fits, at random among equals."
        ),
        remarks=[
            "The synthetic curves were computed in this run. The next remark is about the text.",
            *stored.origin(NAME, setup, found),
            "GPT-2 makes no mistake on the natural decoys even with one example, which leaves no "
            "room for a gain. The arbitrary decoys were added after that was seen.",
            "Equation 4 gives a pair and its reverse the same spans, so wherever both are feasible "
            "Assumption 1 fails between them. The reverse always loses here, by the <end> that the "
            "query lacks, so c is taken over the other ten rivals.",
        ],
        claims=[
            *_synthetic_claims(synthetic),
            *_text_claims(trials, EVERY, "natural"),
            *_text_claims(trials, ARBITRARY, "arbitrary"),
        ],
        exhibits={
            "synthetic": Exhibit(
                chance_and_guarantee(synthetic),
                "The chance of the right pair on synthetic prompts, with exact 95% intervals. "
                "Dashed: what Theorem 5 guarantees.",
            ),
            "needed": Exhibit(
                _needed(synthetic), f"Examples for a chance of {1 - DELTA}, on a grid of ratio 1.4."
            ),
            "text": Exhibit(
                chance_by_method(text),
                "The same on text, with exact 95% intervals.",
            ),
            "warnings": Exhibit(warnings, caption),
        },
        tables={"synthetic-curves": synthetic, "text-curves": text, "trials": trials},
        advice=None if setup.lm is None else (warnings, caption),
    )


def _synthetic_claims(synthetic: pd.DataFrame) -> list[Claim]:
    rows = synthetic.set_index(["c", "examples"])[["chance", "low", "high"]]
    at_bound = (Estimate(*rows.loc[source.c, source.enough(DELTA)]) for source in SOURCES)
    reverse = min(source.gaps[TRUE[::-1]] for source in SOURCES)
    return [
        judged(
            "With the examples that the bound asks for, the right pair is found",
            "Theorem 5",
            f"least chance over {len(SOURCES)} synthetic sources, at delta = {DELTA}",
            lowest(at_bound),
            least=1 - DELTA,
        ),
        judged(
            "Every wrong pair has a gap, the reversed pair included",
            "Assumption 1",
            "its expected log-likelihood ratio on the synthetic sources, exactly",
            Estimate(reverse, reverse, reverse),
            least=1e-9,
        ),
    ]


def _text_claims(trials: pd.DataFrame, kind: str, decoys: str) -> list[Claim]:
    hard = trials[trials["prompts"] == kind]
    few, many = (hard["examples"].agg(end) for end in ("min", "max"))
    first, last = (hard[hard["examples"] == examples] for examples in (few, many))

    def gain(over: pd.Series) -> Estimate:
        gains = last["likelihood"].to_numpy() - over.to_numpy()
        return mean_interval(torch.tensor(gains).double()).at()

    has_room = first["likelihood"].mean() <= 1 - _GAIN
    return [
        judged(
            f"A language model finds the delimiters of text with {decoys} decoys",
            "Sec. 3.1",
            f"chance with {many} examples and {kind}",
            proportion(int(last["likelihood"].sum()), len(last)),
            least=RELIABLE,
        ),
        judged(
            f"More examples raise that chance, with {decoys} decoys",
            "ours, after Theorem 5",
            f"gain from {few} to {many} examples on the same prompts, from "
            f"{first['likelihood'].mean():.2f}",
            gain(first["likelihood"]) if has_room else Estimate(nan, nan, nan),
            least=_GAIN,
        ),
        judged(
            f"The likelihood beats counting delimiters, with {decoys} decoys",
            "ours, after Sec. 4",
            f"gain over the baseline with {many} examples, on the same prompts",
            gain(last["counting"]),
            least=_GAIN,
        ),
    ]


def _needed(synthetic: pd.DataFrame) -> pd.DataFrame:
    measured = synthetic[synthetic["chance"] >= 1 - DELTA].groupby("c")["examples"].min()
    return pd.DataFrame(
        {
            "c": source.c,
            "nu": f"{source.nu:.1e}",
            "measured": f"{measured[source.c]:,}",
            "Theorem 5": f"{source.enough(DELTA):,}",
        }
        for source in SOURCES
    )


def _warnings(trials: pd.DataFrame) -> pd.DataFrame:
    by_result = trials.groupby(trials["likelihood"].map({1: "right", 0: "wrong"}).rename("pair"))
    return by_result["warned"].agg(prompts="size", warned="sum").reset_index()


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
