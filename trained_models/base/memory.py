"""Refusing work that would not fit, before anything is allocated for it."""

import os
import resource
from contextlib import suppress
from pathlib import Path

from .errors import InputError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> int:
    """The machine's memory in bytes, or a container's or this process's cap if that is lower."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_memory(needed: float, what: str, remedy: str) -> None:
    """An estimate may take half: it is rough, and Python and torch need some too."""
    if 2 * needed > (limit := memory_limit()):
        raise InputError(
            f"{what} would take about {needed / 1e9:,.1f} GB, which is over half of the "
            f"{limit / 1e9:,.1f} GB of memory here; {remedy}"
        )
