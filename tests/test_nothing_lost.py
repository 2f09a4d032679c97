import json
import shutil
from itertools import count
from pathlib import Path

import pandas as pd
import pytest
import torch

import iclprobe
from iclprobe import InputError
from iclprobe.analysis.cli import main
from iclprobe.analysis.replicate import stored
from iclprobe.analysis.replicate.experiment import Setup
from iclprobe.analysis.report.folder import report_folder
from iclprobe.analysis.report.page import Page, provenance
from iclprobe.trained_models.training.learner import Learner

RECIPE = {
    "task": {"name": "sparse-retrieval", "m": 2, "examples": 2},
    "model": {"n_layers": 1, "d_model": 4},
    "training": {"steps": 3, "batch_size": 2, "snapshot_every": 2},
}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"model": "mine"}')


def are_intact(folder, *names):
    return all((folder / name).read_text() == '{"model": "mine"}' for name in names)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupt(*arguments):
    raise KeyboardInterrupt


def stopped_run(folder):
    recipe = RECIPE | {"training": RECIPE["training"] | {"evaluate_every": 1}}
    with pytest.raises(KeyboardInterrupt):
        iclprobe.train(recipe, folder, on_stage=interrupt)


def assert_refused(folder, name, **options):
    before = contents(folder)
    with pytest.raises(InputError, match=rf"{name} .*was not written by iclprobe"):
        iclprobe.train(RECIPE, folder, **options)
    assert contents(folder) == before


def report(folder, *tables):
    template = folder.with_name("page.html")
    template.write_text("a page")
    page = Page(template, provenance("probe", {}), dict.fromkeys(tables, pd.DataFrame([1])), {})
    with report_folder(folder, overwrite=True) as stage:
        page.write(stage)


@pytest.mark.parametrize("has_a_list", [True, False])
def test_a_new_report_keeps_the_users_files_among_its_own(has_a_list, tmp_path):
    out, mine = tmp_path / "out", ("figures/mine.png", "tables/drafts/a.csv", "notes.txt")
    report(out, "a", "stale")
    if not has_a_list:
        run = json.loads((out / "run.json").read_text())
        (out / "run.json").write_text(json.dumps({k: v for k, v in run.items() if k != "files"}))
    put(out, *mine)
    for _ in range(2):
        report(out, "a", "b")
        assert are_intact(out, *mine) and (out / "tables/b.csv").exists()
        assert (out / "tables/stale.csv").exists() != has_a_list


def test_a_new_report_never_moves_the_users_files(tmp_path):
    report(out := tmp_path / "out", "a")
    put(out, "tables/mine.csv")
    (out / "figures/empty").mkdir()
    before = (out / "tables/mine.csv").stat().st_ino
    report(out, "b")
    assert (out / "tables/mine.csv").stat().st_ino == before and (out / "figures/empty").is_dir()


@pytest.mark.parametrize("error", [PermissionError, KeyboardInterrupt])
def test_an_overwrite_that_fails_at_any_move_changes_nothing(error, tmp_path, monkeypatch):
    report(out := tmp_path / "out", "a", "stale")
    put(out, "figures/mine.png")
    before, rename = contents(out), Path.rename

    def failing(source, target):
        if next(moves) == 0:
            raise error
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", failing)
    for last in range(8):  # Four files move out, and four in.
        moves = count(-last)
        with pytest.raises(error):
            report(out, "a", "b")
        assert contents(out) == before


def test_a_link_in_the_place_of_a_reports_folder_is_not_replaced(tmp_path):
    report(out := tmp_path / "out", "a")
    (out / "tables").symlink_to((out / "tables").rename(tmp_path / "paper"))
    with pytest.raises(InputError, match="tables was not written by iclprobe"):
        report(out, "b")
    assert (out / "tables").is_symlink()


