"""The roles that Abernethy et al. (2023) predict for sparse retrieval."""

from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval, coordinate_shares

from ..roles import CausalTest, Role


def rows_that_matter(batch: Batch) -> Bool[Tensor, "batch query 1"]:
    """Nothing reads the last label, and the first example's inputs have no context."""
    example = batch.example_of
    return torch.where(batch.mask("labels"), example < example[:, -1:], example > 0)[..., None]


def labels_so_far(batch: Batch) -> Bool[Tensor, "batch query key"]:
    return (rows_that_matter(batch) & batch.mask("labels")[:, None]).tril()


def latest_label(batch: Batch) -> Bool[Tensor, "batch query key"]:
    labels = labels_so_far(batch)
    return labels & (labels.cumsum(dim=-1) == labels.sum(dim=-1, keepdim=True))


def own_inputs(
    batch: Batch, weights: Float[Tensor, "batch example coordinate"]
) -> Float[Tensor, "batch query key"]:
    """Each query's own example's inputs, weighted by coordinate."""
    same_example = batch.example_of[:, :, None] == batch.example_of[:, None, :]
    return (same_example & rows_that_matter(batch)) * F.pad(weights, (0, 1)).flatten(1)[:, None]


def _matching_inputs(task: SparseRetrieval, batch: Batch) -> Float[Tensor, "batch query key"]:
    shares = coordinate_shares(batch.hidden["x"], batch.targets, task.sparsity, alone=True)
    return own_inputs(batch, shares)


def _consistent_inputs(task: SparseRetrieval, batch: Batch) -> Float[Tensor, "batch query key"]:
    return own_inputs(batch, task.consistent(batch))


def _aggregation(queries: str, claim: str, source: str, test: CausalTest) -> Role:
    return Role(
        "label-aggregation",
        queries,
        claim,
        source,
        weights=labels_so_far,
        test=test,
        depends_on="position",
        keeps=latest_label,
        keeps_name="the latest label",
    )


AGGREGATION_AT_LABELS = _aggregation(
    "labels",
    "labels attend to the labels so far",
    "eq. 10",
    CausalTest("move", "z", "context-labels"),
)
AGGREGATION_AT_INPUTS = _aggregation(
    "inputs",
    "inputs attend to the earlier labels",
    "Fig. 3c, 3f",
    CausalTest("relabel", "z", "query-inputs"),
)
AGGREGATION_AT_PREDICTION = _aggregation(
    "prediction",
    "the prediction attends to the earlier labels",
    "Fig. 3c, 3f",
    CausalTest("relabel", "z", "query-prediction"),
)
BROADCAST = Role(
    "hypothesis-broadcast",
    "inputs",
    "inputs read the hypothesis from the latest label",
    "eq. 15",
    weights=latest_label,
    test=CausalTest("relabel", "z", "query-inputs"),
    depends_on="position",
)


def tokenised_roles(task: SparseRetrieval) -> list[Role]:
    match = Role(
        "label-match",
        "labels",
        "a label attends to the inputs of its example that explain it",
        "Lemma 1",
        weights=partial(_matching_inputs, task),
        test=CausalTest("move", "pattern", "context-labels"),
        depends_on="content",
        ignores_self=True,
    )
    consistent_set = Role(
        "consistent-set",
        "prediction",
        "the prediction attends to the inputs that are consistent with the context",
        "Fig. 3b, 3e, 8",
        weights=partial(_consistent_inputs, task),
        test=CausalTest("relabel", "pattern", "query-prediction"),
        depends_on="content",
        claims_uniformity=True,
    )
    aggregation = [AGGREGATION_AT_LABELS, AGGREGATION_AT_INPUTS, AGGREGATION_AT_PREDICTION]
    return [match, *aggregation, BROADCAST, consistent_set]


def vector_roles(task: SparseRetrieval) -> list[Role]:
    """With x in one token, the inputs are the prediction, and no key stands for a coordinate."""
    return [AGGREGATION_AT_LABELS, AGGREGATION_AT_INPUTS, BROADCAST]
