"""Trained models' errors against the number of examples, beside the classical estimators'."""

from collections.abc import Iterator, Mapping
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.regression.estimators import (
    Fit,
    averaging,
    lasso,
    least_squares,
    ridge,
)
from iclprobe.trained_models.tasks.regression.families import SparseRegression
from iclprobe.trained_models.tasks.regression.linear import LinearTask
from iclprobe.trained_models.training.evaluation import LEARNED

from ...loading import load
from ...replicate.experiment import Claim, Exhibit, Setup, Writeup, judged
from .measures import BAYES, MODEL, NEAR, Contest, causal, error_curves, predict

PROMPTS, MORE_PROMPTS = 2048, 65536
"""With two weights and few examples, rare large errors make 2,048 prompts far too few."""
TRAINED = {
    **dict.fromkeys(("regression-linear", "regression-relu", "regression-sparse"), PROMPTS),
    "regression-two-sparse": MORE_PROMPTS,
    "regression-logistic": PROMPTS,
}
LASSO_PENALTIES = (0.05, 0.15, 0.45, 1.35)
RIDGE, LASSO, LOGISTIC = "best ridge", "best Lasso", "logistic regression"
_PLAIN: dict[str, Fit] = {"least squares": least_squares, "averaging": averaging}
_ONE, _TWO = "Sparse regression", "Sparse regression with two weights"
_SIMULATIONS = "Bai et al., simulations"


def contest(model: Model, prompts: int, seed: int) -> Contest:
    assert isinstance(model.task, LinearTask)
    task = causal(model.task)
    batch = task.sample(prompts, stream(seed, "regression-curves", task.name))
    return Contest(task, batch, {MODEL: predict(model, task, batch)})


def best_lasso(found: Contest) -> Float[Tensor, "batch example"]:
    """At each example, the penalty that does best on these very prompts, which flatters it."""
    task, batch = found.task, found.batch
    tried = torch.stack([task.fitted(batch, partial(lasso, penalty=p)) for p in LASSO_PENALTIES])
    best = task.loss(tried, batch.targets).mean(dim=1).argmin(dim=0)
    return tried.take_along_dim(best[None, None], dim=0)[0]


def _on_signs(fit: Fit, x: Tensor, y: Tensor) -> Tensor:
    return fit(x, 2 * y - 1)


def run(setup: Setup) -> Writeup:
    """Bai et al.: trained models' errors against their baselines."""
    models = [load(name, setup.device) for name in TRAINED]
    contests = (contest(model, TRAINED[model.name], setup.seed) for model in models)
    linear, encoder, sparse, two_sparse, classes = contests
    for found in (sparse, two_sparse):
        assert isinstance(found.task, SparseRegression)
        best_ridge = found.task.fitted(found.batch, partial(ridge, penalty=found.task.penalty))
        found.predictions |= {RIDGE: best_ridge, LASSO: best_lasso(found)}
    classes.predictions[LOGISTIC] = classes.task.specialist(classes.batch, "classification")
    for name, fit in _PLAIN.items():
        for found in (linear, encoder, sparse):
            found.predictions[name] = found.task.fitted(found.batch, fit)
        signs = classes.task.fitted(classes.batch, partial(_on_signs, fit))
        classes.predictions[name] = (1 + signs) / 2

    regression = pd.concat(
        [linear.losses("Linear, causal model"), encoder.losses("Linear, ReLU encoder")]
    )
    few = pd.concat([sparse.losses(_ONE), two_sparse.losses(_TWO)])
    rates = classes.error_rates("Logistic classification")
    return Writeup(
        title="Trained models against classical estimators",
        method=(
            f"Each model and its baselines see the same {PROMPTS:,} fresh prompts, or "
            f"{MORE_PROMPTS:,} with two weights. The best ridge has the penalty that is optimal "
            "for the prior. The best Lasso has, at each number of examples, the best of "
            f"{len(LASSO_PENALTIES)} penalties on these prompts. Logistic regression is "
            "penalised by the true prior."
        ),
        remarks=[
            "The authors' models have 12 layers of width 64 and train for 300,000 steps. Ours have "
            "4 or 6 layers of width 32 or 48, and train for under an hour.",
            "Bai et al.'s slides judge their curves by eye, so each criterion is our reading.",
        ],
        claims=list(_claims(linear, encoder, {_ONE: sparse, _TWO: two_sparse}, classes)),
        exhibits={
            "regression": Exhibit(
                error_curves(regression, "mean squared error"),
                "With 95% bands. Least squares leaves the plot near d examples. An encoder has "
                "one prediction, at the length that it was trained on.",
            ),
            "sparse": Exhibit(error_curves(few, "mean squared error"), "With 95% bands."),
            "classification": Exhibit(
                error_curves(rates, "error rate"),
                "How often the likelier class is the wrong one. Least squares and averaging are "
                "fitted to labels of -1 and 1.",
            ),
        },
        tables={"errors": pd.concat([regression, few, rates])},
        models=models,
    )


def _claims(
    linear: Contest, encoder: Contest, sparse: Mapping[str, Contest], classes: Contest
) -> Iterator[Claim]:
    late = range(20, linear.task.examples)
    yield judged(
        "Linear regression: as good as the Bayes predictor",
        "Bai et al., the first experiment",
        f"highest multiple of Bayes's loss, from {late[0]} to {late[-1]} examples",
        linear.worst_ratio(MODEL, BAYES, late),
        most=NEAR,
    )
    yield judged(
        "Linear regression by a ReLU encoder: as good as the Bayes predictor",
        _SIMULATIONS,
        f"multiple of Bayes's loss at {encoder.last[0]} examples",
        encoder.loss_ratio(MODEL, BAYES, encoder.last),
        most=NEAR,
    )
    for name, found in sparse.items():
        every = found.task.predicted[1:]
        few = every[: found.task.d - 1]
        yield judged(
            f"{name}: better than the best ridge with fewer examples than dimensions",
            f"ours, after {_SIMULATIONS}",
            f"highest multiple of its loss, from {few[0]} to {few[-1]} examples",
            found.worst_ratio(MODEL, RIDGE, few),
            most=1,
        )
        yield judged(
            f"{name}: as good as the best Lasso",
            _SIMULATIONS,
            f"highest multiple of its loss, from {every[0]} to {every[-1]} examples",
            found.worst_ratio(MODEL, LASSO, every),
            most=NEAR,
        )
    yield judged(
        "Classification: as good as logistic regression",
        _SIMULATIONS,
        f"share of its gain over ignoring the context, at {classes.last[0]} examples",
        classes.gain_ratio(MODEL, LOGISTIC, classes.last),
        least=LEARNED,
    )
