"""A layer rearranged for inference: the same function as `Block`, in fewer and cheaper steps."""

from collections.abc import Callable, Mapping
from functools import partial
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.network.architecture import Architecture
from iclprobe.trained_models.network.forward import Weights, attend
from iclprobe.trained_models.network.model import Model

Edits = Mapping[str, Callable[[Tensor], Tensor]]
"""By component, a function that returns the activation to go on with."""

_IN_PLACE: Mapping[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": torch.ops.aten.gelu_.default,
    "gelu_new": partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "silu": partial(F.silu, inplace=True),
}


class Kernel:
    """One layer, with its norms' scales and shifts moved into the weights that read them.

    Attention reads a `memory`, which holds a row for each position. A caller that changes only
    later positions can keep the earlier rows.
    """

    def __init__(self, model: Model, layer: int) -> None:
        shape, weights, self.attention = model.shape, model.weights, model.config.attention
        sample = weights["embed.W_E"]
        self.shape, self.floor = shape, sample.new_tensor((shape.eps * shape.d_model) ** 0.5)
        # Products of weights are taken in float64, and rounded once.
        exact = self._fold(_absorb_norms(shape, weights, layer))
        self.w = {name: weight.to(sample).contiguous() for name, weight in exact.items()}

    def _fold(self, w: dict[str, Tensor]) -> dict[str, Tensor]:
        """Lay the heads side by side."""
        return w | {
            "W_Q": w["W_Q"].transpose(0, 1).flatten(1),
            "b_Q": w["b_Q"].flatten(),
            "W_KV": torch.cat([w["W_K"], w["W_V"]]).transpose(0, 1).flatten(1),
            "b_KV": torch.cat([w["b_K"], w["b_V"]]).flatten(),
        }

    def norm(self, resid: Float[Tensor, "*batch model"]) -> Float[Tensor, "*batch model"]:
        """Unscaled, unshifted, and divided by sqrt(d_model). Torch's is slow on short rows."""
        if self.shape.normalization_type is None:
            return resid
        if self.shape.normalization_type.startswith("RMS"):
            return resid / self._length(resid)
        centred = torch.sub(resid, resid.sum(dim=-1, keepdim=True), alpha=1 / resid.shape[-1])
        return centred.div_(self._length(centred))

    def memory(self, normed: Float[Tensor, "batch pos model"]) -> Float[Tensor, "batch pos kept"]:
        return self._linear(normed, "KV")

    def pattern(
        self,
        normed: Float[Tensor, "batch query model"],
        memory: Float[Tensor, "batch key kept"],
        mask: Float[Tensor, "query key"],
    ) -> Float[Tensor, "batch head query key"]:
        keys = self._by_head(memory.chunk(2, dim=-1)[0])
        scores = self._by_head(self._linear(normed, "Q")) @ keys.mT
        return attend(self.attention, scores.add_(mask), mask)

    def z(self, pattern: Tensor, memory: Tensor) -> Float[Tensor, "batch head query d_head"]:
        return pattern @ self._by_head(memory.chunk(2, dim=-1)[1])

    def finish(self, resid: Tensor, pattern: Tensor, memory: Tensor, edits: Edits) -> None:
        """Add what the heads and the MLP write to `resid`, which is contiguous, in place."""
        self._attend(resid, pattern, memory, edits)
        self._mlp(resid, edits)

    def finish_from_z(self, resid: Tensor, z: Tensor, edits: Edits) -> None:
        """As `finish`, where the heads' outputs are known."""
        self._write_heads(resid, z, edits)
        self._mlp(resid, edits)

    def _mlp(self, resid: Tensor, edits: Edits) -> None:
        if self.shape.attn_only:
            return
        hidden = _IN_PLACE[self.shape.act_fn or ""](self._linear(self.norm(resid), "in"))
        if "mlp" in edits:
            resid += edits["mlp"](self._linear(hidden, "out"))
        else:
            self._write(resid, hidden, "out")

    def _attend(self, resid: Tensor, pattern: Tensor, memory: Tensor, edits: Edits) -> None:
        z = self.z(edits["pattern"](pattern) if "pattern" in edits else pattern, memory)
        self._write_heads(resid, z, edits)

    def _write_heads(self, resid: Tensor, z: Tensor, edits: Edits) -> None:
        self._write(resid, (edits["z"](z) if "z" in edits else z).transpose(1, 2), "O")

    def _length(self, x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self.floor)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.shape.n_heads, -1)).transpose(1, 2)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        rows = torch.addmm(self.w[f"b_{name}"], x.flatten(0, 1), self.w[f"W_{name}"])
        return rows.view(*x.shape[:2], -1)

    def _write(self, resid: Tensor, x: Tensor, name: str) -> None:
        rows = resid.view(-1, resid.shape[-1])
        rows.addmm_(x.reshape(len(rows), -1), self.w[f"W_{name}"]).add_(self.w[f"b_{name}"])


