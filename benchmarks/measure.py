"""Time, peak memory and arithmetic of a call in this process."""

import ctypes
import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import nan
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from iclprobe.circuits.engine.threads import on_threads

TOLERANCE = 1e-4
_REPEATS, _ENOUGH_SECONDS = 5, 2.0

Row = dict[str, Any]


@dataclass(frozen=True)
class Measurement:
    result: Tensor
    seconds: float
    megabytes: float
    """How far the first run raised the process's resident memory. NaN except on Linux."""


def measure(call: Callable[[], Tensor]) -> Measurement:
    """The median of up to five runs; one that takes two seconds is not repeated."""
    resident = _reset_peak()
    result, seconds = _timed(call)
    megabytes, times = _status("VmHWM") - resident, [seconds]
    while len(times) < _REPEATS and sum(times) < _ENOUGH_SECONDS:
        times.append(_timed(call)[1])
    return Measurement(result, statistics.median(times), megabytes)


def race(
    benchmark: str, contenders: Mapping[str, Callable[[], Tensor]], tolerance: float = TOLERANCE
) -> list[Row]:
    """A row for each peer. A peer whose answer is not ours stops the benchmark."""
    ours, rows = measure(contenders["ours"]), []
    for name in (name for name in contenders if name != "ours"):
        peer = measure(contenders[name])
        same_shape = peer.result.shape == ours.result.shape
        difference = float((peer.result - ours.result).abs().max()) if same_shape else nan
        if not difference <= tolerance:
            raise RuntimeError(f"{benchmark}: {name} differs from us by {difference:.2g}")
        rows.append(
            {
                "benchmark": benchmark,
                "peer": name,
                "ours_s": ours.seconds,
                "peer_s": peer.seconds,
                "ratio": peer.seconds / ours.seconds,
                "ours_mb": ours.megabytes,
                "peer_mb": peer.megabytes,
                "difference": difference,
            }
        )
    return rows


def matmul_flops(call: Callable[[], Tensor]) -> int:
    """The operations in the matrix products that `call` runs with the torch kernels.

    The counter cannot see into the native layers. They run the same products, less the masked
    part of attention.
    """

    def in_place(_: Any, left: torch.Size, right: torch.Size, **options: Any) -> int:
        return 2 * left.numel() * right[-1]

    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: in_place})
    with on_threads(1), counter:  # It sees this thread alone.
        without_native(call)
    return counter.get_total_flops()


def without_native(call: Callable[[], Tensor]) -> Tensor:
    with mock.patch.dict(os.environ, ICLPROBE_NATIVE="0"):
        return call()


def _timed(call: Callable[[], Tensor]) -> tuple[Tensor, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _reset_peak() -> float:
    """Hand freed memory back, so that reusing it counts, and restart the high-water mark."""
    gc.collect()
    try:
        Path("/proc/self/clear_refs").write_text("5")
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError):
        return nan
    return _status("VmRSS")


def _status(field: str) -> float:
    status = Path("/proc/self/status")
    match = re.search(rf"{field}:\s*(\d+) kB", status.read_text() if status.exists() else "")
    return int(match[1]) / 1024 if match else nan
