"""Whole reports on the optional parts, and what they record."""

import json
import pickle

import pandas as pd
import pytest
import torch

import iclprobe
from iclprobe.analysis.cli import main
from iclprobe.analysis.figures.attention import against_quantities
from iclprobe.circuits.engine.native import library
from iclprobe.probes.attention import score_heads
from iclprobe.tasks import LinearRegression
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model


@pytest.mark.slow
@pytest.mark.lens
def test_every_architecture_gets_a_whole_probe(any_model):
    tables = iclprobe.probe(any_model, prompts=16).tables
    assert tables["patching"]["effect"].abs().max() > 0
    assert tables["attention"]["mass"].dropna().between(0, 1 + 1e-9).all()


def test_findings_can_be_pickled_with_their_model(random_model):
    found = iclprobe.probe(random_model(dtype=torch.float32), prompts=32)
    again, batch = pickle.loads(pickle.dumps(found)), found.model.task.sample(4, stream(0))
    pd.testing.assert_frame_equal(again.verdicts, found.verdicts)
    assert torch.equal(again.model.predict(batch), found.model.predict(batch))


def test_signed_attention_is_scored_by_size_whatever_its_sign(random_model):
    model = random_model(attention="linear")
    flips = {n: -w for n, w in model.weights.items() if n.endswith(("W_Q", "b_Q", "W_O"))}
    twin, batch = Model(model.config, {**model.weights, **flips}), model.task.sample(16, stream(0))
    roles = iclprobe.roles_for(model.task)
    own, flipped = (score_heads(each, batch, roles) for each in (model, twin))
    for role in roles:
        assert (own[role].mean("mass") > 0).all() and (own[role].mean("mass") < 1).all()
        torch.testing.assert_close(own[role].mean("lift"), flipped[role].mean("lift"))


def test_a_linear_head_follows_a_signed_quantity(random_model):
    task = LinearRegression(d=3, examples=9, layout="encoder")
    sizes = dict(n_layers=1, n_heads=1, d_model=4, d_head=4, attn_only=True)
    model = random_model(0, task, attention="linear", normalization_type=None, **sizes)
    inputs = torch.diag(torch.tensor([1.0, 1, 1, 0]))
    for name, weight in model.weights.items():
        written = {"W_E": torch.eye(4), "W_Q": inputs, "W_K": inputs}
        weight.copy_(written.get(name.rpartition(".")[2], torch.zeros(())))
    primal, dual = score_heads(model, task.sample(64, stream(0)), iclprobe.roles_for(task)).values()
    assert dual.mean("lift") > 0.99 and primal.mean("lift") < 0.2


def test_negative_weights_are_drawn():
    points = pd.DataFrame({"head": "L0H0", "quantity": "x", "value": [-1, 1], "attention": [-3, 2]})
    low, high = against_quantities({"any": points}).axes[0].get_ylim()
    assert low < -3 and high > 2


@pytest.mark.slow
def test_the_report_on_signed_attention_says_what_it_leaves_out(random_model, tmp_path):
    findings = iclprobe.probe(random_model(attention="linear"), prompts=16)
    assert findings.tables["knockout"].empty
    assert "have no meaning for such weights" in findings.write(tmp_path).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["1", "0"])
def test_run_json_says_whether_the_accelerator_ran(tmp_path, monkeypatch, setting):
    monkeypatch.setenv("ICLPROBE_NATIVE", setting)
    name = "construction:one-sparse,m=2,examples=2"
    assert main(["probe", name, "--prompts", "16", "--out", str(tmp_path)]) == 0
    run = json.loads((tmp_path / "run.json").read_text())
    ran = setting == "1" and not isinstance(library(), str)
    assert run["accelerator"] == run["models"][0]["accelerator"]
    assert run["accelerator"]["ran"] == ran and ("reason" in run["accelerator"]) != ran
