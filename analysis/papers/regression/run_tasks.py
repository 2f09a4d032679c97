"""The task that a run was trained on, and what a `--task` in its place takes over from it."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.tasks import TASKS, Task
from iclprobe.trained_models.tasks.regression.families import (
    LinearRegression,
    LogisticClassification,
    SparseRegression,
    TaskMixture,
)
from iclprobe.trained_models.tasks.regression.linear import LinearTask
from iclprobe.trained_models.tasks.specs import as_task, describe_task, split_spec

from .run_config import CONFIG, Entry, Run

SPARSE, _CLASSES = "sparse_linear_regression", "linear_classification"

_TASKS: Mapping[str, tuple[str, Mapping[str, Any]]] = {
    "linear_regression": ("linear-regression", {}),
    "noisy_linear_regression": ("linear-regression", {"noise_std": 0, "renormalize_ys": False}),
    SPARSE: ("sparse-regression", {"sparsity": 3}),
}
"""Our name for each task, and its arguments beside `scale` and `normalize_w`, with defaults."""
_OF_LABELS = ("noise", "low_noise", "high_noise", "sparsity", "prior_variance")
"""The settings that no tensor's shape would show to be wrong."""
# No weights convert the one to the other: the sigmoid is not affine, and a label shares its channel
# with x, or in an encoder with the query's 0.
_OTHER_CODING = (
    f"{_CLASSES} has labels -1 and 1 and predicts a logit, where iclprobe's classes are 0 and 1 "
    "and it reads a probability"
)


def chosen_task(run: Run, wanted: Task | str | None) -> tuple[Task, list[str]]:
    """The run's own task or `wanted`, with sentences on how the two differ."""
    try:
        own = _own_task(run)
    except InputError as error:
        if wanted is None:
            raise InputError(
                f"{CONFIG}: {error}; say what to probe it on with --task{_example(run)}"
            ) from None
        task, notes = _other_task(run, wanted)
        notes.insert(0, f"It is probed on another task than its own, as {error}.")
    else:
        if wanted is None:
            return own, []
        if isinstance(wanted, str) and split_spec(wanted, "task")[0] == own.name:
            task, notes = as_task(wanted, own), []
        else:
            task, notes = _other_task(run, wanted)
        if task != own and (notes or not run.is_gargs):
            notes.insert(0, f"It was trained on another task: {describe_task(own)}.")
    if not run.is_gargs:
        _require_readable(run, task)
    elif _misreads_classes(run, type(task)):
        notes.append(
            "WARNING: its outputs on classes are logits, and are misread as probabilities."
        )
    return task, notes


def _own_task(run: Run) -> Task:
    training, d = run.training, run.model.n_dims
    parts = [_component(run, entry) for entry in training.entries]
    if training.data != "gaussian" or training.data_kwargs:
        raise InputError(f"the data {training.data!r} are not plain Gaussian")
    if (live := training.curriculum.dims.end) != d:
        raise InputError(f"the curriculum ends at {live} of the {d} dimensions")
    # Each training step takes one batch of every entry, so an entry that is repeated counts twice.
    counts = Counter(parts)
    if len(counts) == 1:
        return parts[0]
    if any(part.name != "linear-regression" for part in parts):
        raise InputError("no built-in mixture has sparse regression in it")
    if len({part.variance for part in parts}) > 1:
        raise InputError("its tasks differ in the variance of w, and no built-in mixture's do")
    levels = sorted(part.noise for part in counts)
    if len(levels) > 2:
        raise InputError(
            f"it mixes {len(levels)} noise levels ({_listed(levels)}), and noise-mixture has two"
        )
    if len(set(counts.values())) > 1:
        raise InputError("it mixes two noise levels at unequal odds, and noise-mixture's are equal")
    return _task("noise-mixture", _told(run, "noise-mixture"))


