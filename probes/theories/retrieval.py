"""The roles that Abernethy et al. (2023) predict for sparse retrieval.

Deflation (App. E) and bit search (App. F) each repeat one step in several layers. Their roles cover
all the rounds, since a single round holds only part of the hypothesis, in an arbitrary order.
"""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.retrieval.sparse import (
    SparseRetrieval,
    VectorRetrieval,
    coordinate_shares,
)
from iclprobe.trained_models.tasks.retrieval.text import TextRetrieval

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


AGGREGATION_AT_LABELS = Role(
    "label-aggregation",
    "labels",
    "labels attend to the labels so far",
    "eq. 10",
    weights=labels_so_far,
    test=CausalTest("move", "z", "context-labels"),
    depends_on="position",
    keeps=latest_label,
    keeps_name="the latest label",
)
AGGREGATION_AT_INPUTS = replace(
    AGGREGATION_AT_LABELS,
    queries="inputs",
    claim="inputs attend to the earlier labels",
    source="Fig. 3c, 3f",
    test=CausalTest("relabel", "z", "query-inputs"),
    observed_only=True,
)
AGGREGATION_AT_PREDICTION = replace(
    AGGREGATION_AT_INPUTS,
    queries="prediction",
    claim="the prediction attends to the earlier labels",
    test=CausalTest("relabel", "z", "query-prediction"),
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
        picks=task.sparsity > 1,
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


def _known_at_labels(
    task: SparseRetrieval, batch: Batch
) -> Float[Tensor, "batch example coordinate"]:
    """The posterior after each example. The last one wraps round, but its label is not scored."""
    return task.consistent(batch).roll(-1, dims=1)


def _itself_and_summands(task: SparseRetrieval, batch: Batch) -> Float[Tensor, "batch query key"]:
    itself = rows_that_matter(batch) * torch.eye(task.length)
    return itself + own_inputs(batch, _known_at_labels(task, batch))


def index_bits(task: SparseRetrieval, batch: Batch) -> Int[Tensor, "batch example place"]:
    """A search that tries 1 first, from the top bit down, ends at the highest consistent index."""
    index = ((_known_at_labels(task, batch) > 0) * torch.arange(task.m)).amax(dim=-1)
    return index[..., None] >> torch.arange(max(1, (task.m - 1).bit_length())) & 1


def _input_by_bits(task: SparseRetrieval, batch: Batch) -> Float[Tensor, "batch query key"]:
    ones = index_bits(task, batch).double().mean(dim=-1).gather(1, batch.example_of)[..., None]
    itself = torch.eye(task.length)
    return rows_that_matter(batch) * (ones * itself.roll(-1, dims=1) + (1 - ones) * itself)


def deflation(task: SparseRetrieval) -> Role:
    return Role(
        "deflation",
        "labels",
        "a label attends evenly to itself and to the inputs of the hypothesis, to subtract them",
        "Lemma 8",
        weights=partial(_itself_and_summands, task),
        test=CausalTest("relabel", "z", "context-labels"),
        depends_on="content",
        picks=True,
    )


def bit_search(task: SparseRetrieval) -> Role:
    return Role(
        "bit-search",
        "labels",
        "a label attends to its input for each bit of the index that is 1, and to itself for a 0",
        "Lemma 12",
        weights=partial(_input_by_bits, task),
        test=CausalTest("move", "pattern", "context-labels"),
        depends_on="content",
    )


def _own_words(task: TextRetrieval, alone: bool, batch: Batch) -> Float[Tensor, "batch query key"]:
    """A line also has its start before the words, and an equals sign after them."""
    return own_inputs(batch, F.pad(task.shares(batch, alone), (1, 1)))


def retrieval_roles(task: SparseRetrieval | TextRetrieval) -> list[Role]:
    """Only what holds the hypothesis passes both counterfactuals.

    A label's raw value passes `relabel` alone, and a context's inputs `move` alone. Deflation is
    said to carry a label's value, so it has the first test only.
    """
    both = tuple(name for name in ("relabel", "move") if name in task.counterfactuals)
    roles = [replace(role, test=replace(role.test, also=both)) for role in _hypothesis_roles(task)]
    if isinstance(task, TextRetrieval | VectorRetrieval) or task.sparsity == 1:
        return roles
    return [*roles, deflation(task)]


def _hypothesis_roles(task: SparseRetrieval | TextRetrieval) -> list[Role]:
    if isinstance(task, TextRetrieval):
        return _text_roles(task)
    if isinstance(task, VectorRetrieval):
        # With x in one token, the inputs are the prediction, and no key stands for a coordinate.
        roles = [AGGREGATION_AT_LABELS, AGGREGATION_AT_INPUTS, BROADCAST]
        return [*roles, bit_search(task)] if task.sparsity == 1 else roles
    return tokenised_roles(task)


def _text_roles(task: TextRetrieval) -> list[Role]:
    """Uniformity is tested by negating inputs, so it is left out."""
    weights = {
        "label-match": partial(_own_words, task, True),
        "consistent-set": partial(_own_words, task, False),
    }
    return [
        replace(role, weights=weights.get(role.name, role.weights), claims_uniformity=False)
        for role in tokenised_roles(SparseRetrieval())
    ]
