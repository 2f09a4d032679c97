"""`read_prompts`: a table of prompt pairs, in our layout or EAP-IG's or auto-circuit's."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from ...base.errors import InputError, require_known
from ...base.files import expanded
from ...base.settings import read_json, read_text
from .few_shot import few_shot_prompts
from .rows import (
    AUTOMATIC_SETS,
    METRICS,
    Answers,
    Counterfactual,
    Prompts,
    Row,
    Text,
    places,
    refuse,
)

MAX_BYTES, MAX_ROWS = 50_000_000, 100_000
LAYOUTS = (
    ("prompt", "counterfactual", "answer", "counterfactual_answer"),
    ("clean", "corrupted", "correct_idx", "incorrect_idx"),  # EAP-IG
    ("clean", "corrupt", "answers", "wrong_answers"),  # auto-circuit
)
_COUNTERFACTUALS = {"counterfactual": Counterfactual("is the row's other prompt", -1)}
_RUN_TOGETHER = re.compile(r"[A-Za-zÀ-ɏͰ-ӿ]\0\w|[\d.,:;?!]\0[A-Za-zÀ-ɏͰ-ӿ]")
"""A prompt's end and an answer's start that spaced writing would never join."""
_UNSEEN = re.compile(r"\A |[\x00-\x08\x0b-\x1f\xa0\u200b\u202f\ufeff]")

Records = dict[str, Mapping[str, Any]]
"""Each row's cells by column, under its place in the file."""


def read_prompts(
    source: str | Path | pd.DataFrame,
    *,
    metric: str = "logit-difference",
    verbatim: bool = False,
    shots: int | None = None,
    relation: str | None = None,
    template: str = "{input}: {label}\n",
) -> Prompts:
    """Your prompt pairs, from a file or a DataFrame, as a task for `load` or `wrap`.

    The columns are `prompt`, `counterfactual`, `answer` and `counterfactual_answer`, and
    `{{name:some words}}` in a prompt marks a span. `metric` is `logit-difference`, `probability`
    or `kl`. An answer that would run into the prompt's last word gets a space, unless `verbatim`.

    With `shots`, the source holds word pairs, and each is asked after that many others, written
    by `template`. `relation` picks one where a `task` column names several.

    >>> load("openai-community/gpt2", task=read_prompts("pairs.csv", metric="kl"))
    """
    require_known("metric", metric, METRICS)
    if shots is not None:
        prompts = few_shot_prompts(source, shots, relation, template)
    elif relation is not None:
        raise InputError("relation is for a file of word pairs; give shots too")
    else:
        prompts = _pairs(source)
    return _spaced(replace(prompts, metric=metric), verbatim or shots is not None)


def _pairs(source: str | Path | pd.DataFrame) -> Prompts:
    indices: Any = {}
    if isinstance(source, pd.DataFrame):
        name, columns = "the DataFrame", [*map(_heading, source.columns)]
        cells = source.astype(object).where(source.notna(), "").itertuples(index=False, name=None)
        records: Records = {
            f"row {at}": dict(zip(columns, own, strict=True)) for at, own in enumerate(cells)
        }
    elif (path := expanded(source)).suffix.lower() == ".json":
        name, (columns, records, indices) = path.name, _json(path)
    else:
        name, (columns, records) = path.name, _delimited(path)
    layout = _layout(name, columns)
    if not 2 <= len(records) <= MAX_ROWS:
        raise InputError(f"{name} has {len(records):,} rows; give from 2 to {MAX_ROWS:,}")
    rows = [_row(name, place, cells, layout) for place, cells in records.items()]
    spans = {span.name for row in rows for text in row.versions for span in text.spans}
    for span in spans & set(AUTOMATIC_SETS):
        raise InputError(f"{name}: the token set {span!r} is made for you; rename your span")
    indices = {span: at for span, at in indices.items() if span not in AUTOMATIC_SETS}
    return Prompts(name, rows, _COUNTERFACTUALS, token_spans=indices, notes=tuple(_notes(rows)))


