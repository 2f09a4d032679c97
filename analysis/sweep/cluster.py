"""Runs on a Dask cluster. No disk is shared: a run's files go out and come back as bytes."""

import logging
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from uuid import uuid4

from iclprobe.trained_models.base.errors import InputError, one_line
from iclprobe.trained_models.base.files import staged, write_atomically
from iclprobe.trained_models.loading.checkpoint import CONFIG

from .grid import GridRun
from .store import FINDINGS, complete, run_folder

CONNECT_SECONDS = 10
_POLL_SECONDS = 0.5
_NO_WORKER = "no worker is left; start one, or press Ctrl-C, which keeps the finished runs"

Files = Mapping[str, bytes]
"""By path within a run's folder."""


class _Sent(NamedTuple):
    run: GridRun
    job: Any
    hashes: Mapping[str, int]
    """Of the files that went out with it."""


def run_on_cluster(
    runs: Sequence[GridRun],
    sweep: Path,
    device: str,
    address: str,
    on_stage: Callable[[GridRun, str], None],
    on_end: Callable[[GridRun, str], None],
) -> None:
    """Each run is stored as soon as it ends. Dask moves a dead worker's run to another."""
    waiting, topic = deque(runs), f"iclprobe-{uuid4().hex}"
    stages: SimpleQueue[tuple[str, str]] = SimpleQueue()
    sent: dict[str, _Sent] = {}
    with _connected(address) as client:
        client.subscribe_topic(topic, lambda event: stages.put(event[1]))
        threads = 0
        while waiting or sent:
            # No more runs than threads: Dask blames a worker's death on those queued there too.
            with _reaching(address):
                before, threads = threads, sum(client.nthreads().values())
            for own in sent.values() if before and not threads else ():
                on_stage(own.run, _NO_WORKER)
            while waiting and len(sent) < max(threads, 1):
                run = waiting.popleft()
                files = _read(run_folder(sweep, run))
                with _reaching(address):
                    job = client.submit(_work, pickle.dumps(run), files, device, topic, pure=False)
                sent[run.name] = _Sent(run, job, {name: hash(file) for name, file in files.items()})
                on_stage(run, "sent" if threads else "waiting for a worker to join")
            with suppress(Empty):
                name, stage = stages.get(timeout=_POLL_SECONDS)
                if name in sent:
                    on_stage(sent[name].run, stage)
            for run, job, hashes in [own for own in sent.values() if own.job.done()]:
                del sent[run.name]
                with _reaching(address):
                    files, error = _outcome(job)
                if files:
                    _store(files, run_folder(sweep, run), hashes)
                job.release()  # Or Dask would compute it again, should its worker die.
                on_end(run, error)


def _work(pickled: bytes, files: Files, device: str, topic: str) -> tuple[Files, str]:
    """On a worker: the same work as a local run's, in a scratch folder.

    Unpickling a run runs its plugin. Given the object, Dask would do that on the scheduler too.
    """
    from distributed import get_worker

    run, worker = pickle.loads(pickled), get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    def on_step(stage: str | None) -> None:
        # Dask cannot stop a thread, so a run that nobody waits for has to stop itself.
        if task.state == "cancelled":
            raise InputError("the sweep was stopped")
        if stage:
            worker.log_event(topic, (run.name, stage))

    on_step(f"started on {worker.name}")
    with TemporaryDirectory(dir=worker.local_directory) as scratch:
        folder = Path(scratch, run.name)
        _store(files, folder, {})
        error = complete(run, folder, device, on_step)
        return _read(folder), error


def _outcome(job: Any) -> tuple[Files, str]:
    from distributed import KilledWorker

    if (error := job.exception()) is None:
        return job.result()
    if isinstance(error, CancelledError):
        raise error
    if isinstance(error, KilledWorker):
        return {}, "every worker that took it died; if memory ran out, give the workers more"
    return {}, one_line(error)


def _read(folder: Path) -> Files:
    """Hidden files are locks and scratch."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {n: p.read_bytes() for n, p in paths.items() if p.is_file() and not n.startswith(".")}


def _store(returned: Files, folder: Path, sent: Mapping[str, int]) -> None:
    """Apply only what differs from the hashes of what was `sent`, as a user may change the rest.

    The findings go in last.
    """
    now, last = _read(folder), {CONFIG: 1, FINDINGS: 2}
    files = {name: own for name, own in now.items() if name in returned or name not in sent}
    files |= {name: own for name, own in returned.items() if hash(own) != sent.get(name)}
    changed = {n.split("/")[0] for n in {*files, *now} if files.get(n) != now.get(n)}
    with staged(folder, sorted(changed, key=lambda n: last.get(n, 0)), overwrite=True) as stage:
        for name, content in files.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(stage / name, content)


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            "--scheduler needs Dask; install it with: pip install 'dask[distributed]'"
        ) from None
    with _quiet("distributed"), _quiet("distributed.client"):
        try:
            client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError):
            raise InputError(
                f"no Dask scheduler answers at {address!r}; start one with `dask scheduler`, "
                "and pass the tcp://HOST:PORT that it prints"
            ) from None
        with closing(client):
            yield client


@contextmanager
def _quiet(logger: str) -> Iterator[None]:
    """Dask logs tracebacks for the faults that are reported here in a line."""
    log = logging.getLogger(logger)
    level = log.level
    log.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def _reaching(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A closed client raises errors of many kinds, some of them bare.
        raise InputError(
            f"lost the scheduler at {address} ({type(error).__name__}); the finished runs are "
            "kept, so run the same command to go on"
        ) from None
