"""Descriptions of the heads that play no role."""

import re

import pandas as pd
import pytest
import torch
from described import describe_heads
from tiny_models import save_language_model

from iclprobe import InputError, Theory, probe
from iclprobe.analysis.loading import load
from iclprobe.analysis.theory import chosen_quantities, named
from iclprobe.analysis.verdicts import causal
from iclprobe.analysis.verdicts.budget import Budget
from iclprobe.analysis.verdicts.descriptions import Share, served
from iclprobe.analysis.verdicts.evidence import Sample
from iclprobe.analysis.verdicts.measuring import _by_name
from iclprobe.analysis.verdicts.other_heads import COLUMNS, other_heads
from iclprobe.analysis.verdicts.wording import UNDESCRIBED
from iclprobe.circuits.constructions.blueprint import Blueprint
from iclprobe.circuits.constructions.induction import induction_circuit
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks.induction import Induction

pytestmark = pytest.mark.lens


def described(model, condition=None, prompts=128, heads=None):
    return describe_heads(model, heads or model.shape.heads, condition, prompts)["descriptions"]


def beside(model, verdicts, prompts=128):
    """The tables of a probe in which each group of heads got this verdict, in each condition."""
    budget, quantities, tables = Budget(prompts), chosen_quantities(model.task, None), []
    judged = pd.DataFrame(verdicts.items(), columns=["heads", "verdict"])
    for condition in model.task.conditions:
        patching = causal.patching_map(Sample(model, (), condition, budget.map_prompts, 0, "map"))
        patching = patching.reset_index(drop=True)
        tables.append(other_heads(model, (), quantities, judged, patching, budget, 0))
    return _by_name(tables)


@pytest.fixture(scope="module")
def built():
    return load("construction:one-sparse")


def test_the_papers_construction_is_described_and_each_control_fails(built):
    table = described(built, "gaussian")
    assert list(zip(table["queries"], table["label"], strict=True)) == [
        ("context-labels", "matches by equality"),
        ("context-labels", "pools labels"),
        ("query-inputs", "fetches previous label"),
        ("query-prediction", "follows hypothesis"),
    ]
    assert list(table["keys"][1:]) == ["context-labels", "context-labels", "query-inputs"]
    assert table[["effect", "fit", "kept", "restored"]].to_numpy() == pytest.approx(1, abs=0.01)
    assert (table["control"] < 0.3).all()
    assert "the same as the slots in the task's consistent-set" in table["sentence"][3]


def test_the_induction_circuit_is_described():
    table = described(induction_circuit(Induction(span=3, vocabulary=16)))
    assert list(table["label"]) == ["fetches previous token", "matches predecessor by equality"]


@pytest.mark.parametrize("condition", ["gaussian", "rademacher"])
def test_each_head_of_a_bit_search_follows_its_bit(condition):
    table = described(load("construction:vector"), condition)
    assert list(table["label"].drop(2)) == [
        *("fetches input", "pools labels", *["follows index-bit"] * 2),
        "fetches previous label",
    ]
    assert "holds 4 (on these prompts, the same as" in table["sentence"][2]
    assert [re.findall(r"at place (\d)", own) for own in table["sentence"][2:5]] == [
        *map(list, "210")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("ridge", 8), ("lasso", 12)])
def test_each_step_of_a_descent_follows_its_residual_with_its_own_sign(name, steps):
    heads = [(layer, head) for layer in range(1, steps + 1) for head in (0, 1)]
    table = described(load(f"construction:{name}"), heads=heads, prompts=256)
    assert list(table["label"]) == [
        *["opposes residual", "follows residual"] * (steps - 1),
        *("follows prediction", "opposes prediction"),
    ]
    found = [re.findall(r"at step (\d+)", formula) for formula in table["formula"]]
    assert found == [[str(layer)] for layer, _ in heads]


@pytest.mark.parametrize("settings", ["ridge,rate=0.1", "select-ridge,validation=7,steps=3"])
def test_a_descent_that_no_term_has_is_not_said_to_be_its_neighbour(settings):
    model = load(f"construction:{settings}")
    readout = model.shape.n_layers - (1 if "rate" in settings else 3)
    row = described(model, model.task.conditions[0], heads=[(readout, 0)]).iloc[0]
    assert row["label"] == "follows prediction" and "step" in row["sentence"]
    assert not re.search("step|noise|last", re.sub(r"\(most like .*?\)", "", row["sentence"]))


@pytest.mark.slow
def test_validated_ridges_are_told_apart_by_penalty_and_by_what_they_hold_out():
    model = load("construction:select-ridge,validation=4,steps=5")
    table = described(model, "high-noise", 256, [(4, 1), (4, 4), (5, 0), (5, 2)])
    assert [re.findall(r"that at (.*?)\)", formula) for formula in table["formula"]] == [
        [f"step {step} of the {level}-noise fit without the last 4"]
        for step in (4, 5)
        for level in ("low", "high")
    ]


def test_deflation_is_followed_where_it_leaves_the_hypothesis():
    table = described(load("construction:s-sparse"), "rademacher", heads=[(2, 0), (3, 0), (6, 0)])
    picks, match = "follows weight-in-deflation's-set", "follows deflated-match"
    assert list(table["label"]) == [picks, match, picks]
    assert "round 1" in table["formula"][0] and "round 2" in table["formula"][2]
    assert table["fit"].to_numpy() == pytest.approx(1, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(named("constructions")))