def test_a_users_file_with_the_name_of_a_new_table_is_not_replaced(tmp_path):
    report(tmp_path / "out", "a")
    put(tmp_path / "out", "tables/b.csv")
    with pytest.raises(InputError, match=r"b\.csv was not written by iclprobe"):
        report(tmp_path / "out", "b")
    assert are_intact(tmp_path / "out", "tables/b.csv") and (tmp_path / "out/tables/a.csv").exists()


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "curve.csv", "snapshots/step-000000/config.json"]
)
def test_training_never_replaces_a_file_from_elsewhere(name, tmp_path):
    put(tmp_path, name)
    with pytest.raises(InputError, match="was not written by iclprobe"):
        iclprobe.train(RECIPE, tmp_path, overwrite=True)
    assert are_intact(tmp_path, name) and not (tmp_path / "resume.pt").exists()


def test_training_again_clears_only_its_own_snapshots(tmp_path):
    iclprobe.train(RECIPE, tmp_path)
    mine = (
        "snapshots/holiday.jpg",
        "snapshots/step-000000/notes.txt",
        "snapshots/best/config.json",
    )
    put(tmp_path, *mine)
    iclprobe.train(RECIPE | {"training": {"steps": 1}}, tmp_path, overwrite=True)
    assert are_intact(tmp_path, *mine) and not list(tmp_path.glob("snapshots/*/*.safetensors"))
    assert not (tmp_path / "snapshots/step-000002").exists()


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"overwrite": True}])
@pytest.mark.parametrize("is_torch", [False, True])
def test_a_users_resume_file_is_no_run(is_torch, options, tmp_path):
    put(tmp_path, "resume.pt", "model.safetensors", "curve.csv")
    if is_torch:
        torch.save({"recipe": "mine", "weight": torch.ones(2)}, tmp_path / "resume.pt")
    assert_refused(tmp_path, "resume.pt", **options)


def test_the_advice_on_a_damaged_resume_state_works(tmp_path):
    stopped_run(out := tmp_path / "out")
    (out / "resume.pt").write_bytes((out / "resume.pt").read_bytes()[:999])
    with pytest.raises(InputError, match="is damaged; start again with --overwrite"):
        iclprobe.train(RECIPE, out, resume=True)
    again, fresh = (iclprobe.train(RECIPE, at, overwrite=True) for at in (out, tmp_path / "fresh"))
    assert again.fingerprint() == fresh.fingerprint()


@pytest.mark.parametrize("name", ["model.safetensors", "curve.csv"])
def test_an_unfinished_run_does_not_own_what_it_has_yet_to_write(name, tmp_path):
    stopped_run(tmp_path)
    put(tmp_path, name)
    assert_refused(tmp_path, name, overwrite=True)


@pytest.mark.parametrize("had_a_model", [False, True])
def test_resuming_keeps_a_model_that_was_saved_there_since(had_a_model, tmp_path, monkeypatch):
    mine, out = iclprobe.train(RECIPE | {"seed": 1}, tmp_path / "mine"), tmp_path / "out"
    if had_a_model:
        iclprobe.train(RECIPE, out)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Learner, "advance", interrupt)
        iclprobe.train(RECIPE, out, overwrite=True)
    iclprobe.save(mine, out, overwrite=True)
    before = contents(out)
    with pytest.raises(InputError, match="was saved after this run began"):
        iclprobe.train(RECIPE, out, resume=True)
    assert contents(out) == before

    (out / "model.safetensors").unlink()
    (out / "config.json").unlink()
    resumed = iclprobe.train(RECIPE, out, resume=True)
    whole = iclprobe.train(RECIPE, tmp_path / "b")
    assert resumed.fingerprint() == whole.fingerprint()


def test_a_saved_model_brings_no_curve_and_is_no_snapshot(tmp_path):
    model = iclprobe.train(RECIPE, tmp_path / "run")
    iclprobe.save(model, tmp_path / "a")
    put(tmp_path / "a", "curve.csv")
    assert_refused(tmp_path / "a", "curve.csv", overwrite=True)

    iclprobe.save(model, tmp_path / "b/snapshots/step-000003")
    mine = contents(tmp_path / "b")
    for _ in range(2):
        iclprobe.train(RECIPE, tmp_path / "b", overwrite=True)
        assert mine.items() <= contents(tmp_path / "b").items()

    iclprobe.save(model, tmp_path / "run/snapshots/step-000002", overwrite=True)
    assert_refused(tmp_path / "run", "config.json", overwrite=True)


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("change", [{"seed": 1}, {"model": {"n_layers": 2, "d_model": 4}}])
def test_another_runs_snapshot_is_kept(change, is_finished, tmp_path):
    out, step = tmp_path / "out", "snapshots/step-000002"
    iclprobe.train(RECIPE | change, tmp_path / "other")
    iclprobe.train(RECIPE, out) if is_finished else stopped_run(out)
    shutil.copytree(tmp_path / "other" / step, out / step, dirs_exist_ok=True)
    assert_refused(out, "config.json", overwrite=True)

    theirs = contents(out / step)
    iclprobe.train(RECIPE | {"training": {"steps": 1}}, out, overwrite=True)
    assert contents(out / step) == theirs and not (out / "snapshots/step-000000").exists()


