"""What a task provides if its prompts are symbols, which a language model can read."""

from abc import abstractmethod
from typing import ClassVar, Self

from jaxtyping import Float, Int
from pydantic import model_validator
from torch import Tensor

from . import TASKS
from .base import Task

START = "<start>"
"""Stands for the model's own first token."""


class TokenTask(Task):
    """Prompts of symbols: `values` holds indices into `words`, and a model has a token for each.

    The softmax is over the answers alone, so only their logits are ever needed.
    """

    ideal_name: ClassVar = "Bayes"

    @property
    @abstractmethod
    def words(self) -> tuple[str | None, ...]:
        """Each symbol's text, the answers first. None is any token that is not otherwise used."""

    @property
    def outputs(self) -> int:
        """How many of the symbols are answers. By default, all but the start token."""
        return self.symbols - self.words.count(START)

    @property
    def symbols(self) -> int:
        return len(self.words)

    @property
    def has_scalar_tokens(self) -> bool:
        return False

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        self._refuse_long_prompts("use smaller settings")
        return self

    def probabilities(
        self, outputs: Float[Tensor, "*batch output"]
    ) -> Float[Tensor, "*batch answer"]:
        return outputs[..., : self.outputs].softmax(dim=-1)

    def cross_entropy(
        self, outputs: Float[Tensor, "*batch output"], answers: Int[Tensor, " *batch"]
    ) -> Float[Tensor, " *batch"]:
        logs = outputs[..., : self.outputs].log_softmax(dim=-1)
        return -logs.gather(-1, answers[..., None].to(logs.device))[..., 0]


class WorthTask(TokenTask):
    """Each answer is worth a number, and the prediction is the mean worth under the softmax.

    So an effect is the share of the probability that moves to the new answer.
    """

    readout_note: ClassVar = (
        "Each token that can be an answer is worth a number, and the prediction is the mean worth "
        "under a softmax over those tokens alone. So an effect is the share of their probability "
        "that moves to the new answer."
    )

    @property
    @abstractmethod
    def worth(self) -> Float[Tensor, " answer"]:
        """What each answer counts as, with mean 0 and variance 1."""

    @property
    def outputs(self) -> int:
        return len(self.worth)

    def readout(self, outputs: Float[Tensor, "*batch output"]) -> Float[Tensor, " *batch"]:
        return self.probabilities(outputs) @ self.worth.to(outputs)


def token_tasks() -> str:
    """The names of the built-in tasks that a language model can read, for a message."""
    return " or ".join(sorted(name for name, task in TASKS.items() if issubclass(task, TokenTask)))
