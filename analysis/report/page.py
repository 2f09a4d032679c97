"""Writing a run's folder: `report.html`, `run.json`, `tables/` and `figures/`."""

import base64
import json
import os
import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
import torch
from matplotlib.figure import Figure

from iclprobe.circuits.engine.native import accelerator_record
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.files import (
    expanded,
    move_in,
    refuse_foreign,
    scratch,
    write_atomically,
)
from iclprobe.trained_models.network.model import Model

from ..figures.saving import as_files
from ..figures.style import STYLE
from ..phrases import digits_for, interval, number, spoken

_TEMPLATES = Path(__file__).with_name("templates")
_FOLDERS = ("tables", "figures")


@dataclass(frozen=True)
class Page:
    """A template sees `context`, and `tables`, `figures` (as image addresses) and `run`."""

    template: str | Path
    run: Mapping[str, Any]
    tables: Mapping[str, pd.DataFrame]
    figures: Mapping[str, Figure]
    context: Mapping[str, Any] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        """Write into the scratch folder that `report_folder` yields."""
        for name in _FOLDERS:
            (folder / name).mkdir()
        for name, stem in file_stems(self.tables).items():
            write_table(self.tables[name], folder / "tables" / f"{stem}.csv")
        images = _save(self.figures, folder / "figures")
        run = json.dumps({**self.run, "files": sorted(_files(folder))}, indent=1)
        write_atomically(folder / "run.json", f"{run}\n".encode())
        html = _template(self.template)
        page = html.render(**self.context, tables=self.tables, figures=images, run=self.run)
        write_atomically(folder / REPORT, page.encode(errors="replace"))


@contextmanager
def report_folder(folder: str | Path, overwrite: bool = False) -> Iterator[Path]:
    """Claim `folder` and yield a scratch folder, whose contents appear only on success."""
    folder = expanded(folder)
    refuse_foreign_entries(folder)
    for path in (folder / name for name in _FOLDERS):
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"cannot write to {path}: it is read-only; choose another --out")
    with scratch(folder, () if overwrite else ENTRIES) as stage:
        yield stage
        move_in(stage, folder, [*_to_replace(folder, stage), *_RECORDS])


def _to_replace(folder: Path, stage: Path) -> list[str]:
    """File by file, so that a user's own are never moved. Version 0.1 kept no list of its files."""
    new = _files(stage)
    ours = _files(folder) & set(_last_run(folder).get("files", new))
    refuse_foreign(folder / name for name in new - ours)
    whole = [name for name in _FOLDERS if not (folder / name).exists()]
    return [*whole, *sorted(name for name in new | ours if name.partition("/")[0] not in whole)]


def _files(folder: Path) -> set[str]:
    paths = (path for name in _FOLDERS for path in (folder / name).rglob("*"))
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


def provenance(command: str, arguments: Mapping[str, Any], *models: Model) -> dict[str, Any]:
    """The contents of `run.json`."""
    packages = ("iclprobe", "torch", "transformer-lens", "numpy", "pandas")
    records = [
        {"weights_sha256": m.fingerprint(), "accelerator": accelerator_record(m)} for m in models
    ]
    run = {
        "command": command,
        "arguments": dict(arguments),
        "seed": arguments.get("seed"),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
        "device": str(models[0].device) if models else "cpu",
        "models": [
            {"name": m.name, "reference": m.reference_name, **own}
            for m, own in zip(models, records, strict=True)
        ],
    }
    return run | (records[0] if len(models) == 1 else {})


def write_table(table: pd.DataFrame, path: Path) -> None:
    """A spreadsheet would run text that starts like a formula, so such text gets an apostrophe."""

    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    text = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    safe = table.copy()
    safe[text] = table[text].map(as_text)
    write_atomically(path, safe.to_csv(index=False, float_format="%.6g").encode(errors="replace"))


def file_stems(names: Iterable[str], unfit: str = r'[/\\:*?"<>|\x00-\x1f]') -> dict[str, str]:
    """A user's names may hold a slash. Those that are alike without such marks are numbered."""
    stems: dict[str, str] = {}
    for name in dict.fromkeys(names):
        plain, taken = re.sub(unfit, "-", name), {own.casefold() for own in stems.values()}
        numbered = chain([plain], (f"{plain}-{number}" for number in count(2)))
        stems[name] = next(stem for stem in numbered if stem.casefold() not in taken)
    return stems


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return number(value, digits_for(abs(value)))
    return number(value) if value is None or value is pd.NA else str(value)


def _save(figures: Mapping[str, Figure], folder: Path) -> dict[str, str]:
    """Write each figure's files, and give the address that shows it in the page."""
    saved = as_files(list(figures.values()), STYLE, cores=torch.get_num_threads())
    addresses = {}
    for (name, stem), files in zip(file_stems(figures).items(), saved, strict=True):
        for suffix, content in files.items():
            write_atomically(folder / f"{stem}.{suffix}", content)
        addresses[name] = f"data:image/png;base64,{base64.b64encode(files['png']).decode()}"
    return addresses


def _template(path: str | Path) -> jinja2.Template:
    """One of ours by its name, or a paper's own by its path."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "records": lambda table: table.to_dict("records")}
    environment.filters |= {"spoken": spoken, "cell": _cell}
    environment.globals |= {"interval": interval, "template_at": _template}
    return environment.from_string((_TEMPLATES / path).read_text(encoding="utf-8"))


REPORT = "report.html"
# The page moves in last, so a folder that has one is complete.
_RECORDS = ("run.json", REPORT)
ENTRIES = (*_FOLDERS, *_RECORDS)


def refuse_foreign_entries(folder: Path, command: str | None = None) -> None:
    """Even under --overwrite, replace only what iclprobe (or its `command`) wrote.

    A paper's folder has `figures` and `tables` too.
    """
    if not ((run := _last_run(folder)) and command in (None, run.get("command"))):
        writer = f"a {command}" if command else "iclprobe"
        refuse_foreign((folder / name for name in ENTRIES), writer)
    inner = (folder / name for name in _FOLDERS)
    refuse_foreign(path for path in inner if path.is_symlink() or not path.is_dir())
