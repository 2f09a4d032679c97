"""Linear probes: where a task's hidden variables can be read from the residual stream."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from iclprobe.trained_models.base.devices import usual_modes
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.intervals import MIN_PROMPTS, RELIABLE_PROMPTS, ratio_interval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.hooks import read_hooked
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.padding import taken
from iclprobe.trained_models.tasks import Batch, require_prompts
from iclprobe.trained_models.training.learner import initial_weights

_PENALTIES = np.logspace(-3, 5, 9)
_MIXED = "mixed"
_MAX_HALVINGS, _MODERATE = 40, 1e3
_ERROR_COPIES = 7
"""The targets, and four copies of three predictors' errors on half of the prompts."""


@dataclass(frozen=True)
class Readout:
    """A ridge regression, with each target's penalty chosen by leaving one prompt out."""

    weight: Float[Tensor, "model size"]
    bias: Float[Tensor, " size"]

    @classmethod
    def fit(cls, resid: Float[Tensor, "batch model"], targets: Float[Tensor, "batch size"]) -> Self:
        from sklearn.linear_model import RidgeCV  # Slow to import.

        # One scale for all coordinates: one each would depend on the basis, and magnify rounding.
        mean = resid.double().mean(dim=0)
        scale = (resid - mean).square().mean().sqrt().clamp(min=1e-12)
        ridge = RidgeCV(_PENALTIES, alpha_per_target=True)
        ridge.fit(((resid - mean) / scale).numpy(), targets.numpy())
        weight = torch.from_numpy(ridge.coef_).reshape(targets.shape[1], -1).T / scale
        return cls(weight, targets.mean(dim=0) - mean @ weight)

    def __call__(self, resid: Float[Tensor, "batch model"]) -> Float[Tensor, "batch size"]:
        return resid.double() @ self.weight + self.bias


@usual_modes()
def linear_probes(
    model: Model, *, condition: str | None = None, prompts: int = 1024, seed: int = 0
) -> pd.DataFrame:
    """How much of each hidden variable a ridge regression reads, by layer and token region.

    Probes are fitted on half of the prompts, and `r2`, with its 95% interval, is the share of
    variance that they explain on the other half. A region is read in the last example that has
    it, with a probe for each token. `control` is `none`, `shuffled-labels` (fitted to other
    prompts' variables) or `untrained-model` (the same architecture with random weights).
    A variable that each condition holds constant is probed on `mixed` prompts.
    """
    model.require_fused()
    require_prompts(model.task, prompts, MIN_PROMPTS, kept=_kept_bytes(model))
    task, untrained, tables = model.task, untrained_twin(model, seed), []
    # Prompts are independent, so a neighbour's variables are shuffled ones.
    runs = {model: {"none": 0, "shuffled-labels": 1}, untrained: {"untrained-model": 0}}
    probed: set[str] = set()
    for name in (*task.chosen_conditions(condition), *([None] if condition is None else [])):
        batch = task.sample(prompts, stream(seed, "linear", name), name)
        variables = {
            variable: value
            for variable, value in task.variables(batch).items()
            if (value != value[0]).any() and (name is not None or variable not in probed)
        }
        probed |= variables.keys()
        for subject, shifts in runs.items() if variables else ():
            table = _probe(subject, batch, variables, shifts)
            tables.append(table.assign(condition=name or _MIXED))
    if not tables:
        raise InputError(
            f"task {task.name!r} has no hidden variables that vary; give it `variables`"
        )
    columns = ["condition", "variable", "layer", "positions", "control", "r2", "low", "high"]
    return pd.concat(tables, ignore_index=True)[columns]


def _probed(model: Model, batch: Batch) -> tuple[list[str], Tensor, Tensor]:
    """Each probe's region, and [batch, probe] its position, and whether the prompt has it.

    A probe serves a region's nth token wherever that is, so that it is fitted on all the prompts.
    """
    regions, positions, present = [], [], []
    for name in model.task.regions:
        found, places = _last_example(batch, name).sort(dim=1, descending=True, stable=True)
        count = int(found.sum(dim=1).max())
        regions += [name] * count
        positions.append(places[:, :count])
        present.append(found[:, :count])
    return regions, torch.cat(positions, dim=1), torch.cat(present, dim=1)


def _kept_bytes(model: Model) -> int:
    """For one prompt: its variables, and at each position read, its streams and squared errors."""
    batch = model.task.sample(MIN_PROMPTS, stream(0), model.task.conditions[0])
    variables = model.task.variables(batch).values()
    streams = model.shape.n_layers * model.shape.d_model * model.dtype.itemsize
    errors = _ERROR_COPIES * 8 * sum(value.shape[-1] for value in variables)
    positions = len(_probed(model, batch)[0])
    return sum(value[0].nbytes for value in variables) + positions * (streams + errors)


