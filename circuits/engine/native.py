"""An optional accelerator, in `native.c` and built at install: whether a model can use it.

At small widths, torch spends two thirds of a layer's time outside the weight products.
"""

import ctypes
import hashlib
import os
import platform
from collections.abc import Callable
from functools import cache, partial
from math import ceil
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from iclprobe.trained_models.network.model import Model

from .accelerator import Accelerator
from .threads import spread

_SOURCE = Path(__file__).with_suffix(".c")
_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
# Every token reads all of a layer's weights, so they have to stay in the cache.
_MAX_LAYER_BYTES = 2**19

_packed: WeakKeyDictionary[Model, Accelerator] = WeakKeyDictionary()


@torch.no_grad()
def accelerator(model: Model) -> Accelerator | None:
    if _obstacle(model) or isinstance(found := library(), str):
        return None
    if model not in _packed:
        _packed[model] = Accelerator(model, found)
    return _packed[model]


def for_predictions(model: Model) -> Model:
    """The same model, only for `predict`, which is then as quick as it can be."""
    if native := accelerator(model):
        return model._sharing(network=native, in_chunks=partial(in_native_chunks, model))
    return model


def in_native_chunks(model: Model, prompts: int, compute: Callable[[slice], Tensor]) -> Tensor:
    """`Model.in_chunks`, with a thread for each chunk, as the accelerator has none of its own.

    The chunks come in pairs and leave no lane idle. They do not depend on the number of threads.
    """
    if not _LANES <= model.chunk_size < prompts:
        return model.in_chunks(prompts, compute)
    count = 2 * ceil(prompts / (2 * model.chunk_size))
    size = _LANES * ceil(prompts / (count * _LANES))
    chunks = (slice(start, start + size) for start in range(0, prompts, size))
    return torch.cat(spread(compute, chunks, model.device))


def accelerator_record(model: Model) -> dict[str, object]:
    """For `run.json`: whether it has run this model in this process, and if not, why."""
    if model in _packed and _packed[model].has_run:
        return {"ran": True}
    found = _obstacle(model) or library()
    return {"ran": False, "reason": found if isinstance(found, str) else "nothing needed it"}


def _obstacle(model: Model) -> str | None:
    shape = model.shape
    if os.environ.get("ICLPROBE_NATIVE") == "0":
        return "ICLPROBE_NATIVE is 0"
    if (
        not model.is_fused
        or shape.optional_parts.keys() - {"attn_scale"}
        or model.config.attention != "softmax"
    ):
        return "it covers plain softmax blocks only"
    if (model.device.type, model.dtype) != ("cpu", torch.float32):
        return "it covers float32 on the CPU only"
    if 8 * shape.d_model * (2 * shape.n_heads * shape.d_head + shape.mlp_width) > _MAX_LAYER_BYTES:
        return "torch is faster on layers this large"
    return None


@cache
def library() -> ctypes.CDLL | str:
    """The compiled library, or why it cannot be used.

    Loading a truncated one would kill Python, and a stale one could give wrong numbers. So it
    must match the digest of it and its source that `setup.py` wrote.
    """
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if is_x86 and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return "this processor lacks AVX2"
    try:
        digest, name = _SOURCE.with_name(f"_native{_LANES}.sha256").read_text().split()
    except (OSError, ValueError):
        return "it was not built; install iclprobe again where there is a C compiler"
    try:
        path = _SOURCE.with_name(name)
        if hashlib.sha256(_SOURCE.read_bytes() + path.read_bytes()).hexdigest() == digest:
            return ctypes.CDLL(str(path))
    except OSError:
        pass
    return "its build is damaged or out of date; install iclprobe again"
