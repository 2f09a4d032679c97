"""A prompt's candidate delimiters, where each stands, and its fields, as in `Q: ... A: ...`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise

from iclprobe.trained_models.base.errors import InputError

# Of two pairs that cut a prompt in the same places, the earlier one is reported.
DEFAULTS = (
    *("\n", "\t"),
    *("=>", "->", "→", ":", ";", ",", "/", "|", "-", "="),
    *("：", "；", "，", "、", "؛", "،"),
    *("is not", "is", "but", "and", "means"),
)
MAX_CANDIDATES = 64
NUMBER = "{n}"
"""In a delimiter it stands for any number, as in the `A{n}:` of numbered examples."""
_MAX_OWN_SYMBOLS = 8

# Combining accents belong to their word too.
_IN_A_WORD = r"[\w'’\-\u0300-\u036f]"
_SPACE = r"[^\S\n]"
_BLANKS = {
    "\n": rf"\n(?:{_SPACE}*\n)*",
    "\n\n": rf"\n(?:{_SPACE}*\n)+",
    "\t": r"\t+",
    " ": r" +",
}

Place = tuple[int, int]


@dataclass(frozen=True)
class Marks:
    """One reading of a delimiter: the places at which it cuts the prompt."""

    delimiter: str
    places: tuple[Place, ...]


def default_candidates(text: str, field: str | None) -> tuple[list[str], list[str]]:
    """For labels and for examples: the usual ones, and what recurs in this prompt."""
    symbols = Counter(re.findall(r"(?<!\S)[^\w\s.!?'\"]+(?!\S)", text))
    own = [symbol for symbol, count in symbols.most_common(_MAX_OWN_SYMBOLS) if count > 1]
    # An arrow is taken whole even with no spaces around it, or `->` would match in `-->`.
    arrows = Counter(re.findall(r"<?(?<![-=])[-=]+>+", text)).most_common(_MAX_OWN_SYMBOLS)
    both = list(dict.fromkeys([*DEFAULTS, *own, *(arrow for arrow, _ in arrows)]))
    return [*([field] if field else []), *both], ["\n\n", *both]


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

    A symbol is tried on a line of its own, between spaces, before a space, outside quotes and
    anywhere, so that `12:30` and `well-made` can stay whole. It never matches inside a longer one
    of `symbols`, as `-` would in `->`.
    """
    places = find(text, delimiter).places
    if not places or not _is_symbol(delimiter):
        return [Marks(delimiter, places)] if places else []
    longer = (s for s in symbols if delimiter in s and s != delimiter and _is_symbol(s))
    anywhere = _outside(places, (place for other in longer for place in find(text, other).places))
    before_a_space = tuple(p for p in anywhere if not text[p[1] : p[1] + 1].strip())
    ways = [
        _places(rf"(?<!\s)\s*\n{_SPACE}*{re.escape(delimiter)}{_SPACE}*(?:\n\s*|\Z)", text),
        tuple(p for p in before_a_space if not text[p[0] - 1 : p[0]].strip()),
        before_a_space,
        _outside(anywhere, _places(r'"[^"\n]*"', text)),
        anywhere,
    ]
    return [Marks(delimiter, way) for way in dict.fromkeys(ways) if way]


def full_stops(text: str) -> Marks:
    """Those within a line. At the end of one, a full stop is the label's own."""
    return Marks(".", _places(rf"\.(?={_SPACE}+\S|\Z)", text))


def _places(pattern: str, text: str) -> tuple[Place, ...]:
    return tuple(match.span() for match in re.finditer(pattern, text))


def _outside(places: Iterable[Place], others: Iterable[Place]) -> tuple[Place, ...]:
    covered = {index for other in others for index in range(*other)}
    return tuple(place for place in places if place[0] not in covered)


def _is_symbol(delimiter: str) -> bool:
    return not any(character.isalnum() or character.isspace() for character in delimiter)


def _pattern(delimiter: str) -> str:
    if delimiter in _BLANKS:
        return _BLANKS[delimiter]
    pieces = {" ": f"{_SPACE}+", "\n": r"\n\s*"}
    body = "".join(pieces.get(character, re.escape(character)) for character in delimiter)
    body = body.replace(re.escape(NUMBER), r"\d+")
    opens, closes = (_needs_a_boundary(delimiter[end]) for end in (0, -1))
    return f"(?<!{_IN_A_WORD})" * opens + body + f"(?!{_IN_A_WORD})" * closes


