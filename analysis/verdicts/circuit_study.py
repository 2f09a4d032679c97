"""A model's circuit, with what is needed to read it: its heads' roles and the theory's circuit."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from iclprobe.circuits.constructions.construction import build
from iclprobe.circuits.discovery import Discovery, discover_circuit
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Task

from ..theory import Roles, Theories, named, theories_in
from .trial import RoleVerdicts, judge

_VERDICT_FACTOR = 4
"""A verdict needs more prompts than the search. By default it gets as many as in a probe."""


@dataclass(frozen=True)
class CircuitFindings:
    model: Model
    prompts: int
    seed: int
    discovery: Discovery
    judgement: RoleVerdicts
    theory: Model | None
    """The model itself if it declares a circuit, or else the construction for its task."""


def study_circuit(
    model: Model,
    roles: Roles,
    prompts: int,
    seed: int,
    on_stage: Callable[[str], None],
    **options: Any,
) -> CircuitFindings:
    """`options` go to `discover_circuit`."""
    discovery = discover_circuit(model, prompts=prompts, seed=seed, on_stage=on_stage, **options)
    on_stage("Finding each head's role")
    judgement = judge(model, roles, prompts=_VERDICT_FACTOR * prompts, seed=seed)
    theory = model if model.config.circuit else construction_for(model.task, theories_in(roles))
    return CircuitFindings(model, prompts, seed, discovery, judgement, theory)


def construction_for(task: Task, own: Theories = ()) -> Model | None:
    """The first construction that can be sized to take the same prompts as `task`, if any."""

    def prompts(of: Task) -> torch.Tensor:
        return of.sample(4, stream(0), task.conditions[0]).values

    catalogue = named("constructions", own, task)
    for name in catalogue:
        with suppress(InputError):  # It has no such parameter, or cannot be made that large.
            usual = build(name, catalogue).task
            if not isinstance(task, type(usual)):
                continue
            wanted = {key: getattr(task, key) for key, size in usual if getattr(task, key) != size}
            sizes = [f"{key}={size}" for key, size in wanted.items() if isinstance(size, int)]
            built = build(",".join([name, *sizes]), catalogue)
            if torch.equal(prompts(built.task), prompts(task)):
                return built
    return None
