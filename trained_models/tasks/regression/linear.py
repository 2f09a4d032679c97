"""What the tasks of Bai et al. 2023 share: Gaussian inputs, a hidden w, and two token layouts."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from jaxtyping import Float, Int
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator
from torch import Tensor

from ...base.errors import require_known
from ...base.seeds import normal
from ..base import Batch, Task
from .estimators import Fit, Objective, averaging, least_squares, ridge


class LinearTask(Task):
    """Each label depends on w . x and one standard normal draw. The last example is the query.

    `interleaved` (Garg et al.) has a token x and then a token [y, 0, ..., 0] for each example, and
    a prediction at every x. `encoder` has one token [x; y] for each, and one prediction, at the
    query, whose y is 0. `hidden` holds `x`, `y`, `w`, the draws `noise`, and `component`, the
    prompt's index in `component_names`.
    """

    d: int = Field(5, ge=1, le=1024)
    examples: int = Field(41, ge=2)
    layout: Literal["interleaved", "encoder"] = "interleaved"
    prior_variance: float | None = Field(None, ge=1e-6, le=1e6)

    ideal_name: ClassVar = "Bayes"
    counterfactuals: ClassVar = {"relabel": "draws a new w and keeps the inputs and the noise"}
    _stored_if_set: ClassVar[tuple[str, ...]] = ()
    """Settings that stay out of a dump while they are None. Dumps name sweeps and seed streams."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        self._refuse_long_prompts("lower examples")
        return self

    @model_serializer(mode="wrap")
    def _dump(self, usual: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unset = [key for key in self._stored_if_set if getattr(self, key) is None]
        return {key: value for key, value in usual(self).items() if key not in unset}

    @property
    def component_names(self) -> tuple[str, ...]:
        """The conditions, and then any kinds of prompt that are drawn only without a condition."""
        return self.conditions

    @property
    def variance(self) -> float:
        """Of each weight that is not 0. By default, what gives w . x a variance of 1."""
        return self.prior_variance or 1 / self.d

    @property
    def period(self) -> int:
        """Tokens in an example."""
        return 2 if self.layout == "interleaved" else 1

    @property
    def length(self) -> int:
        return self.examples * self.period

    @property
    def channels(self) -> int:
        return self.d if self.layout == "interleaved" else self.d + 1

    @property
    def predicted(self) -> range:
        """The examples that have a prediction. Each one's index is the number of those it sees."""
        return range(0 if self.layout == "interleaved" else self.examples - 1, self.examples)

    @property
    def readout_positions(self) -> tuple[int, ...]:
        return tuple(example * self.period for example in self.predicted)

    @property
    def regions(self) -> tuple[str, ...]:  # type: ignore[override]
        if self.layout == "encoder":
            return ("context", "query")
        return ("context-inputs", "context-labels", "query")

    def token_names(self) -> list[str]:
        if self.layout == "encoder":
            return [*(f"xy{i}" for i in range(self.examples - 1)), f"x{self.examples - 1}"]
        return [f"{kind}{example}" for example in range(self.examples) for kind in "xy"]

    @abstractmethod
    def labels(
        self,
        signal: Float[Tensor, "batch example"],
        noise: Float[Tensor, "batch example"],
        component: Int[Tensor, " batch"],
    ) -> Float[Tensor, "batch example"]:
        """The labels for `signal` = w . x."""

    @abstractmethod
    def bayes(
        self, x: Float[Tensor, "batch example coordinate"], y: Float[Tensor, "batch example"]
    ) -> Float[Tensor, "batch example"]:
        """The mean of each label, given its input and the examples before it."""

    @abstractmethod
    def objective(self, condition: str, seen: int) -> Objective:
        """What a statistician who knew the condition would minimise on `seen` examples."""

    def draw_weights(
        self, prompts: int, generator: torch.Generator
    ) -> Float[Tensor, "batch coordinate"]:
        return self.variance**0.5 * normal(generator, prompts, self.d).double()

    def sample(
        self, prompts: int, generator: torch.Generator, condition: str | None = None
    ) -> Batch:
        names = self.component_names if condition is None else self.chosen_conditions(condition)
        choices = torch.tensor([*map(self.component_names.index, names)])
        x = normal(generator, prompts, self.examples, self.d)
        w = self.draw_weights(prompts, generator)
        noise = normal(generator, prompts, self.examples)
        chosen = torch.randint(len(choices), (prompts,), generator=generator)
        return self.batch(x, w, noise, choices[chosen])

    def sample_stage(self, prompts: int, generator: torch.Generator, stage: int) -> Batch:
        """Only the first `stage` + 2 coordinates of x are live, and the rest are 0."""
        batch = self.sample(prompts, generator)
        return self.changed(batch, x=batch.hidden["x"] * (torch.arange(self.d) < stage + 2))

    def stage_ideal(self, batch: Batch, stage: int) -> Float[Tensor, "batch example"]:
        """The usual one: a stage changes only the inputs, on which it is conditioned."""
        return self.ideal(batch)

    def batch(
        self,
        x: Float[Tensor, "batch example coordinate"],
        w: Float[Tensor, "batch coordinate"],
        noise: Float[Tensor, "batch example"],
        component: Int[Tensor, " batch"],
    ) -> Batch:
        """The prompts with these hidden variables."""
        x, w, noise = x.double(), w.double(), noise.double()
        y = self.labels((x * w[:, None]).sum(dim=-1), noise, component)
        position = torch.arange(self.length)
        example, slot = position // self.period, position % self.period
        inputs, context = slot == 0, example < self.examples - 1
        labels = slot == 1 if self.layout == "interleaved" else context
        masks = {
            "inputs": inputs,
            "labels": labels,
            "prediction": inputs & (example >= self.predicted.start),
            "context": context,
            "context-inputs": inputs & context,
            "context-labels": labels & context,
            "query": inputs & ~context,
        }
        return Batch(
            values=self.tokens(x, y),
            targets=y[:, self.predicted.start :],
            example_of=example.expand(len(x), -1),
            masks={name: mask.expand(len(x), -1) for name, mask in masks.items()},
            hidden={"x": x, "y": y, "w": w, "noise": noise, "component": component},
        )

    def changed(self, batch: Batch, **hidden: Tensor) -> Batch:
        """The same prompts with another `x`, `w`, `noise` or `component`, and labelled anew."""
        kept = {name: batch.hidden[name] for name in ("x", "w", "noise", "component")}
        for name in hidden:
            require_known("hidden variable", name, kept)
        return self.batch(**(kept | hidden))

    def tokens(
        self, x: Float[Tensor, "batch example coordinate"], y: Float[Tensor, "batch example"]
    ) -> Float[Tensor, "batch pos channel"]:
        values = x.new_zeros(len(x), self.length, self.channels)
        if self.layout == "interleaved":
            values[:, 0::2], values[:, 1::2, 0] = x, y
        else:
            values[..., :-1], values[:, :-1, -1] = x, y[:, :-1]
        return values

    def counterfactual(self, batch: Batch, name: str, generator: torch.Generator) -> Batch:
        require_known("counterfactual", name, self.counterfactuals)
        return self.changed(batch, w=self.draw_weights(len(batch), generator))

    def join(self, context: Batch, query: Batch) -> Batch:
        joined = {
            name: torch.cat([context.hidden[name][:, :-1], query.hidden[name][:, -1:]], dim=1)
            for name in ("x", "noise")
        }
        return self.changed(context, **joined)

    def variables(self, batch: Batch) -> dict[str, Float[Tensor, "batch pos size"]]:
        return {"w": batch.hidden["w"][:, None].expand(-1, self.length, -1)}

    def ideal(self, batch: Batch) -> Float[Tensor, "batch example"]:
        return self.bayes(batch.hidden["x"], batch.hidden["y"])[:, self.predicted.start :]

    def context_free(self, batch: Batch) -> Float[Tensor, "batch example"]:
        # Every prior here is symmetric in w, so the answer is the same for all inputs.
        first = self.bayes(batch.hidden["x"][:1, :1], batch.hidden["y"][:1, :1])
        return first.expand_as(batch.targets).clone()

    def fitted(self, batch: Batch, fit: Fit) -> Float[Tensor, "batch example"]:
        """w . x at each prediction, for the w that `fit` gives on the examples before it."""
        x, y = batch.hidden["x"], batch.hidden["y"]
        each = [(fit(x[:, :n], y[:, :n]) * x[:, n]).sum(dim=-1) for n in self.predicted]
        return torch.stack(each, dim=1)

    def specialist(self, batch: Batch, condition: str) -> Float[Tensor, "batch example"]:
        """The predictions of the minimiser of that condition's objective."""
        signal = self.fitted(
            batch, lambda x, y: self.objective(condition, len(y.T)).minimiser(x, y)
        )
        return self.objective(condition, 0).link(signal)

    def estimators(
        self, batch: Batch, penalties: Sequence[float] = ()
    ) -> dict[str, Float[Tensor, "batch example"]]:
        """The predictions of the reference estimators, and of `ridge-P` for each penalty P."""
        fits: dict[str, Fit] = {
            "least-squares": least_squares,
            "averaging": averaging,
            **{f"ridge-{p:g}": partial(ridge, penalty=p) for p in penalties},
        }
        general = {name: self.fitted(batch, fit) for name, fit in fits.items()}
        return {"bayes": self.ideal(batch), **self.specialists(batch), **general}

    def specialists(self, batch: Batch) -> Mapping[str, Tensor]:
        """The predictions of the estimators that are meant for this task."""
        return {}
