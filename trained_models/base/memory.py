"""Refusing work that would not fit, before anything is allocated for it."""

import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .errors import InputError

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_STATUS = Path("/proc/self/status")
_COUNTED = {"VmSize": resource.RLIMIT_AS, "VmData": resource.RLIMIT_DATA}
"""What each `ulimit` counts. Libraries reserve much that they never touch."""
_REFUSALS = ("can't allocate memory", "Cannot allocate memory", "out of memory", "std::bad_alloc")


def memory_limit() -> int:
    """The machine's memory in bytes, or the lowest cap on this process, job or container."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in _COUNTED.values()]
    for path in _cap_files():
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limit for limit in limits if limit > 0)


def memory_left() -> int:
    """The limit, less what this process holds already, where the system tells."""
    status = _STATUS.read_text(errors="replace") if _STATUS.exists() else ""
    held = {name: 1024 * int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", status)}
    caps = {name: resource.getrlimit(kind)[0] for name, kind in _COUNTED.items()}
    caps["RssAnon"] = memory_limit()
    return max(0, min(cap - held.get(name, 0) for name, cap in caps.items() if cap > 0))


def _cap_files() -> Iterator[Path]:
    """Of our control groups and all above them, since Slurm caps a job and not its tasks."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        if not controllers or "memory" in controllers.split(","):  # Versions 2 and 1.
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            yield from (_GROUPS / controllers / level / name for level in (own, *own.parents))


def require_memory(needed: float, what: str, remedy: str) -> None:
    """An estimate may take half: it is rough, and Python and torch need some too."""
    if 2 * needed > (limit := memory_limit()):
        raise InputError(
            f"{what} would take about {needed / 1e9:,.1f} GB, which is over half of the "
            f"{limit / 1e9:,.1f} GB of memory here; {remedy}"
        )


def require_room(needed: int, what: str, remedy: str) -> None:
    """A size that is known exactly may take all that is left."""
    if needed > (left := memory_left()):
        raise InputError(
            f"{what} would take {needed / 1e9:,.2f} GB, and {left / 1e9:,.2f} GB is left of the "
            f"{memory_limit() / 1e9:,.1f} GB of memory here; {remedy}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Torch raises a plain `RuntimeError` on a CPU."""
    is_refusal = isinstance(error, RuntimeError) and any(text in str(error) for text in _REFUSALS)
    return is_refusal or isinstance(error, MemoryError)
