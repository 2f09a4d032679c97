"""Reading a CSV of inputs and labels, as people and spreadsheets write it."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from ...base.errors import InputError
from ...base.settings import read_text

MAX_BYTES, MAX_TASKS = 5_000_000, 12

_SEPARATORS = "\t;,|"
_NAMES = {
    "input": ("input", "x", "question", "prompt", "text", "source"),
    "label": ("label", "y", "answer", "output", "completion", "target"),
    "task": ("task", "relation"),
}

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class WordPairs:
    tasks: dict[str, list[tuple[str, str]]]
    columns: tuple[str, str]
    """The headings of the inputs and of the labels."""


def read_pairs(path: Path, least: int = 1) -> WordPairs:
    return parse_pairs(read_text(path, MAX_BYTES), str(path), least)


def parse_pairs(text: str, path: str, least: int) -> WordPairs:
    """Each task's distinct pairs. Titles above the header, and empty rows, are skipped."""
    rows = _rows(text, path)
    start = next((i for i, (_, cells) in enumerate(rows) if _is_header(cells)), None)
    if start is None:
        start = next(index for index, (_, cells) in enumerate(rows) if _filled(cells) > 1)
    header, body = rows[start][1], [row for row in rows[start + 1 :] if row[1] != rows[start][1]]
    x, y, task = _columns(header, path)
    tasks: dict[str, dict[str, str]] = {}
    for line, cells in body:
        cells = [*cells, *[""] * (len(header) - len(cells))]
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: more cells than the header has; quote cells that hold "
                "the separator"
            )
        for column in (c for c in (x, y, task) if c is not None and not cells[c]):
            raise InputError(f"{path}, line {line}: {header[column]!r} is empty; fill or delete it")
        labels = tasks.setdefault(header[y] if task is None else cells[task], {})
        # A pair that came twice could be copied from the context, so it counts once.
        if labels.setdefault(cells[x], cells[y]) != cells[y]:
            raise InputError(f"{path}, line {line}: {cells[x]!r:.60} has a second label; keep one")
    if len(tasks) > MAX_TASKS:
        raise InputError(f"{path} has {len(tasks)} tasks; keep at most {MAX_TASKS}")
    for name, labels in (tasks or {header[y]: {}}).items():
        if len(labels) < least:
            raise InputError(
                f"{path} has {len(labels)} distinct pairs for {name!r:.60} under its header; "
                f"give at least {least}"
            )
    return WordPairs(
        {name: list(own.items()) for name, own in tasks.items()}, (header[x], header[y])
    )


def _rows(text: str, path: str) -> list[Row]:
    """The rows that hold something, under the separator that splits the most of them."""
    if "\0" in text:
        raise InputError(f"{path} is not a text file; save it as CSV")
    text = re.sub(r"\Asep=.\n", "\n", text)  # Excel's hint.
    readings = {separator: _split(text, separator, path) for separator in _SEPARATORS}
    separator = max(readings, key=lambda one: sum(_filled(cells) > 1 for _, cells in readings[one]))
    # Only the right separator can be held to the rules of quoting. Padding is harmless.
    _split(re.sub(rf'" +(?=[{separator}\n]|\Z)', '"', text), separator, path, strict=True)
    if not any(_filled(cells) > 1 for _, cells in readings[separator]):
        raise InputError(f"{path} has no two columns; write input,label and then a pair a line")
    return readings[separator]


def _split(text: str, separator: str, path: str, strict: bool = False) -> list[Row]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        cause = "a quotation mark is never closed, or text follows its cell" if strict else error
        raise InputError(f"{path}, line {line}: {cause}; check its quotation marks") from None
    return [row for row in rows if any(row[1])]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _named(header: list[str], kind: str) -> int | None:
    names = [cell.casefold().removesuffix("s") for cell in header]
    return next((names.index(name) for name in _NAMES[kind] if name in names), None)


def _is_header(cells: list[str]) -> bool:
    return {"input", "label"} <= {cell.casefold() for cell in cells}


def _columns(header: list[str], path: str) -> tuple[int, int, int | None]:
    x, y, task = (_named(header, kind) for kind in _NAMES)
    if x is not None and y is not None:
        return x, y, task
    columns = [column for column, name in enumerate(header) if name]
    task = task if len(columns) > 2 else None
    rest = [column for column in columns if column != task]
    if len(rest) != 2:
        raise InputError(
            f"{path}: cannot tell the inputs and labels among the columns "
            f"{', '.join(filter(None, header)):.100}; head two of them input and label"
        )
    # A lone `source` or `text` may head either column, so only our own two names reverse them.
    first, second = (header[column].casefold().removesuffix("s") for column in rest)
    x, y = reversed(rest) if first == "label" or second == "input" else rest
    return x, y, task
