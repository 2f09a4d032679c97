"""Whether the *output* weighs a role's keys as predicted, whatever single heads do."""

from dataclasses import replace

import torch

from iclprobe.trained_models.base.intervals import Estimate, ratio_interval
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch

from .attention import overlap_within
from .roles import Role


def output_uniformity(model: Model, batch: Batch, role: Role, alpha: float) -> Estimate:
    """The overlap of the output's weights with the predicted shares, on rows with several keys.

    A key's weight is the change in the prediction over the change in the key's value, when that
    value is negated. Negating keeps a Gaussian or Rademacher prompt in its distribution.
    """

    def overlap_and_rows(rows: slice) -> torch.Tensor:
        chunk = batch[rows]
        predicted = role.predicted(chunk)[:, list(model.task.readout_positions)]
        ambiguous = (predicted > 0).sum(dim=-1) >= 2
        wanted = (predicted > 0) & ambiguous[..., None]
        prompts, keys = wanted.any(dim=1).nonzero().unbind(dim=1)
        weights = torch.zeros_like(predicted)
        if len(prompts):
            copies, at = chunk[prompts], (torch.arange(len(keys)), keys)
            flipped = copies.values.index_put(at, -copies.values[at])
            moved = model.predict(replace(copies, values=flipped)) - model.predict(chunk)[prompts]
            weights[prompts, :, keys] = moved / (2 * flipped[at][:, :1])
        overlaps = ambiguous * overlap_within(weights.clamp(min=0), predicted)
        return torch.stack([overlaps, ambiguous.double()], dim=-1).sum(dim=1)

    overlap, rows = model.in_chunks(len(batch), overlap_and_rows).unbind(dim=1)
    return ratio_interval(overlap, rows, alpha)
