"""Run folders in the layout of Garg et al. (2022): `config.yaml`, and a GPT-2 between two maps."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.settings import Settings, describe_fault, read_text
from iclprobe.trained_models.loading.importing import Importer
from iclprobe.trained_models.loading.tensor_files import widened
from iclprobe.trained_models.tasks import Task
from iclprobe.trained_models.tasks.specs import as_task

CONFIG, STATE, READ_IN = "config.yaml", "state.pt", "_read_in.weight"

_MAX_ALIASES = 20
_UNUSED = re.compile(r"_backbone\.(wte\.weight|h\.\d+\.attn\.(masked_)?bias)")
"""The token table, which `inputs_embeds` bypasses, and the masks that older releases saved."""
_TASKS: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "linear_regression": ("linear-regression", {}),
    "noisy_linear_regression": ("linear-regression", {"noise_std": 0, "renormalize_ys": False}),
    "sparse_linear_regression": ("sparse-regression", {"sparsity": 3}),
}
"""Our name for each task, and its arguments beside `scale`, with their defaults."""


class _Backbone(Settings):
    family: str
    n_dims: int = Field(ge=1)
    n_positions: int = Field(ge=1)
    n_embd: int = Field(ge=1)
    n_layer: int = Field(ge=1, le=256)
    n_head: int = Field(ge=1)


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


class _Training(BaseModel):
    task: str
    task_kwargs: dict[str, Any] | None = None
    data: str
    data_kwargs: dict[str, Any] | None = None
    curriculum: _Curriculum
    num_tasks: int | None = None
    num_training_examples: int | None = None


class GargRun(BaseModel):
    """The parts of `config.yaml` that bear on what the model computes."""

    model: _Backbone
    training: _Training

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            raise InputError(f"{path} is missing, and only it tells the heads; copy the whole run")
        try:
            run = cls.model_validate(_read_yaml(path))
        except ValidationError as error:
            raise InputError(f"{path}: {describe_fault(error)}") from None
        if run.model.family != "gpt2":
            raise InputError(
                f"{path}: the family {run.model.family!r} cannot be imported; gpt2 can"
            )
        if run.model.n_embd % run.model.n_head:
            raise InputError(f"{path}: n_head does not divide n_embd; use the run's own config")
        return run

    def chosen_task(self, wanted: Task | str | None) -> Task:
        """The run's own task, or `wanted`, which may change some of its settings."""
        try:
            own = self._task()
        except InputError as error:
            if wanted is None:
                raise InputError(
                    f"{CONFIG}: {error}; say what to probe it on with --task"
                ) from None
            return as_task(wanted)
        return own if wanted is None else as_task(wanted, own)

    def _task(self) -> Task:
        training, d = self.training, self.model.n_dims
        if training.task not in _TASKS:
            raise InputError(f"the task {training.task!r} is not built in")
        if training.data != "gaussian" or training.data_kwargs:
            raise InputError(f"the data {training.data!r} are not plain Gaussian")
        if (live := training.curriculum.dims.end) != d:
            raise InputError(f"the curriculum ends at {live} of the {d} dimensions")
        name, defaults = _TASKS[training.task]
        arguments = {"scale": 1, **defaults}
        for key, value in (training.task_kwargs or {}).items():
            if key not in arguments or (key == "renormalize_ys" and value):
                raise InputError(f"the task's argument {key!r} is not built in")
            arguments[key] = value
        try:
            variance = float(arguments["scale"]) ** 2
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"the task's scale is {arguments['scale']!r:.60}") from None
        settings = {
            "d": d,
            "examples": training.curriculum.points.end,
            "prior_variance": variance,
            "noise": arguments.get("noise_std", 0),
            **{key: arguments[key] for key in arguments.keys() & {"sparsity"}},
        }
        return as_task(",".join([name, *(f"{key}={value}" for key, value in settings.items())]))

    def notes(self, path: Path, step: object) -> list[str]:
        """Where the model came from, and how its training differs from the task as probed."""
        if numbered := _step_of(path):
            step = numbered
        at = f", at step {step:,}" if isinstance(step, int) else ""
        found = [f"Imported from {path.name} of a run of Garg et al.'s {self.training.task}{at}."]
        dims, points = self.training.curriculum.dims, self.training.curriculum.points
        if isinstance(step, int) and (dims.at(step), points.at(step)) != (dims.end, points.end):
            found.append(
                f"Its curriculum had reached only {dims.at(step)} of {dims.end} dimensions and "
                f"{points.at(step)} of {points.end} examples."
            )
        if self.training.num_tasks or self.training.num_training_examples:
            found.append("It was trained on a fixed pool, and is probed on fresh draws.")
        return found

    def as_hooked_transformer(self, tensors: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
        """The same function under `HookedTransformer`'s names. The read-in's bias joins `W_pos`."""
        sizes = self.model
        width, heads, left = sizes.n_embd, sizes.n_head, dict(tensors)

        def take(name: str, *shape: int) -> Tensor:
            if name not in left or left[name].shape != shape:
                got = f"has shape {tuple(left[name].shape)}" if name in left else "is missing"
                raise InputError(
                    f"{path}: {name} {got}, and {CONFIG} implies {shape}; use the run's own config"
                )
            return widened(left.pop(name))

        def pair(name: str, *shape: int) -> tuple[Tensor, Tensor]:
            return take(f"{name}.weight", *shape), take(f"{name}.bias", shape[-1])

        positions = take("_backbone.wpe.weight", 2 * sizes.n_positions, width)
        weights = {
            "embed.W_E": take(READ_IN, width, sizes.n_dims).T,
            "pos_embed.W_pos": positions + take("_read_in.bias", width),
            "unembed.W_U": take("_read_out.weight", 1, width).T,
            "unembed.b_U": take("_read_out.bias", 1),
        }
        weights["ln_final.w"], weights["ln_final.b"] = pair("_backbone.ln_f", width)
        for layer in range(sizes.n_layer):
            theirs, own = f"_backbone.h.{layer}", {}
            own["ln1.w"], own["ln1.b"] = pair(f"{theirs}.ln_1", width)
            own["ln2.w"], own["ln2.b"] = pair(f"{theirs}.ln_2", width)
            own["mlp.W_in"], own["mlp.b_in"] = pair(f"{theirs}.mlp.c_fc", width, 4 * width)
            own["mlp.W_out"], own["mlp.b_out"] = pair(f"{theirs}.mlp.c_proj", 4 * width, width)
            W_O, own["attn.b_O"] = pair(f"{theirs}.attn.c_proj", width, width)
            own["attn.W_O"] = W_O.view(heads, -1, width)
            W_QKV, b_QKV = pair(f"{theirs}.attn.c_attn", width, 3 * width)
            for index, part in enumerate("QKV"):
                own[f"attn.W_{part}"] = W_QKV.view(width, 3, heads, -1)[:, index].transpose(0, 1)
                own[f"attn.b_{part}"] = b_QKV.view(3, heads, -1)[index]
            weights |= {f"blocks.{layer}.{name}": weight for name, weight in own.items()}
        if extra := [name for name in left if not _UNUSED.fullmatch(name)]:
            raise InputError(
                f"{path} has {extra[0]!r}, for which {CONFIG} has no place; "
                "use the run's own config"
            )
        return weights


def weights_in(folder: Path) -> Path:
    """`state.pt`, which is the latest, or else the last of the kept `model_N.pt`."""
    if (folder / STATE).is_file():
        return folder / STATE
    if kept := [path for path in folder.glob("model_*.pt") if _step_of(path) is not None]:
        return max(kept, key=lambda path: _step_of(path) or 0)
    if runs := sorted(folder.glob(f"*/{CONFIG}")):
        raise InputError(
            f"{folder} is a folder of runs; give one of them, such as {runs[0].parent}"
        )
    raise InputError(
        f"{folder} has no {STATE} or model_N.pt; give a run's folder, or a state dict's file"
    )


def _step_of(path: Path) -> int | None:
    found = re.fullmatch(r"model_([0-9]+)\.pt", path.name)
    return int(found[1]) if found else None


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


def _convert(
    path: Path, tensors: Mapping[str, Tensor], around: Mapping[str, Any], task: Task | str | None
) -> tuple[dict[str, Tensor], Task, list[str]]:
    run = GargRun.read(path.with_name(CONFIG))
    weights = run.as_hooked_transformer(tensors, path)
    return weights, run.chosen_task(task), run.notes(path, around.get("train_step"))


IMPORTER = Importer("a run of Garg et al.", CONFIG, READ_IN, "gelu_new", weights_in, _convert)
