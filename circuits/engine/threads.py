"""Spreading many small jobs over torch's CPU threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice
from threading import Event, Lock, local
from typing import TypeVar

import torch

Job = TypeVar("Job")
Answer = TypeVar("Answer")

# A job spends about a fifth of its time holding the interpreter, so more would only queue.
_MAX_WORKERS = 4
_thread = local()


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
    with _pool(workers, threads // workers) as pool:
        list(pool.map(do, chain(first, rest)))


def in_turns(do: Callable[[Job], Answer], jobs: Sequence[Job]) -> list[Answer]:
    """`map`, by threads of which only one runs at a time, except for what is `out_of_turn`.

    So the jobs may call a user's functions, which need not be safe in threads. Jobs that are too
    few for the threads are done here, where each can `spread` its own.
    """
    workers = min(torch.get_num_threads(), _MAX_WORKERS)
    if not 2 <= workers <= len(jobs):
        return list(map(do, jobs))
    turn, ended, has_gradients = Lock(), Event(), torch.is_grad_enabled()

    def in_turn(job: Job) -> Answer:
        _thread.turns = turn, ended
        with turn, torch.set_grad_enabled(has_gradients):
            return do(job)

    with _pool(workers, 1) as pool:
        try:
            return list(pool.map(in_turn, jobs))
        finally:
            ended.set()


@contextmanager
def out_of_turn() -> Iterator[None]:
    """Lets other jobs run meanwhile. After an error or Ctrl-C, a job stops here."""
    if not hasattr(_thread, "turns"):
        yield
        return
    turn, ended = _thread.turns
    if ended.is_set():
        raise CancelledError
    turn.release()
    try:
        yield
    finally:
        turn.acquire()


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    usual = torch.get_num_threads()
    try:
        torch.set_num_threads(count)
        yield
    finally:
        torch.set_num_threads(usual)


@contextmanager
def _pool(workers: int, threads_each: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads_each,))
    with on_threads(1):  # Making the jobs must not leave threads spinning beside them.
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
