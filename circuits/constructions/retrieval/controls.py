"""Models whose truth is known, on which the verdicts are calibrated.

Each control is a function of a seed, which also sets `m` (3 to 6) and `examples` (3 to 5).
`config.circuit.roles` lists every role that the model plays, and no other.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
import torch.nn.functional as F

from iclprobe.trained_models.base.seeds import one_of, stream
from iclprobe.trained_models.network.encodings import Fourier
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval

from ..disguises import noisy, rotated, shuffled
from ..signals import Signal
from .one_sparse import (
    argmax_retrieval,
    direct_retrieval,
    mlp_retrieval,
    self_carried_retrieval,
    stay,
    uniform_retrieval,
)
from .tokenised import Duplicating, OneSparseRole, Tokenised

NOISE_LEVELS = (1e-4, 3e-4, 1e-3)
"""The task is still solved at each. The highest can leave the consistent set unevenly weighed."""
ROLES: tuple[OneSparseRole, ...] = get_args(OneSparseRole)

Builder = Callable[[SparseRetrieval, torch.Generator], Model]


def _plain(circuit: Callable[[Tokenised], Signal], uniform: bool | None) -> Builder:
    """The circuit, shuffled among one or two idle heads a layer."""

    def build(task: SparseRetrieval, generator: torch.Generator) -> Model:
        plan = Tokenised(task, Fourier())
        model = plan.assemble(circuit(plan), uniform=uniform)
        return shuffled(model, one_of((1, 2), generator), generator)

    return build


_shuffled = _plain(uniform_retrieval, uniform=True)


def _rotated(task: SparseRetrieval, generator: torch.Generator) -> Model:
    return rotated(_shuffled(task, generator), generator)


def _noisy(task: SparseRetrieval, generator: torch.Generator) -> Model:
    level = one_of(NOISE_LEVELS, generator)
    build = _plain(uniform_retrieval, uniform=True if level < max(NOISE_LEVELS) else None)
    return noisy(rotated(build(task, generator), generator), level, generator)


def _duplicated(
    task: SparseRetrieval, role: OneSparseRole, shares: torch.Tensor, generator: torch.Generator
) -> Model:
    plan = Duplicating(task, Fourier(), role, shares)
    return shuffled(plan.assemble(uniform_retrieval(plan), uniform=True), 0, generator)


def _split(task: SparseRetrieval, generator: torch.Generator) -> Model:
    """Two or three heads each carry some of the coordinates, or a part of the answer."""
    role, heads = one_of(ROLES, generator), one_of((2, 3), generator)
    if role == "consistent-set":
        return _duplicated(task, role, torch.full((heads,), 1 / heads), generator)
    return _duplicated(task, role, F.one_hot(torch.arange(task.m) % heads).T, generator)


def _backup(task: SparseRetrieval, generator: torch.Generator) -> Model:
    """Two heads, either of which is enough. That needs a threshold after them, so not the last."""
    return _duplicated(task, one_of(ROLES[:-1], generator), torch.ones(2), generator)


def _decoy(task: SparseRetrieval, generator: torch.Generator) -> Model:
    return _duplicated(task, one_of(ROLES, generator), torch.tensor([1, 0]), generator)


def _with_unread_self_heads(plan: Tokenised) -> Signal:
    readout = uniform_retrieval(plan)
    for name in ("coordinate", "miss", "aggregate", "selected"):
        stay(plan, f"stay-{name}", plan[name])
    return readout


def _with_unread_construction(plan: Tokenised) -> Signal:
    """All four of the paper's heads show their patterns, while the rival does the work."""
    uniform_retrieval(plan)
    return mlp_retrieval(plan)


_BUILDERS: Mapping[str, Builder] = {
    "shuffled": _shuffled,
    "rotated": _rotated,
    "noisy": _noisy,
    "split": _split,
    "backup": _backup,
    "decoy": _decoy,
    "argmax": _plain(argmax_retrieval, uniform=False),
    "self-idle": _plain(_with_unread_self_heads, uniform=True),
    "self-carrier": _plain(self_carried_retrieval, uniform=True),
    "rival-direct": _plain(direct_retrieval, uniform=True),
    "rival-mlp": _plain(mlp_retrieval, uniform=None),
    "rival-decoys": _plain(_with_unread_construction, uniform=None),
}


def _control(name: str, seed: int) -> Model:
    generator = stream(seed, "control", name)
    m, examples = one_of(range(3, 7), generator), one_of(range(3, 6), generator)
    model = _BUILDERS[name](SparseRetrieval(m=m, examples=examples), generator)
    return replace(model, name=f"control:{name},seed={seed}")


CONTROLS: Mapping[str, Callable[[int], Model]] = {
    name: partial(_control, name) for name in _BUILDERS
}
