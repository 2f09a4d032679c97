"""From ranked candidate edges to a circuit: edge by edge, or for a large model in one cut."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

from iclprobe.trained_models.network.sites import Edge

from .engine.fast import FastRun
from .engine.wiring import CircuitRun, Wiring, chunk_size
from .faithfulness import Ablated

SEARCH_MEMORY = 2 * 2**30
_GROWTH = 1.2
OnStage = Callable[[str], None]


class Pruned(NamedTuple):
    circuit: list[Edge]
    lost: list[Edge]
    """The other candidates, the last to go first."""
    faithfulness: float
    """On the prompts that chose the circuit."""


class _Search:
    """Runs circuits on as many of a sample's prompts as can be held in memory."""

    def __init__(self, sample: Ablated, edges: Sequence[Edge]) -> None:
        model, self.wiring = sample.model, Wiring(sample.model, edges)
        held = min(chunk_size(model, SEARCH_MEMORY, backward=False), len(sample.batch))
        chunk = chunk_size(model, sample.memory, backward=False)
        parts = [slice(start, min(start + chunk, held)) for start in range(0, held, chunk)]
        runs = (FastRun(model, sample.batch, part) for part in parts)
        self.runs = [CircuitRun(self.wiring, run, sample.values) for run in runs]
        self.spread = float(sample.spread[:held].sum())

    def error(self, edges: Sequence[Edge]) -> float:
        """One less the faithfulness."""
        wires = self.wiring.wires(edges)
        errors = ((each(wires) - each.run.prediction).square().sum() for each in self.runs)
        return sum(map(float, errors)) / self.spread

    def connected(self, edges: Sequence[Edge]) -> list[Edge]:
        """Those on a path to the readout from something that the ablation changes."""
        wires = self.wiring.wires(edges)
        live = {wire for each in self.runs for own in each.live(wires).values() for wire in own}
        return [edge for edge in edges if live.intersection(self.wiring.wires([edge]))]


def one_by_one(
    sample: Ablated, by_score: Sequence[Edge], threshold: float, on_stage: OnStage
) -> Pruned:
    """The edges that are each worth `threshold` to the circuit, the costliest to lose first.

    Edges are tried one at a time against what is left, as in ACDC (Conmy et al. 2023): where two
    back each other up, neither scores alone, and one of them must stay.
    """
    error = _Search(sample, by_score).error
    # The tail that does next to nothing, even all together, goes at once.
    size, whole = len(by_score), error(by_score)
    for step in (2**power for power in reversed(range(size.bit_length()))):
        if step <= size and abs(error(by_score[: size - step]) - whole) < threshold / 3:
            size -= step
    lost = list(by_score[size:])
    # Working back from the readout, weakest first, reuses the earlier stages from try to try.
    kept = sorted(by_score[:size], key=lambda edge: edge.target.step)[::-1]
    current, costs = error(kept), {}
    for bar in (threshold / 3, threshold):
        for number, edge in enumerate(tried := list(kept)):
            if number % 50 == 0:
                on_stage(f"Pruning at {bar:.2g}: {number} of {len(tried)} edges tried")
            rest = [other for other in kept if other is not edge]
            costs[edge] = error(rest) - current
            if costs[edge] < bar:
                kept, current = rest, current + costs[edge]
                lost.insert(0, edge)
    return Pruned(sorted(kept, key=costs.__getitem__, reverse=True), lost, 1 - current)


def allowed_loss(threshold: float) -> float:
    """The faithfulness that `in_one_cut` may lose in all. The last few hundredths take thousands
    of edges.
    """
    return 30 * threshold


def in_one_cut(
    sample: Ablated, by_score: Sequence[Edge], threshold: float, on_stage: OnStage
) -> Pruned:
    """The fewest top edges that come within `allowed_loss` of all the candidates together.

    More edges are not always better, so sizes are tried from the smallest up, not by bisection.
    """
    on_stage("Finding how many of the top edges are enough")
    search = _Search(sample, by_score)
    size, allowed = 0, search.error(by_score) + allowed_loss(threshold)
    while (error := search.error(by_score[:size])) > allowed and size < len(by_score):
        size = max(1, ceil(_GROWTH * size))
    kept = dict.fromkeys(search.connected(by_score[:size]))
    return Pruned(list(kept), [edge for edge in by_score if edge not in kept], 1 - error)
