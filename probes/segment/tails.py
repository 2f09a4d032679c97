"""Which part of the end that all labels share, their *tail*, belongs to the frame.

With one `(hot, cold)` to a line, a cut at the line break leaves `)` in every label.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from .delimiters import DEFAULTS
from .parses import Parse
from .trimming import LETTER, NEAR, closes_outer_bracket

_PAIRED_SIGNS = "*_`$|/\"'"
_QUOTED = re.compile(r""""[^"]*"|'.*'|“.*”|「.*」""")
_ENDS_WITH_A_WORD = re.compile(r"(?:\A| )[a-z]+\Z")
_END_MARK = re.compile(
    r"\s+(?:[-=|\\]+\Z|END\b|STOP\Z)"  # After a space: ---, |, END
    r"|##+\Z"
    r"|<[/|]"  # </answer>, <|end|>
)


def without_frame_in_labels(parse: Parse) -> Parse:
    """Move the tail to the example delimiter, from where it closes a bracket, row or sentence."""
    labels, tail = parse.labels, parse.tail
    for size in range(min(len(tail), NEAR), 0, -1):
        fields, ending = [label[:-size] for label in labels], tail[-size:]
        if _is_frame(ending, fields, parse):
            examples = tuple(zip(parse.inputs, map(str.strip, fields), strict=True))
            return replace(parse, esep=ending.strip() + parse.esep, examples=examples)
    return parse


def _is_frame(ending: str, fields: Sequence[str], parse: Parse) -> bool:
    """Whether `ending` is the frame's, which would leave `fields` as the labels."""
    if len(fields) == 1 and "\n" in ending:  # One label cannot show that whole lines recur.
        return False
    sign = ending[0]
    closes_a_bracket = all(closes_outer_bracket(sign, field) for field in fields)
    mirrors_the_lsep = sign in _PAIRED_SIGNS and parse.lsep.endswith(sign)  # As in **cold**
    follows_a_quotation = ending != "." and all(map(_QUOTED.fullmatch, fields))
    is_an_end_mark = bool(_END_MARK.match(ending)) and not any("<" in field for field in fields)
    return (
        closes_a_bracket
        or mirrors_the_lsep
        or follows_a_quotation
        or is_an_end_mark
        or _finishes_a_sentence(ending, parse)
    )


def _finishes_a_sentence(ending: str, parse: Parse) -> bool:
    """As ` in French.` does in `Dog is said as chien in French.`"""
    follows_a_phrase = bool(_ENDS_WITH_A_WORD.search(parse.lsep)) and parse.lsep not in DEFAULTS
    labels_differ = len(set(parse.labels)) > 1
    is_more_words = ending[0] in " .," and bool(LETTER.search(ending))
    return follows_a_phrase and labels_differ and is_more_words
