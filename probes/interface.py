"""Checks that roles can be tested on a task, before any work is done."""

from collections.abc import Sequence

import torch

from iclprobe.trained_models.base.errors import InputError, describe_exception, require_known
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks import Batch, Task

from .roles import Role


def check_roles(task: Task, roles: Sequence[Role]) -> None:
    if not roles:
        raise InputError(
            f"task {task.name!r} has no roles to test; pass some, or define roles(task) in a plugin"
        )
    batch, labels = task.sample(8, stream(0), task.conditions[0]), set()
    for role in roles:
        if not isinstance(role, Role):
            raise InputError(f"{role!r:.60} is not a Role; give a list of Role objects")
        if role.label in labels:
            raise InputError(f"two roles are called {role.label}; rename one")
        labels.add(role.label)
        try:
            _check_role(task, batch, role)
        except InputError as error:
            raise InputError(f"role {role.name!r}: {error}") from None


def _check_role(task: Task, batch: Batch, role: Role) -> None:
    require_known("counterfactual", role.test.counterfactual, task.counterfactuals)
    require_known("component", role.test.component, ("pattern", "z"))
    require_known("depends_on", role.depends_on, ("content", "position"))
    for name in (role.queries, role.test.positions):
        batch.mask(name)
    try:
        weights = role.weights(batch)
    except Exception as error:
        raise InputError(describe_exception(error)) from None
    if not isinstance(weights, torch.Tensor):
        raise InputError(f"weights gives a {type(weights).__name__}; return a tensor")
    role.predicted(batch)
