"""Text prompts whose labels hold a third delimiter, segmented with and without a model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
import torch

from iclprobe.probes.segment.feasible import feasible_parses
from iclprobe.probes.segment.language_model import LanguageModel
from iclprobe.probes.segment.parses import Parse
from iclprobe.probes.segment.prompts import DEFAULT_LM, conclude, rank
from iclprobe.trained_models.base.seeds import one_of, stream, uniform
from iclprobe.trained_models.tasks.prompts.word_pairs import read_pairs

from ...replicate import stored
from ...replicate.experiment import Setup
from . import FACTS
from .delimiters import spaced, written

PROMPTS, EXAMPLES = 200, (1, 2, 3, 4, 6, 8)
LSEPS, ESEPS = ("=>", "->", "=", ":", "is"), ("\n", ";", ",", "|", "/", "but")
EVERY, MOST = "a decoy in every label", "a decoy in 3 labels of 4"
ARBITRARY = "an arbitrary decoy in every label"


def by_counting(parses: Sequence[Parse], generator: torch.Generator) -> Parse:
    """The baseline: of the pairs that fit, one whose delimiters are the most frequent."""
    most = max(parse.size for parse in parses)
    return one_of([parse for parse in parses if parse.size == most], generator)


def prompts(seed: int) -> Iterator[tuple[str, int, int, str, tuple[str, str]]]:
    """Each prompt at each length, with its true pair. A longer one extends a shorter one."""
    tasks = read_pairs(FACTS / "decoys.csv").tasks
    for number in range(PROMPTS):
        generator = stream(seed, "ambiguous", number)
        decoy = one_of(list(tasks), generator)
        lsep = one_of([one for one in LSEPS if one != decoy], generator)
        esep = one_of([one for one in ESEPS if one != decoy], generator)
        drawn = [tasks[decoy][i] for i in torch.randperm(len(tasks[decoy]), generator=generator)]
        draws = uniform(generator, len(drawn)).tolist()
        # Drawn as the true delimiter is, so that only the words can tell them apart.
        arbitrary = spaced(one_of([one for one in ESEPS[1:] if one != esep], generator))
        labels = [[part.strip() for part in y.split(decoy)] for _, y in drawn]
        kinds = {
            EVERY: [y for _, y in drawn],
            MOST: [
                y if draw < 0.75 else parts[0]
                for (_, y), parts, draw in zip(drawn, labels, draws, strict=True)
            ],
            ARBITRARY: [arbitrary.join(parts) for parts in labels],
        }
        for kind, own in kinds.items():
            pairs = [(x, y) for (x, _), y in zip(drawn, own, strict=True)]
            for examples in EXAMPLES:
                text, places = written(pairs[: examples + 1], lsep, esep)
                yield kind, number, examples, text[: places[-1][0]], (lsep, esep)


def remake(setup: Setup, folder: Path | None = None) -> stored.StoredTables:
    name = DEFAULT_LM if setup.lm is None else setup.lm
    setup.announce(f"Loading {name}")
    lm = LanguageModel(name, setup.device)
    cases = list(prompts(setup.seed))
    parses = [feasible_parses(text)[0] for *_, text, _ in cases]
    spans = (span for own in parses for parse in own for span in parse.spans)
    scores = lm.log_likelihoods(spans, setup.announce)
    rows, ties = [], stream(setup.seed, "ties")
    for (*case, _, pair), own in zip(cases, parses, strict=True):
        found, counted = conclude(rank(own, scores)), by_counting(own, ties)
        right = [(one.lsep, one.esep) == pair for one in (found, counted)]
        rows.append((*case, *map(int, (*right, found.ambiguous))))
    columns = ["prompts", "prompt", "examples", "likelihood", "counting", "warned"]
    table = pd.DataFrame(rows, columns=columns)
    return stored.language_results({"trials": table}, lm, PROMPTS, setup.seed)
