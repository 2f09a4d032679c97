"""Few-shot prompts from word pairs, such as countries and their capitals."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch

from ...base.errors import InputError, require_count, require_known
from ...base.files import expanded
from ...base.seeds import stream
from .rows import Counterfactual, Prompts, Row, Text
from .word_pairs import Columns, read_pairs

MAX_SHOTS = 64
COUNTERFACTUALS = {
    "relabel": Counterfactual("keeps the inputs, and has each label repeat its input", -1),
    "shuffle": Counterfactual("keeps the inputs, and gives each another example's label", 0),
}
_USUAL = "{input}: {label}\n"
_TEMPLATE = re.compile(r"(.*)\{input\}(.+)\{label\}(.+)", re.DOTALL)


def few_shot_prompts(
    source: str | Path | pd.DataFrame,
    shots: int,
    relation: str | None,
    template: str | None,
    columns: Columns,
) -> Prompts:
    """Each pair is the query once, after examples that are drawn from the others."""
    require_count("shots", shots, 2, MAX_SHOTS)
    if not (frame := _TEMPLATE.fullmatch(_USUAL if template is None else template)):
        raise InputError(
            f"the template {template!r:.60} must have {{input}}, some text, {{label}} and some "
            r"more text, as in '{input}: {label}\n'"
        )
    read = read_pairs(
        source if isinstance(source, pd.DataFrame) else expanded(source), shots + 1, columns
    )
    name = read.source
    if relation is None and len(read.tasks) > 1:
        raise InputError(f"{name} has {', '.join(read.tasks)}; choose one with relation=")
    require_known("relation", relation := relation or next(iter(read.tasks)), read.tasks)
    pairs, generator, rows = read.tasks[relation], stream(0, "examples"), []
    for query, answer in (pair for pair in pairs if pair[0] != pair[1]):
        drawn = (pairs[at] for at in torch.randperm(len(pairs), generator=generator)[: shots + 1])
        inputs, labels = zip(*[pair for pair in drawn if pair[0] != query][:shots], strict=True)
        # The examples are in random order, so one step round is a shuffle that moves every label.
        labellings = labels, inputs, (*labels[1:], labels[0])
        versions = tuple(_written(frame.groups(), inputs, own, query) for own in labellings)
        # What ends a label tells "Mexico" from "Mexico City".
        rows.append(Row(repr(query), versions, (answer + frame[3],), (query + frame[3],)))
    if len(rows) < 2:
        raise InputError(f"{name}: the labels repeat their inputs; give pairs of two words")
    notes = [*read.notes]
    if same := [repr(word) for word, label in pairs if word == label]:
        notes.append(f"These are their own labels, and are never asked: {', '.join(same)}.")
    return Prompts(
        name, rows, COUNTERFACTUALS, shots=shots, notes=tuple(notes), reading=" ".join(read.notes)
    )


def _written(
    frame: Sequence[str], inputs: Sequence[str], labels: Sequence[str], query: str
) -> Text:
    (before, between, after), text = frame, Text("")
    for word, label in zip(inputs, labels, strict=True):
        text = text.then(before).then(word, "inputs").then(between).then(label, "labels")
        text = text.then(after)
    return text.then(before).then(query, "query").then(between)
