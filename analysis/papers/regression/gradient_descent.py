"""Bai et al.: whether the constructions' weights take the steps, and make the choices, claimed."""

from itertools import pairwise
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.figure import Figure
from torch import Tensor

from iclprobe.circuits.constructions.regression.descent import held_by_layer, sigmoid_error
from iclprobe.circuits.constructions.regression.named import (
    Lasso,
    Logistic,
    Ridge,
    SelectRidge,
    SelectTask,
)
from iclprobe.probes.theories.regression.optimisers import descent
from iclprobe.trained_models.base.intervals import (
    Estimate,
    highest,
    mean_interval,
    pooled_ratio,
    proportion,
)
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.regression.estimators import Objective

from ...figures.curves import curves
from ...figures.style import plain_log_labels, styled
from ...replicate.experiment import Claim, Exhibit, Setup, Writeup, judged

PROMPTS, SELECTION_PROMPTS = 256, 1024
EQUAL, CONVERGED, ALWAYS = 1e-4, 0.01, 0.99
HEADS, LOGISTIC_STEPS = (2, 4, 8, 16), 8


class Paths(NamedTuple):
    """w after each step: in the model's residual stream, and by the plain iteration."""

    held: Float[Tensor, "batch step coordinate"]
    iterated: Float[Tensor, "batch step coordinate"]
    solution: Float[Tensor, "batch 1 coordinate"]

    @property
    def error(self) -> Float[Tensor, "batch step"]:
        return (self.held - self.iterated).norm(dim=-1)


def run(setup: Setup) -> Writeup:
    """Bai et al.: whether the constructions follow their optimisers."""
    setup.announce("Reading w from the ridge and Lasso constructions")
    ridge, lasso = Ridge(examples=41, steps=40), Lasso(examples=41, steps=40)
    exact = {
        "ridge": _paths(ridge, Objective(l2=ridge.schedule[1]), setup),
        "lasso": _paths(lasso, Objective(l1=lasso.schedule[1]), setup),
    }
    claims = [claim for name, paths in exact.items() for claim in _exact_claims(name, paths)]
    distances = pd.concat(
        _by_step(distance).assign(construction=name, line=line)
        for name, paths in exact.items()
        for line, distance in (
            ("from the minimiser", (paths.held - paths.solution).norm(dim=-1)),
            ("from the iterate", paths.error),
        )
    )
    setup.announce("Adding heads to the logistic construction")
    logistic_claims, errors = _logistic(setup)
    setup.announce("Running the two selection constructions")
    claims += [*logistic_claims, *_validation(setup), _testing(setup)]
    return Writeup(
        title="Gradient descent and selection, as weights (Bai et al.)",
        method=(
            f"We read w from each construction's residual stream after every layer, on {PROMPTS} "
            "prompts, and compare it with the same optimiser run as a plain float64 loop. The two "
            f"selection constructions are run on {SELECTION_PROMPTS:,} prompts of each kind. "
            "Distances are Euclidean. A largest value has no interval."
        ),
        remarks=[
            "ε is the largest error of the sum of ReLUs, as the derivative of the log loss. The "
            "theorem promises only that the bound falls with it. On this task x·w is mostly near "
            "0, where a sum with a larger ε can happen to fit better.",
            "Two ridges that stop early differ by less than their penalties suggest, and a few "
            "validation examples often favour the wrong one.",
        ],
        claims=claims,
        exhibits={
            "exact": Exhibit(
                distances_by_step(distances, "distance of w"),
                "Mean distances at N = 40, with 95% bands.",
            ),
            "logistic": Exhibit(
                distances_by_step(errors, "distance from the iterate"),
                "Mean errors, with 95% bands. The dashed lines are their bounds, L η ε.",
            ),
        },
        tables={"distances": distances, "logistic": errors},
    )


def _paths(construction: Ridge | Lasso | Logistic, objective: Objective, setup: Setup) -> Paths:
    model, steps = construction.build("model").to(setup.device), construction.steps
    batch = model.task.sample(PROMPTS, stream(setup.seed, "descent", model.task.name))
    held = held_by_layer(model, batch, "w")[:, 1 : steps + 1]
    iterated = _iterates(objective, batch, model.task.length - 1, construction.schedule[0], steps)
    solution = objective.minimiser(batch.hidden["x"][:, :-1], batch.hidden["y"][:, :-1])
    return Paths(held, iterated, solution[:, None])


def _iterates(
    objective: Objective, batch: Batch, seen: int, rate: float, steps: int
) -> Float[Tensor, "batch step coordinate"]:
    x, y = batch.hidden["x"][:, :seen], batch.hidden["y"][:, :seen]
    return descent(objective, x, y, rate, steps)


def _exact_claims(name: str, paths: Paths) -> list[Claim]:
    method, answer = {
        "ridge": ("gradient descent", "the closed form"),
        "lasso": ("proximal gradient descent", "the Lasso's solution"),
    }[name]
    left = (paths.held[:, -1:] - paths.solution).norm(dim=-1)
    return [
        judged(
            f"construction:{name} holds the iterate of {method} at every layer",
            f"In-context {name}",
            "largest distance over prompts and layers",
            _largest(paths.error),
            most=EQUAL,
        ),
        judged(
            f"construction:{name} converges to {answer}",
            f"In-context {name}",
            f"distance after {paths.held.shape[1]} layers, over that at the start",
            pooled_ratio(left, paths.solution.norm(dim=-1)),
            most=CONVERGED,
        ),
    ]


