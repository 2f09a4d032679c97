"""One model's residual stream on one condition's prompts, and the read-outs fitted to it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.circuits.engine import fastest
from iclprobe.probes.linear import Readout
from iclprobe.probes.theories.regression.optimisers import objectives
from iclprobe.trained_models.base.intervals import Estimate, ratio_interval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.regression.estimators import Objective
from iclprobe.trained_models.tasks.regression.families import WithClasses
from iclprobe.trained_models.tasks.regression.linear import LinearTask

QUERY = "query"
_EXAMPLES_A_WEIGHT = 2
_MAX_PATCHED_LAYERS = 12
_SUREST = 0.005
"""How near to 0 or 1 a probability is believed, if it is the output itself and so may pass them."""


def linear_task(model: Model) -> LinearTask:
    assert isinstance(model.task, LinearTask)
    return model.task


def signs_of(task: LinearTask) -> str | None:
    return task.signs if isinstance(task, WithClasses) else None


def shortened(model: Model) -> Model:
    """A causal model on its first 2 d examples. With many more, all estimators nearly agree."""
    task = linear_task(model)
    seen = _EXAMPLES_A_WEIGHT * task.d
    if not (model.is_fused and model.shape.causal and seen in task.predicted):
        return model
    shorter = task.model_copy(update={"examples": seen + 1})
    return replace(model, config=model.config.model_copy(update={"task": shorter}))


@dataclass(frozen=True)
class Readings:
    """Read-outs are fitted on the first half of `batch`, and all else uses the second."""

    model: Model
    condition: str
    batch: Batch
    streams: Mapping[Site, Float[Tensor, "batch model"]]
    """By layer and region, at the region's last token."""
    outputs: Float[Tensor, " batch"]

    @classmethod
    def take(cls, model: Model, condition: str, prompts: int, seed: int) -> Self:
        """Every condition gets the same inputs, weights and noise draws."""
        batch = model.task.sample(2 * prompts, stream(seed, "studies"), condition)
        layers, regions = range(model.shape.n_layers), model.task.regions
        parts: dict[Site, list[Tensor]] = {
            Site("resid", layer, None, region): [] for layer in layers for region in regions
        }
        outputs = []
        for chunk in batch.chunks(model.chunk_size):
            run = fastest(model, chunk)
            outputs.append(run.prediction)
            for site, part in parts.items():
                resid = run.activation((site.layer or 0, "resid"))[:, _last_token(site, chunk)]
                part.append(resid.to("cpu", copy=True))
        streams = {site: torch.cat(part) for site, part in parts.items()}
        return cls(model, condition, batch, streams, torch.cat(outputs))

    @property
    def half(self) -> int:
        return len(self.batch) // 2

    @property
    def held_out(self) -> Batch:
        return self.batch[self.half :]

    @property
    def objective(self) -> Objective:
        return objectives(linear_task(self.model))[self.condition]

    @cached_property
    def weights(self) -> Float[Tensor, "batch coordinate"]:
        """The optimum on the context. Unlike the true w, it can be read without any error."""
        return self.objective.minimiser(*(self.batch.hidden[name][:, :-1] for name in "xy"))

    @property
    def optimum(self) -> Float[Tensor, " batch"]:
        return self._applied(self.weights)

    @cached_property
    def readouts(self) -> dict[Site, Readout]:
        """Of the weights."""
        wanted = self.weights[: self.half]
        return {site: Readout.fit(r[: self.half], wanted) for site, r in self.streams.items()}

    @cached_property
    def estimates(self) -> Float[Tensor, "held_out layer"]:
        """The best guess at w . x in the query's stream entering each layer, and then the output's.

        A stream may hold w, or only its product with the query, so both are read and then mixed.
        They are fitted to the optimum, which favours no optimiser and no step.
        """
        wanted, guesses = self.optimum[: self.half, None], []
        for site, resid in self.streams.items():
            if site.positions == QUERY:
                product = Readout.fit(resid[: self.half], wanted)(resid)[:, 0]
                both = torch.stack([product, self._applied(self.readouts[site](resid))], dim=1)
                guesses.append(Readout.fit(both[: self.half], wanted)(both)[:, 0])
        output, objective = self.outputs, self.objective
        if objective.loss == "logistic":
            output = objective.unsigned(output).logit(1e-15 if objective.is_signed else _SUREST)
        return torch.stack([*guesses, output], dim=1)[self.half :]

    def features(self, site: Site) -> Float[Tensor, "batch channel"]:
        """The data in the token at which `site` is read."""
        return self.batch.values[:, _last_token(site, self.batch)]

    def _applied(self, weights: Tensor) -> Tensor:
        return (weights * self.batch.hidden["x"][:, -1]).sum(dim=-1)


def r_squared(
    guesses: Sequence[Tensor], truth: Float[Tensor, "held_out size"], blind: Tensor
) -> Estimate:
    """Of each guess, against always answering `blind`."""
    total = (truth - blind).square().sum(dim=1, keepdim=True)
    errors = torch.stack([(truth - guess).square().sum(dim=1) for guess in guesses], dim=1)
    return ratio_interval(total - errors, total)


def columns(estimate: Estimate, name: str) -> dict[str, object]:
    parts = {name: estimate.value, "low": estimate.low, "high": estimate.high}
    return {key: part.tolist() for key, part in parts.items()}


def site_table(sites: Iterable[Site]) -> pd.DataFrame:
    return pd.DataFrame([(s.layer, s.positions) for s in sites], columns=["layer", "positions"])


def worth_patching(probes: pd.DataFrame, least: float) -> list[Site]:
    """The sites whose read-out clears `least`, in a deep model at evenly spaced layers only.

    The stream that enters layer 0 is the data themselves.
    """
    found = probes[(probes["control"] == "none") & (probes["low"] > least) & (probes["layer"] > 0)]
    layers = found["layer"].unique()
    if len(layers) > _MAX_PATCHED_LAYERS:
        layers = layers[torch.linspace(0, len(layers) - 1, _MAX_PATCHED_LAYERS).round().long()]
    found = found[found["layer"].isin(layers)]
    return [Site("resid", row.layer, None, row.positions) for row in found.itertuples()]


def _last_token(site: Site, batch: Batch) -> int:
    return int(site.mask(batch)[0].nonzero().max())
