"""A source of prompts for which the c and nu of Theorem 5 are known exactly.

An example is `w , w / w - w ;`. Each delimiter comes once, so every pair is feasible and only the
likelihood tells them apart. A word `w` is *closing* or *joining*: p0 expects a span to end after
the first kind, and a delimiter to stand inside a span after the second.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, product
from math import ceil, exp, log, prod

import numpy as np

from iclprobe.trained_models.base.seeds import stream

DELIMITERS = ",/-;"
TRUE = ("/", ";")
RIVALS = [pair for pair in permutations(DELIMITERS, 2) if pair != TRUE]
CLOSING, JOINING, END = "c", "j", "$"

_WORDS = {CLOSING: 0.25, JOINING: 0.25}
P0 = {
    CLOSING: _WORDS | {END: 0.4} | dict.fromkeys(DELIMITERS, 0.025),
    JOINING: _WORDS | {END: 0.1} | dict.fromkeys(DELIMITERS, 0.1),
}
"""The next token after each word. After `<begin>` or a delimiter, both words are equally likely."""


def log_likelihood(text: str, pair: Sequence[str]) -> float:
    """Equation 4 for whole examples, or for a query. Each token is one character."""
    total = 0.0
    for index in range(0, len(text), 2):
        word, delimiter = text[index], text[index + 1]
        is_query = delimiter == pair[0] and index + 2 == len(text) and text[-1] == TRUE[0]
        following = 1.0 if is_query else P0[word][END if delimiter in pair else delimiter]
        total += log(0.5 * following)
    return total


@dataclass(frozen=True)
class Source:
    tell: float
    """The chance that the word before a true delimiter is closing, and before another, joining."""

    def outcomes(self, delimiters: str) -> tuple[np.ndarray, np.ndarray]:
        """Every text with these delimiters: its chance, and its log-likelihood under each pair."""
        chances, scores = [], []
        for words in product((CLOSING, JOINING), repeat=len(delimiters)):
            steps = list(zip(words, delimiters, strict=True))
            tells = ((word == CLOSING) == (delimiter in TRUE) for word, delimiter in steps)
            chances.append(prod(self.tell if tell else 1 - self.tell for tell in tells))
            text = "".join(word + delimiter for word, delimiter in steps)
            scores.append([log_likelihood(text, pair) for pair in (TRUE, *RIVALS)])
        return np.array(chances), np.array(scores)

    @cached_property
    def gaps(self) -> dict[tuple[str, ...], float]:
        """Assumption 1's expected log-likelihood ratio for each rival. No prefix changes it."""
        chances, scores = self.outcomes(DELIMITERS)
        return dict(zip(RIVALS, chances @ (scores[:, :1] - scores[:, 1:]), strict=True))

    @property
    def c(self) -> float:
        """The reversed pair is left out. It has no gap, but the query makes it lose every time."""
        return float(min(gap for pair, gap in self.gaps.items() if pair != TRUE[::-1]))

    @cached_property
    def nu(self) -> float:
        return exp(self.outcomes(DELIMITERS)[1].min())

    def enough(self, delta: float) -> int:
        """The examples that Theorem 5 asks for."""
        return ceil(16 * log(self.nu) ** 2 * log(len(DELIMITERS) / delta) / self.c**2)

    def guarantee(self, examples: int) -> float:
        """Theorem 5, solved for 1 - delta."""
        rate = self.c**2 / (16 * log(self.nu) ** 2)
        return max(0.0, 1 - len(DELIMITERS) * exp(-rate * examples))

    def successes(self, examples: int, prompts: int, seed: int) -> int:
        """In how many random prompts the true pair is strictly the likeliest.

        Equation 4 depends only on how often each example occurs, so those counts are drawn.
        """
        generator = np.random.default_rng(stream(seed, self.tell, examples).initial_seed())
        totals = np.zeros((prompts, 1 + len(RIVALS)))
        for count, delimiters in ((examples, DELIMITERS), (1, DELIMITERS[:2])):
            chances, scores = self.outcomes(delimiters)
            totals += generator.multinomial(count, chances, prompts) @ scores
        return int((totals[:, 0] > totals[:, 1:].max(axis=1) + 1e-6).sum())
