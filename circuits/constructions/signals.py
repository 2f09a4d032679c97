"""Affine functions of named residual subspaces: the algebra in which weights are written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.network.sites import Site


@dataclass(frozen=True, eq=False)
class Subspace:
    """What one part of the model writes. Parts that add to one name share its columns."""

    name: str
    columns: slice
    writer: Site
    positional: bool
    """Whether what it holds is the same in every prompt."""

    @property
    def size(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def step(self) -> int:
        """When it is written: the embedding at -1, layer l's heads at 2l, and its MLP at 2l + 1."""
        layer = self.writer.layer
        return -1 if layer is None else 2 * layer + (self.writer.component == "mlp")


@dataclass(frozen=True, eq=False)
class Signal:
    """A vector at each position, which one linear read of the residual stream gives.

    Signals add and subtract (with each other, numbers and vectors), scale by numbers and vectors,
    multiply by a matrix on the right, and slice. A width of 1 broadcasts.
    """

    reads: Mapping[Subspace, Tensor] = field(repr=False)
    bias: Tensor = field(repr=False)

    # Makes `array * signal` come here, instead of NumPy's building an array of signals.
    __array_ufunc__ = None

    @property
    def width(self) -> int:
        return len(self.bias)

    def __repr__(self) -> str:
        return f"Signal(width={self.width}, reads={[space.name for space in self.reads]})"

    def __matmul__(self, matrix: Any) -> "Signal":
        matrix = as_numbers(matrix)
        if matrix.ndim not in (1, 2) or len(matrix) != self.width:
            raise InputError(
                f"cannot multiply {self} by shape {tuple(matrix.shape)}; give {self.width} rows"
            )
        matrix = matrix.reshape(self.width, -1)
        return _mapped(lambda own: own @ matrix, self)

    def __getitem__(self, columns: int | slice | Tensor) -> "Signal":
        kept = torch.arange(self.width)[columns].reshape(-1)
        return _mapped(lambda own: own[..., kept], self)

    def __add__(self, other: Any) -> "Signal":
        return _mapped(torch.add, *aligned(self, other))

    def __mul__(self, factor: Any) -> "Signal":
        if isinstance(factor, Signal):
            raise InputError("a product of signals is not linear; use attend or relu to form it")
        left, right = aligned(self, factor)
        return _mapped(lambda own: own * right.bias, left)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Signal":
        return self * -1

    def __sub__(self, other: Any) -> "Signal":
        return self + -as_signal(other)

    def __rsub__(self, other: Any) -> "Signal":
        return -self + other

    def __truediv__(self, divisor: Any) -> "Signal":
        return self * (1 / as_numbers(divisor))

    def sum(self) -> "Signal":
        return self @ torch.ones(self.width)

    def matrix(self, d_model: int) -> Float[Tensor, "model width"]:
        """The weights that read this signal, less its bias, from a stream of that width."""
        matrix = self.bias.new_zeros(d_model, self.width)
        for space, rows in self.reads.items():
            matrix[space.columns] = rows  # Not +=: writers of one name are read together.
        return matrix

    def read(self, resid: Float[Tensor, "*batch model"]) -> Float[Tensor, "*batch width"]:
        """The signal's value in the assembled model's residual activations."""
        return resid.cpu().double() @ self.matrix(resid.shape[-1]) + self.bias


def as_numbers(data: Any) -> Tensor:
    return torch.as_tensor(data, dtype=torch.float64).clone()  # The caller may change its own.


def as_signal(data: Any) -> Signal:
    """A signal as it is, or a number or vector as a constant one."""
    if isinstance(data, Signal):
        return data
    if (constant := as_numbers(data)).ndim > 1:
        raise InputError(f"expected a number or a vector, got shape {tuple(constant.shape)}")
    return Signal({}, constant.reshape(-1))


def aligned(left: Any, right: Any) -> tuple[Signal, Signal]:
    """Both as signals of one width."""
    left, right = as_signal(left), as_signal(right)
    if left.width == right.width:
        return left, right
    if left.width == 1:
        return left @ torch.ones(1, right.width), right
    if right.width == 1:
        return left, right @ torch.ones(1, left.width)
    raise InputError(f"{left} and {right} differ in width; make them equal, or one of them 1")


def stack(*signals: Any) -> Signal:
    """The signals side by side, as one."""
    parts = [as_signal(signal) for signal in signals] or [as_signal([])]
    return _mapped(lambda *each: torch.cat(each, dim=-1), *parts)


def _mapped(linear: Callable[..., Tensor], *signals: Signal) -> Signal:
    """Apply a map to the biases, and to the matrices that read each subspace.

    The many writers of one name share a matrix, and go on sharing, or memory would grow as their
    square. A subspace that has cancelled is dropped, so that it is not declared as an edge.
    """
    reads: dict[Subspace, Tensor] = {}
    made: dict[tuple[int, ...], Tensor | None] = {}
    for space in {space: None for signal in signals for space in signal.reads}:
        if (key := tuple(id(signal.reads.get(space)) for signal in signals)) not in made:
            matrix = linear(
                *(s.reads.get(space, s.bias.new_zeros(space.size, s.width)) for s in signals)
            )
            made[key] = matrix if matrix.any() else None
        if (shared := made[key]) is not None:
            reads[space] = shared
    return Signal(reads, linear(*(signal.bias for signal in signals)))
