"""Key knockouts: confine heads to a few of the keys that they attend to."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.network.hooks import run_hooked
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks import Batch

from .engine.hooked_run import site_masks

Keys = Callable[[Batch], Bool[Tensor, "batch query key"]]


def confined(
    model: Model, batch: Batch, sites: Sequence[Site], among: Keys, keeps: Keys
) -> Float[Tensor, " batch"]:
    """The last prediction when the patterns at `sites` move all their mass on `among` to `keeps`.

    Attention elsewhere is left as it was, so only the choice among those keys is taken away.
    """

    def edit(where: Tensor, pooled: Tensor, kept: Tensor, pattern: Tensor) -> Tensor:
        mass = (pattern * pooled).sum(dim=-1, keepdim=True)
        moved = pattern * ~pooled + mass * kept / kept.sum(dim=-1, keepdim=True).clamp(min=1)
        return torch.where(where & kept.any(dim=-1, keepdim=True), moved.to(pattern), pattern)

    def predict(rows: slice) -> Tensor:
        chunk = batch[rows]
        pooled, kept = (keys(chunk)[:, None].to(model.device) for keys in (among, keeps))
        edits = {
            key: partial(edit, where, pooled, kept)
            for key, where in site_masks(sites, model, chunk).items()
        }
        return run_hooked(model, chunk, edits)[:, -1]

    return model.in_chunks(len(batch), predict)
