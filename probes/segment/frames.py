"""A few-shot prompt is a fixed frame, repeated around fields that vary. This finds that frame.

`cuts` guesses where the labels start, `joints` finds where they then end, and the guess that
explains the most text wins. A guess that misses a label, or adds one, seldom has a regular joint.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from os.path import commonprefix

from .cuts import Cuts, after_lines, after_names, like_the_ending
from .delimiters import Marks, find
from .joints import Gaps, Joint
from .parses import Parse, shortened
from .splits import HEADING, TABLE_RULE, Split
from .tokens import Tokens, words_of
from .trimming import label_delimiter

_MOST_EXAMPLES = 1000
_ENOUGH = 8
"""Fixed text counts up to this weight, so that a long accident cannot outweigh more examples."""
_ONLY_MARKUP = re.compile(r"(?:<[/|｜][^<>]*>|[-=#,; )\]}])+(?:\n|\Z)")
_AFTER_A_NAME = re.compile(r"(?<=\w[:：]) ?\w[\w ]*$")
_PLACEHOLDER = re.compile(r"\$?[<{\[][^\W\d].*[>}\]]|\.\.\.$")


@dataclass(frozen=True)
class Frame:
    parse: Parse
    rivals: tuple[Parse, ...]
    """Readings that the layout cannot tell from `parse`."""
    joint: Joint
    last_cut: int
    is_named: bool
    """Whether the label delimiter is a name that no field holds."""
    is_nested: bool
    """Whether an example holds a break that is more marked than those between examples."""
    fault: str | None
    inputs_count_up: bool = False
    """Whether the inputs hold numbers that might only number the examples."""

    @property
    def is_firm(self) -> bool:
        """Whether names mark both fields, which no accident does."""
        return self.is_named and self.joint.is_sure and not self.fault


def best_frame(text: str, is_allowed: Callable[[Parse], bool]) -> Frame | None:
    """One that the prompt's ending shows, unless that looks like an accident."""
    tokens = Tokens(text)

    def fitting(guesses: Iterable[Cuts]) -> list[Frame]:
        few = (cuts for cuts in dict.fromkeys(guesses) if len(cuts) <= _MOST_EXAMPLES)
        found = filter(None, (_frame_at(tokens, cuts) for cuts in few))
        return [frame for frame in found if frame.parse.varies and is_allowed(frame.parse)]

    endings = fitting(like_the_ending(tokens))
    ending = _best(endings, lambda f: (f.is_firm, f.is_named and not f.is_nested, *_fit(f)))
    if ending and ending.is_firm:
        return ending
    names = [f for f in fitting(after_names(tokens)) if f.is_named and not f.is_nested]
    names = [f for f in names if not f.inputs_count_up] or names
    name = _best(names, lambda f: (f.is_firm, not _lacks_lines(f.parse), f.last_cut, f.parse.size))
    lines = [f for f in fitting(after_lines(tokens)) if not f.is_nested]
    line = _best(lines, lambda f: (not _lacks_lines(f.parse), *_fit(f)))
    if name and line:  # The name may stand within the inputs, and the labels have no delimiter.
        extra = len(line.parse.all_inputs) - len(name.parse.all_inputs)
        name = None if extra > name.is_firm or _lacks_lines(name.parse) else name
    if not ending:
        return name or line
    # The prompt may have no open query, though its ending recurs.
    is_doubtful, size = ending.fault or ending.is_nested, ending.parse.size
    if name and (is_doubtful or name.parse.ends_at_a_known_label):
        return name
    if name and name.is_firm and name.parse.size > size:
        return name
    # Or some inputs merely end with the same word, and the labels have no delimiter.
    has_a_sign = re.search(r"[^\w\s]", ending.parse.lsep)
    is_slight = not has_a_sign and (ending.is_nested or not ending.is_named)
    return line if line and is_slight and line.parse.is_open and line.parse.size >= size else ending


def _best(frames: list[Frame], key: Callable[[Frame], tuple[int, ...]]) -> Frame | None:
    """With the readings of those that tie as its rivals."""
    top = max(map(key, frames), default=None)
    tied = [frame for frame in frames if key(frame) == top]
    rivals = (parse for frame in tied for parse in (frame.parse, *frame.rivals))
    return replace(tied[0], rivals=tuple(rivals)[1:]) if tied else None


