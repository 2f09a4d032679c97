"""The one reader of users' tables. Every cell stays text, and keeps its line for messages."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, takewhile
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple, Self

import pandas as pd

from ...base.errors import InputError
from ...base.settings import read_text

TOP_ROWS, _SEPARATORS, _FIRST_LINES = 3, "\t;,|", 200
_RULE = re.compile(r"(?=.*\|)(?=.*-)[\s:|-]+|(?=.*---)(?:-{3,}+|[\s:|,;+])+|```\w*\s*")
"""What is drawn under a header, and what Markdown puts around a file."""
_NUMBER = re.compile(r"(?!(19|20)\d\d$)[-+]?[\d.,]*\d%?")
_MISSING = re.compile(r"#?N/?A|n/a|<NA>|NaN|nan|NULL|null|None|\\N")
"""What R, Python, a database or a spreadsheet writes for a missing value."""

IsHeader = Callable[[list[str], bool], bool]
"""Whether these headings are the wanted ones, given whether they stand where a header would."""


@dataclass(frozen=True)
class Table:
    name: str
    headings: list[str]
    rows: Mapping[str, Sequence[Any]]
    """Under their places, as in "line 7". Each has a cell for each heading."""
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, frame: pd.DataFrame) -> Self:
        """An index is a column too if it has a name of its own, or has none and holds text."""
        is_text = frame.index.astype(object).inferred_type == "string"
        names = enumerate(frame.index.names)
        kept = [
            at for at, name in names if (is_text if name is None else name not in frame.columns)
        ]
        frame = frame.reset_index(kept, allow_duplicates=True) if kept else frame
        frame = frame.convert_dtypes()  # Beside a missing value, pandas has made 2.0 of a 2.
        cells = frame.astype(object).where(frame.notna(), "").itertuples(index=False, name=None)
        rows = {f"row {at}": own for at, own in enumerate(cells)}
        return cls("the DataFrame", [*map(str, frame.columns)], rows)

    @classmethod
    def of_json(cls, name: str, stored: object, item: str) -> Self:
        """From a list with an object for each `item`."""
        if not (stored and isinstance(stored, list) and all(isinstance(x, dict) for x in stored)):
            raise InputError(f'{name} has no list of "{item}s"; give one object for each pair')
        # NaN alone is unequal to itself.
        rows = [
            {heading(k): x for k, x in row.items() if x == x and x is not None} for row in stored
        ]
        headings = [*dict.fromkeys(map(heading, stored[0]))]
        cells = {f"{item} {at}": [row.get(h, "") for h in headings] for at, row in enumerate(rows)}
        later = ", ".join(sorted({key for row in rows for key in row}.difference(headings)))
        note = f"The first {item} lacks these keys, so they are not read: {later:.100}."
        return cls(name, headings, cells, (note,) if later else ())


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
    """As it is compared: without case or markup, and with an underscore between words."""
    text = str(cell).strip().removeprefix("\ufeff").casefold()
    return re.sub(r"[\s-]+", "_", re.sub(r"^(\*\*|`)(.+)\1$", r"\2", text))


def read_table(
    path: Path, max_bytes: int, is_header: IsHeader | None, keeps_spaces: bool = False
) -> Table:
    """The header is the first row that `is_header`, or else the first that is no title.

    Without `is_header` there is none, and the columns are headed 1, 2 and so on. With
    `keeps_spaces`, a cell may open with a space, unless each heading after the first does. It may
    end with one, unless spaces line the columns up.
    """
    text = read_text(path, max_bytes).replace("\n\ufeff", "\n")  # As where files were joined.
    name, lines = path.name, io.StringIO(text).readlines()
    if any("\0" in line for line in lines):
        raise InputError(f"{name} is not a text file; save it as CSV")
    separator, first = _start(name, lines, is_header)
    is_padded = first.text.count(f"{separator} ") >= len(first.filled) - 1
    rows = _body(name, lines, first, separator, skips_spaces=is_padded or not keeps_spaces)
    headings = [str(column + 1) for column in range(len(first.cells))]
    if is_header:
        headings, rows = first.headings, _without_headers(name, rows, first)
        if rows and all(_has_row_name(row, len(headings), separator) for row in rows):
            headings = ["", *headings]
    for row in (row for row in rows if row.filled[-1] >= len(headings)):
        raise InputError(
            f"{name}, line {row.line}: more cells than line {first.line} has; put quotation marks "
            f"around a cell that holds {separator!r}"
        )
    for mark in {*",;"} - {separator} if is_header else ():
        if all(row.text.rstrip().endswith(mark) for row in (first, *rows)):
            raise InputError(f"{name}: every line ends with {mark!r}; delete those marks")
    joined = next((row.line for row in rows if _joins_rows(row.text, separator, len(headings))), 0)
    strays = _strays(rows, headings, lines, separator, keeps_spaces)
    quoted = (re.search(r'(^|\t)"[^"\t\n]+"(\t|$)', row.text) for row in rows)
    notes = {
        f"What is above line {first.line} is taken as a title.": any(
            separator in line.strip(f"{separator} \n") for line in lines[: first.line - 1]
        ),
        "The header has a space after each separator, so no cell opens with a space.": (
            keeps_spaces and is_padded
        ),
        f"Quotation marks join several lines into one row, from line {joined}, though each of "
        "them looks like a row.": joined,
        'Quotation marks around a whole cell are dropped; to keep them, write """Jaws""".': (
            separator == "\t" and any(quoted) and not all('"' in row.text for row in (first, *rows))
        ),
        "These lines are read as data, but may hold a remark, a missing value, a separator "
        f"too many or another table: {textwrap.shorten(', '.join(map(str, strays)), 60)}.": strays,
    }
    blanks = [""] * len(headings)
    cells = {f"line {row.line}": [*row.cells, *blanks][: len(headings)] for row in rows}
    return Table(name, headings, cells, tuple(note for note, holds in notes.items() if holds))


def _start(name: str, lines: list[str], is_header: IsHeader | None) -> tuple[str, _Row]:
    """The separator and the table's first row: by the wanted headings, or else by the shape."""
    opening = [line[:10_000] for line in lines[:_FIRST_LINES]]
    readings = {separator: _split(name, opening, 1, separator) for separator in _SEPARATORS}
    wide = {key: [row for row in rows if len(row.filled) > 1] for key, rows in readings.items()}
    best, *others = sorted(_SEPARATORS, key=lambda separator: -len(wide[separator]))
    last = wide[best][-1].text if wide[best] else ""
    for separator in (best, *others):
        remarks = [_is_remark(row, separator, last) for row in wide[separator]]
        # A remark may name the columns too, so it is tried last.
        for at, row in sorted(enumerate(wide[separator]), key=lambda own: remarks[own[0]]):
            is_titled = any(re.search(r"^#|\d{4}", above.text) for above in wide[best][:at])
            is_set_apart = not at or is_titled or not lines[row.line - 2].strip(f"{separator} \n")
            is_on_top = separator == best and at < TOP_ROWS and is_set_apart
            if is_header and is_header([*map(heading, row.headings)], is_on_top):
                return separator, row
    if not (rows := wide[best]):
        raise InputError(
            f"{name} has no two columns; separate them by commas, semicolons, tabs or bars"
        )
    start = next((at for at, row in enumerate(rows) if not _is_remark(row, best, last)), 0)
    # pandas leaves the heading of its index empty. A title starts at the left.
    has_two = mode(row.filled[-1] for row in rows[start:]) == 1
    first = min([rows[start], *(row for row in readings[best] if has_two and row.filled == [1])])
    # Right above data, what looks like a remark is the header.
    return best, rows[start - 1] if start and first is rows[start] and _is_data(first) else first


