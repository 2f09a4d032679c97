"""`segment`: the delimiters and examples of a few-shot prompt, by maximum likelihood."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import fsum
from pathlib import Path

import pandas as pd

from iclprobe.trained_models.base.devices import usual_modes

from .feasible import Objective, feasible_parses
from .language_model import LanguageModel
from .parses import Parse, Span
from .warnings import ambiguity, header_doubts, warnings_about

DEFAULT_LM = "openai-community/gpt2"
AMBIGUOUS = 3.0
"""A margin below this many nats an example gets a warning. A model's bias adds up over examples."""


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
    ranked = rank(parses, lm.log_likelihoods(spans, on_stage))
    return conclude(ranked, [*doubts, *header_doubts(ranked[0][0], lm)])


def conclude(ranked: Sequence[tuple[Parse, float]], doubts: Sequence[str] = ()) -> Segmentation:
    best = ranked[0][0]
    margin = ranked[0][1] - ranked[1][1] if len(ranked) > 1 else None
    ambiguous = margin is not None and margin < AMBIGUOUS * max(1, best.size)
    if margin is not None and ambiguous:
        doubts = [ambiguity(best, ranked[1][0], margin), *doubts]
    return Segmentation(
        lsep=best.lsep,
        esep=best.esep,
        examples=list(best.examples),
        query=best.query,
        instruction="\n".join(filter(None, (best.instruction, best.aside))) or None,
        margin=margin,
        ambiguous=ambiguous,
        warnings=[*doubts, *warnings_about(best)],
        ranking=pd.DataFrame(
            [(parse.lsep, parse.esep, len(parse.examples), score) for parse, score in ranked],
            columns=["lsep", "esep", "examples", "log_likelihood"],
        ),
    )


def rank(parses: Sequence[Parse], scores: Mapping[Span, float]) -> list[tuple[Parse, float]]:
    """Each pair's likeliest parse with the logarithm of equation 4, best first."""
    totals = [(parse, fsum(scores[span] for span in parse.spans)) for parse in parses]
    best: dict[tuple[str, str, int], tuple[Parse, float]] = {}
    for parse, total in sorted(totals, key=lambda scored: -scored[1]):
        best.setdefault((parse.lsep, parse.esep, parse.way), (parse, total))
    return list(best.values())
