"""Patches that move a few directions of the residual stream, and leave the rest of it alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.network.hooks import Key
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks import Batch

from .engine.hooked_run import Source, site_key
from .patching import fastest


@dataclass(frozen=True)
class Move:
    """The stream gains (donor - own) @ reading @ writing. Each prompt has its own `writing`."""

    reading: Float[Tensor, "model size"]
    writing: Float[Tensor, "batch size model"]


Swap = Mapping[Site, Move]
"""Residual sites that are patched together."""


def moves(
    reading: Float[Tensor, "model size"],
    resid: Float[Tensor, "sample model"],
    data: Float[Tensor, "sample channel"],
    prompts: int,
    generator: torch.Generator,
) -> dict[str, Move]:
    """Three patches of one site, given a linear read-out's weights and a sample of the stream.

    - `direction` gives it the donor's reading. It moves the stream as the stream moves with that
      reading between prompts whose token holds the same `data`.
    - `random` makes a change of the same length that keeps the reading, in new directions for each
      prompt. They are drawn from the stream's own variation, as the model never meets any others.
    - `whole` swaps everything.
    """
    resid, (width, size) = resid.double() - resid.double().mean(dim=0), reading.shape
    design = torch.cat([resid @ reading, data - data.mean(dim=0)], dim=1)
    along = (torch.linalg.pinv(design, rtol=1e-6) @ resid)[:size]
    spread = torch.linalg.qr(resid - resid @ reading @ along).R
    drawn = torch.randn(prompts, size, len(spread), generator=generator).double() @ spread
    # The polar factor is orthonormal and, unlike QR's, as likely as its negative.
    left, _, right = torch.linalg.svd(drawn, full_matrices=False)
    axes, lengths, _ = torch.linalg.svd(along, full_matrices=False)
    identity = torch.eye(width, dtype=resid.dtype)
    return {
        "direction": Move(reading, along.expand(prompts, -1, -1)),
        "random": Move(reading, (axes * lengths) @ axes.T @ left @ right),
        "whole": Move(identity, identity.expand(prompts, -1, -1)),
    }


def mirrored(swap: Swap) -> Swap:
    return {site: Move(-move.reading, move.writing) for site, move in swap.items()}


def swap_changes(
    model: Model, base: Batch, donor: Batch, swaps: Sequence[Swap]
) -> Float[Tensor, "batch swap"]:
    """How the last prediction moves under each swap."""

    def moved(rows: slice) -> Tensor:
        run, other = fastest(model, base[rows]), fastest(model, donor[rows]).activation
        edited = partial(_edited, base, rows, run.activation, other)
        patched = [run.patched([list(swap)], partial(edited, swap)) for swap in swaps]
        return torch.cat(patched, dim=1) - run.prediction[:, None]

    size = model.chunk_size
    return torch.cat([moved(slice(start, start + size)) for start in range(0, len(base), size)])


def _edited(batch: Batch, rows: slice, own: Source, other: Source, swap: Swap, key: Key) -> Tensor:
    resid = own(key)
    for site, move in swap.items():
        if site_key(site) == key:
            read = (other(key) - own(key)) @ move.reading.to(resid)
            where = site.mask(batch)[rows, :, None].to(resid.device)
            resid = resid + where * (read @ _like(move.writing[rows], resid))
    return resid


def _like(writing: Tensor, resid: Tensor) -> Tensor:
    """A matrix that all prompts share is not copied for each."""
    return (writing[0] if writing.stride(0) == 0 else writing).to(resid)