def _component(run: Run, entry: Entry) -> LinearRegression:
    if entry.name == _CLASSES:
        raise InputError(_OTHER_CODING)
    if entry.name not in _TASKS:
        raise InputError(f"the task {entry.name!r} is not built in")
    name, defaults = _TASKS[entry.name]
    arguments = {"scale": 1, **defaults} | ({} if run.is_gargs else {"normalize_w": False})
    for key, value in (entry.kwargs or {}).items():
        if key not in arguments or (key == "renormalize_ys" and value):
            raise InputError(f"the task's argument {key!r} is not built in")
        arguments[key] = value
    try:
        variance = float(arguments["scale"]) ** 2
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"the task's scale is {arguments['scale']!r:.60}") from None
    if (normalised := arguments.get("normalize_w", False)) not in (True, False):
        raise InputError(f"the task's normalize_w is {normalised!r:.60}, not true or false")
    settings = _sizes(run) | {"noise": arguments.get("noise_std", 0)}
    settings |= {key: arguments[key] for key in arguments.keys() & {"sparsity"}}
    if normalised:
        # Our default variance is theirs under normalize_w: 1 over the weights that are not 0.
        variance *= _task(name, settings).variance
    return _task(name, settings | {"prior_variance": variance})


def _task(name: str, settings: Mapping[str, Any]) -> Any:
    return as_task(",".join([name, *(f"{key}={value}" for key, value in settings.items())]))


def _sizes(run: Run) -> dict[str, Any]:
    examples = run.training.curriculum.points.end
    return {"d": run.model.n_dims, "examples": examples, "layout": run.model.layout}


def _values(run: Run, sparse: bool) -> dict[str, list[Any]]:
    """The values that each setting takes among the run's sparse, or dense, regression tasks."""
    parts = []
    for entry in run.training.entries:
        with suppress(InputError):
            parts.append(_component(run, entry))
    kept = [dict(part) for part in parts if isinstance(part, SparseRegression) == sparse]
    return {key: sorted({part[key] for part in kept if key in part}) for key in _OF_LABELS}


def _told(run: Run, name: str) -> dict[str, Any]:
    """The settings of the built-in task `name` on which the run leaves no doubt."""
    values = _values(run, name == "sparse-regression")
    told = _sizes(run) | {key: found[0] for key, found in values.items() if len(found) == 1}
    if len(values["noise"]) == 2:
        told["low_noise"], told["high_noise"] = values["noise"]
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
        _require_own_coding(run, kind)
        found = _values(run, kind is SparseRegression)[
            "noise" if "noise" in unsaid[0] else unsaid[0]
        ]
        raise InputError(
            f"{CONFIG} does not settle the {' or '.join(unsaid)} of {name}"
            + (f" (it has {_listed(found)})" if found else "")
            + f"; add {','.join(f'{key}=X' for key in unsaid)} to --task"
        )
    task = _task(name, taken | given)
    notes = [f"From the run, the task takes {_pairs(taken)}."] if taken else []
    used = dict(task) | {"prior_variance": task.variance}
    differing = {key: value for key, value in told.items() if used[key] != value}
    if defaults := {key: used[key] for key in [*unsaid, *differing]}:
        notes.append(
            f"WARNING: the task has iclprobe's default {_pairs(defaults)}, "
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


def _require_readable(run: Run, task: Task) -> None:
    """Refuse a task whose tokens would fit the model, and mean something else to it."""
    if not isinstance(task, LinearTask):
        return
    _require_own_coding(run, type(task))
    sizes = _sizes(run)
    if wrong := {key: sizes[key] for key in ("d", "layout") if getattr(task, key) != sizes[key]}:
        raise InputError(f"this {run.model.family} needs {_pairs(wrong)}; change --task")


def _misreads_classes(run: Run, kind: type[Task]) -> bool:
    """A subclass may code its labels as the run does, so only the built-in tasks are meant."""
    has_classes = any(entry.name == _CLASSES for entry in run.training.entries)
    return has_classes and kind in (LogisticClassification, TaskMixture)


def _require_own_coding(run: Run, kind: type[Task]) -> None:
    if _misreads_classes(run, kind):
        raise InputError(
            f"{CONFIG}: {_OTHER_CODING}; give --task a regression task, or your own with --plugin"
        )


def _example(run: Run) -> str:
    """A `--task` for a part of what the run was trained on, if one is built in."""
    levels = _values(run, sparse=False)["noise"]
    if len(levels) > 1:
        return f", such as noise-mixture,low_noise={levels[0]:g},high_noise={levels[-1]:g}"
    return ", such as linear-regression" if levels else ""


def _listed(values: list[float]) -> str:
    return ", ".join(f"{value:g}" for value in values)


def _pairs(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in settings.items()
    )
