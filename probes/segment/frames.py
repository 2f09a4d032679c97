"""A few-shot prompt is a fixed frame, repeated around fields that vary. This finds such frames.

Whatever recurs may be part of one. Its label delimiter is what the prompt ends with, or a *name*:
short text that recurs, such as `A:` or `<output>`. Its *opener*, if it has one, is the name that
starts each example, and tells an example's own blank lines from those between examples.
"""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from .delimiters import LINE_BREAK, NUMBER, Marks, Place
from .splits import Split
from .trimming import (
    LETTER,
    MAX_TOKENS,
    SEPARATORS,
    STOPS,
    TOKEN,
    example_delimiter,
    is_set_off,
    key,
    label_delimiter,
)

_MAX_NAME = 60
_MOST_NAMES = 32
_MOST_ENDINGS = 12
_MOST_EXAMPLES = 1000
_NAME_STARTS = re.compile(rf"(?:^|(?<=[\s{SEPARATORS}]))(?<!<\|)(?!(?<=\|)>)\S", re.MULTILINE)
"""At the start of a line, or after a space or separator, but not at the bars of `<|user|>`."""
_NAME_ENDS = re.compile(
    r"[:：>\]】=](?![*_\]>:=])"  # The last of its closing signs: `A:`, `<a>`
    r"|\((?![^\W\d])"  # A bracket that no letter follows: `f("`
    r"|[^\w\s,;](?!\S)"  # A sign before a space: `Q.`
    r"|\S(?=\s*$)"  # The end of the line
)
_INLINE_QUESTION_MARK = re.compile(r"\?(?: +\S|\Z)")


class Name(NamedTuple):
    is_inline: bool
    """Whether it comes after a mere space. Such text recurs by accident more often."""
    places: tuple[Place, ...]

    @property
    def starts(self) -> list[int]:
        return [start for start, _ in self.places]


def label_delimiters(text: str) -> list[Marks]:
    """Those of a prompt with no opener, where only a line of its own shows a name to be one."""
    lines = [own for own in _as_lseps(text, _names(text)) if own.delimiter.startswith("\n")]
    return [*_endings(text, has_opener=False), *lines]


def frames(text: str) -> Iterator[Split]:
    """Those with an opener, whether or not all the examples fit, in order of preference.

    The first opens earliest, and has the prompt's ending or else the last name before its labels.
    """
    # An instruction may mention a name, as in "answer after A:".
    names = sorted(_names(text), key=lambda n: (n.is_inline, not is_set_off(text, n.starts[0]), n))
    by_last = sorted(names, key=lambda name: (name.is_inline, -name.starts[0]))
    endings = sorted(_endings(text, has_opener=True), key=lambda own: own.delimiter[0] != "\n")
    lseps = dict.fromkeys([*endings, *_as_lseps(text, by_last)])
    pairs = [(lsep, name) for lsep in lseps for name in names if _opens(name, lsep.places)]
    pairs += _unmarked_labels(text, names)
    for lsep, name in pairs:
        yield Split(text, lsep, example_delimiter(text, name.starts, lsep.places), name.starts[0])


def _unmarked_labels(text: str, names: Sequence[Name]) -> Iterator[tuple[Marks, Name]]:
    """With no delimiter, a label may start after as many lines as the query has, or after one."""
    for name in sorted(names, key=lambda name: -len(name.places)):
        if all(_opens_a_line(text, start) for start in name.starts):
            breaks_in_query = len(LINE_BREAK.findall(text, name.starts[-1]))
            for skipped in dict.fromkeys([breaks_in_query, 0]):
                next_break = re.compile(rf"(?:.*\n\s*+){{{skipped}}}.*(\n\s*)")
                matches = (next_break.match(text, start) for start in name.starts)
                yield Marks("\n", tuple(match.span(1) for match in matches if match)), name


@lru_cache(maxsize=1)
def _names(text: str) -> list[Name]:
    """The commonest. Each is tried in all its places, and in those alone where it is set off."""
    found = defaultdict[tuple[str, bool], list[Place]](list)
    for start in (match.start() for match in _NAME_STARTS.finditer(text)):
        line = text[start : start + _MAX_NAME].partition("\n")[0]
        for name in (line[: end.end()] for end in _NAME_ENDS.finditer(line)):
            is_word = name[-1].isalnum() or name[-1] in STOPS  # As in `Answer` or `Q.`
            if len(name.split()) > (2 if is_word else 4):
                break
            if (LETTER.search(name) and not is_word) or _opens_a_line(text, start):
                for spelling in {name, re.sub(r"\d+", NUMBER, name)}:
                    for is_strict in {False, is_set_off(text, start)}:
                        found[spelling, is_strict].append((start, start + len(name)))
    shortest: dict[tuple[int, ...], Name] = {}
    for places in sorted(found.values(), key=lambda own: (own[0][1] - own[0][0], own)):
        is_inline = not all(is_set_off(text, start) for start, _ in places[1:])
        shortest.setdefault(tuple(start for start, _ in places), Name(is_inline, tuple(places)))
    recurring = [name for name in shortest.values() if 1 < len(name.places) <= _MOST_EXAMPLES]
    return sorted(recurring, key=lambda name: (name.is_inline, -len(name.places)))[:_MOST_NAMES]


def _as_lseps(text: str, names: Sequence[Name]) -> Iterator[Marks]:
    for stops in ([stop for _, stop in name.places] for name in names):
        marks = label_delimiter(text, stops)
        if text[stops[0] - 1] != "(" and LETTER.search(marks.delimiter):
            yield marks


def _endings(text: str, has_opener: bool) -> Iterator[Marks]:
    """What the prompt ends with, at each length that recurs elsewhere, the commonest first."""
    tokens = list(TOKEN.finditer(text))
    exact = [re.sub(r"(?s).*\n", "\n", token[0]) for token in tokens]  # Indents count.
    found: set[tuple[int, ...]] = set()
    for keys in (exact, [*map(key, exact)]):
        ends = tuple(range(len(keys)))
        for size in range(min(MAX_TOKENS, len(keys))):
            ends = tuple(end for end in ends if end >= size and keys[end - size] == keys[~size])
            # Numbers may differ only within a name, as in `A1:`.
            is_named = keys is exact or any(map(LETTER.match, exact[~size:]))
            if 1 < len(ends) <= _MOST_EXAMPLES and is_named:
                found.add(ends)
    for ends in sorted(found, key=lambda own: (-len(own), own))[:_MOST_ENDINGS]:
        stops = [tokens[end].end() for end in ends]
        marks = label_delimiter(text, stops, has_opener)
        if marks.delimiter.startswith("\n") or marks.delimiter[-1:] not in f"{STOPS})}}":
            yield marks
        elif all(_INLINE_QUESTION_MARK.match(text[at - 1 : at + 9]) for at in stops):
            yield Marks(" ", tuple((at, at) for at in stops))  # A question keeps its mark.


def _opens(name: Name, cuts: Sequence[Place]) -> bool:
    """Whether the name comes first, apart from the cuts, and about as often as they do."""
    stops = [stop for _, stop in cuts]
    following = ((stop, bisect(stops, start)) for start, stop in name.places)
    overlaps = any(cuts[at][0] < stop for stop, at in following if at < len(cuts))
    is_first = name.starts[0] < cuts[0][0]
    return is_first and not overlaps and 0.5 <= len(name.places) / len(cuts) <= 2


def _opens_a_line(text: str, start: int) -> bool:
    before = text[max(0, start - _MAX_NAME) : start].rstrip(" \t")
    return not before or before.endswith("\n")
