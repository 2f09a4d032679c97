"""Bai et al.: how the constructions' excess error falls with d / N, and with s log(d) / N."""

from math import log

import pandas as pd
import torch

from iclprobe.circuits.constructions.regression.descent import held_by_layer
from iclprobe.circuits.constructions.regression.named import Lasso, Logistic, Ridge
from iclprobe.trained_models.base.intervals import Estimate, log_slope, mean_interval
from iclprobe.trained_models.base.seeds import normal, stream

from ...figures.curves import curves
from ...replicate.experiment import Exhibit, Setup, Writeup, judged

PROMPTS, FRESH_INPUTS, NOISE = 96, 64, 0.5
LINEAR, SUBLINEAR = (0.75, 1.25), 0.5
"""The exponents that count as 1, and the most that counts as well under it."""

Descent = Ridge | Logistic | Lasso


def _ridge(d: int = 4, seen: int = 64) -> tuple[Descent, float]:
    return Ridge(d=d, examples=seen + 1, steps=16, noise=NOISE), d / seen


def _logistic(d: int = 2, seen: int = 128) -> tuple[Descent, float]:
    return Logistic(d=d, examples=seen + 1, steps=5, heads=8), d / seen


def _lasso(d: int = 16, seen: int = 64, s: int = 2) -> tuple[Descent, float]:
    return Lasso(d=d, examples=seen + 1, sparsity=s, steps=20, noise=NOISE), s * log(d) / seen


SWEEPS = {
    "ridge": {
        "N": [_ridge(seen=seen) for seen in (32, 64, 128)],
        "d": [_ridge(d=d) for d in (2, 8, 16)],
    },
    "logistic": {
        "N": [_logistic(seen=seen) for seen in (32, 64, 128)],
        "d": [_logistic(d=d) for d in (1, 4)],
    },
    "lasso": {
        "N": [_lasso(seen=seen) for seen in (32, 64, 128)],
        "d": [_lasso(d=d) for d in (8, 32, 64)],
        "s": [_lasso(s=s) for s in (1, 4)],
    },
}
"""By construction and by what is varied, the settings and their predicted rates."""
_RATES = {"ridge": "d/N", "logistic": "d/N", "lasso": "s log(d)/N"}


def run(setup: Setup) -> Writeup:
    """Bai et al.: the d/N and s log d/N rates, on the constructions."""
    rows = []
    for name, sweeps in SWEEPS.items():
        setup.announce(f"Measuring the excess error of construction:{name}")
        rows += [
            {"construction": name, "varied": varied, "rate": rate, **_excess(construction, setup)}
            for varied, points in sweeps.items()
            for construction, rate in points
        ]
    table = pd.DataFrame(rows)
    claims = [
        judged(
            f"The excess error of construction:{name} goes as {rate}",
            "In-context ridge, logistic, LASSO",
            f"exponent of {rate}",
            _slope(table[table["construction"] == name], "rate"),
            *LINEAR,
        )
        for name, rate in _RATES.items()
    ]
    claims.append(
        judged(
            "The Lasso's error grows much more slowly than d",
            "In-context ridge, logistic, LASSO",
            "exponent of d, at s = 2 and N = 64",
            _slope(table.query("construction == 'lasso' and varied == 'd'"), "d"),
            most=SUBLINEAR,
        )
    )
    drawn = table.assign(
        line="varying " + table["varied"],
        panel=table["construction"] + ": " + table["construction"].map(_RATES),
    )
    labels = {"xlabel": "predicted rate", "ylabel": "excess squared error"}
    figure = curves(drawn, "rate", "excess", "line", "panel", logarithmic=True, **labels)
    return Writeup(
        title="Statistical rates of the constructions (Bai et al.)",
        method=(
            f"At each size we read the final w from the residual stream, on {PROMPTS} prompts, and "
            f"compare its prediction with the true mean of the label at {FRESH_INPUTS} fresh "
            f"inputs. Regression has noise {NOISE}. An exponent is the least-squares slope between "
            "logarithms; its interval covers sampling, and not the distance from a power law."
        ),
        remarks=[
            "The theorems are upper bounds for large N. Where the prior still matters, as it does "
            "for weak binary labels, the error is under the bound and falls more slowly than it.",
        ],
        claims=claims,
        exhibits={"rates": Exhibit(figure, "Mean excess error, with 95% bands.")},
        tables={"rates": table},
    )


def _excess(construction: Descent, setup: Setup) -> dict[str, float]:
    model = construction.build("model").to(setup.device)
    generator = stream(setup.seed, "rates", model.task.model_dump_json())
    batch = model.task.sample(PROMPTS, generator)
    fresh = normal(generator, construction.d, FRESH_INPUTS * PROMPTS).double()
    weights = torch.stack([held_by_layer(model, batch, "w")[:, -1], batch.hidden["w"]])
    means = torch.einsum("wbd,dbn->wbn", weights, fresh.unflatten(1, (PROMPTS, -1)))
    means = means.sigmoid() if isinstance(construction, Logistic) else means
    excess = (means[0] - means[1]).square().mean(dim=1)
    found = mean_interval(excess).at()
    return {
        "d": construction.d,
        "seen": construction.examples - 1,
        "sparsity": getattr(construction, "sparsity", construction.d),
        "excess": found.value,
        "low": found.low,
        "high": found.high,
        "standard_error": float(excess.std()) / PROMPTS**0.5,
    }


def _slope(rows: pd.DataFrame, size: str) -> Estimate:
    return log_slope(rows[size], rows["excess"], rows["standard_error"])
