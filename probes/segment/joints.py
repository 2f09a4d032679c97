"""Where each label ends and the next example starts, given the cuts.

Between two cuts lies a *gap*: a label, and then an input. Before the first lies the *head*, with
an input but no label. So text that all gaps share belongs to the inputs if the head has it too.
Such an *opener*, or else a break in the layout, is the *joint* between two examples.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from .cuts import Cuts
from .tokens import MARKUP, Tokens

_END_TAG = r"[<\[]/|(?:<[^>]*|\[\|?|\\)(?i:(?<![a-z])(?:end|eo[st]))"
_CLOSER = re.compile(rf"\s*(?:{_END_TAG}|[)\]}}])|(?<!\n)(?:\.(?!\.)|[,;:?!。，])")
_RULE = re.compile(r" *([-=#*_~+/.%—─])(?: ?\1)+ *$", re.MULTILINE)
_SIGN_OR_LINE_END = re.compile(r"[^\w\s,'’]|\w *\n")
_MAX_OPENER = 12


@dataclass(frozen=True)
class Joint:
    starts: tuple[int, ...]
    """Of each example but the first."""
    strength: int
    """How marked the break is: 0 within a line, 1 at a new line, more after blanks and rules."""
    odd: int | None
    """Where it stands once too often, if some gaps have it more often than others."""
    opener: range = range(0)
    """Its tokens in the head."""
    is_sure: bool = False
    """Whether the opener is a name that is set off, or starts the prompt, and so is no accident."""


class Gaps:
    def __init__(self, tokens: Tokens, cuts: Cuts, fixed: int) -> None:
        self.tokens, self.keys, self.cuts = tokens, tokens.keys, cuts
        self.head = self.keys[: cuts[0] - fixed]
        self.gaps = [(a, b - fixed) for a, b in pairwise(cuts)]  # Without the frame before a cut.

    def joints(self) -> list[Joint]:
        """The earliest that no later one outweighs, and any that the layout cannot tell from it."""
        found = sorted([*self._openers(), *self._breaks()], key=lambda j: (j.starts, not j.opener))
        best = found[-1:]
        for joint in reversed(found[:-1]):
            later = best[0]
            if later.opener and not self._may_precede(joint, later):
                continue
            if joint.is_sure or joint.strength + bool(joint.opener) > later.strength:
                best = [joint]
            elif joint.strength == later.strength and joint.starts != later.starts:
                best.append(joint)
        return [self._with_query(joint) for joint in best]

    def _may_precede(self, joint: Joint, later: Joint) -> bool:
        """Whether the text between the two can be a first field, in the head as in every gap."""
        first, breaks = later.opener.start, self.tokens.breaks_before
        if joint.opener:
            return joint.opener.start < first
        if not later.is_sure and joint.strength > later.strength:
            return True
        has_text = all(a < b for a, b in zip(joint.starts, later.starts, strict=True))
        is_attached = self.tokens.end_of_text(first) and breaks(first) in map(breaks, later.starts)
        return has_text and bool(is_attached) and not MARKUP.match(self.tokens.words[first])

    def _with_query(self, joint: Joint) -> Joint:
        """A query that lacks the label delimiter starts after the last cut."""
        labels = (self.keys[a:b].strip("\n") for a, b in zip(self.cuts, joint.starts, strict=False))
        breaks = "\n" * min(map(self.tokens.breaks_before, joint.starts))
        opener = self.keys[joint.opener.start : joint.opener.stop]
        at = self.keys.find(breaks + opener, self.cuts[-1] + 1)
        is_query = at > 0 and (opener or (breaks and not any("\n" in label for label in labels)))
        return replace(joint, starts=(*joint.starts, at + len(breaks))) if is_query else joint

    def _openers(self) -> Iterator[Joint]:
        """What the shortest gap shares with the others and the head, from each place in it."""
        start, stop = min(self.gaps, key=lambda gap: gap[1] - gap[0])
        seen = set[str]()
        for at in range(start, stop):
            lead, text = "\n" * (self.keys[at - 1] == "\n"), ""
            if self.keys[at] == "\n" or _CLOSER.match(self.tokens.text, self.tokens.starts[at]):
                continue
            for key in self.keys[at : min(stop, at + _MAX_OPENER)]:
                is_in_gaps = (self.keys.find(lead + text + key, *gap) >= 0 for gap in self.gaps)
                if text + key not in self.head or not all(is_in_gaps):
                    break
                text += key
            if text and lead + text not in seen and (joint := self._opener(lead, text)):
                yield joint
            seen.add(lead + text)

    def _opener(self, lead: str, text: str) -> Joint | None:
        """The joint at `text`, unless that is too slight to be more than an accident."""
        tokens = self.tokens
        found = [[at + len(lead) for at in self._find(lead + text, *gap)] for gap in self.gaps]
        starts, fewest = tuple(own[0] for own in found), min(map(len, found))
        anywhere = self._find(text, 0, len(self.head))
        at_lines = [at for at in anywhere if not tokens.end_of_text(at) or tokens.breaks_before(at)]
        in_head = (lead and at_lines) or anywhere
        first = in_head[-min(len(in_head), fewest)]
        opener = range(first, first + tokens.shared([first, *starts], 1, len(text)))
        is_first = not tokens.end_of_text(first)
        if not opener or _RULE.match(tokens.text, tokens.starts[first]):
            return None
        shown = tokens.between(first, opener.stop)
        has_sign, words = bool(_SIGN_OR_LINE_END.search(shown)), len(re.findall(r"[^\W\d]+", shown))
        is_name, is_phrase = has_sign and words > 0, has_sign or words > 1
        beside = tokens.words[starts[0] - 1 : starts[0] + 1]
        is_set_off = first in at_lines if lead else any(map(MARKUP.match, beside))
        is_clear = is_first or is_phrase if lead else is_phrase and len(opener) > 1
        if not (is_name or is_clear):
            return None
        odd = _odd([in_head, *found] if is_name or len(in_head) < fewest else found)
        is_sure = (is_name and is_set_off) or (is_phrase and is_first)
        return Joint(starts, self._strength(starts), odd, opener, is_sure)

    def _breaks(self) -> Iterator[Joint]:
        """Of each kind, the last in each gap that leaves an input like the head, and the first."""
        tokens, keys, (start, stop) = self.tokens, self.keys, self.gaps[0]
        lines = re.compile(r"(?<=\n).+\n").finditer(keys, start, stop)
        rules = [line[0] for line in lines if _RULE.match(tokens.between(*line.span()))]
        is_a_line = len(self.gaps) > 1 and "\n" not in keys[start:stop]
        inline = (keys[a] for a in range(start, stop) if is_a_line or MARKUP.match(tokens.words[a]))
        kinds = ["\n", "\n\n", "\n\n\n", *rules, *(key for key in inline if key not in self.head)]
        for kind in dict.fromkeys(kinds):
            pattern = re.compile(rf"(?<!\n)(?:\n+)??{re.escape(kind)}\n*+(?=.)")
            matches = (pattern.finditer(keys, start + 1, stop) for start, stop in self.gaps)
            found = [[m.end() for m in own] for own in matches]
            if all(found):
                odd, in_head = _odd(found), len(pattern.findall(self.head))
                last = tuple(own[max(0, len(own) - 1 - in_head)] for own in found)
                for starts in {last, tuple(own[0] for own in found) if odd else last}:
                    yield Joint(starts, self._strength(starts), odd)

    def _strength(self, starts: Sequence[int]) -> int:
        tokens = self.tokens
        if all(re.match(_END_TAG, tokens.words[at - 1]) for at in starts):
            return 3
        ends = map(tokens.end_of_text, starts)
        above = (tokens.between(self.keys.rfind("\n", 0, at) + 1, at) for at in ends)
        return min(3, *map(tokens.breaks_before, starts)) + 3 * all(map(_RULE.fullmatch, above))

    def _find(self, text: str, start: int, stop: int) -> list[int]:
        return [start + m.start() for m in re.finditer(re.escape(text), self.keys[start:stop])]


def _odd(found: Sequence[Sequence[int]]) -> int | None:
    fewest = min(map(len, found))
    return next((own[0] for own in found if len(own) > fewest), None)
