"""Finding the examples in a prompt (Abernethy et al. 2023, Section 4)."""

from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from pydantic import Field, model_validator
from torch import Tensor

from ...base.errors import require_known
from ...base.seeds import uniform
from ..base import Batch, Task
from .bigram import WORDS, Bigram

MAX_LENGTH = 256


class SegmentationTask(Task):
    """A prompt is `<begin> x lsep y esep ... x lsep`, and the answer is the number of its pair.

    A prediction is read at each label delimiter. These are `period` tokens apart, and the example
    delimiter falls anywhere between them. The other delimiters turn up inside inputs and labels,
    once an example on average.
    """

    name: str = "segmentation"
    delimiters: int = Field(3, ge=3, le=5)
    examples: int = Field(4, ge=2)
    period: int = Field(6, ge=4)

    conditions: ClassVar = ("ambiguous",)
    counterfactuals: ClassVar = {
        "exchange": "swaps the example delimiter with another delimiter throughout",
        "repeat": "puts a second label delimiter into one example of the context",
    }
    regions: ClassVar = ("context-spans", "context-delimiters", "query-inputs", "query-prediction")
    group_name: ClassVar = "pair"
    ideal_name: ClassVar = "maximum likelihood"

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._refuse_long_prompts("lower examples or period", MAX_LENGTH)
        return self

    @property
    def p0(self) -> Bigram:
        return Bigram(self.delimiters)

    @property
    def length(self) -> int:
        return self.examples * self.period

    @property
    def channels(self) -> int:
        return self.p0.size

    @property
    def readout_positions(self) -> tuple[int, ...]:
        return tuple(range(self.period - 1, self.length, self.period))

    def sample(
        self, prompts: int, generator: torch.Generator, condition: str | None = None
    ) -> Batch:
        self.chosen_conditions(condition)
        p0, shape = self.p0, (prompts, self.length)
        order = WORDS + uniform(generator, prompts, self.delimiters).argsort(dim=1)
        decoys = order.gather(1, torch.randint(2, self.delimiters, shape, generator=generator))
        is_decoy = uniform(generator, *shape) < 1 / (self.period - 2)
        slots = torch.randint(1, self.period - 2, (prompts, self.examples, 1), generator=generator)
        is_esep = (slots == torch.arange(self.period)).flatten(1)
        is_esep[:, : self.period] = False

        tokens = torch.full(shape, p0.begin)
        for position in range(1, self.length):
            chances = 2 ** -p0.bits[tokens[:, position - 1], :WORDS]
            word = torch.multinomial(chances, 1, generator=generator)[:, 0]
            token = torch.where(is_decoy[:, position], decoys[:, position], word)
            token = torch.where(is_esep[:, position], order[:, 1], token)
            tokens[:, position] = order[:, 0] if (position + 1) % self.period == 0 else token
        return self.batch(tokens, order[:, :2])

    def batch(self, tokens: Int[Tensor, "batch pos"], pair: Int[Tensor, "batch 2"]) -> Batch:
        """The prompts with these tokens, which were written with `pair` = (lsep, esep)."""
        number = (pair[:, None] == self.p0.pairs).all(dim=-1).double().argmax(dim=1)
        is_esep = tokens == pair[:, 1:]
        example, position = is_esep.cumsum(dim=1) - is_esep.long(), torch.arange(self.length)
        prediction = ((position + 1) % self.period == 0).expand_as(tokens)
        query = example == self.examples - 1
        cuts = is_esep | prediction
        masks = {
            "tokens": (position > 0).expand_as(tokens),
            "prediction": prediction,
            "context-spans": ~cuts & ~query,
            "context-delimiters": cuts & ~query,
            "query-inputs": ~cuts & query,
            "query-prediction": prediction & query,
        }
        return Batch(
            values=F.one_hot(tokens, self.channels).double(),
            targets=number[:, None].expand(-1, self.examples).double(),
            example_of=example,
            masks=masks,
            hidden={"tokens": tokens, "pair": pair},
        )

    def counterfactual(self, batch: Batch, name: str, generator: torch.Generator) -> Batch:
        require_known("counterfactual", name, self.counterfactuals)
        tokens, pair = batch.hidden["tokens"], batch.hidden["pair"]
        lsep, esep = pair.split(1, dim=1)
        if name == "repeat":
            # In an input, so that it is the example's own label delimiter that is the second.
            opens = ((tokens == esep) | (tokens == self.p0.begin)).roll(1, dims=1)
            choices = opens & batch.mask("context-spans")
            place = torch.multinomial(choices.double(), 1, generator=generator)
            return self.batch(tokens.scatter(1, place, lsep), pair)
        unused = (torch.arange(WORDS, self.p0.begin) != pair[..., None]).all(dim=1)
        other = WORDS + torch.multinomial(unused.double(), 1, generator=generator)
        swapped = torch.where(tokens == esep, other, torch.where(tokens == other, esep, tokens))
        return self.batch(swapped, torch.cat([lsep, other], dim=1))

    def ideal(self, batch: Batch) -> Float[Tensor, "batch example"]:
        """The likeliest pair under equation 4. Ties go to the lowest number."""
        bits = self.p0.prefix_bits(batch.hidden["tokens"])
        return bits[:, list(self.readout_positions)].argmin(dim=-1).double()

    def context_free(self, batch: Batch) -> Float[Tensor, "batch example"]:
        """The likeliest pair for an example's own input and label delimiter."""
        blocks = batch.hidden["tokens"].reshape(-1, self.period)
        example = batch.example_of.reshape(-1, self.period)
        own = blocks.where(example == example[:, -1:], self.p0.begin)
        return self.p0.prefix_bits(own)[:, -1].argmin(dim=-1).reshape(len(batch), -1).double()

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """1 for a wrong pair, however far off its number. The gradient is the squared error's."""
        squared = (predictions - targets) ** 2
        return squared - (squared - 1).relu().detach()

    def groups(self, batch: Batch) -> dict[str, Bool[Tensor, " batch"]]:
        return {str(number): batch.targets[:, 0] == number for number in range(len(self.p0.pairs))}

    def variables(self, batch: Batch) -> dict[str, Float[Tensor, "batch pos size"]]:
        pair = F.one_hot(batch.targets[:, :1].long(), len(self.p0.pairs)).double()
        return {"pair": pair.expand(-1, self.length, -1)}

    def token_names(self) -> list[str]:
        names = [
            f"lsep{example}" if slot == self.period - 1 else f"z{example}.{slot}"
            for example in range(self.examples)
            for slot in range(self.period)
        ]
        return ["begin", *names[1:]]
