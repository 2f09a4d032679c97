"""Regression and classification in context (Bai et al. 2023), alone and in mixtures.

All are read as one number and scored by squared error, so the ideal prediction is always the mean
of the label. For classes, labelled 0 and 1, that is the probability of 1 and the Brier score.
"""

from abc import abstractmethod
from functools import partial
from math import comb, log
from typing import Annotated, Any, ClassVar, Self

import torch
from jaxtyping import Float
from pydantic import Field, model_validator
from torch import Tensor

from ...base.errors import InputError, require_known
from ..base import Batch
from . import posteriors
from .estimators import Objective, ridge
from .linear import LinearTask

MAX_SUPPORTS = 100_000
MAX_LOGIT_VARIANCE = 25.0
"""The approximate Bayes classifier has been checked up to here."""

Noise = Annotated[float, Field(ge=0, le=1e3)]
"""The standard deviation of what is added to w . x."""


class LinearRegression(LinearTask):
    """y = w . x + noise."""

    name: str = "linear-regression"
    noise: Noise = 0.5

    conditions: ClassVar = ("regression",)

    @property
    def penalty(self) -> float:
        """The penalty at which ridge is the best predictor that is linear in the labels."""
        return self.noise**2 / self.variance

    def labels(self, signal: Tensor, noise: Tensor, component: Tensor) -> Tensor:
        return signal + self.noise * noise

    def bayes(self, x: Tensor, y: Tensor) -> Tensor:
        return posteriors.gaussian(x, y, self.variance, self.noise)[0]

    def objective(self, condition: str, seen: int) -> Objective:
        return Objective(l2=self.penalty)


class SparseRegression(LinearRegression):
    """Only `sparsity` of the weights are not 0."""

    name: str = "sparse-regression"
    d: int = Field(10, ge=1, le=1024)
    noise: Noise = 0.1
    sparsity: int = Field(2, ge=1)

    @model_validator(mode="after")
    def _check_sparsity(self) -> Self:
        if self.sparsity > self.d:
            raise ValueError(f"sparsity {self.sparsity} is above d = {self.d}; lower it")
        return self

    @property
    def variance(self) -> float:
        return self.prior_variance or 1 / self.sparsity

    @property
    def penalty(self) -> float:
        return super().penalty * self.d / self.sparsity

    def draw_weights(self, prompts: int, generator: torch.Generator) -> Tensor:
        w = super().draw_weights(prompts, generator)
        support = torch.rand(prompts, self.d, generator=generator).topk(self.sparsity).indices
        return w * torch.zeros_like(w).scatter_(1, support, 1.0)

    def bayes(self, x: Tensor, y: Tensor) -> Tensor:
        if comb(self.d, self.sparsity) > MAX_SUPPORTS:
            raise InputError(
                f"d = {self.d} with sparsity {self.sparsity} has more than {MAX_SUPPORTS:,} "
                "supports, too many for the exact Bayes predictor; lower one"
            )
        return posteriors.sparse(x, y, self.variance, self.noise, self.sparsity)

    def objective(self, condition: str, seen: int) -> Objective:
        # The usual rate. Without noise it would be 0, where the Lasso has no one solution.
        noise = max(self.noise, 0.05 * self.variance**0.5)
        return Objective(l1=noise * (max(seen, 1) * log(max(self.d, 2))) ** 0.5)

    def specialists(self, batch: Batch) -> dict[str, Tensor]:
        return {
            "lasso": self.specialist(batch, "regression"),
            "ridge": self.fitted(batch, partial(ridge, penalty=self.penalty)),
        }


def _with_soft_labels(task: LinearTask) -> LinearTask:
    if task.variance * task.d > MAX_LOGIT_VARIANCE * (1 + 1e-9):
        raise ValueError(
            f"prior_variance x d is above {MAX_LOGIT_VARIANCE:g}, where the Bayes classifier is "
            "not approximated well; lower prior_variance"
        )
    return task


