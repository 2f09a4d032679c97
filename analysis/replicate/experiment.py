"""What an experiment is given, and what it returns: claims, each decided by an interval."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, isfinite, isnan
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from iclprobe.trained_models.base.intervals import Estimate, mean_interval
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.prompts.word_pairs import WordPairs


@dataclass(frozen=True)
class Setup:
    seed: int = 0
    device: str = "cpu"
    announce: Callable[[str], None] = lambda stage: None
    retrain: Path | None = None
    """Where experiments that need training do it. Without it they read their shipped tables."""
    lm: str | None = None
    """A language model to run, in place of the shipped tables."""
    pairs: Path | None = None
    lsep: Sequence[str] | None = None
    esep: Sequence[str] | None = None
    """With `pairs` and `lsep`, the user's own material for `delimiters`."""
    word_pairs: WordPairs | None = None
    """What `pairs` holds, if it has been read: a pipe can be read only once."""

    @property
    def own(self) -> dict[str, object]:
        """What the user gave in place of the shipped material, by option."""
        pairs = self.pairs and str(self.pairs)
        given = {"lm": self.lm, "pairs": pairs, "lsep": self.lsep, "esep": self.esep}
        return {option: value for option, value in given.items() if value is not None}


@dataclass(frozen=True)
class Claim:
    claim: str
    source: str
    measure: str
    """What was measured, and what it has to be for the claim to hold."""
    measured: float
    low: float
    high: float
    held: bool | None
    """None where the interval does not decide."""


@dataclass(frozen=True)
class Exhibit:
    """A figure, or a small table to show in the page, with its caption."""

    content: Figure | pd.DataFrame
    caption: str


@dataclass(frozen=True)
class Writeup:
    title: str
    method: str
    claims: Sequence[Claim]
    exhibits: Mapping[str, Exhibit] = field(default_factory=dict)
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    """Saved beside the page, and not shown in it."""
    remarks: Sequence[str] = ()
    """What a reader must know before the numbers: where they come from, and what limits them."""
    models: Sequence[Model] = ()
    """The trained models that were run, whose hashes the report records."""
    advice: tuple[pd.DataFrame, str] | None = None
    """A table and its caption for the terminal: what a user with their own material came for."""
    citation: str = ""


def judged(
    claim: str, source: str, measure: str, found: Estimate, least: float = -inf, most: float = inf
) -> Claim:
    """The claim holds if the whole interval is within the bounds, and fails if none of it is."""
    sides = {"at least": least, "at most": most}
    bounds = [f"{side} {bound:g}" for side, bound in sides.items() if isfinite(bound)]
    inside = least <= found.low and found.high <= most
    outside = found.high < least or found.low > most
    held = None if isnan(found.value) else True if inside else False if outside else None
    return Claim(claim, source, f"{measure}; {' and '.join(bounds)}", *found, held)


def mean_by_example(values: Mapping[str, Tensor], column: str, **labels: object) -> pd.DataFrame:
    """Each predictor's mean over prompts at each example, with its interval, after `labels`."""
    means = {predictor: mean_interval(own) for predictor, own in values.items()}
    rows = [
        (*labels.values(), predictor, example, *mean.at(example))
        for predictor, mean in means.items()
        for example in range(len(mean.value))
    ]
    return pd.DataFrame(rows, columns=[*labels, "predictor", "example", column, "low", "high"])
