"""How often an interval misses the truth, beside the rate that it promises.

Samples are drawn with replacement from a large pool of prompts, so the pool's own ratio is the
truth. The method of `ratio_interval` was chosen with the results of `tuning_pools` in view. Those
of `held_out_pools` were written down after the choice. If the method is changed to suit one of
them, move it to the others.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from iclprobe.circuits.arguments import as_groups
from iclprobe.circuits.pairs import Pairs
from iclprobe.circuits.patching import changes
from iclprobe.trained_models.base.intervals import proportion, ratio_interval
from iclprobe.trained_models.base.seeds import stream

from ...loading import load

OLD, NEW = "percentile bootstrap", "widened jackknife"
PROMPTS = (256, 1024)
NOMINAL = (0.05, 0.05 / 16)
POOL = 8192
TRIALS = {OLD: 1000, NEW: 5000}
"""The bootstrap is slow, and its misses are common enough to count in fewer trials."""
_TRIALS_AT_ONCE = 500
_RESAMPLES = 3199
"""One fewer than 3,200, so that each tail at either level ends exactly on a resample."""

Sides = tuple[Float[Tensor, "batch trial"], Float[Tensor, "batch trial"]]
"""Each prompt's numerator and denominator."""


@dataclass(frozen=True)
class Pool:
    size: int
    sides: Callable[[Int[Tensor, "batch trial"]], Sides]
    """Of the samples that hold these prompts."""

    @property
    def truth(self) -> float:
        top, bottom = self.sides(torch.arange(self.size)[:, None])
        return float(top.sum() / bottom.sum())


def coverage(seed: int) -> pd.DataFrame:
    """A row for each distribution, method, number of prompts and `nominal` miss rate.

    `missed` is the share of `trials` whose interval left out the truth, and `low` and `high` are
    its exact 95% interval. `width` is the intervals' mean width. `held_out` says that the
    distribution played no part in choosing the method.
    """
    rows = [
        {"distribution": name, "held_out": held_out, **row}
        for held_out, pools in ((False, tuning_pools), (True, held_out_pools))
        for (name, pool), prompts in product(pools(seed), PROMPTS)
        for row in misses(pool, prompts, stream(seed, "coverage", name, prompts))
    ]
    return pd.DataFrame(rows)


def misses(pool: Pool, prompts: int, generator: torch.Generator) -> Iterator[dict[str, object]]:
    """The rows of one pool at one size. The methods see the same samples, as far as they go."""
    counts = _resamples(prompts, generator)
    ends: dict[str, list[Tensor]] = {OLD: [], NEW: []}
    for done in range(0, TRIALS[NEW], _TRIALS_AT_ONCE):
        sides = pool.sides(
            torch.randint(pool.size, (prompts, _TRIALS_AT_ONCE), generator=generator)
        )
        ends[NEW].append(torch.stack([torch.stack(ratio_interval(*sides, a)[1:]) for a in NOMINAL]))
        if done < TRIALS[OLD]:
            ends[OLD].append(_percentiles(sides, counts))

    truth = pool.truth
    for method, blocks in ends.items():
        for nominal, (low, high) in zip(NOMINAL, torch.cat(blocks, dim=-1), strict=True):
            covered = (low <= truth) & (truth <= high)
            rate = proportion(int((~covered).sum()), len(covered))
            yield {
                "method": method,
                "prompts": prompts,
                "nominal": nominal,
                "trials": len(covered),
                "missed": rate.value,
                "low": rate.low,
                "high": rate.high,
                "width": float((high - low).mean()),
            }


def tuning_pools(seed: int) -> Iterator[tuple[str, Pool]]:
    # L7H0 carries most of the answer on most prompts. L4H0 matters only on a few.
    yield from _patches("retrieval-mixed", "relabel", ["L4H0.z", "L7H0.z"], seed)
    normal, uniform = _noise(stream(seed, "coverage", "tuning"))
    yield "normal", mean(normal[0])
    yield "Pareto, index 3", mean(uniform[0] ** (-1 / 3))
    yield "an event in 3% of prompts", mean((uniform[0] < 0.03).double())


