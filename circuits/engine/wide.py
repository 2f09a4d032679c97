"""A cheaper form of wide heads, for layers in which nothing is read or edited."""

from collections.abc import Mapping
from copy import copy

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.network.forward import Block, Cache, Layer, Network
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.parts import Heads, Rows


class WideHeads(Heads):
    """W_Q W_K^T and W_V W_O are one matrix each, so the keys and values are the input itself.

    The keys' bias adds the same to all of a query's scores, and the softmax drops it.
    """

    def __init__(self, heads: Heads) -> None:
        vars(self).update(vars(heads))
        # Products are taken in float64, and rounded once.
        W, b = (x.double().unflatten(0, (-1, self.shape.d_head)) for x in (self.W_QKV, self.b_QKV))
        (q, k, v), W_O = heads.slots.values(), heads.W_O.double()
        self.W_QKV = (W[k].mT @ W[q]).flatten(0, 1).to(heads.W_O)
        self.b_QKV = (b[q][:, None] @ W[k]).flatten().to(heads.W_O)
        self.W_O = (W[v].mT @ W_O).to(heads.W_O)
        self.b_O = (heads.b_O + b[v].flatten() @ W_O.flatten(0, 1)).to(heads.W_O)

    def projected(self, x: Float[Tensor, "*batch pos model"]) -> Mapping[str, Tensor]:
        return dict.fromkeys("qkv", x)

    def chosen(self, projected: Tensor, component: str, rows: Rows) -> Tensor:
        heads = self.shape.n_heads
        if component == "q":
            queries = F.linear(projected, self.W_QKV, self.b_QKV)
            return queries.unflatten(-1, (heads, -1)).transpose(-2, -3)
        return projected.unsqueeze(-3).expand(*projected.shape[:-2], heads, -1, -1)


class WideBlock(Block):
    def __init__(self, block: Block) -> None:
        vars(self).update(vars(block), heads=WideHeads(block.heads))

    def compute(self, name: str, at: Layer) -> Tensor:
        return at["k"] if name == "v" else super().compute(name, at)


def is_wide(model: Model) -> bool:
    shape = model.shape
    return (
        2 * shape.d_head > shape.d_model
        and model.config.attention == "softmax"
        and not shape.rotated
    )


def cheapest(model: Model) -> Network:
    """The same function as `model.network`. Its keys and values are those of `past_of`."""

    def widened() -> Network:
        network = copy(model.network)
        network.blocks = [WideBlock(block) for block in network.blocks]
        return network

    return model.derived("wide", widened) if is_wide(model) else model.network


def past_of(model: Model, cache: Cache) -> Cache:
    if not is_wide(model):
        return cache
    return {
        (layer, "k"): block.norms["attn"](block.norms["entry"](cache[layer, "resid"]))[:, None]
        for layer, block in enumerate(model.network.blocks)
    }
