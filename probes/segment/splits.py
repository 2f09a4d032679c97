"""Cutting a prompt at a pair of delimiters (Abernethy et al. 2023, eq. 1 and Section 4)."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from .delimiters import BLANK_LINE, LINE_BREAK, Marks, Place
from .parses import Parse, shortened
from .surroundings import ASIDE, HEADING, TABLE_RULE


@dataclass(frozen=True)
class Chunk:
    """What lies between two example delimiters."""

    text: str = field(repr=False)
    start: int
    stop: int
    cuts: tuple[Place, ...]
    """The places of the label delimiter."""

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


def _chunks(text: str, lsep: Marks, esep: Marks, start: int) -> list[Chunk]:
    """Where the two delimiters overlap, the earlier one has the place, or else the longer."""
    marks = sorted(
        (left, -right, -len(own.delimiter), own is esep)
        for own in (lsep, esep)
        for left, right in own.places
    )
    chunks: list[Chunk] = []
    cuts: list[Place] = []
    reached = 0
    for left, negated_right, _, ends_example in marks:
        if left < reached:
            continue
        reached = -negated_right
        if ends_example:
            chunks.append(Chunk(text, start, left, tuple(cuts)))
            start, cuts = reached, []
        else:
            cuts.append((left, reached))
    return [*chunks, Chunk(text, start, len(text), tuple(cuts))]


class Split:
    """A prompt cut into chunks.

    `first` is where the first example starts, if a frame shows that.
    """

    def __init__(self, text: str, lsep: Marks, esep: Marks, first: int | None = None) -> None:
        self.text, self.lsep, self.esep, self.first = text, lsep.delimiter, esep.delimiter, first
        self.chunks = _chunks(text, lsep, esep, first or 0)

    def literal(self) -> Parse | None:
        """Section 4: only a chunk with two label delimiters makes a pair infeasible."""
        if any(len(chunk.cuts) > 1 for chunk in self.chunks):
            return None
        return self._parse(self.chunks, instruction=None, aside="")

    def in_form(self) -> Parse | None:
        """Equation 1, allowing an instruction above the examples, and any ending."""
        aside = self._aside[1].strip() if self._aside else ""
        if self.first is not None:
            instruction = self.text[: self.first].strip() or None
            return None if self.faults else self._parse(self._filled, instruction, aside)
        start = self._start_of_examples()
        if start is None:
            return None
        chunks = self._below(start)
        if len(chunks) < 2 or not chunks[0].is_example:
            return None
        start = self._end_of_heading(chunks) or start
        above = [chunk for chunk in self._filled if chunk.start < start]
        instruction = self.text[: min(start, above[-1].stop)].strip() if above else ""
        parse = self._parse(self._below(start), instruction or None, aside)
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
    def _aside(self) -> re.Match[str] | None:
        """The lines between the last label and an open query, such as `Now your turn.`"""
        *above, last = self.chunks
        examples = [chunk for chunk in above if chunk.is_example]
        if not (examples and last.cuts and last.is_query):
            return None
        _, last_label = examples[-1].cuts[0]
        aside = ASIDE.search(self.text, last_label + 1, last.start)
        if aside is None:
            return None
        first_line = aside[1].split("\n")[0]
        is_of_the_frame = self.text.count(first_line) > 1
        return None if is_of_the_frame else aside

    @cached_property
    def _filled(self) -> list[Chunk]:
        """The chunks without the aside, or the empty one after a delimiter that ends the prompt."""
        *above, last = self.chunks
        if self._aside:
            end = self._aside.start()
            return [*(replace(c, stop=min(c.stop, end)) for c in above if c.start < end), last]
        return above if above and last.parts == [""] else self.chunks

    def _parse(self, chunks: list[Chunk], instruction: str | None, aside: str) -> Parse:
        last = chunks[-1]
        has_query = not any(last.parts[1:])
        answered = chunks[:-1] if has_query else chunks
        examples = tuple((c.parts[0], c.parts[1] if c.cuts else None) for c in answered)
        query = last.parts[0] if has_query else None
        is_open = has_query and bool(last.cuts)
        return Parse(self.lsep, self.esep, examples, query, instruction, is_open, aside)

    def _start_of_examples(self) -> int | None:
        """Below a table's rule, or else below the faults. None if no instruction explains those."""
        rule = TABLE_RULE.search(self.text)
        if rule and self.lsep in rule[0] and self.esep == "\n":
            rows_fit = all(fault.start < rule.end() for fault in self.faults)
            return rule.end() + 1 if rows_fit else None
        if not self.faults:
            return 0
        start = self._end_of_instruction(self._filled.index(self.faults[-1]))
        if start and not self._may_be_an_instruction(start):
            return None
        return start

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
        """Where an instruction ends that makes no fault, as it passes for part of an example."""
        first = chunks[0]
        begin = self.text.index(first.parts[0], first.start)
        if end := self._unusual_break(chunks, begin):
            return end
        second = chunks[1].start
        if len(chunks) == 2 or not self._starts_a_line(second):
            return None
        has_one_blank_line = len(BLANK_LINE.findall(self.text, begin)) == 1
        is_set_apart = has_one_blank_line and self._follows_a_blank_line(second)
        is_a_heading = HEADING.fullmatch(self.text[first.start : first.stop].strip())
        return second if is_set_apart or is_a_heading else None

    def _unusual_break(self, chunks: list[Chunk], begin: int) -> int | None:
        """The end of a line break that the first input, at `begin`, has and the others lack."""
        first, others = chunks[0], [chunk.parts[0] for chunk in chunks[1:]]
        stop = first.start + len(self.text[first.start : first.cuts[0][0]].rstrip())
        breaks = [match.end() for match in LINE_BREAK.finditer(self.text, begin, stop)]
        usual = {len(LINE_BREAK.findall(other)) for other in others}
        if len(usual) == 1 and len(breaks) > (count := usual.pop()):
            return breaks[-1 - count]
        blanks = [start for start in breaks if self._follows_a_blank_line(start)]
        if blanks and not any(map(BLANK_LINE.search, others)):
            return blanks[-1]
        return None

    def _starts_a_line(self, start: int) -> bool:
        return "\n" in self.text[start - 1 : start + 1]

    def _may_be_an_instruction(self, stop: int) -> bool:
        """Otherwise one faulty example would turn all those above it into an instruction."""
        examples = sum(chunk.is_example for chunk in self._filled if chunk.stop <= stop)
        if "\n" not in self.text[:stop].strip() or self._follows_a_blank_line(stop):
            return examples <= 1
        cuts = (end for chunk in self._filled for _, end in chunk.cuts if end < stop)
        rests = (self.text[end:stop].partition("\n")[0].strip() for end in cuts)
        reads_as_prose = all(not rest or rest[-1] in ".:?!" for rest in rests)
        return not examples and reads_as_prose

    def _below(self, start: int) -> list[Chunk]:
        return [c if c.start >= start else c.after(start) for c in self._filled if c.stop > start]

    def _follows_a_blank_line(self, start: int) -> bool:
        above, below = self.text[:start], self.text[start:]
        gap = above[len(above.rstrip()) :] + below[: len(below) - len(below.lstrip())]
        return gap.count("\n") > 1
