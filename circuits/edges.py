"""`patch_edges`, `ablate_edges` and `attribute`: tests at edges, as tidy tables with intervals."""

from collections.abc import Callable, Collection, Iterable, Sequence

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.devices import usual_modes
from iclprobe.trained_models.base.errors import require_count
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Edge, Site
from iclprobe.trained_models.tasks import Batch

from .arguments import Edges, ablation_prompts, chosen_pairs, edge_groups, single_sites
from .attribution import estimated_changes
from .engine import Ablation, ablated, changes_under
from .engine.fast import FastRun
from .engine.graph import all_edges, require_positions, sources
from .engine.run import Source
from .engine.wiring import MEMORY, CircuitRun, Rewire, Wiring, chunk_size
from .pairs import Pairs
from .patching import changes, loss_rises


@usual_modes()
def patch_edges(
    model: Model,
    edges: Edges | None = None,
    *,
    counterfactual: str | None = None,
    condition: str | None = None,
    prompts: int = 512,
    seed: int = 0,
    by_region: bool = False,
    memory: int = MEMORY,
) -> pd.DataFrame:
    """Let each edge carry its value on a counterfactual prompt, and measure the last prediction.

    There is a row for each condition, counterfactual and entry of `edges`; None means all. With
    `by_region`, each entry is patched at each of the task's token regions in turn. `effect` is the
    share of the ideal change that the patch brings about, with its 95% interval.
    """
    groups, tables = edge_groups(model, edges, by_region), []
    for pairs in chosen_pairs(model, counterfactual, condition, prompts, seed):
        table = pairs.effects(edge_changes(model, pairs.base, groups, pairs.other, memory))
        tables.append(_with_names(table, groups))
    return pd.concat(tables, ignore_index=True)


@usual_modes()
def ablate_edges(
    model: Model,
    edges: Edges | None = None,
    *,
    ablation: Ablation = "resample",
    condition: str | None = None,
    prompts: int = 512,
    seed: int = 0,
    by_region: bool = False,
    memory: int = MEMORY,
) -> pd.DataFrame:
    """Replace what each edge carries, and measure the `rise` in the last prediction's loss."""
    groups, tables = edge_groups(model, edges, by_region), []
    ends = (end for group in groups for edge in group for end in (edge.source, edge.target))
    borrowing = [] if ablation == "zero" else list(ends)
    for name, batch, reference in ablation_prompts(model, condition, prompts, seed, borrowing):
        values = ablated(model, reference, ablation)
        moved = edge_changes(model, batch, groups, values, memory)
        intact = model.predict(batch)[:, -1:]
        table = loss_rises(model, batch, intact + moved, intact)
        table.insert(0, "condition", name)
        table.insert(1, "ablation", ablation)
        tables.append(_with_names(table, groups))
    return pd.concat(tables, ignore_index=True)


@usual_modes()
def attribute(
    model: Model,
    sites: Site | Edge | str | Iterable[Site | Edge | str] | None = None,
    *,
    counterfactual: str | None = None,
    condition: str | None = None,
    prompts: int = 512,
    seed: int = 0,
    check: int | None = 32,
    steps: int | None = None,
    memory: int = MEMORY,
) -> pd.DataFrame:
    """Estimate each site's patching `effect` from gradients, and check some against exact patches.

    `sites` are nodes or edges; None means every head, MLP and edge. `check` of them are also
    patched exactly (None: all), half those with the largest estimates and half drawn at random;
    `checked` says which. They get `exact`, and `error` = `effect` - `exact` with its own interval.

    With `steps`, these are integrated gradients: the mean gradient at that many points between the
    two prompts' embeddings. They see through a saturated softmax, at a backward pass a step.

    >>> attribute(load("retrieval-mixed"), counterfactual="relabel", steps=16)
    """
    if sites is None:
        edges = [] if model.shape.normalises_stream else all_edges(model.shape)
        sites = [*sources(model.shape)[1:], *edges]
    chosen = single_sites(sites)
    if check is not None:
        require_count("check", check, 0)
    if steps is not None:
        require_count("steps", steps, 1)
    tables = []
    for pairs in chosen_pairs(model, counterfactual, condition, prompts, seed):
        estimates = estimated_changes(model, pairs.base, chosen, pairs.other, memory, steps)
        table = pairs.effects(estimates)
        table.insert(2, "site", [str(site) for site in chosen])
        checked = to_check(pairs.effect(estimates), check, stream(seed, "attribute"))
        exact = _exact_changes(model, pairs, chosen, checked, memory)
        errors = pairs.effects(estimates - exact)
        tables.append(
            table.assign(
                checked=[checked.get(row, "") for row in table.index],
                exact=pairs.effect(exact).numpy(),
                error=errors["effect"],
                error_low=errors["low"],
                error_high=errors["high"],
            )
        )
    return pd.concat(tables, ignore_index=True)


