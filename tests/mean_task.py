"""A small task of a user's own, with an exact model of it and a role."""

from typing import ClassVar

import torch

from iclprobe import Batch, CausalTest, Role, Task
from iclprobe.weights import Blueprint

LENGTH = 8
TEST = CausalTest("redraw", "z", "query")


class Mean(Task):
    """The last two tokens each predict `sign` times the mean so far. A short prompt opens with
    a 0, which counts as part of the next example."""

    name: str = "mean"
    sign: float = 1.0
    short: float = 0.0

    conditions: ClassVar = ("usual",)
    counterfactuals: ClassVar = {"redraw": "draws new values"}
    regions: ClassVar = ("context", "query")
    length = property(lambda _: LENGTH)
    readout_positions = property(lambda _: (LENGTH - 2, LENGTH - 1))

    def sample(self, prompts, generator, condition=None):
        flips, draws = torch.rand(2, prompts, 2, generator=generator)
        is_short = (draws[:, :1] < self.short) | (condition == "short")
        return self.drawn({"short": is_short, "flip": 2.0 * (flips < 0.5) - 1}, generator)

    def drawn(self, hidden, generator):
        at = torch.arange(LENGTH).expand(len(hidden["short"]), -1)
        x = torch.randn(at.shape, generator=generator).double() * ~(hidden["short"] & (at == 0))
        example = (at - hidden["short"].long()).clamp(min=0)
        masks = {"context": at < LENGTH - 1, "query": at == LENGTH - 1}
        means = self.sign * (x.cumsum(dim=1) / (at + 1))[:, -2:]
        return Batch(x[..., None], self.answer(means, hidden), example, masks, hidden)

    def answer(self, means, hidden):
        return means

    def counterfactual(self, batch, name, generator):
        return self.drawn(batch.hidden, generator)

    def ideal(self, batch):
        return batch.targets

    def context_free(self, batch):
        return 0 * batch.targets

    def token_names(self):
        return [f"t{at}" for at in range(LENGTH)]


def solver(task, outputs=lambda mean: mean):
    plan = Blueprint(task)
    return plan.assemble(outputs(task.sign * plan.attend("mean", [], plan.token("x"))))


def every_key(batch):
    return torch.ones(len(batch), LENGTH, LENGTH).tril()


def role(weights=every_key, depends_on="position", name="pool", **options):
    return Role(name, "query", "it pools", "a test", weights, TEST, depends_on, **options)
