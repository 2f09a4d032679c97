"""Runs in processes on this machine, each of which does one run at a time.

`concurrent.futures` would not do: one killed process breaks its whole pool, a running task cannot
be stopped, and the caller's script would need a `__main__` guard.
"""

import json
import os
import subprocess
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from iclprobe.trained_models.base.devices import resolve_device

from ..processes import WorkerProcess
from .grid import GridRun
from .store import run_folder

MAX_DEATHS = 3
_MAX_DEFAULT_WORKERS = 8
_SECONDS_TO_STOP = 10


def default_workers(runs: Sequence[GridRun], device: str) -> int:
    if resolve_device(device).type == "cuda":
        return 1
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = max(run.recipe.training.threads for run in runs)
    return max(1, min(cores // threads, _MAX_DEFAULT_WORKERS))


def run_locally(
    runs: Sequence[GridRun],
    sweep: Path,
    device: str,
    workers: int,
    on_stage: Callable[[GridRun, str], None],
    on_end: Callable[[GridRun, str], None],
) -> None:
    """A run whose process dies is taken up by a new one, from its last saved step."""
    waiting, deaths = deque(runs), Counter[str]()
    messages: SimpleQueue[tuple[_Worker, str, str]] = SimpleQueue()
    busy: dict[_Worker, GridRun] = {}

    def assign(worker: _Worker) -> None:
        run = busy[worker] = waiting.popleft()
        worker.send((run, run_folder(sweep, run), device))
        on_stage(run, "started")

    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                assign(_Worker(messages))
            worker, kind, text = messages.get()
            if worker not in busy:
                continue
            run = busy[worker]
            if kind == "stage":
                on_stage(run, text)
                continue
            if kind == "end":
                on_end(run, text)
                if waiting:
                    assign(worker)
                    continue
            else:
                deaths[run.name] += 1
                if deaths[run.name] < MAX_DEATHS:
                    on_stage(run, f"its process died ({text}); trying again")
                    waiting.appendleft(run)
                else:
                    remedy = "if memory ran out, use fewer --workers"
                    on_end(run, f"its process died {MAX_DEATHS} times ({text}); {remedy}")
            _stop([worker])
            del busy[worker]
    finally:
        _stop(list(busy))


class _Worker(WorkerProcess):
    """Takes pickled jobs on its stdin, and answers with lines of JSON: see `worker.py`."""

    def __init__(self, messages: "SimpleQueue[tuple[_Worker, str, str]]") -> None:
        super().__init__(f"{__package__}.worker")
        Thread(target=self._listen, args=(messages,), daemon=True).start()

    def _listen(self, messages: "SimpleQueue[tuple[_Worker, str, str]]") -> None:
        with self.answers as lines:
            for line in lines:
                with suppress(ValueError):  # A library may print while it is imported.
                    kind, text = json.loads(line)
                    messages.put((self, kind, text))
        status = self.wait()
        messages.put((self, "death", f"signal {-status}" if status < 0 else f"status {status}"))


def _stop(workers: Sequence[_Worker]) -> None:
    for worker in workers:
        worker.terminate()
    for worker in workers:
        try:
            worker.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            worker.kill()
            worker.wait()
        with suppress(OSError):
            worker.jobs.close()
