"""Worker processes, and a parallel `map` over them.

`multiprocessing` needs a `__main__` guard in the caller's script. Joblib's workers import from the
current folder, print tracebacks on an early Ctrl-C, and outlive a parent that is killed.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, TypeVar, cast

from joblib import cpu_count

Item = TypeVar("Item")
Result = TypeVar("Result")


class WorkerProcess(subprocess.Popen[bytes]):
    """Runs a module of ours, which reads `jobs` and writes `answers`."""

    def __init__(self, module: str, **environment: str) -> None:
        imports = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        super().__init__(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | imports | environment,
            start_new_session=True,  # Ctrl-C then reaches the parent alone, which stops it.
        )
        self.jobs, self.answers = cast(IO[bytes], self.stdin), cast(IO[bytes], self.stdout)

    def send(self, job: object) -> None:
        with suppress(OSError):  # If it has died, reading its answer says so.
            pickle.dump(job, self.jobs)
            self.jobs.flush()


def mapped(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> Iterator[Result]:
    """`map`, by up to `workers` processes and no more than there are cores.

    Whatever a worker fails to do is done here, so its death loses nothing, and an error is raised
    once, in the caller's process.
    """
    processes = _started(min(workers, cpu_count(), len(items)))
    if not processes:
        yield from map(function, items)
        return
    idle: SimpleQueue[WorkerProcess] = SimpleQueue()
    for process in processes:
        idle.put(process)

    def ask(item: Item) -> list[Result]:
        process = idle.get()
        try:
            process.send((function, item))
            return [pickle.load(process.answers)]
        except Exception:
            process.kill()
            process.answers.close()  # Or the rest of this answer could be read as the next.
            return []
        finally:
            idle.put(process)

    threads = ThreadPoolExecutor(len(processes))
    try:
        for item, answer in zip(items, threads.map(ask, items), strict=True):
            yield answer[0] if answer else function(item)
    finally:
        for process in processes:
            process.kill()
        threads.shutdown(cancel_futures=True)
        for process in processes:
            with suppress(OSError), process:  # Closes its pipes, and waits for it.
                pass


def _started(workers: int) -> list[WorkerProcess]:
    processes = []
    if workers > 1:
        threads = str(cpu_count() // workers)
        for _ in range(workers):
            with suppress(OSError):  # The system has no room for another.
                processes.append(WorkerProcess(__name__, OMP_NUM_THREADS=threads))
    return processes


def _serve() -> None:
    """Answer until the parent has gone or a job fails."""
    with suppress(Exception), os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # What a job prints is no answer.
        while True:
            function, item = pickle.load(sys.stdin.buffer)
            answers.write(pickle.dumps(function(item)))
            answers.flush()


if __name__ == "__main__":
    _serve()
