"""The fused forward pass over `HookedTransformer`'s weights, for training and for patching."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from .architecture import Architecture

Weights = Mapping[str, Tensor]
Attention = Literal["softmax", "relu"]

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def score_mask(shape: Architecture, length: int, like: Tensor) -> Float[Tensor, "query key"]:
    """What is added to the attention scores."""
    return like.new_full((length, length), -torch.inf if shape.causal else 0.0).triu(1)


def attend(attention: Attention, scores: Tensor, mask: Float[Tensor, "query key"]) -> Tensor:
    """The pattern for scores to which `mask` has been added.

    ReLU attention divides by the number of keys that a query can see, so rows need not sum to 1.
    """
    if attention == "softmax":
        return scores.softmax(dim=-1)
    return scores.relu() / mask.isfinite().sum(dim=-1, keepdim=True)


def _norm(shape: Architecture, weights: Weights, name: str) -> Callable[[Tensor], Tensor]:
    scale, shift = weights.get(f"{name}.w"), weights.get(f"{name}.b")
    if shape.normalization_type in ("LN", "LNPre"):
        return lambda x: F.layer_norm(x, (shape.d_model,), scale, shift, shape.eps)
    if shape.normalization_type in ("RMS", "RMSPre"):
        return lambda x: F.rms_norm(x, (shape.d_model,), scale, shape.eps)
    return lambda x: x


class Block:
    """One layer, in pieces that a caller can run on any subset of positions."""

    def __init__(
        self, shape: Architecture, weights: Weights, attention: Attention, layer: int
    ) -> None:
        def weight(name: str) -> Tensor:
            return weights[f"blocks.{layer}.{name}"]

        self.shape, self.attention = shape, attention
        self.norm1 = _norm(shape, weights, f"blocks.{layer}.ln1")
        self.W_QKV = torch.cat([weight(f"attn.W_{part}") for part in "QKV"]).mT.flatten(0, 1)
        self.b_QKV = torch.cat([weight(f"attn.b_{part}") for part in "QKV"]).flatten()
        self.W_O, self.b_O = weight("attn.W_O"), weight("attn.b_O")
        if not shape.attn_only:
            self.norm2 = _norm(shape, weights, f"blocks.{layer}.ln2")
            self.activation = ACTIVATIONS[shape.act_fn or ""]
            self.W_in, self.b_in = weight("mlp.W_in").T, weight("mlp.b_in")
            self.W_out, self.b_out = weight("mlp.W_out").T, weight("mlp.b_out")

    def qkv(self, resid: Float[Tensor, "batch pos model"]) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [batch, head, pos, d_head]."""
        mixed = F.linear(self.norm1(resid), self.W_QKV, self.b_QKV)
        return mixed.unflatten(-1, (3, self.shape.n_heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def pattern(
        self,
        q: Float[Tensor, "batch head query d_head"],
        k: Float[Tensor, "batch head key d_head"],
        mask: Float[Tensor, "query key"],
    ) -> Float[Tensor, "batch head query key"]:
        scores = torch.baddbmm(
            mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=self.shape.d_head**-0.5
        )
        return attend(self.attention, scores, mask).unflatten(0, q.shape[:2])

    def attn_out(
        self, z: Float[Tensor, "batch head pos d_head"]
    ) -> Float[Tensor, "batch pos model"]:
        return F.linear(z.transpose(1, 2).flatten(2), self.W_O.flatten(0, 1).T, self.b_O)

    def mlp(self, resid: Float[Tensor, "*batch model"]) -> Float[Tensor, "*batch model"]:
        hidden = self.activation(F.linear(self.norm2(resid), self.W_in, self.b_in))
        return F.linear(hidden, self.W_out, self.b_out)


class Network:
    """A differentiable view of the weights. It computes what TransformerLens computes."""

    def __init__(self, shape: Architecture, weights: Weights, attention: Attention) -> None:
        self.shape, self.weights = shape, weights
        self.blocks = [Block(shape, weights, attention, layer) for layer in range(shape.n_layers)]
        self.final_norm = _norm(shape, weights, "ln_final")

    def mask(self, length: int) -> Float[Tensor, "query key"]:
        return score_mask(self.shape, length, self.weights["embed.W_E"])

    def embed(
        self, features: Float[Tensor, "batch pos feature"]
    ) -> Float[Tensor, "batch pos model"]:
        positions = self.weights["pos_embed.W_pos"][: features.shape[1]]
        return features @ self.weights["embed.W_E"] + positions

    def unembed(self, resid: Float[Tensor, "*batch model"]) -> Float[Tensor, "*batch output"]:
        return self.final_norm(resid) @ self.weights["unembed.W_U"] + self.weights["unembed.b_U"]

    def __call__(
        self, features: Float[Tensor, "batch pos feature"], positions: Sequence[int]
    ) -> Float[Tensor, "batch read output"]:
        """The outputs at `positions`. The last layer is computed there alone."""
        resid, mask, rows = self.embed(features), self.mask(features.shape[1]), list(positions)
        for block in self.blocks:
            q, k, v = block.qkv(resid)
            if block is self.blocks[-1]:
                resid, q, mask = resid[:, rows], q[:, :, rows], mask[rows]
            resid = resid + block.attn_out(block.pattern(q, k, mask) @ v)
            if not self.shape.attn_only:
                resid = resid + block.mlp(resid)
        return self.unembed(resid)
