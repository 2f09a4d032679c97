"""Patching by plain TransformerLens hooks: the reference for the fused engine."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.network.hooks import Key, keeping, run_hooked
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import HEAD_COMPONENTS, Site
from iclprobe.trained_models.tasks import Batch

from ..arguments import Group

NODES = ("resid", "pattern", "z", "mlp")

Source = Callable[[Key], Tensor]
"""Where patched values come from. Its tensors broadcast to the activation's shape."""


def site_key(site: Site) -> Key:
    assert site.layer is not None
    return site.layer, site.component


def site_mask(site: Site, model: Model, batch: Batch) -> Bool[Tensor, "batch *heads pos 1"]:
    """Where `site` lies in its activation."""
    mask = site.mask(batch)[..., None]
    if site.component in HEAD_COMPONENTS:
        heads = torch.ones(model.shape.n_heads, dtype=torch.bool)
        if site.head is not None:
            heads = torch.arange(model.shape.n_heads) == site.head
        mask = mask[:, None] & heads[:, None, None]
    return mask.to(model.device)


def site_masks(sites: Sequence[Site], model: Model, batch: Batch) -> dict[Key, Tensor]:
    masks: dict[Key, Tensor] = {}
    for site in sites:
        key, mask = site_key(site), site_mask(site, model, batch)
        masks[key] = masks[key] | mask if key in masks else mask
    return masks


class HookedRun:
    """One batch's activations and last prediction, and that prediction under patches."""

    def __init__(self, model: Model, batch: Batch) -> None:
        self.model, self.batch = model, batch
        nodes = [node for node in NODES if node != "mlp" or not model.shape.attn_only]
        keys = [(layer, node) for layer in range(model.shape.n_layers) for node in nodes]
        kept: dict[Key, Tensor] = {}
        self.prediction = run_hooked(model, batch, keeping(keys, kept))[:, -1]
        self.activation: Source = kept.__getitem__

    def patched(self, groups: Sequence[Group], source: Source) -> Float[Tensor, "batch group"]:
        """The last prediction with each group's activations taken from `source`."""
        predictions = self.prediction.new_empty(len(self.batch), len(groups))
        for column, group in enumerate(groups):
            predictions[:, column] = self._run(group, source)
        return predictions

    def _run(self, sites: Group, source: Source) -> Float[Tensor, " batch"]:
        edits = {
            key: partial(source(key).where, mask)
            for key, mask in site_masks(sites, self.model, self.batch).items()
        }
        return run_hooked(self.model, self.batch, edits)[:, -1]
