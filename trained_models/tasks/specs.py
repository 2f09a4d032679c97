"""Settings typed on one line, as `NAME,key=value,key=value`."""

from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from ..base.errors import InputError
from ..base.settings import describe_fault
from . import Task, named_task


def split_spec(spec: str, source: str) -> tuple[str, dict[str, str]]:
    """The name, and the settings after it."""
    name, *settings = (part.strip() for part in spec.split(","))
    return name, split_settings(settings, source, f"{name},m=7")


def split_settings(settings: Iterable[str], source: str, example: str) -> dict[str, str]:
    given: dict[str, str] = {}
    for setting in settings:
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise InputError(f"{source}: {setting!r} is not key=value; write it like {example}")
        if key in given:
            raise InputError(f"{source}: {key!r} is set twice; keep one")
        given[key] = value
    return given


def as_task(task: Task | str, usual: Task | None = None) -> Task:
    """Text that names the task of `usual` changes only the settings that it gives."""
    if isinstance(task, Task):
        return named_task(task)
    if not isinstance(task, str):
        raise InputError(f"{task!r:.60} is not a task; pass a Task object, or a task's name")
    name, given = split_spec(task, "task")
    kept: dict[str, Any] = usual.model_dump() if usual and usual.name == name else {}
    try:
        return named_task(kept | given | {"name": name})
    except ValidationError as error:
        raise InputError(f"task {name}: {describe_fault(error)}") from None


def describe_task(task: Task) -> str:
    settings = [f"{key} = {value}" for key, value in task if key != "name" and value is not None]
    return f"{task.name} with {', '.join(settings)}" if settings else task.name
