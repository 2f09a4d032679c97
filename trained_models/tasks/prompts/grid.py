"""Prompts as tokens, lined up so that a position means the same in a prompt and its counterfactual.

The start token comes first and the last token last. What a short prompt lacks is padding: after
the start token, and in front of a span that is longer in another version of its row.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ...base.errors import InputError
from ..base import MAX_TOKENS
from .rows import AUTOMATIC_SETS, Prompts, Row, Text, refuse

_MAX_CELLS = 20_000_000


class Cell(NamedTuple):
    token: int
    span: tuple[int, str] | None = None
    """Which of the prompt's spans it is in, and that span's name."""
    is_padding: bool = False


class _Fault(Exception):
    """Of one row. Rows with the same fault are named together."""


@dataclass(frozen=True, eq=False)
class Grid:
    prompts: Prompts
    tokenizer: Any
    ids: Int[Tensor, " symbol"]
    """The tokens that occur. `symbols` are indices into them."""
    symbols: Int[Tensor, "version row pos"]
    padding: Bool[Tensor, "version row pos"]
    masks: Mapping[str, Bool[Tensor, "version row pos"]]
    answers: Int[Tensor, "row answer"]
    signs: Float[Tensor, "row answer"]
    """The answers' weights in the logit difference. Each side's sum to 1 in size."""
    long_answers: int
    """How many rows have an answer of several tokens."""

    @cached_property
    def notes(self) -> list[str]:
        """What a reader should know of how the file was read, and of its tokens."""
        uneven = int((self.padding != self.padding[0]).any(dim=0).any(dim=-1).sum())
        ends = torch.stack([mask & ~mask.roll(-1, dims=-1) for mask in self.masks.values()])
        ends = ends[[name not in AUTOMATIC_SETS for name in self.masks]]
        is_elsewhere = (
            (ends != ends[:, :1]).any(dim=-1) & ends.any(dim=-1) & ends[:, :1].any(dim=-1)
        )
        moved = int(is_elsewhere.flatten(0, 1).any(dim=0).sum())
        cases = {
            "The answers are token ids, and for this model the first are "
            f"{' and '.join(map(repr, self.spelt_ids[:2]))}.": self.spelt_ids,
            f"In {self.long_answers:,} of the rows an answer has several tokens. The first token "
            "at which the answers differ is scored, after any that they share.": self.long_answers,
            f"In {uneven:,} of the rows the versions differ in length. Their spans are lined up at "
            "the ends: a patch cannot bring in a longer one's extra tokens, and after it also "
            "carries the shift in position.": uneven,
            f"In {moved:,} of the rows a span is at another place in the counterfactual. A patch "
            "takes what stands at the prompt's place.": moved,
        }
        return [*self.prompts.notes, *(text for text, holds in cases.items() if holds)]

    @cached_property
    def spelt_ids(self) -> list[str]:
        """What this tokenizer makes of the answers that were given as ids."""
        given = (one for row in self.prompts.rows for one in (*row.answers, *row.wrong))
        return [self.spell(one) for one in dict.fromkeys(given) if isinstance(one, int)]

    def spell(self, token: int) -> str:
        """After another token, as some tokenizers drop the space that opens a text."""
        lead = self.tokenizer.encode("a", add_special_tokens=False)
        both = self.tokenizer.decode([*lead, token], clean_up_tokenization_spaces=False)
        return both.removeprefix(self.tokenizer.decode(lead))


def lay_out(prompts: Prompts, tokenizer: Any, start: int, vocabulary: int) -> Grid:
    lined, contrasts, long_answers, faults = [], [], 0, defaultdict(list)
    for row in prompts.rows:
        try:
            versions = [_cells(text, tokenizer, start) for text in row.versions]
            shared, contrast, spelt = _contrast(row, tokenizer, vocabulary)
            lined.append([[*own, *map(Cell, shared)] for own in _aligned(versions)])
            if len(lined[-1][0]) >= MAX_TOKENS:
                raise _Fault(f"the prompt is past the limit of {MAX_TOKENS:,} tokens; shorten it")
        except _Fault as fault:
            faults[str(fault)].append(row)
            continue
        contrasts.append(contrast)
        ending = _shared([own[::-1] for own in spelt]) if prompts.shots else []  # The template's.
        long_answers += max(map(len, spelt)) > 1 + max(len(ending), bool(prompts.shots))
    for message, rows in faults.items():
        refuse(prompts.source, rows, message)

    length = max(len(versions[0]) for versions in lined)
    if length * len(lined) > _MAX_CELLS:
        raise InputError(
            f"{prompts.source} has {len(lined):,} rows of up to {length:,} tokens, past the limit "
            f"of {_MAX_CELLS:,} in all; keep fewer rows"
        )
    cells = [
        [[Cell(start), *_padded(own, length)] for own in version]
        for version in zip(*lined, strict=True)
    ]

    def of(value: Any) -> Tensor:
        return torch.tensor([[[*map(value, row)] for row in version] for version in cells])

    tokens, padding = of(lambda cell: cell.token), of(lambda cell: cell.is_padding)
    names = {cell.span[1]: None for rows in cells for row in rows for cell in row if cell.span}
    number = of(lambda cell: [*names].index(cell.span[1]) if cell.span else -1)
    spans = {name: number == index for index, name in enumerate(names)}
    index = (~padding).cumsum(dim=-1) - 2  # Among the prompt's own tokens, after the start.
    spans |= {name: index == at for name, at in prompts.token_spans.items()}
    widest = max(map(len, contrasts))
    answers, signs = torch.tensor(
        [[*own.items(), *[(0, 0)] * (widest - len(own))] for own in contrasts], dtype=torch.float64
    ).unbind(dim=-1)
    ids, symbols = tokens.unique(return_inverse=True)
    masks = {name: mask & ~padding for name, mask in _token_sets(tokens, spans).items()}
    return Grid(
        prompts, tokenizer, ids, symbols, padding, masks, answers.long(), signs, long_answers
    )


def _cells(text: Text, tokenizer: Any, start: int) -> list[Cell]:
    """A token belongs to a span if it holds any of its characters, or the space before it."""
    if text.spans and not tokenizer.is_fast:
        raise _Fault("spans need a fast tokenizer, and this model's is not; leave out the marks")
    found = tokenizer(text.text, add_special_tokens=False, return_offsets_mapping=bool(text.spans))
    cells = [Cell(token) for token in found["input_ids"]]
    for number, span in enumerate(text.spans):
        extents = enumerate(found["offset_mapping"])
        first = span.start - text.text[: span.start].endswith(" ")
        inside = [at for at, (low, high) in extents if low < span.stop and first < high]
        if not inside or any(cells[at].span for at in inside):
            raise _Fault("a span is empty, or shares a token with the next; mark whole words")
        for at in inside:
            cells[at] = Cell(cells[at].token, (number, span.name))
    if not (cells := cells[bool(cells) and cells[0].token == start :]):
        raise _Fault("a prompt has no tokens; fill it, or delete the row")
    return cells


def _aligned(versions: Sequence[list[Cell]]) -> list[list[Cell]]:
    """Spans are lined up at their ends. The text between them must be equally long."""
    prompt, *others = versions
    if all(len(own) == len(prompt) and not any(cell.span for cell in own) for own in others):
        return [
            [Cell(a.token, b.span) for a, b in zip(own, prompt, strict=True)] for own in versions
        ]
    runs = [[list(run) for _, run in groupby(own, lambda cell: cell.span)] for own in versions]
    outlines = {tuple(0 if run[0].span else len(run) for run in own) for own in runs}
    if len(outlines) == 1:
        widths = [max(map(len, alike)) for alike in zip(*runs, strict=True)]
        return [
            [cell for run, width in zip(own, widths, strict=True) for cell in _padded(run, width)]
            for own in runs
        ]
    if len(set(map(len, versions))) == 1:
        return list(versions)
    raise _Fault(
        "the prompt and its counterfactual have different numbers of tokens outside any span; in "
        "both, mark the words that differ, as in {{subject:New York}}, or change them"
    )


def _padded(cells: list[Cell], length: int) -> list[Cell]:
    return [cells[0]._replace(is_padding=True)] * (length - len(cells)) + cells


def _contrast(
    row: Row, tokenizer: Any, vocabulary: int
) -> tuple[list[int], dict[int, float], list[list[int]]]:
    """The tokens with which all the answers begin, the weight of each one's next, and them all."""

    def encoded(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    def tokens(answer: str | int) -> list[int]:
        if isinstance(answer, int):
            return [answer]
        # A tokenizer may treat the start of a string apart, or merge across the join.
        for lead in (row.versions[0].text, "\n"):
            before, joined = encoded(lead), encoded(lead + answer)
            if joined[: len(before)] == before:
                return joined[len(before) :]
        return encoded(answer)

    sides = [[*map(tokens, answers)] for answers in (row.answers, row.wrong)]
    every = [*sides[0], *sides[1]]
    shared = _shared(every)
    right, wrong = ({own[len(shared)] for own in side if own != shared} for side in sides)
    if shared in every or right & wrong:
        raise _Fault("no token tells the answers apart; neither may be the start of the other")
    if tokenizer.unk_token_id != tokenizer.eos_token_id and tokenizer.unk_token_id in right | wrong:
        raise _Fault("the tokenizer has no token for an answer; change it")
    if not all(0 <= token < vocabulary for token in right | wrong):
        raise _Fault(f"the model's tokens end at {vocabulary - 1:,}; give the answers as text")
    weights = dict.fromkeys(right, 1 / len(right)) | dict.fromkeys(wrong, -1 / len(wrong))
    return shared, weights, every


def _shared(answers: Sequence[list[int]]) -> list[int]:
    steps = zip(*answers, strict=False)
    return [step[0] for step in takewhile(lambda step: len(set(step)) == 1, steps)]


def _token_sets(tokens: Tensor, spans: Mapping[str, Tensor]) -> dict[str, Tensor]:
    position = torch.arange(tokens.shape[-1]).expand_as(tokens)
    last, changed = position == position.max(), (tokens != tokens[0]).any(dim=0).expand_as(tokens)
    named = torch.stack([changed, last, *spans.values()]).any(dim=0)
    between = (changed.cumsum(dim=-1) > 0) & ~named
    return {"start": position == 0, **spans, "changed": changed, "between": between, "last": last}
