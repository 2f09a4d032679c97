"""The parses of a prompt among which the likelihood decides. This needs no model."""

import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Literal

from iclprobe.trained_models.base.errors import InputError, require_known

from . import delimiters
from .choosing import contenders
from .delimiters import Marks, checked, default_candidates, find, readings
from .frames import frames, label_delimiters
from .parses import Parse
from .splits import Split
from .tails import without_frame_in_labels

MAX_CHARACTERS = 50_000
Objective = Literal["form", "literal"]

_START_TOKEN = re.compile(r"\s*(<s>|<bos>|<[|｜][^<>\s]+[|｜]>|\[(?:CLS|BOS)\])")
_BEGUN_LABEL = re.compile(r"""(?:(?<=[\s:：=])["']|[“«「])\s*\Z""")
"""The other labels keep their quotation marks, so the query's is no part of the delimiter."""
_PHRASE = re.compile(r"\A[\n ]|\A[^\w<\[]+[^\W\d][\w ]*\Z")
"""A label delimiter that opens with a line break or space, or is signs and then words: `" is`."""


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
        commonest_own = [way.delimiter for way in own[:1]]
        return _literal_parses(text, commonest_own + labels, examples), []

    lseps = [way for one in labels for way in readings(text, one, labels if lsep else symbols)]
    eseps = [way for one in examples for way in readings(text, one, examples if esep else symbols)]
    lseps += _last_columns(text, lseps) + own
    if esep is None:
        eseps.append(delimiters.full_stops(text))
    pairs = [(a, b) for a, b in product(lseps, eseps) if lsep or _is_plausible(text, a, b)]
    if lsep is None and esep is None:
        pairs += [delimiters.last_lines(text, gap) for gap in ("\n\n\n", "\n\n")]
    plain = (Split(text, a, b) for a, b in pairs if a.delimiter != b.delimiter)
    parses, doubts = contenders(list(_framed_splits(text, lsep, esep)), plain)
    # A user's own example delimiter is taken as it is.
    return (parses if esep else _trimmed(parses)), doubts


def _literal_parses(text: str, lseps: Sequence[str], eseps: Sequence[str]) -> list[Parse]:
    marks = {one: find(text, one) for one in (*lseps, *eseps)}
    splits = (Split(text, marks[a], marks[b]) for a, b in product(lseps, eseps) if a != b)
    if parses := [parse for split in splits if (parse := split.literal())]:
        return parses
    raise InputError(
        "no pair of delimiters is feasible: each leaves two label delimiters in one example; "
        "name others with --lsep and --esep"
    )


def _last_columns(text: str, lseps: Sequence[Marks]) -> list[Marks]:
    """Any symbol may part the columns of a table, of which the last holds the labels."""
    columns = (delimiters.last_column(text, way) for way in lseps if not way.delimiter.isalpha())
    return [way for way in columns if way.places]


def _framed_splits(
    text: str, lsep: Sequence[str] | None, esep: Sequence[str] | None
) -> Iterator[Split]:
    for split in frames(text):
        if _is_among(split.lsep, lsep) and _is_among(split.esep, esep) and _varies(split):
            yield split


def _trimmed(parses: Sequence[Parse]) -> list[Parse]:
    """Without the frame in their labels. Of those that are then alike, the first is kept."""
    backwards = map(without_frame_in_labels, reversed(parses))
    distinct = {(parse.spans, parse.is_open): parse for parse in backwards}
    return list(reversed(distinct.values()))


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
    text = _BEGUN_LABEL.sub("", _without_start_token(text))
    body = text.rstrip()
    # A tab after the query may be its label delimiter.
    ends_with_a_tab = text[len(body) :].lstrip(" ").startswith("\t")
    return body + "\t" if ends_with_a_tab else body


def _without_start_token(text: str) -> str:
    """A token that recurs is the frame's, and so is the `<s>` of a prompt with one `</s>`."""
    token = _START_TOKEN.match(text)
    if token and text.count(token[1]) == 1 and text.count("</s>") != 1:
        return text[token.end() :]
    return text


def _is_plausible(text: str, lsep: Marks, esep: Marks) -> bool:
    """After a label on its own line, or in a phrase, the next example starts a new line."""
    is_phrase = _PHRASE.search(lsep.delimiter)
    return not is_phrase or all("\n" in text[start:stop] for start, stop in esep.places)


def _is_among(delimiter: str, given: Sequence[str] | None) -> bool:
    wanted = [given] if isinstance(given, str) else given
    return wanted is None or delimiter.strip() in {one.strip() for one in wanted}


def _varies(split: Split) -> bool:
    """Whether most inputs differ. If not, the frame has taken text that recurs for a field."""
    return len({chunk.parts[0] for chunk in split.chunks}) > max(1, len(split.chunks) / 2)
