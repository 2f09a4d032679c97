"""Inputs and their labels, from a user's table."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

import pandas as pd

from ...base.errors import InputError, suggest
from ...base.settings import read_json
from .tables import TOP_ROWS, Table, heading, read_table

MAX_BYTES, MAX_TASKS = 5_000_000, 12

_INPUTS = ("input", "x", "question", "prompt", "text", "sentence", "source")
_LABELS = ("label", "y", "answer", "output", "completion", "target", "response")
_TASKS, _INDICES = ("task", "relation"), ("", "#", "id", "index", "unnamed:_0")
_TORN = "These inputs have several labels, and are left out"

Columns = tuple[str | None, str | None]
"""The user's choice of the inputs' and the labels' columns: by heading, or by number from 1."""


@dataclass(frozen=True)
class WordPairs:
    source: str
    tasks: dict[str, list[tuple[str, str]]]
    notes: tuple[str, ...]
    """What was read, and what was left out."""

    def require(self, least: int) -> Self:
        for name, pairs in self.tasks.items():
            if len(pairs) < least:
                left_out = "".join(f". {note}" for note in self.notes if note.startswith(_TORN))
                raise InputError(
                    f"{self.source} has {len(pairs)} distinct pairs for {name!r:.60} under its "
                    f"header; give at least {least}{left_out}"
                )
        return self


def read_pairs(
    source: Path | pd.DataFrame, least: int = 1, columns: Columns = (None, None)
) -> WordPairs:
    """Each task's distinct pairs: one that came twice could be copied from the context."""
    if (columns[0] is None) != (columns[1] is None):
        raise InputError("name the column of the inputs and that of the labels, or neither")
    chosen = [heading(name) for name in columns if name is not None]
    table = Table.of(source) if isinstance(source, pd.DataFrame) else _read(source, chosen)
    x, y, task, remark = _columns(table, chosen)
    found = defaultdict[str, dict[str, set[str]]](lambda: defaultdict(set))
    for place, row in table.rows.items():
        cells = [str(cell).strip() for cell in row]
        for column in (c for c in (x, y, task) if c is not None and not cells[c]):
            raise InputError(
                f"{table.name}, {place}: {table.headings[column]!r} is empty; fill or delete it"
            )
        for column in (c for c in (x, y) if pd.api.types.is_list_like(row[c])):
            raise InputError(
                f"{table.name}, {place}: {table.headings[column]!r} is a list; give one"
            )
        found[table.headings[y] if task is None else cells[task]][cells[x]].add(cells[y])
    if len(found) > MAX_TASKS:
        raise InputError(f"{table.name} has {len(found)} tasks; keep at most {MAX_TASKS}")
    tasks = {
        name: [(word, min(labels)) for word, labels in own.items() if len(labels) == 1]
        for name, own in (found or {table.headings[y]: {}}).items()
    }
    torn = ", ".join(
        f"{word!r} ({' or '.join(map(repr, sorted(labels)))})"
        for own in found.values()
        for word, labels in own.items()
        if len(labels) > 1
    )
    sides = {} if chosen else {"inputs": x, "labels": y}
    doubts = [f"The {s} may be row numbers." for s, at in sides.items() if _is_index(table, at)]
    for place, row in islice(table.rows.items(), TOP_ROWS):
        if all(_candidates(row)) and not all(_candidates(table.headings)):
            doubts.append(f"The pair in {place} may be the header; if so, choose by its headings.")
    notes = tuple(filter(None, (remark, *doubts, *table.notes, torn and f"{_TORN}: {torn}.")))
    WordPairs(table.name, tasks, notes).require(least)
    first = next(iter(tasks.values()))[0]
    read = (
        f"Read {len(table.rows):,} rows of {table.name}, with the inputs from the column "
        f"{table.headings[x]!r} and the labels from {table.headings[y]!r}. Of the "
        f"{sum(map(len, tasks.values())):,} pairs, the first is {first[0]!r:.60} -> "
        f"{first[1]!r:.60}."
    )
    return WordPairs(table.name, tasks, (read, *notes))


