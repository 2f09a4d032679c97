"""The layers after a patch, in `native.c`. Without a C compiler, the torch kernels do the work.

At small widths, torch spends two thirds of a layer's time outside the weight products.
"""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.network.model import Model

from .kernels import Kernel, WideKernel, kernels

_SOURCE = Path(__file__).with_suffix(".c")
_LANES, _BLOCK = 8, 4  # As in the C source.
_NORMS = {None: 0, "LN": 1, "LNPre": 1, "RMS": 2, "RMSPre": 2}
_ACTIVATIONS = {None: 0, "relu": 0, "gelu": 1, "gelu_new": 2, "silu": 3}
_SUITS = ("cpu", torch.float32, "softmax")
# Every token reads all of a layer's weights, so they have to stay in the cache.
_MAX_LAYER_BYTES = 2**19


class _Linear(ctypes.Structure):
    _fields_ = (("weights", ctypes.c_void_p), ("inputs", ctypes.c_int), ("outputs", ctypes.c_int))


class _Shape(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("width", "heads", "norm", "activation", "causal")),
        ("floor_squared", ctypes.c_float),
    )


class NativeLayers:
    """A model's kernels, packed for `native.c`."""

    def __init__(self, model: Model, library: ctypes.CDLL) -> None:
        shape, self.library = model.shape, library
        kinds = _NORMS[shape.normalization_type], _ACTIVATIONS[shape.act_fn]
        self.shape = _Shape(
            shape.d_model, shape.n_heads, *kinds, shape.causal, shape.eps * shape.d_model
        )
        self.packed: list[Tensor] = []  # Keeps alive what the pointers point to.
        self.layers = [self._pack(kernel) for kernel in kernels(model)]

    def _pack(self, kernel: Kernel) -> list[_Linear]:
        attention = ("", "QK", "OV") if isinstance(kernel, WideKernel) else ("KV", "Q", "O")
        maps = []
        for name in (*attention, "in", "out"):
            if (matrix := kernel.w.get(f"W_{name}")) is None:
                maps.append(_Linear())
                continue
            rows = torch.cat([kernel.w[f"b_{name}"][None], matrix])
            blocks = F.pad(rows, (0, -rows.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
            self.packed.append(blocks.transpose(0, 1).contiguous())
            maps.append(_Linear(self.packed[-1].data_ptr(), *matrix.shape))
        return maps

    def finish(
        self,
        resid: Float[Tensor, "batch pos model"],
        layer: int,
        memories: Float[Tensor, "layer tile key kept lane"],
        readout: int,
    ) -> Float[Tensor, "batch model"]:
        """The final stream at `readout`, from the last positions of the one entering `layer`."""
        (prompts, length, width), stop = resid.shape, memories.shape[2]
        tensors = resid.contiguous(), (final := resid.new_empty(prompts, width)), memories[layer]
        maps = [linear for own in self.layers[layer:] for linear in own]
        if self.library.run(
            ctypes.byref(self.shape),
            (_Linear * len(maps))(*maps),
            len(self.layers) - layer,
            *(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors),
            prompts,
            stop - length,
            stop,
            readout,
        ):
            raise MemoryError
        return final


def in_lanes(rows: Float[Tensor, "batch pos width"]) -> Float[Tensor, "tile pos width lane"]:
    """Each number as a vector over several prompts, padded with zeros."""
    padded = F.pad(rows, (0, 0, 0, 0, 0, -len(rows) % _LANES))
    return padded.unflatten(0, (-1, _LANES)).movedim(1, -1).contiguous()


_packed: WeakKeyDictionary[Model, NativeLayers] = WeakKeyDictionary()


def native_layers(model: Model) -> NativeLayers | None:
    """None where the torch kernels are the only way, or the better one."""
    shape = model.shape
    layer_bytes = 8 * shape.d_model * (2 * shape.n_heads * shape.d_head + shape.mlp_width)
    suits = (model.device.type, model.dtype, model.config.attention) == _SUITS
    if not suits or layer_bytes > _MAX_LAYER_BYTES or os.environ.get("ICLPROBE_NATIVE") == "0":
        return None
    if model not in _packed and (built := library()):
        _packed[model] = NativeLayers(model, built)
    return _packed.get(model)


@cache
def library() -> ctypes.CDLL | None:
    """Compiled on first use, in about a second, and kept in the user's cache folder."""
    # Not -march=native: the machines of a cluster share a home folder.
    has_avx2 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    flags = ["-O3", "-fno-math-errno", "-shared", "-fPIC", *(["-mavx2", "-mfma"] * has_avx2)]
    key = repr((_SOURCE.read_bytes(), flags, platform.system(), platform.machine()))
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "iclprobe")
        path = folder / f"native-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
        if not path.exists():
            _compile(flags, path)
        return ctypes.CDLL(str(path))
    except (OSError, RuntimeError, subprocess.SubprocessError):
        return None


def _compile(flags: Sequence[str], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        command = ["cc", *flags, str(_SOURCE), "-o", str(built)]
        subprocess.run(command, check=True, capture_output=True, timeout=120)
        built.replace(path)
