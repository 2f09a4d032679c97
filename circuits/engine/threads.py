"""Spreading many small jobs over torch's CPU threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

import torch

Job = TypeVar("Job")
Answer = TypeVar("Answer")

# A job spends about a fifth of its time holding the interpreter, so more would only queue.
_MAX_WORKERS = 4


def spread(
    do: Callable[[Job], Answer], jobs: Iterable[Job], device: torch.device, least: int = 1
) -> list[Answer]:
    """`map`, on no more threads than torch is set to use, each of which gets `least` jobs or more.

    Torch's own threads meet after every operation, which is costly when operations are short or
    the cores are shared. Here each takes whole jobs instead.
    """
    threads, rest = torch.get_num_threads(), iter(jobs)
    first = list(islice(rest, least * _MAX_WORKERS))
    workers = min(threads, len(first) // least)
    if device.type != "cpu" or workers < 2:
        return list(map(do, chain(first, rest)))
    settings = threads // workers, torch.is_grad_enabled()
    pool = ThreadPoolExecutor(workers, initializer=_set_up, initargs=settings)
    try:
        torch.set_num_threads(1)  # Making the jobs must not leave threads spinning beside them.
        return list(pool.map(do, chain(first, rest)))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _set_up(threads: int, has_gradients: bool) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(has_gradients)
