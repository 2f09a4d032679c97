"""`read_prompts`: a table of prompt pairs, in our layout or EAP-IG's or auto-circuit's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from ...base.errors import InputError, require_known
from ...base.files import expanded
from ...base.settings import read_json
from .few_shot import few_shot_prompts
from .rows import (
    AUTOMATIC_SETS,
    METRICS,
    Answers,
    Counterfactual,
    Prompts,
    Row,
    Text,
    alike,
    places,
    refuse,
)
from .tables import Table, heading, read_table

MAX_BYTES, MAX_ROWS = 50_000_000, 100_000
LAYOUTS = (
    ("prompt", "counterfactual", "answer", "counterfactual_answer"),
    ("clean", "corrupted", "correct_idx", "incorrect_idx"),  # EAP-IG
    ("clean", "corrupt", "answers", "wrong_answers"),  # auto-circuit
)
_COUNTERFACTUALS = {"counterfactual": Counterfactual("is the row's other prompt", -1)}
_SPACED = r"[A-Za-z\u00c0-\u024f\u0370-\u0dff\u1e00-\u1fff\uac00-\ud7a3]"
"""Letters of the scripts that put spaces between words: Latin to Sinhala, and Korean."""
_RUN_TOGETHER = re.compile(rf"{_SPACED}\0\w|[\d.,:;?!]\0{_SPACED}")
"""A prompt's end and an answer's start that spaced writing would never join."""
_LIST, _STRAY = r"\[\s*['\"].*['\"]\s*\]", re.compile(r"\{\{[^{}]*:")
_UNSEEN = re.compile(r"\A |[\x00-\x08\x0b-\x1f\xa0\u200b\u202f\ufeff]")


def read_prompts(
    source: str | Path | pd.DataFrame,
    *,
    metric: str = "logit-difference",
    verbatim: bool = False,
    shots: int | None = None,
    relation: str | None = None,
    template: str | None = None,
    input_column: str | None = None,
    label_column: str | None = None,
) -> Prompts:
    """Your prompt pairs, from a file or a DataFrame, as a task for `load` or `wrap`.

    The columns are `prompt`, `counterfactual`, `answer` and `counterfactual_answer`, and
    `{{name:some words}}` in a prompt marks a span. `metric` is `logit-difference`, `probability`
    or `kl`. An answer that would run into the prompt's last word gets a space, unless `verbatim`.

    With `shots`, the source holds word pairs, and each is asked after that many others, written
    by `template`, such as `{input} -> {label}; `. `relation` picks one where a `task` column
    names several. `input_column` and `label_column` choose its columns: by heading, or by number
    from 1 in a file that has no header.

    >>> load("openai-community/gpt2", task=read_prompts("pairs.csv", metric="kl"))
    """
    require_known("metric", metric, METRICS)
    if not isinstance(source, str | PathLike | pd.DataFrame):
        raise InputError(f"the source is a {type(source).__name__}; give a path or a DataFrame")
    if shots is not None:
        prompts = few_shot_prompts(source, shots, relation, template, (input_column, label_column))
    elif {relation, template, input_column, label_column} != {None}:
        raise InputError(
            "relation, template and the choice of columns are for a file of word pairs; give "
            "shots too"
        )
    else:
        prompts = _pairs(source)
        unclosed = [r for r in prompts.rows if any(_STRAY.search(own.text) for own in r.versions)]
        refuse(
            prompts.source,
            [] if verbatim else unclosed,
            "this looks like a span that is not well marked; write {{name:words}}, with a name of "
            "one word and no span inside, or set verbatim=true",
        )
    prompts = _spaced(replace(prompts, metric=metric), verbatim or shots is not None)
    return prompts if shots else replace(prompts, reading=f"{prompts.reading} {_first(prompts)}")


def _pairs(source: str | Path | pd.DataFrame) -> Prompts:
    indices: dict[str, int] = {}
    if isinstance(source, pd.DataFrame):
        table = Table.of(source)
    elif (path := expanded(source)).suffix.lower() == ".json":
        table, indices = _json(path)
    else:
        table = read_table(path, MAX_BYTES, _is_header, keeps_spaces=True)
    name, columns = table.name, [*map(heading, table.headings)]
    layout = _layout(name, columns)
    if not 2 <= len(table.rows) <= MAX_ROWS:
        raise InputError(f"{name} has {len(table.rows):,} rows; give from 2 to {MAX_ROWS:,}")
    rows = [
        _row(name, place, dict(zip(columns, cells, strict=True)), layout)
        for place, cells in table.rows.items()
    ]
    spans = {span.name for row in rows for text in row.versions for span in text.spans}
    for span in spans & set(AUTOMATIC_SETS):
        raise InputError(f"{name}: the token set {span!r} is made for you; rename your span")
    indices = {span: at for span, at in indices.items() if span not in AUTOMATIC_SETS}
    reading = f"Read {len(rows):,} rows of {name}, from the columns {', '.join(layout)}."
    notes = (*table.notes, *_notes(rows))
    return Prompts(name, rows, _COUNTERFACTUALS, token_spans=indices, notes=notes, reading=reading)


def _first(prompts: Prompts) -> str:
    row = prompts.rows[0]
    (prompt, other), right, wrong = row.versions, row.answers[0], row.wrong[0]
    return (
        f"The first pair is {prompt.text!r:.200} -> {right!r:.40} and {other.text!r:.200} -> "
        f"{wrong!r:.40}."
    )


def _json(path: Path) -> tuple[Table, dict[str, int]]:
    stored = read_json(path, MAX_BYTES)
    stored = stored if isinstance(stored, dict) else {"prompts": stored}
    table = Table.of_json(path.name, stored.get("prompts"), "prompt")
    indices = stored.get("word_idxs") or {}
    if not (
        isinstance(indices, dict) and all(type(at) is int and at >= 0 for at in indices.values())
    ):
        raise InputError(f'{path.name}: "word_idxs" must give each name an index from 0 on')
    return table, indices


def _is_header(columns: list[str], is_on_top: bool) -> bool:
    """With two of a layout's columns, so that a message can name one that is missing."""
    return any(len({*layout} & {*columns}) >= 2 for layout in LAYOUTS)


