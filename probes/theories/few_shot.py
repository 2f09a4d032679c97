"""Label aggregation (Abernethy et al. 2023), asked of a language model's few-shot prompts."""

from dataclasses import replace

import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from iclprobe.trained_models.base.intervals import MIN_PROMPTS
from iclprobe.trained_models.tasks import Batch, Task
from iclprobe.trained_models.tasks.prompts.task import PromptTask

from ..roles import CausalTest, Role


def _example(batch: Batch) -> Int[Tensor, "batch pos"]:
    """Each input opens an example."""
    inputs = (batch.mask("inputs") | batch.mask("query")).long()
    return (F.pad(inputs, (1, 0)).diff() > 0).cumsum(dim=-1)


def _own_input(batch: Batch) -> Bool[Tensor, "batch query key"]:
    example = _example(batch)
    return (example[:, :, None] == example[:, None]) & batch.mask("inputs")[:, None]


def _earlier_labels(batch: Batch) -> Bool[Tensor, "batch query key"]:
    example = _example(batch)
    return (example[:, :, None] > example[:, None]) & batch.mask("labels")[:, None]


def _latest_label(batch: Batch) -> Bool[Tensor, "batch query key"]:
    example = _example(batch)
    return (example[:, :, None] == example[:, None] + 1) & batch.mask("labels")[:, None]


def few_shot_roles(task: Task) -> list[Role]:
    """A word may have several tokens, and the theory does not say which of them is read."""
    if not (isinstance(task, PromptTask) and task.shots):
        return []
    if task.metric != "logit-difference" or task.rows < MIN_PROMPTS:
        return []
    match = Role(
        "label-match",
        "labels",
        "a label attends to its own input",
        "Abernethy et al. 2023, Lemma 1",
        weights=_own_input,
        test=CausalTest("relabel", "z", "labels"),
        depends_on="position",
        picks=True,
    )
    readers = {"labels": "a label", "query": "the query's input", "last": "the last token"}
    return [match] + [
        replace(
            match,
            name="label-aggregation",
            queries=tokens,
            claim=f"{who} attends to the earlier labels",
            source="Abernethy et al. 2023, eq. 10",
            weights=_earlier_labels,
            test=CausalTest("relabel", "z", tokens),
            keeps=_latest_label,
            keeps_name="the latest label",
        )
        for tokens, who in readers.items()
    ]
