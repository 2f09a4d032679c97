"""A `Theory`: through `--plugin` and from Python, and on subclasses of its tasks."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import pandas as pd
import pytest

import iclprobe
from iclprobe import InputError, Theory, tasks
from iclprobe.analysis.cli import main
from iclprobe.analysis.plugins import read_plugin
from iclprobe.analysis.report import page
from iclprobe.analysis.theory import chosen_roles, named
from iclprobe.analysis.verdicts.circuit_study import construction_for
from iclprobe.trained_models.tasks import TASKS

EXAMPLE = Path(__file__).parents[1] / "examples" / "short.py"
THEORY = read_plugin(EXAMPLE).theories[0]
(Short,) = THEORY.tasks
GRID = """
prompts = 16
task = { name = "short" }
model = { n_layers = 1, d_model = 4 }
training = { steps = 2, batch_size = 4, optimizer = "adam" }
[[grid]]
seeds = [0]
"""


@pytest.fixture(autouse=True)
def no_saved_figures(monkeypatch):
    monkeypatch.setattr(page, "_save", lambda figures, folder: dict.fromkeys(figures, ""))


def command(*words, plugin=EXAMPLE):
    return main([str(word) for word in (*words, "--plugin", plugin)])


def labels(roles):
    return [role.label for role in roles]


def renamed(kind):
    class Renamed(kind):
        name: str = "renamed"

    return Renamed


@pytest.mark.parametrize("name", TASKS)
def test_a_renamed_subclass_keeps_its_roles_and_studies(name):
    usual, own = TASKS[name](), renamed(TASKS[name])()
    assert labels(iclprobe.roles_for(own)) == labels(iclprobe.roles_for(usual)) != []
    assert named("studies", task=own) == named("studies", task=usual)


def test_the_nearest_parent_decides_the_roles_and_the_construction():
    task = renamed(tasks.VectorRetrieval)(m=4, examples=3)
    names = {role.name for role in iclprobe.roles_for(task)}
    assert names == {"label-aggregation", "hypothesis-broadcast", "bit-search"}
    assert construction_for(task).name == "construction:vector,m=4,examples=3"


@pytest.mark.lens
@pytest.mark.slow
def test_a_renamed_regression_task_is_studied_and_reported(tmp_path):
    built = "construction:ridge,d=2,examples=7,steps=1"
    task = renamed(tasks.LinearRegression)(**dict(iclprobe.load(built).task) | {"name": "renamed"})
    found = iclprobe.probe(iclprobe.load(built, task=task), prompts=16)
    assert "algorithm_answers" in found.tables
    html = found.write(tmp_path).read_text()
    assert 'href="#algorithms"' in html and 'id="algorithm-answers"' in html


def test_own_roles_replace_inherited_ones_of_their_name_and_those_that_no_longer_fit():
    class Unmoved(Short):
        counterfactuals: ClassVar = {"relabel": "changes the hypothesis"}

    usual = iclprobe.roles_for(Short())
    mine = Theory("mine", roles=lambda task: [replace(usual[-1], source="mine")])
    found = chosen_roles(Short(), mine)
    assert labels(found) == labels(usual) and found[-1].source == "mine"
    kept = [role for role in usual if role.test.counterfactual == "relabel"]
    assert labels(chosen_roles(Unmoved(), mine)) == labels(kept)


def test_a_theory_says_nothing_of_other_tasks():
    task = tasks.SparseRetrieval()
    assert labels(chosen_roles(task, THEORY)) == labels(iclprobe.roles_for(task))
    assert named("studies", THEORY, task) == {}


@pytest.mark.lens
@pytest.mark.slow
def test_a_plugins_construction_is_probed_with_its_roles_and_studies(tmp_path):
    assert command("probe", "construction:short,m=2", "--prompts", 32, "--out", tmp_path) == 0
    verdicts = pd.read_csv(tmp_path / "tables/verdicts.csv")
    assert {"label-match", "previous-token"} <= set(verdicts["role"])
    assert pd.read_csv(tmp_path / "tables/study_errors.csv")["largest_error"].max() < 1e-3
    html = (tmp_path / "report.html").read_text()
    assert "How far is each prediction from the ideal?" in html and "largest error" in html
    arguments = json.loads((tmp_path / "run.json").read_text())["arguments"]
    assert (arguments["model"], arguments["task"]["m"]) == ("construction:short,m=2", 2)


@pytest.mark.slow
@pytest.mark.lens
def test_python_takes_a_theory_and_nothing_stays_registered(tmp_path):
    recipe = {"task": {"name": "short"}, "model": {"n_layers": 1, "d_model": 4}}
    iclprobe.train(recipe | {"training": {"steps": 1}}, tmp_path, theory=THEORY)
    models = [iclprobe.load(name, theory=THEORY) for name in (tmp_path, "construction:short")]
    comparison = iclprobe.compare(models, THEORY, prompts=16)
    assert "previous-token" in set(comparison.table("verdicts")["role"])
    assert {type(found) for found in comparison.findings.values()} == {iclprobe.Findings}
    for name in (tmp_path, "construction:short"):
        with pytest.raises(InputError, match="unknown"):
            iclprobe.load(name)


def test_a_plugins_parts_are_listed_and_its_experiments_run(tmp_path, capsys):
    assert command("models") == command("replicate", "--list") == 0
    listed = capsys.readouterr().out
    for text in ("construction:short", "on short prompts", "exactness", "label-noise"):
        assert text in listed
    assert command("replicate", "--out", tmp_path) == 0
    claims = pd.read_csv(tmp_path / "tables/claims.csv")
    assert claims[["experiment", "held"]].values.tolist() == [["exactness", True]]
    assert "This example" in (tmp_path / "report.html").read_text()


@pytest.mark.lens
@pytest.mark.slow
def test_a_sweep_sends_its_plugin_to_a_worker_and_notices_when_it_changes(tmp_path, capsys):
    (tmp_path / "grid.toml").write_text(GRID)
    words = ("sweep", tmp_path / "grid.toml", "--out", tmp_path / "out", "--device", "cpu")
    assert command(*words) == 0
    assert "previous-token" in set(pd.read_csv(tmp_path / "out/tables/verdicts.csv")["role"])
    for change, state in (("", "finished"), ("# Changed.\n", "trained")):
        (tmp_path / "moved.py").write_text(EXAMPLE.read_text() + change)
        capsys.readouterr()
        assert command(*words, "--dry-run", plugin=tmp_path / "moved.py") == 0
        assert state in capsys.readouterr().out


PROBE = ("probe", "construction:short,m=2", "--prompts", 16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "old", "new", "message"),
    [
        (PROBE, "tasks=[Short]", "tasks=Short", "tasks must be a list"),
        (PROBE, "tasks=[Short]", "tasks=[Short()]", "not a task's class"),
        (PROBE, "roles=roles", "roles=roles(None)", "roles must be a function"),
        (PROBE, '{"errors": errors}', "[errors]", "studies must be a dict"),
        (PROBE, '"errors": errors', '"../a": errors', "cannot be a name"),
        (PROBE, '"short": exact', '"short": exact()', "constructions['short'] must be a function"),
        (PROBE, '"short": exact', '"ridge": exact', "two constructions are called 'ridge'"),
        (PROBE, "exact(m: int = 3)", "exact(n: int = 3)", "unknown key 'm'"),
        (PROBE, "task=Short(m=m))", "task=Short(m=m)).task", "gives a Short; return a Model"),
        (PROBE, "Short(m=m)", "1 / 0", "construction:short: exact (mine.py, line"),
        (PROBE, "worst.numpy()})", "worst.numpy()}).to_dict()", "return a DataFrame"),
        (PROBE, "amax(dim=0)", "amax(dim=5)", "study errors: errors (mine.py, line"),
        (("probe", "construction:short,m=x"), "", "", "m: input should be a valid integer"),
        (("replicate",), ', "most": 1e-3', "", "least or most"),
        (("replicate",), '"low": error, ', "", "measured, low, high"),
        (("replicate",), '"low": error', '"low": error + 1', "low, measured and high must rise"),
        (("replicate",), '"most": 1e-3', '"most": 0, "least": 1', "as must least and most"),
        (("sweep", "grid.toml"), '"move"', '"moove"', "did you mean 'move'?"),
    ],
)
def test_a_broken_theory_is_told_how(tmp_path, monkeypatch, capsys, words, old, new, message):
    monkeypatch.chdir(tmp_path)
    assert old in EXAMPLE.read_text()
    Path("mine.py").write_text(EXAMPLE.read_text().replace(old, new, 1))
    Path("grid.toml").write_text(GRID)
    assert command(*words, "--out", "out", plugin="mine.py") == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not Path("out").exists()


def test_what_is_no_theory_is_refused():
    with pytest.raises(InputError, match="is not a Theory"):
        iclprobe.load("retrieval-mixed", theory=Short)


INSTALLED = """
from iclprobe.trained_models.tasks import TASKS
assert "sparse-retrieval" in TASKS and not {"matplotlib", "seaborn"} & set(sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry",
    [
        "import iclprobe; iclprobe.load('retrieval-mixed')",
        "import iclprobe.weights",
        "from iclprobe.analysis.cli import main; assert main(['models']) == 0",
        *(
            pytest.param(entry, marks=pytest.mark.slow)
            for entry in (
                "import iclprobe.tasks",
                *(f"from iclprobe import {name}" for name in ("train", "save", "wrap", "probe")),
            )
        ),
    ],
)
def test_each_entry_point_installs_the_papers_in_a_new_process_and_draws_nothing(entry):
    subprocess.run([sys.executable, "-c", f"import sys; {entry}{INSTALLED}"], check=True)


def test_a_subclass_without_a_counterfactual_keeps_the_roles_that_it_can_test():
    class OnlyRelabel(iclprobe.tasks.SparseRetrieval):
        name: str = "only-relabel"
        counterfactuals: ClassVar = {"relabel": "changes the hypothesis"}

    every = iclprobe.roles_for(iclprobe.tasks.SparseRetrieval())
    expected = [role.label for role in every if role.test.counterfactual == "relabel"]
    assert [role.label for role in iclprobe.roles_for(OnlyRelabel())] == expected
    assert 0 < len(expected) < len(every)
