"""`discover_circuit`: choose a set of edges on one sample of prompts, and test it on another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from iclprobe.trained_models.base.errors import InputError, require_count, require_known
from iclprobe.trained_models.base.intervals import MAX_PROMPTS, MIN_PROMPTS
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Edge

from .arguments import Edges, edge_groups
from .attribution import estimated_changes
from .engine import ABLATIONS, Ablation, graph
from .engine.fast import FastRun
from .engine.wiring import MEMORY, CircuitRun, Wiring, chunk_size
from .faithfulness import Ablated, completeness, curve, ends, minimality

THRESHOLD = 0.003
_SEARCH_MEMORY, _SCORED_AT_ONCE = 2 * 2**30, 512


@dataclass(frozen=True, eq=False)
class Discovery:
    circuit: tuple[Edge, ...]
    """The chosen edges, the costliest to lose first."""
    ablation: str
    """What the other edges carry: an ablation's name, or a counterfactual's."""
    conditions: tuple[str, ...]
    threshold: float
    edges: pd.DataFrame
    """Every candidate, on the choosing sample. The other tables are on fresh prompts."""
    faithfulness: pd.DataFrame
    completeness: pd.DataFrame
    minimality: pd.DataFrame
    auroc: float | None
    """How well `score` finds the model's declared edges, position-only ones left out."""

    @property
    def summary(self) -> pd.Series:
        """The circuit's own row of `faithfulness`."""
        return self.faithfulness.set_index("size", drop=False).loc[len(self.circuit)]

    def __repr__(self) -> str:
        row = self.summary
        return (
            f"Discovery({len(self.circuit)} of {len(self.edges)} edges, faithfulness "
            f"{row['faithfulness']:.2f} [{row['low']:.2f}, {row['high']:.2f}], {self.ablation})"
        )


