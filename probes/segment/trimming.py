"""Which part of the fixed text between two fields is the delimiter.

Not all of it: every question may end with a `?`, and every answer with a full stop.
"""

import re
import unicodedata
from bisect import bisect
from collections.abc import Sequence
from itertools import pairwise, takewhile

from .delimiters import NUMBER, Marks, Place

# `\w` leaves out combining marks, such as the vowels of Hindi, and the joiners of Persian.
_MARKS = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "M")
TOKEN = re.compile(rf"\d+|(?:[^\W\d]|[{_MARKS}\u200c\u200d])+|(?:(?<!\s)\s*)?\n\s*|[^ \xa0\u202f]")
"""A number, a word, a line break with the blanks around it, or one sign."""
LETTER = re.compile(r"[^\W\d]")
STOPS = ".?!。？！…"
SEPARATORS = "|;,/>"
MAX_TOKENS = 40
NEAR = 200
"""How many characters back from a field's end the frame is looked for."""

_MARKUP = re.compile(r"<[^<>\n]*>|\[/?[A-Z_]+\]")
_SIGNS = re.compile(rf"(?:{_MARKUP.pattern}|\}}\$|[\s!-#&-/:-@\[-`{{-~—–•─、，；])*+\Z")
"""Punctuation and markup, but no bare word, and no unit such as `%`."""
_OPENING = {")": "(", "]": "[", "}": "{"}
_LEADING_NUMBER = re.compile(r"\A(?:[^\w\n]|\d)*\d")


def key(token: str) -> str:
    """As tokens are compared: all line breaks are alike, and so are all numbers."""
    return "\n" if "\n" in token else NUMBER if token.isdigit() else token


def is_set_off(text: str, start: int) -> bool:
    """Whether a line break or a separator comes before `start`, and not only a space."""
    before = text[max(0, start - NEAR) : start].rstrip(" ")
    return before[-1:] in f"\n\t{SEPARATORS}" and not before.endswith(("->", "=>"))


def label_delimiter(text: str, stops: Sequence[int], has_opener: bool = True) -> Marks:
    """The one that ends at each of `stops`."""
    pieces = [text[start:stop] for start, stop in pairwise([0, *stops])]
    tails = [[*map(key, TOKEN.findall(piece[-NEAR:]))] for piece in pieces]
    fixed = _last_tokens(pieces[-1], min(_shared_ending(tails), MAX_TOKENS))
    fixed = _LEADING_NUMBER.sub("", fixed) or fixed  # Such a number is the input's.
    core = _core(pieces[-1], len(pieces[-1]) - len(fixed), has_opener)
    cores = [_last_tokens(piece, len(TOKEN.findall(core))) for piece in pieces]
    shown = re.sub(r"[^\S\n\t]", " ", re.sub(r"\s*\n\s*", "\n", cores[0]))
    if len({tuple(re.findall(r"\d+", own)) for own in cores}) > 1:
        shown = re.sub(r"\d+", NUMBER, shown)
    places = ((stop - len(own), stop) for own, stop in zip(cores, stops, strict=True))
    return Marks(shown, tuple(places))


def example_delimiter(text: str, starts: Sequence[int], cuts: Sequence[Place]) -> Marks:
    """What stands before each of `starts` but the first, and after the label that a cut opens."""
    stops, gaps = [stop for _, stop in cuts], list[list[str]]()
    for earlier, start in pairwise(starts):
        label = text[max([earlier, *stops[: bisect(stops, start)][-1:]]) : start]
        gaps.append(_closing(label.lstrip()))
    shared = _shared_ending([[re.sub(r"\d", "", u) for u in gap if u.strip()] for gap in gaps])
    for gap in gaps:
        while len(signs := [unit for unit in gap if not unit.isspace()]) > shared:
            del gap[: gap.index(signs[0]) + 1]
    texts = ["".join(gap) for gap in gaps]
    blank = "\n" * min(2, *(gap.count("\n") for gap in texts)) or texts[0][:1]
    places = tuple((start - len(gap), start) for start, gap in zip(starts[1:], texts, strict=True))
    return Marks(texts[0].strip() or blank, places)


