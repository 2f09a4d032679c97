"""Which of a language model's tokens stand for a task's symbols."""

import warnings
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from ..base.errors import InputError
from ..base.seeds import stream
from ..tasks.prompts.grid import lay_out
from ..tasks.prompts.rows import PromptFileWarning, Prompts
from ..tasks.prompts.task import PromptTask
from ..tasks.tokens import START, TokenTask


def token_ids(task: TokenTask, tokenizer: Any, size: int) -> Int[Tensor, " symbol"]:
    """Symbols with no text get tokens drawn evenly from the rest, the same ones in every run."""
    tokenizer = _working(tokenizer)
    named = {word: _token(word, tokenizer) for word in task.words if word and word != START}
    if len(set(named.values())) < len(named):
        raise InputError(f"the tokenizer cannot tell the words of {task.name} apart")
    named[START] = _start_token(tokenizer, size) or 0
    taken = {named[word] for word in task.words if word}
    if tokenizer is not None:
        size, taken = min(size, len(tokenizer)), taken | set(tokenizer.all_special_ids)
    order = torch.randperm(size, generator=stream(0, "vocabulary")).tolist()
    free = [token for token in order if token not in taken]
    if len(free) < (needed := task.words.count(None)):
        raise InputError(
            f"{task.name} draws on {needed:,} tokens, and the model has {len(free):,} to spare; "
            "lower the task's vocabulary"
        )
    drawn = iter(free)
    return torch.tensor([next(drawn) if word is None else named[word] for word in task.words])


def tokenised(prompts: Prompts, tokenizer: Any, size: int) -> PromptTask:
    if (tokenizer := _working(tokenizer)) is None:
        raise InputError(
            f"{prompts.source} holds text, and the model has no tokenizer; give it one"
        )
    if (start := _start_token(tokenizer, size)) is None:
        raise InputError(
            "a start token is put before each prompt, and the model's tokenizer has none; "
            "set its bos_token"
        )
    grid = lay_out(prompts, tokenizer, start, size)
    if notes := [note for note in grid.notes if not prompts.reading.startswith(note)]:
        warnings.warn(f"{prompts.source}: {' '.join(notes)}", PromptFileWarning, stacklevel=1)
    return PromptTask.on(grid, size)


def _working(tokenizer: Any) -> Any:
    """None for the empty one that a bridge holds when its folder had none."""
    is_empty = tokenizer is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder)
    return None if is_empty else tokenizer


def _start_token(tokenizer: Any, size: int) -> int | None:
    """A bridge may give a tokenizer a start token that the model does not have."""
    firsts = (getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos"))
    return next((token for token in firsts if token is not None and token < size), None)


def _token(word: str, tokenizer: Any) -> int:
    if tokenizer is None:
        raise InputError(
            "the task is written in words, and the model has no tokenizer; give it one"
        )
    # After other text, since a tokenizer may treat the start of a string apart.
    lead, both = (tokenizer.encode(text, add_special_tokens=False) for text in ("a", f"a{word}"))
    if both[:-1] != lead or tokenizer.decode(both[-1:]).strip() != word.strip():
        raise InputError(f"the task needs {word!r} to be one token, and this model's is not")
    return both[-1]
