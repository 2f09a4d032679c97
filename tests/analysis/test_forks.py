import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest
import torch

from iclprobe.analysis import forks
from iclprobe.circuits.engine.threads import on_threads
from iclprobe.trained_models.base.errors import InputError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

PARENT = """
import os, signal, sys, time
from iclprobe.analysis import forks

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, signal.default_int_handler)
forks.allow()
try:
    forks.shared([lambda: time.sleep(60), lambda: print(os.getpid()) or time.sleep(60)], 2)
except KeyboardInterrupt:
    sys.exit(130)
"""
COMMAND = """
import os, sys, torch
from iclprobe.analysis import cli

torch.set_num_threads(int(sys.argv.pop()))
os.register_at_fork(after_in_parent=lambda: print("forked"))
sys.exit(cli.run())
"""


@pytest.fixture
def forking(monkeypatch):
    monkeypatch.setattr(forks, "_is_allowed", True)


@pytest.fixture
def in_a_fork(forking, tmp_path):
    """Shares out jobs, behind one that holds this process until a fork has taken the first."""
    taken = tmp_path / "taken"

    def hold():
        while not taken.exists():
            time.sleep(0.01)

    def shared(first, *rest):
        return forks.shared([hold, lambda: taken.touch() or first(), *rest], 2)[1:]

    return shared


def fail(cause):
    raise InputError(cause)


def test_a_library_call_never_forks():
    assert forks.shared([os.getpid] * 4, 4) == [os.getpid()] * 4


def test_each_job_is_done_once_and_the_answers_keep_their_order(in_a_fork, tmp_path):
    def job(number):
        (tmp_path / str(number)).touch(exist_ok=False)
        return number**2

    pid, *squares = in_a_fork(os.getpid, *(partial(job, number) for number in range(50)))
    assert squares == [number**2 for number in range(50)]
    assert pid != os.getpid() and not psutil.pid_exists(pid)


def test_more_jobs_than_tickets_are_all_done(forking):
    assert forks.shared([partial(int, number) for number in range(3000)], 2) == [*range(3000)]


@pytest.mark.parametrize("mishap", [lambda: os.kill(os.getpid(), 9), sys.exit, lambda: lambda: 0])
def test_what_a_fork_does_not_hand_over_is_done_here(in_a_fork, capfd, mishap):
    here = os.getpid()
    assert in_a_fork(lambda: "done" if os.getpid() == here else mishap(), int) == ["done", 0]
    assert capfd.readouterr().err == ""


def test_the_earliest_error_is_raised(in_a_fork):
    with pytest.raises(InputError, match="first"):
        in_a_fork(partial(fail, "first"), partial(fail, "second"))


def test_an_error_here_stops_the_forks_and_leaves_nothing_open(forking):
    process = psutil.Process()
    before = process.children(), process.num_fds()
    with pytest.raises(InputError):
        forks.shared([partial(fail, "at once"), partial(time.sleep, 600)], 2)
    assert (process.children(), process.num_fds()) == before


def test_the_jobs_are_done_here_if_no_fork_can_start(forking, monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert forks.shared([os.getpid] * 3, 2) == [os.getpid()] * 3


def test_a_fork_that_can_start_no_thread_says_nothing(forking, monkeypatch, capfd):
    monkeypatch.setattr(forks.Thread, "start", lambda _: fail("no room"))
    assert forks.shared([partial(time.sleep, 0.3), os.getpid], 2) == [None, os.getpid()]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_fork_leaves_it_to_its_parent_to_stop(in_a_fork, stop):
    here = os.getpid()
    assert in_a_fork(lambda: os.getpid() != here and not os.kill(os.getpid(), stop)) == [True]


def test_a_fork_can_use_threads_after_its_parent_has(in_a_fork):
    def total():
        return float(torch.ones(2**21).exp().log().sum().round()), torch.get_num_threads()

    with on_threads(3):
        here = total()
        assert in_a_fork(total) == [here] == [(2**21, 3)]


def test_imports_are_made_while_a_fork_is_busy(in_a_fork, tmp_path, monkeypatch):
    (tmp_path / "needed_later.py").write_text("open(__file__ + '.seen', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    forks.import_while_waiting(["needed_later"])

    def wait():
        for _ in range(3000):
            if (tmp_path / "needed_later.py.seen").exists():
                return True
            time.sleep(0.01)

    assert in_a_fork(wait) == [True]
    del sys.modules["needed_later"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_fork_outlives_its_parent(stop):
    send, status = (os.kill, -9) if stop == signal.SIGKILL else (os.killpg, 130)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PARENT], start_new_session=True, **pipes) as run:
        fork = psutil.Process(int(run.stdout.readline()))
        send(run.pid, stop)
        # The pipes close only when the fork has gone too.
        assert run.communicate(timeout=30) == ("", "") and run.returncode == status
    with suppress(psutil.NoSuchProcess):
        assert fork.status() != psutil.STATUS_SLEEPING


@pytest.mark.slow
def test_a_probe_in_forks_writes_what_one_process_does(tmp_path):
    def written(threads):
        out = tmp_path / str(threads)
        words = ["probe", "retrieval-mixed", "--prompts", "64", "--device", "cpu", "--out", out]
        command = [sys.executable, "-c", COMMAND, *words, str(threads)]
        printed = subprocess.check_output(command, text=True)
        files = [*out.glob("tables/*.csv"), *out.glob("figures/*.png")]
        return printed.count("forked"), {file.name: file.read_bytes() for file in files}

    (none, alone), (some, shared) = written(1), written(2)
    assert (none, some) == (0, 3) and "verdicts.csv" in alone
    assert alone == shared
