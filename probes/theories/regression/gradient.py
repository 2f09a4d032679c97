"""The roles that Bai et al. (2023) predict: a gradient step, in its primal and its dual form."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.regression.estimators import Objective
from iclprobe.trained_models.tasks.regression.linear import LinearTask

from ...roles import CausalTest, Role
from .optimisers import descent

STEPS = (0, 1, 2, 4, 8, 16, 32)
"""A head's step and step size are unknown. Blends of these iterates come close to the others."""
_NAMED_STEPS = (*range(1, 13), 16, 24, 32)
"""A description says which one step a head is most like, so it has more to choose from."""
_FEW = 5


def context_labels(batch: Batch) -> Bool[Tensor, "batch query key"]:
    """The first tokens that can hold both an example's input and its label."""
    return batch.mask("query")[:, :, None] & batch.mask("context-labels")[:, None]


def _at_keys(batch: Batch, values: Float[Tensor, "batch example"]) -> Float[Tensor, "batch 1 key"]:
    return values.gather(1, batch.example_of)[:, None]


def _residuals(task: LinearTask, batch: Batch) -> dict[str, Float[Tensor, "batch 1 key"]]:
    """To choose among a mixture's objectives, a model may keep some examples out of its descent."""
    held_out = {0, (task.examples - 1) // 4} if len(task.conditions) > 1 else {0}
    return {
        f"residual at step {step}" + f" without the last {held}" * bool(held): _at_keys(batch, own)
        for held in sorted(held_out)
        for step, own in zip(STEPS, _residuals_of_descent(task, batch, held), strict=True)
    }


def _residuals_of_descent(
    task: LinearTask, batch: Batch, held_out: int
) -> Float[Tensor, "step batch example"]:
    """On the objective that suits each prompt."""
    x, y, seen = batch.hidden["x"], batch.hidden["y"], task.examples - 1 - held_out
    residuals = y.new_zeros(len(STEPS), *y.shape)
    for component, name in enumerate(task.component_names):
        if (own := batch.hidden["component"] == component).any():
            objective = task.objective(name, seen)
            path = _path(objective, x[own, :seen], y[own, :seen], STEPS)
            residuals[:, own] = y[own] - objective.link(torch.einsum("sbd,bnd->sbn", path, x[own]))
    return residuals


def _path(
    objective: Objective, x: Tensor, y: Tensor, steps: Sequence[int]
) -> Float[Tensor, "step batch coordinate"]:
    """At one over the largest curvature that Gaussian inputs are likely to give."""
    count, d = x.shape[1:]
    curvature = (0.25 if objective.loss == "logistic" else 1) * (1 + (d / count) ** 0.5) ** 2
    iterates = descent(objective, x, y, 1 / (curvature + objective.l2 / count), steps[-1])
    path = [torch.zeros_like(x[:, 0]), *iterates.unbind(dim=1)]
    return torch.stack([path[step] for step in steps])


def descent_quantities(task: LinearTask, batch: Batch) -> dict[str, Float[Tensor, "batch 1 key"]]:
    """Along the descents that the paper's algorithms run.

    To choose among a mixture's objectives, they descend on each, with the last examples held out.
    """
    x, y, seen = batch.hidden["x"], batch.hidden["y"], task.examples - 1
    is_mixed, found = len(task.conditions) > 1, {}
    for condition, held in product(task.conditions, _held_out(seen) if is_mixed else [0]):
        objective = task.objective(condition, seen - held)
        path = _path(objective, x[:, : seen - held], y[:, : seen - held], _NAMED_STEPS)
        fit = f" of the {condition} fit" * is_mixed + f" without the last {held}" * bool(held)
        for step, scores in zip(_NAMED_STEPS, torch.einsum("sbd,bnd->sbn", path, x), strict=True):
            if objective.loss == "squared":
                own = {"prediction": (scores, "query"), "residual": (y - scores, "context-labels")}
            else:  # Heads may make up the sigmoid from pieces.
                own = {"predicted logit": (scores, "query"), "logit": (scores, "context-labels")}
            for name, (values, keys) in own.items():
                at_keys = _at_keys(batch, values) * batch.mask(keys)[:, None]
                found[f"{name} at step {step}{fit}"] = at_keys
    return found


def _held_out(seen: int) -> list[int]:
    """None, a quarter, a half, and any few."""
    return sorted({seen // 4, seen // 2, *range(min(seen // 2, _FEW) + 1)})


def _similarity(batch: Batch) -> dict[str, Float[Tensor, "batch 1 key"]]:
    x = batch.hidden["x"]
    return {"input · query's input": _at_keys(batch, (x * x[:, -1:]).sum(dim=-1))}


DUAL_STEP = Role(
    "dual-gradient-step",
    "query",
    "the query weighs each example by the inner product of their inputs",
    "the same step, written for the prediction",
    weights=context_labels,
    test=CausalTest("relabel", "z", "query"),
    depends_on="content",
    follows=_similarity,
)


def gradient_roles(task: LinearTask) -> list[Role]:
    """The labels enter the primal form by the pattern, and the dual form by the values."""
    primal = Role(
        "gradient-step",
        "query",
        "the query weighs each example by its residual",
        "one-step gradient descent by an attention layer",
        weights=context_labels,
        test=CausalTest("relabel", "pattern", "query"),
        depends_on="content",
        follows=partial(_residuals, task),
    )
    return [primal, DUAL_STEP]
