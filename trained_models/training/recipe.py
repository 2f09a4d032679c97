"""A training recipe: the TOML file that `iclprobe train` takes."""

from collections.abc import Callable, Mapping
from math import cos, pi
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
import torch
from pydantic import (
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from torch import Tensor

from ..base.devices import Precision
from ..base.errors import InputError
from ..base.memory import require_memory
from ..base.seeds import stream
from ..base.settings import Settings, read_toml
from ..network.architecture import Architecture, Attention
from ..network.config import Config
from ..network.encodings import Encoding, Raw
from ..tasks import Batch, NamedTask, as_trained, continuing, prompt_bytes
from ..tasks.base import is_changed_since, versions

CURVE_PROMPTS = 256
_MAX_KEPT, _CHUNK_BYTES, _GPU_CHUNK_BYTES = 200_000_000, 2**28, 2**32
_COUNT = TypeAdapter(PositiveInt)
_BETAS = {"soap": (0.95, 0.99), "adam": (0.9, 0.999)}

Initialisation = Literal["torch", "uniform"]


class Schedule(Settings):
    steps: int = Field(8000, ge=1, le=100_000_000)
    batch_size: int = Field(64, ge=1, le=65_536)
    prompts: int = Field(0, ge=0, le=1_000_000)
    targets: Literal["labels", "ideal"] = "labels"
    initialisation: Initialisation = "torch"
    optimizer: Literal["soap", "adam"] = "soap"
    beta1: float | None = Field(None, ge=0, lt=1)
    beta2: float | None = Field(None, ge=0, lt=1)
    epsilon: float = Field(1e-8, ge=1e-30)
    learning_rate: float = Field(5e-3, gt=0, le=1e3)
    warmup_steps: int = Field(100, ge=0)
    decay_fraction: float = Field(0.4, ge=0, le=1)
    decay: Literal["linear", "cosine"] = "linear"
    clip: float = Field(1.0, ge=0)
    curriculum_steps: int = Field(400, ge=0)
    factored_positions: bool = True
    evaluate_every: int = Field(250, ge=1)
    snapshot_every: int = Field(0, ge=0)
    threads: int = Field(1, ge=1, le=1024)
    precision: Precision = "float32"
    sampling: Literal["cpu", "device"] = "cpu"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.prompts and self.curriculum_steps:
            raise ValueError("a fixed set of prompts has no curriculum; set curriculum_steps = 0")
        if self.prompts and self.sampling == "device":
            raise ValueError('a fixed set of prompts is drawn on the CPU; drop sampling = "device"')
        return self

    @property
    def betas(self) -> tuple[float, float]:
        pairs = zip((self.beta1, self.beta2), _BETAS[self.optimizer], strict=True)
        first, second = (usual if own is None else own for own, usual in pairs)
        return first, second

    def rate(self, step: int) -> float:
        """Linear warm-up, constant, then decay."""
        warmup = (step + 1) / max(self.warmup_steps, 1)
        left = min(1.0, (self.steps - step) / max(self.decay_fraction * self.steps, 1))
        decay = left if self.decay == "linear" else (1 - cos(pi * left)) / 2
        return self.learning_rate * min(warmup, decay)


class Recipe(Settings):
    seed: int = Field(0, ge=0)
    attention: Attention = "softmax"
    task: NamedTask
    encoding: Encoding = Raw()
    model: Architecture
    training: Schedule = Schedule()

    @field_validator("model", mode="before")
    @classmethod
    def _fill_in_what_follows(cls, model: Any, info: ValidationInfo) -> Any:
        if not isinstance(model, Mapping) or {"task", "encoding"} - info.data.keys():
            return model
        task, encoding = info.data["task"], info.data["encoding"]
        defaults = {"n_heads": 1, "act_fn": "gelu", "n_ctx": task.length}
        defaults |= {"d_vocab": encoding.features(task), "d_vocab_out": task.outputs}
        filled = {**defaults, **model}
        if "d_head" not in filled:
            try:
                width, heads = map(
                    _COUNT.validate_python, (filled.get("d_model"), filled["n_heads"])
                )
            except ValidationError:
                return filled  # `Architecture` names the fault.
            if width % heads:
                raise ValueError(
                    f"d_model {width} does not divide among {heads} heads; change one, "
                    "or set d_head"
                )
            filled["d_head"] = width // heads
        return filled

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.config().sees_answers:
            raise ValueError(
                "a bidirectional model would read the labels that it is to predict; "
                'set model.attention_dir = "causal"'
            )
        if (numbers := self.training.prompts * self.task.length * self.task.channels) > _MAX_KEPT:
            raise ValueError(
                f"the training set would hold {numbers:,} numbers, past the limit of "
                f"{_MAX_KEPT:,}; lower training.prompts"
            )
        if self.training.targets == "ideal" and not self.task.has_squared_loss:
            raise ValueError(
                f"{self.task.name} has a loss or read-out of its own, for which the ideal "
                'prediction may be no stand-in for the label; drop targets = "ideal"'
            )
        if self.training.sampling == "device" and not self.task.has_squared_loss:
            raise ValueError(
                f"{self.task.name} has a loss or read-out of its own, which takes prompts on the "
                'CPU; drop sampling = "device"'
            )
        is_staged = self.training.targets == "ideal" and self.training.curriculum_steps
        if is_staged and is_changed_since(self.task, "sample_stage", "stage_ideal"):
            raise ValueError(
                f"{self.task.name} has a curriculum but no stage_ideal, so its early targets "
                "would be wrong; set training.curriculum_steps = 0"
            )
        return self

    def config(self, training: dict[str, Any] | None = None) -> Config:
        own = {name: getattr(self, name) for name in ("task", "model", "encoding", "attention")}
        return Config(format=1, training=training, **own)

    def chunk_size(self, on_cpu: bool) -> int:
        """A larger batch is run in parts, whose gradients are summed."""
        return max(1, (_CHUNK_BYTES if on_cpu else _GPU_CHUNK_BYTES) // self._activation_bytes)

    @property
    def _activation_bytes(self) -> int:
        return 4 * self.model.activations(self.task.length, for_gradients=True)

    def require_memory(self, on_cpu: bool) -> None:
        """Each weight has a gradient and two moments, and under SOAP its bases and their like."""
        schedule = self.training
        each, remedy = prompt_bytes(self.task), "lower training.batch_size or training.prompts"
        require_memory(2 * CURVE_PROMPTS * each, "the curve's prompts", "use a smaller task")
        drawn = 3 * schedule.batch_size + schedule.prompts
        require_memory(drawn * each, "the training prompts", remedy)
        if on_cpu:
            state = 4 * self.model.parameters * (12 if schedule.optimizer == "soap" else 4)
            require_memory(state + self._activation_bytes, "training", "use a smaller model")

    def training_set(self) -> Batch | None:
        """The prompts from which every batch is drawn, unless each step has fresh ones."""
        if not self.training.prompts:
            return None
        return self.task.sample(self.training.prompts, stream(self.seed, "training-set"))

    def ends_in_curriculum(self) -> bool:
        """Whether the last step's prompts are still easier than the task's."""
        if not (period := self.training.curriculum_steps):
            return False
        last = self.task.sample_stage(8, stream(0), (self.training.steps - 1) // period)
        return not torch.equal(last.values, self.task.sample(8, stream(0)).values)

    def require_reachable(self) -> None:
        """A subclass may change the task, and inherit a curriculum that ends in its parent's."""
        task, schedule = self.task, self.training
        if not schedule.curriculum_steps or schedule.prompts:
            return
        stage = (schedule.steps - 1) // schedule.curriculum_steps
        last = task.sample_stage(8, stream(0), stage)

        def draws_it(sample: Callable[..., Batch]) -> bool:
            own = sample(task, 8, stream(0))
            return last.values.equal(own.values) and last.targets.equal(own.targets)

        def answers_it(ideal: Callable[..., Tensor]) -> bool:
            return task.stage_ideal(last, stage).allclose(ideal(task, last))

        def strays(method: str, staged: str, fits: Callable[[Any], bool]) -> bool:
            own, *parents = versions(task, method)
            is_inherited = is_changed_since(task, method, staged)
            return is_inherited and not fits(own) and any(map(fits, parents))

        if strays("sample", "sample_stage", draws_it) or (
            schedule.targets == "ideal" and strays("ideal", "stage_ideal", answers_it)
        ):
            raise InputError(
                f"{task.name} inherits a curriculum that ignores its own sample or ideal; set "
                "training.curriculum_steps = 0, or override sample_stage and stage_ideal too"
            )

    def difference(self, stored: Any) -> str | None:
        """The first setting in which a stored recipe differs, as "key = stored, not own"."""
        begun = self.parse(as_trained(stored), "its recipe")
        then, now = (
            pd.json_normalize(recipe.model_dump()).to_dict("records")[0]
            for recipe in (begun, self._continuing(begun))
        )
        differ = (key for key in now | then if then.get(key) != now.get(key))
        return next((f"{key} = {then.get(key)}, not {now.get(key)}" for key in differ), None)

    def as_begun(self, stored: Any) -> Self:
        """A run goes on under its task's former settings, unless this recipe gives others."""
        return self._continuing(self.parse(as_trained(stored), "its recipe"))

    def _continuing(self, begun: Self) -> Self:
        return self.model_copy(update={"task": continuing(self.task, begun.task)})

    def replacing(self, seed: int | None = None, steps: int | None = None) -> Self:
        data: dict[str, Any] = self.model_dump() | {"task": self.task}
        data["seed"] = self.seed if seed is None else seed
        data["training"]["steps"] = self.training.steps if steps is None else steps
        return self.parse(data, "options")


def read_recipe(path: Path) -> Recipe:
    return Recipe.parse(read_toml(path), str(path))
