"""The sizes and the ordinary steps that the families share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from iclprobe.circuits.constructions.blueprint import Blueprint
from iclprobe.circuits.constructions.retrieval.searches import select, signs
from iclprobe.circuits.constructions.retrieval.tokenised import GATE, Tokenised
from iclprobe.circuits.constructions.signals import Signal, stack
from iclprobe.probes.theories.induction import induction_roles
from iclprobe.trained_models.base.seeds import one_of, stream
from iclprobe.trained_models.network.encodings import Fourier
from iclprobe.trained_models.tasks.induction import Induction
from iclprobe.trained_models.tasks.regression.families import LinearRegression
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval

from ..cases import Claim

MATCH = ("label-match", "labels")
AGGREGATION = ("label-aggregation", "labels")
BROADCAST = ("hypothesis-broadcast", "inputs")
CONSISTENT_SET = ("consistent-set", "prediction")
POOLING = [("label-aggregation", "inputs"), ("label-aggregation", "prediction")]
PRIMAL, DUAL = ("gradient-step", "query"), ("dual-gradient-step", "query")
PREVIOUS_TOKEN, INDUCTION = ((role.name, role.queries) for role in induction_roles(Induction()))


def retrieval_task(
    seed: int, m: Sequence[int] = (3, 4, 5), examples: Sequence[int] = (4, 5), sparsity: int = 1
) -> SparseRetrieval:
    generator = stream(seed, "held-out")
    return SparseRetrieval(
        m=one_of(m, generator), examples=one_of(examples, generator), sparsity=sparsity
    )


def regression_task(seed: int) -> LinearRegression:
    generator = stream(seed, "held-out")
    d, examples = one_of((2, 3), generator), one_of(range(21, 28), generator)
    return LinearRegression(d=d, examples=examples, noise=0.25, layout="encoder")


def one_sparse_plan(seed: int) -> Tokenised:
    return Tokenised(retrieval_task(seed), Fourier())


def example_before(examples: Signal) -> Signal:
    """From the one-hot code of an example, that of the one before it."""
    return examples @ torch.ones(examples.width - 1).diag(-1)


def broadcast(plan: Tokenised, value: Signal) -> Signal:
    scores = [(GATE * example_before(plan.input_of), plan.label_of)]
    return plan.attend("broadcast", scores, value, [BROADCAST])


def retrieve(plan: Tokenised, logit: Signal, value: Signal) -> Signal:
    """`value` over an example's inputs, weighted by the softmax of each one's `logit`."""
    scores = [(2 * GATE * plan.input_of, plan.input_of), (1, logit)]
    return plan.attend("retrieve", scores, value, [CONSISTENT_SET])


def retrieve_remaining(plan: Tokenised, excluded: Signal, value: Signal) -> Signal:
    """The mean of `value` over an example's inputs whose coordinates are not `excluded`."""
    own_entry = plan.coordinate - excluded - plan.input_of[0]
    selected = plan.relu("selected", own_entry, torch.ones(plan.m))
    return retrieve(plan, GATE / 2 * selected, value)


def gated(plan: Blueprint, name: str, value: Signal, closed: Signal) -> Signal:
    """`value` where `closed` is 0, and 0 where it is 1 or more."""
    return plan.relu(name, select(value, closed), signs(value.width))


def whole_example(plan: Tokenised) -> Signal:
    """At each label, its example's inputs and then itself, by a plain mean over the example."""
    closed = 1 - stack(plan.coordinate, plan.is_label)
    spread = plan.relu("spread", select(plan.value, closed), signs(plan.m + 1))
    return (plan.m + 1) * plan.attend("gather", [(GATE * plan.example, plan.example)], spread)


class Runs(Blueprint):
    """A blueprint for a small induction task, with one-hot words and positions in place."""

    def __init__(self, seed: int) -> None:
        generator = stream(seed, "held-out")
        self.span, self.vocabulary = one_of((3, 4), generator), one_of((20, 30, 40), generator)
        super().__init__(Induction(reads="parity", span=self.span, vocabulary=self.vocabulary))
        self.index = torch.arange(self.task.length)
        self.step_back = torch.ones(self.task.length - 1).diag(-1)
        self.word = self.token("word", slice(self.vocabulary))
        self.place = self.position("place", F.one_hot(self.index))

    def by_position(
        self, name: str, weights: Tensor, value: Signal, plays: Sequence[Claim] = ()
    ) -> Signal:
        """A head whose attention is the table `weights`, up to each row's scale."""
        logits = weights.double().log().clamp(min=-GATE)
        return self.attend(name, [(self.place @ logits, self.place)], value, plays)

    def word_before(self) -> Signal:
        return self.by_position("word-before", self.step_back, self.word, [PREVIOUS_TOKEN])