def _delimited(path: Path) -> tuple[list[str], Records]:
    """The header is the first line that has a layout's columns, which also shows the separator."""
    lines = io.StringIO(read_text(path, MAX_BYTES)).readlines()
    headers = (
        ([*map(_heading, line.split(separator))], start, separator)
        for start, line in enumerate(lines[:20])
        for separator in ",;\t|"
    )
    columns, start, separator = max(headers, key=lambda own: _known(own[0]), default=([], 0, ","))
    _layout(path.name, columns)
    # Spaces belong to the text, unless the header shows them to be padding.
    is_padded, records, line = f"{separator} " in lines[start], {}, start + 2
    body = [re.sub(rf'" +(?=[{separator}\n]|\Z)', '"', own) if is_padded else own for own in lines]
    reader = csv.reader(
        body[start + 1 :], delimiter=separator, skipinitialspace=is_padded, strict=True
    )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise csv.Error("more cells than the header has")
            if "".join(cells).strip() and [*map(_heading, cells)] != columns:
                records[f"line {line}"] = dict(zip(columns, cells, strict=False))
            line = start + 2 + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path.name}, line {line}: {error}; put quotation marks around a cell that holds "
            f"{separator!r}, and double those inside it"
        ) from None
    return columns, records  # type: ignore[return-value]


def _json(path: Path) -> tuple[list[str], Records, dict[str, int]]:
    stored = read_json(path, MAX_BYTES)
    stored = stored if isinstance(stored, dict) else {"prompts": stored}
    rows, indices = stored.get("prompts"), stored.get("word_idxs") or {}
    if not (rows and isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise InputError(f'{path.name} has no list of "prompts"; give one object for each pair')
    if not (isinstance(indices, dict) and all(type(at) is int for at in indices.values())):
        raise InputError(f'{path.name}: "word_idxs" must give a whole number for each name')
    return list(rows[0]), {f"prompt {at}": row for at, row in enumerate(rows)}, indices


def _heading(cell: object) -> str:
    return re.sub(r"[\s-]+", "_", str(cell).strip().strip('"').strip().casefold())


def _known(columns: list[str]) -> int:
    return max(len({*layout} & {*columns}) for layout in LAYOUTS)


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
        given = cells[column] if isinstance(cells[column], list | tuple) else [cells[column]]
        if column.endswith("_idx"):
            if not all(re.fullmatch(r"\s*\d+(\.0)?\s*", str(one)) for one in given):
                raise fault(column, f"is {cells[column]!r:.40}; give a token's id")
            return tuple(int(float(one)) for one in given)
        has_ids = layout == LAYOUTS[2]
        return tuple(one if has_ids and type(one) is int else str(one) for one in given)

    for column in layout:
        if cells.get(column) is None or str(cells[column]).strip(" ") in ("", "[]"):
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
    seen = Counter(replace(row, place="") for row in rows)
    if repeats := len(rows) - len(seen):
        yield f"{repeats} of the rows repeat an earlier one, so the intervals are too narrow."


def _spaced(prompts: Prompts, verbatim: bool) -> Prompts:
    """A space before an answer belongs to the answer, as it does in a model's tokens."""
    rows, mended = [], []
    for row in prompts.rows:
        text = row.versions[0].text
        versions = tuple(replace(own, text=own.text.rstrip(" ")) for own in row.versions)
        given = [one for one in (*row.answers, *row.wrong) if isinstance(one, str)]
        is_glued = not verbatim and any(_RUN_TOGETHER.match(f"{text[-1]}\0{one}") for one in given)
        mended += [row] * is_glued
        needs_space = is_glued or text.endswith(" ")
        answers, wrong = (_led(own, needs_space) for own in (row.answers, row.wrong))
        rows.append(Row(row.place, versions, answers, wrong))
    blank = [row for row in rows if not all(own.text for own in row.versions)]
    refuse(prompts.source, blank, "a prompt has no text; fill it, or delete the row")
    note = (
        f"In {len(mended)} of the rows an answer would run into the prompt's last word, so it was "
        "given a space. The setting verbatim=true keeps it as it is."
    )
    return replace(prompts, rows=rows, notes=prompts.notes + (note,) * bool(mended))


def _led(answers: Answers, needs_space: bool) -> Answers:
    return tuple(
        " " * (needs_space and not one[:1].isspace()) + one.rstrip(" ")
        if isinstance(one, str)
        else one
        for one in answers
    )
