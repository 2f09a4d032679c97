"""`segment`: the delimiters and examples of a few-shot prompt, by maximum likelihood."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import fsum
from os.path import commonprefix
from pathlib import Path

import pandas as pd

from iclprobe.trained_models.base.devices import usual_modes

from .delimiters import find
from .feasible import Objective, feasible_parses
from .language_model import LanguageModel
from .parses import RULE, Parse, Span, shortened
from .trimming import TOKEN

DEFAULT_LM = "openai-community/gpt2"
AMBIGUOUS = 3.0
"""A margin below this many nats an example gets a warning. A model's bias adds up over examples."""
_SET_APART = "if it is no example, put a blank line below it"
_INTO_A_FIELD = "into the frame; open all examples with the same field, and give that field a name"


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
        instruction="\n".join(filter(None, (best.instruction, best.aside))) or None,
        margin=margin,
        ambiguous=ambiguous,
        warnings=[*doubts, *islice(_misfits(best), 1), *_oddities(best)],
        ranking=pd.DataFrame(
            [(parse.lsep, parse.esep, len(parse.examples), score) for parse, score in ranked],
            columns=["lsep", "esep", "examples", "log_likelihood"],
        ),
    )


def rank(parses: Sequence[Parse], scores: Mapping[Span, float]) -> list[tuple[Parse, float]]:
    """Each pair's likeliest parse with the logarithm of equation 4, best first."""
    totals = [(parse, fsum(scores[span] for span in parse.spans)) for parse in parses]
    best: dict[tuple[str, str], tuple[Parse, float]] = {}
    for parse, total in sorted(totals, key=lambda scored: -scored[1]):
        best.setdefault((parse.lsep, parse.esep), (parse, total))
    return list(best.values())


def _repeating_names(inputs: Sequence[str]) -> list[str]:
    """The names that most of `inputs` repeat, whatever their numbers, case and punctuation."""
    words = (re.findall(r"[^\W\d]+", one) for one in inputs if not re.search("[:：]", one))
    counts = Counter(" ".join(own).casefold() for own in words if 0 < len(own) <= 3)
    names = [name for name, count in counts.items() if count > 1]
    is_most = 2 * sum(counts[name] for name in names) > len(inputs)
    return names if is_most and len({name.split()[0] for name in counts}) > 1 else []


def _oddities(parse: Parse) -> Iterator[str]:
    """What a reader should check, however clear the margin."""
    if parse.query is None:
        yield f"the prompt has no open query: it ends with a label, not with {parse.lsep!r}"
    elif not parse.is_open and not parse.lsep.isspace():
        yield f"the query {shortened(parse.query)!r} is not followed by {parse.lsep!r}"
    above = parse.instruction or ""
    if not RULE.search(above) and any(
        # A colon that ends a line only introduces what follows.
        above[stop : stop + 1] not in "\n" or parse.lsep.startswith("\n")
        for _, stop in find(above, parse.lsep.strip(" ") or "?").places
    ):
        yield (
            f"{shortened(above)!r} was read as an instruction, though it holds "
            f"{parse.lsep!r}; if it is an example, write it like the others"
        )
    if parse.aside:
        yield f"{shortened(parse.aside)!r}, above the query, was read as an instruction"
    inputs = [x for x, _ in parse.examples] + ([parse.query] if parse.query else [])
    if names := _repeating_names(inputs):
        yield (
            f"most inputs repeat a few names ({shortened(', '.join(names))}); if those are fields, "
            "give each example all of them, spelled alike, or name the label's with --lsep"
        )


def _misfits(parse: Parse) -> Iterator[str]:
    """Signs that the labels hold a part of the frame, or that one example is unlike the rest."""
    inputs, labels = [x for x, _ in parse.examples], [y or "" for _, y in parse.examples]
    *rest, last = labels or [""]
    lines, blanks = ([y for y in labels if re.search(gap, y)] for gap in ("\n", r"\n\s*\n"))
    runs_on = parse.instruction and last and labels == (lines if parse.esep == "\n" else blanks)
    is_named = any(re.search(r"\n\w+(?: \w+)?[:：]", y) for y in labels)
    if parse.straddles or runs_on or is_named or (rest and lines == [last]):
        yield f"the label {shortened(max(labels, key=len))!r} may run on {_INTO_A_FIELD}"
    if parse.lsep == "\n" and len({x.count("\n") for x in inputs}) > 1:
        yield "no delimiter marks the labels, so each was taken to be its example's last line"
    if not rest:
        if f"{parse.query}".count("\n") > 2 + "".join(inputs).count("\n"):
            yield "the query has many more lines than the one example, and may hold others"
        return
    if re.search(r"\W.*\w|\|", parse.tail) and (len({*labels}) > 1 or " " in parse.lsep):
        yield f"every label ends with {shortened(parse.tail)!r}; if none should, add it to --esep"
    end, others = TOKEN.findall(f"-{last}")[-1], parse.examples[:-1]
    if not parse.query and all(end in f"{x} {y}" and not f"{y}".endswith(end) for x, y in others):
        yield f"the prompt ends with {end!r}, which every example holds; it may be the --lsep"
    sizes = ([len(one.split()) for one in column] for column in (inputs, labels))
    is_a_list = parse.esep.isspace() and parse.lsep[0] != "\n" and not parse.instruction
    is_long = is_a_list and any(first > 2 * max(later) for first, *later in sizes)
    opener = commonprefix([*inputs[1:], parse.query or inputs[0]])  # noqa: RUF071
    if is_long or (re.search(r"[^\w ]", opener) and not inputs[0].startswith(opener[:4])):
        yield f"the first example is much longer than the others, or opens otherwise; {_SET_APART}"
    plain = [not re.search(r"[^\w \t,|]|\d", f"{x}{y}") for x, y in parse.examples]
    is_a_table = parse.esep == "\n" and parse.lsep in ",;|" + "\t" * (not all(plain))
    if is_a_table and plain[0] and parse.lsep not in (parse.instruction or "").split("\n")[-1]:
        yield f"the first example could name the columns of a table; {_SET_APART}"
