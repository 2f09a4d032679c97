"""Descent on a squared loss, run to its end: on the weights, or on each example's coefficient."""

from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.regression.estimators import Objective
from iclprobe.trained_models.tasks.regression.families import SparseRegression
from iclprobe.trained_models.tasks.regression.linear import LinearTask

from ...programs import Program, Variable
from .optimisers import objectives


def _fitted(task: LinearTask, batch: Batch, y: Tensor) -> Float[Tensor, "batch coordinate"]:
    """A sample is of one condition, whose objective is minimised."""
    name = task.component_names[int(batch.hidden["component"][0])]
    objective = task.objective(name, task.examples - 1)
    return objective.minimiser(batch.hidden["x"][:, :-1], y)


def _primal(task: LinearTask, batch: Batch, variable: Variable) -> Float[Tensor, " batch"]:
    w = _fitted(task, batch, variable("label", batch.hidden["y"][:, :-1]))
    return (w * batch.hidden["x"][:, -1]).sum(dim=-1)


def _dual(task: LinearTask, batch: Batch, variable: Variable) -> Float[Tensor, " batch"]:
    """The least coefficients that give the fit. The rest is the noise's, which donors share."""
    x, w = batch.hidden["x"], _fitted(task, batch, batch.hidden["y"][:, :-1])
    coefficients = variable("coefficient", torch.linalg.pinv(x[:, :-1].mT) @ w[..., None])
    return (coefficients * (x[:, :-1] @ x[:, -1:].mT)).sum(dim=(1, 2))


def _dense(task: SparseRegression, batch: Batch, variable: Variable) -> Float[Tensor, " batch"]:
    x, y = batch.hidden["x"], variable("label", batch.hidden["y"][:, :-1])
    return (Objective(l2=task.penalty).minimiser(x[:, :-1], y) * x[:, -1]).sum(dim=-1)


def descent_programs(task: LinearTask) -> list[Program]:
    """The Lasso's fit need not be a sum of the examples, so its rival is ridge and not a dual."""
    program = partial(Program, donors=partial(_relabelled, task))
    primal = program(
        "primal-descent",
        partial(_primal, task),
        {"label": "context"},
        claim="each example holds its own label, and the query does all the fitting",
        source="gradient descent by attention layers",
    )
    if isinstance(task, SparseRegression):
        claim = "the query fits the examples' labels by ridge, and makes no use of sparsity"
        dense = program("ridge-descent", partial(_dense, task), {"label": "context"}, claim=claim)
        return [replace(primal, claim=f"{primal.claim}, by the Lasso"), dense]
    if any(own.loss != "squared" or own.l1 for own in objectives(task).values()):
        return []
    dual = program(
        "dual-descent",
        partial(_dual, task),
        {"coefficient": "context"},
        claim="each example holds a coefficient that depends on all the others, and the query "
        "adds them up by its inner products",
    )
    return [primal, dual]


def _relabelled(task: LinearTask, batch: Batch, generator: torch.Generator) -> Batch:
    return task.counterfactual(batch, "relabel", generator)
