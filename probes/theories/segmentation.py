"""The roles of the segmentation construction (Abernethy et al. 2023, Appendix C.1)."""

from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.segmentation.task import SegmentationTask

from ..roles import CausalTest, Role


def _latest_delimiters(task: SegmentationTask, batch: Batch) -> Float[Tensor, "batch query key"]:
    """A head serves one pair, so this is the mean over pairs. `<begin>` stands in for none."""
    cuts = (batch.hidden["tokens"][..., None, None] == task.p0.pairs).any(dim=-1)
    latest = (cuts * torch.arange(task.length)[:, None]).cummax(dim=1).values
    return F.one_hot(latest, task.length).double().mean(dim=2)


def _previous_token(task: SegmentationTask, batch: Batch) -> Bool[Tensor, "batch query key"]:
    position = torch.arange(task.length)
    return (position[:, None] == position + 1).expand(len(batch), -1, -1)


def _own_period(task: SegmentationTask, batch: Batch) -> Bool[Tensor, "batch query key"]:
    period = torch.arange(task.length) // task.period
    return (period[:, None] == period).tril().expand(len(batch), -1, -1)


def _label_delimiters(task: SegmentationTask, batch: Batch) -> Bool[Tensor, "batch query key"]:
    return batch.mask("prediction")[:, None].expand(-1, task.length, -1).tril()


def segmentation_roles(task: SegmentationTask) -> list[Role]:
    return [
        Role(
            "latest-delimiter",
            "tokens",
            "each token attends to the latest delimiter of the head's pair",
            "App. C.1, layers 1 and 2",
            weights=partial(_latest_delimiters, task),
            test=CausalTest("repeat", "z", "tokens"),
            depends_on="content",
        ),
        Role(
            "previous-token",
            "tokens",
            "each token reads the one before it, to be priced and checked against it",
            "eq. 6, Assumption 3",
            weights=partial(_previous_token, task),
            test=CausalTest("repeat", "z", "tokens"),
            depends_on="position",
        ),
        Role(
            "example-sum",
            "prediction",
            "a label delimiter sums the log-probabilities since the one before it",
            "App. C.1, layer 5",
            weights=partial(_own_period, task),
            test=CausalTest("exchange", "z", "prediction"),
            depends_on="position",
        ),
        Role(
            "prompt-sum",
            "query-prediction",
            "the last label delimiter adds up the sums at all of them",
            "App. C.1, layer 5",
            weights=partial(_label_delimiters, task),
            test=CausalTest("exchange", "z", "query-prediction"),
            depends_on="position",
        ),
    ]
