"""An optional accelerator, in `native.c` and built at install: whether a model can use it.

At small widths, torch spends two thirds of a layer's time outside the weight products.
"""

import ctypes
import hashlib
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from math import ceil
from pathlib import Path

import torch
from torch import Tensor

from iclprobe.trained_models.network.model import Model

from .accelerator import Accelerator
from .threads import in_turns

_SOURCE = Path(__file__).with_suffix(".c")
_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
# Every token reads all of a layer's weights, so they have to stay in the cache.
_MAX_LAYER_BYTES = 2**19


def accelerator(model: Model) -> Accelerator | None:
    if _obstacle(model) or isinstance(found := library(), str):
        return None
    return model.derived("accelerator", partial(Accelerator, model, found))


@dataclass(frozen=True, eq=False, repr=False)
class _Accelerated(Model):
    native: Accelerator = field(kw_only=True)

    @property
    def network(self) -> Accelerator:
        return self.native

    def chunks(self, prompts: int, size: int | None = None) -> list[slice]:
        """They come in pairs, and leave no lane idle. No number of threads changes them."""
        if not self._is_shared(prompts, size):
            return super().chunks(prompts, size)
        count = 2 * ceil(prompts / (2 * self.chunk_size))
        size = _LANES * ceil(prompts / (count * _LANES))
        return [slice(at, min(at + size, prompts)) for at in range(0, prompts, size)]

    def in_chunks(
        self, prompts: int, compute: Callable[[slice], Tensor], size: int | None = None
    ) -> Tensor:
        if not self._is_shared(prompts, size):
            return super().in_chunks(prompts, compute, size)
        return torch.cat(in_turns(compute, self.chunks(prompts)))

    def _is_shared(self, prompts: int, size: int | None) -> bool:
        return not size and _LANES <= self.chunk_size < prompts


def accelerated(model: Model) -> Model:
    """The same model, for quick predictions with no gradients. Its chunks share the cores."""
    if type(model) is not Model or not (native := accelerator(model)):
        return model
    own = model.config, model.weights, model.name
    return model.derived("accelerated", lambda: _Accelerated(*own, native=native))


def accelerator_record(model: Model) -> dict[str, object]:
    """For `run.json`: whether it has run this model in this process, and if not, why."""
    if (native := accelerator(model)) and native.has_run:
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
