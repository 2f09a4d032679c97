"""Claiming a report's folder, and replacing in it only what an earlier run wrote."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.files import expanded, move_in, refuse_foreign, scratch

FOLDERS = ("tables", "figures")
REPORT = "report.html"
# The page moves in last, so a folder that has one is complete.
_RECORDS = ("run.json", REPORT)
ENTRIES = (*FOLDERS, *_RECORDS)


@contextmanager
def report_folder(folder: str | Path, overwrite: bool = False) -> Iterator[Path]:
    """Claim `folder` and yield a scratch folder, whose contents appear only on success."""
    folder = expanded(folder)
    refuse_foreign_entries(folder)
    for path in (folder / name for name in FOLDERS):
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"cannot write to {path}: it is read-only; choose another --out")
    with scratch(folder, () if overwrite else ENTRIES) as stage:
        yield stage
        move_in(stage, folder, [*_to_replace(folder, stage), *_RECORDS])


def _to_replace(folder: Path, stage: Path) -> list[str]:
    """File by file, so that a user's own are never moved. Version 0.1 kept no list of its files."""
    new = files_in(stage)
    listed = _last_run(folder).get("files")
    ours = files_in(folder) & set(map(str, listed) if isinstance(listed, list) else new)
    refuse_foreign(folder / name for name in new - ours)
    whole = [name for name in FOLDERS if not (folder / name).exists()]
    return [*whole, *sorted(name for name in new | ours if name.partition("/")[0] not in whole)]


def files_in(folder: Path) -> set[str]:
    paths = (path for name in FOLDERS for path in (folder / name).rglob("*"))
    return {p.relative_to(folder).as_posix() for p in paths if p.is_symlink() or not p.is_dir()}


def _last_run(folder: Path) -> dict[str, Any]:
    return own_provenance(folder / "run.json")


def own_provenance(path: Path) -> dict[str, Any]:
    """What the file records, if iclprobe wrote it."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        run = json.loads(path.read_bytes())
        if "iclprobe" in run["versions"]:
            return dict(run)
    return {}


def refuse_foreign_entries(folder: Path, command: str | None = None) -> None:
    """Even under --overwrite, replace only what iclprobe (or its `command`) wrote.

    A paper's folder has `figures` and `tables` too.
    """
    if not ((run := _last_run(folder)) and command in (None, run.get("command"))):
        writer = f"a {command}" if command else "iclprobe"
        refuse_foreign((folder / name for name in ENTRIES), writer)
    inner = (folder / name for name in FOLDERS)
    refuse_foreign(path for path in inner if path.is_symlink() or not path.is_dir())
