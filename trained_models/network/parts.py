"""What a block is made of. Each part is a differentiable view of some of the weights."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from .architecture import Architecture, Attention
from .padding import Padding

Weights = Mapping[str, Tensor]
Part = Callable[[Tensor], Tensor]
Rows = slice | list[int]
"""Some of a prompt's positions."""

ACTIVATIONS: Mapping[str, Part] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
_IN_PLACE: Mapping[str, Part] = {
    "relu": torch.relu_,
    "gelu": torch.ops.aten.gelu_.default,
    "gelu_new": partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "silu": partial(F.silu, inplace=True),
}


def unchanged(x: Tensor) -> Tensor:
    return x


def norm(shape: Architecture, weights: Weights, name: str) -> Part:
    scale, shift = weights.get(f"{name}.w"), weights.get(f"{name}.b")
    if shape.normalization_type in ("LN", "LNPre"):
        return lambda x: F.layer_norm(x, (shape.d_model,), scale, shift, shape.eps)
    if shape.normalization_type in ("RMS", "RMSPre"):
        return lambda x: F.rms_norm(x, (shape.d_model,), scale, shape.eps)
    return unchanged


def mlp(shape: Architecture, weights: Weights, name: str, out: str = "out") -> Part:
    """Plain, or gated if it has a `W_gate`. As in TransformerLens, `b_in` follows the gate."""
    gate = weights.get(f"{name}.W_gate")
    W_in, b_in = weights[f"{name}.W_in"], weights[f"{name}.b_in"]
    W_out, b_out = weights[f"{name}.W_{out}"], weights[f"{name}.b_{out}"]

    def activation(hidden: Tensor) -> Tensor:
        """A second tensor of this size would cost more than the arithmetic."""
        return (ACTIVATIONS if hidden.requires_grad else _IN_PLACE)[shape.act_fn or ""](hidden)

    if gate is None:
        return lambda x: F.linear(activation(F.linear(x, W_in.T, b_in)), W_out.T, b_out)
    return lambda x: F.linear(activation(x @ gate) * (x @ W_in) + b_in, W_out.T, b_out)


def readout(shape: Architecture, weights: Weights) -> Part:
    """From the final stream to the outputs."""
    last = unchanged if shape.normalises_stream else norm(shape, weights, "ln_final")
    if shape.d_readout:
        hidden = mlp(shape, weights, "unembed", "U")
        return lambda x: hidden(last(x))
    return lambda x: last(x) @ weights["unembed.W_U"] + weights["unembed.b_U"]


def score_mask(shape: Architecture, length: int, like: Tensor) -> Float[Tensor, "query key"]:
    """What is added to the attention scores."""
    return like.new_full((length, length), -torch.inf if shape.causal else 0.0).triu(1)


def attend(attention: Attention, scores: Tensor, mask: Float[Tensor, "*batch query key"]) -> Tensor:
    """The pattern for scores to which `mask` has been added.

    Without a softmax, they are divided by the number of keys that their query can see.
    """
    if attention == "softmax":
        return scores.softmax(dim=-1)
    visible = mask.isfinite()
    weights = scores.relu() if attention == "relu" else scores.where(visible, 0.0)
    return weights / visible.sum(dim=-1, keepdim=True)


