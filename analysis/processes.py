"""Worker processes, each of which does one job at a time, and a parallel `map` over them.

`multiprocessing` needs a `__main__` guard in the caller's script. In `concurrent.futures` one
killed process breaks the whole pool, and a running job cannot be stopped. Joblib's workers import
from the current folder, print tracebacks on an early Ctrl-C, and outlive a parent that is killed.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
from _thread import interrupt_main
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import IO, Any, Literal, TypeVar, cast

from iclprobe.trained_models.base.errors import one_line

Item = TypeVar("Item")
Answer = TypeVar("Answer")
Kind = Literal["stage", "answer", "failure"]
Tell = Callable[[str | None], None]
"""With it a job tells the stage that it has reached. None is no news."""

_READY = b"iclprobe worker ready\n"
_SECONDS_TO_STOP = 10
_ALLOCATIONS_A_COLLECTION = 20_000


class _AgesImports:
    """A finder that finds nothing. What imports make is here to stay, so it grows old unvisited.

    A callback of the collector could do this too, but Python would drop a Ctrl-C that fell there.
    """

    modules = 0

    def find_spec(self, *_: object, **__: object) -> None:
        if self.modules < len(sys.modules):
            self.modules = len(sys.modules)
            gc.freeze()
            gc.unfreeze()


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For the life of a process that is ours alone: a full collection visits every import."""
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
    sys.meta_path.insert(0, finder := _AgesImports())
    yield
    sys.meta_path.remove(finder)
    gc.freeze()  # Exiting would collect several times more.


def cpu_count() -> int:
    """The cores that this process may use, in a container too."""
    import joblib  # It brings numpy, for which a new worker need not wait.

    return int(joblib.cpu_count())


def events(
    job: Callable[[Item, Tell], object],
    items: Sequence[Item],
    workers: int,
    attempts: int = 1,
    **environment: str,
) -> Generator[tuple[int, Kind, Any], None, None]:
    """Run `job` on each item, and yield the item's index with what happens to it.

    An item has any number of stages, and then an answer, or a failure with its cause. If its
    process dies, a new one takes it up, `attempts` times in all. Closing this stops the workers.
    """
    waiting, deaths = deque(range(len(items))), Counter[int]()
    messages: SimpleQueue[tuple[_Worker, str, Any]] = SimpleQueue()
    busy: dict[_Worker, int] = {}
    idle: list[_Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                index = waiting.popleft()
                try:
                    worker = idle.pop() if idle else _Worker(messages, environment)
                except OSError as error:  # The system has no room for another.
                    yield index, "failure", f"no process could be started ({error.strerror})"
                    continue
                busy[worker] = index
                worker.send((job, items[index]))
                yield index, "stage", "started"
            _stop(idle, gently=False)
            if not busy:
                return
            worker, kind, content = messages.get()
            if worker not in busy:
                continue
            index = busy[worker]
            if kind == "death":
                _stop([worker], gently=False)
                del busy[worker]
                deaths[index] += 1
                if deaths[index] < attempts:
                    waiting.appendleft(index)
                    kind, content = "stage", f"its process died ({content}); trying again"
                else:
                    remedy = "if memory ran out, use fewer --workers"
                    cause = f"its process died {attempts} times ({content})"
                    kind, content = "failure", f"{cause}; {remedy}"
            elif kind != "stage":
                idle.append(worker)
                del busy[worker]
            yield index, cast(Kind, kind), content
    finally:
        _stop(idle, gently=False)
        _stop(list(busy), gently=True)


def mapped(
    function: Callable[[Item], Answer], items: Sequence[Item], workers: int
) -> Iterator[Answer]:
    """`map`, by up to `workers` processes and no more than there are cores.

    Whatever a worker fails to do is done here, so its death loses nothing, and an error is raised
    once, in the caller's process.
    """
    if (workers := min(workers, cpu_count(), len(items))) < 2:
        yield from map(function, items)
        return
    job, threads = partial(_silently, function), str(cpu_count() // workers)
    ended: dict[int, list[Answer]] = {}
    with closing(events(job, items, workers, OMP_NUM_THREADS=threads)) as news:
        for wanted, item in enumerate(items):
            while wanted not in ended:
                index, kind, content = next(news)
                if kind != "stage":
                    ended[index] = [content] if kind == "answer" else []
            yield answer[0] if (answer := ended.pop(wanted)) else function(item)


def _silently(function: Callable[[Item], Answer], item: Item, tell: Tell) -> Answer:
    return function(item)


class _Worker(subprocess.Popen[bytes]):
    """Runs `_serve`. Jobs go to its stdin and messages come from its stdout, all as pickles."""

    def __init__(self, messages: SimpleQueue[Any], environment: dict[str, str]) -> None:
        imports = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        super().__init__(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | imports | environment,
            start_new_session=True,  # Ctrl-C then reaches the parent alone, which stops it.
        )
        self.jobs = cast(IO[bytes], self.stdin)
        Thread(target=self._listen, args=(messages,), daemon=True).start()

    def send(self, job: object) -> None:
        """Pickled twice, so that a job that the worker cannot unpickle is only a failure."""
        with suppress(OSError):  # If it has died, the listener says so.
            pickle.dump(pickle.dumps(job), self.jobs)
            self.jobs.flush()

    def _listen(self, messages: SimpleQueue[Any]) -> None:
        with suppress(Exception), cast(IO[bytes], self.stdout) as source:
            any(line.endswith(_READY) for line in source)  # Python's start-up may print.
            while True:
                messages.put((self, *pickle.load(source)))
        self.kill()  # After a message that cannot be read, none can.
        status = self.wait()
        messages.put((self, "death", f"signal {-status}" if status < 0 else f"status {status}"))


def _stop(workers: list[_Worker], gently: bool) -> None:
    """Empties the list. `gently` gives them time to clear away a half-written file."""
    for worker in workers:
        worker.terminate()
    while workers:
        with suppress(subprocess.TimeoutExpired):
            workers[-1].wait(_SECONDS_TO_STOP * gently)
        workers[-1].kill()
        workers[-1].wait()
        with suppress(OSError):
            workers.pop().jobs.close()


@collecting_rarely()
def _serve() -> None:
    """Do jobs until told to stop, or until the parent has gone."""
    jobs: SimpleQueue[bytes] = SimpleQueue()
    parent = os.dup(1)
    with suppress(OSError):
        os.write(parent, _READY)
    os.dup2(2, 1)  # What a job prints is no message.

    def stop(*_: object) -> None:
        """As an exception, and only once, so that a half-written file is cleared away."""
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise SystemExit(128 + signal.SIGTERM)

    def listen() -> None:
        with suppress(Exception), os.fdopen(os.dup(0), "rb") as source:
            while True:
                jobs.put(pickle.load(source))
        interrupt_main(signal.SIGTERM)
        jobs.put(b"")

    def send(kind: Kind, content: object) -> None:
        message = pickle.dumps((kind, content))
        with suppress(OSError), os.fdopen(parent, "wb", closefd=False) as pipe:
            pipe.write(message)

    signal.signal(signal.SIGTERM, stop)
    Thread(target=listen, daemon=True).start()
    for pickled in iter(jobs.get, b""):
        try:
            job, item = pickle.loads(pickled)
            send("answer", job(item, lambda stage: send("stage", stage) if stage else None))
        except Exception as error:
            send("failure", one_line(error))


if __name__ == "__main__":
    _serve()
