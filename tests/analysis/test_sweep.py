"""What a sweep stores, reuses and reports. The runs are done in this process, to stay quick."""

import json
import pickle
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from scipy.stats import binom

from iclprobe import load
from iclprobe.analysis.cli import main
from iclprobe.analysis.plugins import read_plugin
from iclprobe.analysis.report import page
from iclprobe.analysis.sweep import cluster, running, store
from iclprobe.analysis.sweep.grid import read_grid
from iclprobe.analysis.sweep.results import verdict_shares
from iclprobe.analysis.sweep.running import run_sweep
from iclprobe.analysis.verdicts.measuring import assess
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.loading.checkpoint import read_checkpoint
from iclprobe.trained_models.training import run as training

TINY = """
prompts = 16
task = { name = "sparse-retrieval", m = 2, examples = 2 }
model = { n_layers = 1, d_model = 4 }
training = { steps = 4, batch_size = 4, optimizer = "adam", evaluate_every = 2 }
[[grid]]
seeds = [0, 1]
"""
NAMES = ["L1H1D4-seed0", "L1H1D4-seed1"]


@pytest.fixture
def done(monkeypatch):
    """The names of the runs that were handed to a worker."""
    names = []

    def in_process(runs, sweep, device, workers, on_stage, on_end):
        for run in runs:
            names.append(run.name)
            on_end(run, store.complete(run, store.run_folder(sweep, run), device, lambda _: None))

    monkeypatch.setattr(running, "run_locally", in_process)
    return names


@pytest.fixture
def sweep(tmp_path, done, monkeypatch):
    """Runs a grid's text into one folder. Rendering figures is slow, and is tested elsewhere."""
    monkeypatch.setattr(page, "_save", lambda figures, folder: dict.fromkeys(figures, ""))

    def run(text=TINY):
        (tmp_path / "grid.toml").write_text(text)
        done.clear()
        return run_sweep(tmp_path / "grid.toml", tmp_path / "out", device="cpu")

    return run


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("runs/*/model.safetensors")}


def first_run(folder):
    (folder / "grid.toml").write_text(TINY)
    run = read_grid(folder / "grid.toml")[0]
    return run, store.run_folder(folder / "out", run)


@pytest.fixture
def one_run(tmp_path):
    return first_run(tmp_path)


@pytest.fixture(scope="module")
def finished_once(tmp_path_factory):
    run, folder = first_run(tmp_path_factory.mktemp("finished"))
    assert store.complete(run, folder, "cpu", lambda _: None) == ""
    return folder


@pytest.fixture
def finished(finished_once, one_run):
    shutil.copytree(finished_once, one_run[1])
    return one_run


@pytest.mark.slow
def test_a_grown_grid_does_only_the_new_run_and_reports_on_all(sweep, done, finished, tmp_path):
    out = tmp_path / "out"
    before = stamps(out)
    found = sweep()
    assert (found.reused, done) == (NAMES[:1], NAMES[1:])
    assert before.items() < stamps(out).items()

    # The stored tables are those of assessing the checkpoint, to the last digit.
    name = NAMES[1]
    direct = assess(read_checkpoint(out / "runs" / name), prompts=16)
    for table, expected in direct.tables.items():
        stored = found.comparison.findings[name].tables[table]
        pd.testing.assert_frame_equal(stored, expected, check_exact=True)
    for table in ("verdicts", "gate", "behaviour", "runs"):
        assert list(pd.read_csv(out / "tables" / f"{table}.csv")["model"].unique()) == NAMES
    runs = pd.read_csv(out / "tables" / "runs.csv").set_index("model")
    excess = direct.tables["behaviour"]["excess"].mean()
    assert runs.loc[name, "excess"] == pytest.approx(excess, rel=1e-5)
    assert list(runs["status"]) == ["finished"] * 2
    for name, model in zip(
        NAMES, json.loads((out / "run.json").read_text())["models"], strict=True
    ):
        stored = json.loads((out / "runs" / name / "findings.json").read_text())["accelerator"]
        assert model["accelerator"] == stored and isinstance(stored["ran"], bool)
    html = (out / "report.html").read_text()
    assert 'id="shares"' in html
    assert "No run passes the gate" in html
    assert "For 2 runs: With under 256 prompts" in html
    assert "The curriculum did not finish" not in html  # It starts with both coordinates.


