"""The parses of a prompt among which the likelihood decides. This needs no model."""

import re
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Literal

from iclprobe.trained_models.base.errors import InputError, require_known

from . import delimiters
from .delimiters import Marks, checked, default_candidates, find, readings
from .frames import frames, label_delimiters
from .parses import COLONS, Parse, Split
from .trimming import closed

MAX_CHARACTERS = 50_000
Objective = Literal["form", "literal"]

_START_TOKEN = re.compile(r"\s*(<s>|<bos>|<[|｜][^<>\s]+[|｜]>|\[(?:CLS|BOS)\])")
_BEGUN_LABEL = re.compile(r"""(?:(?<=[\s:：=])["']|[“«「])\s*\Z""")
"""The other labels keep their quotation marks, so the query's is no part of the delimiter."""
_NAME = re.compile(r"[^\W\d].*\W")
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
    symbols = default_candidates(text)
    own = [way for way in label_delimiters(text) if lsep is None and way.delimiter not in symbols]
    labels = symbols if lsep is None else checked(lsep, "lsep")
    examples = ["\n\n", *symbols] if esep is None else checked(esep, "esep")
    if objective == "literal":
        labels = [way.delimiter for way in own[:1]] + labels
        marks = {one: find(text, one) for one in (*labels, *examples)}
        pairs = ((a, b) for a, b in product(labels, examples) if a != b)
        if found := [p for a, b in pairs if (p := Split(text, marks[a], marks[b]).literal())]:
            return found, []
        raise InputError(
            "no pair of delimiters is feasible: each leaves two label delimiters in one example; "
            "name others with --lsep and --esep"
        )
    lseps = [way for one in labels for way in readings(text, one, labels if lsep else symbols)]
    eseps = [way for one in examples for way in readings(text, one, examples if esep else symbols)]
    if esep is None:
        eseps.append(delimiters.full_stops(text))
    columns = (delimiters.last_column(text, way) for way in lseps if not way.delimiter.isalpha())
    lseps += [way for way in columns if way.places] + own
    ways = [(a, b) for a, b in product(lseps, eseps) if lsep or _is_plausible(text, a, b)]
    ways += [delimiters.last_lines(text, "\n" * size) for size in (3, 2) if not (lsep or esep)]
    plain = (Split(text, a, b) for a, b in ways if a.delimiter != b.delimiter)
    framed = (
        split
        for split in frames(text)
        if _is_among(split.lsep, lsep) and _is_among(split.esep, esep) and _varies(split)
    )
    parses, doubts = _in_form(list(framed), plain)
    trimmed = {(one.spans, one.is_open): one for one in map(closed, reversed(parses))}
    return parses if esep else [*trimmed.values()][::-1], doubts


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
    if not text.strip():
        raise InputError("the prompt is empty; give a few examples, such as 'hot -> cold'")
    if (token := _START_TOKEN.match(text)) and text.count(token[1]) == 1 != text.count("</s>"):
        text = text[token.end() :]
    text = _BEGUN_LABEL.sub("", text)
    body = text.rstrip()
    # A tab after the query may be its label delimiter.
    return body + "\t" * text[len(body) :].lstrip(" ").startswith("\t")


def _is_plausible(text: str, lsep: Marks, esep: Marks) -> bool:
    """After a label on its own line, or in a phrase, the next example starts a new line."""
    is_phrase = re.search(r"\A[\n ]|\A[^\w<\[]+[^\W\d][\w ]*\Z", lsep.delimiter)
    return not is_phrase or all("\n" in text[start:stop] for start, stop in esep.places)


def _is_among(delimiter: str, given: Sequence[str] | None) -> bool:
    wanted = [given] if isinstance(given, str) else given
    return wanted is None or delimiter.strip() in {one.strip() for one in wanted}


def _varies(split: Split) -> bool:
    """Or the frame has taken a name, or a pair that comes again, for a field."""
    return len({chunk.parts[0] for chunk in split.chunks}) > max(1, len(split.chunks) / 2)


