import json
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch

import iclprobe
from iclprobe.analysis.cli import main
from iclprobe.analysis.plugins import read_plugin
from iclprobe.analysis.theory import chosen_roles
from iclprobe.trained_models.tasks import TASKS, named_task

EXAMPLE = Path(__file__).parents[1] / "examples" / "recall.py"
PLUGIN = read_plugin(EXAMPLE)
(Recall,) = [task for theory in PLUGIN.theories for task in theory.tasks]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "recall"
    recipe = str(EXAMPLE.with_suffix(".toml"))
    assert main(["train", recipe, "--plugin", str(EXAMPLE), "--out", str(folder)]) == 0
    return folder


def refusal(capsys, *words):
    assert main([str(word) for word in words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def adding(method, message):
    return "    def _batch", f"    def {method}\n    def _batch", message


@pytest.mark.slow
def test_the_example_is_defined_trained_probed_and_supported(trained, tmp_path):
    words = ["probe", trained, "--plugin", EXAMPLE, "--out", tmp_path, "--prompts", 256]
    assert main([str(word) for word in words]) == 0
    verdicts = pd.read_csv(tmp_path / "tables" / "verdicts.csv")
    assert verdicts[["role", "heads", "verdict"]].values.tolist() == [
        ["key-match", "L0H0", "supported"]
    ]


def test_from_python_a_task_is_an_object_and_nothing_stays_registered(trained, tmp_path):
    recipe = {"task": Recall(), "model": {"n_layers": 1, "d_model": 16}, "training": {"steps": 2}}
    lines = []
    stalled = iclprobe.train(recipe, tmp_path, on_stage=lines.append)
    assert len(lines) == 1 and "plateau" in lines[0]
    assert iclprobe.train(recipe, tmp_path, resume=True).fingerprint() == stalled.fingerprint()

    models = [iclprobe.load(trained, tasks=[Recall]), stalled]
    verdicts = iclprobe.compare(models, PLUGIN.roles, prompts=128).verdicts
    assert verdicts.iloc[0].tolist() == ["supported", "refuted"]
    with pytest.raises(iclprobe.InputError, match=r"unknown task 'recall'.*--plugin"):
        iclprobe.load(trained)


def test_a_checkpoint_names_its_task_and_no_code(trained):
    assert json.loads((trained / "config.json").read_text())["task"] == {
        "name": "recall",
        "keys": 4,
    }


def test_a_plugin_adds_a_role_to_a_built_in_task(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from dataclasses import replace\nfrom iclprobe import roles_for\n"
        "from iclprobe.tasks import SparseRetrieval\n"
        "def roles(task): return [replace(roles_for(task)[0], name='mine')]\n",
        encoding="utf-16",
        newline="\r\n",
    )
    plugin, task = read_plugin(tmp_path / "mine.py"), iclprobe.tasks.SparseRetrieval()
    assert not any(theory.tasks for theory in plugin.theories)
    names = [role.name for role in iclprobe.roles_for(task)]
    assert [role.name for role in chosen_roles(task, plugin.roles)] == [*names, "mine"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch\n", "import torch(\n", "SyntaxError"),
        ("import torch\n", "import tortch\n", "(mine.py, line 5) raised ModuleNotFoundError"),
        ('name: str = "recall"', "", "Recall has no name"),
        ('"recall"', '"sparse-retrieval"', "has the name of SparseRetrieval"),
        ("def ideal", "def best", "Recall lacks ideal"),
        ("regions:", "areas:", "Recall lacks regions"),
        ('("gaussian",)', '("gaussian")', "conditions must be a tuple"),
        ("return (self.keys,)", "return (self.keys + 1,)", "readout_positions must rise"),
        ("generator=generator).argsort", ").argsort", "sample gives other prompts"),
        (".double()", "", "values from sample is torch.float32, not torch.float64"),
        (
            "return batch.targets",
            "return batch.targets[:, 0]",
            "ideal has shape (64,), not (64, 1)",
        ),
        ("return batch.targets", "return batch.targets / 0", "ideal holds NaN or infinite"),
        ('masks={"context"', 'masks={"before"', "no mask for the region 'context'"),
        ('batch.hidden["asked"] +', 'batch.hidden["ask"] +', "counterfactual (mine.py, line"),
        ("shift = ", "batch.values.mul_(2); shift = ", "edits its batch in place"),
        ('"query"]', '"pair0"]', "token_names must give 5 distinct names"),
        adding("groups(self, b): return {'a': b.targets[:, 0].gt(0).long()}", "not torch.bool"),
        adding("variables(self, b): return {'v': b.targets}", "(64, 1), not (64, 5, 1)"),
        adding("variables(self, b): return [b.targets]", "variables gives a list, not a dict"),
        adding("readout(self, outputs): return outputs[..., :1]", "readout has shape (64, 1, 1)"),
        adding("sample_stage(self, prompts): pass", "sample_stage() takes 2 positional"),
        adding("join(self, context, query): return 1 / 0", "raised ZeroDivisionError"),
        (
            "    def _batch",
            "    training_conditions: ClassVar = ('gauss',)\n    def _batch",
            "some of",
        ),
        ("weights=same_key", "weights=lambda batch: batch.values[:, 0]", "(batch, query, key)"),
        ("one_hot.mT", "one_hot", "role 'key-match': same_key (mine.py, line"),
        ('queries="query"', 'queries="querry"', "did you mean 'query'?"),
        ('CausalTest("rekey"', 'CausalTest("rekay"', "did you mean 'rekey'?"),
        ('"content"', '"contents"', "did you mean 'content'?"),
        ("[key_match] if", "[key_match, key_match] if", "two roles are called key-match"),
        ("[key_match] if", "[] if", "has no roles to test"),
        ("[key_match] if", "key_match if", "the plugin's roles"),
    ],
)
def test_a_broken_plugin_is_told_how(trained, tmp_path, capsys, old, new, message):
    source = EXAMPLE.read_text()
    assert old in source
    (tmp_path / "mine.py").write_text(source.replace(old, new, 1))
    words = ["probe", trained, "--plugin", tmp_path / "mine.py", "--out", tmp_path / "out"]
    assert message in refusal(capsys, *words)
    assert not (tmp_path / "out").exists()


def test_a_plugin_that_is_missing_or_empty_is_refused(trained, tmp_path, capsys):
    assert "cannot read" in refusal(capsys, "probe", trained, "--plugin", tmp_path / "none.py")
    shutil.copy(EXAMPLE.with_suffix(".toml"), tmp_path / "recipe.py")
    assert "NameError" in refusal(capsys, "probe", trained, "--plugin", tmp_path / "recipe.py")
    (tmp_path / "empty.py").touch()
    assert "neither" in refusal(capsys, "probe", trained, "--plugin", tmp_path / "empty.py")


def test_a_task_cannot_be_stored_under_another_name():
    with pytest.raises(iclprobe.InputError, match="cannot be renamed"):
        named_task(iclprobe.tasks.SparseRetrieval(name="vector-retrieval"))


def test_a_wrong_theory_of_the_example_is_refuted(trained):
    model = iclprobe.load(trained, tasks=[Recall])
    (role,) = chosen_roles(model.task, PLUGIN.roles)
    previous = replace(
        role,
        name="previous",
        weights=lambda batch: torch.ones(4).diag(-1).expand(len(batch), -1, -1),
        depends_on="position",
    )
    assert iclprobe.probe(model, [previous], prompts=128).verdicts["verdict"].item() == "refuted"


def test_a_model_that_is_put_to_another_task_says_so():
    model = iclprobe.load("retrieval-mixed", task="sparse-retrieval,m=4")
    assert model.task.m == 4 and "another task: sparse-retrieval with m = 5," in model.origin


@pytest.mark.parametrize("name", TASKS)
def test_the_built_in_tasks_keep_the_interface(name):
    from iclprobe.trained_models.tasks.interface import check_interface

    task = TASKS[name]()
    check_interface(task)
    assert named_task(task.model_dump()) == task
