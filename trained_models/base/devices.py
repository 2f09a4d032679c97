"""Choosing where a model runs, and under which of torch's global modes."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Literal

import torch

from .errors import InputError

Precision = Literal["float32", "tf32"]


def resolve_device(name: str = "auto") -> torch.device:
    """`auto` is CUDA if present, else the CPU. Apple's MPS has given wrong numbers: not offered."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"unknown device {name!r}; choose auto, cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name!r} is not available on this machine; use --device cpu")
    if device.type == "cuda":
        try:  # A build of torch lists even the cards for which it has no kernels.
            torch.ones(1, device=device).cpu()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"torch {torch.__version__} cannot run on {name} ({cause}); install a build for "
                "this card, or use --device cpu"
            ) from None
    return device


def own_stream(device: torch.device) -> AbstractContextManager[object]:
    """Work on a GPU that is launched under it can be recorded, and can overlap other work."""
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext()


@contextmanager
def usual_modes() -> Iterator[None]:
    """For every public call: gradients on, no autocast and no TF32, whatever the caller has set.

    The default dtype is left alone, since a user's own task may rely on it.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # This turns gradients on too.
        stack.enter_context(gpu_products("float32"))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def gpu_products(precision: Precision) -> Iterator[None]:
    """TF32 keeps three digits: enough to train, but not to measure an effect or check a copy."""
    matmul = torch.backends.cuda.matmul
    is_new = hasattr(matmul, "fp32_precision")  # Torch 2.9 replaced the setting.
    setting, values = (
        ("fp32_precision", ("ieee", "tf32")) if is_new else ("allow_tf32", (False, True))
    )
    before = getattr(matmul, setting)
    setattr(matmul, setting, values[precision == "tf32"])
    try:
        yield
    finally:
        setattr(matmul, setting, before)
