"""A run's snapshots, drawn against the step."""

from dataclasses import replace

import pandas as pd
import pytest

from iclprobe import compare, load, save, train
from iclprobe.analysis.cli import main
from iclprobe.analysis.loading import snapshots
from iclprobe.analysis.report.training_page import onsets, opening
from iclprobe.probes.linear import untrained_twin

pytestmark = pytest.mark.lens

RECIPE = {
    "task": {"name": "sparse-retrieval", "m": 3, "examples": 3},
    "model": {"n_layers": 1, "d_model": 8},
    "training": {"steps": 4, "snapshot_every": 2},
}


def at_step(model, step, recipe=RECIPE):
    config = model.config.model_copy(update={"training": {"recipe": recipe, "step": step}})
    return replace(model, config=config, name=f"at-{step}")


@pytest.fixture(scope="module")
def built():
    return load("construction:one-sparse,m=3,examples=3")


@pytest.mark.slow
def test_an_onset_is_the_step_from_which_a_thing_always_holds(built):
    blank = untrained_twin(built, 0)
    # Out of order, and it works at step 10 but not at step 20.
    models = [at_step(built, 30), at_step(blank, 20), at_step(built, 10), at_step(built, 40)]
    run = compare(models, prompts=128)
    found = onsets(run).query("condition == 'rademacher'")
    assert set(found["step"]) == {30}
    expected = {"the task is learned", "running-set is the best program"}
    assert expected | {"consistent-set (prediction) is played"} <= set(found["event"])
    (figure,) = run.figures.values()
    line = figure.axes[-1].lines[0]
    assert line.get_label() == "running-set" and list(line.get_xdata()) == [10, 20, 30, 40]
    assert list(line.get_ydata()) == pytest.approx([1, 0, 1, 1], abs=0.05)


def test_the_opening_says_that_a_run_is_unfinished_and_what_its_encoding_gives_away():
    model = load("construction:s-sparse,m=3,examples=4")
    text = opening(compare([at_step(model, 0), at_step(model, 2)], prompts=16))
    assert "from step 0 to 2 of 4." in text and "reads the hidden hypothesis" in text


@pytest.mark.slow
def test_other_runs_and_equal_steps_are_compared_as_usual(built):
    other = at_step(built, 2, RECIPE | {"seed": 1})
    for second in (other, at_step(built, 1), built):
        assert not compare([at_step(built, 1), second], prompts=16).steps


@pytest.mark.slow
def test_probing_a_folder_of_snapshots_draws_the_whole_run(tmp_path, capsys):
    train(RECIPE, tmp_path / "run")
    folder = tmp_path / "run" / "snapshots"
    assert snapshots(str(tmp_path / "run")) == []
    assert main(["probe", str(folder), "--prompts", "16", "--out", str(tmp_path / "out")]) == 0
    assert "3 snapshots of one run, from step 0 to 4" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "out").glob("figures/*.png")] == ["training.png"]
    assert list(pd.read_csv(tmp_path / "out/tables/programs.csv")["step"].unique()) == [0, 2, 4]


@pytest.mark.slow
def test_two_runs_snapshots_are_told_apart_by_their_runs(tmp_path):
    for seed, name in enumerate("ab"):
        train(RECIPE | {"seed": seed}, tmp_path / name)
    folders = [str(tmp_path / name / "snapshots") for name in "ab"]
    assert main(["compare", *folders, "--prompts", "16", "--out", str(tmp_path / "out")]) == 0
    names = pd.read_csv(tmp_path / "out/tables/verdicts.csv")["model"].unique()
    assert list(names[2:5]) == ["a", "b/step-000000", "b/step-000002"]


def test_an_unfinished_runs_old_checkpoint_is_left_out(tmp_path, built):
    for name in ("snapshots/step-000000", "snapshots/step-000002", "."):
        save(built, tmp_path / name)
    (tmp_path / "resume.pt").touch()
    assert len(snapshots(str(tmp_path / "snapshots"))) == 2
