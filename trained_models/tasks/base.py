"""What every task provides, and the batch of prompts that it samples."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..base.errors import InputError, require_known
from ..base.settings import Settings

MAX_TOKENS = 2048


@dataclass(frozen=True)
class Batch:
    """Prompts as numbers, on the CPU. Each model turns `values` into its own features."""

    values: Float[Tensor, "batch pos channel"]
    targets: Float[Tensor, "batch example"]
    example_of: Int[Tensor, "batch pos"]
    masks: Mapping[str, Bool[Tensor, "batch pos"]]
    hidden: Mapping[str, Tensor]
    padding: Bool[Tensor, "batch pos"] | None = field(default=None, kw_only=True)
    """For a file of prompts alone: the cells that fill up one which is shorter than the others."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, prompts: slice | Tensor) -> "Batch":
        return self._map(lambda tensor: tensor[prompts])

    def mask(self, name: str) -> Bool[Tensor, "batch pos"]:
        require_known("token set", name, self.masks)
        return self.masks[name]

    def copied(self) -> "Batch":
        return self._map(Tensor.clone)

    def rolled(self) -> "Batch":
        """Each prompt replaced by its neighbour, which is an independent prompt."""
        return self._map(lambda tensor: tensor.roll(1, dims=0))

    def chunks(self, size: int) -> Iterator["Batch"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    @staticmethod
    def joined(batches: Sequence["Batch"]) -> "Batch":
        return batches[0]._map(lambda *parts: torch.cat(parts), *batches[1:])

    def _map(self, change: Callable[..., Tensor], *others: "Batch") -> "Batch":
        every = (self, *others)
        return Batch(
            change(*(own.values for own in every)),
            change(*(own.targets for own in every)),
            change(*(own.example_of for own in every)),
            {name: change(*(own.masks[name] for own in every)) for name in self.masks},
            {name: change(*(own.hidden[name] for own in every)) for name in self.hidden},
            padding=None if self.padding is None else change(*(own.padding for own in every)),
        )


class Task(Settings):
    """A family of prompts, with its ideal predictor and its counterfactuals.

    A prompt holds one prediction for each example. Causal tests measure the last one: its
    example is the *query*, and the examples before it are the *context*.
    """

    name: str

    conditions: ClassVar[tuple[str, ...]]
    """The kinds of prompt on which a model is probed."""
    counterfactuals: ClassVar[Mapping[str, str]]
    """Each counterfactual's name, and a phrase that says what it does."""
    regions: ClassVar[tuple[str, ...]]
    """The token sets by which patching maps are drawn."""
    group_name: ClassVar[str] = "group"
    """What `groups` splits prompts by."""
    ideal_name: ClassVar[str] = "the ideal predictor"
    """What reports call `ideal`, as in "far from Bayes"."""
    ideal_has_a_size: ClassVar[bool] = True
    """False where it only says which answer is right, as no logit difference is the ideal one."""
    readout_note: ClassVar[str] = ""
    """For the report: what the prediction is, where it is not simply the model's output."""
    loss_name: ClassVar[str] = "loss"
    """What reports call the loss by example, where it is not that of the `loss` method."""
    eponyms: ClassVar[tuple[str, ...]] = ()
    """The conditions that are named after a person, and so keep their capital in a sentence."""
    former_settings: ClassVar[Mapping[str, Any]] = {}
    """A stored model that lacks one of these settings was made with this value."""

    @property
    @abstractmethod
    def length(self) -> int:
        """Tokens in a prompt."""

    @property
    def channels(self) -> int:
        """Numbers in a token."""
        return 1

    @property
    def has_scalar_tokens(self) -> bool:
        """Whether a token is one number, against which attention can be plotted."""
        return self.channels == 1

    @property
    def outputs(self) -> int:
        """How many of a model's outputs `readout` needs."""
        return 1

    @property
    @abstractmethod
    def readout_positions(self) -> tuple[int, ...]:
        """Where each example's prediction is read."""

    @property
    def training_conditions(self) -> tuple[str, ...]:
        """The conditions that `sample` draws from when given none."""
        return self.conditions

    def chosen_conditions(self, condition: str | None) -> tuple[str, ...]:
        """The one named, or all of them."""
        if condition is None:
            return self.conditions
        require_known("condition", condition, self.conditions)
        return (condition,)

    def _refuse_long_prompts(self, remedy: str, limit: int = MAX_TOKENS) -> None:
        if self.length > limit:
            raise ValueError(
                f"a prompt of {self.length:,} tokens is past the limit of {limit:,}; {remedy}"
            )

    @abstractmethod
    def sample(
        self, prompts: int, generator: torch.Generator, condition: str | None = None
    ) -> Batch:
        """Independent prompts under `condition`, or from the training distribution."""

    def kept_apart(self, is_for_testing: bool) -> Self:
        """The task to choose on, or to test on. One with few prompts gives each a half of them."""
        return self

    def for_ablation(self, batch: Batch, drawn: Batch) -> Batch:
        """Prompts that say nothing of the batch's answers: by default, the unrelated `drawn`."""
        return drawn

    def sample_stage(self, prompts: int, generator: torch.Generator, stage: int) -> Batch:
        """Training prompts at a stage of the curriculum, counted from 0."""
        return self.sample(prompts, generator)

    def stage_ideal(self, batch: Batch, stage: int) -> Float[Tensor, "batch example"]:
        """The best prediction for one who knows that the prompts are of that stage."""
        return self.ideal(batch)

    @property
    def has_squared_loss(self) -> bool:
        """Whether training minimises the squared error of the first output."""
        methods = ("readout", "read_predictions", "loss", "training_loss")
        return all(author(self, method) is Task for method in methods)

    @abstractmethod
    def counterfactual(self, batch: Batch, name: str, generator: torch.Generator) -> Batch:
        """A partner for each prompt that differs in one respect."""

    @abstractmethod
    def ideal(self, batch: Batch) -> Float[Tensor, "batch example"]:
        """The best prediction at each example, given only what comes before it."""

    @abstractmethod
    def context_free(self, batch: Batch) -> Float[Tensor, "batch example"]:
        """The best prediction that ignores the other examples."""

    @abstractmethod
    def token_names(self) -> list[str]:
        """A short label for each position."""

    def estimators(self, batch: Batch) -> Mapping[str, Float[Tensor, "batch example"]]:
        """Other predictors by name, against which `Model.against` can measure effects."""
        return {}

    def groups(self, batch: Batch) -> dict[str, Bool[Tensor, " batch"]]:
        """Prompts split by a hidden variable, to show a division of labour among heads."""
        return {}

    def join(self, context: Batch, query: Batch) -> Batch:
        """Prompts with the context and hypothesis of one batch, and the other's query inputs."""
        raise InputError(f"task {self.name!r} has no interchange test; give it a `join` method")

    @property
    def can_join(self) -> bool:
        return type(self).join is not Task.join

    def variables(self, batch: Batch) -> dict[str, Float[Tensor, "batch pos size"]]:
        """The hidden variables that linear probes look for, as they stand at each token."""
        return {}

    @property
    def has_additive_labels(self) -> bool:
        """Whether a label is a sum of earlier tokens, so that `additive_codes` has a meaning."""
        return False

    def additive_codes(self, batch: Batch, codes: Float[Tensor, "batch pos code"]) -> Tensor:
        """The inputs' codes and, in features of their own, their sum at each label."""
        raise NotImplementedError

    def readout(self, outputs: Float[Tensor, "*batch output"]) -> Float[Tensor, " *batch"]:
        """The scalar prediction in a model's outputs at one position."""
        return outputs[..., 0]

    def read_predictions(
        self, outputs: Float[Tensor, "*stack batch read output"], batch: Batch
    ) -> Float[Tensor, "*stack batch read"]:
        """The last `read` predictions. Override it where they depend on the prompt too."""
        return self.readout(outputs)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return (predictions - targets) ** 2

    def training_loss(
        self, outputs: Float[Tensor, "batch example output"], batch: Batch
    ) -> Float[Tensor, "batch example"]:
        """What training minimises the mean of. By default, the `loss` of the predictions."""
        return self.loss(self.read_predictions(outputs, batch), batch.targets.to(outputs))


def author(task: Task, method: str) -> type[Task]:
    """The class whose `method` the task runs."""
    return next(kind for kind in type(task).__mro__ if method in vars(kind))


def versions(task: Task, method: str) -> list[Callable[..., Any]]:
    """The `method` that the task runs, and then those that it overrides."""
    found = (vars(kind)[method] for kind in type(task).__mro__ if method in vars(kind))
    return [own for own in found if not getattr(own, "__isabstractmethod__", False)]


def is_changed_since(task: Task, method: str, dependent: str) -> bool:
    """Whether a class has overridden `method`, and inherits the `dependent` one."""
    return not issubclass(author(task, dependent), author(task, method))
