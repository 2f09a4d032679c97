"""The measures of the experiments on trained regression models, on cases with known answers."""

import json

import pandas as pd
import pytest
import torch

from iclprobe.analysis.papers.regression import pretraining
from iclprobe.analysis.papers.regression.measures import BAYES, Contest, predict
from iclprobe.analysis.replicate import stored
from iclprobe.analysis.replicate.experiment import Setup
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks.regression.families import (
    LinearRegression,
    LogisticClassification,
)
from iclprobe.trained_models.training.recipe import Recipe


def test_the_ratios_of_predictors_that_are_solved_by_hand():
    task = LinearRegression(d=2, examples=4)
    batch = task.sample(64, stream(0))
    ideal, y = task.ideal(batch), batch.targets
    worse = y + (ideal - y) * torch.tensor([9.0, 1.0, 3.0, 2.0])
    found = Contest(task, batch, {"half": ideal / 2, "worse": worse})
    assert found.gain_ratio("half", BAYES, found.last) == pytest.approx([0.75] * 3)
    assert found.loss_ratio("worse", BAYES, found.last) == pytest.approx([4] * 3)
    assert found.worst_ratio("worse", BAYES, range(1, 4)) == pytest.approx([9] * 3)


def test_an_error_rate_is_the_share_of_labels_missed():
    task = LogisticClassification(examples=9, prior_variance=2)
    batch = task.sample(2048, stream(0))
    missed = ((task.ideal(batch) > 0.5) != batch.targets).double().mean().item()
    assert Contest(task, batch).error_rates("")["error"].mean() == pytest.approx(missed, abs=0.01)


def test_an_encoder_is_read_at_its_own_length_alone(random_model):
    own, task = LinearRegression(d=2, examples=3, layout="encoder"), LinearRegression(d=2)
    model, batch = random_model(task=own), task.sample(16, stream(0))
    found, hidden = predict(model, task, batch), batch.hidden
    same = own.batch(hidden["x"][:, :3], hidden["w"], hidden["noise"][:, :3], hidden["component"])
    assert torch.equal(found[:, 2:3], model.predict(same))
    table = Contest(task, batch, {"model": found}).losses("")
    assert table.query("predictor == 'model'")["seen"].tolist() == [2]


def test_the_exponent_of_a_power_law_and_of_a_gap_that_vanishes():
    rows = [(n, seed, 3 * n**p) for seed, p in enumerate((-0.4, -0.6)) for n in (4, 16, 256)]
    runs = pd.DataFrame(rows, columns=["prompts", "seed", "gap"])
    # Student's quantile with one degree of freedom is 12.706.
    assert pretraining.exponent(runs, "gap") == pytest.approx([-0.5, -1.7706, 0.7706], abs=1e-4)
    runs.loc[5, "gap"] = -0.01
    assert all(map(pd.isna, pretraining.exponent(runs, "gap")))


def test_the_shipped_gaps_are_of_the_shipped_recipe():
    record = json.loads((pretraining.SHIPPED / stored.PROVENANCE).read_text())
    found = {m["name"]: Recipe.parse(m["training"]["recipe"], "") for m in record["models"]}
    assert found == pretraining.recipes()


@pytest.mark.slow
def test_retraining_on_a_few_prompts_shows_a_gap(tmp_path, monkeypatch):
    text = pretraining.SHIPPED.with_suffix(".toml").read_text()
    (tmp_path / "pretraining.toml").write_text(text.replace("steps = 1500", "steps = 100"))
    monkeypatch.setattr(pretraining, "SHIPPED", tmp_path / "pretraining")
    for name, value in {"SIZES": (4, 16), "SEEDS": (0, 1), "PROMPTS": 256}.items():
        monkeypatch.setattr(pretraining, name, value)
    runs = pretraining.run(Setup(retrain=tmp_path)).tables["runs"]
    assert runs["prompts"].tolist() == [4, 4, 16, 16]
    assert (runs["training_loss"] < 0.1).all() and (runs["gap"] > 0.5).all()