def edge_changes(
    model: Model,
    batch: Batch,
    groups: Sequence[Sequence[Edge]],
    source: Source,
    memory: int = MEMORY,
) -> Float[Tensor, "batch group"]:
    """How the last prediction moves when each group's edges carry values from `source`."""
    wiring = _wiring(model, batch, groups)
    rewired = [Rewire(wiring, group, source) for group in groups]
    return changes_under(model, batch, rewired, FastRun, chunk_size(model, memory))


def circuit_changes(
    model: Model,
    batch: Batch,
    circuits: Sequence[Sequence[Edge]],
    source: Source,
    memory: int = MEMORY,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Float[Tensor, "batch group"]:
    """How the last prediction moves when the edges outside each circuit carry `source`."""
    wiring = _wiring(model, batch, circuits)
    wired = [wiring.wires(circuit) for circuit in circuits]

    def moved(prompts: slice) -> Tensor:
        run = FastRun(model, batch, prompts)
        alone, found = CircuitRun(wiring, run, source), [run.prediction]
        for number, wires in enumerate(wired):
            on_progress(((prompts.start or 0) + len(run.batch) * number / len(wired)) / len(batch))
            found.append(alone(wires))
        return torch.stack(found, dim=1)[:, 1:] - run.prediction[:, None]

    return model.in_chunks(len(batch), moved, chunk_size(model, memory, backward=False))


def _wiring(model: Model, batch: Batch, groups: Sequence[Sequence[Edge]]) -> Wiring:
    edges = list(dict.fromkeys(edge for group in groups for edge in group))
    wiring = Wiring(model, edges)
    require_positions(edges, batch)
    return wiring


def _with_names(table: pd.DataFrame, groups: Sequence[Sequence[Edge]]) -> pd.DataFrame:
    """A set's sources and targets are listed in step, so the n-th of each make its n-th edge."""
    table.insert(2, "source", [" + ".join(str(edge.source) for edge in group) for group in groups])
    table.insert(3, "target", [" + ".join(str(edge.target) for edge in group) for group in groups])
    return table


def to_check(effects: Tensor, count: int | None, generator: torch.Generator) -> dict[int, str]:
    """The largest estimates show what is overstated, and random ones what is missed."""
    ranked = effects.abs().argsort(descending=True, stable=True)
    if count is None or count >= len(ranked):
        return dict.fromkeys(range(len(ranked)), "all")
    largest, rest = ranked.tensor_split([-(-count // 2)])
    drawn = rest[torch.randperm(len(rest), generator=generator)[: count // 2]]
    return dict.fromkeys(largest.tolist(), "largest") | dict.fromkeys(drawn.tolist(), "random")


def _exact_changes(
    model: Model, pairs: Pairs, sites: Sequence[Site | Edge], rows: Collection[int], memory: int
) -> Float[Tensor, "batch site"]:
    """NaN outside `rows`."""
    exact = torch.full((len(pairs.base), len(sites)), torch.nan, dtype=torch.float64)
    if nodes := {row: [site] for row in rows if isinstance(site := sites[row], Site)}:
        exact[:, list(nodes)] = changes(model, pairs.base, list(nodes.values()), pairs.other)
    if edges := {row: [site] for row in rows if isinstance(site := sites[row], Edge)}:
        groups = list(edges.values())
        exact[:, list(edges)] = edge_changes(model, pairs.base, groups, pairs.other, memory)
    return exact
