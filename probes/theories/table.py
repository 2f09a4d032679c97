"""Which roles belong to which task."""

from collections.abc import Mapping, Sequence

from iclprobe.trained_models.tasks import Task
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval

from ..roles import Role, Theory
from . import induction as text
from . import retrieval, search, segmentation
from .regression import gradient

Roles = Sequence[Role] | Theory | None
"""A list of roles, a function that gives a task's, or None for those of its paper."""


def _tokenised(task: SparseRetrieval) -> list[Role]:
    roles = retrieval.tokenised_roles(task)
    return [*roles, search.deflation(task)] if task.sparsity > 1 else roles


def _vector(task: SparseRetrieval) -> list[Role]:
    roles = retrieval.vector_roles(task)
    return [*roles, search.bit_search(task)] if task.sparsity == 1 else roles


_ROLES: Mapping[str, Theory] = {
    "sparse-retrieval": _tokenised,
    "vector-retrieval": _vector,
    **gradient.THEORIES,
    **segmentation.THEORIES,
    **text.THEORIES,
}


def roles_for(task: Task) -> list[Role]:
    """The roles that the task's paper predicts. A user's own task has none built in."""
    return list(_ROLES[task.name](task)) if task.name in _ROLES else []


def chosen_roles(task: Task, roles: Roles) -> list[Role]:
    if roles is None:
        return roles_for(task)
    if isinstance(roles, Role):
        return [roles]
    return list(roles(task) if callable(roles) else roles)
