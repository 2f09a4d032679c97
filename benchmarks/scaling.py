"""`scaling` and `flops`: how a sweep's cost grows, and how near it comes to the machine's peak."""

from dataclasses import replace
from functools import partial

import torch

from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.training.learner import initial_weights

from .measure import Row, matmul_flops, measure, without_native
from .node_sweeps import Sweep, ours

GROWTH = 10


def scaling(model: Model, prompts: int) -> list[Row]:
    """The same number of residual patches, spread evenly, as each size grows tenfold."""
    cases = {
        "usual": (1, 1, 1),
        "prompts": (GROWTH, 1, 1),
        "depth": (1, GROWTH, 1),
        "length": (1, 1, GROWTH),
    }
    rows = []
    for case, (more, deeper, longer) in cases.items():
        sweep = Sweep.over(_grown(model, deeper, longer), "resid", prompts * more)
        cells = [(at, to) for at, to in sweep.cells if at % deeper == 0 and to % longer == 0]
        found = measure(partial(ours, replace(sweep, cells=cells)))
        size = f"{sweep.model.shape.n_layers} layers, {sweep.model.task.length} tokens"
        rows.append(
            {
                "benchmark": "scaling",
                "case": case,
                "seconds": found.seconds,
                "peak_mb": found.megabytes,
                "note": f"{len(cells)} patches, {prompts * more} prompts, {size}; random weights",
            }
        )
    return rows


def flops(model: Model, prompts: int) -> list[Row]:
    matrix = torch.randn(1024, 1024, generator=stream(0, "peak"), dtype=model.dtype)
    calls = {
        "matmul-peak": (partial(torch.mm, matrix, matrix), "one 1024 x 1024 product"),
        "residual-sweep": (partial(ours, Sweep.over(model, "resid", prompts)), "products only"),
        "head-sweep": (partial(ours, Sweep.over(model, "z", prompts)), "products only"),
    }
    calls |= {
        f"{case}-torch": (partial(without_native, call), "the same, as without a C compiler")
        for case, (call, _) in calls.items()
        if case.endswith("sweep")
    }
    rows = []
    for case, (call, note) in calls.items():
        seconds = measure(call).seconds
        rate = matmul_flops(call) / seconds / 1e9
        rows.append(
            {"benchmark": "flops", "case": case, "seconds": seconds, "gflops": rate, "note": note}
        )
    return rows


def _grown(model: Model, deeper: int, longer: int) -> Model:
    data = model.config.model_dump()
    data["task"]["examples"] *= longer
    data["model"]["n_ctx"] *= longer
    data["model"]["n_layers"] *= deeper
    config = model.config.parse(data, "scaling")
    return Model(config, initial_weights(config.model, stream(0, "scaling")))
