"""A model's circuit, with what is needed to read it: its heads' roles and the theory's circuit."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from iclprobe.circuits.constructions import CONSTRUCTIONS, construct
from iclprobe.circuits.discovery import Discovery, discover_circuit
from iclprobe.probes.theories.table import Roles
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Task

from .trial import RoleVerdicts, judge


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
    judgement = judge(model, roles, prompts=prompts, seed=seed)
    theory = model if model.config.circuit else construction_for(model.task)
    return CircuitFindings(model, prompts, seed, discovery, judgement, theory)


def construction_for(task: Task) -> Model | None:
    """The first construction that can be sized to take the same prompts as `task`, if any."""

    def prompts(of: Task) -> torch.Tensor:
        return of.sample(4, stream(0), task.conditions[0]).values

    for name in CONSTRUCTIONS:
        usual = construct(name).task.model_dump()
        if usual["name"] != task.name:
            continue
        sizes = [
            f"{key}={value}"
            for key, value in task.model_dump().items()
            if isinstance(value, int) and value != usual.get(key)
        ]
        with suppress(InputError):  # It has no such parameter, or cannot be made that large.
            built = construct(",".join([name, *sizes]))
            if torch.equal(prompts(built.task), prompts(task)):
                return built
    return None