def closes_outer_bracket(sign: str, field: str) -> bool:
    """Whether `sign`, after `field`, closes a bracket that the field has not opened."""
    return sign in _OPENING and field.count(_OPENING[sign]) <= field.count(sign)


def _closing(label: str) -> list[str]:
    """The signs and markup at its end that may be the frame's. Those that touch it are its own."""
    start = _end_of_field(label, len(label) - len(_signs(label)))
    units = [*re.compile(rf"{_MARKUP.pattern}|.", re.DOTALL).finditer(label, start)]
    for index, unit in enumerate(units):
        field, sign = label[: unit.start()], unit[0]
        if sign in _OPENING:
            is_frame = closes_outer_bracket(sign, field)
        elif len(sign) > 1:
            is_frame = sign.replace("/", "") not in field
        else:
            is_frame = sign.isspace() or (sign in SEPARATORS and "\n" not in label[start:])
        if field and is_frame:
            return [own[0] for own in units[index:]]
    return []


def _shared_ending(sequences: Sequence[Sequence[str]]) -> int:
    backwards = zip(*map(reversed, sequences), strict=False)
    return len([*takewhile(lambda items: len({*items}) == 1, backwards)])


def _last_tokens(text: str, count: int) -> str:
    tail = text[-NEAR:]
    return tail[[token.start() for token in TOKEN.finditer(tail)][-count:][0] :] if count else ""


def _core(text: str, fixed: int, has_opener: bool) -> str:
    """Of `text[fixed:]`: its last line with a word, its markup, a phrase, or a name with signs."""
    breaks = [match.start() for match in re.compile(r"\s*\n").finditer(text, fixed)]
    if worded := [at for at in breaks if LETTER.search(text, at)]:
        return text[worded[-1] :]
    if bare := [at for at in breaks if not re.search(r"\d", text[at:])]:
        return text[bare[0] :]
    if markup := _MARKUP.search(text, fixed):
        return text[markup.start() :]
    if not LETTER.match(TOKEN.findall(text[fixed:])[-1]):
        name = _start_of_name(text, fixed, has_opener)
        fixed = name - len(_signs(text[fixed:name]))
    return text[_end_of_field(text, fixed) :].lstrip(" ")


def _start_of_name(text: str, fixed: int, has_opener: bool) -> int:
    """As in `Output:` or `Final answer:`. Else the inputs may all just end with the same word."""
    if not (words := [one for one in TOKEN.finditer(text, fixed) if LETTER.match(one[0])]):
        return len(text)
    name, after = words[-1], text[words[-1].end()]
    is_second_word = len(words) > 1 and not name[0].istitle() and text[name.start() - 1] == " "
    if is_second_word and words[-2][0].istitle():
        name = words[-2]
    is_name = after not in STOPS and (not after.isspace() or text[-1] in ":：" or name[0].istitle())
    return name.start() if is_name and (has_opener or is_set_off(text, name.start())) else len(text)


def _signs(text: str) -> str:
    match = _SIGNS.search(text[-NEAR:])
    return match[0] if match else ""


def _end_of_field(text: str, end: int) -> int:
    """The field `text[:end]` goes on over its full stops, and the brackets that it has opened."""
    for at in range(end, len(text)):
        sign, field = text[at], text[:at]
        if sign in _OPENING:
            is_own = not closes_outer_bracket(sign, field)
        elif sign == "`":  # Alone, or in a fence of three.
            is_own = field.count(sign) % 6 in (1, 3, 4, 5)
        elif sign in "\"'":
            is_own = field.count(sign) % 2 == 1
        else:
            is_own = sign in STOPS and at == end
        if is_own:
            end = at + 1
        elif not sign.isspace():
            break
    return end
