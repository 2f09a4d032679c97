"""The one reader of users' tables. Every cell stays text, and keeps its line for messages."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple, Self

import pandas as pd

from ...base.errors import InputError
from ...base.settings import read_text

_SEPARATORS, _FIRST_LINES = "\t;,|", 200
_REMARK = re.compile(r"^#.*, |, .*\b\d{4}\b|\b\d{4}\b.*, ")
"""A comment or a dated title, whose comma is punctuation."""
_RULE = re.compile(r"(?=.*\|)(?=.*-)[\s:|-]+|```\w*\s*")
"""What Markdown puts under a header, and around a file."""

IsHeader = Callable[[list[str], int], bool]
"""Whether these headings are the wanted ones, under so many other rows of several cells."""


@dataclass(frozen=True)
class Table:
    name: str
    headings: list[str]
    rows: Mapping[str, Sequence[Any]]
    """Under their places, as in "line 7". Each has a cell for each heading."""
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, frame: pd.DataFrame) -> Self:
        cells = frame.astype(object).where(frame.notna(), "").itertuples(index=False, name=None)
        rows = {f"row {at}": own for at, own in enumerate(cells)}
        return cls("the DataFrame", [*map(str, frame.columns)], rows)


class _Row(NamedTuple):
    line: int
    cells: list[str]
    text: str

    @property
    def filled(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell.strip()]

    @property
    def headings(self) -> list[str]:
        return [cell.strip().strip('"') for cell in self.cells]


def heading(cell: object) -> str:
    """As it is compared: without case, and with any gap between words as an underscore."""
    return re.sub(r"[\s-]+", "_", str(cell).strip().casefold())


def read_table(
    path: Path, max_bytes: int, is_header: IsHeader | None, keeps_spaces: bool = False
) -> Table:
    """The header is the first row that `is_header`, or else the first that is no title.

    Without `is_header` there is none, and the columns are headed 1, 2 and so on. With
    `keeps_spaces`, a cell may open with a space, unless each heading after the first does.
    """
    name, lines = path.name, io.StringIO(read_text(path, max_bytes)).readlines()
    if any("\0" in line for line in lines):
        raise InputError(f"{name} is not a text file; save it as CSV")
    separator, first = _start(name, lines, is_header)
    is_padded = first.text.count(f"{separator} ") >= len(first.cells) - 1
    rows = _body(name, lines, first.line, separator, skips_spaces=is_padded or not keeps_spaces)
    headings = [str(column + 1) for column in range(len(first.cells))]
    if is_header:
        headings, rows = first.headings, [row for row in rows if row.headings != first.headings]
        if rows and all(_has_row_name(row, len(headings), separator) for row in rows):
            headings = ["", *headings]
    for row in (row for row in rows if row.filled[-1] >= len(headings)):
        raise InputError(
            f"{name}, line {row.line}: more cells than line {first.line} has; put quotation marks "
            f"around a cell that holds {separator!r}"
        )
    joined = next((row.line for row in rows if _joins_rows(row.text, separator, len(headings))), 0)
    notes = {
        f"What is above line {first.line} is taken as a title.": any(
            separator in line.strip(f"{separator} \n") for line in lines[: first.line - 1]
        ),
        "The header has a space after each separator, so no cell opens with a space.": (
            keeps_spaces and is_padded
        ),
        f"Quotation marks join several lines into one row, from line {joined}, though each of "
        "them looks like a row.": joined,
    }
    blanks = [""] * len(headings)
    cells = {f"line {row.line}": [*row.cells, *blanks][: len(headings)] for row in rows}
    return Table(name, headings, cells, tuple(note for note, holds in notes.items() if holds))


def _start(name: str, lines: list[str], is_header: IsHeader | None) -> tuple[str, _Row]:
    """The separator and the table's first row: by the wanted headings, or else by the shape."""
    opening = [line[:10_000] for line in lines[:_FIRST_LINES]]
    # Each line alone, so that a title's stray quotation mark swallows nothing.
    readings = {
        separator: [
            row._replace(line=at + 1)
            for at, line in enumerate(opening)
            for row in _split(name, [line], 1, separator)
        ]
        for separator in _SEPARATORS
    }
    wide = {key: [row for row in rows if len(row.filled) > 1] for key, rows in readings.items()}
    by_fit = sorted(_SEPARATORS, key=lambda separator: -len(wide[separator]))
    for separator in by_fit:
        for above, row in enumerate(wide[separator]):
            if is_header and is_header([*map(heading, row.headings)], above):
                return separator, row
    separator = by_fit[0]
    rows = [row for row in wide[separator] if not _REMARK.search(row.text)] or wide[separator]
    if not rows:
        raise InputError(
            f"{name} has no two columns; separate them by commas, semicolons, tabs or bars"
        )
    # pandas leaves the heading of its index empty. A title starts at the left.
    last = mode(row.filled[-1] for row in rows)
    short = [row for row in readings[separator] if row.filled == [last] and last == 1]
    return separator, min([rows[0], *short])


def _body(
    name: str, lines: list[str], start: int, separator: str, skips_spaces: bool
) -> list[_Row]:
    """The rows from line `start` on. Many programs write tabs without any quoting."""
    lines = lines[start - 1 :]
    # A space after a closing quotation mark is harmless.
    tight = [re.sub(rf'" +(?=[{separator}\n]|\Z)', '"', line) for line in lines]
    is_plain = separator == "\t" and len({line.count("\t") for line in lines if line.strip()}) == 1
    try:
        quoted = _split(name, tight, start, separator, skips_spaces, strict=True)
        is_plain = is_plain and any("\n" in row.text.rstrip("\n") for row in quoted)
    except InputError:
        if not is_plain:
            raise
    quoting = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
    return _split(name, lines, start, separator, skips_spaces, quoting=quoting)


def _split(
    name: str, lines: list[str], start: int, separator: str, skips_spaces: bool = True, **rules: Any
) -> list[_Row]:
    """The rows that hold something."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skips_spaces, **rules)
    rows, done = [], 0
    try:
        for cells in reader:
            rows.append(_Row(start + done, cells, "".join(lines[done : reader.line_num])))
            done = reader.line_num
    except csv.Error as error:
        is_long = "field limit" in str(error)
        raise InputError(
            f"{name}, line {start + done}: {f'{error}, or ' * is_long}a quotation mark is never "
            "closed, or text follows its cell; quote whole cells, and double the marks inside them"
        ) from None
    return [row for row in rows if row.filled and not _RULE.fullmatch(row.text)]


def _has_row_name(row: _Row, headings: int, separator: str) -> bool:
    """R gives its row names no heading. Unquoted, an extra comma is more likely a slip."""
    is_deliberate = separator == "\t" or row.text.startswith('"')
    return is_deliberate and row.filled[-1] == headings


def _joins_rows(text: str, separator: str, columns: int) -> bool:
    lines = text.rstrip("\n").split("\n")
    return len(lines) > 1 and all(line.count(separator) == columns - 1 for line in lines)
