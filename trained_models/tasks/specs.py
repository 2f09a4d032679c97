"""Settings typed on one line, as `NAME,key=value,key=value`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
from pydantic import ValidationError

from ..base.errors import InputError
from ..base.settings import Settings, describe_fault
from . import Task, named_task
from .prompts.reading import read_prompts
from .prompts.rows import Prompts
from .prompts.task import PromptTask

AnyTask: TypeAlias = Task | Prompts | str | Path | pd.DataFrame
_FILE_SPEC = re.compile(r"(.+\.(?:csv|tsv|txt|json))\s*(?:,(.*))?", re.IGNORECASE | re.DOTALL)


class _FileSettings(Settings):
    """The arguments of `read_prompts`, as they are typed after a file's name."""

    metric: str | None = None
    verbatim: bool | None = None
    shots: int | None = None
    relation: str | None = None
    template: str | None = None
    input_column: str | None = None
    label_column: str | None = None


_NEXT_SETTING = rf",\s*(?:{'|'.join(_FileSettings.model_fields)})\s*="
_TEMPLATE = re.compile(rf"(\btemplate\s*= *)(.*?)(?={_NEXT_SETTING}|\Z)", re.DOTALL)
"""It runs to the next setting, since its commas and last spaces are part of it."""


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


def as_prompts(task: AnyTask) -> Prompts | None:
    """None unless it is a user's own prompts, which become a task only with a tokenizer."""
    if isinstance(task, PromptTask):
        return task.grid.prompts
    if isinstance(task, Path | pd.DataFrame):
        return read_prompts(task)
    if isinstance(task, str) and (spec := _FILE_SPEC.fullmatch(task.lstrip())):
        typed = spec[2] or ""
        others = _TEMPLATE.sub(r"\1", typed).strip()
        given = split_settings(others.split(",") if others else [], "task", f"{spec[1]},metric=kl")
        if template := _TEMPLATE.search(typed):
            given["template"] = template[2].replace(r"\n", "\n").replace(r"\t", "\t")
        settings = _FileSettings.parse(given, "task")
        return read_prompts(spec[1], **settings.model_dump(exclude_none=True))
    return task if isinstance(task, Prompts) else None


def as_task(task: AnyTask, usual: Task | None = None) -> Task:
    """Text that names the task of `usual` changes only the settings that it gives."""
    if (prompts := as_prompts(task)) is not None:
        raise InputError(
            f"{prompts.source} holds text, and this model has no tokenizer; give a language model"
        )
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
