"""A task and a theory of your own: recall a value by its key, with a head that matches keys."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from iclprobe import Batch, CausalTest, Role, Task


class Recall(Task):
    """A token is a one-hot key and its value. The last repeats a key, and its value is asked."""

    name: str = "recall"
    keys: int = 4

    conditions: ClassVar = ("gaussian",)
    counterfactuals: ClassVar = {"rekey": "asks for another key, and keeps the context"}
    regions: ClassVar = ("context", "query")

    @property
    def length(self) -> int:
        return self.keys + 1

    @property
    def channels(self) -> int:
        return self.keys + 1

    @property
    def readout_positions(self) -> tuple[int, ...]:
        return (self.keys,)

    def sample(
        self, prompts: int, generator: torch.Generator, condition: str | None = None
    ) -> Batch:
        keys = torch.rand(prompts, self.keys, generator=generator).argsort(dim=1)
        values = torch.randn(prompts, self.keys, generator=generator).double()
        return self._batch(
            keys, values, torch.randint(self.keys, (prompts, 1), generator=generator)
        )

    def counterfactual(self, batch: Batch, name: str, generator: torch.Generator) -> Batch:
        shift = torch.randint(1, self.keys, (len(batch), 1), generator=generator)
        asked = (batch.hidden["asked"] + shift) % self.keys
        return self._batch(batch.hidden["keys"], batch.hidden["values"], asked)

    def ideal(self, batch: Batch) -> Tensor:
        return batch.targets

    def context_free(self, batch: Batch) -> Tensor:
        return torch.zeros_like(batch.targets)

    def token_names(self) -> list[str]:
        return [*(f"pair{index}" for index in range(self.keys)), "query"]

    def _batch(self, keys: Tensor, values: Tensor, asked: Tensor) -> Batch:
        """`asked` is the position whose key the query repeats."""
        one_hot = F.one_hot(torch.cat([keys, keys.gather(1, asked)], dim=1))
        position = torch.arange(self.length).expand(len(keys), -1)
        return Batch(
            values=torch.cat([one_hot, F.pad(values, (0, 1))[..., None]], dim=-1),
            targets=values.gather(1, asked),
            example_of=position,
            masks={"context": position < self.keys, "query": position == self.keys},
            hidden={"keys": keys, "values": values, "asked": asked},
        )


def same_key(batch: Batch) -> Tensor:
    one_hot = batch.values[..., :-1]
    return (one_hot @ one_hot.mT).tril(-1)


def roles(task: Task) -> list[Role]:
    key_match = Role(
        name="key-match",
        queries="query",
        claim="the query attends to the token that has its key",
        source="this example",
        weights=same_key,
        test=CausalTest("rekey", "pattern", "query"),
        depends_on="content",
    )
    return [key_match] if isinstance(task, Recall) else []
