"""Cutting a prompt at a pair of delimiters (Abernethy et al. 2023, eq. 1 and Section 4)."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from .delimiters import BLANK_LINE, DEFAULTS, Marks, Place
from .parses import Parse, shortened

TABLE_RULE = re.compile(r"(?m)^(?=.*[-─])(?=.*[|+┼])[-:+|─-╿ ]+$")
"""The line under a table's header, such as `|---|---|`."""
_LABELS = "answer|category|class|gold|label|output|response|result|sentiment|target|translation"
HEADING = re.compile(
    r"(?i)\s*+(?:(task|instructions?) *[:：].*"  # Task: translate
    rf"|.*[,;|\t>→][ \"]*(\w+[ _])?({_LABELS})\W*"  # text,true_label
    r"|[^\d\n]*+(?=\n1[,;|\t].*\n2[,;|\t]))(?:\n|\Z)"  # Above numbered rows.
)
"""A first line that has the form of an example, but is none."""
_CUE = r"\b(?i:now|new|your|next|here|this|below|above|following|examples?)\b"
_ASIDE_LINE = (
    rf"(?!.*: \S)(?=.*{_CUE})[A-Z(*].*+"  # `Now try this one.`, but no `Name: value`
    r"|[A-Z].*:|#+ [^\W\d].*+|[-=]{3,}|</\w+s>"  # `Last one:`, a heading, a rule, `</examples>`
)
_ASIDE = re.compile(rf"(?<=\S)\s*\n((?:(?:{_ASIDE_LINE}) *+(?:\n\s*+|\Z)){{1,4}})\Z")
"""Up to four lines that introduce the query, as group 1. Search only as far as the query."""
_PARAGRAPH = re.compile(r"(?<=\S) *\n\s*\n(\S.*)", re.DOTALL)
_NEW_LINE = re.compile(r"\n|.\s*\n")
_LINE_BREAK = re.compile(r"\n\s*")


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
    reached = start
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
    """A prompt cut into chunks. `first` is where the examples start, if a frame shows that."""

    def __init__(self, text: str, lsep: Marks, esep: Marks, first: int | None = None) -> None:
        if first is None and (rule := TABLE_RULE.search(text)) and lsep.delimiter in f"{rule[0]}|│":
            first = min(rule.end() + 1, len(text))
        self.text, self.lsep, self.esep, self.first = text, lsep.delimiter, esep.delimiter, first
        self.chunks = _chunks(text, lsep, esep, first or 0)

    def literal(self) -> Parse | None:
        """Section 4: only a chunk with two label delimiters makes a pair infeasible."""
        if any(len(chunk.cuts) > 1 for chunk in self.chunks):
            return None
        return self._parse(self.chunks, instruction=None, aside="")

    def in_form(self) -> Parse | None:
        """Equation 1, allowing an instruction above the examples, and any ending."""
        if self._is_shifted:
            return None
        aside = self._aside[1].strip() if self._aside else ""
        if self.first is not None:
            if len(self._filled) < 2 or self.faults:
                return None
            is_a_line = "\n" not in self.text[self.first : self._filled[0].stop].strip()
            is_a_heading = is_a_line and self._is_set_apart(self._filled)
            first = self._filled[1].start if is_a_heading else self.first
            return self._parse(self._below(first), self.text[:first].strip() or None, aside)
        start = self._end_of_instruction() if self.faults else 0
        if start is None or len(chunks := self._below(start)) < 2:
            return None
        start = self._end_of_lines_above(chunks) or start
        start = self._end_of_heading(self._below(start)) or start
        above = [chunk for chunk in self._filled if chunk.start < start]
        instruction = self.text[: min(start, above[-1].stop)].strip() if above else ""
        parse = self._parse(self._below(start), instruction or None, aside)
        return parse if parse.size >= 2 else None

    @property
    def _is_shifted(self) -> bool:
        """Whether each line would hold a label and then the next input, as nobody writes them."""
        starts = (_NEW_LINE.match(self.text, chunk.start - 1) for chunk in self._filled[1:])
        return self.lsep == "\n" and not all(starts)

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
        cuts, lacking = len(fault.cuts), "label" if fault.parts[0] else "input"
        has = {0: f"no {self.lsep!r}", 1: f"no {lacking}"}.get(cuts, f"{self.lsep!r} {cuts} times")
        return (
            f"lsep {self.lsep!r} with esep {self.esep!r} fits {self.fitting} of "
            f"{len(self._filled)} pieces, but {shortened(whole.strip())!r} (line {line}) has {has}"
        )

    @cached_property
    def _aside(self) -> re.Match[str] | None:
        """The lines between the last label and an open query, such as `Now your turn.`"""
        *above, last = self.chunks
        examples = [chunk for chunk in above if chunk.is_example]
        if not (examples and last.cuts and last.is_query):
            return None
        where = self.text, examples[-1].cuts[0][1] + 1, last.start
        # Below labels of one line, a new paragraph needs no cue.
        are_lines = len(examples) > 2 and not any("\n" in c.parts[1] for c in examples[:-1])
        aside = _ASIDE.search(*where) or (_PARAGRAPH.search(*where) if are_lines else None)
        is_of_the_frame = aside and self.text.count(aside[1].split("\n")[0]) > 1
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
        last, has_query = chunks[-1], not any(chunks[-1].parts[1:])
        answered = chunks[:-1] if has_query else chunks
        examples = tuple((c.parts[0], c.parts[1] if c.cuts else None) for c in answered)
        query = last.parts[0] if has_query else None
        is_open = has_query and bool(last.cuts)
        is_phrase = self.lsep.rstrip(" \"'“「«")[-1:].isalpha() and self.lsep not in DEFAULTS
        is_inline = not any(_LINE_BREAK.match(self.text, c.cuts[0][1]) for c in answered if c.cuts)
        fields = examples, query, instruction, is_open, aside
        return Parse(self.lsep, self.esep, *fields, is_in_a_sentence=is_phrase and is_inline)

    def _end_of_instruction(self) -> int | None:
        """The first line with only examples from there on, if the faults above may be prose."""
        fault = self._filled.index(self.faults[-1])
        near = self._filled[fault : fault + 2]
        earliest = max([near[0].start, *(at for at, _ in near[0].cuts[:-1])])
        for line in _LINE_BREAK.finditer(self.text, earliest, near[-1].stop):
            start, chunk = line.end(), near[line.end() >= near[0].stop and len(near) - 1]
            if chunk.after(max(start, chunk.start)).is_example:
                break
        else:
            return None
        # Otherwise one faulty example would turn all those above it into an instruction.
        above = [chunk for chunk in self._filled if chunk.stop <= start]
        examples = sum(chunk.is_example for chunk in above)
        if "\n" not in self.text[:start].strip() or BLANK_LINE.match(line[0]):
            return start if examples <= 1 else None
        is_prose = all(c.parts[-1].partition("\n")[0][-1:] in ".:?!" for c in above if c.cuts)
        return start if is_prose and not examples else None

    def _end_of_lines_above(self, chunks: list[Chunk]) -> int | None:
        """An instruction may pass for a part of the first input, which then has extra lines."""
        first, *others = (chunk.parts[0] for chunk in chunks)
        begin = self.text.index(first, chunks[0].start)
        breaks = list(_LINE_BREAK.finditer(self.text, begin, begin + len(first)))
        usual = {len(_LINE_BREAK.findall(other)) for other in others}
        if len(usual) == 1 and len(breaks) > (count := usual.pop()):
            return breaks[-1 - count].end()
        blanks = [one.end() for one in breaks if BLANK_LINE.match(one[0])]
        return blanks[-1] if blanks and not any(map(BLANK_LINE.search, others)) else None

    def _end_of_heading(self, chunks: list[Chunk]) -> int | None:
        """A heading may pass for a whole example."""
        first, second = chunks[0], chunks[1].start
        is_named = "\n" not in "".join(first.parts) and HEADING.match(self.text, first.start)
        is_above = chunks[2:] and "\n" in self.text[first.stop : second]
        return second if (is_above and is_named) or self._is_set_apart(chunks) else None

    def _is_set_apart(self, chunks: list[Chunk]) -> bool:
        """Whether the only blank line among three or more chunks follows the first."""
        blanks = [blank.end() for blank in BLANK_LINE.finditer(self.text, chunks[0].stop)]
        return bool(chunks[2:] and blanks) and blanks[-1] <= chunks[1].start

    def _below(self, start: int) -> list[Chunk]:
        return [c if c.start >= start else c.after(start) for c in self._filled if c.stop > start]