@pytest.mark.slow
def test_a_condition_of_two_words_is_one_condition(done, tmp_path):
    source = (Path(__file__).parents[2] / "examples/recall.py").read_text()
    (tmp_path / "mine.py").write_text(source.replace('"gaussian"', '"heavy tails"'))
    grid = TINY.replace('"sparse-retrieval", m = 2, examples = 2', '"recall"')
    (tmp_path / "grid.toml").write_text(grid.replace("[0, 1]", "[0]"))
    plugin = read_plugin(tmp_path / "mine.py")
    run_sweep(tmp_path / "grid.toml", tmp_path / "out", device="cpu", plugin=plugin)
    assert "fails the gate: Heavy tails<" in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
def test_a_sweep_says_which_runs_ended_in_their_curriculum(sweep, tmp_path):
    sweep(TINY.replace("seeds = [0, 1]", "tasks = [{}, { m = 4, examples = 4 }]"))
    assert "For 1 run: The curriculum did not finish" in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
def test_other_probe_settings_probe_again_without_training(finished):
    (run, folder), stages = finished, []
    other = replace(run, prompts=20)
    states = [store.state(one, folder) for one in (run, other, replace(run, probe_seed=1))]
    assert states == ["finished", "trained", "trained"]
    assert store.complete(other, folder, "cpu", stages.append) == ""
    assert stages == ["probing"]
    assert (store.state(run, folder), store.state(other, folder)) == ("trained", "finished")


def test_findings_that_are_damaged_or_of_other_weights_are_not_used(finished, tmp_path):
    run, folder = finished
    whole = (folder / store.FINDINGS).read_bytes()
    (folder / store.FINDINGS).write_bytes(whole[:100])
    assert store.state(run, folder) == "trained"
    (folder / store.FINDINGS).write_bytes(whole)
    training.train(run.recipe.replacing(seed=5), tmp_path / "other")
    shutil.copy(tmp_path / "other" / "model.safetensors", folder)
    assert store.state(run, folder) == "trained"


@pytest.mark.parametrize("text", ['{"mine": 1}', '{"of": "mine"}', '{"a": 1}\n{"a": 2}', "0.93"])
def test_a_users_own_findings_file_is_not_replaced(finished, text):
    run, folder = finished
    (folder / store.FINDINGS).write_text(text)
    assert "was not written by iclprobe" in store.complete(run, folder, "cpu", print)
    assert (folder / store.FINDINGS).read_text() == text


def test_a_change_to_a_file_that_the_plugin_imports_is_a_change_to_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "import colorsys, its_helper\nfrom iclprobe import roles_for as roles\n"
    (run, _), model, found = first_run(tmp_path), load("construction:one-sparse,m=2,examples=2"), []
    for name, helper in (("a", "x = 1"), ("b", "x = 1"), ("c", "x = 22")):
        (tmp_path / "its_helper.py").write_text(helper)
        (tmp_path / f"{name}.py").write_text(source)
        plugin = pickle.loads(pickle.dumps(read_plugin(tmp_path / f"{name}.py")))
        found.append(store._identity(replace(run, plugin=plugin), model))
        del sys.modules["its_helper"]
    assert found[0] == found[1] != found[2]


def test_a_workers_files_leave_what_the_user_changed_meanwhile(tmp_path):
    sent = {"resume.pt": b"state", "notes.txt": b"old", "removed.txt": b"", "curve.csv": b"1"}
    now = {"resume.pt": b"state", "notes.txt": b"new", "snapshots/mine": b"", "curve.csv": b"1"}
    back = {"notes.txt": b"old", "removed.txt": b"", "curve.csv": b"12", "config.json": b"{}"}
    cluster._store(now, tmp_path, {})
    cluster._store(back, tmp_path, {name: hash(own) for name, own in sent.items()})
    assert cluster._read(tmp_path) == {
        "notes.txt": b"new",
        "snapshots/mine": b"",
        "curve.csv": b"12",
        "config.json": b"{}",
    }


def interrupt(step, curve):
    if step == 3:
        raise KeyboardInterrupt


