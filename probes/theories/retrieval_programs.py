"""Three programs for sparse retrieval. They predict alike, and differ in what the query reads."""

from functools import partial
from math import comb

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.base.seeds import uniform
from iclprobe.trained_models.tasks import Batch, Task
from iclprobe.trained_models.tasks.retrieval.sparse import EPSILON, SparseRetrieval, subsets

from ..programs import Program, Variable

_MAX_SETS = 1000
Fits = Bool[Tensor, "batch example hypothesis"]


def _fits(task: SparseRetrieval, x: Tensor, y: Tensor) -> Fits:
    """For each example of the context, the hypotheses that give its label."""
    sums = x[:, :-1] @ subsets(task.m, task.sparsity).T
    return (sums - y[:, :-1, None]).abs() <= EPSILON


def _answer(task: SparseRetrieval, batch: Batch, open_: Tensor) -> Float[Tensor, " batch"]:
    """The mean of the query's label under each hypothesis that is still open."""
    labels = batch.hidden["x"][:, -1] @ subsets(task.m, task.sparsity).T
    return (labels * open_).sum(dim=-1) / open_.sum(dim=-1)


def _running_set(task: SparseRetrieval, batch: Batch, variable: Variable) -> Tensor:
    so_far = _fits(task, batch.hidden["x"], batch.targets).cummin(dim=1).values
    return _answer(task, batch, variable("consistent set", so_far)[:, -1])


def _pooled_matches(task: SparseRetrieval, batch: Batch, variable: Variable) -> Tensor:
    matches = variable("matches", _fits(task, batch.hidden["x"], batch.targets))
    return _answer(task, batch, matches.all(dim=1))


def _column_wise(task: SparseRetrieval, batch: Batch, variable: Variable) -> Tensor:
    x, y = variable("input", batch.hidden["x"]), variable("label", batch.targets)
    return _answer(task, batch, _fits(task, x, y).all(dim=1))


def _same_labels(task: SparseRetrieval, batch: Batch, generator: torch.Generator) -> Batch:
    """Other signs outside the hypothesis, so that no swap leaves the model without an answer."""
    x, hypothesis = batch.hidden["x"], batch.hidden["hypothesis"]
    flips = (uniform(generator, *x.shape) < 0.5) & (hypothesis[:, None] == 0)
    flips[:, -1] = False
    return task.batch(x.where(~flips, -x), hypothesis)


def retrieval_programs(task: Task) -> list[Program]:
    if not isinstance(task, SparseRetrieval) or not 1 < comb(task.m, task.sparsity) <= _MAX_SETS:
        return []
    program = partial(Program, donors=partial(_same_labels, task))
    return [
        program(
            "running-set",
            partial(_running_set, task),
            {"consistent set": "labels"},
            claim="each label holds the hypotheses that fit all the examples so far, and the "
            "query reads the latest",
            source="App. D",
        ),
        program(
            "pooled-matches",
            partial(_pooled_matches, task),
            {"matches": "labels"},
            claim="each label holds its own example's matches, and the query intersects them",
        ),
        program(
            "column-wise",
            partial(_column_wise, task),
            {"input": "inputs", "label": "labels"},
            claim="no token holds a match, and the query compares earlier inputs with their labels",
        ),
    ]
