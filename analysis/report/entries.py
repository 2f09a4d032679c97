"""What a run's folder holds, and whose it is."""

import json
import os
from contextlib import suppress
from pathlib import Path

from iclprobe.trained_models.base.errors import InputError

REPORT = "report.html"
# The page moves in last, so a folder that has one is complete.
ENTRIES = ("tables", "figures", "run.json", REPORT)


def refuse_foreign_entries(folder: Path, command: str | None = None) -> None:
    """Even under --overwrite, replace only what iclprobe (or its `command`) wrote.

    A paper's folder has `figures` and `tables` too.
    """
    with suppress(OSError, ValueError, KeyError, TypeError):
        run = json.loads((folder / "run.json").read_bytes())
        if "iclprobe" in run["versions"] and command in (None, run["command"]):
            return
    for name in ENTRIES:
        if os.path.lexists(folder / name):
            writer = f"a {command}" if command else "iclprobe"
            raise InputError(f"{folder / name} was not written by {writer}; choose another --out")
