"""Sweeps as a user runs them: in worker processes, and on a Dask cluster on loopback."""

import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd
import pytest

from iclprobe.analysis.plugins import read_plugin
from iclprobe.analysis.sweep import running, store
from iclprobe.analysis.sweep.grid import read_grid
from iclprobe.analysis.sweep.running import run_sweep

pytestmark = pytest.mark.slow
distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")  # It comes with Dask.

BASE = """
prompts = 16
task = { name = "sparse-retrieval", m = 2, examples = 2 }
model = { n_layers = 1, d_model = 4 }
training = { steps = 200, batch_size = 4, optimizer = "adam", evaluate_every = 50 }
"""
# LayerNorm over one coordinate is 0 / 0 once eps rounds to zero, so the third run fails.
GRID = BASE + "[[grid]]\nseeds = [0, 1]\n[[grid]]\nshapes = [{ d_model = 1, eps = 1e-300 }]\n"
ENDLESS = BASE + "[[grid]]\nschedules = [{ steps = 100_000_000 }]\n"
GOOD, BAD = ["L1H1D4-seed0", "L1H1D4-seed1"], "L1H1D1-eps=1e-300-seed0"
COMMAND = "import sys; from iclprobe.analysis.cli import main; sys.exit(main())"


def eventually(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("it never happened")


def grid(folder, text):
    (folder / "grid.toml").write_text(text)
    return folder / "grid.toml"


@contextmanager
def started(*arguments, **options):
    with subprocess.Popen([sys.executable, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def own_workers():
    children = psutil.Process().children()
    living = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in living if child.cmdline()[-1].endswith("analysis.processes")]


@pytest.fixture(scope="module")
def local_sweep(tmp_path_factory):
    """With one process killed while it trains. Gives the folder and every stage that was shown."""
    folder, stages = tmp_path_factory.mktemp("local"), []

    def on_stage(stage):
        stages.append(stage)
        if stage.endswith(f"{GOOD[1]}: step 50/200"):
            (worker,) = own_workers()
            worker.kill()

    run_sweep(grid(folder, GRID), folder, workers=1, device="cpu", on_stage=on_stage)
    return folder, stages


def test_a_killed_process_costs_no_finished_run_and_its_own_resumes(local_sweep):
    folder, stages = local_sweep
    assert any(f"{GOOD[1]}: its process died (signal 9)" in stage for stage in stages)
    for name in GOOD:
        assert sum(stage.endswith(f"{name}: step 50/200") for stage in stages) == 1
    runs = pd.read_csv(folder / "tables" / "runs.csv")
    assert list(runs["status"]) == ["finished", "finished", "failed"]
    assert "NaN" in runs["error"][2]
    assert BAD in (folder / "report.html").read_text()
    assert own_workers() == []


def test_a_run_that_keeps_killing_its_process_fails_alone(tmp_path):
    ends = {}

    def on_stage(run, stage):
        if stage == "started" and run.name == GOOD[0]:
            eventually(own_workers)
            max(own_workers(), key=lambda worker: (worker.create_time(), worker.pid)).kill()

    def on_end(run, error):
        ends[run.name] = error

    runs = read_grid(grid(tmp_path, GRID))[:2]
    running.run_locally(runs, tmp_path, "cpu", 2, on_stage, on_end)
    assert "its process died 3 times" in ends[GOOD[0]]
    assert ends[GOOD[1]] == ""


@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_a_stopped_sweep_leaves_no_process_and_no_partial_file(tmp_path, how):
    config, out = grid(tmp_path, ENDLESS), tmp_path / "out"
    # A shell ignores SIGINT in its background jobs, and the sweep would inherit that.
    command = "import signal; signal.signal(2, signal.default_int_handler); " + COMMAND
    with started("-c", command, "sweep", config, "--out", out, stderr=subprocess.PIPE) as sweep:
        assert any(b"step 50/" in line for line in sweep.stderr)
        (worker,) = psutil.Process(sweep.pid).children()
        sweep.send_signal(getattr(signal, how))
        rest = sweep.stderr.read()  # The worker shares this pipe, so it has exited too.
        status = sweep.wait()
    assert b"Traceback" not in rest
    (run,) = read_grid(config)
    assert [path.name for path in store.run_folder(out, run).iterdir()] == ["resume.pt"]
    assert store.state(run, store.run_folder(out, run)) == "partly trained"
    if how == "SIGINT":
        assert (status, b"run the same command" in rest) == (130, True)
        assert not worker.is_running()
        assert [path.name for path in out.iterdir()] == ["runs"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler and two workers, each a process in a working directory of its own."""
    with ExitStack() as stack:

        def start(program, *arguments):
            home = tmp_path_factory.mktemp(program)
            common = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
            log = stack.enter_context((home / "log").open("w"))
            command = ("-m", f"distributed.cli.dask_{program}", *common, *arguments)
            return stack.enter_context(started(*command, cwd=home, stderr=log)), home

        scheduler, home = start("scheduler", "--port", "0", "--scheduler-file", "at.json")
        eventually(lambda: (home / "at.json").exists() and (home / "at.json").stat().st_size)
        address = json.loads((home / "at.json").read_text())["address"]
        options = ("--nthreads", "1", "--no-nanny", "--local-directory", ".")
        workers = {name: start("worker", address, "--name", name, *options) for name in "ab"}
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2)
        yield address, scheduler, workers


def test_a_cluster_that_loses_a_worker_gives_the_local_results(cluster, local_sweep, tmp_path):
    address, _, workers = cluster
    config, stages, where, killed = grid(tmp_path, GRID), [], {}, []

    def on_stage(stage):
        name, _, news = stage.partition("] ")[2].partition(": ")
        stages.append((name, news.partition(" on ")[0]))
        if news.startswith("started on"):
            where[name] = news.removeprefix("started on ")
        if (name, news) == (GOOD[1], "step 50/200") and not killed:
            killed.append(where[name])
            workers[where[name]][0].kill()

    found = run_sweep(config, tmp_path, scheduler=address, device="cpu", on_stage=on_stage)
    assert where[GOOD[1]] != killed[0]
    assert [stages.count((name, "started")) for name in GOOD] == [1, 2]
    assert list(found.errors) == [BAD]
    tables = [f"tables/{name}.csv" for name in ("verdicts", "gate", "behaviour", "runs", "shares")]
    kept = [f"runs/{name}/{file}" for name in GOOD for file in ("model.safetensors", "curve.csv")]
    for path in tables + kept:
        assert (tmp_path / path).read_bytes() == (local_sweep[0] / path).read_bytes(), path
    assert not list(workers[where[GOOD[1]]][1].rglob("*.safetensors"))

    # With other probe settings the checkpoints travel to the worker, and nothing is trained.
    stages.clear()
    stamp = (tmp_path / kept[0]).stat().st_mtime_ns
    config = grid(tmp_path, GRID.replace("prompts = 16", "prompts = 20"))
    found = run_sweep(config, tmp_path, scheduler=address, device="cpu", on_stage=on_stage)
    assert [one.prompts for one in found.comparison.findings.values()] == [20, 20]
    assert not any(news.startswith("step") for _, news in stages)
    assert (tmp_path / kept[0]).stat().st_mtime_ns == stamp


def test_a_plugin_reaches_a_worker_that_cannot_read_its_file(cluster, tmp_path):
    shutil.copy(Path(__file__).parents[2] / "examples/recall.py", tmp_path)
    plugin = read_plugin(tmp_path / "recall.py")
    (tmp_path / "recall.py").unlink()
    own = BASE.replace('"sparse-retrieval", m = 2, examples = 2', '"recall"') + "[[grid]]\n"
    found = run_sweep(grid(tmp_path, own), tmp_path, scheduler=cluster[0], plugin=plugin)
    assert found.errors == {}
    assert list(found.comparison.table("verdicts")["role"]) == ["key-match"]


def test_a_stopped_sweep_frees_its_dask_worker(cluster, tmp_path):
    address, _, workers = cluster

    def training():
        living = [home for process, home in workers.values() if process.poll() is None]
        return [path for home in living for path in home.rglob("resume.pt")]

    def on_stage(stage):
        if "step" in stage.rpartition(": ")[2]:
            assert training()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_sweep(grid(tmp_path, ENDLESS), tmp_path / "out", scheduler=address, on_stage=on_stage)
    eventually(lambda: not training())
    assert not (tmp_path / "out").exists()


def test_losing_the_last_worker_and_then_the_scheduler_is_said(cluster, tmp_path):
    """Last, since it ends the cluster."""
    address, scheduler, workers = cluster
    arguments = ("sweep", grid(tmp_path, ENDLESS), "--out", tmp_path, "--scheduler", address)
    with started("-c", COMMAND, *arguments, stderr=subprocess.PIPE, text=True) as sweep:
        assert any("step 50/" in line for line in sweep.stderr)
        for process, _ in workers.values():
            process.kill()
        assert any("no worker is left" in line for line in sweep.stderr)
        scheduler.kill()
        (line,) = [line for line in sweep.stderr if not line.startswith("[0/1]")]
        assert sweep.wait() == 2
    assert "lost the scheduler" in line
