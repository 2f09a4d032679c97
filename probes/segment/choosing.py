"""Which of the splits that fit a prompt are worth scoring.

A *frame* is a split whose examples all start with the same name, its opener (see `frames`).
A *pair* is a split at two delimiters alone.
"""

import re
from collections.abc import Iterable, Sequence

from iclprobe.trained_models.base.errors import InputError

from .delimiters import BLANK_LINE, COLONS
from .parses import Parse
from .splits import Split

_NAME = re.compile(r"[^\W\d].*\W")
"""A letter and then a sign, as in `Answer:`."""
_ENDS_WITH_A_COLON = re.compile(".*[:：]")
_LINES_ABOVE = (
    "the lines above the first field were read as an instruction, though they have the form of "
    "examples; if they are examples, pass --lsep ':'"
)


def contenders(framed: Sequence[Split], plain: Iterable[Split]) -> tuple[list[Parse], list[str]]:
    """The parses to score, and warnings. A frame explains more of a prompt than a pair can."""
    pairs, nearest = _fitting(plain)
    for split in framed:
        frame = split.in_form()
        if frame and not any(_is_plainer(pair, frame) for pair in pairs):
            return [frame], [_LINES_ABOVE] if _may_skip_examples(frame, pairs) else []

    _, broken_frame = _fitting(split for split in framed if _NAME.search(split.lsep))
    if not pairs:
        raise _nothing_fits(broken_frame, nearest)
    # A pair that fits by accident leaves examples together in a span, where the model learns
    # their format in context. That would make it likelier than the right pair.
    most = max(pair.size for pair in pairs)
    pairs = [pair for pair in pairs if 2 * pair.size > most]
    doubts = _near_misses(pairs, broken_frame, nearest)
    pairs = [pair for pair in pairs if pair.is_open] or pairs
    return [one for one in pairs if not any(_takes_in(other, one) for other in pairs)], doubts


def _fitting(splits: Iterable[Split]) -> tuple[list[Parse], Split | None]:
    """The different parses, and of the splits that give none, the one that nearly does."""
    distinct: dict[object, Parse] = {}
    nearest: Split | None = None
    for split in splits:
        if (parse := split.in_form()) and (parse.is_open or not parse.straddles):
            distinct.setdefault((parse.spans, parse.is_open), parse)
        elif split.faults and split.fitting >= max(2, len(split.faults)):
            nearest = max(nearest or split, split, key=lambda s: s.fitting - len(s.faults))
    return list(distinct.values()), nearest


def _may_skip_examples(frame: Parse, pairs: Sequence[Parse]) -> bool:
    """Whether a colon cuts the whole prompt into examples, the frame's instruction included."""
    colons = (pair.lsep for pair in pairs if pair.lsep in COLONS and not pair.instruction)
    return any(colon in (frame.instruction or "") for colon in colons)


def _describe_fields(broken_frame: Split) -> str:
    return f"the prompt seems to have fields: {broken_frame.describe_fault()}"


def _nothing_fits(broken_frame: Split | None, nearest: Split | None) -> InputError:
    if broken_frame:
        cause = _describe_fields(broken_frame)
    elif nearest:
        cause = nearest.describe_fault()
    else:
        cause = "none cuts it into two or more examples"
    return InputError(
        f"no pair of delimiters fits the prompt: {cause}; "
        "mend the prompt, or name its delimiters with --lsep and --esep"
    )


def _near_misses(
    pairs: Sequence[Parse], broken_frame: Split | None, nearest: Split | None
) -> list[str]:
    """Warnings of a frame and a pair that do not fit, but may be what the writer meant."""
    most = max(pair.size for pair in pairs)
    names = [pair.lsep for pair in pairs if pair.is_open and _NAME.search(pair.lsep)]
    doubts = []
    if broken_frame:
        a_name_does_better = bool(names) and most > broken_frame.fitting
        if not a_name_does_better:
            doubts.append(_describe_fields(broken_frame))
    if nearest:
        is_part_of_a_name = nearest.lsep in "".join(names)
        if nearest.fitting >= 1.5 * most and not is_part_of_a_name:
            doubts.append(nearest.describe_fault())
    return doubts


def _is_plainer(pair: Parse, frame: Parse) -> bool:
    """Whether the frame may be an accident: the pair is more like equation 1 than it is."""
    only_the_pair_is_open = pair.is_open and not frame.is_open
    if only_the_pair_is_open or frame.esep == " ":
        return True
    if frame.lsep == "\n":
        return _beats_unmarked_labels(pair, frame)
    return _reads_instruction_as_examples(pair, frame) or _cuts_alike_but_more(pair, frame)


def _beats_unmarked_labels(pair: Parse, frame: Parse) -> bool:
    """Against a frame whose labels follow a mere line break, a pair need only find as much."""
    labels_run_on = all(map(BLANK_LINE.search, frame.labels))
    if labels_run_on and pair.lsep == "\n":
        return True
    found = len(frame.examples) + (1 if frame.query else 0)
    return pair.size > found if _cuts_at_the_opener(pair, frame) else pair.size >= found


def _cuts_at_the_opener(pair: Parse, frame: Parse) -> bool:
    """As `:` does, where each of the frame's examples opens with `Q:`."""
    first_lines = (x.partition("\n")[0] for x in frame.inputs)
    is_in_a_first_line = any(pair.lsep.strip() in line for line in first_lines)
    is_inline = not pair.lsep.startswith("\n")
    ends_at_every_line = pair.esep == "\n" and frame.esep != "\n"
    return is_in_a_first_line and (is_inline or ends_at_every_line)


def _reads_instruction_as_examples(pair: Parse, frame: Parse) -> bool:
    """A colon proves nothing, since instructions hold colons too."""
    leaves_less = pair.is_open and bool(frame.instruction) and not pair.instruction
    return leaves_less and pair.size > frame.size and not _ENDS_WITH_A_COLON.fullmatch(pair.lsep)


def _cuts_alike_but_more(pair: Parse, frame: Parse) -> bool:
    """Whether the pair finds more at the same label delimiter, or as much as a late opener."""
    if pair.lsep != frame.lsep:
        return False
    # An opener may be the second field's name, as `A.` is in a question with options.
    ends_at_every_line = frame.esep == "\n" and pair.esep != "\n"
    opens_late = bool(frame.instruction) and not frame.aside and ends_at_every_line
    return pair.size >= frame.size if opens_late else pair.size > frame.size


def _takes_in(whole: Parse, part: Parse) -> bool:
    """Whether `part` passes off examples as its instruction, or cuts at a piece of a name."""
    if (whole.lsep, whole.esep) == (part.lsep, part.esep):
        return whole.size > part.size and part.lsep in (part.instruction or "")
    if whole.lsep.startswith("\n"):
        is_piece = part.lsep in whole.lsep
    else:  # Within a line, what stands beside an open delimiter belongs to the field.
        is_piece = whole.is_open and whole.lsep in part.lsep and "\n" not in part.lsep
    return is_piece and part.lsep != whole.lsep and whole.size >= part.size
