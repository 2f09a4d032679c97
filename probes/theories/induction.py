"""The roles of an induction circuit, and those of sparse retrieval when it is written in words."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.induction import Induction
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval
from iclprobe.trained_models.tasks.retrieval.text import TextRetrieval

from ..roles import CausalTest, Role, Theory
from .retrieval import rows_that_matter, tokenised_roles

_SOURCE = "Elhage et al. 2021"


def _after_the_earlier_copy(batch: Batch) -> Bool[Tensor, "batch query key"]:
    same = (batch.values == batch.values.mT).tril(-1)
    return same.roll(1, dims=-1)


def _previous_token(batch: Batch) -> Bool[Tensor, "batch query key"]:
    """Not where that is the start token, on which idle heads rest."""
    length = batch.values.shape[1]
    before = torch.arange(length) == torch.arange(length)[:, None] - 1
    return before & batch.mask("context")[:, None]


def induction_roles(task: Induction) -> list[Role]:
    previous = Role(
        "previous-token",
        "context",
        "a token attends to the one before it",
        _SOURCE,
        weights=_previous_token,
        test=CausalTest("move", "z", "followers"),
        depends_on="position",
    )
    induction = Role(
        "induction",
        "repeat",
        "a repeated token attends to the token that followed it before",
        _SOURCE,
        weights=_after_the_earlier_copy,
        test=CausalTest("relabel", "z", "query"),
        depends_on="content",
    )
    return [previous, induction]


def _own_words(task: TextRetrieval, alone: bool, batch: Batch) -> Float[Tensor, "batch query key"]:
    same_line = batch.example_of[:, :, None] == batch.example_of[:, None, :]
    shares = F.pad(task.shares(batch, alone), (1, 2)).flatten(1)
    return (same_line & rows_that_matter(batch)) * shares[:, None]


def text_retrieval_roles(task: TextRetrieval) -> list[Role]:
    """The roles of sparse retrieval. Uniformity is tested by negating inputs, so it is left out."""
    weights = {
        "label-match": partial(_own_words, task, True),
        "consistent-set": partial(_own_words, task, False),
    }
    return [
        replace(role, weights=weights.get(role.name, role.weights), claims_uniformity=False)
        for role in tokenised_roles(SparseRetrieval())
    ]


THEORIES: dict[str, Theory] = {
    "induction": induction_roles,
    "text-retrieval": text_retrieval_roles,
}
