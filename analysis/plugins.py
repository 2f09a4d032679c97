"""A user's own tasks and roles, from the Python file that `--plugin` names."""

import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from iclprobe.probes.roles import Role, Theory
from iclprobe.probes.theories.table import roles_for
from iclprobe.trained_models.base.errors import InputError, describe_exception
from iclprobe.trained_models.base.settings import read_text
from iclprobe.trained_models.tasks import Task

_MODULE = "iclprobe_plugin"


@dataclass(frozen=True)
class Plugin:
    tasks: tuple[type[Task], ...] = ()
    own_roles: Theory | None = None

    def roles(self, task: Task) -> list[Role]:
        """The task's built-in roles, and then the plugin's."""
        try:
            own = list(self.own_roles(task) or ()) if self.own_roles else []
        except Exception as error:
            raise InputError(f"the plugin's roles: {describe_exception(error)}") from None
        return [*roles_for(task), *own]


def read_plugin(path: Path | None) -> Plugin:
    """Run the file, and take the named tasks that it defines and its `roles(task)`."""
    if path is None:
        return Plugin()
    source, module = read_text(path), ModuleType(_MODULE)
    module.__file__ = str(path)
    sys.modules[_MODULE] = module  # Pydantic and dataclasses look a class's module up.
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"{path}: {describe_exception(error)}") from None
    tasks = tuple(
        value
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, Task)
        if not (value.__module__.startswith("iclprobe.") or name.startswith("_"))
    )
    if not (tasks or hasattr(module, "roles")):
        raise InputError(f"{path} defines neither a Task nor roles(task); add one")
    return Plugin(tasks, getattr(module, "roles", None))
