"""Maps from a token's values to the features that a model's `W_E` reads.

Beside the raw value there are the *codes* of Assumption 2 in Abernethy et al. (2023): unit
vectors that are nearly orthogonal for values `epsilon` or more apart. None of them uses a
library's random generator, so a checkpoint means the same in every release.
"""

from abc import abstractmethod
from dataclasses import dataclass
from math import ceil
from typing import Annotated, Literal, Self

import numpy as np
import torch
from jaxtyping import Float
from pydantic import Field, model_validator
from torch import Tensor

from ..base.errors import InputError
from ..base.settings import Settings
from ..tasks import Batch, Task
from ..tasks.prompts.task import PromptTask
from ..tasks.tokens import TokenTask

MAX_CODE_WIDTH = 8192


class Raw(Settings):
    """The values themselves, or one feature for each symbol where the values name symbols."""

    name: Literal["raw"] = "raw"

    def features(self, task: Task) -> int:
        return task.symbols if isinstance(task, TokenTask | PromptTask) else task.channels

    def encode(self, task: Task, batch: Batch) -> Float[Tensor, "batch pos feature"]:
        return self.of_values(task, batch.values)

    def of_values(
        self, task: Task, values: Float[Tensor, "batch pos channel"]
    ) -> Float[Tensor, "batch pos feature"]:
        if isinstance(task, TokenTask | PromptTask):
            return (values == torch.arange(task.symbols, device=values.device)).double()
        return values


class LabelsApart(Settings):
    """The raw features, with those of the tokens in the set `labels` in channels of their own."""

    name: Literal["labels-apart"] = "labels-apart"

    def features(self, task: Task) -> int:
        return 2 * Raw().features(task)

    def encode(self, task: Task, batch: Batch) -> Float[Tensor, "batch pos feature"]:
        raw, labels = Raw().encode(task, batch), batch.mask("labels")[..., None]
        return torch.cat([raw * ~labels, raw * labels], dim=-1)


class Code(Settings):
    """A token's values, followed by the code of each."""

    epsilon: float = Field(1e-5, ge=1e-9)
    """Values this far apart are meant to be told apart."""
    additive: bool = False
    """Whether a label gets, in features of its own, the sum of its summands' codes (Lemma 2).

    That reads the hidden hypothesis, and so reveals more than the scalar label does.
    """

    @property
    @abstractmethod
    def width(self) -> int:
        """Numbers in one value's code."""

    @abstractmethod
    def code(self, values: Float[Tensor, "..."]) -> Float[Tensor, "... code"]:
        """A unit vector for each value, in float64."""

    def features(self, task: Task) -> int:
        if self.additive and not task.has_additive_labels:
            raise InputError(f"additive labels need sums of tokens, which {task.name} lacks")
        return task.channels * (1 + self.width) + self.additive * self.width

    def encode(self, task: Task, batch: Batch) -> Float[Tensor, "batch pos feature"]:
        codes = self.code(batch.values).flatten(2)
        codes = task.additive_codes(batch, codes) if self.additive else codes
        return torch.cat([batch.values, codes], dim=-1)


class Buckets(Code):
    """One feature for each interval of length `epsilon`. Values past `limit` share the last."""

    name: Literal["buckets"] = "buckets"
    epsilon: float = Field(0.0625, ge=1e-9)
    limit: float = Field(4.0, gt=0, le=1e9)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width > MAX_CODE_WIDTH:
            raise ValueError(
                f"{self.width:,} buckets are past the limit of {MAX_CODE_WIDTH:,}; "
                "raise epsilon or lower limit"
            )
        return self

    @property
    def width(self) -> int:
        return ceil(2 * self.limit / self.epsilon)

    def code(self, values: Float[Tensor, "..."]) -> Float[Tensor, "... code"]:
        bucket = ((values.double() + self.limit) / self.epsilon).floor().clamp(0, self.width - 1)
        return (bucket[..., None] == torch.arange(self.width, device=values.device)).double()


class RandomVectors(Code):
    """A vector of random signs for each interval of length `epsilon`, from a hash of its index."""

    name: Literal["random"] = "random"
    dimensions: int = Field(32, ge=1, le=MAX_CODE_WIDTH)

    @property
    def width(self) -> int:
        return self.dimensions

    def code(self, values: Float[Tensor, "..."]) -> Float[Tensor, "... code"]:
        bucket = (values.double() / self.epsilon).floor().long().cpu()
        counter = bucket[..., None] * MAX_CODE_WIDTH + torch.arange(self.width)
        bits = _splitmix64(counter.numpy().view(np.uint64)) >> np.uint64(63)
        signs = 2 * torch.from_numpy(bits.astype(np.float64)) - 1
        return signs.to(values.device) / self.width**0.5


class Fourier(Code):
    """Cosines and sines whose inner product approximates a Gaussian kernel.

    The frequencies are evenly spaced quantiles of the kernel's spectrum, in place of draws from
    it. The kernel has fallen to 0.04 at a distance of `epsilon`.
    """

    name: Literal["fourier"] = "fourier"
    frequencies: int = Field(8, ge=1, le=MAX_CODE_WIDTH // 2)

    @property
    def width(self) -> int:
        return 2 * self.frequencies

    def code(self, values: Float[Tensor, "..."]) -> Float[Tensor, "... code"]:
        levels = (torch.arange(self.frequencies, dtype=torch.float64) + 0.5) / self.frequencies
        frequencies = torch.special.ndtri((1 + levels) / 2) * 2.5 / self.epsilon
        phases = values.double()[..., None] * frequencies.to(values.device)
        return torch.cat([phases.cos(), phases.sin()], dim=-1) / self.frequencies**0.5


Encoding = Annotated[
    Raw | LabelsApart | Buckets | RandomVectors | Fourier, Field(discriminator="name")
]


def _splitmix64(counter: np.ndarray) -> np.ndarray:
    """The output of Vigna's SplitMix64 generator, seeded with 0, at step `counter` + 1."""
    mixed = (counter + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


@dataclass(frozen=True)
class Separation:
    """The three quantities that Assumption 2 bounds, over every pair of some values."""

    far: float
    """The largest absolute inner product of values `epsilon` or more apart."""
    near: float
    """The smallest inner product of values less than `epsilon` apart."""
    norm_error: float

    def holds(self, tau: float) -> bool:
        return self.far < 1 / (2 * tau) and self.near >= 0 and self.norm_error < 1e-9


def separation(encoding: Code, values: Float[Tensor, " value"]) -> Separation:
    """Check Assumption 2 on `values`. It says nothing of values that are not among them."""
    codes = encoding.code(values)
    products = codes @ codes.T
    apart = (values[:, None] - values).abs() >= encoding.epsilon
    return Separation(
        far=float(products.where(apart, 0.0).abs().max()),
        near=float(products[~apart].min()),
        norm_error=float((products.diagonal() - 1).abs().max()),
    )