def _fit(frame: Frame) -> tuple[int, int, int]:
    """The weight of the fixed text in all examples, and then how alike the fields are in lines."""
    parse, has_opener = frame.parse, bool(frame.joint.opener)
    inputs = [words_of(re.sub(r"\d+", "", x)) for x in parse.all_inputs]
    opener, closer = commonprefix(inputs), commonprefix([x[::-1] for x in inputs])  # noqa: RUF071
    parts = opener, [*closer, *words_of(parse.lsep)], ["|", *re.findall("\n", parse.esep)]
    weight = sum(min(_ENOUGH, sum(min(2, len(word)) for word in part)) for part in parts)
    *others, query = lines = [x.count("\n") for x in inputs]
    is_odd = frame.fault or (parse.lsep == "\n" and query > max(others))
    total = len(others) * (weight + 2 * has_opener) * (1 if is_odd else 2)
    of_inputs, of_labels = len({*lines}), len({y.count("\n") for y in parse.labels})
    return total, -of_inputs - of_labels, -of_inputs * has_opener


def _lacks_lines(parse: Parse) -> bool:
    """Whether the last field is shorter than the others, as where the cuts miss an open query."""
    fields = parse.all_inputs if parse.query else parse.labels
    *others, last = (len(re.findall(r"\n.*[^-=#*\s]", field)) for field in fields)
    return not parse.is_open and last < min(others, default=0) and (not last or len({*others}) == 1)


def _frame_at(tokens: Tokens, cuts: Cuts) -> Frame | None:
    """Numbers that count up before the cuts are the frame's, unless they are firmer as inputs."""
    if rule := TABLE_RULE.search(tokens.text):
        cuts = tuple(at for at in cuts if tokens.stops[at] > rule.end())
    if len(cuts) < 2 or list(cuts) != sorted(set(cuts)):
        return None
    lasts, room = [at - 1 for at in cuts], min(b - a for a, b in pairwise([0, *cuts]))
    counted, exact = (tokens.shared(lasts, -1, room, counts) for counts in (True, False))
    frame = _frame(tokens, cuts, counted)
    other = None if exact == counted or (frame and frame.is_firm) else _frame(tokens, cuts, exact)
    return replace(other, inputs_count_up=True) if other and other.is_firm else frame


def _frame(tokens: Tokens, cuts: Cuts, fixed: int) -> Frame | None:
    text, joints = tokens.text, Gaps(tokens, cuts, fixed).joints()
    lsep = label_delimiter(tokens, cuts, fixed, bool(joints[0].opener)) if joints else None
    if not lsep or not (len(cuts) > 2 or joints[0].strength or joints[0].is_sure):
        return None
    joint, (parse, *rivals) = joints[0], (_parse(tokens, lsep, one) for one in joints)
    if not parse or all(map(_ONLY_MARKUP.match, parse.labels)):
        return None
    # A name may stand twice in each example, as in a dialogue. Two cuts are too few to show that.
    is_many = len(cuts) > 2
    counts = {len(cuts), len(cuts) * (1 + is_many)}
    is_set_off = joint.is_sure or (parse.lsep[0] == "\n" and (is_many or not parse.is_open))
    is_name = bool(re.search(r"[^\W\d].", parse.lsep)) and (is_many or not parse.lsep.isalpha())
    name = _AFTER_A_NAME.sub("", parse.lsep)  # What follows it may be a label that recurs.
    is_named = is_set_off and is_name and len(find(f"\n{text}", name).places) in counts
    body = text[len(parse.instruction or "") :].strip()
    stronger = re.search(rf"(\n *){{{joint.strength + 1}}}", body)
    is_nested = bool(stronger and (parse.instruction or not joint.is_sure))
    fault = None
    if joint.odd is not None:
        line = shortened(text[tokens.starts[joint.odd] :].partition("\n")[0])
        number = 1 + tokens.keys.count("\n", 0, joint.odd)
        fault = f"{line!r} (line {number}) has no {parse.lsep!r} before what may be a new example"
    return Frame(parse, tuple(filter(None, rivals)), joint, cuts[-1], is_named, is_nested, fault)


def _parse(tokens: Tokens, lsep: Marks, joint: Joint) -> Parse | None:
    places = tuple((tokens.stops[tokens.end_of_text(at)], tokens.starts[at]) for at in joint.starts)
    esep = Marks("\n" * min(3, *map(tokens.breaks_before, joint.starts)) or " ", places)
    # One sign, such as a quotation mark, may open a table's header too.
    has_a_header = joint.opener == range(1) and HEADING.match(tokens.text)
    first = tokens.starts[joint.opener.start] if joint.opener and not has_a_header else None
    parse = Split(tokens.text, lsep, esep, first).in_form()
    if parse and len(parse.examples) > 2:
        # The first example may only show the format, as `Answer: <your answer>` does.
        is_blank, *others = map(_PLACEHOLDER.match, parse.labels)
        if is_blank and not any(others) and _PLACEHOLDER.search(parse.inputs[0]):
            return Split(tokens.text, lsep, esep, places[0][1]).in_form()
    return parse
