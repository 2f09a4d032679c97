"""Patches that move a few directions of the residual stream, and leave the rest of it alone."""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.seeds import normal
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks import Batch

from .engine import changes_under
from .engine.interventions import Move, Swap

Moves = Mapping[Site, Move]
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
    drawn = normal(generator, prompts, size, len(spread)).double() @ spread
    # The polar factor is orthonormal and, unlike QR's, as likely as its negative.
    left, _, right = torch.linalg.svd(drawn, full_matrices=False)
    axes, lengths, _ = torch.linalg.svd(along, full_matrices=False)
    identity = torch.eye(width, dtype=resid.dtype)
    return {
        "direction": Move(reading, along.expand(prompts, -1, -1)),
        "random": Move(reading, (axes * lengths) @ axes.T @ left @ right),
        "whole": Move(identity, identity.expand(prompts, -1, -1)),
    }


def mirrored(swap: Moves) -> Moves:
    return {site: Move(-move.reading, move.writing) for site, move in swap.items()}


def swap_changes(
    model: Model, base: Batch, donor: Batch, swaps: Sequence[Moves]
) -> Float[Tensor, "batch swap"]:
    """How the last prediction moves under each swap."""
    return changes_under(model, base, [Swap(swap, donor) for swap in swaps])