def test_an_interrupted_training_goes_on_from_its_last_evaluation(one_run):
    (run, folder), stages = one_run, []
    with pytest.raises(KeyboardInterrupt):
        training.train(run.recipe, folder, on_step=interrupt)
    assert store.state(run, folder) == "partly trained"
    store.complete(run, folder, "cpu", stages.append)
    assert stages == [None, "step 4/4", "probing"]


@pytest.mark.parametrize("whole", [True, False])
def test_another_recipe_under_the_same_name_is_refused_before_any_run(sweep, done, one_run, whole):
    run, folder = one_run
    if whole:
        training.train(run.recipe, folder)
    else:
        with pytest.raises(KeyboardInterrupt):
            training.train(run.recipe, folder, on_step=interrupt)
    with pytest.raises(InputError, match=r"seed0: it was run with training.steps = 4, not 6"):
        sweep(TINY.replace("steps = 4", "steps = 6"))
    assert done == []


@pytest.mark.parametrize("seeds", [[0], [0, 1]])
@pytest.mark.slow
def test_a_failed_run_is_reported_and_the_rest_go_on(sweep, tmp_path, capsys, monkeypatch, seeds):
    def failing(model, **settings):
        if model.name == NAMES[0]:
            raise RuntimeError("out of\n<memory>")
        return assess(model, **settings)

    monkeypatch.setattr(store, "assess", failing)
    (tmp_path / "grid.toml").write_text(TINY.replace("[0, 1]", str(seeds)))
    assert main(["sweep", str(tmp_path / "grid.toml"), "--out", str(tmp_path)]) == 1
    assert f"{NAMES[0]} failed: RuntimeError: out of <memory>" in capsys.readouterr().out
    assert "RuntimeError: out of &lt;memory&gt;" in (tmp_path / "report.html").read_text()
    runs, verdicts, shares = (
        pd.read_csv(tmp_path / "tables" / f"{name}.csv") for name in ("runs", "verdicts", "shares")
    )
    assert list(runs["status"]) == ["failed", "finished"][: len(seeds)]
    assert set(verdicts["model"]) == set(NAMES[1 : len(seeds)])
    assert (shares["judged"] == 1).all()


def test_another_commands_report_is_not_replaced(sweep, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "run.json").write_text(json.dumps({"command": "probe"}))
    with pytest.raises(InputError, match="was not written by a sweep"):
        sweep()


def test_shares_count_the_runs_judged_and_have_exact_intervals():
    claim = {"condition": "gaussian", "queries": "labels"}
    given = ["supported", "supported", "supported", "minor", "refuted"]
    rows = [{"model": m, "role": "common", "verdict": v} for m, v in enumerate(given)]
    rows.append({"model": 0, "role": "rare", "verdict": "refuted"})
    # Model 4 fails one of its two gates.
    gates = pd.DataFrame({"model": [0, 1, 2, 3, 4, 4], "passed": [True] * 5 + [False]})
    shares = verdict_shares(pd.DataFrame(rows).assign(**claim), gates.assign(condition="gaussian"))
    shares = shares.set_index(["among", "role", "verdict"])

    row = shares.loc["all", "common", "supported"]
    assert (row["runs"], row["judged"], row["share"]) == (3, 5, 0.6)
    assert binom.sf(2, 5, row["low"]) == pytest.approx(0.025)
    assert binom.cdf(3, 5, row["high"]) == pytest.approx(0.025)
    assert shares.loc[("learned", "common", "supported"), "share"] == 0.75
    assert shares.loc[("learned", "common", "refuted"), "runs"] == 0
    rare = shares.loc["all", "rare", "refuted"]
    assert [rare["judged"], rare["low"], rare["high"]] == pytest.approx([1, 0.025, 1])


@pytest.mark.parametrize(
    ("missing", "message"), [(True, "dask[distributed]"), (False, "no Dask scheduler answers")]
)
def test_a_cluster_out_of_reach_is_one_line(
    one_run, tmp_path, capfd, monkeypatch, missing, message
):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    if missing:
        monkeypatch.setitem(sys.modules, "distributed", None)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        options = ["--out", str(tmp_path / "out"), "--scheduler"]
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        assert main(["sweep", str(tmp_path / "grid.toml"), *options, address]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()
