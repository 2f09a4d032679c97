"""Whether the right program is named, on the families whose roles say which one they run."""

import pandas as pd

from iclprobe.trained_models.network.model import Model

from ...theory import chosen_programs
from ...verdicts.budget import USUAL_PROMPTS, Budget
from ...verdicts.programs import BEST, fidelities
from .families.parts import AGGREGATION, BROADCAST, DUAL, POOLING, PRIMAL

_SIGNS = {
    "running-set": (AGGREGATION, BROADCAST),
    "pooled-matches": POOLING,
    "primal-descent": (PRIMAL,),
    "dual-descent": (DUAL,),
}
"""The roles that make up each program."""


def marked_programs(model: Model, seed: int) -> pd.DataFrame | None:
    """The fidelities, and which program is `true`. Every head of the model must have a role."""
    circuit, programs = model.config.circuit, chosen_programs(model.task, None)
    assert circuit is not None
    true = [name for name, roles in _SIGNS.items() if all(circuit.heads(*own) for own in roles)]
    if len(true) != 1 or not programs:
        return None
    table = fidelities(model, programs, Budget(USUAL_PROMPTS), seed).dropna(subset="fidelity")
    return table.assign(true=table["program"] == true[0])


def counts(marked: pd.DataFrame) -> pd.DataFrame:
    """For each set of families, how often a true program is named, and how often a false one."""
    marks = marked.assign(runs=marked["verdict"] == "runs", named=marked["verdict"].isin(BEST))
    return (
        marks.assign(programs=marks["true"].map({True: "true", False: "false"}))
        .groupby(["set", "programs"], sort=False)
        .agg(
            families=("family", "nunique"),
            claims=("runs", "size"),
            runs=("runs", "sum"),
            runs_or_closest=("named", "sum"),
        )
        .reset_index()
    )