def test_every_head_of_a_construction_is_described(name):
    """A head that sees a key in hardly any prompt leaves nothing to fit, and does nothing."""
    table = described(load(f"construction:{name}"), prompts=256)
    idle = table[["effect", "lost"]].abs().max(axis=1) < 0.005
    missed = table[~table["described"] & ~(idle & (name == "select-task"))]
    assert (~idle).sum() > 1 and missed["sentence"].tolist() == []


def test_a_users_quantities_describe_a_head():
    plan = Blueprint(SparseRetrieval(m=3, examples=3))
    x = plan.token("x")
    model = plan.assemble(plan.attend("fetch", [(3, plan.relu("bent", x))], x), "bent")
    own = Theory("mine", quantities=lambda task, batch: {"excess": batch.values.mT.relu()})
    table = describe_heads(model, [(1, 0)], "gaussian", 128, roles=own)["descriptions"]
    assert table["formula"][0] == "+3 [keys with a high excess]"
    with pytest.raises(InputError, match="mine's quantities must give a dict of finite tensors"):
        probe(model, Theory("mine", quantities=lambda task, batch: {"x": batch.values}))


def test_a_close_fit_that_misses_the_working_part_gets_no_story():
    """Nearly all attention rests on a sink, and a trace on the last label does all the work."""
    task = SparseRetrieval(m=3, examples=3)
    plan, position = Blueprint(task), torch.arange(task.length)
    x, sink = plan.token("x"), plan.position("sink", position == 0)
    wanted = plan.position("wanted", position == 7)
    size = plan.relu("size", x - 100 * sink)
    model = plan.assemble(403 * plan.attend("fetch", [(40, sink), (34, wanted)], size), "sink")
    row = described(model, "gaussian", heads=[(1, 0)]).iloc[0]
    assert row["fit"] > 0.99 and row["label"] == UNDESCRIBED
    assert "restores only" in row["sentence"]


@pytest.mark.slow
def test_only_heads_that_matter_and_play_no_role_are_listed():
    model = load("construction:one-sparse-decoy")
    verdicts = {"L0H0": "supported", "L1H0": "redundant", "L2H0": "inconclusive"}
    table = beside(model, verdicts, 64)["descriptions"].query("condition == 'gaussian'")
    assert list(zip(table["layer"], table["head"], strict=True)) == [(2, 0), (3, 0)]
    assert list(described(model, "gaussian", 32, [(3, 1)])["label"]) == ["mean output is enough"]


def test_a_large_model_gets_empty_tables_with_their_columns(built):
    tables = other_heads(built, (), dict, pd.DataFrame(), pd.DataFrame(), Budget(64, "coarse"), 0)
    assert {name: tuple(table) for name, table in tables.items()} == COLUMNS
    assert all(table.empty for table in tables.values())


def test_every_architecture_gets_a_sentence(any_model):
    table = described(any_model, "gaussian", 16, [(0, 0)])
    assert table[["fit", "kept", "control"]].notna().all(axis=None)
    assert "nan" not in table["sentence"][0] and len(table["label"][0].split()) <= 4


def test_hidden_values_are_named_only_where_the_effect_differs():
    wanted, noise = torch.randn(2, 500, generator=stream(0), dtype=torch.float64)
    value = torch.arange(500) % 5
    groups = {str(own): value == own for own in range(5)}
    assert served(Share(0.3 * (wanted + noise), wanted), groups) == ()
    for sign in (1, -1):
        moved = sign * wanted * (value % 2) + 0.3 * noise
        assert served(Share(moved, wanted), groups) == ("1", "3")


@pytest.mark.slow
def test_a_language_model_under_hooks_is_described_on_request(tmp_path):
    model = load(save_language_model("gemma", tmp_path), task="text-retrieval,m=2,examples=3")
    table = described(model, prompts=32, heads=[(1, 0)])
    assert not model.is_fused and table[["fit", "kept", "control"]].notna().all(axis=None)


@pytest.mark.slow
def test_a_head_that_no_counterfactual_moves_is_found_by_ablation():
    table = beside(load("regression-linear"), {"": "refuted"}, 256)["descriptions"]
    row = table.query("layer == 0 and head == 1").iloc[0]
    assert row["label"] == "fetches input"
    assert abs(row["effect"]) < 0.01 and row["lost"] > 0.8


@pytest.mark.slow
def test_the_known_heads_of_the_default_model():
    model = load("retrieval-mixed")
    tables = beside(model, {"L7H0": "supported"}, 1024)
    table = tables["descriptions"].set_index(["layer", "condition"])
    assert list(table.loc[2, "label"]) == ["fetches input 2"] * 2
    assert "(1) keys whose value has a high product" in table["sentence"][0, "rademacher"]
    assert "(1) keys whose value is near its own" in table["sentence"][0, "gaussian"]
    assert "input 3 where the task's consistent-set holds 3" in table["sentence"][4, "rademacher"]
    # The match is in its attention, and the model can do without it.
    assert list(table.loc[0, "spare_terms"]) == [1, 1] and table.loc[0, "described"].all()
    split = tables["effect_by_value"].query("condition == 'gaussian' and layer == 0")
    assert list(split["effect"] > 0.3) == [True, False, False, True, True]
    both = table.loc[0, "rademacher"]
    assert both["together_heads"] == "L0H0 L2H0"
    assert both["together_low"] < 0.74 < both["together_high"]
