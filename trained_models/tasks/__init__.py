"""The interface of a task, and the table of the names that configs and checkpoints use."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from ..base.errors import InputError, require_count, suggest
from ..base.memory import require_memory
from ..base.seeds import stream
from .base import Batch, Task
from .interface import check_interface, check_reading, name_of
from .prompts.task import PromptTask

TASKS: dict[str, type[Task]] = {}
"""The built-in tasks. Each paper adds its own, as its theory is installed."""
_known: ContextVar[Mapping[str, type[Task]]] = ContextVar("tasks", default=TASKS)


@contextmanager
def also_known(tasks: Iterable[type[Task]]) -> Iterator[None]:
    """Inside the block, configs may name a user's own tasks too."""
    known = dict(_known.get())
    for task in tasks:
        _refuse_a_taken_name(task, known)
        known[name_of(task)] = task
    token = _known.set(known)
    try:
        yield
    finally:
        _known.reset(token)


def named_task(data: Any) -> Any:
    """The task that a table of settings names. A user's own is checked against the interface."""
    if isinstance(data, Mapping):
        known = _known.get()
        if "name" not in data:
            raise InputError(f"name is missing; choose from {', '.join(known)}")
        if (name := str(data["name"])) not in known:
            raise InputError(
                f"unknown task {name!r} (one of your own needs --plugin); {suggest(name, known)}"
            )
        data = known[name].model_validate(data)
    if isinstance(data, Task):
        if data.name != name_of(type(data)):
            raise InputError(
                f"a {type(data).__name__} cannot be renamed {data.name!r}; subclass it"
            )
        if _is_users(data):
            _refuse_a_taken_name(type(data), TASKS)
            check_interface(data)
    return data


def as_trained(record: Any) -> Any:
    """A stored recipe or config, with its task's `former_settings` filled in."""
    with suppress(KeyError, TypeError):  # Whatever else is amiss is told when it is parsed.
        former = _known.get()[record["task"]["name"]].former_settings
        return record | {"task": {**former, **record["task"]}}
    return record


def continuing(task: Task, trained_on: Task) -> Task:
    """`task`, with `trained_on`'s values for any `former_settings` that it leaves out."""
    unsaid = task.former_settings.keys() - task.model_fields_set
    return task.model_copy(update={key: value for key, value in trained_on if key in unsaid})


def prompt_bytes(task: Task) -> int:
    """What one prompt of a batch takes."""
    batch = task.sample(2, stream(0), task.conditions[0])
    parts = batch.values, batch.targets, batch.example_of, *batch.masks.values()
    return sum(part.nbytes for part in (*parts, *batch.hidden.values())) // len(batch)


def require_prompts(task: Task, prompts: int, least: int, copies: int = 4, kept: int = 0) -> None:
    """There must be enough of them, and room for so many batches of that size.

    `kept` is the bytes that the caller keeps for each prompt besides.
    """
    require_count("prompts", prompts, least)
    drawn = min(prompts, task.rows) if isinstance(task, PromptTask) else prompts
    what = f"{prompts:,} prompts of {task.length:,} tokens"
    remedy = "use fewer prompts" if prompts > least else "use a smaller task"
    require_memory(int(drawn) * (copies * prompt_bytes(task) + kept), what, remedy)


def require_patching(task: Task, prompts: int, least: int, copies: int = 4) -> None:
    require_prompts(task, prompts, least, copies)
    if _is_users(task):
        check_reading(task)


def _is_users(task: Task) -> bool:
    return type(task) not in (*TASKS.values(), PromptTask)


def _refuse_a_taken_name(task: type[Task], known: Mapping[str, type[Task]]) -> None:
    """A checkpoint stores the name alone, and would open as the other task."""
    if (other := known.get(name := name_of(task), task)) is not task:
        raise InputError(
            f"{task.__name__} has the name of {other.__name__}, {name!r}; give it one of its own"
        )


NamedTask = Annotated[SerializeAsAny[Task], BeforeValidator(named_task)]
"""A field that holds any task, and is stored as its name and settings."""

__all__ = [
    "TASKS",
    "Batch",
    "NamedTask",
    "Task",
    "also_known",
    "as_trained",
    "continuing",
    "named_task",
    "prompt_bytes",
    "require_patching",
    "require_prompts",
]
