"""Figure 9: how in-context accuracy depends on each delimiter."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from iclprobe.probes.segment.delimiters import checked
from iclprobe.probes.segment.language_model import LanguageModel
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.intervals import Estimate, highest, lowest, ratio_interval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks.prompts.word_pairs import WordPairs, read_pairs

from ...figures.style import PALETTE, panels, styled
from ...phrases import interval, listed
from ...replicate import stored
from ...replicate.experiment import Exhibit, Setup, Writeup, judged
from . import FACTS

NAME, LM = "delimiters", "HuggingFaceTB/SmolLM2-135M"
SHIPPED = Path(__file__).with_name("results") / NAME
LSEPS, ESEPS = (":", "=>", "is", "is not"), ("\n", "/", "but")
PROMPTS, SHOTS, PAIRS_A_PROMPT = 32, 3, 8
SENSITIVE, ABLE = 0.05, 0.5
_MAX_LABEL = 18
_KINDS = {"esep": "example delimiter", "lsep": "label delimiter"}


def spaced(delimiter: str) -> str:
    """As people type it, unless it comes with white space of its own."""
    if delimiter[0].isspace() or delimiter[-1].isspace():
        return delimiter + " " * (not delimiter[-1].isspace())
    return f"{delimiter} " if delimiter in (":", ";", ",", ".") else f" {delimiter} "


def written(
    pairs: Sequence[tuple[str, str]], lsep: str, esep: str
) -> tuple[str, list[tuple[int, int]]]:
    """A prompt, and the places of its labels."""
    text, places = "", []
    for x, y in pairs:
        text += spaced(esep) * bool(text) + x + spaced(lsep)
        places.append((len(text), len(text) + len(y)))
        text += y
    return text, places


def quiz(setup: Setup, pairs: WordPairs) -> stored.StoredTables:
    """Every choice of delimiters gets the same draws of pairs, so differences are paired."""
    lseps, eseps = _candidates(setup.lsep, LSEPS, "lsep"), _candidates(setup.esep, ESEPS, "esep")
    choices = [(lseps[0], e) for e in eseps] + [(lsep, eseps[0]) for lsep in lseps[1:]]
    if same := [lsep for lsep, esep in choices if spaced(lsep) == spaced(esep)]:
        raise InputError(f"{same[0]!r} would be both delimiters of a prompt; drop it from one list")
    rows, prompts = [], []
    for task, own in pairs.tasks.items():
        generator = stream(setup.seed, NAME, task)
        for prompt in range(PROMPTS):
            drawn = [own[i] for i in torch.randperm(len(own), generator=generator)[:PAIRS_A_PROMPT]]
            for lsep, esep in choices:
                text, places = written(drawn, lsep, esep)
                prompts.append((text, places[SHOTS:]))
                rows.append((task, _quoted(lsep), _quoted(esep), prompt))
    setup.announce(f"Loading {LM if setup.lm is None else setup.lm}")
    lm = LanguageModel(LM if setup.lm is None else setup.lm, setup.device)
    answers = lm.answers(prompts, setup.announce)
    table = pd.DataFrame(rows, columns=["task", "lsep", "esep", "prompt"])
    table = table.assign(right=list(map(sum, answers)), asked=list(map(len, answers)))
    return stored.language_results({"answers": table}, lm, PROMPTS, setup.seed)


def accuracies(answers: pd.DataFrame) -> pd.DataFrame:
    """By task and delimiter, with the change from the first delimiter of its kind."""
    rows = []
    for task, own in answers.groupby("task", sort=False):
        for kind, name in _KINDS.items():
            choices = _varying(own, kind)
            for delimiter, choice in choices.items():
                change = _accuracy(choice, less=next(iter(choices.values())))
                rows.append((task, name, delimiter, *_accuracy(choice), *change))
    columns = ["task", "varied", "delimiter", "accuracy", "low", "high"]
    return pd.DataFrame(rows, columns=[*columns, "change", "change_low", "change_high"])


def largest_change(answers: pd.DataFrame, kind: str) -> Estimate:
    """In size, with Bonferroni's correction. Task by task, or opposite changes would cancel."""
    tasks = (_varying(own, kind).values() for _, own in answers.groupby("task"))
    compared = [(other, first) for first, *others in tasks for other in others]
    changes = (_accuracy(other, first, 0.05 / len(compared)) for other, first in compared)
    return highest(Estimate(abs(v), max(0, lo, -hi), max(hi, -lo)) for v, lo, hi in changes)


