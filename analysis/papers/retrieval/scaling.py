"""How the examples that equation 3 needs grow with m, s and 1 / epsilon."""

from collections.abc import Iterator
from math import log
from typing import NamedTuple

import numpy as np
import pandas as pd

from iclprobe.trained_models.base.intervals import normal_interval, quantile_interval
from iclprobe.trained_models.base.seeds import stream

from .estimators import INPUTS, disagreement, examples_needed

TRIALS, DELTA = 2000, 0.05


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
    return pd.DataFrame(_rows(seed))


def _rows(seed: int) -> Iterator[dict[str, object]]:
    for factor, points in SWEEPS.items():
        for inputs in INPUTS:
            for point, size in points:
                generator = stream(seed, "scaling", factor, inputs, *point)
                needed = examples_needed(inputs, *point, TRIALS, generator).numpy()
                error = needed.std(ddof=1) / TRIALS**0.5
                mean = normal_interval(needed.mean(), error)
                quantile = quantile_interval(needed, 1 - DELTA)
                yield {
                    "factor": factor,
                    "size": size,
                    "inputs": inputs,
                    **point._asdict(),
                    "needed": mean.value,
                    "standard_error": error,
                    "low": mean.low,
                    "high": mean.high,
                    "quantile": quantile.value,
                    "quantile_low": quantile.low,
                    "quantile_high": quantile.high,
                    "lemma_6": lemma_6(inputs, point) if point.sparsity == 1 else np.nan,
                }


def lemma_6(inputs: str, point: Point) -> float:
    """The examples from which the lemma's bound rules out every wrong coordinate."""
    return 20 * log(point.m / DELTA) / (3 * disagreement(inputs, point.epsilon))
