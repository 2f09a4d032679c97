"""A user's own theories, from the Python file that `--plugin` names."""

import hashlib
import inspect
import sys
import sysconfig
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from iclprobe.trained_models.base.errors import InputError, called
from iclprobe.trained_models.base.settings import read_text
from iclprobe.trained_models.tasks import Task

from .theory import BUILT_IN, Roles, Theory, install


@dataclass(frozen=True)
class Plugin:
    path: str = ""
    source: str = field(default="", repr=False)
    theories: tuple[Theory, ...] = ()
    imported: str = field(default="", repr=False)
    """The digests of the user's other files that it imports."""

    @property
    def roles(self) -> Roles:
        return self.theories or None

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker may share no disk and have imported no paper, so both travel with its job."""
        return _restored, (tuple(BUILT_IN.values()), self.path, self.source, self.imported)


NO_PLUGIN = Plugin()


def read_plugin(path: Path | None) -> Plugin:
    return NO_PLUGIN if path is None else _run(str(path), read_text(path))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _restored(built_in: tuple[Theory, ...], path: str, source: str, imported: str) -> Plugin:
    install(*built_in)
    return replace(_run(path, source), imported=imported) if path else NO_PLUGIN


@cache
def _run(path: str, source: str) -> Plugin:
    """Run the file, and take its tasks, and its theories or else its `roles(task)`."""
    module = ModuleType(f"iclprobe_plugin_{digest(path + source)[:16]}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # Pickle, pydantic and dataclasses look it up.
    before = set(sys.modules)
    called(path, exec, called(path, compile, source, path, "exec"), vars(module))
    defined = [value for name, value in vars(module).items() if not name.startswith("_")]
    theories = [value for value in defined if isinstance(value, Theory)]
    if not theories and hasattr(module, "roles"):
        theories.append(Theory("the plugin", roles=module.roles))
    classes = (value for value in defined if inspect.isclass(value) and issubclass(value, Task))
    if tasks := [task for task in classes if not task.__module__.startswith("iclprobe.")]:
        theories.append(Theory("the plugin", tasks=tasks))
    if not theories:
        raise InputError(f"{path} defines neither a Theory, a Task nor roles(task); add one")
    new = filter(None, map(_users_file, sorted(sys.modules.keys() - before)))
    imported = "".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in new)
    return Plugin(path, source, tuple(theories), imported)


def _users_file(module: str) -> Path | None:
    """None for a library's module. Which of those are new depends on what has run before."""
    file = Path(getattr(sys.modules[module], "__file__", None) or "")
    is_installed = {"site-packages", "dist-packages"} & {*file.parts}
    is_builtin = module.startswith("iclprobe.") or file.is_relative_to(sysconfig.get_path("stdlib"))
    return file if file.is_file() and not (is_installed or is_builtin) else None
