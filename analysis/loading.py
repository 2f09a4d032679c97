"""`load` and `train`: from any kind of model name, or of recipe, to a model."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from iclprobe.circuits.constructions.construction import PREFIX, build
from iclprobe.trained_models import zoo
from iclprobe.trained_models.base.devices import usual_modes
from iclprobe.trained_models.base.errors import InputError, suggest
from iclprobe.trained_models.base.files import expanded, is_folder
from iclprobe.trained_models.base.settings import read_json
from iclprobe.trained_models.loading.checkpoint import CONFIG, RESUME, WEIGHTS, read_checkpoint
from iclprobe.trained_models.loading.importing import ONLY_LENGTH, Importer
from iclprobe.trained_models.loading.pretrained import language_model
from iclprobe.trained_models.network.config import Config
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Task, also_known, continuing
from iclprobe.trained_models.tasks.prompts.task import PromptTask
from iclprobe.trained_models.tasks.specs import (
    AnyTask,
    as_prompts,
    as_task,
    describe_task,
    split_spec,
)
from iclprobe.trained_models.tasks.tokens import token_tasks
from iclprobe.trained_models.training import run as training
from iclprobe.trained_models.training.evaluation import describe_learning
from iclprobe.trained_models.training.recipe import Recipe, read_recipe

from .theory import Theories, named, tasks_of, theories


@usual_modes()
def load(
    name: str | Path,
    device: str = "cpu",
    *,
    task: AnyTask | None = None,
    tasks: Iterable[type[Task]] = (),
    theory: Theories = (),
) -> Model:
    """Open a checkpoint folder (or its weights file), a zoo model or a construction.

    With `task` (an object, or `NAME,key=value`), it may also be a Hugging Face language model, by
    name or folder; any other model is then put to that task in place of its own. A language
    model also takes your own prompts: a file's path, a DataFrame, or what `read_prompts` gives.

    A zoo name always means the shipped model; write `./name` for a folder of the same name.
    `tasks` are classes of your own that the checkpoint may name. A `theory` of your own, or a
    list of them, adds its tasks and its constructions.
    """
    with also_known(tasks), tasks_of(theory):
        model = _ours(name, theory)
        if model is not None:
            return (model if task is None else _put_to(model, task)).to(device)
        if task is not None:
            return language_model(str(name), as_prompts(task) or as_task(task), device)
    path, needs_a_task = (
        expanded(name),
        f"needs a task, such as --task {token_tasks()} or pairs.csv",
    )
    if is_folder(name):
        raise InputError(f"{path} is a Hugging Face model, which {needs_a_task}")
    if len(path.parts) > 1 or str(name).startswith("./"):
        hub = f", or if it is a Hugging Face model, it {needs_a_task}"
        raise InputError(
            f"there is no checkpoint folder {path}; check the path{hub * (len(path.parts) == 2)}"
        )
    known = [*zoo.checkpoints(), *(PREFIX + built for built in named("constructions", theory))]
    raise InputError(
        f"unknown model {str(name)!r} (a Hugging Face model needs --task); "
        f"{suggest(str(name), known)}"
    )


def snapshots(name: str) -> list[str]:
    """If `name` is a run's folder of snapshots: each one, and the run's last checkpoint."""
    folder = expanded(name)
    if not is_folder(name) or (folder / CONFIG).exists():
        return []
    found = sorted(path.parent for path in folder.glob(f"step-*/{CONFIG}"))
    run = folder.resolve().parent
    is_finished = found and (run / CONFIG).exists() and not (run / RESUME).exists()
    return [str(path) for path in ([*found, run] if is_finished else found)]


def construct(spec: str, own: Theories = ()) -> Model:
    """Build a construction from its name and parameters, such as `s-sparse,m=8,sparsity=3`."""
    return build(spec, named("constructions", own))


def importers() -> list[Importer]:
    return [importer for theory in theories() for importer in theory.importers]


def _ours(name: str | Path, own: Theories) -> Model | None:
    """None for what can only be a Hugging Face model."""
    if isinstance(name, str) and name.startswith(PREFIX):
        return construct(name.removeprefix(PREFIX), own)
    shipped, path = zoo.checkpoints(), expanded(name)
    if name in shipped:
        return read_checkpoint(shipped[str(name)])
    if is_folder(name):
        return None if _is_from_hugging_face(path) else _finished(path)
    if os.path.isfile(path):  # noqa: PTH113 - Path's raises on an overlong name.
        if path.name in (CONFIG, WEIGHTS):
            return _finished(path.parent)
        raise InputError(
            f"{path} is not a checkpoint; give a folder with {CONFIG} and {WEIGHTS}, or make one "
            "with iclprobe import"
        )
    if name in zoo.recipes():
        raise InputError(f"{name} is a recipe with no shipped model; run: iclprobe train {name}")
    return None


def _is_from_hugging_face(folder: Path) -> bool:
    stored = read_json(folder / CONFIG) if (folder / CONFIG).exists() else None
    return isinstance(stored, dict) and "model_type" in stored and "format" not in stored


def _finished(folder: Path) -> Model:
    """Beside an unfinished run, a checkpoint is the one that the run was to replace."""
    if (folder / RESUME).exists():
        raise InputError(f"{folder} holds an unfinished training; finish it with --resume")
    if (
        any((folder / one.config).exists() for one in importers())
        and not (folder / CONFIG).exists()
    ):
        raise InputError(f"{folder} is not a checkpoint; convert it with iclprobe import")
    return read_checkpoint(folder)


def _put_to(model: Model, wanted: AnyTask) -> Model:
    if (task := continuing(as_task(wanted, model.task), model.task)) == model.task:
        return model
    record = model.config.training or {}
    if (length := record.get(ONLY_LENGTH, task.length)) != task.length:
        raise InputError(
            f"{model.name} equals its run only on prompts of {length} tokens, and this task's have "
            f"{task.length}; import the run again with this --task"
        )
    other = f"It was made for another task: {describe_task(model.task)}."
    notes = model.origin, other, _defaults_taken(task, wanted, model.task)
    record = record | {"origin": " ".join(filter(None, notes))}
    # A declared circuit holds for the task that it was built for.
    settings = dict(model.config) | {"task": task, "circuit": None, "training": record}
    config = Config.parse(settings, f"{model.name} does not fit this {task.name} task")
    return Model(config, model.weights, model.name)


def _defaults_taken(task: Task, wanted: AnyTask, own: Task) -> str:
    """A warning of the settings in which `task` differs from `own` though none was typed."""
    if not isinstance(wanted, str):
        return ""
    typed, usual = {"name", *split_spec(wanted, "task")[1]}, dict(own)
    keys = [key for key, value in task if key not in typed and usual.get(key, value) != value]
    now, before = (", ".join(f"{key}={getattr(one, key)}" for key in keys) for one in (task, own))
    text = f"WARNING: this task has iclprobe's default {now}, where the model's own has {before}."
    return text if keys else ""


@usual_modes()
def train(
    config: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    tasks: Iterable[type[Task]] = (),
    theory: Theories = (),
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Model:
    """Train into the checkpoint folder `out`, and return the model, on the CPU.

    `config` is a TOML file, a zoo name, or a dict with a recipe's keys, whose `task` may be a
    `Task`. `tasks` are classes of your own that it may name, as it may those of a `theory`.
    `on_stage` gets a line at each evaluation.
    """
    with also_known(tasks):
        recipe = find_recipe(config, theory)
    on_step = telling(recipe, on_stage)
    return training.train(
        recipe, expanded(out), resume=resume, overwrite=overwrite, device=device, on_step=on_step
    )


def find_recipe(config: str | Path | Mapping[str, Any], own: Theories) -> Recipe:
    with tasks_of(own):
        if isinstance(config, Mapping):
            if isinstance(config.get("task"), PromptTask):
                raise InputError(
                    "a file of prompts is for probing; train on a task that draws its own"
                )
            return Recipe.parse(config, "the recipe")
        shipped = zoo.recipes()
        path = (
            shipped[config] if isinstance(config, str) and config in shipped else expanded(config)
        )
        if not os.path.exists(path):  # noqa: PTH110 - Path's raises on an overlong name.
            raise InputError(
                f"there is no file or recipe {str(config)!r}; {suggest(str(config), shipped)}"
            )
        return read_recipe(path)


def telling(recipe: Recipe, tell: Callable[[str], None]) -> training.OnStep:
    """Gives `tell` a line at each evaluation."""

    def on_step(step: int, curve: list[training.Point]) -> None:
        if line := progress_line(recipe, step, curve):
            tell(line)

    return on_step


def progress_line(recipe: Recipe, step: int, curve: list[training.Point]) -> str | None:
    """How far the run is from the ideal predictor, if it was evaluated at this step."""
    latest = curve[-len(recipe.task.conditions) :]
    trained_on = recipe.task.training_conditions
    if not (points := [p for p in latest if p["step"] == step and p["condition"] in trained_on]):
        return None
    excess = ", ".join(f"{p['condition']} {p['excess']:.4f}" for p in points)
    ideal = recipe.task.ideal_name
    status = describe_learning(pd.Series([p["learned"] for p in points]).min(), ideal)
    return f"step {step}/{recipe.training.steps}  excess over {ideal}: {excess}  {status}"