def _is_data(row: _Row) -> bool:
    """It holds a number. But a year may head a column, and pandas numbers its own from 0."""
    cells = [*filter(None, row.headings)]
    return cells != [*map(str, range(len(cells)))] and any(map(_NUMBER.fullmatch, cells))


def _is_remark(row: _Row, separator: str, last_row: str) -> bool:
    """A comment or a dated title, which is prose. NumPy writes a header as `# x, y`."""
    text, has_a_pause = row.text, separator == "," and ", " in row.text
    if text.startswith("#"):
        words = [len(cell.strip("#").split()) for cell in row.cells]
        return ": " in row.cells[0] or words[0] > 2 or (has_a_pause and max(words) > 1)
    is_dated = ", " not in last_row and '"' not in text and bool(re.search(r"\b\d{4}\b", text))
    return has_a_pause and is_dated


def _body(
    name: str, lines: list[str], first: _Row, separator: str, skips_spaces: bool
) -> list[_Row]:
    """The rows from the `first` on. Many programs write tabs without any quoting."""
    lines, start = lines[first.line - 1 :], first.line
    is_plain = separator == "\t" and len({line.count("\t") for line in lines if line.strip()}) == 1
    text = "".join(lines)
    is_lined_up = f" {separator}" in first.text or (skips_spaces and f"  {separator}" in text)
    tight = _unpadded(text, separator, is_lined_up)
    try:
        rows = _split(name, tight, start, separator, skips_spaces, strict=True)
        if not (is_plain and any("\n" in row.text.rstrip("\n") for row in rows)):
            return rows
    except InputError:
        if not is_plain:
            raise
    return _split(name, lines, start, separator, skips_spaces, quoting=csv.QUOTE_NONE)


