"""The steps that the constructions for tokenised retrieval share (Abernethy et al., App. D)."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F

from iclprobe.trained_models.network.encodings import Buckets, Fourier, RandomVectors
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval

from ..blueprint import Blueprint
from ..signals import Signal, stack

Code = Buckets | RandomVectors | Fourier

GATE = 40.0
"""The logit that stands for infinity: a key that lacks it gets 4e-18 of the weight."""


class Tokenised(Blueprint):
    """A blueprint for prompts of m inputs and a label, with their embeddings in place.

    Position is three one-hot codes, which give every mask of Lemma 4 that is needed in
    m + 2 * examples columns instead of one for each token.
    """

    def __init__(self, task: SparseRetrieval, encoding: Code) -> None:
        super().__init__(task, encoding)
        self.m, self.examples = task.m, task.examples
        position = torch.arange(task.length)
        slot, example = F.one_hot(position % task.period), F.one_hot(position // task.period)
        self.value = self.token("value", slice(1))
        self.code = self.token("code", slice(1, 1 + encoding.width))
        self.coordinate = self.position("coordinate", slot[:, :-1])
        self.input_of = self.position("input-of", example * (1 - slot[:, -1:]))
        self.label_of = self.position("label-of", example * slot[:, -1:])
        self.example, self.is_label = self.input_of + self.label_of, self.label_of.sum()

    def aggregate(self, name: str, evidence: Signal) -> Signal:
        """Equation 10: at each label, the mean of `evidence` over the labels so far."""
        # Labels share one code, and each input has its own, so an input attends to itself.
        kind = stack(self.is_label, self.input_of, self.coordinate)
        scores = [(GATE * kind, kind)]
        return self.attend(name, scores, evidence, plays=[("label-aggregation", "labels")])

    def apply(self, excluded: Signal) -> Signal:
        """Equation 15 and after: the mean of the next example's inputs that are not excluded.

        At a label, `excluded` is 0 for each coordinate of the hypothesis and 1 or more for the
        rest. Where no input is selected, as in the first example, all of them are averaged.
        """
        return self.retrieve(self.selected(self.broadcast(excluded)))

    def broadcast(self, excluded: Signal) -> Signal:
        """At each input, what the latest label holds."""
        previous = self.input_of @ torch.ones(self.examples - 1).diag(-1)
        return self.attend(
            "broadcast",
            [(GATE * previous, self.label_of)],
            excluded,
            plays=[("hypothesis-broadcast", "inputs")],
        )

    def selected(self, excluded: Signal) -> Signal:
        """1 at the inputs whose own coordinate is not excluded, and 0 at every other token."""
        own_entry = self.coordinate - excluded - self.input_of[0]
        return self.relu("selected", own_entry, torch.ones(self.m))

    def retrieve(self, selected: Signal) -> Signal:
        """At each input, the mean of its own example's selected inputs."""
        return self.attend(
            "retrieve",
            [(GATE * self.input_of, self.input_of), (GATE / 2, selected)],
            self.value,
            plays=[("consistent-set", "prediction")],
        )


OneSparseRole = Literal[
    "label-match", "label-aggregation", "hypothesis-broadcast", "consistent-set"
]


class Duplicating(Tokenised):
    """Gives `role` to several heads with one pattern, and reads a weighted sum of them.

    `shares` has a row for each head: one weight, or one for each column of the value.
    A head whose row is 0 still writes its output, but nothing reads it.
    """

    def __init__(
        self, task: SparseRetrieval, encoding: Code, role: OneSparseRole, shares: torch.Tensor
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
