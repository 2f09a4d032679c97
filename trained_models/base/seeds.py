"""Independent random streams from one seed. Global generators are never used."""

import hashlib
from collections.abc import Sequence
from typing import TypeVar

import torch

Choice = TypeVar("Choice")


def stream(seed: int, *purpose: object) -> torch.Generator:
    """The CPU generator for one `purpose`, so that no draw depends on the order of others."""
    key = "/".join(str(part) for part in (seed, *purpose))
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
