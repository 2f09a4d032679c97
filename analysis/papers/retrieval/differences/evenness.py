"""How the output weighs the consistent inputs evenly, where the head that reads them does not.

All of it is about the prediction that follows one Rademacher example, as in the paper's Figure 8.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.intervals import pooled_ratio
from iclprobe.trained_models.base.seeds import normal
from iclprobe.trained_models.network.forward import Cache, Edits, Layer, keys_of
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval

ROUTES = ("attention", "head", "other_heads", "own_token", "output")


class Evenness:
    """A model with one head a layer, on prompts whose first example leaves several coordinates.

    With `real`, the query's inputs are Gaussian.
    """

    def __init__(
        self, model: Model, prompts: int, generator: torch.Generator, real: bool = False
    ) -> None:
        task = model.task
        assert isinstance(task, SparseRetrieval)
        hidden = task.sample(prompts, generator, "rademacher").hidden
        if real:
            hidden["x"][:, 1] = normal(generator, prompts, task.m)
        drawn = task.batch(hidden["x"], hidden["hypothesis"])
        self.model, self.task, self.row = model, task, task.readout_positions[1]
        self.batch = drawn[task.consistent(drawn)[:, 1].amax(dim=-1) < 1]
        self.shares, self.x = task.consistent(self.batch)[:, 1], self.batch.hidden["x"]
        self.inputs = slice(task.period, self.row + 1)

    def attention(self, layer: int) -> Float[Tensor, "batch coordinate"]:
        """On the consistent inputs."""
        pattern = self._plain[layer, "pattern"][:, 0, -1, self.inputs]
        return pattern.cpu().double() * (self.shares > 0)

    def way_to_bayes(self, even_layer: int | None = None) -> float:
        """The head of `even_layer` spreads its attention on the consistent inputs evenly."""

        def evened(pattern: Tensor, at: Layer) -> Tensor:
            own, pattern = self.attention(at.index), pattern.clone()
            change = own.sum(dim=-1, keepdim=True) * self.shares - own
            pattern[:, 0, -1, self.inputs] += change.to(pattern)
            return pattern

        edits = {} if even_layer is None else {(even_layer, "pattern"): evened}
        found = self._predict(self._plain, self._plain, edits)
        ideal, blind = (own(self.batch)[:, 1] for own in (self.task.ideal, self.task.context_free))
        return 1 - pooled_ratio((found - ideal) ** 2, (blind - ideal) ** 2).value

    def neglected(self, layer: int) -> dict[str, float]:
        """For the consistent input to which the head attends least, each of `ROUTES`."""
        attention, depth = self.attention(layer), self.model.shape.n_layers
        chosen = attention.masked_fill(self.shares == 0, torch.inf).argmin(dim=-1)
        others = [other for other in range(depth) if other != layer]
        routes = [([layer], False), (others, False), ([], True), (range(depth), True)]
        own = (attention / self.shares)[torch.arange(len(chosen)), chosen]
        found = [float(own.mean()), *self._weights(chosen, routes)]
        return dict(zip(ROUTES, found, strict=True))

    def by_layer(self) -> Float[Tensor, "route coordinate"]:
        """Each input's weight through each layer's head, its own token, and all of them."""
        depth = self.model.shape.n_layers
        routes = [*(([layer], False) for layer in range(depth)), ([], True), (range(depth), True)]
        chosen = torch.arange(self.task.m)[:, None].expand(-1, len(self.x))
        return torch.tensor([self._weights(own, routes) for own in chosen]).T

    def _weights(self, chosen: Tensor, routes: list[tuple[Sequence[int], bool]]) -> list[float]:
        """An input's weight in the prediction, as a multiple of its even share.

        The input is negated. A route is the layers in which the prediction reads the earlier tokens
        of that prompt, and whether its own token changes too: it is the last input.
        """
        at, x = (torch.arange(len(chosen)), chosen), self.x.clone()
        x[:, 1][at] *= -1
        negated, before = self._read(x), self._predict(self._plain, self._plain)
        ideal = 2 * x[:, 1][at] * self.shares[at]
        weights = []
        for layers, own in routes:
            past = {key: (negated if key[0] in layers else self._plain)[key] for key in negated}
            moved = self._predict(negated if own else self._plain, past) - before
            weights.append(float((moved / ideal)[ideal != 0].mean()))
        return weights

    @cached_property
    def _plain(self) -> Cache:
        return self._read(self.x)

    @torch.no_grad()
    def _read(self, x: Float[Tensor, "batch example coordinate"]) -> Cache:
        features = self.model.encode(self.task.batch(x, self.batch.hidden["hypothesis"]))
        keys = [(0, "resid"), *keys_of(self.model.shape, ("k", "v", "pattern"))]
        return self.model.network.read(features[:, : self.row + 1], keys)

    @torch.no_grad()
    def _predict(self, own: Cache, past: Cache, edits: Edits | None = None) -> Tensor:
        """Run the prediction's token alone: that of `own`, after the tokens of `past`."""
        network = self.model.network
        final = network.run(own[0, "resid"][:, -1:], edits or {}, start=self.row, past=past)
        return network.unembed(final)[:, 0, 0].cpu().double()
