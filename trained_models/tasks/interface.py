"""Checks that a user's own task keeps the promises on which every measurement rests."""

import inspect
from collections.abc import Callable, ItemsView, Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.errors import InputError, describe_exception
from ..base.seeds import stream
from .base import MAX_TOKENS, Batch, Task

_PROMPTS = 64


def name_of(task: type[Task]) -> str:
    """The name under which a task's class is stored. Raises if the class is incomplete."""
    if not (inspect.isclass(task) and issubclass(task, Task)):
        raise InputError(f"{task!r:.60} is not a task's class; pass a subclass of Task")
    if not isinstance(name := task.model_fields["name"].default, str):
        raise InputError(f'{task.__name__} has no name; add name: str = "..." to the class')
    constants = [n for n in ("conditions", "counterfactuals", "regions") if not hasattr(task, n)]
    if missing := [*constants, *sorted(task.__abstractmethods__)]:
        raise InputError(f"{task.__name__} lacks {', '.join(missing)}; define what is missing")
    return name


def check_interface(task: Task) -> None:
    """Run each of the task's methods on a few prompts."""
    try:
        _check_layout(task)
        for condition in task.conditions:
            _check_condition(task, condition)
        _check_batch(task, _call(task.sample, _PROMPTS, stream(0)), "sample")
        _check_options(task)
    except InputError as error:
        raise InputError(f"task {task.name!r} breaks the interface: {error}") from None


def _check_layout(task: Task) -> None:
    for name in ("conditions", "regions"):
        value = getattr(task, name)
        _require(isinstance(value, tuple) and value, f'{name} must be a tuple, like ("one",)')
    _require(task.counterfactuals, "counterfactuals is empty, so nothing can be patched")
    length, read = (_call(getattr, task, name) for name in ("length", "readout_positions"))
    _require(0 < length <= MAX_TOKENS, f"length is {length}, not from 1 to {MAX_TOKENS:,}")
    _require(
        read and list(read) == sorted(set(read) & set(range(length))),
        f"readout_positions must rise from 0 to at most {length - 1}, got {read!r:.60}",
    )
    names = _call(task.token_names)
    _require(
        len(names) == len(set(names)) == length, f"token_names must give {length} distinct names"
    )


def _check_condition(task: Task, condition: str) -> None:
    batch, again = (_call(task.sample, _PROMPTS, stream(0), condition) for _ in range(2))
    _check_batch(task, batch, "sample")
    _require(
        torch.equal(batch.values, again.values),
        "sample gives other prompts for the same seed; pass generator= to every random draw",
    )
    before = _copied(batch)
    ideal = _call(task.ideal, batch)
    _require_tensor("ideal", ideal, batch.targets.shape, torch.float64)
    blind = _call(task.context_free, batch)
    _require_tensor("context_free", blind, batch.targets.shape, torch.float64)
    loss = _call(task.loss, ideal, batch.targets)
    _require_tensor("loss", loss, batch.targets.shape, torch.float64)
    for name in task.counterfactuals:
        other = _call(task.counterfactual, batch, name, stream(1))
        what = f"counterfactual {name!r}"
        _check_batch(task, other, what)
        is_intact = all(map(torch.equal, _copied(batch), before))
        _require(is_intact, f"{what} edits its batch in place; copy it")
        _require(
            torch.equal(other.values, _call(task.counterfactual, batch, name, stream(1)).values),
            f"{what} differs for the same seed; pass generator= to every random draw",
        )


def _copied(batch: Batch) -> list[Tensor]:
    tensors = batch.values, batch.targets, *batch.masks.values(), *batch.hidden.values()
    return [own.nan_to_num() for own in tensors]


def _check_options(task: Task) -> None:
    """The methods that have a default."""
    trained = _call(getattr, task, "training_conditions")
    _require(
        trained and set(trained) <= set(task.conditions),
        f"training_conditions is {trained!r:.60}; give a tuple of some of the conditions",
    )
    staged = _call(task.sample_stage, _PROMPTS, stream(0), 0)
    _check_batch(task, staged, "sample_stage")
    batch = task.sample(_PROMPTS, stream(0), task.conditions[0])
    outputs = batch.targets[..., None].expand(-1, -1, task.outputs)
    _require_tensor("readout", _call(task.readout, outputs), batch.targets.shape, torch.float64)
    for name, prompts in (("read_predictions", batch), ("training_loss", staged)):
        found = _call(getattr(task, name), outputs, prompts)
        _require_tensor(name, found, batch.targets.shape, torch.float64)
    if task.can_join:
        _check_batch(task, _call(task.join, batch.copied(), batch.rolled()), "join")
    for name, group in _named("groups", _call(task.groups, batch)):
        _require_tensor(f"the group {name!r}", group, (_PROMPTS,), torch.bool)
    for name, value in _named("variables", _call(task.variables, batch)):
        size = value.shape[-1] if isinstance(value, Tensor) and value.ndim == 3 else 1
        shape = (_PROMPTS, task.length, size)
        _require_tensor(f"the variable {name!r}", value, shape, torch.float64)


def check_reading(task: Task) -> None:
    """Patching computes the last example's outputs alone. To train and predict need not."""
    batch = task.sample(_PROMPTS, stream(0), task.conditions[0])
    noise = torch.rand(*batch.targets.shape, task.outputs, generator=stream(0))
    outputs = batch.targets[..., None] + noise / 10
    whole, last = (_call(task.read_predictions, own, batch) for own in (outputs, outputs[:, -1:]))
    _require(
        last.ndim == 2 and torch.allclose(whole[:, -1], last[:, -1], equal_nan=True),
        f"task {task.name!r} cannot be patched: readout and read_predictions must read the last "
        "example from its own outputs alone, and keep its axis",
    )


def _named(source: str, tensors: Any) -> ItemsView[str, Any]:
    _require(isinstance(tensors, Mapping), f"{source} gives a {type(tensors).__name__}, not a dict")
    return tensors.items()


def _check_batch(task: Task, batch: Any, source: str) -> None:
    _require(isinstance(batch, Batch), f"{source} gives a {type(batch).__name__}, not a Batch")
    _require(
        batch.padding is None,
        f"{source} sets padding, which is for files of prompts; fill short prompts with tokens "
        "that the model sees",
    )
    tokens, examples = (_PROMPTS, task.length), (_PROMPTS, len(task.readout_positions))
    _require_tensor(f"values from {source}", batch.values, (*tokens, task.channels), torch.float64)
    _require_tensor(f"targets from {source}", batch.targets, examples, torch.float64)
    _require_tensor(f"example_of from {source}", batch.example_of, tokens, torch.int64)
    for name, mask in batch.masks.items():
        _require_tensor(f"the mask {name!r} from {source}", mask, tokens, torch.bool)
    for name in task.regions:
        _require(name in batch.masks, f"{source} gives no mask for the region {name!r}")
    for name, value in batch.hidden.items():
        _require(
            isinstance(value, Tensor) and value.shape[:1] == (_PROMPTS,),
            f"hidden[{name!r}] from {source} must be a tensor with a row for each prompt",
        )


def _require_tensor(what: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    _require(isinstance(value, Tensor), f"{what} is a {type(value).__name__}, not a tensor")
    _require(
        value.shape == shape,
        f"for {_PROMPTS} prompts, {what} has shape {tuple(value.shape)}, not {tuple(shape)}",
    )
    _require(value.dtype == dtype, f"{what} is {value.dtype}, not {dtype}")
    _require(value.isfinite().all(), f"{what} holds NaN or infinite values")


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise InputError(fault)


def _call(method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except Exception as error:
        raise InputError(describe_exception(error)) from None
