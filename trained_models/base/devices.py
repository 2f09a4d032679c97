"""Choosing where a model runs."""

import re

import torch

from .errors import InputError


def resolve_device(name: str = "auto") -> torch.device:
    """`auto` is CUDA if present, else the CPU. Apple's MPS has given wrong numbers: not offered."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"unknown device {name!r}; choose auto, cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name!r} is not available on this machine; use --device cpu")
    return device
