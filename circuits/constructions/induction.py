"""The two-layer induction circuit (Elhage et al. 2021)."""

import torch

from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.induction import Induction

from .blueprint import Blueprint

GATE = 40.0
"""The logit that stands for infinity."""


def induction_circuit(task: Induction, name: str = "induction") -> Model:
    """Each token notes the one before it, and a repeated token copies the token that noted it.

    Tokens and positions are one-hot, so the width is three vocabularies and a prompt's length.

    >>> induction_circuit(Induction(span=3, vocabulary=16)).shape.n_layers
    2
    """
    plan = Blueprint(task)
    token, position = plan.token("token"), plan.position("position", torch.eye(task.length))
    one_back = position @ torch.ones(task.length - 1).diag(-1)
    previous = plan.attend(
        "previous", [(GATE * one_back, position)], token, plays=[("previous-token", "context")]
    )
    follower = plan.attend(
        "follower",
        # A token that has not occurred before rests on the start token, which is no answer.
        [(GATE * token, previous), (GATE / 2, position[0])],
        token[: task.vocabulary],
        plays=[("induction", "repeat")],
    )
    return plan.assemble(GATE * follower, name)
