"""The parses of a prompt among which the likelihood decides. This needs no model.

They are its frame's, or those of the *pairs* that fit. A pair cuts at two delimiters wherever they
stand, as the paper does.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import Literal

from iclprobe.trained_models.base.errors import InputError, require_known

from .delimiters import candidates, checked, find, last_column, readings
from .frames import Frame, best_frame
from .parses import Parse
from .splits import Split
from .trimming import without_delimiter_in_labels, without_frame_in_labels

MAX_CHARACTERS = 50_000
Objective = Literal["form", "literal"]

_START_TOKEN = re.compile(r"\s*(<s>|<bos>|<[|｜][^<>\s]+[|｜]>|\[(?:CLS|BOS)\])")
_LINES_ABOVE = (
    "the lines above the first field were read as an instruction, though they have the form of "
    "examples; if they are examples, pass --lsep ':'"
)


def feasible_parses(
    prompt: str,
    lsep: Sequence[str] | None = None,
    esep: Sequence[str] | None = None,
    objective: Objective = "form",
) -> tuple[list[Parse], list[str]]:
    """Those parses, and warnings."""
    require_known("objective", objective, ("form", "literal"))
    text = _tidied(prompt)
    lsep = None if lsep is None else checked(lsep, "lsep")
    esep = None if esep is None else checked(esep, "esep")
    symbols = candidates(text)
    labels, examples = lsep or symbols, esep or ["\n\n", *symbols]

    def trimmed(parse: Parse) -> Parse:
        """A user's own delimiters are taken as they are."""
        parse = parse if lsep else without_delimiter_in_labels(parse)
        without = without_frame_in_labels(parse)
        return without if _is_among(without.esep, esep) else parse

    def is_allowed(parse: Parse) -> bool:
        return _is_among(parse.lsep, lsep) and (not esep or _is_among(trimmed(parse).esep, esep))

    frame = best_frame(text, is_allowed)
    if objective == "literal":
        own = [frame.parse.lsep] if frame and not lsep and frame.parse.lsep not in labels else []
        return _literal_parses(text, own + labels, examples), []

    lseps = [way for one in labels for way in readings(text, one, labels)]
    if not (frame and frame.parse.is_open):
        lseps += [column for way in lseps if (column := last_column(text, way)).places]
    examples = esep or [*examples, "."]
    eseps = [way for one in examples for way in readings(text, one, esep or symbols)]
    splits = (Split(text, a, b) for a, b in product(lseps, eseps) if a.delimiter != b.delimiter)
    parses, doubts = _contenders(frame, splits)
    return _distinct(map(trimmed, parses)), doubts


def _contenders(frame: Frame | None, splits: Iterable[Split]) -> tuple[list[Parse], list[str]]:
    """The parses to score, and warnings."""
    pairs, nearest = _fitting(splits)
    # A pair that fits by accident leaves examples together in a span, where the model learns
    # their format in context. That would make it likelier than the right pair.
    most = max((pair.size for pair in pairs), default=0)
    pairs = [pair for pair in pairs if 2 * pair.size > most]
    pairs = [pair for pair in pairs if pair.is_open] or pairs
    if frame and (parse := frame.parse).size > 2 and frame.joint.strength:
        # Where lines part the examples, a sign that finds more has cut up the instruction.
        pairs = [p for p in pairs if p.esep.isspace() or p.size + bool(p.instruction) <= parse.size]
    if frame and not any(_is_plainer(pair, frame) for pair in pairs):
        is_a_faulty_list = nearest and (nearest.lsep, nearest.esep) == (parse.lsep, parse.esep)
        nearest = nearest if is_a_faulty_list and not frame.joint.opener else None
        if nearest and frame.fault:
            raise _nothing_fits(nearest)
        whole = (pair for pair in pairs if pair.is_open and pair.varies and not pair.instruction)
        skips = any(pair.lsep in (parse.instruction or "") for pair in whole)
        doubts = nearest.describe_fault() if nearest else frame.fault, _LINES_ABOVE * skips
        rivals = (replace(rival, way=way) for way, rival in enumerate(frame.rivals, 1))
        return [parse, *rivals], [doubt for doubt in doubts if doubt]
    if not pairs:
        raise _nothing_fits(nearest)
    return pairs, [nearest.describe_fault()] if nearest and nearest.fitting >= 1.5 * most else []