def _read(path: Path, chosen: list[str]) -> Table:
    if path.suffix.lower() == ".json":
        return Table.of_json(path.name, read_json(path, MAX_BYTES), "pair")

    def is_header(names: list[str], is_on_top: bool) -> bool:
        """Further down, `question,answer` is a pair."""
        is_named = {*(chosen or ("input", "label"))} <= {*names}
        return is_named or (is_on_top and not chosen and all(_candidates(names)))

    is_numbered = chosen and all(name.isdecimal() and len(name) < 3 for name in chosen)
    return read_table(path, MAX_BYTES, None if is_numbered else is_header)


def _candidates(headings: Iterable[object]) -> list[list[int]]:
    """The columns that are named like inputs, and like labels, with the likeliest first."""
    names = [heading(cell).removesuffix("s") for cell in headings]
    xs, ys = ([name for name in own if name in names] for own in (_INPUTS, _LABELS))
    if ys[:1] == ["target"]:  # Its partner is `source`, which elsewhere may name a corpus.
        xs.sort(key="sentence".__eq__)
    return [[*map(names.index, own)] for own in (xs, ys)]


def _is_index(table: Table, column: int) -> bool:
    cells = [str(row[column]).strip() for row in table.rows.values()]
    if heading(table.headings[column]) in _INDICES:
        return all(map(str.isdecimal, cells))
    return any(cells == [*map(str, range(first, first + len(cells)))] for first in (0, 1))


def _columns(table: Table, chosen: list[str]) -> tuple[int, int, int | None, str]:
    """Those of the inputs, the labels and the tasks, and a remark if no name settles them."""
    names = [*map(heading, table.headings)]
    used = [
        at
        for at, name in enumerate(names)
        if name or any(str(row[at]).strip() for row in table.rows.values())
    ]
    task = next((at for at in used if names[at].removesuffix("s") in _TASKS), None)
    numbering = [at for at in used if names[at] in _INDICES and _is_index(table, at)]
    task = task if len(used) - len(numbering[:1]) > 2 else None
    for name in (name for name in chosen if name not in names):
        raise InputError(f"{table.name} has no column {name!r}; {suggest(name, names)}")
    xs, ys = [[names.index(name)] for name in chosen] or _candidates(names)
    if xs[1:] and table.headings[xs[0]] == "X" and "y" not in names and _is_index(table, xs[0]):
        names[xs.pop(0)] = "index"  # R's name for one that it has read back.
    if xs and ys:
        x, y, rivals = xs[0], ys[0], xs[1:] + ys[1:]
        if x == y or names.count(names[x]) > 1 or names.count(names[y]) > 1:
            raise InputError(f"{table.name}: give the inputs and the labels one column each")
        if (names[x], names[y]) != ("input", "label"):
            rivals = [at for at in used if at not in (x, y, task) and names[at] not in _INDICES]
        remark = (
            f"The column {' or '.join(repr(table.headings[at]) for at in rivals)} could hold the "
            "inputs or the labels too. If it does, choose the columns."
        )
        return x, y, None if task in (x, y) else task, remark * bool(rivals and not chosen)
    rest = [at for at in used if at != task]
    if len(rest) > 2:
        rest = [at for at in rest if names[at] not in _INDICES]
    if len(rest) != 2:
        raise InputError(
            f"{table.name}: cannot tell the inputs and labels among the columns "
            f"{', '.join(filter(None, table.headings)):.100}; head two of them input and label, or "
            "choose them"
        )
    first, second = (names[at].removesuffix("s") for at in rest)
    if first == "label" or second == "input":
        return rest[1], rest[0], task, ""
    remark = (
        "The headings leave open which column is which, so the inputs are taken to come first. If "
        "not, or if those two are no headings, head the columns input and label, or choose them."
    )
    return rest[0], rest[1], task, remark * (first != "input" and second != "label")
