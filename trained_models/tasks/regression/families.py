"""Regression and classification in context (Bai et al. 2023), alone and in mixtures.

All are read as one number and scored by squared error, so the ideal prediction is always the mean
of the label. For classes, labelled 0 and 1, that is the probability of 1 and the Brier score.
With `signs` they are labelled -1 and 1, and the model's output is a logit.
"""

from abc import abstractmethod
from functools import partial
from itertools import pairwise
from math import comb, log
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from jaxtyping import Float
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from ...base.errors import InputError, require_known
from ...base.seeds import uniform
from ..base import Batch, Task, author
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
        support = uniform(generator, prompts, self.d).topk(self.sparsity).indices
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


class WithClasses(LinearTask):
    """A task with a `classification` condition.

    With `signs`, its labels are -1 and 1 and a model's output on it is the logit of 1, as in the
    code of Bai et al. `exact` signs are those of w . x, and `noisy` ones follow the logistic model.
    """

    signs: Literal["exact", "noisy"] | None = None

    _stored_if_set: ClassVar = ("signs",)

    @model_validator(mode="after")
    def _check_prior(self) -> Self:
        if self.signs != "exact" and self.variance * self.d > MAX_LOGIT_VARIANCE * (1 + 1e-9):
            raise ValueError(
                f"prior_variance x d is above {MAX_LOGIT_VARIANCE:g}, where the Bayes classifier "
                "is not approximated well; lower prior_variance"
            )
        return self

    @property
    def readout_note(self) -> str:  # type: ignore[override]
        if not self.signs:
            return ""
        return (
            "On classification prompts the labels are -1 and 1 and the output is a logit, so the "
            "prediction is tanh(output / 2): the mean that it gives the label."
        )

    @property
    def has_squared_loss(self) -> bool:
        """Without `signs`, this class's `read_predictions` changes nothing."""
        methods = ("readout", "read_predictions", "loss", "training_loss")
        return not self.signs and all(author(self, m) in (Task, WithClasses) for m in methods)

    def read_predictions(
        self, outputs: Float[Tensor, "*stack batch read output"], batch: Batch
    ) -> Float[Tensor, "*stack batch read"]:
        read = super().read_predictions(outputs, batch)
        if not self.signs:
            return read
        is_logit = batch.hidden["component"] == self.conditions.index("classification")
        read = read.double()  # In float32, tanh would round all confident answers to the same one.
        return torch.where(is_logit[:, None].to(read.device), (read / 2).tanh(), read)


class LogisticClassification(WithClasses):
    """y is 1 with probability sigmoid(w . x), and otherwise 0. `signs` gives other labels."""

    name: str = "logistic-classification"

    conditions: ClassVar = ("classification",)

    @property
    def penalty(self) -> float:
        """The penalty at which logistic regression finds the posterior's mode.

        Exact signs give no scale to w, so the sharpest prior for noisy ones stands in for theirs.
        """
        return self.d / MAX_LOGIT_VARIANCE if self.signs == "exact" else 1 / self.variance

    def sample_stage(self, prompts: int, generator: torch.Generator, stage: int) -> Batch:
        """Early labels are sharper too. With few live coordinates they would be near coin flips."""
        batch = super().sample_stage(prompts, generator, stage)
        return self.changed(batch, w=batch.hidden["w"] * max(1, self.d / (stage + 2)) ** 2)

    def labels(self, signal: Tensor, noise: Tensor, component: Tensor) -> Tensor:
        if self.signs == "exact":
            return 2 * (signal > 0).double() - 1
        ones = (torch.special.ndtr(-noise) < signal.sigmoid()).double()
        return 2 * ones - 1 if self.signs else ones

    def bayes(self, x: Tensor, y: Tensor) -> Tensor:
        if self.signs == "exact":
            return posteriors.halfspace(x, y)
        probability = posteriors.bernoulli(x, y, self.variance)
        return 2 * probability - 1 if self.signs else probability

    def objective(self, condition: str, seen: int) -> Objective:
        return Objective("logistic", l2=self.penalty, is_signed=bool(self.signs))

    def specialists(self, batch: Batch) -> dict[str, Tensor]:
        return {"logistic": self.specialist(batch, "classification")}


