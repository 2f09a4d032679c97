"""One forward pass that keeps every activation, with a separate input for each edge target."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError, require_count
from iclprobe.trained_models.network.forward import Block
from iclprobe.trained_models.network.hooks import Key
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch

from .graph import sources
from .hooked_run import Source

MEMORY = 256 * 2**20
"""The default budget for activations, in bytes."""


@dataclass(frozen=True)
class Trace:
    nodes: dict[Key, Tensor]
    """The nodes that can be patched, laid out as `hooks.Key` says."""
    inputs: dict[int, Tensor]
    """What each stage reads, [slot, batch, pos, d_model]. A slot's gradient is its own."""
    qkv: list[Tensor]
    """Each layer's queries, keys and values, [slot, batch, pos, d_head]."""
    prediction: Float[Tensor, " batch"]


def trace(model: Model, batch: Batch) -> Trace:
    """Differentiable wherever gradients are on, whether or not the weights require them."""
    network, heads = model.network, model.shape.n_heads
    with torch.no_grad():
        resid = network.embed(model.encode(batch))
    resid.requires_grad_(torch.is_grad_enabled())
    mask = network.mask(resid.shape[1])
    nodes: dict[Key, Tensor] = {}
    inputs, qkv = {}, []
    for layer, block in enumerate(network.blocks):
        nodes[layer, "resid"] = resid
        inputs[2 * layer] = resid.expand(3 * heads, -1, -1, -1)
        qkv.append(project(block, inputs[2 * layer], range(3 * heads)))
        q, k, v = qkv[-1].transpose(0, 1).chunk(3, dim=1)
        nodes[layer, "pattern"] = block.pattern(q, k, mask)
        nodes[layer, "z"] = nodes[layer, "pattern"] @ v
        resid = resid + block.attn_out(nodes[layer, "z"])
        if not model.shape.attn_only:
            inputs[2 * layer + 1] = resid[None]
            nodes[layer, "mlp"] = block.mlp(inputs[2 * layer + 1][0])
            resid = resid + nodes[layer, "mlp"]
    inputs[2 * model.shape.n_layers] = final = resid[None]
    outputs = network.unembed(final[0, :, model.task.readout_positions[-1]])
    return Trace(nodes, inputs, qkv, model.task.readout(outputs))


def project(
    block: Block, inputs: Float[Tensor, "slot batch pos model"], slots: Sequence[int]
) -> Float[Tensor, "slot batch pos d_head"]:
    """Each slot's query, key or value, from its own input under its own normalisation."""
    chosen, d_head = list(slots), block.shape.d_head
    weight = block.W_QKV.unflatten(0, (-1, d_head))[chosen]
    bias = block.b_QKV.unflatten(0, (-1, 1, d_head))[chosen]
    flat = torch.baddbmm(bias, block.norm1(inputs).flatten(1, 2), weight.mT)
    return flat.unflatten(1, inputs.shape[1:3])


def written(model: Model, values: Source, like: Trace) -> Float[Tensor, "source batch pos model"]:
    """What each source adds to the residual stream. `b_O` is no head's, so it is never patched."""
    outputs = []
    for site in sources(model.shape):
        key = (0, "resid") if site.layer is None else (site.layer, site.component)
        value = values(key).expand_as(like.nodes[key])
        if site.head is not None:
            value = value[:, site.head] @ model.network.blocks[key[0]].W_O[site.head]
        outputs.append(value)
    return torch.stack(outputs)


def chunk_size(model: Model, memory: int) -> int:
    """How many prompts fit in `memory`: two traces, a backward pass, and the sources' outputs."""
    require_count("memory", memory, 1)
    shape, length = model.shape, model.task.length
    per_head = 6 * shape.d_model + 12 * shape.d_head + 3 * length
    per_layer = 8 * shape.d_model + shape.n_heads * per_head + 2 * shape.mlp_width
    per_token = shape.n_layers * per_layer + 4 * len(sources(shape)) * shape.d_model
    per_prompt = length * (per_token + shape.d_vocab) * model.dtype.itemsize
    return max(1, memory // per_prompt)


def chunks(
    model: Model, batch: Batch, source: Batch | Source, memory: int
) -> Iterator[tuple[Batch, Source]]:
    """`batch` in even parts that fit in `memory`, each with the values that patch it."""
    if isinstance(source, Batch) and len(source) != len(batch):
        raise InputError(f"cannot patch {len(batch)} prompts from {len(source)}; give as many")
    parts = -(-len(batch) // chunk_size(model, memory))
    for prompts in torch.arange(len(batch)).tensor_split(parts):
        if isinstance(source, Batch):
            with torch.no_grad():
                values: Source = trace(model, source[prompts]).nodes.__getitem__
        else:
            values = source
        yield batch[prompts], values
