"""Which program a model runs: each one's fidelity, on swaps about which they disagree."""

from collections.abc import Sequence
from math import isnan, nan
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.probes.linear import untrained_twin
from iclprobe.probes.programs import Program
from iclprobe.trained_models.base.intervals import MIN_PROMPTS, Estimate, ratio_interval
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
    "untrained": "float",
    "alike": "str",
}
BEST = ("runs", "closest")
"""The verdicts which name a program as the model's."""
_AS_GOOD = 0.02
"""Fewer layers are named if they lose no more fidelity than this."""
_UNKNOWN = Estimate(nan, nan, nan)


def fidelities(
    model: Model, programs: Sequence[Program], budget: Budget, seed: int
) -> pd.DataFrame:
    """A row for each condition and program. docs/programs.md has the method and the columns."""
    rows = [
        {"condition": condition, "program": program.name, **row}
        for condition in (model.task.conditions if programs else ())
        for program, row in zip(
            programs, _compared(model, condition, programs, budget, seed), strict=True
        )
    ]
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)


def fidelity(
    moved: Float[Tensor, " batch"], predicted: Float[Tensor, " batch"], alpha: float = 0.05
) -> Estimate[float]:
    """1 if the model moves as the program does, and 0 if it does not move."""
    return ratio_interval(predicted**2 - (moved - predicted) ** 2, predicted**2, alpha).at()


def verdict(own: Estimate[float], rivals: Sequence[Estimate[float]], has_alike: bool) -> str:
    rivals = [rival for rival in rivals if not isnan(rival.value)]
    if isnan(own.value):
        return "cannot-tell"
    if own.low >= THRESHOLDS.faithful:
        return "cannot-tell" if has_alike else "runs"
    if any(rival.low > max(own.high, THRESHOLDS.minor) for rival in rivals):
        return "beaten"
    if own.high < THRESHOLDS.minor:
        return "no-match"
    is_best = rivals and all(own.low > max(rival.high, THRESHOLDS.minor) for rival in rivals)
    return "closest" if is_best and not has_alike else "undecided"


def _compared(
    model: Model, condition: str, programs: Sequence[Program], budget: Budget, seed: int
) -> list[dict[str, Any]]:
    choosing, testing = (
        Swaps.draw(model.task, condition, programs, pairs, stream(seed, "swaps", use, condition))
        for use, pairs in (("choose", budget.map_prompts // 2), ("test", budget.prompts // 2))
    )
    pairs = testing.predicted.count_nonzero(dim=0).tolist()
    judged = [index for index, own in enumerate(pairs) if own >= MIN_PROMPTS]
    rows = [{"layers": "", "pairs": own, "untrained": nan, "alike": ""} for own in pairs]
    found = [_UNKNOWN] * len(programs)
    windows = dict.fromkeys(judged, range(model.shape.n_layers))
    if budget.is_full and len(choosing):
        windows = _best_windows(model, choosing, judged)
    moved = testing.moved(model, list(windows.values())) if judged else torch.empty(0)
    alpha = THRESHOLDS.alpha / (len(programs) * len(model.task.conditions))
    for column, (index, layers) in enumerate(windows.items()):
        own = testing.predicted[:, index]
        found[index] = fidelity(moved[:, column], own, alpha)
        # A model that ran such a rival exactly would pass for this program.
        passing = (r for r in judged if _is_faithful(testing.predicted[:, r], own) and r != index)
        rows[index]["alike"] = " ".join(programs[rival].name for rival in passing)
        if found[index].low > THRESHOLDS.minor:
            rows[index]["layers"] = "-".join(map(str, sorted({layers[0], layers[-1]})))
        if model.is_fused and len(choosing):
            control = choosing.moved(untrained_twin(model, seed), [layers])[:, 0]
            rows[index]["untrained"] = fidelity(control, choosing.predicted[:, index]).value
    return [
        row
        | dict(zip(("fidelity", "low", "high"), own, strict=True))
        | {"verdict": verdict(own, found[:index] + found[index + 1 :], bool(row["alike"]))}
        for index, (row, own) in enumerate(zip(rows, found, strict=True))
    ]


def _is_faithful(moved: Tensor, predicted: Tensor) -> bool:
    return fidelity(moved, predicted).value >= THRESHOLDS.faithful


def _best_windows(model: Model, swaps: Swaps, programs: Sequence[int]) -> dict[int, range]:
    """For each program, the latest layer for the swap to start at, and then the earliest end."""
    depth, moved = model.shape.n_layers, dict[range, Tensor]()

    def narrowest(program: int, narrow_first: list[range]) -> range:
        if new := [layers for layers in narrow_first if layers not in moved]:
            moved.update(zip(new, swaps.moved(model, new).unbind(dim=1), strict=True))
        scores = [fidelity(moved[own], swaps.predicted[:, program]).value for own in narrow_first]
        near = (w for w, s in zip(narrow_first, scores, strict=True) if s >= max(scores) - _AS_GOOD)
        return next(near, narrow_first[-1])

    windows = {}
    for program in programs:
        start = narrowest(program, [range(s, depth) for s in reversed(range(depth))]).start
        windows[program] = narrowest(program, [range(start, e + 1) for e in range(start, depth)])
    return windows
