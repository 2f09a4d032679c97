"""The paper's estimators as plain arithmetic, and how many examples equation 3 needs."""

from itertools import product
from math import erfc, log
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from iclprobe.trained_models.base.intervals import normal_interval, quantile_interval
from iclprobe.trained_models.base.seeds import normal, stream, uniform
from iclprobe.trained_models.tasks.retrieval.sparse import subsets

INPUTS = ("gaussian", "rademacher", "uniform", "rare")
"""`uniform` is on [0, 1]. `rare` is 1 with probability 2 epsilon and else 0: a wrong coordinate
is then just too far off for the theorems' 2 epsilon, and seldom gives itself away."""


def draw(inputs: str, epsilon: float, generator: torch.Generator, *shape: int) -> Tensor:
    if inputs == "gaussian":
        return normal(generator, *shape).double()
    unit = uniform(generator, *shape).double()
    if inputs == "uniform":
        return unit
    return {"rademacher": 2.0 * (unit < 0.5) - 1, "rare": unit < 2 * epsilon}[inputs].double()


def disagreement(inputs: str, epsilon: float) -> float:
    """The probability that two coordinates are more than `epsilon` apart."""
    return {
        "gaussian": erfc(epsilon / 2),
        "rademacher": 0.5,
        "uniform": (1 - epsilon) ** 2,
        "rare": 4 * epsilon * (1 - 2 * epsilon),
    }[inputs]


def draw_hypotheses(
    prompts: int, m: int, sparsity: int, generator: torch.Generator
) -> Float[Tensor, "batch coordinate"]:
    every = subsets(m, sparsity)
    return every[torch.randint(len(every), (prompts,), generator=generator)]


def consistent(
    x: Float[Tensor, "batch example coordinate"],
    y: Float[Tensor, "batch example"],
    sparsity: int,
    epsilon: float,
) -> Float[Tensor, "batch example subset"]:
    """Equation 3: equal weights on the subsets within `epsilon` of every earlier label.

    Noisy labels can leave none, and then nothing is known: all get equal weight.
    """
    missed = (x @ subsets(x.shape[-1], sparsity).T - y[..., None]).abs() > epsilon
    left = _before(missed.double()) == 0
    return _evenly(left | ~left.any(dim=-1, keepdim=True))


def cumulative_weight(
    x: Float[Tensor, "batch example coordinate"], y: Float[Tensor, "batch example"], epsilon: float
) -> Float[Tensor, "batch example coordinate"]:
    """Section 3.2: equal weights on the coordinates with the most attention from earlier labels.

    As in Lemma 1, the logit is 1 for an input within `epsilon` of its label, and 0 for the rest.
    """
    total = _before(((x - y[..., None]).abs() <= epsilon).double().softmax(dim=-1))
    return _evenly(total >= total.amax(dim=-1, keepdim=True) - 1e-9)


def error_of_a_draw(
    weights: Float[Tensor, "batch example subset"],
    x: Float[Tensor, "batch example coordinate"],
    y: Float[Tensor, "batch example"],
    sparsity: int,
) -> Float[Tensor, "batch example"]:
    """The expected absolute error of one hypothesis, drawn by `weights`."""
    return (weights * (x @ subsets(x.shape[-1], sparsity).T - y[..., None]).abs()).sum(dim=-1)


def examples_needed(
    inputs: str, m: int, sparsity: int, epsilon: float, trials: int, generator: torch.Generator
) -> Int[Tensor, " trial"]:
    """In each trial, the examples after which equation 3 allows the true subset alone.

    Coordinates are exchangeable, so the first subset serves as the true one.
    """
    every = subsets(m, sparsity)
    differences = (every[1:] - every[0]).T
    needed, going = torch.zeros(trials, dtype=torch.long), torch.arange(trials)
    rivals = torch.ones(trials, len(every) - 1, dtype=torch.bool)
    while len(going):
        needed[going] += 1
        rivals &= (draw(inputs, epsilon, generator, len(going), m) @ differences).abs() <= epsilon
        undecided = rivals.any(dim=1)
        going, rivals = going[undecided], rivals[undecided]
    return needed


def _before(values: Tensor) -> Tensor:
    """The sum over the examples before each."""
    return values.cumsum(dim=1) - values


def _evenly(chosen: Tensor) -> Tensor:
    return chosen.double() / chosen.sum(dim=-1, keepdim=True)


TRIALS, DELTA = 2000, 0.05
QUANTILE = ["quantile", "quantile_low", "quantile_high"]


class Point(NamedTuple):
    m: int = 10
    sparsity: int = 1
    epsilon: float = 1 / 16


# Up to epsilon = 1/8, every wrong subset errs by more than 2 epsilon on each kind of input. So the
# theorems' guarantee, which covers any consistent subset, begins when the true one alone is left.
SWEEPS: dict[str, list[tuple[Point, float]]] = {
    "log m": [(Point(m=m), log(m)) for m in (4, 8, 16, 32, 64, 128)],
    "s": [(Point(sparsity=s), s) for s in (1, 2, 3, 4, 5)],
    "log(m/ε)/ε": [(Point(epsilon=2**-k), log(Point().m * 2**k) * 2**k) for k in range(3, 9)],
}
"""For each factor of the theorems' s log(m/ε)/ε, the settings tried and the factor's size."""


def measure(seed: int) -> pd.DataFrame:
    """A row for each kind of input and setting: the mean examples needed, and their quantile."""
    rows = []
    for factor, points in SWEEPS.items():
        for inputs, (point, size) in product(INPUTS, points):
            generator = stream(seed, "scaling", factor, inputs, *point)
            needed = examples_needed(inputs, *point, TRIALS, generator).numpy()
            error = needed.std(ddof=1) / TRIALS**0.5
            mean, low, high = normal_interval(needed.mean(), error)
            quantile = quantile_interval(needed, 1 - DELTA)
            bound = lemma_6(inputs, point) if point.sparsity == 1 else np.nan
            rows.append((factor, size, inputs, *point, mean, error, low, high, *quantile, bound))
    setting = ["factor", "size", "inputs", *Point._fields]
    means = ["needed", "standard_error", "low", "high"]
    return pd.DataFrame(rows, columns=[*setting, *means, *QUANTILE, "lemma_6"])


def lemma_6(inputs: str, point: Point) -> float:
    """The examples from which the lemma's bound rules out every wrong coordinate."""
    return 20 * log(point.m / DELTA) / (3 * disagreement(inputs, point.epsilon))
