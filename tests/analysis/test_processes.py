import os
import signal
import subprocess
import sys
from importlib import import_module

import pytest

from iclprobe.analysis import processes
from iclprobe.analysis.processes import mapped

# A job is an expression for `eval`, which a worker can run without importing this file.
PID = "__import__('os').getpid()"
PARENT = """
import signal, sys
from iclprobe.analysis import processes

signal.signal(signal.SIGINT, signal.default_int_handler)
processes.cpu_count = lambda: 2
try:
    for answer in processes.mapped(eval, ["1", *["__import__('time').sleep(0.1)"] * 5000], 2):
        print(answer, flush=True)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(processes, "cpu_count", lambda: 2)


def test_answers_keep_their_order_whatever_a_job_prints():
    jobs = [f"print('noise', flush=True) or ({n} ** 2, {PID})" for n in range(20)]
    squares, pids = zip(*mapped(eval, jobs, workers=8), strict=True)
    assert squares == tuple(n**2 for n in range(20))
    assert len(set(pids)) == 2 and os.getpid() not in pids
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_one_worker_is_this_process():
    assert set(mapped(eval, [PID] * 3, workers=1)) == {os.getpid()}


def test_nothing_is_lost_when_a_worker_dies():
    fatal = f"1 if {PID} == {os.getpid()} else __import__('os')._exit(1)"
    assert list(mapped(eval, ["0", fatal, *map(str, range(2, 9))], workers=2)) == list(range(9))


def test_nothing_is_lost_when_no_worker_starts(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    assert list(mapped(abs, [-1, -2], workers=2)) == [1, 2]


def test_an_error_is_raised_here_and_not_printed(capfd):
    with pytest.raises(ZeroDivisionError):
        list(mapped(eval, ["1", "1 / 0", "3"], workers=2))
    assert not capfd.readouterr().err


def test_a_worker_runs_no_file_of_the_current_folder(monkeypatch, tmp_path):
    (tmp_path / "pickle.py").write_text("open('ran', 'w')")
    monkeypatch.chdir(tmp_path)
    assert os.getpid() not in list(mapped(eval, [PID] * 2, workers=2))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_workers_end_quietly_with_their_parent(stop, status):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT], start_new_session=True, **pipes) as run:
        assert run.stdout.readline() == b"1\n"
        os.killpg(run.pid, stop)
        # The workers share its stderr, which stays open until the last of them has gone.
        _, errors = run.communicate(timeout=120)
    assert (run.returncode, errors) == (status, b"")


def test_what_python_prints_as_it_starts_is_no_answer(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('hello', end='', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    assert os.getpid() not in list(mapped(eval, [PID] * 2, workers=2))


def test_a_job_tells_its_stages_and_is_taken_up_again_if_its_process_dies(monkeypatch, tmp_path):
    (tmp_path / "dying_job.py").write_text(
        "import os\ndef job(item, tell):\n    tell(None), tell('half')\n"
        "    return os._exit(3) if item == 'die' else 1 / item\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    news = list(processes.events(import_module("dying_job").job, [2, "die", 0], 1, attempts=2))
    assert news[:3] == [(0, "stage", "started"), (0, "stage", "half"), (0, "answer", 0.5)]
    assert news.count((1, "stage", "half")) == 2
    died, raised = (text for _, kind, text in news if kind == "failure")
    assert "died 2 times (status 3)" in died and raised == "ZeroDivisionError: division by zero"


def test_what_is_made_beside_an_import_grows_old_at_once_and_can_still_be_collected():
    script = """
import gc, weakref
from iclprobe.analysis.processes import collecting_rarely

class Cycle:
    def __init__(self):
        self.itself = self

(rarely := collecting_rarely()).__enter__()
early = weakref.ref(Cycle())
import colorsys
gc.collect(0)
late = weakref.ref(Cycle())
gc.collect(0)
print(early() is None, late() is None)
gc.collect()
print(early() is None)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["False", "True", "True"]


def test_an_interrupt_during_a_collection_is_not_lost():
    script = """
import signal, time
from iclprobe.analysis.processes import collecting_rarely

signal.signal(signal.SIGALRM, signal.default_int_handler)
with collecting_rarely():
    for attempt in range(20):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01 + attempt / 1000)
            kept = []
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                kept.append([[] for _ in range(100)])
            time.sleep(0.05)
            print("lost")
        except KeyboardInterrupt:
            pass
"""
    assert "lost" not in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_what_a_command_froze_for_its_exit_stays_frozen_after_a_late_import():
    script = """
import gc
from iclprobe.analysis.cli import run

kept = []
run()
import colorsys
gc.collect()
print(any(tracked is kept for tracked in gc.get_objects()))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split()[-1] == "False"
