"""A model's circuit, with what is needed to read it: its heads' roles and the theory's circuit."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from iclprobe.circuits.constructions.construction import build
from iclprobe.circuits.discovery import Discovery, UnfaithfulCircuitWarning, discover_circuit
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.intervals import MIN_PROMPTS, mean_interval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Task
from iclprobe.trained_models.tasks.prompts.task import PromptTask, logit_difference

from ..theory import Roles, Theories, chosen_roles, named, theories_in
from .budget import Budget
from .rule import THRESHOLDS
from .trial import VERDICT_COLUMNS, RoleVerdicts, Trial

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
    failed: list[str]
    """The conditions in which it fails the gate or, on a prompt file, prefers no right answer."""


def study_circuit(
    model: Model,
    roles: Roles,
    prompts: int,
    seed: int,
    on_stage: Callable[[str], None],
    **options: Any,
) -> CircuitFindings:
    """`options` go to `discover_circuit`."""
    with warnings.catch_warnings(action="ignore", category=UnfaithfulCircuitWarning):
        # The report opens with it.
        found = discover_circuit(model, prompts=prompts, seed=seed, on_stage=on_stage, **options)
    task, budget, wanted = model.task, Budget.of(model), _VERDICT_FACTOR * prompts
    judged = wanted if budget.is_full else min(wanted, budget.prompts)
    if _has_verdicts(task, roles):
        on_stage("Finding each head's role")
        (judgement,) = Trial(model, roles, judged, seed, budget.is_full).judge([THRESHOLDS])
    else:
        judgement = RoleVerdicts(pd.DataFrame(columns=VERDICT_COLUMNS), pd.DataFrame(), {})
    if isinstance(task, PromptTask):
        batch = task.sample(judged, stream(seed, "circuit", "behaviour"))
        margin = mean_interval(logit_difference(model.logits(batch), batch).cpu()).at(0)
        failed = [] if margin.low > 0 else list(found.conditions)
    else:
        passed = judgement.gates.groupby("condition")["passed"].all()
        failed = [name for name in found.conditions if not passed[name]]
    theory = model if model.config.circuit else construction_for(task, theories_in(roles))
    return CircuitFindings(model, prompts, seed, found, judgement, theory, failed)


def _has_verdicts(task: Task, roles: Roles) -> bool:
    """A prompt file has a circuit even where it has no roles, or they cannot be judged."""
    if not isinstance(task, PromptTask):
        return True
    can_judge = task.metric == "logit-difference" and task.rows >= MIN_PROMPTS
    return can_judge and bool(chosen_roles(task, roles))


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