def discover_circuit(
    model: Model,
    edges: Edges | None = None,
    *,
    counterfactual: str | None = None,
    condition: str | None = None,
    prompts: int = 256,
    seed: int = 0,
    ablation: Ablation | None = None,
    threshold: float = THRESHOLD,
    by_region: bool = False,
    memory: int = MEMORY,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Discovery:
    """Prune `edges` (None: all) down to those that are each worth `threshold` of faithfulness.

    Edges outside the circuit carry their values under `ablation` (by default `resample`), or on
    the `counterfactual` prompt. With no `condition`, prompts are drawn as in training.
    """
    task, kind = model.task, _ablation(model, ablation, counterfactual)
    conditions = (
        task.training_conditions if condition is None else task.chosen_conditions(condition)
    )
    require_count("prompts", prompts, MIN_PROMPTS)
    if prompts > MAX_PROMPTS:
        raise InputError(f"prompts is {prompts:,}; give at most {MAX_PROMPTS:,}")
    if not 0 < threshold < 1:
        raise InputError(f"threshold is {threshold}; give a share of the variance between 0 and 1")
    given = [edge for group in edge_groups(model, edges, by_region) for edge in group]
    candidates = list(
        dict.fromkeys(one for edge in given for one in graph.expand(edge, model.shape))
    )
    choosing, testing = (
        Ablated.sample(model, kind, condition, prompts, stream(seed, "circuit", purpose), memory)
        for purpose in ("choose", "test")
    )

    table = edge_scores(choosing, candidates, on_stage)
    by_score = [candidates[row] for row in np.argsort(-table["score"], kind="stable")]
    ranked, size = _pruned(choosing, by_score, threshold, on_stage)
    circuit, rank = ranked[:size], {edge: number for number, edge in enumerate(ranked)}
    table["rank"] = [rank[edge] for edge in candidates]
    table["in_circuit"] = table["rank"] < size

    on_stage("Measuring faithfulness on fresh prompts")
    sizes = _sizes(size, len(ranked))
    faithful = curve(testing, ranked, sizes, stream(seed, "circuit", "random"))
    on_stage("Measuring completeness")
    complete = completeness(testing, circuit, stream(seed, "circuit", "parts"))
    on_stage("Measuring minimality")
    minimal = minimality(testing, circuit)

    table = table.assign(**_declared(model, candidates, sees_position=kind == "zero"))
    tables = [table.sort_values("rank", ignore_index=True), faithful, complete, minimal]
    scored, faithful, complete, minimal = (part.assign(ablation=kind) for part in tables)
    auroc = declared_auroc(model, candidates, table["score"].to_numpy())
    return Discovery(
        tuple(circuit), kind, conditions, threshold, scored, faithful, complete, minimal, auroc
    )


def edge_scores(
    sample: Ablated, edges: Sequence[Edge], on_stage: Callable[[str], None] = lambda stage: None
) -> pd.DataFrame:
    """The faithfulness that the whole model loses with each edge ablated, and its estimate."""
    tables = []
    for start in range(0, len(edges), _SCORED_AT_ONCE):
        on_stage(f"Scoring {len(edges)} edges" + f": {start} done" * bool(start))
        some = edges[start : start + _SCORED_AT_ONCE]
        exact = sample.without([[edge] for edge in some])
        tables.append(pd.DataFrame(ends(some) | sample.shares(exact, "score")))
    estimates = estimated_changes(sample.model, sample.batch, edges, sample.values, sample.memory)
    table = pd.concat(tables, ignore_index=True)
    return table.assign(attribution=sample.share(estimates**2).numpy())


def declared_auroc(model: Model, edges: Sequence[Edge], scores: np.ndarray) -> float | None:
    """The chance that a declared edge outscores another. An edge in parts counts by its best."""
    if (declared := model.config.circuit) is None:
        return None
    best: dict[Edge, float] = {}
    for edge, score in zip(map(graph.everywhere, edges), scores, strict=True):
        if edge not in declared.position_edges:
            best[edge] = max(score, best.get(edge, score))
    inside = np.array([score for edge, score in best.items() if edge in declared.edges])
    outside = np.array([score for edge, score in best.items() if edge not in declared.edges])
    if not len(inside) or not len(outside):
        return None
    return float((np.sign(inside[:, None] - outside).mean() + 1) / 2)


def _pruned(
    sample: Ablated, by_score: Sequence[Edge], threshold: float, on_stage: Callable[[str], None]
) -> tuple[list[Edge], int]:
    """Every edge, in the reverse order of its loss, and how many of them form the circuit.

    Edges are tried one at a time against what is left, as in ACDC (Conmy et al. 2023): where two
    back each other up, neither scores alone, and one of them must stay.
    """
    model, wiring = sample.model, Wiring(sample.model, by_score)
    held = min(chunk_size(model, _SEARCH_MEMORY), len(sample.batch))
    chunk = chunk_size(model, sample.memory)
    parts = [slice(start, min(start + chunk, held)) for start in range(0, held, chunk)]
    runs = [CircuitRun(wiring, FastRun(model, sample.batch, part), sample.values) for part in parts]

    def error(edges: Sequence[Edge]) -> float:
        wires = wiring.wires(edges)
        total = sum(float((each(wires) - each.run.prediction).square().sum()) for each in runs)
        return total / float(sample.spread[:held].sum())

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
    return [*sorted(kept, key=costs.__getitem__, reverse=True), *lost], len(kept)


def _sizes(size: int, total: int) -> list[int]:
    """Even steps up to twice the circuit's size, then a few growing ones up to every edge."""
    near = np.linspace(0, min(total, 2 * size), 11)
    far = np.geomspace(max(1, near[-1]), total, 4)
    return sorted({size, *(round(count) for count in (*near, *far))})


def _declared(model: Model, edges: Sequence[Edge], sees_position: bool) -> dict[str, object]:
    """Prompts all share their positions, so only zero ablation can find a position-only edge."""
    if (declared := model.config.circuit) is None:
        return dict.fromkeys(("declared", "position_only"), pd.NA)
    findable = {*declared.edges, *(declared.position_edges if sees_position else ())}
    return {
        "declared": [graph.everywhere(edge) in findable for edge in edges],
        "position_only": [graph.everywhere(edge) in declared.position_edges for edge in edges],
    }


def _ablation(model: Model, ablation: str | None, counterfactual: str | None) -> str:
    if counterfactual is None:
        require_known("ablation", "resample" if ablation is None else ablation, ABLATIONS)
        return ablation or "resample"
    if ablation is not None:
        raise InputError("both an ablation and a counterfactual were given; choose one")
    require_known("counterfactual", counterfactual, model.task.counterfactuals)
    return counterfactual
