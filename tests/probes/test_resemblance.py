import random

import numpy as np
import pytest
import torch

from iclprobe.probes.theories.regression.optimisers import PENALTIES, Tunings, optimisers
from iclprobe.probes.theories.regression.resemblance import beyond, fit_path, match
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks.regression.estimators import Objective
from iclprobe.trained_models.tasks.regression.families import (
    LinearRegression,
    LogisticClassification,
)

RIDGE = Objective(l2=1.25)


def data(objective=RIDGE, prompts=512):
    kind = LinearRegression if objective.loss == "squared" else LogisticClassification
    signs = {"signs": "exact"} if objective.is_signed else {}
    batch = kind(d=4, examples=17, **signs).sample(prompts, stream(0))
    x, y = batch.hidden["x"], batch.hidden["y"]
    return x, y, (objective.minimiser(x[:, :-1], y[:, :-1]) * x[:, -1]).sum(dim=-1)


def path(name, x, y, rate, steps, objective=RIDGE):
    (optimiser,) = (each for each in optimisers(objective) if each.name == name)
    settings = Tunings(*torch.tensor([[rate], [objective.penalty]]).double())
    return optimiser.scores(x, y, settings, steps)[:, 0]


def noisy(values, size):
    return values + size * torch.randn(values.shape, generator=stream(1), dtype=values.dtype)


@pytest.mark.parametrize(
    ("objective", "name", "steps"),
    [
        (RIDGE, "gradient-descent", 400),
        (RIDGE, "newton", 14),
        (Objective(l1=2.0), "proximal-gradient", 800),
        (Objective("logistic", l2=4.0), "gradient-descent", 400),
        (Objective("logistic", l2=4.0), "newton", 6),
        (Objective("logistic", l2=4.0, is_signed=True), "gradient-descent", 400),
        (Objective("logistic", l2=4.0, is_signed=True), "newton", 6),
    ],
)
def test_each_optimiser_reaches_the_optimum(objective, name, steps):
    x, y, optimum = data(objective, 8)
    found = path(name, x, y, 0.25, steps, objective)
    torch.testing.assert_close(found[:, -1], optimum, atol=1e-6, rtol=0)
    assert (found[:, 0] - optimum).abs().max() > 1e-3


def test_newtons_iterates_are_those_of_the_matrix_recurrence():
    x, y, _ = data(prompts=1)
    seen, labels, query = x[0, :-1].numpy(), y[0, :-1].numpy(), x[0, -1].numpy()
    hessian = (seen.T @ seen + 1.25 * np.eye(4)) / 16
    inverse = 0.25**2 * hessian
    for found in path("newton", x, y, 0.25, 5)[0]:
        inverse = 2 * inverse - inverse @ hessian @ inverse
        assert found.item() == pytest.approx(query @ inverse @ seen.T @ labels / 16)


@pytest.mark.parametrize(
    ("planted", "steps"),
    [("gradient-descent", [2, 3, 6]), ("newton", [3, 5, 6]), ("penalty-path", [10, 13, 16])],
)
def test_planted_steps_are_found_through_rescaling_and_noise(planted, steps):
    x, y, _ = data()
    layers = path(planted, x, y, 0.35, len(PENALTIES))[:, [step - 1 for step in steps]]
    layers = noisy(layers, 0.005) * torch.tensor([3.0, -0.2, 1.0]) + 7
    errors = {}
    for optimiser in optimisers(RIDGE):
        fits = fit_path(optimiser, x, y, layers, 32).layers
        errors[optimiser.name] = sum(fit.error.mean() for fit in fits)
        if optimiser.name == planted:
            assert [fit.span() for fit in fits] == [(step - 1, step - 1) for step in steps]
    assert min(errors, key=errors.get) == planted


@pytest.mark.parametrize("seed", range(6))
def test_any_step_size_and_penalty_are_found_with_their_steps(seed):
    draw = random.Random(seed)
    rate, penalty = draw.uniform(0.05, 0.45), draw.choice([0, 0.3, 2, 7])
    x, y, _ = data(prompts=256)
    layers = path("gradient-descent", x, y, rate, draw.randint(4, 14), Objective(l2=penalty))
    layers[:, :-1] = noisy(layers[:, :-1], 0.01)  # The last is the output, which needs no read-out.
    found = fit_path(optimisers(RIDGE)[0], x, y, layers, 32)
    assert [found.rate.value, found.penalty] == pytest.approx([rate, penalty], rel=0.01, abs=0.001)
    assert [fit.best for fit in found.layers] == list(range(layers.shape[1]))


@pytest.mark.parametrize(
    ("noise", "steps", "is_pinned"), [(0, 4, True), (0.01, 4, False), (0, 2, False)]
)
def test_short_steps_are_pinned_down_only_if_exact_and_more_than_two(noise, steps, is_pinned):
    x, y, _ = data(prompts=256)
    layers = noisy(path("gradient-descent", x, y, 0.1, steps), noise)
    found = fit_path(optimisers(RIDGE)[0], x, y, layers, 32)
    assert found.is_pinned == is_pinned
    assert found.rate.low < 0.101 and found.rate.high > 0.099


def test_the_optimum_with_noise_resembles_no_step_though_it_correlates_with_many():
    x, y, optimum = data()
    layer, steps = noisy(optimum, 0.1), path("gradient-descent", x, y, 0.35, 32)
    fit = match(layer, steps)
    assert (fit.errors.mean(dim=0) < 0.05).sum() > 20
    assert beyond(fit, match(layer, optimum[:, None])).high < 0.05
    assert fit.span()[1] == 31


def test_a_diverging_or_constant_candidate_is_never_chosen():
    _, _, optimum = data()
    broken = [optimum * torch.inf, optimum * torch.nan, optimum * 0, noisy(optimum, 0.5)]
    fit = match(optimum, torch.stack(broken, dim=1))
    assert fit.tied().tolist() == [False, False, False, True]