class WideKernel(Kernel):
    """For wide heads: W_Q W_K^T and W_V W_O are one matrix each, and the memory is the stream.

    The keys' bias adds the same to all of a query's scores, so the softmax drops it.
    """

    def _fold(self, w: dict[str, Tensor]) -> dict[str, Tensor]:
        W_O = w["W_O"].unflatten(0, (self.shape.n_heads, -1))
        return w | {
            "W_QK": (w["W_Q"] @ w["W_K"].mT).transpose(0, 1).flatten(1),
            "b_QK": (w["b_Q"][:, None] @ w["W_K"].mT).flatten(),
            "W_OV": (w["W_V"] @ W_O).flatten(0, 1),
            "b_OV": w["b_V"].flatten() @ w["W_O"] + w["b_O"],
        }

    def memory(self, normed: Float[Tensor, "batch pos model"]) -> Float[Tensor, "batch pos kept"]:
        return normed

    def pattern(
        self,
        normed: Float[Tensor, "batch query model"],
        memory: Float[Tensor, "batch key kept"],
        mask: Float[Tensor, "query key"],
    ) -> Float[Tensor, "batch head query key"]:
        queries = self._linear(normed, "QK").view(len(normed), -1, self.shape.d_model)
        scores = torch.bmm(queries, memory.mT).view(*normed.shape[:2], self.shape.n_heads, -1)
        return scores.add_(mask[:, None]).softmax(dim=-1).transpose(1, 2)

    def z(self, pattern: Tensor, memory: Tensor) -> Float[Tensor, "batch head query d_head"]:
        mixed = self._mix(pattern, memory).unflatten(1, (-1, self.shape.n_heads))
        z = torch.einsum("bqhm,hmd->bhqd", mixed, self.w["W_V"])
        # An edited pattern need not sum to 1.
        return z.addcmul_(pattern.sum(dim=-1, keepdim=True), self.w["b_V"][:, None])

    def _attend(self, resid: Tensor, pattern: Tensor, memory: Tensor, edits: Edits) -> None:
        if "pattern" in edits or "z" in edits:
            super()._attend(resid, pattern, memory, edits)
        else:
            self._write(resid, self._mix(pattern, memory), "OV")

    def _mix(self, pattern: Tensor, memory: Tensor) -> Tensor:
        return torch.bmm(pattern.transpose(1, 2).flatten(1, 2), memory)


_kernels: WeakKeyDictionary[Model, list[Kernel]] = WeakKeyDictionary()


@torch.no_grad()
def kernels(model: Model) -> list[Kernel]:
    """The model's layers, made once."""
    if model not in _kernels:
        shape = model.shape
        is_wide = 2 * shape.d_head >= shape.d_model and model.config.attention == "softmax"
        kind = WideKernel if is_wide else Kernel
        _kernels[model] = [kind(model, layer) for layer in range(shape.n_layers)]
    return _kernels[model]


def _absorb_norms(shape: Architecture, weights: Weights, layer: int) -> dict[str, Tensor]:
    """The layer's weights in float64, as readers of `Kernel.norm`, with the scores' scale in Q."""
    block = f"blocks.{layer}."
    own = {name.removeprefix(block): w for name, w in weights.items() if name.startswith(block)}
    w = {name.removeprefix("attn.").removeprefix("mlp."): own[name].double() for name in own}
    readers = {"Q": "ln1", "K": "ln1", "V": "ln1"} | ({} if shape.attn_only else {"in": "ln2"})
    gain = shape.d_model**0.5 if shape.normalization_type else 1.0
    for part, norm in readers.items():
        matrix = w[f"W_{part}"]
        if f"{norm}.b" in w:
            w[f"b_{part}"] = w[f"b_{part}"] + w[f"{norm}.b"] @ matrix
        if f"{norm}.w" in w:
            matrix = w[f"{norm}.w"][:, None] * matrix
        w[f"W_{part}"] = gain * matrix
    scaled = {name: w[name] * shape.d_head**-0.5 for name in ("W_Q", "b_Q")}
    return w | scaled | {"W_O": w["W_O"].flatten(0, 1)}
