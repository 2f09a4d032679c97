"""Prompts as text, before any tokenizer has seen them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...base.errors import InputError

METRICS = ("logit-difference", "probability", "kl")
AUTOMATIC_SETS = ("start", "changed", "between", "last")
_MARK = re.compile(r"\{\{([A-Za-z][\w-]*):(.+?)\}\}", re.DOTALL)
_NAMED_AT_MOST = 10

Answers = tuple[str | int, ...]
"""Texts, or token ids."""


class PromptFileWarning(UserWarning):
    """How a file was read, for those who call from Python and may never see a report."""


class Span(NamedTuple):
    name: str
    start: int
    stop: int


@dataclass(frozen=True)
class Text:
    text: str
    spans: tuple[Span, ...] = ()

    @classmethod
    def marked(cls, source: str) -> "Text":
        """From text in which `{{name:some words}}` marks a span."""
        first, *rest = _MARK.split(source)
        text = cls(first)
        for name, words, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            text = text.then(words, name).then(after)
        return text

    def then(self, words: str, span: str | None = None) -> "Text":
        added = [Span(span, len(self.text), len(self.text) + len(words))] if span else []
        return Text(self.text + words, (*self.spans, *added))


@dataclass(frozen=True)
class Row:
    place: str
    """Where a message should point, as in "line 7"."""
    versions: tuple[Text, ...]
    """The prompt, and then each of its counterfactuals."""
    answers: Answers
    wrong: Answers


class Counterfactual(NamedTuple):
    does: str
    answer: float
    """-1 if it calls for the other answer, and 0 if for neither. The prompt's own is 1."""


@dataclass(frozen=True, repr=False)
class Prompts:
    """What `read_prompts` read. Give it to `load` or `wrap` as the task."""

    source: str
    rows: Sequence[Row]
    counterfactuals: Mapping[str, Counterfactual]
    metric: str = METRICS[0]
    shots: int | None = None
    token_spans: Mapping[str, int] = field(default_factory=dict)
    """Spans of one token, by its index in every prompt."""
    notes: tuple[str, ...] = ()
    """What a reader should know of how the file was read."""
    reading: str = ""
    """Which columns and how many rows were read, with the first pair."""

    def __repr__(self) -> str:
        return f"Prompts({self.source!r}, {len(self.rows)} rows, {self.metric})"


def alike(rows: Sequence[Row]) -> list[list[int]]:
    """For each distinct row, the indices of its copies."""
    copies = defaultdict(list)
    for index, row in enumerate(rows):
        copies[row.versions, row.answers, row.wrong].append(index)
    return list(copies.values())


def places(rows: Sequence[Row]) -> str:
    named = ", ".join(row.place for row in rows[:_NAMED_AT_MOST])
    return named + f" and {len(rows) - _NAMED_AT_MOST} more" * (len(rows) > _NAMED_AT_MOST)


def refuse(source: str, rows: Sequence[Row], fault: str) -> None:
    """One line for all the rows that have this fault, if any has."""
    if rows:
        raise InputError(f"{source}, {places(rows)}: {fault}")