def _logistic(setup: Setup) -> tuple[list[Claim], pd.DataFrame]:
    errors, shares, tables = {}, [], []
    for heads in HEADS:
        construction = Logistic(steps=LOGISTIC_STEPS, heads=heads)
        rate, penalty = construction.schedule
        errors[heads] = _paths(construction, Objective("logistic", l2=penalty), setup).error
        bound = torch.arange(1, LOGISTIC_STEPS + 1) * rate * sigmoid_error(heads)
        shares.append(_largest(errors[heads] / bound))
        line = f"{heads} heads, ε = {sigmoid_error(heads):.2g}"
        tables.append(
            _by_step(errors[heads]).assign(construction="logistic", line=line, bound=bound)
        )
    claims = [
        judged(
            "construction:logistic stays within L η ε of gradient descent",
            "In-context GD",
            f"largest distance over its bound, at any layer L and with any of {HEADS} heads",
            highest(shares),
            most=1,
        ),
        judged(
            f"Its error is lower with {HEADS[-1]} heads than with {HEADS[0]}",
            "ours, after In-context GD",
            "ratio of the last layer's errors",
            pooled_ratio(errors[HEADS[-1]][:, -1], errors[HEADS[0]][:, -1]),
            most=1,
        ),
        judged(
            "Its error falls at every doubling of the heads",
            "ours, after In-context GD",
            "the last layer's error over that with half the heads, at the worst doubling",
            highest(pooled_ratio(errors[b][:, -1], errors[a][:, -1]) for a, b in pairwise(HEADS)),
            most=1,
        ),
    ]
    # The first step starts from 0, where the sum of ReLUs is exact.
    return claims, pd.concat(tables).query("step > 1")


def _validation(setup: Setup) -> list[Claim]:
    construction = SelectRidge(steps=30)
    model, (rate, penalties) = construction.build("model").to(setup.device), construction.schedule
    seen, claims, agrees = construction.examples - 1 - construction.held_out, [], []
    for index, condition in enumerate(model.task.conditions):
        batch = model.task.sample(
            SELECTION_PROMPTS, stream(setup.seed, "validation", condition), condition
        )
        x, y, predicted = batch.hidden["x"], batch.hidden["y"], model.predict(batch)
        paths = [
            _iterates(Objective(l2=p), batch, seen, rate, construction.steps) for p in penalties
        ]
        fits = torch.stack([path[:, -1] for path in paths], dim=1) @ x.mT
        best = (fits - y[:, None])[..., seen:-1].square().sum(dim=-1).argmin(dim=1, keepdim=True)
        agrees.append((predicted - fits[..., -1].gather(1, best)).abs() <= EQUAL)
        signal = (x[:, -1] * batch.hidden["w"]).sum(dim=-1)
        claims.append(
            judged(
                f"On {condition} prompts it beats the ridge tuned for the other level",
                "Post-ICL validation",
                "squared error from w·x, over that ridge's on the same training split and steps",
                pooled_ratio(
                    (predicted[:, 0] - signal) ** 2, (fits[:, 1 - index, -1] - signal) ** 2
                ),
                most=1,
            )
        )
    claim = "construction:select-ridge predicts with the ridge of lowest validation loss"
    return [_always(claim, "Post-ICL validation", agrees), *claims]


def _testing(setup: Setup) -> Claim:
    construction, agrees = SelectTask(), []
    model, steps = construction.build("model").to(setup.device), construction.steps
    specialists = (Ridge(steps=steps), Logistic(steps=steps, heads=construction.heads))
    for condition, specialist in zip(model.task.conditions, specialists, strict=True):
        batch = model.task.sample(
            SELECTION_PROMPTS, stream(setup.seed, "testing", condition), condition
        )
        alone = specialist.build("specialist").to(setup.device).predict(batch)
        agrees.append((model.predict(batch) - alone).abs() <= EQUAL)
    claim = "construction:select-task predicts as the construction for the prompt's own task"
    return _always(claim, "Pre-ICL testing", agrees)


def _always(claim: str, source: str, agrees: list[Tensor]) -> Claim:
    every = torch.cat(agrees)
    found = proportion(int(every.sum()), len(every))
    return judged(claim, source, f"share of prompts within {EQUAL:g}", found, least=ALWAYS)


def _largest(values: Tensor) -> Estimate:
    return Estimate(*[float(values.max())] * 3)


def _by_step(values: Float[Tensor, "batch step"]) -> pd.DataFrame:
    found = mean_interval(values)
    steps = range(1, values.shape[1] + 1)
    return pd.DataFrame({"step": steps, "mean": found.value, "low": found.low, "high": found.high})


@styled
def distances_by_step(table: pd.DataFrame, ylabel: str) -> Figure:
    """A panel for each `construction` and a curve for each `line`, under its `bound` if any."""
    bounds = table.assign(mean=table["bound"]) if "bound" in table else None
    columns = ("step", "mean", "line", "construction")
    figure = curves(table, *columns, xlabel="step (layer)", ylabel=ylabel, reference=bounds)
    for ax in figure.axes:
        ax.autoscale(axis="y")
        ax.set_yscale("log")
        plain_log_labels(ax.yaxis, dense=False)
    return figure
