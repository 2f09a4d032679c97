"""A run's folder: a checkpoint, and the findings beside it. It is the only record of progress."""

import json
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from iclprobe.circuits.engine.native import accelerator_record
from iclprobe.trained_models.base.errors import InputError, one_line
from iclprobe.trained_models.base.files import refuse_foreign, write_atomically
from iclprobe.trained_models.loading.checkpoint import CONFIG, RESUME, read_checkpoint, read_config
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.training import run as training
from iclprobe.trained_models.training.folder import read_state

from ..plugins import digest
from ..processes import Tell
from ..theory import chosen_programs, chosen_roles, tasks_of
from ..verdicts.budget import Budget
from ..verdicts.findings import Measurements
from ..verdicts.measuring import assess
from ..verdicts.rule import THRESHOLDS
from .grid import GridRun

FINDINGS = "findings.json"
FINISHED = "finished"


class Workplace(NamedTuple):
    device: str
    accelerator: dict[str, object]


def run_folder(sweep: Path, run: GridRun) -> Path:
    return sweep / "runs" / run.name


def state(run: GridRun, folder: Path) -> str:
    """How far the run has come. Raises if the folder holds the work of another recipe."""
    refuse_foreign(filter(_is_foreign, [folder / FINDINGS]))
    try:
        if (folder / RESUME).exists():
            _require_recipe(read_state(folder / RESUME)["recipe"], run)
            return "partly trained"
        if not (folder / CONFIG).exists():
            return "new"
        _require_recipe((read_config(folder).training or {}).get("recipe"), run)
        return "trained" if read_findings(run, folder) is None else FINISHED
    except InputError as error:
        cause = str(error).partition("; ")[0]
        raise InputError(
            f"{folder}: {cause}; delete that folder, or choose another --out"
        ) from None


def complete(run: GridRun, folder: Path, device: str, on_step: Tell) -> str:
    """Do what is left of the run, in a worker. Returns why it failed, or "" if it did not.

    `on_step` is called at every step: with the stage that was reached, or None if there is no news.
    """
    steps = run.recipe.training.steps

    def trained(step: int, curve: list[training.Point]) -> None:
        on_step(f"step {step}/{steps}" if curve[-1]["step"] == step else None)

    # The order of sums depends on the thread count in probing too.
    torch.set_num_threads(run.recipe.training.threads)
    try:
        with tasks_of(run.plugin.theories):
            if state(run, folder) == FINISHED:
                return ""
            model = training.train(run.recipe, folder, resume=True, device=device, on_step=trained)
            on_step("probing")
            found = assess(
                model.to(device), roles=run.plugin.roles, prompts=run.prompts, seed=run.probe_seed
            )
            _write_findings(run, found, folder)
    except Exception as error:  # Whatever goes wrong here concerns this run alone.
        return one_line(error)
    return ""


def complete_in(sweep: Path, device: str, run: GridRun, on_step: Tell) -> str:
    return complete(run, run_folder(sweep, run), device, on_step)


def read_findings(run: GridRun, folder: Path) -> tuple[Measurements, Workplace] | None:
    """The findings and where they were made, if they are of these weights and settings."""
    model = read_checkpoint(folder)
    roles = chosen_roles(model.task, run.plugin.roles)
    programs = chosen_programs(model.task, run.plugin.roles)
    try:
        stored = json.loads((folder / FINDINGS).read_bytes())
        if stored["of"] != _identity(run, model):
            return None
        tables = {
            name: pd.DataFrame(table["columns"]).astype(table["dtypes"])
            for name, table in stored["tables"].items()
        }
        where = Workplace(stored["device"], stored["accelerator"])
        found = Measurements(model, run.prompts, run.probe_seed, roles, tables, programs=programs)
        return replace(found, map=Budget.of(model, run.prompts).map), where
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None  # Findings are cheap to make again.


def _write_findings(run: GridRun, found: Measurements, folder: Path) -> None:
    """One file, so that it is whole or absent. Python's JSON keeps every digit, and NaN."""
    tables = {
        name: {"dtypes": table.dtypes.astype(str).to_dict(), "columns": table.to_dict("list")}
        for name, table in found.tables.items()
    }
    stored = {
        "of": _identity(run, found.model),
        "device": str(found.model.device),
        "accelerator": accelerator_record(found.model),
        "tables": tables,
    }
    write_atomically(folder / FINDINGS, json.dumps(stored).encode())


def _identity(run: GridRun, model: Model) -> dict[str, Any]:
    """Everything that the findings depend on."""
    plugin = run.plugin
    return {
        "weights_sha256": model.fingerprint(),
        "prompts": run.prompts,
        "seed": run.probe_seed,
        "roles": [role.label for role in chosen_roles(model.task, plugin.roles)],
        "programs": [own.name for own in chosen_programs(model.task, plugin.roles)],
        "thresholds": asdict(THRESHOLDS),
        "iclprobe": version("iclprobe"),
        **({"plugin_sha256": digest(plugin.source + plugin.imported)} if plugin.path else {}),
    }


def _is_foreign(findings: Path) -> bool:
    """One of ours that was cut short still starts as they all do, and is made again."""
    start = b'{"of": {"weights_sha256"'
    return findings.exists() and not start.startswith(findings.read_bytes()[: len(start)])


def _require_recipe(stored: Any, run: GridRun) -> None:
    if stored is None:
        raise InputError("its checkpoint was not trained from a recipe")
    if difference := run.recipe.difference(stored):
        raise InputError(f"it was run with {difference}")
