"""Calling `native.c`: weights packed as it reads them, and tensors as pointers."""

import ctypes
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.network.forward import Network

from .threads import out_of_turn

Taps = Mapping[str, Tensor]
"""What one layer reads and writes, by the names in the C source's `Taps`. Each is
[batch, pos, size]."""

_BLOCK = 4  # As in the C source.
_NORMS = {None: 0, "LN": 1, "LNPre": 1, "RMS": 2, "RMSPre": 2}
_ACTIVATIONS = {None: 0, "relu": 0, "gelu": 1, "gelu_new": 2, "silu": 3}
_TAPS = ("past", "given", "memory", "normed", "q", "pattern", "z", "mlp_in", "mlp", "out")


class _Linear(ctypes.Structure):
    _fields_ = (("weights", ctypes.c_void_p), ("inputs", ctypes.c_int), ("outputs", ctypes.c_int))


class _Shape(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("width", "heads", "norm", "activation", "causal")),
        *((name, ctypes.c_float) for name in ("eps", "scale")),
    )


class _Tap(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("step", ctypes.c_long))


class _Taps(ctypes.Structure):
    _fields_ = tuple((name, _Tap) for name in _TAPS)


class _Span(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("start", "stop", "first", "last"))


class Kernel:
    """A network's layers, ready to run natively."""

    def __init__(self, network: Network, library: ctypes.CDLL) -> None:
        shape, self.library = network.shape, library
        kinds = _NORMS[shape.normalization_type], _ACTIVATIONS[shape.act_fn]
        sizes, scale = (shape.d_model, shape.n_heads), network.blocks[0].heads.scale
        self.settings = _Shape(*sizes, *kinds, shape.causal, shape.eps, scale)
        self.packed: list[Tensor] = []  # Keeps alive what the pointers point to.
        self.layers = [
            [self._pack(*affine) if affine else _Linear() for affine in _maps(network, layer)]
            for layer in range(shape.n_layers)
        ]

    def _pack(self, bias: Tensor, matrix: Float[Tensor, "inputs outputs"]) -> _Linear:
        rows = F.pad(torch.cat([bias[None], matrix]), (0, -len(bias) % _BLOCK))
        self.packed.append(
            rows.unflatten(1, (len(rows.T) // _BLOCK, _BLOCK)).transpose(0, 1).contiguous()
        )
        return _Linear(self.packed[-1].data_ptr(), *matrix.shape)

    def run(
        self,
        resid: Float[Tensor, "batch pos model"],
        layer: int,
        start: int,
        rows: slice,
        taps: Sequence[Taps],
    ) -> None:
        """One layer for each of `taps`, on a stream that enters `layer` at position `start`.

        The last is computed at `rows`, and ends after its heads unless it has an `out`.
        """
        maps = [linear for own in self.layers[layer : layer + len(taps)] for linear in own]
        resid, prompts = by_prompt(resid), len(resid)
        pointers = [_Taps(**{n: _tap(x, prompts) for n, x in own.items()}) for own in taps]
        arguments = (
            ctypes.byref(self.settings),
            (_Linear * len(maps))(*maps),
            (_Taps * len(taps))(*pointers),
            len(taps),
            _tap(resid, prompts),
            prompts,
            _Span(start, start + resid.shape[1], rows.start, rows.stop),
        )
        with out_of_turn():
            if self.library.run(*arguments):
                raise MemoryError


def by_prompt(tensor: Float[Tensor, "batch pos size"]) -> Float[Tensor, "batch pos size"]:
    """With each prompt's numbers together. A slice of the positions needs no copy."""
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()


def _tap(tensor: Tensor, prompts: int) -> _Tap:
    if tensor.dtype != torch.float32 or tensor.shape[0] != prompts:
        raise TypeError("the native layers read float32 alone, for every prompt")
    return _Tap(tensor.data_ptr(), tensor.stride(0))


def _maps(network: Network, layer: int) -> list[tuple[Tensor, ...]]:
    """The bias and matrix of each map in the C source's `Layer`. One that is absent is empty."""
    shape, heads = network.shape, network.blocks[layer].heads
    ones, queries = heads.b_O.new_ones(shape.d_model), heads.W_O.shape[:2].numel()

    def own(name: str, default: Tensor = ones) -> Tensor:
        return network.weights.get(f"blocks.{layer}.{name}", default)

    maps = [(own(f"{norm}.b", 0 * ones), own(f"{norm}.w")[None]) for norm in ("ln1", "ln2")]
    b, W = heads.b_QKV, heads.W_QKV.T
    maps += [(b[queries:], W[:, queries:]), (b[:queries], W[:, :queries])]
    maps += [(heads.b_O, heads.W_O.flatten(0, 1))]
    mlp = [(own(f"mlp.b_{part}"), own(f"mlp.W_{part}")) for part in ("in", "out")]
    return [*maps, *([(), ()] if shape.attn_only else mlp)]
