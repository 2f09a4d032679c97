"""The one-sparse construction with the head of one role duplicated."""

from collections.abc import Sequence
from typing import Any, Literal

import torch

from iclprobe.trained_models.network.encodings import Buckets, Fourier, RandomVectors
from iclprobe.trained_models.tasks import SparseRetrieval

from ..signals import Signal
from .tokenised import Tokenised

OneSparseRole = Literal[
    "label-match", "label-aggregation", "hypothesis-broadcast", "consistent-set"
]


class Duplicating(Tokenised):
    """Gives `role` to several heads with one pattern, and reads a weighted sum of them.

    `shares` has a row for each head: one weight, or one for each column of the value.
    A head whose row is 0 still writes its output, but nothing reads it.
    """

    def __init__(
        self,
        task: SparseRetrieval,
        encoding: Buckets | RandomVectors | Fourier,
        role: OneSparseRole,
        shares: torch.Tensor,
    ) -> None:
        super().__init__(task, encoding)
        self.role, self.shares = role, shares

    def attend(
        self,
        name: str,
        scores: Sequence[tuple[Any, Any]],
        value: Any,
        plays: Sequence[tuple[str, str]] = (),
        *,
        add: bool = False,
    ) -> Signal:
        if self.role not in dict(plays):
            return super().attend(name, scores, value, plays, add=add)
        total: Signal = 0 * value
        for copy, share in enumerate(self.shares):
            total += super().attend(f"{name}-{copy}", scores, value, plays, add=add) * share
        return total