class Heads:
    """A layer's attention. Every head has its own copy of the keys and values that it shares."""

    padding: Padding | None = None

    def __init__(self, shape: Architecture, weights: Weights, attention: Attention) -> None:
        self.shape, self.attention = shape, attention
        W, b = ([weights[shape.projection(kind, part)] for part in "QKV"] for kind in "Wb")
        self.W_QKV, self.b_QKV = torch.cat(W).mT.flatten(0, 1), torch.cat(b).flatten()
        self.W_O, self.b_O = weights["attn.W_O"], weights["attn.b_O"]
        self.scale = 1 / shape.attn_scale if shape.attn_scale else shape.d_head**-0.5
        shared = [head * shape.key_heads // shape.n_heads for head in range(shape.n_heads)]
        self.slots = {
            "q": list(range(shape.n_heads)),
            "k": [shape.n_heads + slot for slot in shared],
            "v": [shape.n_heads + shape.key_heads + slot for slot in shared],
        }

    def projected(self, x: Float[Tensor, "*batch pos model"]) -> Mapping[str, Tensor]:
        """The `q`, `k` and `v` from one product. One split has a cheaper gradient than slices."""
        shape, mixed = self.shape, F.linear(x, self.W_QKV, self.b_QKV)
        sizes = [heads * shape.d_head for heads in (shape.n_heads, *[shape.key_heads] * 2)]
        return dict(zip("qkv", mixed.split(sizes, dim=-1), strict=True))

    def chosen(self, projected: Tensor, component: str, rows: Rows) -> Tensor:
        """Every head's `q`, `k` or `v` at the positions `rows`, as [..., head, pos, d_head]."""
        own = projected.unflatten(-1, (-1, self.shape.d_head)).transpose(-2, -3)
        own = own if component == "v" else self.turned(own, rows)
        copies = self.shape.n_heads // own.shape[-3]
        return own if copies == 1 else own.repeat_interleave(copies, dim=-3)

    def each(
        self,
        x: Float[Tensor, "head batch pos model"],
        component: str,
        heads: Sequence[int],
        rows: Rows,
    ) -> Float[Tensor, "batch head pos d_head"]:
        """The `q`, `k` or `v` of some heads, each from an input of its own."""
        slots, d_head = [self.slots[component][head] for head in heads], self.shape.d_head
        weight = self.W_QKV.unflatten(0, (-1, d_head))[slots]
        bias = self.b_QKV.unflatten(0, (-1, 1, d_head))[slots]
        own = torch.baddbmm(bias, x.flatten(1, 2), weight.mT).unflatten(1, x.shape[1:3])
        return own.transpose(0, 1) if component == "v" else self.turned(own.transpose(0, 1), rows)

    def mask(self, rows: Rows, keys: int, like: Tensor) -> Float[Tensor, "*batch query key"]:
        """What is added to the scores of the queries at `rows`."""
        if self.padding is None:
            return score_mask(self.shape, keys, like)[rows]
        return self.padding.visible[..., rows, :keys].to(like).log()

    def scores(self, q: Tensor, k: Tensor, mask: Float[Tensor, "*batch query key"]) -> Tensor:
        if mask.ndim > 2:
            return torch.add(mask, q @ k.mT, alpha=self.scale)
        flat = torch.baddbmm(mask, q.flatten(0, -3), k.flatten(0, -3).mT, alpha=self.scale)
        return flat.unflatten(0, q.shape[:-2])

    def pattern(self, scores: Tensor, mask: Float[Tensor, "*batch query key"]) -> Tensor:
        return attend(self.attention, scores, mask)

    def written(self, z: Float[Tensor, "*batch head pos d_head"]) -> Tensor:
        return F.linear(z.transpose(-2, -3).flatten(-2), self.W_O.flatten(0, 1).T, self.b_O)

    def turned(self, x: Float[Tensor, "*batch pos d_head"], rows: Rows) -> Tensor:
        """Rotary positions: pairs of numbers are turned by angles that grow with the position."""
        if not (size := self.shape.rotated):
            return x
        speeds = self.shape.rotary_base ** -(torch.arange(0, size, 2).double() / size)
        padding, every = self.padding, torch.arange(self.shape.n_ctx)
        angles = (every if padding is None else padding.positions[:, None])[
            ..., rows, None
        ] * speeds
        cos, sin = angles.cos().to(x), angles.sin().to(x)
        axis, pairs = (-1, (-1, 2)) if self.shape.rotary_adjacent_pairs else (-2, (2, -1))
        a, b = x[..., :size].unflatten(-1, pairs).unbind(axis)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=axis).flatten(-2)
        return torch.cat([turned, x[..., size:]], dim=-1)
