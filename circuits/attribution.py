"""Attribution patching: every patch's effect to first order, from one backward pass."""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.network.forward import Key, Layer, keeping
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import HEAD_COMPONENTS, Edge, Site
from iclprobe.trained_models.tasks import Batch

from .engine.fast import FastRun
from .engine.graph import require_positions
from .engine.interventions import require_node
from .engine.run import Source
from .engine.wiring import MEMORY, Wiring, chunk_size


@torch.inference_mode(False)
def estimated_changes(
    model: Model,
    batch: Batch,
    sites: Sequence[Site | Edge],
    source: Source,
    memory: int = MEMORY,
) -> Float[Tensor, "batch site"]:
    """Each site's change in value under `source`, times the last prediction's gradient there."""
    edges = {index: site for index, site in enumerate(sites) if isinstance(site, Edge)}
    nodes = {index: site for index, site in enumerate(sites) if isinstance(site, Site)}
    keys = {index: require_node(site, model) for index, site in nodes.items()}
    wiring = Wiring(model, edges.values())
    require_positions(list(edges.values()), batch)
    terms: dict[tuple[int, Key], list[tuple[int, int, int]]] = {}
    for index, edge in edges.items():
        for wire in wiring.wires([edge]):
            terms.setdefault((wire.place, wire.target), []).append((index, wire.head, wire.source))

    @torch.no_grad()
    def estimate(prompts: slice) -> Tensor:
        run = FastRun(model, batch, prompts)
        at_nodes, at_inputs = _gradients(run, {*keys.values()}, {target for _, target in terms})

        def change(key: Key) -> Tensor:
            return run.value(source, key) - run.activation(key)

        moved = torch.zeros(len(sites), len(run.batch), dtype=model.dtype, device=model.device)
        for index, site in nodes.items():
            products = (change(keys[index]) * at_nodes[keys[index]]).sum(dim=-1)
            if site.component in HEAD_COMPONENTS:
                products = products.sum(dim=1) if site.head is None else products[:, site.head]
            moved[index] = (products * site.mask(run.batch).to(model.device)).sum(dim=-1)
        gaps = wiring.gaps(change)
        for (place, target), own in terms.items():
            gradient = at_inputs[target] * gaps.new_tensor(wiring.masks(run)[place])[..., None]
            row, head, writer = torch.tensor(own, device=model.device).T
            products = torch.einsum("tbpd,sbpd->tsb", gradient, gaps[: writer.max() + 1])
            moved.index_add_(0, row, products[head, writer])
        return moved.T.cpu().double()

    return model.in_chunks(len(batch), estimate, chunk_size(model, memory))


@torch.enable_grad()
def _gradients(
    run: FastRun, nodes: set[Key], targets: set[Key]
) -> tuple[dict[Key, Tensor], dict[Key, Tensor]]:
    """The prediction's gradient at each node, and at what each head of each target reads."""
    network, heads = run.network, range(run.model.shape.n_heads)
    kept: dict[Key, Tensor] = {}
    inputs: dict[Key, Tensor] = {}

    def split(key: Key, activation: Tensor, at: Layer) -> Tensor:
        """A view of the stream has a gradient of its own."""
        if key[1] not in HEAD_COMPONENTS:
            inputs[key] = activation[None]
            return inputs[key][0]
        block, inputs[key] = network.blocks[key[0]], at["resid"].expand(len(heads), -1, -1, -1)
        return block.heads.each(block.norms["attn"](inputs[key]), key[1], heads, at.span)

    edits = keeping(nodes, kept) | {key: partial(split, key) for key in targets}
    final = network.run(run.activation((0, "resid")).clone().requires_grad_(), edits)
    # Prompts are independent, so the gradient of the sum holds each one's own.
    total = run.predicted(final[:, run.readout]).sum()
    found = iter(torch.autograd.grad(total, [*kept.values(), *inputs.values()]))
    return {key: next(found) for key in kept}, {key: next(found) for key in inputs}