def run(setup: Setup) -> Writeup:
    """Figure 9: accuracy by delimiter. Shipped tables, or your own --pairs and --lm."""
    pairs = (setup.word_pairs or read_pairs(setup.pairs or FACTS / "relations.csv")).require(
        SHOTS + 1
    )
    if setup.own and setup.retrain is None:
        found = quiz(setup, pairs)
    else:
        found = stored.obtain(SHIPPED, setup, lambda setup, _: quiz(setup, pairs))
    answers = found.tables["answers"]
    table = accuracies(answers)
    usual = table.drop_duplicates("task")
    lsep, esep = answers["lsep"].iloc[0], answers["esep"].iloc[0]
    sizes = listed(f"{task} ({len(own)} pairs)" for task, own in pairs.tasks.items())
    source = " ".join(pairs.notes) if setup.pairs else "The pairs are model-written."
    source += (
        " Intervals are over prompts, so they hold for these pairs and no others, and have no "
        "width where all prompts agree."
    )
    shown = _shown(table)
    caption = (
        f"Accuracy with 95% intervals. One delimiter varies while the other stays at {lsep} or "
        f"{esep}. A change is from the first of its kind, on the same pairs."
    )
    return Writeup(
        title="Accuracy as each delimiter varies",
        method=(
            f"For each of {sizes}, {PROMPTS} prompts of up to {PAIRS_A_PROMPT} pairs are drawn and "
            f"written with each choice of delimiters. Every label after the first {SHOTS} is a "
            "question. It is answered if greedy decoding writes it at once and ends its last word."
        ),
        remarks=[
            *stored.origin(NAME, setup, found),
            source,
            "The paper ran text-davinci-003, and accepted an answer within the first three tokens.",
        ],
        claims=[
            judged(
                "The language model is able to do the tasks",
                "ours, before Fig. 9",
                f"accuracy on its worst task with {lsep} and {esep}",
                lowest(Estimate(r.accuracy, r.low, r.high) for r in usual.itertuples()),
                least=ABLE,
            ),
            *(
                judged(
                    f"Accuracy is sensitive to the {name}",
                    "Fig. 9",
                    f"largest change from {answers[kind].iloc[0]}, in any one task, corrected",
                    largest_change(answers, kind),
                    least=SENSITIVE,
                )
                for kind, name in _KINDS.items()
                if answers[kind].nunique() > 1
            ),
        ],
        exhibits={
            "figure-9": Exhibit(accuracy_by_delimiter(table), caption),
            "summary": Exhibit(shown, "The same, as numbers."),
        },
        tables={"accuracy": table, "answers": answers},
        advice=(shown, f"{source} {caption}") if setup.own else None,
    )


def _candidates(given: Sequence[str] | None, usual: Sequence[str], kind: str) -> list[str]:
    checked(chosen := usual if given is None else given, kind)
    return list(dict.fromkeys(chosen))


def _quoted(delimiter: str) -> str:
    return json.dumps(delimiter, ensure_ascii=False)


def _varying(answers: pd.DataFrame, kind: str) -> dict[str, pd.DataFrame]:
    other = answers["lsep" if kind == "esep" else "esep"]
    return dict(list(answers[other == other.iloc[0]].groupby(kind, sort=False)))


def _accuracy(own: pd.DataFrame, less: pd.DataFrame | None = None, alpha: float = 0.05) -> Estimate:
    right = own["right"].to_numpy() - (0 if less is None else less["right"].to_numpy())
    asked = torch.tensor(own["asked"].to_numpy()).double()
    return ratio_interval(torch.tensor(right).double(), asked, alpha).at()


def _shown(table: pd.DataFrame) -> pd.DataFrame:
    is_first = ~table.duplicated(["task", "varied"])
    changes = pd.Series(
        [interval(r.change, r.change_low, r.change_high) for r in table.itertuples()]
    )
    return table[["task", "varied", "delimiter"]].assign(
        accuracy=[interval(row.accuracy, row.low, row.high) for row in table.itertuples()],
        change=changes.mask(is_first, ""),
    )


@styled
def accuracy_by_delimiter(table: pd.DataFrame) -> Figure:
    """The layout of the paper's Figure 9: a panel for each kind of delimiter."""
    tasks = list(table["task"].unique())
    figure, axes = panels(1, table["varied"].nunique(), 3.6, sharey=True)
    for ax, (varied, own) in zip(axes[0], table.groupby("varied", sort=False), strict=True):
        bars = list(own.groupby("delimiter", sort=False))
        width = 0.8 / len(bars)
        for index, (delimiter, rows) in enumerate(bars):
            places = np.arange(len(tasks)) + (index + 0.5) * width - 0.4
            colour = PALETTE[index % len(PALETTE)]
            ax.bar(
                places, rows["accuracy"], 0.92 * width, color=colour, label=delimiter[:_MAX_LABEL]
            )
            ax.vlines(places, rows["low"], rows["high"], color="black", lw=1)
        slant = {"rotation": 40, "ha": "right"} if len(tasks) > 4 else {}
        ax.set_xticks(range(len(tasks)), [task[:_MAX_LABEL] for task in tasks], **slant)
        ax.legend(title=varied, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4)
    axes[0, 0].set(ylabel="accuracy", ylim=(0, 1.02))
    return figure
