"""Run folders of Garg et al. (2022), and of Bai et al. (2023), whose code extends theirs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.loading.importing import Converted, Importer
from iclprobe.trained_models.tasks import Task

from .run_config import CONFIG, Run
from .run_tasks import SPARSE, chosen_task
from .run_weights import READ_IN, converted

STATE = "state.pt"


def weights_in(folder: Path) -> Path:
    """`state.pt`, which is saved most often, or else the last of the kept `model_N.pt`."""
    if (folder / STATE).is_file():
        return folder / STATE
    if kept := [path for path in folder.glob("model_*.pt") if _step_of(path) is not None]:
        return max(kept, key=lambda path: _step_of(path) or 0)
    if runs := sorted(folder.glob(f"*/{CONFIG}")):
        raise InputError(
            f"{folder} is a folder of runs; give one of them, such as {runs[0].parent}"
        )
    raise InputError(
        f"{folder} has no {STATE} or model_N.pt; give a run's folder, or a state dict's file"
    )


def _step_of(path: Path) -> int | None:
    found = re.fullmatch(r"model_([0-9]+)\.pt", path.name)
    return int(found[1]) if found else None


def _history(run: Run, path: Path, step: object) -> list[str]:
    """Where the model came from, and how its training differs from the task as probed."""
    if numbered := _step_of(path):
        step = numbered
    training, authors = run.training, "Garg" if run.is_gargs else "Bai"
    names = dict.fromkeys(entry.name for entry in training.entries)
    at = f", at step {step:,}" if isinstance(step, int) else ""
    found = [f"Imported from {path.name} of a run of {authors} et al.'s {' and '.join(names)}{at}."]
    dims, points = training.curriculum.dims, training.curriculum.points
    if isinstance(step, int) and (dims.at(step), points.at(step)) != (dims.end, points.end):
        found.append(
            f"WARNING: its curriculum had reached only {dims.at(step)} of {dims.end} dimensions "
            f"and {points.at(step)} of {points.end} examples."
        )
    if training.num_tasks or training.num_training_examples:
        found.append("It was trained on a fixed pool, and is probed on fresh draws.")
    if training.lasso_guided_opt and SPARSE in names and run.model.layout == "encoder":
        found.append("A second loss trained it to hold w in its stream (lasso_guided_opt).")
    return found


def _convert(
    path: Path, tensors: Mapping[str, Tensor], around: Mapping[str, Any], wanted: Task | str | None
) -> Converted:
    run = Run.read(path.with_name(CONFIG))
    task, changes = chosen_task(run, wanted)
    model = converted(run.model, tensors, path, task)
    history = _history(run, path, around.get("train_step"))
    return replace(model, notes=[*history, *changes, *model.notes])


IMPORTER = Importer("a run of Garg et al. or Bai et al.", CONFIG, READ_IN, weights_in, _convert)
