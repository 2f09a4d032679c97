"""A prompt as words and signs, in which text that repeats is quick to find."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import pairwise
from os.path import commonprefix

# `\w` leaves out combining marks, such as the vowels of Hindi, and the joiners of Persian.
_MARKS = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] == "M")
MARKUP = re.compile(r"</[\w ]+>|<(?=[^<>\w]*\w)[^<>\s\[]+>|\[[A-Z_]{3,}\]|\[[/|]\w+\|?\]")
TOKEN = re.compile(
    rf"{MARKUP.pattern}|\d+|(?:[^\W\d_\u3040-\u30ff\u4e00-\u9fff]|[{_MARKS}\u200c\u200d])+"
    r'|(?<![^\n])[ \t]++(?=\S)|<?[-=]+>+|([-=#*~`>+|_])\1+|"""|[\S\n\t]'
)
"""A tag, number, word, indent, run of one sign, or else a character, as in Chinese. No space."""
LETTER = re.compile(r"[^\W\d]")
STOPS = frozenset(".?!。？！…؟।")
MAX_SHARED = 60
"""For how many tokens fixed text is followed."""


def words_of(text: str) -> list[str]:
    return [match[0] for match in TOKEN.finditer(text)]


def shared_endings(fields: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each run of tokens that ends all the fields, longest first, with what it leaves of them."""
    rows = [list(TOKEN.finditer(field)) for field in fields]
    shared = commonprefix([[token[0] for token in row[:0:-1]] for row in rows])  # noqa: RUF071
    for size in range(min(len(shared), MAX_SHARED), 0, -1):
        rests = [field[: row[-size - 1].end()] for field, row in zip(fields, rows, strict=True)]
        yield fields[0][len(rests[0]) :], rests


class Tokens:
    """`exact` has a character for each token, and so has `keys`, where all numbers are alike.

    The place before token i reaches from `stops[i]` to `starts[i]` in the text.
    """

    def __init__(self, text: str) -> None:
        matches = list(TOKEN.finditer(text))
        self.text, self.words = text, [match[0] for match in matches]
        self.starts = [*(match.start() for match in matches), len(text)]
        self.stops = [0, *(match.end() for match in matches)]
        self.exact = _encoded(self.words)
        self.keys = _encoded([re.sub(r"\d+", "0", word) for word in self.words])

    def between(self, first: int, stop: int) -> str:
        return self.text[self.starts[first] : self.stops[stop]]

    def shared(self, places: Sequence[int], step: int, most: int, counts: bool = True) -> int:
        """How many tokens are alike at all the places, as those move by `step`."""
        most = min(most, MAX_SHARED)
        return next((n for n in range(most) if not self._agree(places, n * step, counts)), most)

    def end_of_text(self, at: int) -> int:
        """The place before any white space that comes before a token."""
        while at and self.words[at - 1].isspace():
            at -= 1
        return at

    def breaks_before(self, at: int) -> int:
        """Two for a blank line."""
        return self.keys.count("\n", self.end_of_text(at), at)

    def _agree(self, places: Sequence[int], shift: int, counts: bool) -> bool:
        """With `counts`, numbers that rise by one are alike too, as in `A1:` and `A2:`."""
        words = [self.words[at + shift] for at in places]
        is_same = len({*words}) == 1
        if is_same or not counts or len({self.keys[at + shift] for at in places}) > 1:
            return is_same
        numbers = (int(re.findall(r"\d{1,9}", word)[-1]) for word in words)
        return all(later == earlier + 1 for earlier, later in pairwise(numbers))


def _encoded(words: Sequence[str]) -> str:
    codes = {"\n": "\n"}
    return "".join(codes.setdefault(word, chr(256 + len(codes))) for word in words)
