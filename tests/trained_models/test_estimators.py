"""The batched estimators, against scikit-learn."""

import pytest
import torch
from sklearn import linear_model

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks.regression import estimators
from iclprobe.trained_models.tasks.regression.estimators import Objective

SHAPES = [(2, 6), (5, 6), (6, 6), (30, 4), (9, 1)]


def data(seen, d, prompts=8):
    generator = stream(0, seen, d)
    x = torch.randn(prompts, seen, d, generator=generator).double()
    return x, x[..., 0] + 0.5 * torch.randn(prompts, seen, generator=generator)


def reference(model, x, y):
    fits = [model.fit(a.numpy(), b.numpy()).coef_.flatten() for a, b in zip(x, y, strict=True)]
    return torch.stack([torch.from_numpy(fit) for fit in fits])


@pytest.mark.parametrize(("seen", "d"), SHAPES)
@pytest.mark.parametrize("penalty", [0.02, 1.0, 500.0])
def test_the_squared_losses_agree_with_scikit_learn(seen, d, penalty):
    x, y = data(seen, d)
    lasso = linear_model.Lasso(penalty / seen, fit_intercept=False, tol=1e-13, max_iter=10**6)
    for objective, model in {
        Objective(): linear_model.LinearRegression(fit_intercept=False),
        Objective(l2=penalty): linear_model.Ridge(penalty, fit_intercept=False),
        Objective(l1=penalty): lasso,
    }.items():
        assert torch.allclose(objective.minimiser(x, y), reference(model, x, y), atol=1e-7)


@pytest.mark.parametrize(("seen", "d"), SHAPES)
@pytest.mark.parametrize("penalty", [1e-3, 5.0])
def test_logistic_regression_agrees_with_scikit_learn(seen, d, penalty):
    x, y = data(seen, d)
    y = (y > 0).double()
    y[:, 0], y[:, 1] = 0, 1  # scikit-learn needs both classes.
    model = linear_model.LogisticRegression(
        C=1 / penalty, fit_intercept=False, solver="newton-cholesky", tol=1e-10
    )
    assert torch.allclose(estimators.logistic(x, y, penalty), reference(model, x, y), atol=1e-5)


def test_logistic_regression_finds_the_minimum_on_real_labels_too():
    x, y = data(20, 5, prompts=256)
    w = estimators.logistic(x, 3 * y, 0.1)
    errors = (x @ w[..., None])[..., 0].sigmoid() - 3 * y
    assert ((errors[:, None] @ x)[:, 0] + 0.1 * w).abs().max() < 1e-6


@pytest.mark.parametrize("inputs", ["gaussian", "signs", "repeated", "zero"])
def test_the_lasso_is_optimal_on_awkward_inputs(inputs):
    x, y = data(6, 10, prompts=512)
    if inputs == "signs":
        x, y = x.sign(), x[..., 0].sign() - x[..., 1].sign()
    elif inputs != "gaussian":
        x[..., 1] = x[..., 0] * (inputs == "repeated")
    w = estimators.lasso(x, y, 0.01)
    pull = ((y - (x @ w[..., None])[..., 0])[:, None] @ x)[:, 0]
    assert pull.abs().max() <= 0.01 + 1e-8
    assert (pull - 0.01 * w.sign())[w.abs() > 1e-10].abs().max() < 1e-8


def test_averaging_is_the_mean_of_label_times_input():
    x, y = torch.tensor([[[1.0, 2.0], [3.0, -1.0]]]), torch.tensor([[2.0, 1.0]])
    assert estimators.averaging(x, y).tolist() == [[2.5, 1.5]]


def test_with_no_examples_every_estimator_gives_zero():
    objectives = [Objective(), Objective(l2=1), Objective(l1=1), Objective("logistic", l2=1)]
    for fit in (estimators.averaging, *(objective.minimiser for objective in objectives)):
        assert torch.equal(fit(*data(0, 3)), torch.zeros(8, 3).double())


@pytest.mark.parametrize("fit", [estimators.ridge, estimators.lasso, estimators.logistic])
@pytest.mark.parametrize("penalty", [-1.0, float("nan")])
def test_an_impossible_penalty_is_refused(fit, penalty):
    with pytest.raises(InputError, match="give a positive number"):
        fit(*data(3, 2), penalty)


def test_an_objective_that_has_no_solver_is_refused():
    with pytest.raises(InputError, match="squared loss alone"):
        Objective("logistic", l1=1.0)