def held_out_pools(seed: int) -> Iterator[tuple[str, Pool]]:
    yield from _patches("retrieval-vector", "move", ["L1H0.z", "L4H1.z"], seed)
    yield from _patches("regression-sparse", "relabel", ["L1H1.z", "L4H0.z"], seed)
    normal, uniform = _noise(stream(seed, "coverage", "held out"))
    exponential, weight = -uniform[0].log(), normal[0].exp()
    yield "Weibull, shape 0.5", mean(exponential**2)
    yield "an exponential loss in 5% of prompts", mean(-exponential * (uniform[1] < 0.05))
    yield "a share with lognormal weights", ratio(weight * (normal.sum(dim=0) > -1), weight)
    # The limit of the method: 8% of samples of 256 hold no event, and so look exact.
    yield "an event in 1% of prompts", mean((uniform[1] < 0.01).double())


def mean(values: Float[Tensor, " pool"]) -> Pool:
    return ratio(values, torch.ones_like(values))


def ratio(top: Float[Tensor, " pool"], bottom: Float[Tensor, " pool"]) -> Pool:
    return Pool(len(top), lambda drawn: (top[drawn], bottom[drawn]))


def effect(pairs: Pairs, moved: Float[Tensor, " pool"]) -> Pool:
    return ratio(moved * pairs.gap, pairs.gap**2)


def coefficient(pairs: Pairs, moved: Float[Tensor, " pool"]) -> Pool:
    """Of the new ideal answer, beside the old one, the context-free one and a constant."""
    new, old = (pairs.task.ideal(batch)[:, -1] for batch in (pairs.other, pairs.base))
    blind = pairs.task.context_free(pairs.base)[:, -1]
    columns = torch.stack([new, moved, old, blind, torch.ones_like(new)], dim=1).double()

    def sides(drawn: Tensor) -> Sides:
        # Each sample fits its own nuisances, as a real one must.
        both, others = columns[drawn.T].tensor_split([2], dim=-1)
        fit = torch.linalg.pinv(others.mT @ others) @ (others.mT @ both)
        part, rest = (both - others @ fit).permute(2, 1, 0)
        return rest * part, part**2

    return Pool(len(columns), sides)


def _patches(
    name: str, counterfactual: str, sites: list[str], seed: int
) -> Iterator[tuple[str, Pool]]:
    """The effect of patching each site, and the last site's coefficient."""
    model = load(name)
    condition = next(iter(model.task.conditions))
    generator = stream(seed, "coverage", name, condition)
    pairs = Pairs.sample(model.task, condition, counterfactual, POOL, generator)
    moved = changes(model, pairs.base, as_groups(sites), pairs.other)
    for site, own in zip(sites, moved.T, strict=True):
        yield f"{name} {site}, effect", effect(pairs, own)
    yield f"{name} {sites[-1]}, coefficient", coefficient(pairs, moved[:, -1])


def _noise(generator: torch.Generator) -> tuple[Float[Tensor, "2 pool"], Float[Tensor, "2 pool"]]:
    """Normal numbers, and uniform ones that are never 0."""
    normal = torch.randn(2, 16 * POOL, generator=generator, dtype=torch.float64)
    return normal, 1 - torch.rand(normal.shape, generator=generator, dtype=torch.float64)


def _resamples(prompts: int, generator: torch.Generator) -> Float[Tensor, "resample batch"]:
    """How often each resample draws each prompt."""
    draws = torch.randint(prompts, (_RESAMPLES, prompts), generator=generator)
    return torch.zeros(draws.shape).scatter_add_(1, draws, torch.ones(draws.shape))


def _percentiles(
    sides: Sides, counts: Float[Tensor, "resample batch"]
) -> Float[Tensor, "nominal 2 trial"]:
    """The percentile bootstrap's ends."""
    top, bottom = (side.T.float() @ counts.T for side in sides)
    ratios, ranks = top / bottom, [round(alpha / 2 * (_RESAMPLES + 1)) - 1 for alpha in NOMINAL]
    tails = [ratios.topk(max(ranks) + 1, largest=is_high).values for is_high in (False, True)]
    return torch.stack(tails)[..., ranks].permute(2, 0, 1).double()
