"""Sparse retrieval (Abernethy et al. 2023, Definition 3): a label is the sum of a few inputs."""

from abc import abstractmethod
from functools import lru_cache
from itertools import combinations
from math import comb
from typing import ClassVar, Literal, Self

import torch
from jaxtyping import Bool, Float
from pydantic import Field, model_validator
from torch import Tensor

from ...base.errors import InputError, require_known
from ...base.seeds import normal, uniform
from ..base import MAX_TOKENS, Batch, Task

MAX_SUBSETS = 100_000
# Inputs are float32 numbers held in float64, so sums are exact to far below this.
EPSILON = 1e-9


@lru_cache(maxsize=8)
def subsets(m: int, sparsity: int) -> Float[Tensor, "subset coordinate"]:
    """Every hypothesis, as a row of zeros and ones. On the CPU, whoever asks first."""
    members = torch.tensor(list(combinations(range(m), sparsity)), device="cpu")
    return members.new_zeros(len(members), m, dtype=torch.float64).scatter_(1, members, 1.0)


def coordinate_shares(
    x: Float[Tensor, "batch example coordinate"],
    y: Float[Tensor, "batch example"],
    sparsity: int,
    alone: bool = False,
) -> Float[Tensor, "batch example coordinate"]:
    """Each coordinate's share among the subsets consistent with all the examples before each.

    With `alone`, among the subsets consistent with that one example.
    """
    hypotheses = subsets(x.shape[-1], sparsity).to(x.device)
    size = max(1, 2**22 // (len(hypotheses) * x.shape[1]))
    shares = []
    for x_chunk, y_chunk in zip(x.split(size), y.split(size), strict=True):
        fits = ((x_chunk @ hypotheses.T - y_chunk[..., None]).abs() <= EPSILON).double()
        if not alone:
            fits = torch.cat([torch.ones_like(fits[:, :1]), fits[:, :-1]], dim=1).cumprod(dim=1)
        shares.append(fits @ hypotheses / fits.sum(dim=-1, keepdim=True))
    return torch.cat(shares)


class Retrieval(Task):
    """Examples of equal length, each of which ends with a prediction and then its label."""

    m: int
    examples: int

    regions: ClassVar[tuple[str, ...]] = (
        "context-inputs",
        "context-labels",
        "query-inputs",
        "query-prediction",
    )
    group_name: ClassVar = "coordinate"

    @property
    @abstractmethod
    def period(self) -> int:
        """Tokens in an example."""

    @property
    def length(self) -> int:
        return self.examples * self.period

    @property
    def readout_positions(self) -> tuple[int, ...]:
        return tuple(range(self.period - 2, self.length, self.period))

    def _layout(self, prompts: int, first_input: int = 0) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's example, and the token sets."""
        position = torch.arange(self.length)
        example, slot = position // self.period, position % self.period
        labels, prediction = slot == self.period - 1, slot == self.period - 2
        inputs, query = (slot >= first_input) & ~labels, example == self.examples - 1
        masks = {
            "inputs": inputs,
            "labels": labels,
            "prediction": prediction,
            "context-inputs": inputs & ~query,
            "context-labels": labels & ~query,
            "query-inputs": inputs & query,
            "query-prediction": prediction & query,
        }
        return example.expand(prompts, -1), {n: own.expand(prompts, -1) for n, own in masks.items()}


class SparseRetrieval(Retrieval):
    """An example is `m` scalar input tokens and then its label."""

    name: str = "sparse-retrieval"
    m: int = Field(5, ge=1, le=MAX_TOKENS)
    examples: int = Field(5, ge=1)
    sparsity: int = Field(1, ge=1)
    inputs: Literal["gaussian", "rademacher", "mixed"] = "mixed"

    conditions: ClassVar = ("gaussian", "rademacher")
    counterfactuals: ClassVar = {
        "relabel": "changes the hypothesis and keeps the inputs",
        "move": "swaps two input columns in the context and keeps its labels",
    }
    ideal_name: ClassVar = "Bayes"
    eponyms: ClassVar = ("gaussian", "rademacher")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sparsity > self.m:
            raise ValueError(f"sparsity {self.sparsity} is above m = {self.m}; lower it")
        self._refuse_long_prompts("lower m or examples")
        if comb(self.m, self.sparsity) > MAX_SUBSETS:
            raise ValueError(
                f"m = {self.m} with sparsity {self.sparsity} has more than {MAX_SUBSETS:,} "
                "hypotheses, too many for the exact Bayes predictor; lower one"
            )
        return self

    @property
    def period(self) -> int:
        return self.m + 1

    @property
    def training_conditions(self) -> tuple[str, ...]:
        return self.conditions if self.inputs == "mixed" else (self.inputs,)

    def sample(
        self, prompts: int, generator: torch.Generator, condition: str | None = None
    ) -> Batch:
        return self._sample(prompts, generator, condition or self.inputs, live=self.m)

    def sample_stage(self, prompts: int, generator: torch.Generator, stage: int) -> Batch:
        """Only the last few coordinates are live: the rest are 0, and never the answer."""
        return self._sample(prompts, generator, self.inputs, self._live(stage))

    def stage_ideal(self, batch: Batch, stage: int) -> Float[Tensor, "batch example"]:
        x = batch.hidden["x"][..., -self._live(stage) :]
        return (coordinate_shares(x, batch.targets, self.sparsity) * x).sum(dim=-1)

    def _live(self, stage: int) -> int:
        return min(self.m, self.sparsity + 1 + stage)

    def _sample(self, prompts: int, generator: torch.Generator, inputs: str, live: int) -> Batch:
        require_known("condition", inputs, (*self.conditions, "mixed"))
        x = normal(generator, prompts, self.examples, self.m)
        share = {"gaussian": 0.0, "mixed": 0.5, "rademacher": 1.0}[inputs]
        rademacher = uniform(generator, prompts, 1, 1) < share
        x = torch.where(rademacher, torch.where(x < 0, -1.0, 1.0), x).double()
        x[..., : self.m - live] = 0
        chosen = uniform(generator, prompts, live).topk(self.sparsity).indices
        return self.batch(x, x.new_zeros(prompts, self.m).scatter_(1, chosen + self.m - live, 1.0))

    def batch(
        self,
        x: Float[Tensor, "batch example coordinate"],
        hypothesis: Float[Tensor, "batch coordinate"],
    ) -> Batch:
        """The prompts with these inputs, labelled by `hypothesis` (zeros and ones)."""
        x, hypothesis = x.double(), hypothesis.double()
        y = (x * hypothesis[:, None]).sum(dim=-1)
        hidden = {"x": x, "hypothesis": hypothesis}
        return Batch(self.tokens(x, y), y, *self._layout(len(x)), hidden)

    def tokens(
        self, x: Float[Tensor, "batch example coordinate"], y: Float[Tensor, "batch example"]
    ) -> Float[Tensor, "batch pos channel"]:
        return torch.cat([x, y[..., None]], dim=-1).reshape(len(x), self.length, 1)

    def counterfactual(self, batch: Batch, name: str, generator: torch.Generator) -> Batch:
        require_known("counterfactual", name, self.counterfactuals)
        if self.sparsity == self.m:
            raise InputError(
                f"with sparsity = m = {self.m} there is one hypothesis, so nothing is learned "
                "in context and there is nothing to probe; use a larger m"
            )
        x, hypothesis = batch.hidden["x"], batch.hidden["hypothesis"]
        if name == "relabel":
            return self.batch(x, self._other_hypothesis(hypothesis, generator))
        inside = torch.multinomial(hypothesis, 1, generator=generator)
        outside = torch.multinomial(1 - hypothesis, 1, generator=generator)
        order = torch.arange(self.m).repeat(len(x), 1)
        order = order.scatter(1, inside, outside).scatter(1, outside, inside)
        context = x[:, :-1].take_along_dim(order[:, None], dim=-1)
        return self.batch(torch.cat([context, x[:, -1:]], dim=1), hypothesis.gather(1, order))

    def _other_hypothesis(self, hypothesis: Tensor, generator: torch.Generator) -> Tensor:
        choices = subsets(self.m, self.sparsity)
        other = hypothesis.clone()
        while (same := (other == hypothesis).all(dim=-1)).any():
            other[same] = choices[
                torch.randint(len(choices), (int(same.sum()),), generator=generator)
            ]
        return other

    def consistent(self, batch: Batch) -> Float[Tensor, "batch example coordinate"]:
        """The posterior probability that each coordinate is in the hypothesis."""
        return coordinate_shares(batch.hidden["x"], batch.targets, self.sparsity)

    def ideal(self, batch: Batch) -> Float[Tensor, "batch example"]:
        return (self.consistent(batch) * batch.hidden["x"]).sum(dim=-1)

    def context_free(self, batch: Batch) -> Float[Tensor, "batch example"]:
        return self.sparsity * batch.hidden["x"].mean(dim=-1)

    def groups(self, batch: Batch) -> dict[str, Bool[Tensor, " batch"]]:
        return {str(j): batch.hidden["hypothesis"][:, j] > 0 for j in range(self.m)}

    def join(self, context: Batch, query: Batch) -> Batch:
        x = torch.cat([context.hidden["x"][:, :-1], query.hidden["x"][:, -1:]], dim=1)
        return self.batch(x, context.hidden["hypothesis"])

    def variables(self, batch: Batch) -> dict[str, Float[Tensor, "batch pos size"]]:
        """The consistent set at a token is the one left by the labels up to and including it."""
        again = [*range(self.examples), 0]  # One more example, to get the set after the last label.
        shares = coordinate_shares(
            batch.hidden["x"][:, again], batch.targets[:, again], self.sparsity
        )
        seen = batch.mask("labels").cumsum(dim=1)[..., None]
        return {
            "hypothesis": batch.hidden["hypothesis"][:, None].expand(-1, self.length, -1),
            "consistent-set": (shares > 0).double().take_along_dim(seen, dim=1),
        }

    @property
    def has_additive_labels(self) -> bool:
        return self.channels == 1

    def additive_codes(self, batch: Batch, codes: Float[Tensor, "batch pos code"]) -> Tensor:
        inputs, labels = batch.mask("inputs"), batch.mask("labels")
        summands = codes[inputs].unflatten(0, batch.hidden["x"].shape)
        sums = torch.zeros_like(codes)
        sums[labels] = (batch.hidden["hypothesis"][:, None, None] @ summands).flatten(0, 2)
        return torch.cat([codes * inputs[..., None], sums], dim=-1)

    def token_names(self) -> list[str]:
        return [
            f"x{example}.{slot}" if slot < self.m else f"y{example}"
            for example in range(self.examples)
            for slot in range(self.period)
        ]


class VectorRetrieval(SparseRetrieval):
    """An example is one token for all of x and one for its label (Appendix F).

    x fills the first `m` channels of its token, and a label the last channel of its own.
    """

    name: str = "vector-retrieval"

    regions: ClassVar = ("context-inputs", "context-labels", "query-prediction")

    @property
    def period(self) -> int:
        return 2

    @property
    def channels(self) -> int:
        return self.m + 1

    def tokens(
        self, x: Float[Tensor, "batch example coordinate"], y: Float[Tensor, "batch example"]
    ) -> Float[Tensor, "batch pos channel"]:
        values = x.new_zeros(len(x), self.length, self.channels)
        values[:, 0::2, :-1], values[:, 1::2, -1] = x, y
        return values

    def token_names(self) -> list[str]:
        return [f"{kind}{example}" for example in range(self.examples) for kind in "xy"]
