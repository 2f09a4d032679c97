"""Spreading many small jobs over torch's CPU threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Job = TypeVar("Job")
Result = TypeVar("Result")

# A job spends about a fifth of its time holding the interpreter, so more would only queue.
_MAX_WORKERS = 4


def spread(
    function: Callable[[Job], Result], jobs: Sequence[Job], device: torch.device
) -> list[Result]:
    """`function` of each job, in order, on no more threads than torch is set to use.

    Torch's own threads meet after every operation, which is costly when operations are short or
    the cores are shared. Here each takes whole jobs instead.
    """
    threads = torch.get_num_threads()
    workers = min(threads, _MAX_WORKERS, len(jobs) // 2)
    if device.type != "cpu" or workers < 2:
        return [function(job) for job in jobs]
    share = (threads // workers,)
    try:
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=share) as pool:
            return list(pool.map(function, jobs))
    finally:
        torch.set_num_threads(threads)  # The workers' calls also set the default for new threads.
