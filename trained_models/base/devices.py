"""Choosing where a model runs, and under which of torch's global modes."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal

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
    """For every public call: gradients on, full precision and new tensors on the CPU.

    The default dtype is left alone, since a user's own task may rely on it.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # This turns gradients on too.
        stack.enter_context(products("float32"))
        if torch.get_default_device().type != "cpu":  # The mode slows every call a little.
            stack.enter_context(torch.device("cpu"))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def products(on_gpu: Precision) -> Iterator[None]:
    """TF32 keeps three digits: enough to train, but not to measure an effect or check a copy.

    A CPU may use bfloat16 under torch's `medium` precision, and is always set to float32.
    """
    gpu, is_quick = torch.backends.cuda.matmul, on_gpu == "tf32"
    with ExitStack() as undo:
        if hasattr(gpu, "fp32_precision"):  # Torch 2.9 replaced the setting.
            cpu = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
            for own, precision in (gpu, "tf32" if is_quick else "ieee"), (cpu, "ieee"):
                undo.callback(_restore, own, own.fp32_precision)
                own.fp32_precision = precision
        else:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if is_quick else "highest")
        yield


def _restore(backend: Any, precision: str) -> None:
    """One that was inherited from torch's general setting goes on following that."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision
