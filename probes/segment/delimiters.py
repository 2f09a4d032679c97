"""The usual delimiters, a user's own, and where each stands in a prompt."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from iclprobe.trained_models.base.errors import InputError

# Of two pairs that cut a prompt in the same places, the earlier one is reported.
DEFAULTS = (
    *("\n", "\t"),
    *("=>", "->", "→", ":", ";", ",", "/", "|", "-", "="),
    *("：", "；", "，", "、", "؛", "،"),
    *("is not", "is", "but", "and", "means"),
)
COLONS = (":", "：")
BLANK_LINE = re.compile(r"\n[^\S\n]*\n")
MAX_CANDIDATES = 64
NUMBER = "{n}"
"""In a delimiter it stands for any number, as in the `A{n}:` of numbered examples."""
_MAX_OWN_SYMBOLS = 16
_SIGN = re.compile(r"""<\w+>|\[[A-Z]+\]|(?<!\S)[^\w\s.!?'"]+(?!\S)|<?(?<![-=])[-=]+>+""")
"""Markup such as `[SEP]`, symbols that stand alone, or a whole arrow."""
_SYMBOL = re.compile(r"(?:_|[^\w\s])+")
_ROW_END_OR_TAG = r"\|+ *(?:\n|\Z)|<[^<>\s]*>"
# Combining accents belong to their word too.
_IN_A_WORD = r"[\w'’\-\u0300-\u036f]"
_SPACE = r"[^\S\n]"
_BLANKS = {" ": f"{_SPACE}+", "\t": r"\t+", "\n": r"\n\s*"}

Place = tuple[int, int]


class Marks(NamedTuple):
    """One reading of a delimiter: the places at which it cuts the prompt."""

    delimiter: str
    places: tuple[Place, ...]


def candidates(text: str) -> list[str]:
    """The usual ones, and this prompt's arrows and recurring signs."""
    signs = Counter(match[0] for match in _SIGN.finditer(text)).most_common(_MAX_OWN_SYMBOLS)
    own = (sign for sign, count in signs if count > 1 or sign.endswith(("->", "=>")))
    return list(dict.fromkeys([*DEFAULTS, *own]))


def checked(delimiters: Iterable[str], kind: str) -> list[str]:
    """A user's own candidates, without the spaces around them."""
    given = [delimiters] if isinstance(delimiters, str) else list(delimiters)
    if not given or not all(isinstance(one, str) and one for one in given):
        raise InputError(f"{kind} has an empty candidate, or none; give some, such as ':'")
    if len(given) > MAX_CANDIDATES:
        raise InputError(f"{kind} has more than {MAX_CANDIDATES} candidates; give fewer")
    return list(dict.fromkeys(one.strip(" ") or " " for one in given))


def find(text: str, delimiter: str) -> Marks:
    """Every occurrence. Words match whole, and a run of blank lines is one boundary."""
    return Marks(delimiter, _places(_pattern(delimiter), text))


def readings(text: str, delimiter: str, symbols: Sequence[str]) -> list[Marks]:
    """The different ways in which a delimiter may have been meant.

    A symbol is tried between spaces, before a space and anywhere, so that `12:30` and `well-made`
    can stay whole. It never matches inside a longer one of `symbols`, as `-` would in `->`.
    """
    places = find(text, delimiter).places
    if delimiter == "." and "." not in symbols:  # At the end of a line, it is the label's own.
        return [Marks(".", _places(rf"\.(?={_SPACE}+\S|\Z)", text))]
    if not places or not _SYMBOL.fullmatch(delimiter):
        return [Marks(delimiter, places)] if places else []
    longer = (s for s in symbols if delimiter in s and s != delimiter and _SYMBOL.fullmatch(s))
    anywhere = _outside(places, (place for other in longer for place in find(text, other).places))
    before_a_space = tuple(p for p in anywhere if not text[p[1] : p[1] + 1].strip())
    between_spaces = tuple(p for p in before_a_space if not text[p[0] - 1 : p[0]].strip())
    ways = between_spaces, before_a_space, anywhere
    return [Marks(delimiter, way) for way in dict.fromkeys(ways) if way]


def last_column(text: str, marks: Marks) -> Marks:
    """The last place in each line, if all below a header are rows with as many as the query."""
    places = _outside(marks.places, _places(_ROW_END_OR_TAG, text))
    lines = [list(own) for _, own in groupby(places, lambda place: text.rfind("\n", 0, place[0]))]
    last_places = [own[-1] for own in lines if len(own) > 1 and len(own) == len(lines[-1])]
    least = max(2, len(lines) - 2)  # Two lines may differ: a header and its rule.
    is_a_table = not marks.delimiter.isalpha() and len(last_places) >= least
    return Marks(marks.delimiter, tuple(last_places) if is_a_table else ())


def _places(pattern: str, text: str) -> tuple[Place, ...]:
    return tuple(match.span() for match in re.finditer(pattern, text))


def _outside(places: Iterable[Place], others: Iterable[Place]) -> tuple[Place, ...]:
    covered = {index for other in others for index in range(*other)}
    return tuple(place for place in places if place[0] not in covered)


def _pattern(delimiter: str) -> str:
    if delimiter == " ":  # Alone, it must leave tabs to the other delimiter.
        return " +"
    body = "".join(_BLANKS.get(character, re.escape(character)) for character in delimiter)
    body = body.replace(re.escape(NUMBER), r"\d+")
    before = f"(?<!{_IN_A_WORD})" if _needs_a_boundary(delimiter[0]) else ""
    after = f"(?!{_IN_A_WORD})" if _needs_a_boundary(delimiter[-1]) else ""
    return before + body + after


def _needs_a_boundary(character: str) -> bool:
    """Chinese and Japanese put no spaces around their words."""
    return character.isalnum() and unicodedata.east_asian_width(character) != "W"
