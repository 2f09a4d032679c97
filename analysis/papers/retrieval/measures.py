"""What the paper's Figures 3 to 8 show by eye, as numbers about one model."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from iclprobe.probes.attention import RoleScores, score_heads
from iclprobe.probes.theories.retrieval import tokenised_roles
from iclprobe.trained_models.base.intervals import Estimate, pooled_ratio
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.hooks import attention_patterns
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval

from ...replicate.experiment import mean_by_example

RETRIEVAL, AGGREGATION = "consistent-set", "label-aggregation"
FIGURE_8 = (1.0, 1.0, -1.0, -1.0, -1.0)
"""The first example of Figure 8, whose label is -1. The paper prints a 2 for the second input."""
FIGURE_8_AS_PRINTED = (1.0, 2.0, -1.0, -1.0, -1.0)
_DRAWN_PROMPTS = 64
_DRAWN_COORDINATE = {"gaussian": 0, "rademacher": 2}  # As in Figure 3.


def prediction_attention(model: Model, batch: Batch) -> Float[Tensor, "batch layer example key"]:
    """Where each prediction attends, in a model with one head a layer."""
    rows = list(model.task.readout_positions)
    chunks = batch.chunks(model.chunk_size)
    return torch.cat([attention_patterns(model, c)[:, :, 0, rows] for c in chunks]).double()


@dataclass(frozen=True)
class Measures:
    """One model on one kind of prompt. Layers count from 1 here, as in the paper."""

    model: Model
    condition: str
    prompts: int
    seed: int
    purpose: str = "test"

    @property
    def task(self) -> SparseRetrieval:
        assert isinstance(self.model.task, SparseRetrieval)
        return self.model.task

    @cached_property
    def batch(self) -> Batch:
        generator = stream(self.seed, "retrieval-figures", self.purpose, self.condition)
        return self.task.sample(self.prompts, generator, self.condition)

    @cached_property
    def predictions(self) -> Float[Tensor, "batch example"]:
        return self.model.predict(self.batch)

    @cached_property
    def scores(self) -> dict[str, RoleScores]:
        roles = [role for role in tokenised_roles(self.task) if role.queries == "prediction"]
        return {r.name: scores for r, scores in score_heads(self.model, self.batch, roles).items()}

    @cached_property
    def lag(self) -> Int[Tensor, "batch example"]:
        """Examples since the first whose context leaves one coordinate.

        Where none does, it is below anything that a prompt of this length can have.
        """
        open_examples = (self.task.consistent(self.batch).amax(dim=-1) < 1).sum(dim=1, keepdim=True)
        lag = torch.arange(self.task.examples) - open_examples
        return lag.where(open_examples < self.task.examples, -self.task.examples)

    def score(self, role: str, layer: int, score: str = "lift") -> Estimate:
        return self.scores[role].interval(score).at(layer - 1)

    def losses(self) -> pd.DataFrame:
        predictors = {
            "model": self.predictions,
            "Bayes": self.task.ideal(self.batch),
            "no context": self.task.context_free(self.batch),
        }
        losses = {name: self.task.loss(own, self.batch.targets) for name, own in predictors.items()}
        return mean_by_example(losses, "loss")

    def loss_once_identified(self) -> Estimate:
        """At the first example with one coordinate left, as a share of the context-free loss."""
        own, blind = (
            self.task.loss(predictions, self.batch.targets) * (self.lag == 0)
            for predictions in (self.predictions, self.task.context_free(self.batch))
        )
        return pooled_ratio(own, blind)

    def way_to_bayes(self, examples: slice = slice(1, None)) -> Estimate:
        """1 at the Bayes prediction and 0 at the context-free one, by squared distance."""
        ideal = self.task.ideal(self.batch)
        own, blind = (
            (predictions - ideal)[:, examples] ** 2
            for predictions in (self.predictions, self.task.context_free(self.batch))
        )
        return pooled_ratio(blind - own, blind)

    def settling(self, layers: list[int]) -> pd.DataFrame:
        """Attention on the true coordinate by `lag`, and beside it the theory's share."""
        task, answer = self.task, self.batch.hidden["hypothesis"][:, None]
        by_example = prediction_attention(self.model, self.batch).unflatten(-1, (-1, task.period))
        own_inputs = by_example.diagonal(dim1=2, dim2=3).mT[..., : task.m]
        weights = {f"layer {layer}": own_inputs[:, layer - 1] for layer in layers}
        rows = []
        for name, weight in (weights | {"theory": task.consistent(self.batch)}).items():
            on_answer = (weight * answer).sum(dim=-1)
            for lag in range(-2, 3):
                here = self.lag == lag
                rows.append((name, lag, *pooled_ratio(on_answer * here, here)))
        return pd.DataFrame(rows, columns=["of", "lag", "attention", "low", "high"])

    def drawn(self) -> tuple[Float[Tensor, "layer example key"], int]:
        """Mean attention over prompts that share a coordinate, and which coordinate that is."""
        x, answer = self.batch.hidden["x"][:_DRAWN_PROMPTS], _DRAWN_COORDINATE[self.condition]
        batch = self.task.batch(x, torch.eye(self.task.m)[[answer] * len(x)])
        return prediction_attention(self.model, batch).mean(dim=0), answer


def figure_8(
    model: Model, first: tuple[float, ...] = FIGURE_8
) -> Float[Tensor, "prompt layer key"]:
    """The second prediction's attention, for every second example: the paper gives none."""
    task = model.task
    assert isinstance(task, SparseRetrieval)
    second = torch.tensor(list(product((-1.0, 1.0), repeat=task.m)))
    x = second[:, None].repeat(1, task.examples, 1)  # Later examples cannot reach this prediction.
    x[:, 0] = torch.tensor(first)
    batch = task.batch(x, torch.eye(task.m)[[first.index(-1.0)] * len(x)])
    return prediction_attention(model, batch)[:, :, 1, : task.readout_positions[1] + 1]


def figure_8_predicted() -> Float[Tensor, " key"]:
    consistent = (torch.tensor(FIGURE_8) == -1).double()
    return F.pad(consistent / consistent.sum(), (len(FIGURE_8) + 1, 0))


def figure_8_overlap(attention: Float[Tensor, "prompt key"]) -> Estimate:
    """The mean, least and greatest: the paper's own prompt is one of these."""
    overlap = torch.minimum(attention, figure_8_predicted()).sum(dim=-1)
    return Estimate(float(overlap.mean()), float(overlap.min()), float(overlap.max()))
