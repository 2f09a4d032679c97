"""Attribution patching: every patch's effect to first order, from one backward pass."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import HEAD_COMPONENTS, Edge, Site
from iclprobe.trained_models.tasks import Batch

from .engine.graph import require_positions
from .engine.hooked_run import NODES, Source
from .engine.trace import MEMORY, Trace, chunks, trace, written
from .engine.wiring import Wiring


@torch.inference_mode(False)
def estimated_changes(
    model: Model,
    batch: Batch,
    sites: Sequence[Site | Edge],
    source: Batch | Source,
    memory: int = MEMORY,
) -> Float[Tensor, "batch site"]:
    """Each site's change in value under `source`, times the last prediction's gradient there."""
    edges = {index: site for index, site in enumerate(sites) if isinstance(site, Edge)}
    nodes = {index: site for index, site in enumerate(sites) if isinstance(site, Site)}
    for site in nodes.values():
        if site.component not in NODES:
            raise InputError(f"{site} is an end of an edge; give one of {', '.join(NODES)}")
        site.check(model.shape)
    wiring = Wiring(model, edges.values())
    require_positions(list(edges.values()), batch)
    terms = torch.tensor(
        [(index, *wire) for index, edge in edges.items() for wire in wiring.wires([edge])]
    )

    @torch.no_grad()
    def estimate(chunk: Batch, values: Source) -> Tensor:
        run, gradients = _differentiated(model, chunk)
        moved = run.prediction.new_zeros(len(sites), len(chunk))
        for index, site in nodes.items():
            key = site.layer or 0, site.component
            products = ((values(key) - run.nodes[key]) * gradients[key]).sum(dim=-1)
            if site.component in HEAD_COMPONENTS:
                products = products.sum(dim=1) if site.head is None else products[:, site.head]
            moved[index] = (products * site.mask(chunk).to(model.device)).sum(dim=-1)
        if edges:
            _add_edges(moved, terms, wiring, chunk, values, run, gradients)
        return moved.T.cpu().double()

    return torch.cat([estimate(*chunk) for chunk in chunks(model, batch, source, memory)])


def _differentiated(model: Model, batch: Batch) -> tuple[Trace, dict[object, Tensor]]:
    """A trace, and its prediction's gradient at each node and at each stage's inputs."""
    with torch.enable_grad():
        run = trace(model, batch)
        # Prompts are independent, so the gradient of the sum holds each one's own.
        wanted = [*run.nodes.values(), *run.inputs.values()]
        gradients = torch.autograd.grad(run.prediction.sum(), wanted)
    return run, dict(zip([*run.nodes, *run.inputs], gradients, strict=True))


def _add_edges(
    moved: Float[Tensor, "site batch"],
    terms: Tensor,
    wiring: Wiring,
    batch: Batch,
    values: Source,
    run: Trace,
    gradients: dict[object, Tensor],
) -> None:
    """`terms` has a row for each wire: its site's index, then the wire's own fields."""
    model, order = wiring.model, wiring.order
    gaps = written(model, values, run) - written(model, run.nodes.__getitem__, run)
    gaps = gaps[:, :, order]
    index, source, stage, slot, place = terms.to(model.device).T
    for number, mask in enumerate(wiring.masks(batch)):
        masked = gaps * torch.tensor(mask, device=model.device)[..., None]
        for target in stage[place == number].unique().tolist():
            products = torch.einsum("tbpd,sbpd->tsb", gradients[target][:, :, order], masked)
            chosen = (place == number) & (stage == target)
            moved.index_add_(0, index[chosen], products[slot[chosen], source[chosen]])
