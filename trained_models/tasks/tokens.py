"""What a task provides if its prompts are symbols, which a language model can read."""

from abc import abstractmethod
from typing import ClassVar, Self

from jaxtyping import Float
from pydantic import model_validator
from torch import Tensor

from . import TASKS
from .base import Task

START = "<start>"
"""Stands for the model's own first token."""


class TokenTask(Task):
    """Prompts of symbols: `values` holds indices into `words`, and a model has a token for each.

    Each possible answer is worth a number, and the prediction is the mean worth under the model's
    softmax over the answers. So an effect is the share of the probability that moves to the new
    answer, and only the answers' logits are ever needed.
    """

    ideal_name: ClassVar = "Bayes"
    readout_note: ClassVar = (
        "Each token that can be an answer is worth a number, and the prediction is the mean worth "
        "under a softmax over those tokens alone. So an effect is the share of their probability "
        "that moves to the new answer."
    )

    @property
    @abstractmethod
    def words(self) -> tuple[str | None, ...]:
        """Each symbol's text, the answers first. None is any token that is not otherwise used."""

    @property
    @abstractmethod
    def worth(self) -> Float[Tensor, " answer"]:
        """What each answer counts as, with mean 0 and variance 1."""

    @property
    def outputs(self) -> int:
        return len(self.worth)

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

    def readout(self, outputs: Float[Tensor, "*batch output"]) -> Float[Tensor, " *batch"]:
        return outputs[..., : self.outputs].softmax(dim=-1) @ self.worth.to(outputs)


def token_tasks() -> str:
    """The names of the built-in tasks that a language model can read, for a message."""
    return " or ".join(sorted(name for name, task in TASKS.items() if issubclass(task, TokenTask)))
