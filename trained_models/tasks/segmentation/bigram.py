"""A small explicit p0, and equation 4 of Abernethy et al. (2023) on tokens."""

from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

import torch
from jaxtyping import Float, Int
from torch import Tensor

WORDS = 4
MOST_BITS = 7
"""No token, and no end of a span, costs more."""


@dataclass(frozen=True)
class Bigram:
    """Tokens are the words, then the delimiters, then `<begin>`.

    Every probability is a power of two. Costs are then whole bits, and ties are exact.
    """

    delimiters: int

    @property
    def begin(self) -> int:
        return WORDS + self.delimiters

    @property
    def size(self) -> int:
        return self.begin + 1

    @cached_property
    def pairs(self) -> Int[Tensor, "pair 2"]:
        """The tokens (lsep, esep) of each pair, in the order in which pairs are numbered."""
        return torch.tensor(list(permutations(range(WORDS, self.begin), 2)))

    @cached_property
    def bits(self) -> Float[Tensor, "previous following"]:
        """-log2 p0 of a token after another. In the last column `<end>` stands for `<begin>`.

        A word is most often followed by the next word, and delimiters are rare. What a row leaves
        of 1 belongs to words that no prompt uses.
        """
        table = torch.full((self.size, self.size), 2.0, dtype=torch.float64)
        table[:, WORDS:] = MOST_BITS
        table[WORDS:, 0] = 3
        word = torch.arange(WORDS)
        table[:WORDS, :WORDS] = torch.tensor([4.0, 2, 3, 3])[
            (word - word[:, None]) % WORDS
        ].double()
        table[:WORDS, self.begin] = torch.tensor([2.0, 2, 3, 4])
        return table

    def costs(self) -> Float[Tensor, "previous token pair"]:
        """The bits that a token adds under each pair, whose delimiters end and begin spans."""
        token = torch.arange(self.size)[:, None]
        cuts = (token[..., None] == self.pairs).any(dim=-1)
        role = torch.where(cuts, self.begin, token)
        return self.bits[role[:, None], role] * (token != self.begin)

    def penalty(self, length: int) -> float:
        """-log2 of nu. It is more than any prompt of that length can cost, so it acts as zero."""
        return float(MOST_BITS * length)

    def prefix_bits(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos pair"]:
        """-log2 of equation 4 for every prefix of prompts that open with `<begin>`.

        Each label delimiter after the first in a chunk adds `penalty`.
        """
        is_lsep, is_esep = (tokens[..., None, None] == self.pairs).unbind(dim=-1)
        steps = self.costs()[tokens.roll(1, dims=1), tokens]
        labels = is_lsep.cumsum(dim=1)
        in_chunk = labels - (labels * is_esep).cummax(dim=1).values
        repeats = is_lsep & (in_chunk > 1)
        total = (steps + self.penalty(tokens.shape[1]) * repeats).cumsum(dim=1)
        return total - steps * is_lsep  # The query has no <end>.