def _layout(name: str, columns: list[str]) -> tuple[str, ...]:
    layout = max(LAYOUTS, key=lambda own: len({*own} & {*columns}))
    if missing := [column for column in layout if column not in columns]:
        raise InputError(
            f"{name} lacks the column {missing[0]!r}; head four columns {', '.join(layout)}, "
            "or for a file of word pairs add ,shots=5 to the task"
        )
    if twice := [column for column in layout if columns.count(column) > 1]:
        raise InputError(f"{name} has two columns called {twice[0]!r}; keep one")
    return layout


def _row(name: str, place: str, cells: Mapping[str, Any], layout: tuple[str, ...]) -> Row:
    def fault(column: str, what: str) -> InputError:
        return InputError(f"{name}, {place}: {column!r} {what}")

    def answers(column: str) -> Answers:
        cell = cells[column]
        given = list(cell) if pd.api.types.is_list_like(cell) else [cell]
        if column.endswith("_idx"):
            if not all(re.fullmatch(r"\s*\d+(\.0)?\s*", str(one)) for one in given):
                raise fault(column, f"is {cell!r:.40}; give a token's id")
            return tuple(int(float(one)) for one in given)
        has_ids = layout == LAYOUTS[2]
        if isinstance(cell, str) and re.fullmatch(r"\[.+\]" if has_ids else _LIST, cell.strip()):
            raise fault(column, "is a list written as text; keep lists in JSON or in a DataFrame")
        return tuple(int(x) if has_ids and isinstance(x, Integral) else str(x) for x in given)

    for column in layout:
        if str(cells[column]).strip(" ") in ("", "[]"):
            raise fault(column, "is empty; fill it, or delete the row")
    for column in layout[:2]:
        if not isinstance(cells[column], str):
            raise fault(column, "is not text; give the prompt's words")
    prompt, other, right, wrong = layout
    versions = Text.marked(cells[prompt]), Text.marked(cells[other])
    return Row(place, versions, answers(right), answers(wrong))


def _notes(rows: list[Row]) -> Iterator[str]:
    if same := [row for row in rows if row.versions[0].text == row.versions[1].text]:
        yield f"The two prompts are the same in {places(same)}."
    if odd := [row for row in rows if any(_UNSEEN.search(own.text) for own in row.versions)]:
        yield (
            f"In {places(odd)} a prompt opens with a space, or holds a no-break space or a control "
            "character. The model reads these too."
        )
    if padded := [row for row in rows if row.versions[0].text.endswith("  ")]:
        yield f"In {places(padded)} a prompt ends in several spaces, which move to the answer."
    for name in dict.fromkeys(s.name for row in rows for text in row.versions for s in text.spans):
        if unmarked := [row for row in rows if all(s.name != name for s in row.versions[0].spans)]:
            yield (
                f"The span {name!r} is not marked in the prompt of {places(unmarked)}. Nothing is "
                "patched or attended to there, which dilutes its effects."
            )
    if repeats := len(rows) - len(alike(rows)):
        yield f"{repeats} of the rows repeat an earlier one, so the intervals are too narrow."


def _spaced(prompts: Prompts, verbatim: bool) -> Prompts:
    """Spaces before an answer belong to the answer, as they do in a model's tokens."""
    rows, mended = [], 0
    for row in prompts.rows:
        if all(isinstance(one, str) for one in (*row.answers, *row.wrong)):
            text, given = row.versions[0].text, (row.answers, row.wrong)
            sides = [tuple(_led(text, str(one), verbatim) for one in own) for own in given]
            mended += not text.endswith(" ") and any(
                new[0] != str(old)[0] for new, old in zip(chain(*sides), chain(*given), strict=True)
            )
            versions = tuple(replace(own, text=own.text.rstrip(" ")) for own in row.versions)
            row = Row(row.place, versions, *sides)
        rows.append(row)
    note = (
        f"In {mended} of the rows an answer would run into the prompt's last word, so it was "
        "given a space. The setting verbatim=true keeps it as it is."
    )
    return replace(prompts, rows=rows, notes=(note,) * bool(mended) + prompts.notes)


def _led(prompt: str, answer: str, verbatim: bool) -> str:
    spaces = prompt[len(prompt.rstrip(" ")) :]
    if verbatim:
        return spaces + answer
    if spaces == " " and answer.startswith(" "):  # It was typed on both sides.
        spaces = ""
    is_glued = _RUN_TOGETHER.match(f"{prompt[-1]}\0{answer}")
    return (" " if is_glued else spaces) + (answer.rstrip(" ") or answer)