def _needs_a_boundary(character: str) -> bool:
    """Chinese and Japanese put no spaces around their words."""
    return character.isalnum() and unicodedata.east_asian_width(character) != "W"


# `\w` leaves out combining marks, such as the vowels of Hindi, and the joiners of Persian.
_MARKS = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "M")
_LETTER = rf"[\w{_MARKS}\u200c\u200d]"
_WORD = rf"[^\W\d]{_LETTER}*"
_END = r"(?: \d+)?[^\S\n\t]?[:：]"
_OPENS_A_LINE = re.compile(rf"^[^\S\n]*((?:#+ )?{_WORD}(?: {_WORD})?{_END})", re.MULTILINE)
_IN_A_LINE = re.compile(rf"\s((?:[|/=>-]+ )?{_WORD}{_END})")


@dataclass(frozen=True)
class Fields:
    lsep: str
    """The label's name, with its newline if it opens a line."""
    esep: Marks
    """The line breaks between examples, if every line is a field. Otherwise it has no places."""
    lines: int
    """How many lines open with a name, from the first field on."""
    are_certain: bool
    """Whether the names go round in order, and cannot be inputs that come again."""
    fault: str | None
    """Where the order breaks."""


def find_fields(text: str) -> Fields | None:
    found = list(_OPENS_A_LINE.finditer(text))
    typed = Counter(match[1] for match in found)
    names = [_general(match[1], typed[match[1]]) for match in found]
    counts = Counter(names)
    first = next((index for index, name in enumerate(names) if counts[name] > 1), None)
    if first is None:
        return None
    found, names = found[first:], names[first:]
    last_names = [*(a for a, b in pairwise(names) if b == names[0]), names[-1]]
    label = Counter(name for name in last_names if counts[name] > 1).most_common(1)
    order = list(dict.fromkeys(names[: names.index(label[0][0]) + 1] if label else names[:1]))
    stops = [*(match.start() for match in found[1:]), len(text)]
    values = [text[match.end() : stop].strip() for match, stop in zip(found, stops, strict=True)]
    # An input that comes again has the same label, where a field holds something new.
    filled = {(name, value) for name, value in zip(names, values, strict=True) if value}
    vary = len(filled) > len({name for name, _ in filled})
    faults = [(m, due) for m, name, due in zip(found, names, cycle(order)) if name != due]
    fault = None
    if faults and vary and len(order) > 1:
        match, due = faults[0]
        line = 1 + text.count("\n", 0, match.start())
        fault = f"the prompt seems to have fields, but line {line} has {match[1]!r} for {due!r}"
    is_covered = not faults and not any("\n" in value for value in values)
    starts = {match.start() for match in found[:: len(order)]} if is_covered else set()
    return Fields(
        lsep=_inline(text, found[-1].end(), counts[names[-1]]) or f"\n{order[-1]}",
        esep=Marks("\n", tuple(place for place in find(text, "\n").places if place[1] in starts)),
        lines=len(names),
        are_certain=not faults and (vary or len(order) == 1),
        fault=fault,
    )


def repeating_names(inputs: Sequence[str]) -> list[str]:
    """The names that most of `inputs` repeat, whatever their numbers, case and punctuation."""
    bare = (re.sub(r"\d", "", one) for one in inputs if not re.search("[:：]", one))
    words = (re.findall(_WORD, one) for one in bare)
    counts = Counter(" ".join(own).casefold() for own in words if 0 < len(own) <= 3)
    names = [name for name, count in counts.items() if count > 1]
    return (
        names if len(counts) > 1 and 2 * sum(map(counts.__getitem__, names)) > len(inputs) else []
    )


def _general(name: str, count: int) -> str:
    """`A1:` comes once, as its number counts the examples. `Sentence 1:` may come in each."""
    return re.sub(r"\s", " ", name if count > 1 else re.sub(r"\d+", NUMBER, name))


def _inline(text: str, start: int, examples: int) -> str | None:
    """The last name after `start`, if every example has it."""
    later: list[str] = _IN_A_LINE.findall(text, start)
    name = _general(later[-1], text.count(later[-1])) if later else None
    return name if name and len(find(text, name).places) == examples else None
