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
from iclprobe.trained_models.network.parts import norm

_SOURCE = Path(__file__).with_suffix(".c")
_LANES, _BLOCK = 8, 4  # As in the C source.
_NORMS = {None: 0, "LN": 1, "LNPre": 1, "RMS": 2, "RMSPre": 2}
_ACTIVATIONS = {None: 0, "relu": 0, "gelu": 1, "gelu_new": 2, "silu": 3}
# Every token reads all of a layer's weights, so they have to stay in the cache.
_MAX_LAYER_BYTES = 2**19

Affine = Float[Tensor, "*head bias_and_inputs outputs"]
"""A matrix with its bias as its first row."""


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
        shape = self.shape = model.shape
        self.library, self.has_run = library, False
        # Wide heads are cheaper with W_Q W_K^T and W_V W_O as one matrix each.
        self.is_wide = 2 * shape.d_head >= shape.d_model
        kinds = _NORMS[shape.normalization_type], _ACTIVATIONS[shape.act_fn]
        self.settings = _Shape(shape.d_model, shape.n_heads, *kinds, shape.causal, shape.eps)
        self.packed: list[Tensor] = []  # Keeps alive what the pointers point to.
        self.layers = [
            [self._pack(affine) for affine in _folded(model, layer, self.is_wide)]
            for layer in range(shape.n_layers)
        ]

    def _pack(self, affine: Tensor | None) -> _Linear:
        if affine is None:
            return _Linear()
        blocks = F.pad(affine.float(), (0, -affine.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
        self.packed.append(blocks.transpose(0, 1).contiguous())
        return _Linear(self.packed[-1].data_ptr(), len(affine) - 1, affine.shape[1])

    def memories(self, cache: Cache, stop: int) -> Float[Tensor, "layer tile key kept lane"]:
        """What attention reads in an unpatched run, with a lane for each prompt."""

        def memory(layer: int) -> Tensor:
            if self.is_wide:
                return norm(self.shape, {}, "")(cache[layer, "resid"])
            return torch.cat([cache[layer, name] for name in "kv"], 1).transpose(1, 2).flatten(2)

        rows = torch.stack([memory(layer)[:, :stop] for layer in range(self.shape.n_layers)])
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


def _folded(model: Model, layer: int, is_wide: bool) -> list[Tensor | None]:
    """The five maps of the C source's `Layer`, with the norms' scales and shifts moved into them.

    Products are taken in float64, and rounded once.
    """
    shape, block = model.shape, f"blocks.{layer}."
    w = {n.removeprefix(block): x.double() for n, x in model.weights.items() if n.startswith(block)}

    def affine(module: str, part: str, reads: str = "") -> Tensor:
        matrix, bias = w[f"{module}.W_{part}"], w[f"{module}.b_{part}"]
        if f"{reads}.b" in w:
            bias = bias + w[f"{reads}.b"] @ matrix
        if f"{reads}.w" in w:
            matrix = w[f"{reads}.w"][:, None] * matrix
        return torch.cat([bias[..., None, :], matrix], dim=-2)

    def side_by_side(heads: Tensor) -> Tensor:
        return heads.transpose(0, 1).flatten(1)

    q, k, v = (affine("attn", part, "ln1") for part in "QKV")
    q, W_O, b_O = q * shape.d_head**-0.5, w["attn.W_O"], w["attn.b_O"][None]
    mlp = [None, None] if shape.attn_only else [affine("mlp", "in", "ln2"), affine("mlp", "out")]
    if not is_wide:
        out = torch.cat([b_O, W_O.flatten(0, 1)])
        return [side_by_side(torch.cat([k, v])), side_by_side(q), out, *mlp]
    # The keys' bias adds the same to all of a query's scores, so the softmax drops it.
    written = v @ W_O
    out = torch.cat([b_O + written[:, 0].sum(dim=0), written[:, 1:].flatten(0, 1)])
    return [None, side_by_side(q @ k[:, 1:].mT), out, *mlp]


_packed: WeakKeyDictionary[Model, Accelerator] = WeakKeyDictionary()


@torch.no_grad()
def accelerator(model: Model) -> Accelerator | None:
    if _obstacle(model) or isinstance(found := library(), str):
        return None
    if model not in _packed:
        _packed[model] = Accelerator(model, found)
    return _packed[model]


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
    if not model.is_fused or shape.optional_parts or model.config.attention != "softmax":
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
        digest, name = _SOURCE.with_suffix(".sha256").read_text().split()
    except (OSError, ValueError):
        return "it was not built; install iclprobe again where there is a C compiler"
    try:
        path = _SOURCE.with_name(name)
        if hashlib.sha256(_SOURCE.read_bytes() + path.read_bytes()).hexdigest() == digest:
            return ctypes.CDLL(str(path))
    except OSError:
        pass
    return "its build is damaged or out of date; install iclprobe again"