def _probe(
    model: Model, batch: Batch, variables: Mapping[str, Tensor], shifts: Mapping[str, int]
) -> pd.DataFrame:
    """`shifts` names each set of probes, and says how far its training targets are rolled."""
    regions, positions, present = _probed(model, batch)
    training = torch.arange(len(batch)) < len(batch) // 2
    targets = torch.cat([taken(value, positions) for value in variables.values()], dim=-1).double()
    sizes = [value.shape[-1] for value in variables.values()]

    rows, explained, total = [], [], []
    for layer, resid in enumerate(_residuals(model, batch, positions)):
        fits = [
            _errors(resid[:, at], targets[:, at], training, present[:, at], shifts)
            for at in range(len(regions))
        ]
        for region in dict.fromkeys(regions):
            weights = present[~training].double() * torch.tensor([r == region for r in regions])
            blind, *errors = torch.einsum("pkbs,bp->kbs", torch.stack(fits), weights)
            for control, error in zip(shifts, errors, strict=True):
                rows += [(variable, layer, region, control) for variable in variables]
                explained += [part.sum(dim=-1) for part in (blind - error).split(sizes, dim=-1)]
                total += [part.sum(dim=-1) for part in blind.split(sizes, dim=-1)]
    r2 = ratio_interval(torch.stack(explained, dim=1), torch.stack(total, dim=1))
    table = pd.DataFrame(rows, columns=["variable", "layer", "positions", "control"])
    return table.assign(r2=r2.value.numpy(), low=r2.low.numpy(), high=r2.high.numpy())


def _errors(
    resid: Float[Tensor, "batch model"],
    targets: Float[Tensor, "batch size"],
    training: Bool[Tensor, " batch"],
    present: Bool[Tensor, " batch"],
    shifts: Mapping[str, int],
) -> Float[Tensor, "predictor held_out size"]:
    """Held-out squared errors at one position: of the training mean, then of each probe."""
    if (seen := training & present).sum() < 2:
        return targets.new_zeros(1 + len(shifts), *targets[~training].shape)
    targets = targets - targets[seen][0]  # A constant is then exactly 0, and leaves no rounding.
    truth = targets[~training]
    wanted = torch.cat([targets[seen].roll(shift, dims=0) for shift in shifts.values()], dim=1)
    guesses = Readout.fit(resid[seen], wanted)(resid[~training])
    guesses = guesses.reshape(len(truth), len(shifts), -1).transpose(0, 1)
    return (torch.cat([targets[seen].mean(dim=0).expand(1, *truth.shape), guesses]) - truth) ** 2


def _last_example(batch: Batch, region: str) -> Bool[Tensor, "batch pos"]:
    """The region's tokens in its last example, where the most is known."""
    mask = batch.mask(region)
    return mask & (batch.example_of == (batch.example_of * mask).amax(dim=1, keepdim=True))


def _residuals(
    model: Model, batch: Batch, positions: Int[Tensor, "batch probe"]
) -> Float[Tensor, "layer batch probe model"]:
    keys = [(layer, "resid") for layer in range(model.shape.n_layers)]

    def of(prompts: slice) -> Tensor:
        found = read_hooked(model, batch[prompts], keys)
        return torch.stack([taken(found[key], positions[prompts]) for key in keys], dim=1).cpu()

    return model.in_chunks(len(batch), of).transpose(0, 1)


def untrained_twin(model: Model, seed: int) -> Model:
    drawn = initial_weights(model.shape, stream(seed, "linear", "untrained"))

    def with_gain(gain: float) -> Model:
        scaled = {n: w * gain if n.endswith("W_O") else w for n, w in drawn.items()}
        return replace(
            model, weights={n: w.to(model.device, model.dtype) for n, w in scaled.items()}
        )

    if model.shape.normalization_type or model.config.attention == "softmax":
        return with_gain(1)
    # Each such layer cubes the stream. So the heads are turned down until twice them is safe.
    generator, task = stream(seed, "untrained"), model.task
    batch = Batch.joined([task.sample(RELIABLE_PROMPTS, generator, c) for c in task.conditions])
    limit, gains = _MODERATE * batch.values.abs().max(), (0.5**n for n in range(_MAX_HALVINGS))
    return with_gain(
        next((g for g in gains if with_gain(2 * g).predict(batch).abs().max() < limit), 0)
    )
