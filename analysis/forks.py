"""Sharing jobs with forks of this process, which start at once and have all that it has loaded.

What a job changes in a fork is lost, and a host such as a notebook may not bear forking. So only
the command line forks, and only on Linux.
"""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from threading import Thread
from typing import Any, TypeVar

Answer = TypeVar("Answer")

_TICKET_BYTES = 2
_MAX_JOBS = 2048
"""So many tickets fit in the smallest pipe."""
_is_allowed = False
_wanted_later: deque[str] = deque()


def allow() -> None:
    """In a process that is ours alone."""
    global _is_allowed
    _is_allowed = sys.platform == "linux"


def are_allowed() -> bool:
    return _is_allowed


def import_while_waiting(modules: Iterable[str]) -> None:
    """They will be needed, and cost no time while this process waits for a fork."""
    _wanted_later.extend(modules if _is_allowed else ())


def shared(jobs: Sequence[Callable[[], Answer]], processes: int) -> list[Answer]:
    """Each job's answer. This process does the first, and whichever is free takes the next.

    Later jobs that fail are done again here, in order. So a fork's death loses nothing, and the
    error that is raised is the same as without forks.
    """
    done: dict[int, Answer] = {}
    if _is_allowed and min(processes, len(jobs)) > 1:
        with ExitStack() as undo:
            tickets = _tickets(range(1, min(len(jobs), _MAX_JOBS)), undo)
            forks = []
            with suppress(OSError):  # The system has no room for another.
                for _ in range(min(processes, len(jobs)) - 1):
                    forks.append(_fork(jobs, tickets, undo))
            done = {0: jobs[0]()} | _answers(jobs, tickets)
            for fork in forks:
                while _wanted_later and not fork.poll():
                    import_module(_wanted_later.popleft())
                with suppress(EOFError, OSError):
                    done |= fork.recv()
    return [done[index] if index in done else job() for index, job in enumerate(jobs)]


def _tickets(indices: range, undo: ExitStack) -> Iterator[int]:
    """They wait in a pipe, so each goes to just one of the processes that read it."""
    source, sink = os.pipe()
    undo.callback(os.close, source)
    with os.fdopen(sink, "wb") as file:
        file.writelines(index.to_bytes(_TICKET_BYTES) for index in indices)
    return map(int.from_bytes, iter(partial(os.read, source, _TICKET_BYTES), b""))


def _answers(jobs: Sequence[Callable[[], Answer]], tickets: Iterator[int]) -> dict[int, Answer]:
    """Up to the first job that fails."""
    done = {}
    with suppress(Exception):
        for index in tickets:
            done[index] = jobs[index]()
    return done


def _fork(jobs: Sequence[Callable[[], Any]], tickets: Iterator[int], undo: ExitStack) -> Connection:
    """Its answers come all at once, when no ticket is left. It dies with `undo`."""
    context = multiprocessing.get_context("fork")
    source, sink = map(undo.enter_context, context.Pipe(duplex=False))

    def work() -> None:
        with _then_exit():
            sink.send(_answers(jobs, tickets))

    def live() -> None:
        with _then_exit():
            # The parent's spinner may have held the locks of the old streams.
            sys.stdout, sys.stderr = (
                os.fdopen(fd, "w", 1, errors="backslashreplace", closefd=False) for fd in (1, 2)
            )
            # OpenMP would wait for the old thread's helpers, which a fork does not have.
            Thread(target=work, daemon=True).start()
            if parent := multiprocessing.parent_process():
                parent.join()

    process = context.Process(target=live)
    # The fork keeps these blocked, and leaves it to the parent to stop it.
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        process.start()
        undo.callback(process.join)
        undo.callback(process.kill)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)
    sink.close()
    return source


@contextmanager
def _then_exit() -> Iterator[None]:
    """In silence, whatever happens: the parent does what is left undone."""
    try:
        yield
    finally:
        os._exit(0)
