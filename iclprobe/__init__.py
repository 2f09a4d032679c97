"""Test whether a transformer learns in context the way a theory says it could.

These names, and those of `iclprobe.tasks` and `iclprobe.weights`, are the public API. Everything
else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The names are imported on first use, so that `iclprobe --help` does not wait for torch."""
    if name in ("tasks", "weights"):
        return import_module(f"{__name__}.{name}")
    if name == "__all__":
        return __dir__()
    if not name.startswith("_") and name in __dir__():
        return getattr(import_module(f"{__name__}._public"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    public = vars(import_module(f"{__name__}._public"))
    return sorted(name for name, value in public.items() if callable(value) and name[0] != "_")
