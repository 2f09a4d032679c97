"""Which program a model runs: each one's fidelity, on swaps about which they disagree."""

from collections.abc import Sequence
from math import isnan, nan
from typing import Any

import pandas as pd
from torch import Tensor

from iclprobe.probes.linear import untrained_twin
from iclprobe.probes.programs import Program
from iclprobe.trained_models.base.intervals import MIN_PROMPTS, Estimate
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model

from .budget import Budget
from .rule import THRESHOLDS
from .swaps import Swaps

COLUMNS = {
    **dict.fromkeys(("condition", "program"), "str"),
    **dict.fromkeys(("fidelity", "low", "high"), "float"),
    **dict.fromkeys(("verdict", "layers"), "str"),
    "pairs": "int",
    **dict.fromkeys(("untrained", "agreement"), "float"),
    **dict.fromkeys(("alike", "untested"), "str"),
}
BEST = ("runs", "closest")
"""The verdicts which name a program as the model's."""
_AS_GOOD = 0.02
"""Fewer layers are named if they lose no more fidelity than this."""
_UNKNOWN = Estimate(nan, nan, nan)


def fidelities(
    model: Model, programs: Sequence[Program], budget: Budget, seed: int
) -> pd.DataFrame:
    """A row for each condition and program, as docs/reference/programs.md describes."""
    rows = [
        {"condition": condition, "program": program.name, **row}
        for condition in (model.task.conditions if programs else ())
        for program, row in zip(
            programs, _compared(model, condition, programs, budget, seed), strict=True
        )
    ]
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)


def verdict(
    own: Estimate[float], rivals: Sequence[Estimate[float]], has_alike: bool, agreement: float
) -> str:
    rivals = [rival for rival in rivals if not isnan(rival.value)]
    if isnan(own.value):
        return "cannot-tell"
    if own.low >= THRESHOLDS.faithful:
        if not agreement >= THRESHOLDS.faithful:
            return "partial"
        return "cannot-tell" if has_alike else "runs"
    if any(rival.low > max(own.high, THRESHOLDS.minor) for rival in rivals):
        return "beaten"
    if own.high < THRESHOLDS.minor:
        return "no-match"
    is_best = rivals and all(own.low > max(rival.high, THRESHOLDS.minor) for rival in rivals)
    return "closest" if is_best else "undecided"


def _compared(
    model: Model, condition: str, programs: Sequence[Program], budget: Budget, seed: int
) -> list[dict[str, Any]]:
    choosing, testing = (
        Swaps.draw(model.task, condition, programs, pairs, stream(seed, "swaps", use, condition))
        for use, pairs in (("choose", budget.map_prompts // 2), ("test", budget.prompts // 2))
    )
    pairs = (testing.predicted.abs() > 0).sum(dim=0).tolist()
    judged = [index for index, own in enumerate(pairs) if own >= MIN_PROMPTS]
    rows: list[dict[str, Any]] = [
        {"pairs": own, "layers": "", "alike": "", "untested": ""} for own in pairs
    ]
    found = [_UNKNOWN] * len(programs)
    windows = dict.fromkeys(judged, range(model.shape.n_layers))
    if is_searched := bool(budget.is_full and len(choosing)):
        windows = _best_windows(model, choosing, judged)
    if judged:
        moved = testing.moved(model, list(windows.values()))
        answers = model.predict(testing.base)[:, -1]
        twin = untrained_twin(model, seed) if model.is_fused and len(choosing) else None
    alpha = THRESHOLDS.alpha / (len(programs) * len(model.task.conditions))
    for column, (index, layers) in enumerate(windows.items()):
        program, row = programs[index], rows[index]
        found[index] = testing.fidelity(moved[:, column], index, alpha)
        row["agreement"] = _agreement(answers, program.traced(testing.base)[0])
        row["untested"] = ", ".join(program.unchanged(testing.base, testing.donor, testing.tokens))
        if is_searched and found[index].low > THRESHOLDS.minor:
            row["layers"] = "-".join(map(str, sorted({layers[0], layers[-1]})))
        if twin is not None:
            control = choosing.moved(twin, [layers])[:, 0]
            row["untrained"] = choosing.fidelity(control, index).value
    for index in judged:
        least = max(found[index].low, THRESHOLDS.faithful)
        unbeaten = (rival for rival in judged if rival != index and found[rival].high >= least)
        alike = (rival for rival in unbeaten if _passes(testing, rival, index))
        rows[index]["alike"] = " ".join(programs[rival].name for rival in alike)
    for index, (row, own) in enumerate(zip(rows, found, strict=True)):
        rivals = found[:index] + found[index + 1 :]
        row |= dict(zip(("fidelity", "low", "high"), own, strict=True))
        row["verdict"] = verdict(own, rivals, bool(row["alike"]), row.get("agreement", nan))
    return rows


def _agreement(answers: Tensor, own: Tensor) -> float:
    """The share of the variance of the model's predictions that the program's explain, as is."""
    answers, own = answers[own.isfinite()], own[own.isfinite()]
    return float(1 - (answers - own).square().mean() / answers.var(correction=0))


def _passes(swaps: Swaps, rival: int, program: int) -> bool:
    """Whether a model that ran the rival exactly would pass for the program."""
    spoken = swaps[swaps.predicted[:, rival].isfinite()]
    return spoken.fidelity(spoken.predicted[:, rival], program).value >= THRESHOLDS.faithful


def _best_windows(model: Model, swaps: Swaps, programs: Sequence[int]) -> dict[int, range]:
    """For each program, the latest layer for the swap to start at, and then the earliest end.

    One that suits none gets all the layers, or it would score 0 wherever nothing is read.
    """
    depth, moved = model.shape.n_layers, dict[range, Tensor]()

    def score(program: int, layers: range) -> float:
        return swaps.fidelity(moved[layers], program).value

    def narrowest(program: int, narrow_first: list[range]) -> range:
        if new := [layers for layers in narrow_first if layers not in moved]:
            moved.update(zip(new, swaps.moved(model, new).unbind(dim=1), strict=True))
        scores = [score(program, layers) for layers in narrow_first]
        near = (w for w, s in zip(narrow_first, scores, strict=True) if s >= max(scores) - _AS_GOOD)
        return next(near, narrow_first[-1])

    windows = {}
    for program in programs:
        start = narrowest(program, [range(s, depth) for s in reversed(range(depth))]).start
        best = narrowest(program, [range(start, end + 1) for end in range(start, depth)])
        windows[program] = best if score(program, best) > THRESHOLDS.minor else range(depth)
    return windows
