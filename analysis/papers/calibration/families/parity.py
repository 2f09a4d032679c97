"""The induction task on which the calibration's rates were measured."""

from typing import ClassVar

from torch import Tensor

from iclprobe.trained_models.tasks import Batch, Task
from iclprobe.trained_models.tasks.induction import Induction
from iclprobe.trained_models.tasks.tokens import WorthTask


class ParityInduction(Induction):
    """The same prompts and roles, read as the mean worth of all the tokens: the answer's parity.

    The families are designed, and the planted models trained, for this read-out. It would pass a
    wrong token of the right parity, so it is no task for a model whose circuit is not known.
    """

    name: str = "parity-induction"

    readout_note: ClassVar = WorthTask.readout_note

    def read_predictions(self, outputs: Tensor, batch: Batch) -> Tensor:
        return self.readout(outputs)

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return Task.training_loss(self, outputs, batch)