def _fitting(splits: Iterable[Split]) -> tuple[list[Parse], Split | None]:
    """The different parses, and of the splits that give none, the one that nearly does."""
    parses, near = list[Parse](), list[Split]()
    for split in splits:
        if (parse := split.in_form()) and (parse.is_open or not parse.straddles):
            parses.append(parse)
        elif split.faults and split.fitting >= max(2, len(split.faults)):
            near.append(split)
    nearest = max(near, key=lambda s: (s.lsep != "\n", s.fitting - len(s.faults)), default=None)
    return _distinct(parses), nearest


def _distinct(parses: Iterable[Parse]) -> list[Parse]:
    firsts: dict[object, Parse] = {}
    return [p for p in parses if firsts.setdefault((p.spans, p.is_open), p) is p]


def _is_plainer(pair: Parse, frame: Frame) -> bool:
    """Whether the pair is at least as like equation 1 as the frame is."""
    parse, joint = frame.parse, frame.joint
    if frame.is_firm or not pair.varies:
        return False
    if parse.lsep == "\n" != pair.lsep and not any("\n" in label for label in pair.labels):
        # Such a frame may have taken the instruction for its first input.
        skips_more = len(pair.instruction or "") > len(parse.instruction or parse.inputs[0])
        return len(pair.all_inputs) >= parse.size + 2 * skips_more
    if parse.is_open > pair.is_open:
        return pair.ends_at_a_known_label
    if pair.size != parse.size:
        return pair.size > parse.size and not (frame.is_named or (joint.opener and joint.strength))
    is_alike = (pair.lsep, pair.labels) == (parse.lsep, parse.labels)
    return not joint.is_sure and (is_alike or not joint.strength)


def _nothing_fits(nearest: Split | None) -> InputError:
    cause = nearest.describe_fault() if nearest else "none cuts it into two or more examples"
    return InputError(
        f"no pair of delimiters fits the prompt: {cause}; "
        "mend the prompt, or name its delimiters with --lsep and --esep"
    )


def _literal_parses(text: str, lseps: Sequence[str], eseps: Sequence[str]) -> list[Parse]:
    marks = {one: find(text, one) for one in (*lseps, *eseps)}
    splits = (Split(text, marks[a], marks[b], 0) for a, b in product(lseps, eseps) if a != b)
    if parses := [parse for split in splits if (parse := split.literal())]:
        return parses
    raise InputError(
        "no pair of delimiters is feasible: each leaves two label delimiters in one example; "
        "name others with --lsep and --esep"
    )


def _tidied(prompt: str) -> str:
    if not isinstance(prompt, str):
        raise InputError(f"the prompt is a {type(prompt).__name__}; pass its text")
    if len(prompt) > MAX_CHARACTERS:
        raise InputError(
            f"the prompt is longer than the limit of {MAX_CHARACTERS:,} characters; "
            "its first examples are enough"
        )
    if "\0" in prompt:
        raise InputError("the prompt holds NUL bytes, as binary files do; save it as UTF-8 text")
    text = prompt.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    # A token that recurs is the frame's, and so is the `<s>` of a prompt with one `</s>`.
    token = _START_TOKEN.match(text)
    if token and text.count(token[1]) == 1 and text.count("</s>") != 1:
        text = text[token.end() :]
    if not (body := text.rstrip()):
        raise InputError("the prompt is empty; give a few examples, such as 'hot -> cold'")
    # A tab after the query may be its label delimiter.
    return body + "\t" if text[len(body) :].lstrip(" ").startswith("\t") else body


def _is_among(delimiter: str, given: Sequence[str] | None) -> bool:
    own, *cores = (one.strip() or one.strip(" ") for one in (delimiter, *(given or ())))
    return given is None or own in cores  # A tab is no newline.
