"""The task that a run was trained on, and what a `--task` in its place takes over from it."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.tasks import TASKS, Task
from iclprobe.trained_models.tasks.regression.families import WithClasses
from iclprobe.trained_models.tasks.regression.linear import LinearTask
from iclprobe.trained_models.tasks.specs import as_task, describe_task, split_spec

from .run_config import CONFIG, Entry, Run

SPARSE, _CLASSES = "sparse_linear_regression", "linear_classification"

_TASKS: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "linear_regression": ("linear-regression", {}),
    "noisy_linear_regression": ("linear-regression", {"noise_std": 0, "renormalize_ys": False}),
    SPARSE: ("sparse-regression", {"sparsity": 3}),
    _CLASSES: ("logistic-classification", {"logistic": False}),
}
"""Our name for each task, and its arguments beside `scale` and `normalize_w`, with defaults."""
_OF_LABELS = ("noise", "low_noise", "high_noise", "sparsity", "prior_variance")
"""The settings that no tensor's shape would show to be wrong."""


def chosen_task(run: Run, wanted: Task | str | None) -> tuple[Task, list[str]]:
    """The run's own task or `wanted`, with sentences on how the two differ."""
    try:
        own = _own_task(run)
    except InputError as error:
        if wanted is None:
            raise InputError(f"{CONFIG}: {error}; say what to probe it on with --task") from None
        task, notes = _other_task(run, wanted)
        notes.insert(0, f"It is probed on another task than its own, as {error}.")
    else:
        if wanted is None:
            return own, []
        if isinstance(wanted, str) and split_spec(wanted, "task")[0] == own.name:
            task, notes = as_task(wanted, own), []
        else:
            task, notes = _other_task(run, wanted)
        if task != own:
            notes.insert(0, f"It was trained on another task: {describe_task(own)}.")
    if fault := _misreading(run, task):
        if not run.is_gargs:
            raise InputError(f"{fault}; change --task")
        notes.append(f"WARNING: {fault}.")
    return task, notes


def _own_task(run: Run) -> Task:
    training, d = run.training, run.model.n_dims
    # Each training step takes one batch of every entry, so an entry that is repeated counts twice.
    parts = Counter(_component(run, entry) for entry in training.entries)
    if training.data != "gaussian" or training.data_kwargs:
        raise InputError(f"the data {training.data!r} are not plain Gaussian")
    if (live := training.curriculum.dims.end) != d:
        raise InputError(f"the curriculum ends at {live} of the {d} dimensions")
    if len(parts) == 1:
        return next(iter(parts))
    names = sorted(part.name for part in parts)
    is_pair = names == ["linear-regression", "logistic-classification"]
    if not is_pair and set(names) != {"linear-regression"}:
        raise InputError(f"no built-in mixture has {' and '.join(names)}")
    if len(set(parts.values())) > 1:
        raise InputError("it mixes its tasks at unequal odds, and no built-in mixture does")
    name = "task-mixture" if is_pair else "noise-mixture"
    if "prior_variance" not in (told := _told(run, name)):
        raise InputError("its tasks differ in the variance of w, and no built-in mixture's do")
    return _task(name, told)


def _component(run: Run, entry: Entry) -> LinearTask:
    if entry.name not in _TASKS:
        raise InputError(f"the task {entry.name!r} is not built in")
    name, defaults = _TASKS[entry.name]
    arguments = {"scale": 1, **defaults} | ({} if run.is_gargs else {"normalize_w": False})
    for key, value in (entry.kwargs or {}).items():
        if key not in arguments or (key == "renormalize_ys" and value):
            raise InputError(f"the task's argument {key!r} is not built in")
        if isinstance(arguments[key], bool) and value not in (True, False):
            raise InputError(f"the task's {key} is {value!r:.60}, not true or false")
        arguments[key] = value
    try:
        variance = float(arguments["scale"]) ** 2
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"the task's scale is {arguments['scale']!r:.60}") from None
    settings = _sizes(run) | {key: arguments[key] for key in arguments.keys() & {"sparsity"}}
    if entry.name != _CLASSES:
        settings["noise"] = arguments.get("noise_std", 0)
    elif arguments["logistic"]:
        settings["signs"] = "noisy"
    elif variance:  # The sign of w . x is the same at every scale but 0.
        return _task(name, settings | {"signs": "exact"})
    if arguments.get("normalize_w"):
        # Our default variance is theirs under normalize_w: 1 over the weights that are not 0.
        variance *= _task(name, settings).variance
    return _task(name, settings | {"prior_variance": variance})


