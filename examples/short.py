"""A whole theory in one file: a task, a role, a construction, a study and an experiment."""

import pandas as pd
import torch
from torch import Tensor

import iclprobe
from iclprobe import Batch, CausalTest, Model, Role, Theory
from iclprobe.tasks import SparseRetrieval


class Short(SparseRetrieval):
    """As a subclass, it keeps the roles of sparse retrieval."""

    name: str = "short"
    m: int = 3
    examples: int = 3


def token_before(batch: Batch) -> Tensor:
    return torch.ones(batch.values.shape[1] - 1).diag(-1).expand(len(batch), -1, -1)


def roles(task: Short) -> list[Role]:
    claim, test = (
        "a label attends to the token before it",
        CausalTest("move", "z", "context-labels"),
    )
    return [Role("previous-token", "labels", claim, "a guess", token_before, test, "position")]


def exact(m: int = 3) -> Model:
    """The paper's weights, on short prompts."""
    return iclprobe.load(f"construction:one-sparse,m={m},examples=3", task=Short(m=m))


def errors(model: Model, prompts: int, seed: int) -> pd.DataFrame:
    """How far is each prediction from the ideal?"""
    batch = model.task.sample(prompts, torch.Generator().manual_seed(seed))
    worst = (model.predict(batch) - model.task.ideal(batch)).abs().amax(dim=0)
    return pd.DataFrame({"example": range(len(worst)), "largest_error": worst.numpy()})


def exactness(seed: int, device: str) -> pd.DataFrame:
    """Whether the construction is the ideal predictor."""
    error = errors(exact().to(device), 256, seed)["largest_error"].max()
    numbers = {"measured": error, "low": error, "high": error, "most": 1e-3}
    return pd.DataFrame([{"claim": "The construction is exact", **numbers}])


THEORY = Theory(
    "short",
    citation="This example",
    tasks=[Short],
    roles=roles,
    constructions={"short": exact},
    studies={"errors": errors},
    experiments={"exactness": exactness},
)
