"""Maximum-likelihood segmentation as weights (Abernethy et al. 2023, Theorem 1 and App. C.1)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.segmentation.task import SegmentationTask

from ..blueprint import Blueprint
from ..construction import Catalogue, Construction
from ..signals import Signal, stack

SHARPNESS = 24.0
"""The least gap in logits between a key that a head wants and one that it does not."""


class Segmenting(Blueprint):
    """Every signal with an entry for each pair is written by a head for each pair, or by an MLP."""

    def __init__(self, task: SegmentationTask) -> None:
        super().__init__(task)
        self.p0, self.period, self.examples = task.p0, task.period, task.examples
        self.tokens, self.place = self.token("token"), torch.arange(task.length)
        self.index = self.position("index", self.place)
        lsep, esep = F.one_hot(self.p0.pairs, self.p0.size).permute(1, 2, 0)
        self.lseps, self.is_lsep, self.is_esep = lsep, self.tokens @ lsep, self.tokens @ esep

    def in_label(self) -> Signal:
        """1 where the pair's latest delimiter is its lsep. Before the first, it reads `<begin>`."""
        marked = self.is_lsep + self.is_esep + self.tokens[self.p0.begin]
        keys = SHARPNESS * (self.index + len(self.place) * marked)
        plays = [("latest-delimiter", "tokens")]
        heads = [
            self.attend(f"latest-{pair}", [(1, keys[pair])], self.is_lsep[pair], plays)
            for pair in range(keys.width)
        ]
        return stack(*heads)

    def steps(self) -> tuple[Signal, Signal]:
        """The bits that each token adds, and those of them that end an input.

        This is the module of Assumption 3. A unit fires for each bigram, and its row of `W_out`
        holds the bigram's cost. A label delimiter inside a label costs nu besides (eq. 6).
        """
        squares = self.position("squares", self.place**2)
        scores = [(2 * SHARPNESS * (self.index - 1), self.index), (-SHARPNESS, squares)]
        value = stack(self.tokens, self.in_label())
        before = self.attend("previous", scores, value, [("previous-token", "tokens")])
        size, costs = self.p0.size, self.p0.costs()
        previous, token = torch.cartesian_prod(torch.arange(size), torch.arange(size)).T
        table = torch.cat([costs, costs * self.lseps], dim=-1).flatten(0, 1)
        bits = self.relu("bits", before[previous] + self.tokens[token] - 1, table)
        repeats = self.relu("repeat", before[size:] + self.is_lsep - 1)
        pairs = repeats.width
        return bits[:pairs] + self.p0.penalty(len(self.place)) * repeats, bits[pairs:]

    def bits(self) -> Signal:
        """At each label delimiter: -log2 of equation 4 for the prompt so far, under each pair.

        Attention gives means, so each head must have a fixed number of keys. The first takes one
        period. The second gives `<begin>`, whose value is 0, the share of the examples to come.
        """
        steps, ends = self.steps()
        period = self.place // self.period
        block = self.position("period", period)
        recent = [(SHARPNESS, block)]
        chunks = self.period * self._mean("example-sum", "prediction", recent, steps)

        is_read = (self.place + 1) % self.period == 0
        is_key = self.position("keys", is_read | (self.place == 0))
        to_come = (self.examples - 1 - period).log().clamp(min=-SHARPNESS)
        so_far = [
            (SHARPNESS, is_key),
            (self.position("to-come", to_come), self.position("first", self.place == 0)),
        ]
        return self.examples * self._mean("prompt-sum", "query-prediction", so_far, chunks) - ends

    def best(self, bits: Signal) -> Signal:
        """The number of the pair with the fewest bits. Whole bits leave room to break ties."""
        pairs = torch.arange(bits.width)
        ranks = 2 * (bits.width * bits + pairs)
        own, rival = torch.cartesian_prod(pairs, pairs).T
        beaten = self.relu("beaten", ranks[own] - ranks[rival] - 1, F.one_hot(own))
        return self.relu("best", 1 - 2 * beaten) @ pairs

    def _mean(
        self, role: str, queries: str, scores: Sequence[tuple[object, Signal]], terms: Signal
    ) -> Signal:
        heads = [
            self.attend(f"{role}-{pair}", scores, terms[pair], [(role, queries)])
            for pair in range(terms.width)
        ]
        return stack(*heads)


class _Segmentation(Construction):
    """Finds a prompt's two delimiters by maximum likelihood."""

    delimiters: int = 3
    examples: int = 4
    period: int = 6

    def build(self, name: str) -> Model:
        plan = Segmenting(SegmentationTask.parse(self.model_dump(), "task"))
        return plan.assemble(plan.best(plan.bits()), name)


CATALOGUE: Catalogue = {
    "segmentation": _Segmentation,
}