def _unpadded(text: str, separator: str, is_lined_up: bool) -> list[str]:
    """The lines, less the spaces around a quoted cell and, if lined up, those that end any cell."""
    edge = f"[^{separator}\n]"
    quoted, trailing = rf'(?<!{edge}) *("(?:[^"]|"")*+") *(?!{edge})', rf"|(?<! ) +(?!{edge})"
    return io.StringIO(re.sub(quoted + trailing * is_lined_up, r"\1", text)).readlines()


def _without_headers(name: str, rows: list[_Row], header: _Row) -> list[_Row]:
    """Files that were joined repeat it."""
    wanted, kept = [*map(heading, header.headings)], []
    for row in rows:
        own = [*takewhile(wanted.__contains__, map(heading, row.headings))]
        if len(own) < len(row.cells) or sorted(own) != sorted(wanted):
            kept.append(row)
        elif own != wanted:
            raise InputError(
                f"{name}, line {row.line}: the header comes again in another order; put the "
                "columns below it in the first order"
            )
    return kept


def _strays(
    rows: list[_Row], headings: list[str], lines: list[str], separator: str, keeps_spaces: bool
) -> list[int]:
    """The lines of the rows that lack a value, or that are laid out as few others are."""
    numbered = [row for row in rows if any(map(str.isdecimal, row.headings))]
    usual = mode(row.filled[-1] for row in rows) if rows else 0
    oddities = [
        (
            any(" #" in f" {cell}" for cell in row.headings),
            row.filled[-1] > usual or not headings[row.filled[-1]],
            row is rows[-1] and (numbered == [row] or _is_total(row)),
            at > 0 and not lines[row.line - 2].strip(f"{separator} \n"),
            # The comma of a footer's prose, or one that a spare column takes up.
            not keeps_spaces and f"{separator} " in row.text and '"' not in row.text,
        )
        for at, row in enumerate(rows)
    ]
    are_rare = [2 * sum(kind) < len(rows) for kind in zip(*oddities, strict=True)]
    return [
        row.line
        for row, own in zip(rows, oddities, strict=True)
        if any(compress(own, are_rare)) or any(map(_MISSING.fullmatch, row.headings))
    ]


def _is_total(row: _Row) -> bool:
    return bool(re.fullmatch(r"(grand_)?(totals?|sum):?", heading(row.cells[row.filled[0]])))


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
        if lines[done].lstrip("[ \t").startswith('{"'):
            raise InputError(
                f"{name}, line {start + done}: this is JSON; save it as CSV, or as one list in a "
                ".json file"
            ) from None
        is_long = "field limit" in str(error)
        raise InputError(
            f"{name}, line {start + done}: {f'{error}, or ' * is_long}a quotation mark is never "
            "closed, or text follows its cell; quote whole cells, and double the marks inside them"
        ) from None
    return [row for row in rows if row.filled and not _RULE.fullmatch(row.text)]


def _has_row_name(row: _Row, headings: int, separator: str) -> bool:
    """R gives its row numbers no heading. Unquoted, an extra comma is more likely a slip."""
    is_deliberate = separator == "\t" or row.text.startswith('"')
    return is_deliberate and row.filled[-1] == headings and row.cells[0].isdecimal()


def _joins_rows(text: str, separator: str, columns: int) -> bool:
    """Prose holds commas, so those must be as many as a row has. It holds no tabs."""
    counts = [line.count(separator) for line in text.rstrip("\n").split("\n")]
    has_inner_tabs = separator == "\t" and all(counts) and sum(counts) >= columns
    return len(counts) > 1 and (has_inner_tabs or {*counts} == {columns - 1})