def _task(name: str, settings: Mapping[str, Any]) -> Any:
    return TASKS[name].parse({**settings, "name": name}, f"task {name}")


def _sizes(run: Run) -> dict[str, Any]:
    examples = run.training.curriculum.points.end
    return {"d": run.model.n_dims, "examples": examples, "layout": run.model.layout}


def _told(run: Run, name: str) -> dict[str, Any]:
    """The settings of the built-in task `name` on which the run leaves no doubt."""
    parts: list[Any] = []
    for entry in run.training.entries:
        if (entry.name == SPARSE) == (name == "sparse-regression"):
            with suppress(InputError):
                parts.append(dict(_component(run, entry)))
    values = {key: {part.get(key) for part in parts} - {None} for key in (*_OF_LABELS, "signs")}
    told = _sizes(run) | {key: min(found) for key, found in values.items() if len(found) == 1}
    if len(levels := sorted(values["noise"])) > 1:
        told |= {"low_noise": levels[0], "high_noise": levels[-1]}
        told |= {"middle_noise": tuple(levels[1:-1])} if levels[1:-1] else {}
    return {key: value for key, value in told.items() if key in TASKS[name].model_fields}


def _other_task(run: Run, wanted: Task | str) -> tuple[Task, list[str]]:
    """`wanted`, with the run's settings where it gives none. No default gets in unannounced."""
    name, given = split_spec(wanted, "task") if isinstance(wanted, str) else ("", {})
    if not issubclass(kind := TASKS.get(name, Task), LinearTask):
        return as_task(wanted), []
    told = {key: value for key, value in _told(run, name).items() if key not in given}
    # Commands that were written for Garg et al.'s runs must go on giving the task that they gave.
    taken = {} if run.is_gargs and _fits_as_typed(run, wanted) else told
    unsaid = [key for key in _OF_LABELS if key in kind.model_fields.keys() - {*given, *taken}]
    if unsaid and not run.is_gargs:
        raise InputError(
            f"{CONFIG} does not settle the {' or '.join(unsaid)} of {name}; "
            f"add {','.join(f'{key}=X' for key in unsaid)} to --task"
        )
    task = _task(name, taken | given)
    notes = [f"From the run, the task takes {_pairs(taken)}."] if taken else []
    used = dict(task) | {"prior_variance": task.variance}
    differing = {key: value for key, value in told.items() if used[key] != value}
    if defaults := {key: used[key] for key in [*unsaid, *differing]}:
        notes.append(
            f"WARNING: the imported task has iclprobe's default {_pairs(defaults)}, "
            + (f"where the run has {_pairs(differing)}" if differing else "not read from the run")
            + ". Give other values in --task."
        )
    return task, notes


def _fits_as_typed(run: Run, wanted: Task | str) -> bool:
    try:
        task = as_task(wanted)
    except InputError:
        return False
    return task.channels == run.model.n_dims and task.length <= 2 * run.model.n_positions


def _misreading(run: Run, task: Task) -> str | None:
    """Why the task's tokens, though they may fit the model, would mean something else to it."""
    if not isinstance(task, LinearTask):
        return None
    # A subclass may code its labels in its own way, so only the built-in tasks are meant.
    is_unsigned = isinstance(task, WithClasses) and not task.signs and task.name in TASKS
    if is_unsigned and any(entry.name == _CLASSES for entry in run.training.entries):
        return "the run's outputs are logits, which a task without signs misreads as probabilities"
    sizes = _sizes(run)
    wrong = {key: sizes[key] for key in ("d", "layout") if getattr(task, key) != sizes[key]}
    return f"this {run.model.family} needs {_pairs(wrong)}" if wrong else None


def _pairs(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in settings.items()
    )
