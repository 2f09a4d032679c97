"""Attribution patching: every patch's effect, estimated from a few backward passes."""

from collections.abc import Callable, Sequence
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
from .engine.wiring import MEMORY, Wiring, chunk_size, first_difference

Gradients = dict[Key, Tensor]
_EMBEDDING = (0, "resid")


def estimated_changes(
    model: Model,
    batch: Batch,
    sites: Sequence[Site | Edge],
    source: Source,
    memory: int = MEMORY,
    steps: int | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Float[Tensor, "batch site"]:
    """Each site's change in value under `source`, times the last prediction's gradient there.

    With `steps`, the gradient is the mean over that many runs, whose embeddings are evenly spaced
    between the prompt's and the source's (EAP-IG; Hanna et al. 2024). Like an exact patch, these
    runs keep the prompt's own padding.
    """
    shares = [0.0] if steps is None else [(step + 0.5) / steps for step in range(steps)]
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
        on_progress((prompts.start or 0) / len(batch))
        run = FastRun(model, batch, prompts)
        start = first_difference(run, source, {_EMBEDDING, *keys.values(), *wiring.written_at})

        def change(key: Key) -> Tensor:
            return run.value(source, key)[..., start:, :] - run.activation(key)[..., start:, :]

        def gradients(share: float) -> tuple[Gradients, Gradients]:
            resid = run.activation(_EMBEDDING)[:, start:] + share * change(_EMBEDDING)
            return _gradients(run, resid, start, {*keys.values()}, {key for _, key in terms})

        at_nodes, at_inputs = sums = gradients(shares[0])
        for share in shares[1:]:
            for total, more in zip(sums, gradients(share), strict=True):
                for key in total:  # Not in place: autograd may give two keys one tensor.
                    total[key] = total[key] + more.pop(key)

        moved = torch.zeros(len(sites), len(run.batch), dtype=model.dtype, device=model.device)
        for index, site in nodes.items():
            products = (change(keys[index]) * at_nodes[keys[index]]).sum(dim=-1)
            if site.component in HEAD_COMPONENTS:
                products = products.sum(dim=1) if site.head is None else products[:, site.head]
            moved[index] = (products * site.mask(run.batch)[:, start:].to(products)).sum(dim=-1)
        gaps = wiring.gaps(change)
        for (place, target), own in terms.items():
            mask = gaps.new_tensor(wiring.masks(run)[place]).expand(-1, model.task.length)
            gradient = at_inputs[target] * mask[:, start:, None]
            row, head, writer = torch.tensor(own, device=model.device).T
            products = torch.einsum("tbpd,sbpd->tsb", gradient, gaps[: writer.max() + 1])
            moved.index_add_(0, row, products[head, writer])
        return moved.T.cpu().double() / len(shares)

    return model.in_chunks(len(batch), estimate, chunk_size(model, memory))


@torch.enable_grad()
def _gradients(
    run: FastRun, resid: Tensor, start: int, nodes: set[Key], targets: set[Key]
) -> tuple[Gradients, Gradients]:
    """The prediction's gradient at each node, and at what each head of each target reads.

    `resid` takes the embedding's place from position `start` on.
    """
    network, heads = run.network, range(run.model.shape.n_heads)
    kept: dict[Key, Tensor] = {}
    inputs: dict[Key, Tensor] = {}

    def split(key: Key, activation: Tensor, at: Layer) -> Tensor:
        """A view of the stream has a gradient of its own."""
        if key[1] not in HEAD_COMPONENTS:
            inputs[key] = activation[None]
            return inputs[key][0]
        block, inputs[key] = network.blocks[key[0]], at["resid"].expand(len(heads), -1, -1, -1)
        own = block.heads.each(block.norms["attn"](inputs[key]), key[1], heads, at.span)
        return own if key[1] == "q" else at.after_past(key[1], own)

    edits = keeping(nodes, kept) | {key: partial(split, key) for key in targets}
    # `split` makes these anew, so the pass need not.
    known = {key: run.cache[key] for key in targets if key[1] in HEAD_COMPONENTS}
    final = network.run(resid.requires_grad_(), edits, start=start, past=run.cache, known=known)
    # Prompts are independent, so the gradient of the sum holds each one's own.
    total = run.predicted(final[:, [run.readout.start - start]]).sum()
    found = iter(torch.autograd.grad(total, [*kept.values(), *inputs.values()]))
    return {key: next(found) for key in kept}, {key: next(found) for key in inputs}
