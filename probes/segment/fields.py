"""The named fields of a prompt written as `Q: ... A: ...`."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise

from .delimiters import NUMBER, Marks, find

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
