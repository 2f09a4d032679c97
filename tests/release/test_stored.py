"""Files that the release wrote open whole, and its unfinished work ends where it would have."""

import json
import shutil
from importlib.metadata import version

import pandas as pd
import pytest
import torch
from release import observed
from release.compatible import STORED, frozen, lost
from safetensors.torch import load_file

import iclprobe
import iclprobe.tasks
from iclprobe.analysis.plugins import NO_PLUGIN
from iclprobe.analysis.sweep.running import plan

THEN = frozen("predictions")
CHECKPOINTS = ["trained", "one-sparse", "ridge", "buckets", "random-vectors"]
FINISHED, PARTLY_TRAINED, NEW = (f"L1H1D4-seed{seed}" for seed in range(3))
SWEEP = ("sweep", "sweep.toml", "--out", "sweep")


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return tmp_path / "stored"


def config(folder):
    return json.loads((folder / "config.json").read_text())


def assert_trained_as_then(copy, name):
    """Predictions, not weights: what no gradient reaches, such as `b_K`, follows the rounding."""
    now = observed.predictions(iclprobe.load(copy / name)) | {"curve": observed.curve(copy / name)}
    assert lost(THEN[name], now, 1e-4) == []
    assert not (copy / name / "resume.pt").exists()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_opens_and_predicts_as_it_did(name, copy):
    for path in (name, copy / name / "model.safetensors"):
        model = iclprobe.load(path)
        assert lost(THEN[name], observed.predictions(model), 1e-4) == []
    stored = load_file(copy / name / "model.safetensors")
    torch.testing.assert_close(dict(model.weights), stored, rtol=0, atol=0)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_saving_a_checkpoint_again_loses_nothing(name, copy):
    iclprobe.save(iclprobe.load(name), "again")
    then, now = config(copy / name), config(copy / "again")
    assert now["format"] >= then.pop("format")
    assert lost(then, now) == []
    assert lost(THEN[name], observed.predictions(iclprobe.load("again")), 1e-4) == []


@pytest.mark.lens
@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_runs_under_transformer_lens(name):
    model = iclprobe.load(name)
    outputs = model.hooked()(model.encode(model.task.sample(4, observed.seeded(0))))
    predictions = model.task.readout(outputs[:, list(model.task.readout_positions)])
    assert lost(THEN[name]["predictions"], predictions.flatten().tolist(), 1e-4) == []


def test_a_construction_keeps_its_declared_circuit(copy):
    then, now = config(copy / "one-sparse")["circuit"], iclprobe.load("one-sparse").config.circuit
    for kind in ("edges", "position_edges"):
        assert [str(edge) for edge in getattr(now, kind)] == then[kind]
    assert [(entry.role, entry.queries, entry.heads) for entry in now.roles] == [
        (entry["role"], entry["queries"], ((layer, 0),))
        for layer, entry in enumerate(then["roles"])
    ]
    assert now.heads("consistent-set", "prediction") == ((3, 0),)
    for space in then["subspaces"]:
        assert now.columns(space["name"]) == slice(space["start"], space["stop"])
    assert now.uniform is True


def test_an_unfinished_run_goes_on_from_its_last_step(copy):
    lines = []
    iclprobe.train(
        "unfinished.toml", "unfinished", resume=True, device="cpu", on_stage=lines.append
    )
    assert not [line for line in lines if "step 16/" in line], "it started again"
    assert_trained_as_then(copy, "unfinished")


def test_the_command_resumes_it_too(copy):
    observed.run("train", "unfinished.toml", "--out", "unfinished", "--resume", "--device", "cpu")
    assert_trained_as_then(copy, "unfinished")


def test_an_induction_model_is_read_and_trained_on_as_it_was_begun():
    resumed, again = (
        iclprobe.train("induction.toml", folder, resume=True, device="cpu")
        for folder in ("induction", "induction-done")
    )
    iclprobe.save(again, "saved")
    named = iclprobe.load("saved", task=iclprobe.tasks.Induction(span=2, vocabulary=12))
    for model in (resumed, again, iclprobe.load("saved"), named):
        now = model.predict(model.task.sample(4, observed.seeded(0))).flatten().tolist()
        assert lost(frozen("induction"), {"predictions": now}, 1e-4) == []
    iclprobe.train("induction.toml", "new", device="cpu")
    assert iclprobe.load("new").task.reads == "token"


def test_a_new_run_of_an_induction_sweep_is_read_as_the_old_ones(copy):
    (copy / "grid.toml").write_text('base = "induction.toml"\n[[grid]]\nseeds = [1, 0]\n')
    shutil.copytree(copy / "induction", copy / "old/runs/L1H1D4-d_vocab=13-seed0")
    runs = plan(copy / "grid.toml", copy / "old", NO_PLUGIN)
    found = [(run.recipe.task.reads, state) for run, state in runs]
    assert found == [("parity", "new"), ("parity", "partly trained")]


def test_resuming_a_finished_run_leaves_it_alone(copy):
    recipe = config(copy / "trained")["training"]["recipe"]
    before = stamps(copy / "trained")
    iclprobe.train(recipe, "trained", resume=True, device="cpu")
    assert before.items() <= stamps(copy / "trained").items()


def stamps(folder):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


def probes_again():
    """As docs/how-to/sweep.md says, another version probes the checkpoints again."""
    return version("iclprobe") != "0.1.0"


def test_a_sweep_knows_how_far_each_run_has_come(capsys):
    observed.run(*SWEEP, "--dry-run")
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert ("trained" if probes_again() else "finished") in lines[FINISHED].split()
    assert "partly trained" in lines[PARTLY_TRAINED]
    assert "new" in lines[NEW].split()


@pytest.mark.slow
def test_a_sweep_reuses_its_finished_run_and_finishes_the_rest(copy, capsys):
    finished = copy / "sweep/runs" / FINISHED
    before = stamps(finished)
    gate = json.loads(before["findings.json"][1])["tables"]["gate"]["columns"]
    observed.run(*SWEEP, "--workers", 1, "--device", "cpu")

    if probes_again():
        del before["findings.json"]
    assert [name for name in before if stamps(finished).get(name) != before[name]] == []
    assert f"{PARTLY_TRAINED}: step 3/" not in capsys.readouterr().err, "it started again"
    for name in (FINISHED, PARTLY_TRAINED, NEW):
        assert_trained_as_then(copy, f"sweep/runs/{name}")

    runs, gates = (pd.read_csv(copy / f"sweep/tables/{name}.csv") for name in ("runs", "gate"))
    assert observed.rows(runs, "model", "status") == dict.fromkeys(
        (FINISHED, PARTLY_TRAINED, NEW), "finished"
    )
    assert lost(gate["effect"], gates.query("model == @FINISHED")["effect"].tolist(), 1e-4) == []
    now = observed.rows(gates, "model condition counterfactual")
    assert lost(THEN["sweep"]["gate"], now, 1e-4) == []
    assert lost(frozen("reports")["sweep"], observed.report(copy / "sweep")) == []
