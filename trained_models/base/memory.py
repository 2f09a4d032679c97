"""Refusing work that would not fit, before anything is allocated for it."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .errors import InputError

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> int:
    """The machine's memory in bytes, or the lowest cap on this process, job or container."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _cap_files():
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limit for limit in limits if limit > 0)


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
