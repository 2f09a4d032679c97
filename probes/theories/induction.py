"""The roles of an induction circuit (Elhage et al. 2021)."""

import torch
from jaxtyping import Bool
from torch import Tensor

from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.induction import Induction

from ..roles import CausalTest, Role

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
