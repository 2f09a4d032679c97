"""Reading the tensors that another program saved, without running anything in the file."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..base.errors import InputError
from ..base.memory import is_out_of_memory

MAX_WEIGHTS_BYTES = 4 * 2**30

_HOLDERS = ("model_state_dict", "state_dict", "model")
"""Where training scripts put the weights, beside the optimiser's state."""
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")
"""What `DistributedDataParallel` and `torch.compile` put before every name."""


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    """A state dict, and whatever else the file holds around it."""
    if max(path.stat().st_size, _unpacked_size(path)) > MAX_WEIGHTS_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_WEIGHTS_BYTES // 2**30} GiB")
    stored = _load(path)
    around = stored if isinstance(stored, Mapping) else {}
    tensors = next(
        (around[key] for key in _HOLDERS if isinstance(around.get(key), Mapping)), around
    )
    if not tensors or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise InputError(f"{path} holds no state dict; save model.state_dict()")
    if any(tensor.layout != torch.strided or tensor.is_meta for tensor in tensors.values()):
        raise InputError(f"{path} holds sparse or empty tensors; save dense ones")
    return {_WRAPPERS.sub("", str(name)): tensor for name, tensor in tensors.items()}, around


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The library maps a file by its name, which it takes only in UTF-8."""
    if str(path).isprintable():
        return safetensors.torch.load_file(path)
    return safetensors.torch.load(path.read_bytes())


def widened(weight: Tensor) -> Tensor:
    """A copy that is free of the file. Widening half precision is exact."""
    dtype = torch.float32 if weight.dtype in (torch.float16, torch.bfloat16) else weight.dtype
    return weight.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)


def _unpacked_size(path: Path) -> int:
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(entry.file_size for entry in archive.infolist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return 0


def _load(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            return read_safetensors(path)
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can raise almost anything.
        if isinstance(error, PermissionError) or is_out_of_memory(error):
            raise
        found = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and found:
            raise InputError(
                f"{path} holds a {found[1]}, and opening that could run code; "
                "save model.state_dict() alone"
            ) from None
        raise InputError(
            f"{path} is damaged, or not from torch.save or safetensors; copy it again"
        ) from None
