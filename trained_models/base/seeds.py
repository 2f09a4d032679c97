"""Independent random streams from one seed. Global generators are never used."""

import hashlib
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

Choice = TypeVar("Choice")


def plain(number: Any) -> Any:
    """A whole number as Python's own, whether it came from NumPy, from torch or as a float."""
    number = number.item() if getattr(number, "shape", None) == () else number
    return int(number) if isinstance(number, float) and number.is_integer() else number


def stream(seed: int, *purpose: object) -> torch.Generator:
    """The CPU generator for one `purpose`, so that no draw depends on the order of others."""
    key = "/".join(str(part) for part in (plain(seed), *purpose))
    digest = hashlib.sha256(key.encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


def normal(generator: torch.Generator, *shape: int) -> torch.Tensor:
    """In float32 whatever torch's default is, since another type would give other draws."""
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def uniform(generator: torch.Generator, *shape: int) -> torch.Tensor:
    """From 0 to 1, and likewise in float32."""
    return torch.rand(shape, generator=generator, dtype=torch.float32)


def one_of(choices: Sequence[Choice], generator: torch.Generator) -> Choice:
    return choices[int(torch.randint(len(choices), (), generator=generator))]
