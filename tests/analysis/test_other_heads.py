"""Descriptions of the heads that play no role."""

import re

import pandas as pd
import pytest
import torch
from tiny_models import save_language_model

from iclprobe.analysis.loading import load
from iclprobe.analysis.theory import named
from iclprobe.analysis.verdicts import causal
from iclprobe.analysis.verdicts.budget import Budget
from iclprobe.analysis.verdicts.descriptions import Share, served
from iclprobe.analysis.verdicts.evidence import Sample
from iclprobe.analysis.verdicts.other_heads import COLUMNS, describe_heads, other_heads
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
    budget, conditions = Budget(prompts), model.task.conditions
    rows = [(c, heads, verdict) for c in conditions for heads, verdict in verdicts.items()]
    maps = (Sample(model, (), c, budget.map_prompts, 0, "map") for c in conditions)
    patching = pd.concat(map(causal.patching_map, maps), ignore_index=True)
    judged = pd.DataFrame(rows, columns=["condition", "heads", "verdict"])
    return other_heads(model, (), judged, patching, budget, 0)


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


def test_each_head_of_a_bit_search_fetches_for_the_indices_with_its_bit():
    table = described(load("construction:vector"), "gaussian")
    assert list(table["label"]) == [
        *("fetches input", "pools labels", *["switches by hypothesis"] * 3),
        "fetches previous label",
    ]
    for layer, bit in ((2, 4), (3, 2), (4, 1)):
        named = re.findall(
            r"\+[\d.]+ \[its own input where .*? holds (\d)", table["formula"][layer]
        )
        assert sorted(map(int, named)) == [index for index in range(5) if index & bit]


@pytest.mark.slow
def test_each_step_of_a_descent_follows_its_residual_with_its_own_sign():
    """Step 5 lies between the vocabulary's, and is a blend with a weight of the other sign."""
    heads = [(layer, head) for layer in (1, 2, 5, 8) for head in (0, 1)]
    labels = list(described(load("construction:ridge"), heads=heads, prompts=128)["label"])
    steps = [
        f"{verb} residual-at-step-{step}" for step in (1, 2) for verb in ("opposes", "follows")
    ]
    assert labels[:4] == steps
    assert [label.split()[0] for label in labels[4:6]] == ["opposes", "follows"]
    assert labels[6:] == ["gives positive answers", "gives negative answers"]


PARTLY_DESCRIBED = {"lasso", "select-ridge"}
"""As docs/findings/calibration.md says."""


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(named("constructions").keys() - PARTLY_DESCRIBED))
def test_every_head_of_a_construction_is_described(name):
    model = load(f"construction:{name}")
    table = described(model, model.task.conditions[0], prompts=256)
    working = table[table[["effect", "lost"]].abs().max(axis=1) > 0.01]
    assert len(working) > 1 and working.query("not described")["sentence"].tolist() == []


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
    tables = other_heads(built, (), pd.DataFrame(), pd.DataFrame(), Budget(64, "coarse"), 0)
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
