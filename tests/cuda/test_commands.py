"""Every command writes on a GPU the tables that it writes on the CPU."""

import json
from pathlib import Path

import pandas as pd
import pytest
from byte_model import save_byte_model
from release.compatible import STORED
from tiny_models import save_language_model

from iclprobe.analysis.cli import main

pytestmark = pytest.mark.cuda

DEVICES = ("cpu", "cuda")
EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = [a + b * n for a in "bdfgkp" for b, n in (("a", 1), ("o", 2), ("u", 3))]


@pytest.fixture
def agree(tmp_path):
    def check(*command):
        for device in DEVICES:
            options = ["--device", device, "--out", str(tmp_path / device)]
            assert main([*map(str, command), *options]) == 0
            assert json.loads((tmp_path / device / "run.json").read_text())["device"][:3] in device
        expected, found = (tables(tmp_path / device) for device in DEVICES)
        assert expected and list(found) == list(expected)
        for name, table in expected.items():
            pd.testing.assert_frame_equal(
                found[name], table, check_dtype=False, atol=1e-3, rtol=1e-3, obj=name
            )

    return check


def tables(folder):
    apart = ["device", "seconds"]
    paths = sorted(folder.glob("tables/*.csv"))
    return {path.name: pd.read_csv(path).drop(columns=apart, errors="ignore") for path in paths}


@pytest.mark.parametrize(
    "model",
    [
        "retrieval-mixed",
        "retrieval-paper-block",
        "regression-relu",
        "regression-task-mixture",
        "construction:one-sparse,m=3,examples=3",
        "construction:ridge,d=2,steps=2",
    ],
)
def test_probe(agree, model):
    agree("probe", model, "--prompts", 64)


def test_probe_with_fits(agree):
    agree("probe", STORED / "trained", "--prompts", 64, "--fit")


def test_probe_with_a_plugin(agree):
    agree("probe", STORED / "recall", "--plugin", EXAMPLES / "recall.py", "--prompts", 64)


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("gpt2", "induction,span=2,vocabulary=20"),
        ("pythia", "induction,span=2,vocabulary=20"),
        ("gemma", "text-retrieval,m=2,examples=3"),
    ],
)
def test_probe_of_a_language_model(agree, tmp_path, kind, task):
    agree("probe", save_language_model(kind, tmp_path / kind), "--task", task, "--prompts", 16)


@pytest.fixture
def lm(tmp_path):
    """A language model, and beside it prompts of unequal length and word pairs."""
    prompts = {"prompt": [f"{word} {{{{who:x}}}}=" for word in WORDS], "answer": "2"}
    prompts |= {"counterfactual": [f"{word} {{{{who:y}}}}=" for word in WORDS]}
    pairs = {"input": WORDS, "label": [word.upper()[:2] for word in WORDS]}
    pd.DataFrame(prompts | {"counterfactual_answer": "3"}).to_csv(tmp_path / "a.csv", index=False)
    pd.DataFrame(pairs).to_csv(tmp_path / "b.csv", index=False)
    return save_byte_model(tmp_path / "lm", "llama", 2)


@pytest.mark.parametrize(
    ("command", "task"), [("probe", "a.csv"), ("probe", "b.csv,shots=3"), ("circuit", "a.csv")]
)
def test_own_prompts(agree, lm, command, task):
    agree(command, lm, "--task", lm.with_name(task))


def test_compare(agree):
    agree("compare", "retrieval-vector", "construction:vector", "--prompts", 64)


@pytest.mark.parametrize("model", [STORED / "trained", "construction:one-sparse,m=3,examples=3"])
def test_circuit(agree, model):
    agree("circuit", model, "--prompts", 64)


def test_sweep(agree):
    agree("sweep", STORED / "sweep.toml")


@pytest.mark.parametrize(
    "experiment",
    [
        *("retrieval-figures", "sample-complexity", "label-noise", "deflation", "differences"),
        *("gradient-descent", "rates", "regression-curves", "algorithm-selection"),
    ],
)
def test_replicate(agree, experiment):
    agree("replicate", experiment)


def test_segment(lm, tmp_path, capsys):
    (prompt := tmp_path / "prompt.txt").write_text("a = b, c; d = e, f; g = h, i; j =")
    found = []
    for device in DEVICES:
        assert main(["segment", str(prompt), "--lm", str(lm), "--json", "--device", device]) == 0
        found.append(json.loads(capsys.readouterr().out))
    rankings = [pd.DataFrame(one["ranking"]) for one in found]
    assert len(rankings[0]) > 1 and found[0]["examples"] == found[1]["examples"]
    pd.testing.assert_frame_equal(*rankings, atol=1e-3)