class Mixture(LinearTask):
    """Each prompt comes from one of several tasks, with equal odds. Two are the conditions."""

    variable: ClassVar[str]
    """What linear probes call the component."""

    @property
    @abstractmethod
    def components(self) -> dict[str, LinearRegression | LogisticClassification]:
        """Each of `component_names` as a task of its own, whose `ideal` is told that it holds."""

    @property
    def _shared(self) -> dict[str, Any]:
        return self.model_dump(include={"d", "examples", "layout", "prior_variance"})

    def labels(self, signal: Tensor, noise: Tensor, component: Tensor) -> Tensor:
        each = [part.labels(signal, noise, component) for part in self.components.values()]
        return torch.stack(each)[component, torch.arange(len(component))]

    def objective(self, condition: str, seen: int) -> Objective:
        require_known("condition", condition, self.component_names)
        return self.components[condition].objective(condition, seen)

    def switched(self, batch: Batch) -> Batch:
        """The same inputs, w and noise draws, labelled by the other condition."""
        if (batch.hidden["component"] > 1).any():
            raise InputError(
                "some of these prompts are of neither condition, so they have no other one; "
                f"sample them as {' or '.join(self.conditions)}"
            )
        return self.changed(batch, component=1 - batch.hidden["component"])

    @property
    def _scale(self) -> list[float]:
        """The value of `variable` in each component."""
        return [0.0, 1.0]

    def variables(self, batch: Batch) -> dict[str, Float[Tensor, "batch pos size"]]:
        value = torch.tensor(self._scale, dtype=torch.float64)[batch.hidden["component"]]
        at_tokens = value[:, None, None].expand(-1, self.length, 1)
        return {**super().variables(batch), self.variable: at_tokens}


class NoiseMixture(Mixture):
    """Linear regression at a low or a high noise level, or at one of `middle_noise` between them.

    The middle levels are in no condition. Training draws them, and Bayes allows for them.
    """

    name: str = "noise-mixture"
    low_noise: Noise = 0.1
    high_noise: Noise = 0.5
    middle_noise: tuple[Noise, ...] | None = None

    conditions: ClassVar = ("low-noise", "high-noise")
    variable: ClassVar = "noise-level"
    _stored_if_set: ClassVar = ("middle_noise",)

    @field_validator("middle_noise", mode="before")
    @classmethod
    def _read_levels(cls, given: Any) -> Any:
        """On a command line commas part the settings, so colons part the levels."""
        if given in ("", [], ()):
            return None
        return str(given).split(":") if isinstance(given, str | int | float) else given

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low_noise >= self.high_noise:
            raise ValueError(
                f"low_noise {self.low_noise:g} is not below high_noise {self.high_noise:g}; "
                "lower it"
            )
        middle = self.middle_noise or ()
        if any(a >= b for a, b in pairwise([self.low_noise, *middle, self.high_noise])):
            raise ValueError(
                f"middle_noise {':'.join(f'{level:g}' for level in middle)} does not rise from "
                f"above low_noise {self.low_noise:g} to below high_noise {self.high_noise:g}; "
                "change it, or write middle_noise= for none"
            )
        return self

    @property
    def _middle(self) -> dict[str, float]:
        return {f"noise-{level}": level for level in self.middle_noise or ()}

    @property
    def _levels(self) -> dict[str, float]:
        return {"low-noise": self.low_noise, "high-noise": self.high_noise, **self._middle}

    @property
    def _scale(self) -> list[float]:
        span = self.high_noise - self.low_noise
        return [(level - self.low_noise) / span for level in self._levels.values()]

    @property
    def component_names(self) -> tuple[str, ...]:
        return (*self.conditions, *self._middle)

    @property
    def components(self) -> dict[str, LinearRegression | LogisticClassification]:
        shared = self._shared
        return {name: LinearRegression(noise=n, **shared) for name, n in self._levels.items()}

    def bayes(self, x: Tensor, y: Tensor) -> Tensor:
        fits = [posteriors.gaussian(x, y, self.variance, noise) for noise in self._levels.values()]
        return posteriors.averaged(*map(torch.stack, zip(*fits, strict=True)))

    def specialists(self, batch: Batch) -> dict[str, Tensor]:
        return {f"ridge-{name}": part.ideal(batch) for name, part in self.components.items()}


class TaskMixture(Mixture, WithClasses):
    """Linear regression or logistic classification."""

    name: str = "task-mixture"
    noise: Noise = 0.5

    conditions: ClassVar = ("regression", "classification")
    variable: ClassVar = "task-type"

    @property
    def components(self) -> dict[str, LinearRegression | LogisticClassification]:
        return {
            "regression": LinearRegression(noise=self.noise, **self._shared),
            "classification": LogisticClassification(signs=self.signs, **self._shared),
        }

    def bayes(self, x: Tensor, y: Tensor) -> Tensor:
        """One label tells the two apart, since regression never gives exactly a class's."""
        binary = ((y == (-1 if self.signs else 0)) | (y == 1)).double().cumprod(dim=1)
        share = torch.cat([torch.full_like(y[:, :1], 0.5), binary[:, :-1]], dim=1)
        regression, classification = (part.bayes(x, y) for part in self.components.values())
        return (1 - share) * regression + share * classification

    def specialists(self, batch: Batch) -> dict[str, Tensor]:
        regression, classification = self.components.values()
        return {"ridge": regression.ideal(batch), **classification.specialists(batch)}