def _in_form(framed: list[Split], plain: Iterable[Split]) -> tuple[list[Parse], list[str]]:
    """A frame with an opener explains more of a prompt than a pair of delimiters can."""
    parses, nearest = _fitting(plain)
    for parse in filter(None, (split.in_form() for split in framed)):
        if any(_is_plainer(own, parse) for own in parses):
            continue
        colons = (own.lsep for own in parses if own.lsep in COLONS and not own.instruction)
        return [parse], [_LINES_ABOVE] * any(one in (parse.instruction or "") for one in colons)
    _, broken = _fitting(split for split in framed if _NAME.search(split.lsep))
    doubts = [f"the prompt seems to have fields: {broken.describe_fault()}"] if broken else []
    if not parses:
        cause = nearest.describe_fault() if nearest else "none cuts it into two or more examples"
        raise InputError(
            f"no pair of delimiters fits the prompt: {doubts[0] if doubts else cause}; "
            "mend the prompt, or name its delimiters with --lsep and --esep"
        )
    # A pair that fits by accident leaves examples together in a span, where the model learns
    # their format in context. That would make it likelier than the right pair.
    most = max(parse.size for parse in parses)
    parses = [parse for parse in parses if 2 * parse.size > most]
    names = [p.lsep for p in parses if p.is_open and _NAME.search(p.lsep)]
    doubts = [] if names and broken and most > broken.fitting else doubts
    if nearest and nearest.fitting >= 1.5 * most and nearest.lsep not in "".join(names):
        doubts.append(nearest.describe_fault())
    parses = [parse for parse in parses if parse.is_open] or parses
    return [one for one in parses if not any(_takes_in(other, one) for other in parses)], doubts


def _is_plainer(pair: Parse, frame: Parse) -> bool:
    """Whether the frame may be an accident: the pair is more like equation 1 than it is."""
    if pair.is_open > frame.is_open or frame.esep == " ":
        return True
    if frame.lsep == "\n":  # A pair that only cuts at the frame's opener must find more than it.
        runs_on = all(re.search(r"\n\s*\n", f"{y}") for _, y in frame.examples)
        found = len(frame.examples) + bool(frame.query)
        is_opener = any(pair.lsep.strip() in x.partition("\n")[0] for x, _ in frame.examples)
        is_opener &= pair.lsep[0] != "\n" or pair.esep == "\n" != frame.esep
        return pair.size >= found + is_opener or (runs_on and pair.lsep == "\n")
    leaves_less = pair.is_open and bool(frame.instruction) and not pair.instruction
    if leaves_less and pair.size > frame.size and not re.fullmatch(".*[:：]", pair.lsep):
        return True
    # An opener may be the second field's name, as `A.` is in a question with options.
    opens_late = bool(frame.instruction) and not frame.aside and frame.esep == "\n" != pair.esep
    return pair.lsep == frame.lsep and pair.size + opens_late > frame.size


def _takes_in(whole: Parse, part: Parse) -> bool:
    """Whether `part` passes off examples as its instruction, or cuts at a piece of a name."""
    if (whole.lsep, whole.esep) == (part.lsep, part.esep):
        return whole.size > part.size and part.lsep in (part.instruction or "")
    if whole.lsep.startswith("\n"):
        is_piece = part.lsep in whole.lsep
    else:  # Within a line, what stands beside an open delimiter belongs to the field.
        is_piece = whole.is_open and whole.lsep in part.lsep and "\n" not in part.lsep
    return is_piece and part.lsep != whole.lsep and whole.size >= part.size


def _fitting(splits: Iterable[Split]) -> tuple[list[Parse], Split | None]:
    """The different parses, and of the splits that give none, the one that nearly does."""
    distinct: dict[object, Parse] = {}
    nearest: Split | None = None
    for split in splits:
        if (parse := split.in_form()) and (parse.is_open or not parse.straddles):
            distinct.setdefault((parse.spans, parse.is_open), parse)
        elif 0 < len(split.faults) <= split.fitting and split.fitting >= 2:
            nearest = max(nearest or split, split, key=lambda s: s.fitting - len(s.faults))
    return list(distinct.values()), nearest
