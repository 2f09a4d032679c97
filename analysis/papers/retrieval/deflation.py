"""Appendix E: whether iterative deflation always returns a set that fits its context."""

import pandas as pd

from iclprobe.circuits.constructions.retrieval.consistency import inconsistency
from iclprobe.trained_models.base.intervals import Estimate

from ...figures.curves import curves
from ...figures.style import prompts_title
from ...loading import load
from ...replicate.experiment import Exhibit, Setup, Writeup, judged

PROMPTS, EXAMPLES = 512, 4
CASES = (
    ("rademacher", 5, 1),
    ("rademacher", 5, 2),
    ("rademacher", 10, 3),
    ("gaussian", 5, 2),
)
"""Inputs, m and s. With s = 1 nothing is deflated, and Gaussian inputs never repeat a value."""
NEVER = 0.01


def run(setup: Setup) -> Writeup:
    tables, claims = [], []
    for condition, m, sparsity in CASES:
        setting = f"{prompts_title(condition)}, m = {m}, s = {sparsity}"
        setup.announce(f"Deflation on {setting}")
        name = f"construction:s-sparse,m={m},sparsity={sparsity},examples={EXAMPLES + 1}"
        table = inconsistency(load(name, setup.device), condition, PROMPTS, setup.seed)
        tables.append(table.assign(setting=setting))
        claims.append(
            judged(
                f"Deflation returns a consistent set on {setting}",
                "Sec. 5, Lemma 10",
                f"share of prompts whose set, after {EXAMPLES} examples, contradicts one of them",
                Estimate(*table.iloc[-1][["rate", "low", "high"]]),
                most=NEVER,
            )
        )
    rates = pd.concat(tables)
    return Writeup(
        title="Deflation (Appendix E)",
        method=(
            "construction:s-sparse takes the coordinate with the most votes, subtracts it from the "
            "labels, and repeats. We read the set that it applies from its last head, and check "
            f"that set against the earlier examples, on {PROMPTS} prompts with exact intervals."
        ),
        remarks=[
            "Rademacher coordinates often hold the same value, so a coordinate can match some "
            "summand in every example without belonging to any consistent set. The cases with "
            "s = 1 and with Gaussian inputs are controls, in which that cannot happen.",
            "As Lemma 2 assumes, a label is embedded as the sum of its summands' embeddings.",
        ],
        claims=claims,
        exhibits={
            "rates": Exhibit(
                curves(rates, "example", "rate", "setting", ylabel="share inconsistent"),
                "Share of prompts in which the set contradicts an earlier example, with 95% bands.",
            )
        },
        tables={"rates": rates},
    )
