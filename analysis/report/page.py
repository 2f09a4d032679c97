"""Writing a run's folder: `report.html`, `run.json`, `tables/` and `figures/`."""

import base64
import json
import platform
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
import torch

from iclprobe.circuits.engine.native import accelerator_record
from iclprobe.trained_models.base.files import write_atomically
from iclprobe.trained_models.network.model import Model

from ..figures.saving import Drawing, as_files
from ..figures.style import STYLE
from ..phrases import digits_for, interval, number, spoken
from .folder import FOLDERS, REPORT, files_in

_TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Page:
    """A template sees `context`, and `tables`, `figures` (as image addresses) and `run`."""

    template: str | Path
    run: Mapping[str, Any]
    tables: Mapping[str, pd.DataFrame]
    figures: Mapping[str, Drawing]
    context: Mapping[str, Any] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        """Write into the scratch folder that `report_folder` yields."""
        for name in FOLDERS:
            (folder / name).mkdir()
        for name, stem in file_stems(self.tables).items():
            write_table(self.tables[name], folder / "tables" / f"{stem}.csv")
        images = _save(self.figures, folder / "figures")
        run = json.dumps({**self.run, "files": sorted(files_in(folder))}, indent=1)
        write_atomically(folder / "run.json", f"{run}\n".encode())
        html = _template(self.template)
        page = html.render(**self.context, tables=self.tables, figures=images, run=self.run)
        write_atomically(folder / REPORT, page.encode(errors="replace"))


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


def _save(figures: Mapping[str, Drawing], folder: Path) -> dict[str, str]:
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
