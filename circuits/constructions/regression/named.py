"""The constructions of Bai et al. (2023) by name, and the parameters that each takes."""

from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.regression.families import (
    LinearRegression,
    LogisticClassification,
    Noise,
    NoiseMixture,
    SparseRegression,
    TaskMixture,
)
from iclprobe.trained_models.tasks.regression.linear import LinearTask

from ..construction import Catalogue, Construction
from .descent import SQUARED_LOSS, Descent, binary_test, linked, log_loss, validated_ridge

AnyTask = TypeVar("AnyTask", bound=LinearTask)
Penalty = Annotated[float, Field(ge=0, le=1e6)]
"""On the sum of the losses, as for the tasks' reference estimators."""
Steps = Annotated[int, Field(ge=1, le=128)]
Ramps = Annotated[int, Field(ge=2, le=64)]

LOG_LOSS_CURVATURE = 0.25


class _Descent(Construction):
    d: int = Field(5, ge=1, le=128)
    examples: int = Field(21, ge=2)
    steps: Steps = 8

    def task(self, kind: type[AnyTask]) -> AnyTask:
        shared = self.model_dump(include=set(kind.model_fields))
        return kind.parse(shared | {"layout": "encoder"}, "task")

    def safe_rate(self, penalty: float, curvature: float = 1.0, held_out: int = 0) -> float:
        """One over the objective's largest curvature, at the edge of the Marchenko-Pastur law."""
        count = self.examples - 1 - held_out
        return 1 / (curvature * (1 + (self.d / count) ** 0.5) ** 2 + penalty / count)


class _Tunable(_Descent):
    rate: float | None = Field(None, gt=0)
    penalty: Penalty | None = None

    def tuned(self, penalty: float, curvature: float = 1.0, l2: bool = True) -> tuple[float, float]:
        """The rate and the penalty: those that were given, or else a safe one and `penalty`."""
        penalty = penalty if self.penalty is None else self.penalty
        # Inputs have variance 1, so this curvature is the mean over directions, not the largest.
        limit = 2 / (curvature + l2 * penalty / (self.examples - 1))
        if self.rate is not None and self.rate >= limit:
            raise InputError(f"descent diverges at rate {self.rate:g}; keep well under {limit:.3g}")
        return self.rate or self.safe_rate(l2 * penalty, curvature), penalty


class Ridge(_Tunable):
    """Ridge regression, by one gradient step a layer."""

    noise: Noise = 0.5

    @property
    def schedule(self) -> tuple[float, float]:
        return self.tuned(self.task(LinearRegression).penalty)

    def build(self, name: str) -> Model:
        plan = Descent(self.task(LinearRegression))
        w = plan.start
        for _ in range(self.steps):
            w = plan.step("w", w, SQUARED_LOSS, *self.schedule)
        return plan.assemble(plan.apply("prediction", w), name)


class Logistic(_Tunable):
    """Logistic regression, with the loss's derivative as a sum of ReLUs."""

    steps: Steps = 4
    heads: Ramps = 4

    @property
    def schedule(self) -> tuple[float, float]:
        return self.tuned(self.task(LogisticClassification).penalty, LOG_LOSS_CURVATURE)

    def build(self, name: str) -> Model:
        plan = Descent(self.task(LogisticClassification))
        w = plan.start
        for _ in range(self.steps):
            w = plan.step("w", w, log_loss(self.heads), *self.schedule)
        return plan.assemble(plan.sigmoid("probability", plan.apply("prediction", w)), name)


class Lasso(_Tunable):
    """The Lasso, by proximal gradient steps with soft-thresholding in the MLP."""

    d: int = Field(10, ge=1, le=128)
    steps: Steps = 12
    sparsity: int = Field(2, ge=1)
    noise: Noise = 0.1

    @property
    def schedule(self) -> tuple[float, float]:
        objective = self.task(SparseRegression).objective("regression", self.examples - 1)
        return self.tuned(objective.l1, l2=False)

    def build(self, name: str) -> Model:
        plan = Descent(self.task(SparseRegression))
        (rate, penalty), w = self.schedule, plan.start
        for _ in range(self.steps):
            plan.step("w", w, SQUARED_LOSS, rate)
            w = plan.soft_threshold("w", rate * penalty / plan.seen)
        return plan.assemble(plan.apply("prediction", w), name)


def _separated(given: Any) -> Any:
    return given.split("/") if isinstance(given, str) else given


class SelectRidge(_Descent):
    """Runs several ridges, and predicts with the best on validation."""

    low_noise: Noise = 0.1
    high_noise: Noise = 0.5
    validation: int | None = Field(None, ge=1)
    penalties: Annotated[tuple[Penalty, ...], BeforeValidator(_separated)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.held_out >= self.examples - 1:
            raise ValueError(
                f"validating on {self.held_out} of the {self.examples - 1} examples of the context "
                "leaves none to train on; raise examples or lower validation"
            )
        if self.penalties is not None and not (
            2 <= len(set(self.penalties)) == len(self.penalties) <= 8
        ):
            raise ValueError("give 2 to 8 different penalties, like penalties=0.05/1.25")
        return self

    @property
    def held_out(self) -> int:
        return self.validation or max(1, (self.examples - 1) // 4)

    @property
    def schedule(self) -> tuple[float, tuple[float, ...]]:
        """One rate for all, so that the ridges differ in their penalties alone."""
        parts = self.task(NoiseMixture).components.values()
        penalties = self.penalties or tuple(part.penalty for part in parts)
        return self.safe_rate(max(penalties), held_out=self.held_out), penalties

    def build(self, name: str) -> Model:
        plan, (rate, penalties) = Descent(self.task(NoiseMixture)), self.schedule
        return plan.assemble(
            validated_ridge(plan, penalties, rate, self.steps, self.held_out), name
        )


class SelectTask(_Descent):
    """Tests for binary labels, then runs logistic or ridge regression."""

    steps: Steps = 6
    heads: Ramps = 2
    noise: Noise = 0.5

    def build(self, name: str) -> Model:
        ridge = Ridge(d=self.d, examples=self.examples, noise=self.noise).schedule
        logistic = Logistic(d=self.d, examples=self.examples).schedule
        plan = Descent(self.task(TaskMixture))
        binary, w = binary_test(plan), plan.start
        for _ in range(self.steps):
            plan.step("w", w, SQUARED_LOSS, *ridge, off=binary)
            w = plan.step("w", w, log_loss(self.heads), *logistic, off=1 - binary)
        return plan.assemble(linked(plan, plan.apply("prediction", w), binary), name)


CATALOGUE: Catalogue = {
    "ridge": Ridge,
    "logistic": Logistic,
    "lasso": Lasso,
    "select-ridge": SelectRidge,
    "select-task": SelectTask,
}
