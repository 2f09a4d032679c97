"""An optional accelerator: the layers after the last edit, in `native.c`, built at install.

At small widths, torch spends two thirds of a layer's time outside the weight products.
"""

import ctypes
import hashlib
import os
import platform
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.network.forward import Cache
from iclprobe.trained_models.network.model import Model

from .wide import cheapest, is_wide

_SOURCE = Path(__file__).with_suffix(".c")
_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
_BLOCK = 4  # As in the C source.
_NORMS = {None: 0, "LN": 1, "LNPre": 1, "RMS": 2, "RMSPre": 2}
_ACTIVATIONS = {None: 0, "relu": 0, "gelu": 1, "gelu_new": 2, "silu": 3}
# Every token reads all of a layer's weights, so they have to stay in the cache.
_MAX_LAYER_BYTES = 2**19


class _Linear(ctypes.Structure):
    _fields_ = (("weights", ctypes.c_void_p), ("inputs", ctypes.c_int), ("outputs", ctypes.c_int))


class _Shape(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("width", "heads", "norm", "activation", "causal")),
        ("eps", ctypes.c_float),
    )


class Accelerator:
    """A model's weights, packed for `native.c`."""

    def __init__(self, model: Model, library: ctypes.CDLL) -> None:
        shape, self.library, self.has_run = model.shape, library, False
        self.depth, self.reads = shape.n_layers, "k" if is_wide(model) else "kv"
        kinds = _NORMS[shape.normalization_type], _ACTIVATIONS[shape.act_fn]
        self.settings = _Shape(shape.d_model, shape.n_heads, *kinds, shape.causal, shape.eps)
        self.packed: list[Tensor] = []  # Keeps alive what the pointers point to.
        self.layers = [
            [self._pack(*affine) if affine else _Linear() for affine in _maps(model, layer)]
            for layer in range(shape.n_layers)
        ]

    def _pack(self, bias: Tensor, matrix: Float[Tensor, "inputs outputs"]) -> _Linear:
        rows = F.pad(torch.cat([bias[None], matrix]), (0, -len(bias) % _BLOCK))
        self.packed.append(
            rows.unflatten(1, (len(rows.T) // _BLOCK, _BLOCK)).transpose(0, 1).contiguous()
        )
        return _Linear(self.packed[-1].data_ptr(), *matrix.shape)

    def memories(self, past: Cache, stop: int) -> Float[Tensor, "layer tile key kept lane"]:
        """The keys and values of `wide.past_of`, with a lane for each prompt."""
        layers = [torch.cat([past[at, name] for name in self.reads], 1) for at in range(self.depth)]
        rows = torch.stack(layers).transpose(2, 3)[:, :, :stop].flatten(3)
        padded = F.pad(rows, (0, 0, 0, 0, 0, -rows.shape[1] % _LANES))
        return padded.unflatten(1, (-1, _LANES)).movedim(2, -1).contiguous()

    def finish(
        self,
        resid: Float[Tensor, "batch pos model"],
        layer: int,
        memories: Float[Tensor, "layer tile key kept lane"],
        readout: int,
    ) -> Float[Tensor, "batch 1 model"]:
        """The final stream at `readout`, from the last positions of the one entering `layer`."""
        (prompts, length, width), stop = resid.shape, memories.shape[2]
        tensors = resid.contiguous(), (final := resid.new_empty(prompts, 1, width)), memories[layer]
        if any(tensor.dtype != torch.float32 for tensor in tensors):
            raise TypeError("the native layers read float32 alone")
        maps = [linear for own in self.layers[layer:] for linear in own]
        if self.library.run(
            ctypes.byref(self.settings),
            (_Linear * len(maps))(*maps),
            len(self.layers) - layer,
            *(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors),
            prompts,
            stop - length,
            stop,
            readout,
        ):
            raise MemoryError
        self.has_run = True
        return final


def _maps(model: Model, layer: int) -> list[tuple[Tensor, ...]]:
    """The bias and matrix of each map in the C source's `Layer`. One that is absent is empty."""
    shape, heads = model.shape, cheapest(model).blocks[layer].heads
    ones, queries = heads.b_O.new_ones(shape.d_model), heads.W_O.shape[:2].numel()

    def own(name: str, default: Tensor = ones) -> Tensor:
        return model.weights.get(f"blocks.{layer}.{name}", default)

    maps = [(own(f"{norm}.b", 0 * ones), own(f"{norm}.w")[None]) for norm in ("ln1", "ln2")]
    b, W = heads.b_QKV, heads.W_QKV.T
    maps += [
        (b[queries:], W[:, queries:]),
        (b[:queries] * heads.scale, W[:, :queries] * heads.scale),
    ]
    maps += [(heads.b_O, heads.W_O.flatten(0, 1))]
    mlp = [(own(f"mlp.b_{part}"), own(f"mlp.W_{part}")) for part in ("in", "out")]
    return [*maps, *([(), ()] if shape.attn_only else mlp)]


_packed: WeakKeyDictionary[Model, Accelerator] = WeakKeyDictionary()


@torch.no_grad()
def accelerator(model: Model) -> Accelerator | None:
    if _obstacle(model) or isinstance(found := library(), str):
        return None
    if model not in _packed:
        _packed[model] = Accelerator(model, found)
    return _packed[model]


def in_whole_vectors(model: Model, prompts: int) -> int:
    """The nearest count of prompts that leaves none of the accelerator's lanes idle."""
    lanes = _LANES if accelerator(model) else 1
    return (prompts + lanes // 2) // lanes * lanes or prompts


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
