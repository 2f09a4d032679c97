"""Theorems 4, 6 and 7: error against examples, for equation 3, constructions and trained models."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import pandas as pd

from iclprobe.trained_models.base.intervals import Estimate, highest, log_slope, pooled_ratio
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval

from ...figures.curves import curves
from ...loading import load
from ...replicate.experiment import Claim, Exhibit, Setup, Writeup, judged, mean_by_example
from . import estimators

TRAINED = ("retrieval-mixed", "retrieval-two-sparse", "retrieval-vector")
PROMPTS = 512
AS_GOOD = 1.25
"""A model matches equation 3 if its error is at most this multiple."""
_EQ_3, _EXACT = "eq. 3", 1e-5


@dataclass(frozen=True)
class Case:
    model: str
    label: str
    inputs: str = "rademacher"
    epsilon: float = _EXACT


CONSTRUCTED = {
    "one-sparse, by m": [
        Case(f"construction:one-sparse,m={m},examples=8", f"m = {m}") for m in (4, 8, 16)
    ],
    "vector, by m": [Case(f"construction:vector,m={m},examples=8", f"m = {m}") for m in (4, 8, 16)],
    "s-sparse, by s": [
        Case(f"construction:s-sparse,m=6,sparsity={s},examples=8", f"s = {s}") for s in (1, 2, 3)
    ],
    "one-sparse, by ε": [
        Case("construction:one-sparse,m=4,examples=20", f"ε = {Fraction(e)}", "rare", e)
        for e in (1 / 8, 1 / 16, 1 / 32)
    ],
}


def run(setup: Setup) -> Writeup:
    """Theorems 4, 6 and 7, and Lemma 6: error against examples."""
    trained = {name: load(name, setup.device) for name in TRAINED}
    setup.announce("Sample complexity of equation 3")
    needed = estimators.measure(setup.seed)
    fits = pd.DataFrame(
        [
            (factor, inputs, *log_slope(rows["size"], rows["needed"], rows["standard_error"]))
            for (factor, inputs), rows in needed.groupby(["factor", "inputs"], sort=False)
        ],
        columns=["factor", "inputs", "exponent", "low", "high"],
    )
    claims = [*_growth(fits), _lemma_6(needed)]

    built, learned = [], []
    for panel, cases in CONSTRUCTED.items():
        setup.announce(f"Sample complexity of construction:{panel}")
        found = [compare(load(case.model, setup.device), case, setup.seed) for case in cases]
        built += [table.assign(panel=panel) for table, _ in found]
        claim = f"construction:{panel}: its error keeps up with equation 3's"
        labels = ", ".join(case.label for case in cases)
        worst = highest(times for _, times in found)
        claims.append(_as_good(claim, "Theorems 3, 6, 7", f"the largest at {labels}", worst))
    for name, model in trained.items():
        cases = [Case(name, inputs.capitalize(), inputs) for inputs in model.task.conditions]
        results = {case.inputs: compare(model, case, setup.seed, 4 * PROMPTS) for case in cases}
        learned += [table.assign(panel=name) for table, _ in results.values()]
        claim, times = f"{name}: its error keeps up with equation 3's", results["rademacher"][1]
        claims.append(_as_good(claim, "ours, after Theorem 6", "on Rademacher prompts", times))

    return Writeup(
        title="Sample complexity (Theorems 4, 6 and 7)",
        method=(
            "The theorems say that of the order of s log(m/ε)/ε examples bring any consistent "
            "hypothesis within 2ε of the truth. We count the examples that equation 3 needs for "
            f"that, in {estimators.TRIALS:,} trials a setting, and fit how their mean grows with "
            "each factor. Uniform inputs lie in [0, 1]. Rare inputs are 1 with probability 2ε and "
            "else 0, which makes a small ε costly. Constructions and trained models are compared "
            "with equation 3 on the same prompts, with its ties broken at random."
        ),
        remarks=[
            "The theorems are upper bounds without constants. A fit over a finite range can agree "
            "with them, but can neither prove nor refute them. Lemma 6 has a constant.",
            "A trained model has one m and one s, so no exponent is fitted to it.",
        ],
        claims=claims,
        exhibits=_exhibits(needed, fits, pd.concat(built), pd.concat(learned)),
        tables={"needed": needed, "errors": pd.concat(built + learned)},
        models=list(trained.values()),
    )


def compare(
    model: Model, case: Case, seed: int, prompts: int | None = None
) -> tuple[pd.DataFrame, Estimate]:
    """Absolute errors by example, and the model's total as a multiple of equation 3's."""
    task, prompts = model.task, prompts or PROMPTS
    assert isinstance(task, SparseRetrieval)
    generator = stream(seed, "sample-complexity", case.model, case.label)
    x = estimators.draw(case.inputs, case.epsilon, generator, prompts, task.examples, task.m)
    batch = task.batch(x, estimators.draw_hypotheses(prompts, task.m, task.sparsity, generator))
    weights = estimators.consistent(x, batch.targets, task.sparsity, case.epsilon)
    errors = {
        "model": (model.predict(batch) - batch.targets).abs(),
        _EQ_3: estimators.error_of_a_draw(weights, x, batch.targets, task.sparsity),
    }
    table = mean_by_example(errors, "error", setting=case.label)
    return table, pooled_ratio(errors["model"][:, 1:], errors[_EQ_3][:, 1:])


def _as_good(claim: str, source: str, where: str, times: Estimate) -> Claim:
    measure = f"absolute error after one example or more, as a multiple of equation 3's, {where}"
    return judged(claim, source, measure, times, most=AS_GOOD)


def _growth(fits: pd.DataFrame) -> Iterator[Claim]:
    for factor, rows in fits.groupby("factor", sort=False):
        yield judged(
            f"The examples that equation 3 needs grow no faster than {factor}",
            "Theorems 4, 6, 7",
            f"fitted exponent of {factor}, the largest over {len(rows)} kinds of input "
            f"({rows.loc[rows['exponent'].idxmax(), 'inputs']})",
            highest(Estimate(*row) for row in rows[["exponent", "low", "high"]].to_numpy()),
            most=1,
        )


def _lemma_6(needed: pd.DataFrame) -> Claim:
    rows = needed.dropna(subset="lemma_6")
    shares = rows[estimators.QUANTILE].div(rows["lemma_6"], axis=0)
    return judged(
        "A consistent coordinate is wrong on at most 20 log(m/δ)/(3n) of the inputs",
        "Lemma 6",
        f"examples that suffice in {1 - estimators.DELTA:.0%} of trials, as a share of those that "
        f"the bound asks for at δ = {estimators.DELTA}, the largest over {len(rows)} settings",
        highest(Estimate(*row) for row in shares.to_numpy()),
        most=1,
    )


def _exhibits(
    needed: pd.DataFrame, fits: pd.DataFrame, built: pd.DataFrame, learned: pd.DataFrame
) -> dict[str, Exhibit]:
    def errors(table: pd.DataFrame, what: str) -> Exhibit:
        own, reference = (table[table["predictor"] == name] for name in ("model", _EQ_3))
        return Exhibit(
            curves(own, "example", "error", "setting", "panel", reference=reference),
            f"Mean absolute error of {what}, with 95% bands. Equation 3 is dashed.",
        )

    usual = estimators.Point()
    rare = needed.query("inputs == 'rare' and factor == 'log(m/ε)/ε'")
    bound = rare[[*estimators.QUANTILE, "lemma_6"]].round().astype(int)
    bound.insert(0, "epsilon", [str(Fraction(epsilon)) for epsilon in rare["epsilon"]])
    names = ["ε", "examples_that_suffice", "low", "high", "Lemma_6_asks_for"]
    labels = {"xlabel": "size of the factor", "ylabel": "examples needed"}
    return {
        "growth": Exhibit(
            curves(needed, "size", "needed", "inputs", "factor", logarithmic=True, **labels),
            "Mean examples that equation 3 needs, against each factor of the bound. Otherwise "
            f"m = {usual.m}, s = {usual.sparsity} and ε = {Fraction(usual.epsilon)}.",
        ),
        "exponents": Exhibit(
            fits, "The slopes of those lines. At 1, growth keeps up with the bound."
        ),
        "lemma-6": Exhibit(
            bound.set_axis(names, axis=1),
            f"Lemma 6 on rare inputs, at m = {usual.m}. Its bound exceeds 1, and so says nothing, "
            f"below {estimators.lemma_6('rademacher', usual) / 2:.0f} examples.",
        ),
        "constructions": errors(
            built, "the constructions, on Rademacher inputs or (by ε) rare ones"
        ),
        "trained": errors(learned, "the trained models"),
    }
