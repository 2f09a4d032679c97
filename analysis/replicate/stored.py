"""Result tables of the experiments that need training or a language model: shipped, or fresh."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from iclprobe.probes.segment.language_model import LanguageModel
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.files import refuse_foreign, staged, write_atomically
from iclprobe.trained_models.base.settings import read_json
from iclprobe.trained_models.network.model import Model

from ..report.folder import own_provenance
from ..report.page import provenance, write_table
from ..verdicts.rule import THRESHOLDS
from .experiment import Setup

PROVENANCE = "provenance.json"


@dataclass(frozen=True)
class StoredTables:
    tables: Mapping[str, pd.DataFrame]
    provenance: Mapping[str, Any]
    is_fresh: bool = True


def results(
    tables: Mapping[str, pd.DataFrame], models: Mapping[str, Model], prompts: int, seed: int
) -> StoredTables:
    """The tables, with what is needed to check and to remake them."""
    record = provenance("replicate --retrain", {"prompts": prompts, "seed": seed}, *models.values())
    record["thresholds"] = asdict(THRESHOLDS)
    record["models"] = [
        {"name": name, "weights_sha256": model.fingerprint(), "training": model.config.training}
        for name, model in models.items()
    ]
    return StoredTables(tables, record)


def language_results(
    tables: Mapping[str, pd.DataFrame], lm: LanguageModel, prompts: int, seed: int
) -> StoredTables:
    record = provenance("replicate --retrain", {"prompts": prompts, "seed": seed})
    record["versions"]["transformers"] = version("transformers")
    record["device"] = str(lm.device)
    record["language_model"] = {"name": lm.name, "weights_sha256": lm.fingerprint()}
    return StoredTables(tables, record)


def obtain(
    shipped: Path, setup: Setup, remake: Callable[[Setup, Path], StoredTables]
) -> StoredTables:
    """Fresh tables are read back from the disk too, so shipping them changes no number."""
    if setup.retrain is None:
        return replace(_read(shipped), is_fresh=False)
    folder = _results_folder(shipped, setup.retrain)
    _write(remake(setup, setup.retrain / shipped.name), folder)
    return _read(folder)


def require_replaceable(shipped: Path, retrain: Path) -> None:
    """Before any work: the fresh tables will have the names of the shipped ones."""
    _refuse_foreign_files(_results_folder(shipped, retrain), _entries(_listed(shipped)))


def origin(name: str, setup: Setup, found: StoredTables) -> list[str]:
    """The remarks that say where the numbers come from."""
    record = found.provenance
    how = (
        f"{record['arguments']['prompts']:,} prompts a sample with seed {record['seed']}, under "
        f"iclprobe {record['versions']['iclprobe']} and torch {record['versions']['torch']}"
    )
    if lm := record.get("language_model"):
        how = f"{lm['name']}, {how}"
        if found.is_fresh:
            return [f"Measured in this run: {how}."]
    elif setup.retrain is not None:
        return [f"Measured in this run, on the trainings in {setup.retrain / name}: {how}."]
    setup.announce(f"{name} is not run here, but read from shipped tables of seed {record['seed']}")
    remarks = [
        f"Not run here: this section reads result tables that ship with iclprobe, measured on "
        f"{record['created'][:10]} ({how}). To remake them: iclprobe replicate {name} --retrain DIR"
    ]
    if "verdicts" in found.tables and record["thresholds"] != asdict(THRESHOLDS):
        remarks.append("Their verdicts were given under other thresholds than this version's.")
    return remarks


def _results_folder(shipped: Path, retrain: Path) -> Path:
    return retrain / "results" / shipped.name


def _entries(tables: Iterable[str]) -> list[str]:
    """The provenance moves in last, so a folder that has one is complete."""
    return [*(f"{name}.csv" for name in tables), PROVENANCE]


def _listed(folder: Path) -> list[str]:
    return list(own_provenance(folder / PROVENANCE).get("tables", ()))


def _refuse_foreign_files(folder: Path, entries: list[str]) -> None:
    own = _entries(listed) if (listed := _listed(folder)) else []
    refuse_foreign((folder / name for name in entries if name not in own), option="--retrain")


def _write(found: StoredTables, folder: Path) -> None:
    entries = _entries(found.tables)
    with staged(folder, entries, overwrite=True) as stage:
        _refuse_foreign_files(folder, entries)
        for name, table in found.tables.items():
            write_table(table, stage / f"{name}.csv")
        record = {**found.provenance, "tables": list(found.tables)}
        write_atomically(stage / PROVENANCE, f"{json.dumps(record, indent=1)}\n".encode())


def _read(folder: Path) -> StoredTables:
    if not (folder / PROVENANCE).exists():
        raise InputError(
            f"the result tables of {folder.name} are missing; "
            f"remake them with: iclprobe replicate {folder.name} --retrain DIR"
        )
    record = read_json(folder / PROVENANCE)
    # A user's task may be called 2019, or None.
    read = partial(pd.read_csv, converters={"task": str})
    return StoredTables({name: read(folder / f"{name}.csv") for name in record["tables"]}, record)