class LogisticClassification(LinearTask):
    """y is 1 with probability sigmoid(w . x), and otherwise 0."""

    name: str = "logistic-classification"

    conditions: ClassVar = ("classification",)

    _check_prior = model_validator(mode="after")(_with_soft_labels)

    @property
    def penalty(self) -> float:
        """The penalty at which logistic regression finds the posterior's mode."""
        return 1 / self.variance

    def sample_stage(self, prompts: int, generator: torch.Generator, stage: int) -> Batch:
        """Early labels are sharper too. With few live coordinates they would be near coin flips."""
        batch = super().sample_stage(prompts, generator, stage)
        return self.changed(batch, w=batch.hidden["w"] * max(1, self.d / (stage + 2)) ** 2)

    def labels(self, signal: Tensor, noise: Tensor, component: Tensor) -> Tensor:
        return (torch.special.ndtr(-noise) < signal.sigmoid()).double()

    def bayes(self, x: Tensor, y: Tensor) -> Tensor:
        return posteriors.bernoulli(x, y, self.variance)

    def objective(self, condition: str, seen: int) -> Objective:
        return Objective("logistic", l2=self.penalty)

    def specialists(self, batch: Batch) -> dict[str, Tensor]:
        return {"logistic": self.specialist(batch, "classification")}


class Mixture(LinearTask):
    """Each prompt comes from one of two tasks, with equal odds. They are the conditions."""

    variable: ClassVar[str]
    """What linear probes call the component."""

    @property
    @abstractmethod
    def components(self) -> dict[str, LinearRegression | LogisticClassification]:
        """Each condition as a task of its own. Its `ideal` is told which component holds."""

    @property
    def _shared(self) -> dict[str, Any]:
        return self.model_dump(include={"d", "examples", "layout", "prior_variance"})

    def labels(self, signal: Tensor, noise: Tensor, component: Tensor) -> Tensor:
        first, second = (part.labels(signal, noise, component) for part in self.components.values())
        return torch.where(component[:, None] == 0, first, second)

    def objective(self, condition: str, seen: int) -> Objective:
        require_known("condition", condition, self.conditions)
        return self.components[condition].objective(condition, seen)

    def switched(self, batch: Batch) -> Batch:
        """The same inputs, w and noise draws, labelled by the other component."""
        return self.changed(batch, component=1 - batch.hidden["component"])

    def variables(self, batch: Batch) -> dict[str, Float[Tensor, "batch pos size"]]:
        component = batch.hidden["component"].double()[:, None, None].expand(-1, self.length, 1)
        return {**super().variables(batch), self.variable: component}


class NoiseMixture(Mixture):
    """Linear regression at a low or a high noise level."""

    name: str = "noise-mixture"
    low_noise: Noise = 0.1
    high_noise: Noise = 0.5

    conditions: ClassVar = ("low-noise", "high-noise")
    variable: ClassVar = "noise-level"

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low_noise >= self.high_noise:
            raise ValueError(
                f"low_noise {self.low_noise:g} is not below high_noise {self.high_noise:g}; "
                "lower it"
            )
        return self

    @property
    def components(self) -> dict[str, LinearRegression | LogisticClassification]:
        return {
            "low-noise": LinearRegression(noise=self.low_noise, **self._shared),
            "high-noise": LinearRegression(noise=self.high_noise, **self._shared),
        }

    def bayes(self, x: Tensor, y: Tensor) -> Tensor:
        levels = (self.low_noise, self.high_noise)
        fits = [posteriors.gaussian(x, y, self.variance, noise) for noise in levels]
        return posteriors.averaged(*map(torch.stack, zip(*fits, strict=True)))

    def specialists(self, batch: Batch) -> dict[str, Tensor]:
        return {f"ridge-{name}": part.ideal(batch) for name, part in self.components.items()}


class TaskMixture(Mixture):
    """Linear regression or logistic classification."""

    name: str = "task-mixture"
    noise: Noise = 0.5

    conditions: ClassVar = ("regression", "classification")
    variable: ClassVar = "task-type"

    _check_prior = model_validator(mode="after")(_with_soft_labels)

    @property
    def components(self) -> dict[str, LinearRegression | LogisticClassification]:
        return {
            "regression": LinearRegression(noise=self.noise, **self._shared),
            "classification": LogisticClassification(**self._shared),
        }

    def bayes(self, x: Tensor, y: Tensor) -> Tensor:
        """One label tells the two apart, since regression never gives exactly 0 or 1."""
        binary = ((y == 0) | (y == 1)).double().cumprod(dim=1)
        share = torch.cat([torch.full_like(y[:, :1], 0.5), binary[:, :-1]], dim=1)
        regression, classification = (part.bayes(x, y) for part in self.components.values())
        return (1 - share) * regression + share * classification

    def specialists(self, batch: Batch) -> dict[str, Tensor]:
        regression, classification = self.components.values()
        return {"ridge": regression.ideal(batch), **classification.specialists(batch)}