def test_a_snapshot_from_before_a_setting_existed_is_the_runs_own(tmp_path):
    iclprobe.train(RECIPE, tmp_path)
    path = tmp_path / "snapshots/step-000000/config.json"
    config = json.loads(path.read_text())
    del config["training"]["recipe"]["training"]["targets"]
    path.write_text(json.dumps(config))
    iclprobe.train(RECIPE | {"training": {"steps": 1}}, tmp_path, overwrite=True)
    assert not (tmp_path / "snapshots").exists()


def test_the_advice_after_an_interrupted_overwrite_works(tmp_path, monkeypatch, capsys):
    recipe, out = tmp_path / "recipe.toml", tmp_path / "out"
    recipe.write_text(
        'task = {name = "sparse-retrieval", m = 2, examples = 2}\n'
        "model = {n_layers = 1, d_model = 4}\ntraining = {steps = 2, batch_size = 2}\n"
    )
    iclprobe.train(RECIPE, out)
    old = (out / "model.safetensors").read_bytes()
    command = ["train", str(recipe), "--out", str(out), "--overwrite"]
    with monkeypatch.context() as patched:
        patched.setattr(Learner, "advance", interrupt)
        assert main(command) != 0
    assert "with --resume in place of --overwrite" in capsys.readouterr().err
    assert (out / "model.safetensors").read_bytes() == old
    assert main([*command, "--resume"]) == 2 and main([*command[:-1], "--resume"]) == 0
    assert iclprobe.load(out).fingerprint() == iclprobe.train(recipe, tmp_path / "b").fingerprint()


@pytest.mark.parametrize("name", ["runs.csv", "provenance.json"])
def test_retraining_refuses_a_users_table_before_any_experiment(name, tmp_path, capsys):
    put(tmp_path / "results/pretraining", name)
    options = ["--retrain", str(tmp_path), "--out", str(tmp_path / "out")]
    assert main(["replicate", "deflation", "pretraining", *options]) == 2
    said = capsys.readouterr().err
    assert f"{name} was not written by iclprobe" in said and "Running" not in said
    assert are_intact(tmp_path / "results/pretraining", name)


def test_retraining_replaces_only_the_tables_that_it_listed(tmp_path):
    def retrain(name, value):
        found = stored.results({name: pd.DataFrame({"x": [value]})}, {}, 16, 0)
        return stored.obtain(tmp_path / "trial", Setup(retrain=tmp_path), lambda *_: found).tables

    put(tmp_path / "results/trial", "b.csv")
    assert [retrain("a", value)["a"]["x"].item() for value in (1, 2)] == [1, 2]
    with pytest.raises(InputError, match=r"b\.csv was not written by iclprobe"):
        retrain("b", 3)
    assert are_intact(tmp_path / "results/trial", "b.csv")


def test_saving_never_replaces_another_librarys_model(random_model, tmp_path):
    put(tmp_path, "config.json", "model.safetensors")
    with pytest.raises(InputError, match="was not written by iclprobe"):
        iclprobe.save(random_model(), tmp_path, overwrite=True)
    assert are_intact(tmp_path, "config.json", "model.safetensors")


def test_another_tools_config_with_our_keys_is_not_replaced(tmp_path):
    (tmp_path / "config.json").write_text('{"format": "pt", "task": "qa", "model": "gpt"}')
    put(tmp_path, "model.safetensors")
    assert_refused(tmp_path, "config.json", overwrite=True)
