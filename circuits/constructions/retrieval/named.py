"""The retrieval constructions by name, and the parameters that each takes."""

from typing import Literal, TypeVar

import torch
from pydantic import Field

from iclprobe.trained_models.network.encodings import Buckets, Fourier, RandomVectors
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval, VectorRetrieval

from ..blueprint import Blueprint
from ..construction import Catalogue, Construction
from .one_sparse import argmax_retrieval, column_retrieval, direct_retrieval, uniform_retrieval
from .searches import SHARPNESS, bit_search, deflating_retrieval
from .tokenised import Code, Duplicating, OneSparseRole, Tokenised

AnyRetrieval = TypeVar("AnyRetrieval", bound=SparseRetrieval)


class _Retrieval(Construction):
    m: int = Field(5, ge=2)
    examples: int = Field(5, ge=2)

    def task(self, kind: type[AnyRetrieval], sparsity: int = 1) -> AnyRetrieval:
        return kind.parse({"m": self.m, "examples": self.examples, "sparsity": sparsity}, "task")


class _Coded(_Retrieval):
    encoding: Literal["fourier", "random", "buckets"] = "fourier"

    def code(self, sparsity: int = 1, additive: bool = False) -> Code:
        """Codes get longer with the summands that interfere, and the inputs that can collide."""
        if self.encoding == "buckets":
            return Buckets(additive=additive)
        if self.encoding == "random":
            return RandomVectors(dimensions=32 * sparsity, additive=additive)
        return Fourier(
            frequencies=16 * sparsity if additive or self.m > 8 else 8, additive=additive
        )


class _OneSparse(_Coded):
    """Match, aggregate, broadcast, retrieve; the Bayes predictor."""

    def build(self, name: str) -> Model:
        plan = Tokenised(self.task(SparseRetrieval), self.code())
        return plan.assemble(uniform_retrieval(plan), name, uniform=True)


class _Argmax(_Coded):
    """The same, but retrieves only the lowest consistent coordinate."""

    def build(self, name: str) -> Model:
        plan = Tokenised(self.task(SparseRetrieval), self.code())
        return plan.assemble(argmax_retrieval(plan), name, uniform=False)


class _Decoy(_Coded):
    """One-sparse, plus a head with a perfect pattern and no reader."""

    role: OneSparseRole = "consistent-set"

    def build(self, name: str) -> Model:
        plan = Duplicating(self.task(SparseRetrieval), self.code(), self.role, torch.tensor([1, 0]))
        return plan.assemble(uniform_retrieval(plan), name, uniform=True)


class _Pooled(_Coded):
    """The Bayes predictor with no running set: the query pools each label's own matches."""

    def build(self, name: str) -> Model:
        plan = Tokenised(self.task(SparseRetrieval), self.code())
        return plan.assemble(direct_retrieval(plan), name, uniform=True)


class _ColumnWise(_Retrieval):
    """The Bayes predictor with no match at a label: each input compares its own column."""

    examples: int = Field(5, ge=2, le=32)  # Each earlier example takes two heads.

    def build(self, name: str) -> Model:
        plan = Tokenised(self.task(SparseRetrieval), Fourier())
        return plan.assemble(column_retrieval(plan), name, uniform=True)


class _SSparse(_Coded):
    """Finds s coordinates one at a time, by deflating the label."""

    m: int = Field(5, ge=2, le=32)  # The argmax takes m * m units.
    sparsity: int = Field(2, ge=1, le=8)
    sharpness: float = Field(SHARPNESS, gt=0, le=100)

    def build(self, name: str) -> Model:
        task = self.task(SparseRetrieval, self.sparsity)
        plan = Tokenised(task, self.code(self.sparsity, additive=True))
        readout = deflating_retrieval(plan, self.sparsity, self.sharpness)
        return plan.assemble(readout, name)


class _Vector(_Retrieval):
    """x is one token, and the index is found bit by bit."""

    def build(self, name: str) -> Model:
        task = self.task(VectorRetrieval)
        plan = Blueprint(task)
        return plan.assemble(bit_search(plan, task), name)


CATALOGUE: Catalogue = {
    "one-sparse": _OneSparse,
    "one-sparse-argmax": _Argmax,
    "one-sparse-decoy": _Decoy,
    "pooled-matches": _Pooled,
    "column-wise": _ColumnWise,
    "s-sparse": _SSparse,
    "vector": _Vector,
}
