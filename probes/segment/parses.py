"""Cutting a prompt at a pair of delimiters (Abernethy et al. 2023, eq. 1 and Section 4)."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from os.path import commonprefix

from .delimiters import DEFAULTS, Marks, Place

_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")
COLONS = (":", "：")
_COLUMN = "answer|category|class|gold|label|output|response|result|sentiment|target|translation"
_HEADING = re.compile(rf"(?i)(task|instructions?) *[:：].*|.*[,;|\t][ \"]*(\w+[ _])?({_COLUMN})\W*")
RULE = re.compile(r"(?m)^(?=.*-)(?=.*\|)[-:+| ]+$")  # Under a table's header.
_CUE = r"\b(?i:now|new|your|next|here|this|below|above|following|examples?)\b"
_LINE = rf"(?!.*: \S)(?=.*{_CUE})[A-Z(*].*+|[A-Z].*:|#+ [^\W\d].*+|[-=]{{3,}}|</\w+s>"
_ASIDE = re.compile(rf"(?<=\S)\s*\n((?:(?:{_LINE}) *+(?:\n\s*+|\Z)){{1,4}})\Z")


@dataclass(frozen=True)
class Span:
    """Text that the language model scores on its own."""

    text: str
    ends: bool
    """Whether `<end>` is scored too. Equation 4 leaves it off the query."""


@dataclass(frozen=True)
class Parse:
    lsep: str
    esep: str
    examples: tuple[tuple[str, str | None], ...]
    """Only the literal objective has examples with no label."""
    query: str | None
    instruction: str | None = None
    is_open: bool = False
    """Whether the prompt ends in the label delimiter, as in equation 1."""
    aside: str = ""
    """What stands between the examples and the query."""

    @property
    def spans(self) -> tuple[Span, ...]:
        closed = [self.instruction, *chain(*self.examples), self.aside or None]
        query = [] if self.query is None else [Span(self.query, ends=False)]
        return (*(Span(text, ends=True) for text in closed if text is not None), *query)

    @property
    def size(self) -> int:
        """How often the label delimiter cuts."""
        return len(self.examples) + self.is_open

    @property
    def straddles(self) -> bool:
        """Whether fields run over the ends of lines, though a mere sign or word ends examples."""
        is_inline = self.esep not in ("\n", "\t") and self.esep in (*DEFAULTS, *"+*. ")
        return is_inline and any("\n" in f"{x}{y}" for x, y in self.examples)

    @property
    def tail(self) -> str:
        """The text that ends every label, short of the whole of any."""
        return commonprefix([f"{y}"[:0:-1] for _, y in self.examples])[::-1]  # noqa: RUF071


@dataclass(frozen=True)
class Chunk:
    """What lies between two example delimiters."""

    text: str = field(repr=False)
    start: int
    stop: int
    cuts: tuple[Place, ...]

    @cached_property
    def parts(self) -> list[str]:
        edges = [self.start, *(edge for cut in self.cuts for edge in cut), self.stop]
        return [self.text[a:b].strip() for a, b in zip(edges[::2], edges[1::2], strict=True)]

    @property
    def is_example(self) -> bool:
        return len(self.cuts) == 1 and all(self.parts)

    @property
    def is_query(self) -> bool:
        return len(self.cuts) <= 1 and bool(self.parts[0]) and not any(self.parts[1:])

    def after(self, start: int) -> "Chunk":
        return replace(self, start=start, cuts=tuple(c for c in self.cuts if c[0] >= start))


class Split:
    """A prompt cut into chunks. Where the two delimiters overlap, the longer one has the place.

    `first` is where the first example starts, if a frame shows that.
    """

    def __init__(self, text: str, lsep: Marks, esep: Marks, first: int | None = None) -> None:
        self.text, self.lsep, self.esep, self.first = text, lsep.delimiter, esep.delimiter, first
        marks = sorted(
            (start, -stop, -len(own.delimiter), own is esep)
            for own in (lsep, esep)
            for start, stop in own.places
        )
        self.chunks, self._aside = list[Chunk](), ""
        start, reached, cuts = first or 0, 0, list[Place]()
        for left, right, _, ends_example in marks:
            if left < reached:
                continue
            reached = -right
            if ends_example:
                self.chunks.append(Chunk(text, start, left, tuple(cuts)))
                start, cuts = reached, []
            else:
                cuts.append((left, reached))
        self.chunks.append(Chunk(text, start, len(text), tuple(cuts)))

    def literal(self) -> Parse | None:
        """Section 4: only a chunk with two label delimiters makes a pair infeasible."""
        if any(len(chunk.cuts) > 1 for chunk in self.chunks):
            return None
        return self._parse(self.chunks, None)

    def in_form(self) -> Parse | None:
        """Equation 1, allowing an instruction above the examples, and any ending."""
        if self.first is not None:
            instruction = self.text[: self.first].strip() or None
            return None if self.faults else self._parse(self._filled, instruction)
        start = self._end_of_instruction(self._filled.index(self.faults[-1])) if self.faults else 0
        if (rule := RULE.search(self.text)) and self.lsep in rule[0] and self.esep == "\n":
            start = rule.end() + 1 if all(c.start < rule.end() for c in self.faults) else None
        elif start and not self._may_be_an_instruction(start):
            return None
        if start is None or len(chunks := self._below(start)) < 2 or not chunks[0].is_example:
            return None
        start = self._end_of_heading(chunks) or start
        above = [chunk for chunk in self._filled if chunk.start < start]
        instruction = self.text[: min(start, above[-1].stop)].strip() if above else ""
        parse = self._parse(self._below(start), instruction or None)
        return parse if parse.size >= 2 else None

    @cached_property
    def faults(self) -> list[Chunk]:
        """The chunks that are no examples. The last may be a query."""
        last = self._filled[-1]
        return [c for c in self._filled if not (c.is_example or (c is last and c.is_query))]

    @cached_property
    def fitting(self) -> int:
        """How many chunks are examples, or the open query."""
        return sum(bool(c.cuts) for c in self._filled) - sum(bool(c.cuts) for c in self.faults)

    def describe_fault(self) -> str:
        """Why the pair does not fit. The first line is blamed last, as it may be an instruction."""
        first_example = next((chunk.start for chunk in self.chunks if chunk.is_example), 0)
        fault = next((c for c in self.faults if c.start > first_example), self.faults[-1])
        whole = self.text[fault.start : fault.stop]
        line = 1 + self.text.count("\n", 0, fault.stop - len(whole.lstrip()))
        cause = {
            0: f"has no {self.lsep!r}",
            1: "has no label" if fault.parts[0] else "has no input",
        }.get(len(fault.cuts), f"has {self.lsep!r} {len(fault.cuts)} times")
        return (
            f"lsep {self.lsep!r} with esep {self.esep!r} fits {self.fitting} of "
            f"{len(self._filled)} pieces, but {shortened(whole.strip())!r} (line {line}) {cause}"
        )

    @cached_property
    def _filled(self) -> list[Chunk]:
        """A delimiter may close the last example too. This sets aside what introduces the query."""
        *above, last = self.chunks
        label = next((c.cuts[0][1] + 1 for c in reversed(above) if c.is_example), len(self.text))
        aside = last.cuts and last.is_query and _ASIDE.search(self.text, label, last.start)
        if not aside or self.text.count(aside[1].split("\n")[0]) > 1:  # What recurs is the frame's.
            return above if above and last.parts == [""] else self.chunks
        self._aside, end = aside[1].strip(), aside.start()
        return [*(replace(c, stop=min(c.stop, end)) for c in above if c.start < end), last]

    def _parse(self, chunks: list[Chunk], instruction: str | None) -> Parse:
        last = chunks[-1]
        asks = not any(last.parts[1:])
        examples = tuple(
            (c.parts[0], c.parts[1] if c.cuts else None) for c in chunks[: -asks or None]
        )
        query = last.parts[0] if asks else None
        is_open = asks and bool(last.cuts)
        return Parse(self.lsep, self.esep, examples, query, instruction, is_open, self._aside)

    def _end_of_instruction(self, faulty: int) -> int | None:
        """The first line break that leaves only examples below it, in or after a faulty chunk."""
        for chunk in self._filled[faulty : faulty + 2]:
            if chunk is not self._filled[faulty] and self._starts_a_line(chunk.start):
                return chunk.start
            if chunk.cuts:
                earliest = chunk.cuts[-2][0] if len(chunk.cuts) > 1 else chunk.start
                line = self.text.find("\n", earliest, chunk.cuts[-1][0]) + 1
                if line and chunk.after(line).is_example:
                    return line
        return None

    def _end_of_heading(self, chunks: list[Chunk]) -> int | None:
        """An instruction that breaks no rule shows as line breaks that no other example has."""
        first, others = chunks[0], [chunk.parts[0] for chunk in chunks[1:]]
        stop = first.start + len(self.text[first.start : first.cuts[0][0]].rstrip())
        begin = self.text.index(first.parts[0], first.start)
        breaks = [m.end() for m in re.compile(r"\n\s*").finditer(self.text, begin, stop)]
        usual = {len(re.findall(r"\n\s*", other)) for other in others}
        if len(usual) == 1 and len(breaks) > (count := usual.pop()):
            return breaks[-1 - count]
        blanks = [start for start in breaks if self._follows_a_blank_line(start)]
        if blanks and not any(map(_BLANK_LINE.search, others)):
            return blanks[-1]
        second = chunks[1].start
        if len(chunks) == 2 or not self._starts_a_line(second):
            return None
        alone = len(_BLANK_LINE.findall(self.text, begin)) == 1
        is_set_apart = alone and self._follows_a_blank_line(second)
        is_headed = _HEADING.fullmatch(self.text[first.start : first.stop].strip())
        return second if is_set_apart or is_headed else None

    def _starts_a_line(self, start: int) -> bool:
        return "\n" in self.text[start - 1 : start + 1]

    def _may_be_an_instruction(self, stop: int) -> bool:
        """Otherwise one faulty example would turn all those above it into an instruction."""
        examples = sum(chunk.is_example for chunk in self._filled if chunk.stop <= stop)
        if "\n" not in self.text[:stop].strip() or self._follows_a_blank_line(stop):
            return examples <= 1
        cuts = (end for chunk in self._filled for _, end in chunk.cuts if end < stop)
        rests = (self.text[end:stop].partition("\n")[0].strip() for end in cuts)
        return not examples and all(rest[-1:] in ".:?!" for rest in rests)

    def _below(self, start: int) -> list[Chunk]:
        return [c if c.start >= start else c.after(start) for c in self._filled if c.stop > start]

    def _follows_a_blank_line(self, start: int) -> bool:
        above, below = self.text[:start], self.text[start:]
        gap = above[len(above.rstrip()) :] + below[: len(below) - len(below.lstrip())]
        return gap.count("\n") > 1


def shortened(text: str, width: int = 50) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
