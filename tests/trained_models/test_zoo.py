from functools import partial

import pandas as pd
import pytest

from iclprobe.trained_models import zoo
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading.checkpoint import read_checkpoint
from iclprobe.trained_models.tasks.regression.estimators import lasso, ridge
from iclprobe.trained_models.training.evaluation import behaviour
from iclprobe.trained_models.training.recipe import Recipe, read_recipe


def on_fresh_prompts(name, condition=None, prompts=1024):
    model = read_checkpoint(zoo.checkpoints()[name])
    batch = model.task.sample(prompts, stream(1, "targets"), condition)
    return model.task, batch, model.predict(batch)


def error(predictions, truth):
    return (predictions - truth).square().mean(dim=0)


def test_the_default_model_is_close_to_bayes():
    table = behaviour(read_checkpoint(zoo.checkpoints()["retrieval-mixed"]), 4096, seed=1)
    assert table.query("condition == 'rademacher'")["excess"].max() <= 0.01
    gaussian = table.query("condition == 'gaussian'")["loss"].tolist()
    assert gaussian[1] <= 0.08 and max(gaussian[2:]) <= 0.01


@pytest.mark.parametrize("name", zoo.checkpoints())
def test_a_shipped_model_comes_from_its_recipe(name):
    folder, recipe = zoo.checkpoints()[name], read_recipe(zoo.recipes()[name])
    model = read_checkpoint(folder)
    assert Recipe.parse(model.config.training["recipe"], name) == recipe
    assert not recipe.ends_in_curriculum()
    assert pd.read_csv(folder / "curve.csv")["step"].max() == recipe.training.steps


# With two weights, Bayes is out of the Lasso's reach too, so that model is held to the Lasso.
@pytest.mark.parametrize("name", sorted(set(zoo.checkpoints()) - {"regression-two-sparse"}))
def test_a_shipped_model_has_learned_its_task(name):
    for condition in read_checkpoint(zoo.checkpoints()[name]).task.training_conditions:
        # By distance to Bayes, since the losses themselves are mostly noise in classification.
        task, batch, predictions = on_fresh_prompts(name, condition, prompts=512)
        ideal = task.ideal(batch)
        assert error(predictions, ideal)[-1] <= 0.1 * error(task.context_free(batch), ideal)[-1]


@pytest.mark.parametrize(("name", "first"), [("regression-linear", 20), ("regression-relu", 0)])
@pytest.mark.slow
def test_linear_regression_is_within_a_tenth_of_bayes_from_twenty_examples_on(name, first):
    task, batch, predictions = on_fresh_prompts(name)
    assert (task.d, task.noise, task.predicted[first]) == (5, 0.5, 20)
    multiples = error(predictions, batch.targets) / error(task.ideal(batch), batch.targets)
    assert multiples[first:].max() <= 1.1


@pytest.mark.slow
def test_sparse_regression_beats_the_best_ridge_with_fewer_examples_than_dimensions():
    task, batch, predictions = on_fresh_prompts("regression-sparse", prompts=4096)
    rival = task.fitted(batch, partial(ridge, penalty=task.penalty))
    multiples = error(predictions, batch.targets) / error(rival, batch.targets)
    assert multiples[1 : task.d].max() < 1


def test_the_model_of_two_weights_is_within_a_tenth_of_every_lasso():
    task, batch, predictions = on_fresh_prompts("regression-two-sparse", prompts=8192)
    assert task.sparsity == 2
    for penalty in (0.02, 0.05, 0.1, 0.2, 0.5, 1):
        rival = task.fitted(batch, partial(lasso, penalty=penalty))
        assert (error(predictions, batch.targets) <= 1.1 * error(rival, batch.targets)).all()


@pytest.mark.parametrize(
    ("noise", "other"), [("low-noise", "high-noise"), ("high-noise", "low-noise")]
)
@pytest.mark.slow
def test_the_noise_mixture_beats_the_other_levels_ridge_at_ten_examples(noise, other):
    task, batch, predictions = on_fresh_prompts("regression-noise-mixture", noise, prompts=2048)
    rival = task.components[other].ideal(batch)
    assert error(predictions, batch.targets)[10] < error(rival, batch.targets)[10]


@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("regression-logistic", "classification"),
        ("regression-task-mixture", "classification"),
        ("regression-task-mixture", "regression"),
    ],
)
@pytest.mark.slow
def test_a_model_has_most_of_the_gain_of_the_estimator_that_suits_the_prompts(name, condition):
    task, batch, predictions = on_fresh_prompts(name, condition)
    ideal, blind = task.ideal(batch), 0.5 * (condition == "classification")
    own, specialist = (
        error(blind, ideal)[-1] - error(guess, ideal)[-1]
        for guess in (predictions, task.specialist(batch, condition))
    )
    assert own >= 0.9 * specialist


def test_the_papers_literal_recipe_is_valid_and_has_no_model():
    schedule = read_recipe(zoo.recipes()["retrieval-paper-literal"]).training
    assert (schedule.optimizer, schedule.learning_rate, schedule.steps) == ("adam", 1e-4, 800_000)
    assert "retrieval-paper-literal" not in zoo.checkpoints()


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["low-noise", "high-noise"])
def test_the_mixture_on_ideal_targets_is_within_a_twentieth_of_the_tuned_ridge(noise):
    task, batch, predictions = on_fresh_prompts("regression-noise-mixture-ideal", noise, 8192)
    tuned = task.components[noise].ideal(batch)
    assert error(predictions, batch.targets)[20] <= 1.05 * error(tuned, batch.targets)[20]
