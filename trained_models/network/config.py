"""Everything about a model but its weights: the `config.json` of a checkpoint."""

from typing import Any, Final, Literal, Self

from pydantic import model_validator

from ..base.settings import Settings
from ..tasks import NamedTask
from .architecture import Architecture, Attention
from .declared import Circuit
from .encodings import Encoding, Raw

FORMAT: Final = 1


class Config(Settings):
    format: Literal[1]
    task: NamedTask
    model: Architecture
    encoding: Encoding = Raw()
    attention: Attention = "softmax"
    circuit: Circuit | None = None
    training: dict[str, Any] | None = None

    @property
    def is_signed(self) -> bool:
        """Whether attention weights can be negative, and so are no shares of anything."""
        return self.attention == "linear"

    @property
    def sees_answers(self) -> bool:
        """Whether the model can attend to the labels that follow its predictions."""
        return not self.model.causal and len(self.task.readout_positions) > 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model.n_ctx < self.task.length:
            raise ValueError(
                f"model.n_ctx is {self.model.n_ctx}, but the task's prompts have "
                f"{self.task.length} tokens; raise it"
            )
        if self.model.d_vocab != (features := self.encoding.features(self.task)):
            raise ValueError(
                f"model.d_vocab is {self.model.d_vocab}, but the encoding gives {features} "
                "features a token; make them equal"
            )
        if self.model.d_vocab_out < self.task.outputs:
            raise ValueError(
                f"model.d_vocab_out is {self.model.d_vocab_out}, but the task reads "
                f"{self.task.outputs} outputs; raise it"
            )
        if self.circuit is not None:
            self.circuit.check(self.model)
        return self
