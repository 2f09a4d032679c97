"""Checkpoint format 1: a folder with `config.json` and `model.safetensors`. It holds no code."""

import json
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch

from ..base.errors import InputError
from ..base.files import expanded, folder_name, refuse_foreign, staged, write_atomically
from ..base.settings import read_json
from ..network.config import FORMAT, Config
from ..network.model import Model
from ..tasks import as_trained
from ..tasks.prompts.task import PromptTask
from .tensor_files import MAX_WEIGHTS_BYTES, read_safetensors, widened

CONFIG, WEIGHTS, RESUME = "config.json", "model.safetensors", "resume.pt"


def save(model: Model, folder: str | Path, *, overwrite: bool = False) -> None:
    """Write `model` as a checkpoint folder."""
    if isinstance(model.task, PromptTask):
        raise InputError(
            f"a checkpoint cannot hold {model.task.file} or a tokenizer; load {model.name} by name"
        )
    folder = expanded(folder)
    with staged(folder, (WEIGHTS, CONFIG), overwrite) as stage:
        if not holds_checkpoint(folder):
            refuse_foreign([folder / CONFIG, folder / WEIGHTS])
        write_checkpoint(model, stage)


def holds_checkpoint(folder: Path) -> bool:
    """Whether iclprobe wrote its config. A Hugging Face model's files have the same names."""
    with suppress(InputError):
        match read_json(folder / CONFIG):
            case {"format": int(), "task": dict(), "model": dict()}:
                return True
    return False


def write_checkpoint(model: Model, folder: Path) -> None:
    """The config goes last, so a folder that has one is complete, and never of two runs."""
    tensors = {
        name: weight.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, weight in model.weights.items()
    }
    weights = safetensors.torch.save(tensors)
    stored = model.config.model_dump(mode="json") | {"model": model.shape.stored()}
    config = json.dumps({k: v for k, v in stored.items() if v is not None}, indent=1) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).unlink(missing_ok=True)
    write_atomically(folder / WEIGHTS, weights)
    write_atomically(folder / CONFIG, config.encode())


def read_config(folder: Path) -> Config:
    path = folder / CONFIG
    if not path.exists():
        raise InputError(
            f"{folder} is not a checkpoint: it has no {CONFIG}; "
            "if its training was cut short, finish it with --resume"
        )
    stored = read_json(path)
    version = stored.get("format") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{path} is format {version}, and this release reads up to format {FORMAT}; "
            "upgrade iclprobe"
        )
    if version is None:
        raise InputError(f'{path} is not an iclprobe config: it lacks "format": {FORMAT}')
    return Config.parse(as_trained(stored), str(path))


def read_checkpoint(folder: Path) -> Model:
    config, path = read_config(folder), folder / WEIGHTS
    if not path.is_file():
        raise InputError(f"{path} is missing; copy the whole checkpoint folder")
    if path.stat().st_size > MAX_WEIGHTS_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_WEIGHTS_BYTES // 2**30} GiB")
    try:
        stored = read_safetensors(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}); copy it again") from None
    weights = {name: widened(weight) for name, weight in stored.items()}
    try:
        return Model(config, weights, folder_name(folder))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
