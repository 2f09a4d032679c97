"""The `config.yaml` that the training code of Garg et al. or of Bai et al. writes for a run."""

import re
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import BaseModel, Field, ValidationError, model_validator

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.settings import Settings, describe_fault, read_text

CONFIG = "config.yaml"

_LAYOUTS = {"gpt2": "interleaved", "EncoderTF": "encoder"}
"""How each family of models lays its examples out in tokens."""
_MAX_ALIASES = 20


class Backbone(Settings):
    family: str
    n_dims: int = Field(ge=1)
    n_positions: int = Field(ge=1)
    n_embd: int = Field(ge=1)
    n_layer: int = Field(ge=1, le=256)
    n_head: int = Field(ge=1)
    # Bai et al. write these two for a GPT-2 as well, which does not read them.
    encoder_activation: Literal["relu", "softmax"] = "relu"
    normalize_attn: bool = True

    @property
    def layout(self) -> str:
        return _LAYOUTS[self.family]


class _Ramp(BaseModel):
    start: int
    end: int
    inc: int
    interval: int = Field(ge=1)

    def at(self, step: int) -> int:
        return min(self.end, self.start + self.inc * (step // self.interval))


class _Curriculum(BaseModel):
    dims: _Ramp
    points: _Ramp


class Entry(Settings):
    """One of the tasks that a run was trained on."""

    name: str
    kwargs: dict[str, Any] | None = None


class _Training(BaseModel):
    task: str | None = None
    task_kwargs: dict[str, Any] | None = None
    tasks: list[Entry] = []
    data: str
    data_kwargs: dict[str, Any] | None = None
    curriculum: _Curriculum
    num_tasks: int | None = None
    num_training_examples: int | None = None
    lasso_guided_opt: bool = False

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        if bool(self.task) == bool(self.tasks):
            found = "both task and tasks are" if self.task else "neither task nor tasks is"
            raise ValueError(f"{found} set; keep the one that the run was trained with")
        return self

    @property
    def entries(self) -> list[Entry]:
        return [Entry(name=self.task, kwargs=self.task_kwargs)] if self.task else self.tasks


class Run(BaseModel):
    """The parts of `config.yaml` that bear on what the model computes."""

    model: Backbone
    training: _Training

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            raise InputError(f"{path} is missing, and only it tells the heads; copy the whole run")
        stored = _read_yaml(path)
        try:
            run = cls.model_validate(stored)
        except ValidationError as error:
            fault = describe_fault(error)
            # A run's own config keeps `inherit` too, but has every value written out.
            if error.errors()[0]["type"] == "missing" and "inherit" in stored:
                fault += f", or use the {CONFIG} that training wrote: inherit is not followed"
            raise InputError(f"{path}: {fault}") from None
        if run.model.family not in _LAYOUTS:
            raise InputError(
                f"{path}: the family {run.model.family!r} cannot be imported; "
                f"{' and '.join(_LAYOUTS)} can"
            )
        if run.model.family == "gpt2" and run.model.n_embd % run.model.n_head:
            raise InputError(f"{path}: n_head does not divide n_embd; use the run's own config")
        return run

    @property
    def is_gargs(self) -> bool:
        """Garg et al. have one task and no encoder. Bai et al. have a list of tasks."""
        return bool(self.training.task) and self.model.family == "gpt2"


class _Loader(yaml.SafeLoader):
    """Refuses a key that is set twice, where YAML would keep the last without a word."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value!r} is set twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> Any:
    # The runs' config objects are Munches, which some releases tag as such. They are plain tables.
    text = re.sub(r"!munch(\.Munch)?\b", "", read_text(path))
    try:
        # Each alias can double the size of what is read.
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > _MAX_ALIASES:
            raise InputError(f"{path} has over {_MAX_ALIASES} aliases; write their values out")
        return yaml.load(text, _Loader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        where = f" at line {mark.line + 1}" if mark else ""
        raise InputError(f"{path} is not plain YAML{where}: {problem[:200]}") from None
