"""The one-difference study: its arms, and its measures on models whose answer is known."""

import pandas as pd
import pytest
import torch

from iclprobe import load
from iclprobe.analysis.papers.retrieval.differences import experiment
from iclprobe.analysis.papers.retrieval.differences.arms import SEEDS, arms
from iclprobe.analysis.papers.retrieval.differences.evenness import Evenness
from iclprobe.analysis.replicate import stored
from iclprobe.analysis.replicate.experiment import Setup
from iclprobe.trained_models.base.seeds import stream

CHANGED = {
    "width": {"d_model", "d_head"},
    "positions": {"factored_positions"},
    "length": {"steps"},
    "block": {"norm_placement", "act_fn"},
    "labels": {"name", "d_vocab"},
    "optimiser": {"optimizer", "beta2", "epsilon", "learning_rate"},
    "curriculum": {"curriculum_steps"},
    "depth": {"n_layers"},
}


@pytest.mark.parametrize("inputs", experiment.INPUTS)
def test_an_arm_changes_one_thing_and_the_shipped_runs_are_of_these_recipes(inputs):
    record = stored.obtain(experiment.SHIPPED, Setup(), experiment.remake).provenance
    trained = {model["name"]: model["training"]["recipe"] for model in record["models"]}
    for arm in arms(inputs):
        for seed in SEEDS:
            assert not arm.recipe(seed).difference(trained[f"{inputs}-{arm.name}-seed{seed}"])
        if arm.parent:
            own, parent = (
                pd.json_normalize(one.recipe(0).model_dump()).iloc[0].astype(str)
                for one in (arm, arm.parent)
            )
            differ = {key for key in own.index if str(own[key]) != str(parent[key])}
            assert {key.rpartition(".")[2] for key in differ} == CHANGED[arm.name]


def test_the_constructions_last_head_gives_every_input_its_even_share():
    even = Evenness(load("construction:one-sparse,m=3,examples=3"), 64, stream(0))
    expected = torch.tensor([[0, 0, 0]] * 3 + [[1, 1, 0], [0, 0, 1], [1, 1, 1]]).float()
    torch.testing.assert_close(even.by_layer(), expected, atol=1e-3, rtol=0)
    assert list(even.neglected(3).values()) == pytest.approx([1, 1, 0, 0, 1], abs=1e-3)


def test_making_a_head_even_turns_argmax_into_bayes():
    even = Evenness(load("construction:one-sparse-argmax,m=3,examples=3"), 256, stream(0))
    assert even.way_to_bayes() < 0.5 and even.way_to_bayes(3) == pytest.approx(1, abs=1e-3)
    assert even.neglected(3)["output"] == pytest.approx(0, abs=1e-3)


def test_a_run_that_did_not_learn_counts_in_no_claim():
    rows = [
        (inputs, arm.name, seed, seed < 2, value, value)
        for inputs in experiment.INPUTS
        for arm in arms(inputs)
        for seed, value in enumerate([0.95, 0.951, 0.0])
    ]
    columns = ["inputs", "arm", "seed", "has_learned", "uniformity", "gaussian"]
    claims = list(experiment.claims(pd.DataFrame(rows, columns=columns)))
    assert all(claim.held and "2 of 3 seeds" in claim.measure for claim in claims)


def test_the_interval_of_a_uniformity_is_one_of_shares():
    arm = next(arms("mixed")).name
    runs = pd.DataFrame({"uniformity": [0.6, 0.8], "gaussian": 0.0, "has_learned": True})
    claim = next(experiment.claims(runs.assign(inputs="mixed", arm=arm)))
    assert (claim.measured, claim.low, claim.high) == pytest.approx((0.7, 0, 1))
