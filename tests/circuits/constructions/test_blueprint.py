import re
from pathlib import Path

import numpy as np
import pytest
import torch

from iclprobe.circuits.constructions import blueprint
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.weights import Blueprint, stack

TASK = SparseRetrieval(m=2, examples=3)
BATCH = TASK.sample(8, stream(0), "gaussian")


@pytest.fixture
def plan():
    plan = Blueprint(TASK)
    plan.token("x")
    plan.position("slot", torch.eye(3).repeat(3, 1))
    return plan


def test_the_documented_example_prints_what_the_page_shows(capsys):
    page = (Path(__file__).parents[3] / "docs/how-to/write-weights.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))


def test_signals_compute_what_tensors_do(plan):
    def formula(x, slot, join):
        mixed = (2 - slot * torch.tensor([1.0, 2, 3]) + x) @ torch.arange(6.0).double().view(3, 2)
        return join(torch.tensor([2.0, -1]) * mixed / 4, -x, np.float64(3) * slot - 1)

    resid = torch.randn(5, 4, generator=stream(0)).double()
    expected = formula(resid[:, :1], resid[:, 1:], lambda *parts: torch.cat(parts, dim=1))
    signal = formula(plan["x"], plan["slot"], stack)
    torch.testing.assert_close(signal.read(resid), expected)
    torch.testing.assert_close(signal[1:4].sum().read(resid)[:, 0], expected[:, 1:4].sum(dim=1))


@pytest.mark.parametrize("padding", [1, 9])
def test_logits_are_as_written_however_the_head_is_padded(plan, padding):
    x, slot = plan["x"], plan["slot"]
    plan.attend("other", [], stack(*[x] * padding))
    plan.relu("others", stack(*[slot] * padding))
    mean = plan.attend("mean", [(x, 0.5 * x + 1), (2, slot[0])], 3 * x - 1)
    model = plan.assemble(plan.relu("size", stack(mean, -mean), [1, 1]) + 2)

    values = BATCH.values
    logits = values @ (0.5 * values + 1).mT + 2 * (torch.arange(9) % 3 == 0)
    pattern = (logits + torch.full((9, 9), -torch.inf).triu(1)).softmax(dim=-1)
    expected = (pattern @ (3 * values - 1)).abs()[:, list(TASK.readout_positions), 0] + 2
    torch.testing.assert_close(model.predict(BATCH), expected, atol=1e-5, rtol=0)


def test_the_circuit_is_what_the_readout_depends_on(plan):
    x, slot = plan["x"], plan["slot"]
    plan.attend("unread", [(x, x)], x, plays=[("unread", "inputs")])
    fixed = plan.attend("fixed", [], slot + x - x)
    used = plan.attend("used", [(fixed, slot + x)], x, plays=[("used", "inputs")])
    model = plan.assemble(used)
    circuit = model.config.circuit
    assert (model.shape.n_layers, model.shape.n_heads, model.shape.attn_only) == (2, 2, True)
    assert [(entry.role, entry.heads) for entry in circuit.roles] == [("used", ((1, 0),))]
    assert set(map(str, circuit.edges)) == {
        *("embed -> L1H0.k", "embed -> L1H0.v", "L1H0.z -> readout")
    }
    assert set(map(str, circuit.position_edges)) == {"embed -> L0H1.v", "L0H1.z -> L1H0.q"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda plan: plan["slots"], "did you mean 'slot'"),
        (lambda plan: plan.token("x"), "already written"),
        (lambda plan: plan.token("y", slice(1, 2)), "would be empty"),
        (lambda plan: plan.position("p", torch.ones(4)), "each of the 9 positions"),
        (lambda plan: plan["slot"] + plan["slot"][:2], "differ in width"),
        (lambda plan: plan["slot"] * plan["x"], "not linear"),
        (lambda plan: plan["slot"] @ torch.eye(2), "give 3 rows"),
        (lambda plan: plan["slot"] + torch.eye(3), "a number or a vector"),
        (lambda plan: plan.relu("r", plan["slot"], [1, 1]), "give 3 rows"),
        (lambda plan: plan.relu("r", Blueprint(TASK).token("x")), "another blueprint"),
        (lambda plan: plan.assemble(Blueprint(TASK).token("x")), "another blueprint"),
        (lambda plan: plan.assemble(plan["x"] / 0), "NaN or infinite"),
    ],
)
def test_a_mistake_is_refused(plan, mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(plan)


@pytest.mark.parametrize("causal", [True, False])
def test_relu_attention_is_divided_by_the_visible_keys(causal):
    plan = Blueprint(TASK, attention="relu", causal=causal)
    x = plan.token("x")
    model = plan.assemble(plan.attend("sum", [(x, x), (1, 0.5)], 2 * x))
    values, visible = BATCH.values, torch.ones(9, 9).tril(0 if causal else 9)
    pattern = (values @ values.mT + 0.5).relu() * visible / visible.sum(dim=1, keepdim=True)
    expected = (pattern @ (2 * values))[:, list(TASK.readout_positions), 0]
    torch.testing.assert_close(model.predict(BATCH), expected, atol=1e-5, rtol=0)


def test_parts_add_to_one_subspace_and_each_is_an_edge(plan):
    x = plan["x"]
    first = plan.relu("total", x, add=True)
    plan.relu("total", 1 - first, add=True)
    total = plan.relu("total", first - 2, [3], add=True)
    model = plan.assemble(total)
    positive = BATCH.values[:, list(TASK.readout_positions), 0].relu()
    expected = positive + (1 - positive).relu() + 3 * (positive - 2).relu()
    torch.testing.assert_close(model.predict(BATCH), expected, atol=1e-5, rtol=0)
    assert (model.shape.d_model, model.config.circuit.columns("total")) == (5, slice(4, 5))
    assert set(map(str, model.config.circuit.edges)) == {
        *("embed -> L0.mlp", "L0.mlp -> L1.mlp", "L0.mlp -> readout", "L1.mlp -> readout")
    }


def test_an_addition_waits_for_the_readers_of_the_earlier_value(plan):
    late = plan.relu("late", plan.relu("early", plan["x"]))
    copy = plan.relu("copy", plan["x"] + late)
    model = plan.assemble(copy + plan.attend("x", [], 10, add=True))
    x = BATCH.values[:, list(TASK.readout_positions), 0]
    torch.testing.assert_close(model.predict(BATCH), 2 * x.relu() + x + 10, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda plan, old, new: plan.assemble(old), "the readout reads a value of 'x'"),
        (lambda plan, old, new: plan.assemble(new - old), "has been added to"),
        (lambda plan, old, new: plan.relu("r", old + plan.relu("s", new)), "has been added to"),
        (lambda plan, old, new: plan.relu("x", plan["slot"], add=True), "a width of 3 to 'x'"),
        (lambda plan, old, new: Blueprint(TASK, attention="sigmoid"), "unknown attention"),
    ],
)
def test_a_value_that_the_stream_no_longer_holds_is_refused(plan, mistake, message):
    old = plan["x"]
    with pytest.raises(InputError, match=message):
        mistake(plan, old, plan.relu("x", old, add=True))


def test_too_many_edges_are_refused_before_they_are_built(plan, monkeypatch):
    monkeypatch.setattr(blueprint, "MAX_READS", 5)
    for _ in range(2):
        plan.relu("x", plan["x"], add=True)
    with pytest.raises(InputError, match="limit of 5 edges"):
        plan.relu("x", plan["x"], add=True)
