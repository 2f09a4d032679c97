"""Spreading many small jobs over torch's CPU threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

import torch

Job = TypeVar("Job")

# A job spends about a fifth of its time holding the interpreter, so more would only queue.
_MAX_WORKERS = 4


def spread(do: Callable[[Job], None], jobs: Iterable[Job], device: torch.device) -> None:
    """Do each job, on no more threads than torch is set to use.

    Torch's own threads meet after every operation, which is costly when operations are short or
    the cores are shared. Here each takes whole jobs instead.
    """
    threads, rest = torch.get_num_threads(), iter(jobs)
    first = list(islice(rest, 2 * _MAX_WORKERS))
    workers = min(threads, len(first) // 2)
    if device.type != "cpu" or workers < 2:
        for job in chain(first, rest):
            do(job)
        return
    share = (threads // workers,)
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=share)
    try:
        torch.set_num_threads(1)  # Making the jobs must not leave threads spinning beside them.
        list(pool.map(do, chain(first, rest)))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
