"""`segment`: the delimiters and examples of a few-shot prompt, by maximum likelihood."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import fsum
from pathlib import Path
from typing import Literal

import pandas as pd

from iclprobe.trained_models.base.devices import usual_modes
from iclprobe.trained_models.base.errors import InputError, require_known

from .delimiters import (
    Fields,
    Marks,
    checked,
    default_candidates,
    find,
    find_fields,
    full_stops,
    readings,
    repeating_names,
)
from .language_model import LanguageModel
from .parses import COLONS, Parse, Span, Split, shortened

DEFAULT_LM = "openai-community/gpt2"
MAX_CHARACTERS = 50_000
AMBIGUOUS = 3.0
"""A margin below this many nats an example gets a warning. A model's bias adds up over examples."""

Objective = Literal["form", "literal"]


@dataclass(frozen=True)
class Segmentation:
    lsep: str
    esep: str
    examples: list[tuple[str, str | None]]
    query: str | None
    instruction: str | None
    margin: float | None
    """Nats by which the best pair beats the next. None if no other is feasible."""
    ambiguous: bool
    warnings: list[str]
    ranking: pd.DataFrame = field(repr=False, compare=False)
    """The feasible pairs, best first: `lsep`, `esep`, `examples` and `log_likelihood`."""


@usual_modes()
def segment(
    prompt: str,
    lm: str | Path | LanguageModel = DEFAULT_LM,
    *,
    lsep: Sequence[str] | None = None,
    esep: Sequence[str] | None = None,
    objective: Objective = "form",
    device: str = "auto",
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Segmentation:
    """Find the label and example delimiters of `prompt`, and the examples between them.

    `lsep` and `esep` replace the default candidates. `form` ranks the pairs that cut the whole
    prompt into examples; `literal` ranks all those that Section 4 of the paper calls feasible.
    """
    parses, doubts = feasible_parses(prompt, lsep, esep, objective)
    if not isinstance(lm, LanguageModel):
        on_stage(f"Loading {lm}")
        lm = LanguageModel(lm, device)
    spans = (span for parse in parses for span in parse.spans)
    return conclude(rank(parses, lm.log_likelihoods(spans, on_stage)), doubts)


def conclude(ranked: Sequence[tuple[Parse, float]], doubts: Sequence[str] = ()) -> Segmentation:
    best = ranked[0][0]
    margin = ranked[0][1] - ranked[1][1] if len(ranked) > 1 else None
    ambiguous = margin is not None and margin < AMBIGUOUS * max(1, best.size)
    if margin is not None and ambiguous:
        rival = ranked[1][0]
        doubts = [
            f"the prompt is ambiguous: lsep {rival.lsep!r} with esep {rival.esep!r} is only "
            f"{margin:.1f} nats behind; use delimiters that the examples do not contain",
            *doubts,
        ]
    return Segmentation(
        lsep=best.lsep,
        esep=best.esep,
        examples=list(best.examples),
        query=best.query,
        instruction=best.instruction,
        margin=margin,
        ambiguous=ambiguous,
        warnings=[*doubts, *_oddities(best)],
        ranking=pd.DataFrame(
            [(parse.lsep, parse.esep, len(parse.examples), score) for parse, score in ranked],
            columns=["lsep", "esep", "examples", "log_likelihood"],
        ),
    )


def feasible_parses(
    prompt: str,
    lsep: Sequence[str] | None = None,
    esep: Sequence[str] | None = None,
    objective: Objective = "form",
) -> tuple[list[Parse], list[str]]:
    """The parses among which the likelihood decides, and warnings. This needs no model."""
    require_known("objective", objective, ("form", "literal"))
    text = _tidied(prompt)
    fields = find_fields(text)
    labels, examples = default_candidates(text, fields.lsep if fields else None)
    symbols = [*labels, *examples]
    labels = labels if lsep is None else checked(lsep, "lsep")
    examples = examples if esep is None else checked(esep, "esep")
    if objective == "literal":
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
        eseps.append(full_stops(text))
    ways = [(a, b) for a, b in product(lseps, eseps) if lsep or _is_plausible(text, a, b)]
    if fields and fields.esep.places and "\n" in examples:
        ways += [(a, fields.esep) for a in lseps if a.delimiter.strip() == fields.lsep.strip()]
    return _in_form((Split(text, a, b) for a, b in ways if a.delimiter != b.delimiter), fields)


def rank(parses: Sequence[Parse], scores: Mapping[Span, float]) -> list[tuple[Parse, float]]:
    """Each pair's likeliest parse with the logarithm of equation 4, best first."""
    totals = [(parse, fsum(scores[span] for span in parse.spans)) for parse in parses]
    best: dict[tuple[str, str], tuple[Parse, float]] = {}
    for parse, total in sorted(totals, key=lambda scored: -scored[1]):
        best.setdefault((parse.lsep, parse.esep), (parse, total))
    return list(best.values())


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
    body = text.rstrip()
    # A tab after the query may be its label delimiter.
    return body + "\t" * text[len(body) :].lstrip(" ").startswith("\t")


def _is_plausible(text: str, lsep: Marks, esep: Marks) -> bool:
    """Where labels have a line of their own, the next example does not start on it."""
    breaks = ("\n" in text[start:stop] for start, stop in esep.places)
    return not lsep.delimiter.startswith("\n") or all(breaks)


def _in_form(splits: Iterator[Split], fields: Fields | None) -> tuple[list[Parse], list[str]]:
    distinct: dict[object, Parse] = {}
    nearest: Split | None = None
    for split in splits:
        if parse := split.in_form():
            distinct.setdefault((parse.spans, parse.is_open), parse)
        elif 0 < len(split.faults) <= split.fitting and split.fitting >= 2:
            nearest = max(nearest or split, split, key=lambda s: s.fitting - len(s.faults))
    parses = list(distinct.values())
    doubts = [fields.fault] if fields and fields.fault else []
    if not parses:
        cause = nearest.describe_fault() if nearest else "none cuts it into two or more examples"
        raise InputError(
            f"no pair of delimiters fits the prompt: {'; '.join([*doubts, cause])}; "
            "mend the prompt, or name its delimiters with --lsep and --esep"
        )
    if fields and fields.are_certain and fields.lsep in {parse.lsep for parse in parses}:
        by_colon = max((parse.size for parse in parses if parse.lsep in COLONS), default=0)
        # Or the names would be read as inputs, or as part of each label.
        parses, nearest = [parse for parse in parses if parse.lsep not in (*COLONS, "\n")], None
        if by_colon > fields.lines and any(parse.instruction for parse in parses):
            doubts.append(
                "the lines above the first field were read as an instruction, though they have "
                "the form of examples; if they are examples, pass --lsep ':'"
            )
    # A pair that fits by accident leaves examples together in a span, where the model learns
    # their format in context. That would make it likelier than the right pair.
    most = max(parse.size for parse in parses)
    parses = [parse for parse in parses if 2 * parse.size > most]
    if nearest and nearest.fitting >= 1.5 * most:
        doubts.append(nearest.describe_fault())
    return [parse for parse in parses if parse.is_open] or parses, doubts


def _oddities(parse: Parse) -> Iterator[str]:
    """What a reader should check, however clear the margin."""
    if parse.query is None:
        yield f"the prompt has no open query: it ends with a label, not with {parse.lsep!r}"
    elif not parse.is_open and not parse.lsep.isspace():
        yield f"the query {shortened(parse.query)!r} is not followed by {parse.lsep!r}"
    if (above := parse.instruction) and any(
        # A colon that ends a line only introduces what follows.
        above[stop : stop + 1] not in "\n" or parse.lsep.startswith("\n")
        for _, stop in find(above, parse.lsep).places
    ):
        yield (
            f"{shortened(above)!r} was read as an instruction, though it holds "
            f"{parse.lsep!r}; if it is an example, write it like the others"
        )
    inputs = [x for x, _ in parse.examples] + ([parse.query] if parse.query else [])
    if names := repeating_names(inputs):
        yield (
            f"most inputs repeat a few names ({shortened(', '.join(names))}); if those are fields, "
            "give each example all of them, spelled alike, or name the label's with --lsep"
        )
    words = [[len((part or "").split()) for part in example] for example in parse.examples]
    if not parse.instruction and parse.esep.isspace() and len(words) > 1:
        first, others = words[0], [max(column) for column in zip(*words[1:], strict=True)]
        if any(own >= 2 * usual + 1 for own, usual in zip(first, others, strict=True)):
            yield (
                "the first example is much longer than the others; if it is an instruction, "
                f"write it without {parse.lsep!r}"
            )
