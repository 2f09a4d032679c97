"""Tasks whose best prediction is a distribution over the next symbol."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import model_validator
from torch import Tensor

from ..base.errors import InputError, require_known
from .base import Batch
from .tokens import TokenTask


class DistributionTask(TokenTask):
    """Prompts of symbols, trained by cross-entropy and compared with the ideal by KL.

    Define `words`, `draw`, `alter` and `ideal_distribution`, with the layout of any `Task`.

    Causal tests need one number from a prediction. So each prompt has a random *direction* over the
    answers, which its counterfactuals share, and that number is the distribution projected on it.
    The product of two such numbers is, on average, the inner product of the centred distributions.
    No fixed direction would do: mass could move to a wrong answer without showing.

    >>> task.project(model.logits(batch).softmax(dim=-1), batch)  # What `model.predict` gives.
    """

    loss_name: ClassVar = "cross-entropy"
    readout_note: ClassVar = (
        "The prediction is the model's distribution over the answers, projected on a random "
        "direction that a prompt shares with its counterfactuals. So on average each product is an "
        "inner product of distributions, and the squared error is the Brier score."
    )

    @abstractmethod
    def draw(self, prompts: int, generator: torch.Generator, condition: str | None) -> Batch:
        """As `sample`. Both `values` and `targets` hold indices into `words`."""

    @abstractmethod
    def alter(self, batch: Batch, name: str, generator: torch.Generator) -> Batch:
        """As `counterfactual`, with `targets` as in `draw`."""

    @abstractmethod
    def ideal_distribution(self, batch: Batch) -> Float[Tensor, "batch example answer"]:
        """The best distribution at each example, given only what comes before it."""

    def context_free_distribution(self, batch: Batch) -> Float[Tensor, "batch example answer"]:
        """The best one that ignores the other examples. By default it is uniform."""
        return batch.targets.new_full((*batch.targets.shape, self.outputs), 1 / self.outputs)

    @model_validator(mode="after")
    def _check_comparable(self) -> Self:
        if self.outputs < 2:
            raise ValueError("a distribution needs two or more answers; add to words")
        if self.can_join:
            raise ValueError(
                "interchange compares unrelated prompts, whose directions differ; remove join"
            )
        return self

    def sample(
        self, prompts: int, generator: torch.Generator, condition: str | None = None
    ) -> Batch:
        self.chosen_conditions(condition)
        batch = self.draw(prompts, generator, condition)
        normal = torch.randn(prompts, self.outputs, generator=generator, dtype=torch.float64)
        # Of this length, its covariance is the projection that centres a distribution.
        unit = F.normalize(normal - normal.mean(dim=-1, keepdim=True), dim=-1)
        return self._directed(batch, (self.outputs - 1) ** 0.5 * unit)

    def counterfactual(self, batch: Batch, name: str, generator: torch.Generator) -> Batch:
        require_known("counterfactual", name, self.counterfactuals)
        drawn = replace(batch, targets=batch.hidden["answers"].double())
        return self._directed(self.alter(drawn, name, generator), batch.hidden["direction"])

    def _directed(self, batch: Batch, direction: Float[Tensor, "batch answer"]) -> Batch:
        for name, count in (("values", self.symbols), ("targets", self.outputs)):
            given = getattr(batch, name)
            if not given.equal(given.long().clamp(0, count - 1).to(given)):
                raise InputError(f"{name} must be indices into words, from 0 to {count - 1}")
        answers = batch.targets.long()
        hidden = {**batch.hidden, "answers": answers, "direction": direction}
        return replace(batch, targets=direction.gather(1, answers), hidden=hidden)

    def project(
        self, distributions: Float[Tensor, "*stack batch read answer"], batch: Batch
    ) -> Float[Tensor, "*stack batch read"]:
        """The numbers that stand for these distributions, as an estimator must give them."""
        return (distributions * batch.hidden["direction"][:, None].to(distributions)).sum(dim=-1)

    def ideal(self, batch: Batch) -> Float[Tensor, "batch example"]:
        return self.project(self._checked("ideal_distribution", batch), batch)

    def context_free(self, batch: Batch) -> Float[Tensor, "batch example"]:
        return self.project(self._checked("context_free_distribution", batch), batch)

    def _checked(self, method: str, batch: Batch) -> Float[Tensor, "batch example answer"]:
        given, shape = getattr(self, method)(batch), (*batch.targets.shape, self.outputs)
        if not (torch.is_tensor(given) and given.shape == shape):
            raise InputError(f"{method} must give a tensor of (batch, example, answer) = {shape}")
        if not ((given >= 0).all() and ((given.sum(dim=-1) - 1).abs() < 1e-4).all()):
            raise InputError(f"{method} must give probabilities that sum to 1; normalise them")
        return given.double()

    def read_predictions(
        self, outputs: Float[Tensor, "*stack batch read output"], batch: Batch
    ) -> Float[Tensor, "*stack batch read"]:
        return self.project(self.probabilities(outputs), batch)

    def training_loss(
        self, outputs: Float[Tensor, "batch example output"], batch: Batch
    ) -> Float[Tensor, "batch example"]:
        return self.cross_entropy(outputs, batch.hidden["answers"])

    def scores(
        self, outputs: Float[Tensor, "batch example output"], batch: Batch
    ) -> Float[Tensor, "batch example 5"]:
        """The model's, the ideal and the context-free cross-entropy, and two KLs from the ideal."""
        own = outputs[..., : self.outputs].cpu().double().log_softmax(dim=-1)
        ideal = self._checked("ideal_distribution", batch)
        blind = self._checked("context_free_distribution", batch)
        answers = batch.hidden["answers"][..., None]
        losses = [-log.gather(-1, answers) for log in (own, ideal.log(), blind.log())]
        if not (losses[1] + losses[2]).isfinite().all():
            raise InputError(
                f"the ideal or context-free distribution of {self.name!r} gives 0 to a target that "
                "was drawn; check that they line up with readout_positions"
            )
        divergences = ideal.xlogy(ideal) - torch.stack([ideal * own, ideal.xlogy(blind)])
        return torch.cat([*losses, *divergences.sum(dim=-1, keepdim=True)], dim=-1)
