"""`discover_circuit`: choose a set of edges on one sample of prompts, and test it on another."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, get_args

import numpy as np
import pandas as pd
import torch

from iclprobe.trained_models.base.devices import usual_modes
from iclprobe.trained_models.base.errors import InputError, require_count, require_known
from iclprobe.trained_models.base.intervals import MAX_PROMPTS, MIN_PROMPTS
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Edge
from iclprobe.trained_models.tasks import require_patching

from .arguments import Edges, edge_groups
from .attribution import estimated_changes
from .edges import to_check
from .engine import ABLATIONS, Ablation, graph
from .engine.wiring import MEMORY
from .faithfulness import SAMPLED_EDGES, Ablated, completeness, curve, ends, minimality
from .pruning import SEARCH_MEMORY, OnStage, Pruned, in_one_cut, one_by_one

Scoring = Literal["exact", "integrated-gradients"]
THRESHOLD = 0.003
FAITHFUL = 0.8
"""Below this faithfulness, a circuit comes with a warning."""
STEPS = 5
"""Of integrated gradients."""
_EXACT_WORK = 5e11
"""The most operations that one prompt may cost, if it is run once for each candidate."""
_SCORED_AT_ONCE = 512


class UnfaithfulCircuitWarning(UserWarning):
    pass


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
    scoring: Scoring = "exact"
    """With integrated gradients, only a few edges have a `score`, and only samples of the
    circuit are in `completeness` and `minimality`."""
    prompts: tuple[int, int] = (0, 0)
    """How many were in the choosing sample, and in the fresh one."""
    warning: str = ""
    """If the circuit is not faithful: why, and what to do."""

    @property
    def summary(self) -> pd.Series:
        """The circuit's own row of `faithfulness`."""
        return self.faithfulness.set_index("size", drop=False).loc[len(self.circuit)]

    def __repr__(self) -> str:
        row = self.summary
        how = "" if self.scoring == "exact" else ", ranked by integrated gradients"
        return (
            f"Discovery({len(self.circuit)} of {len(self.edges)} edges, faithfulness "
            f"{row['faithfulness']:.2f} [{row['low']:.2f}, {row['high']:.2f}], "
            f"{self.ablation}{how})\n{self.warning}"
        ).strip()


@usual_modes()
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
    scoring: Scoring | None = None,
    memory: int = MEMORY,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Discovery:
    """Prune `edges` (None: all) down to those that are each worth `threshold` of faithfulness.

    Edges outside the circuit carry their values under `ablation`, or on the `counterfactual`
    prompt: by default a prompt file's own, and otherwise `resample`. With no `condition`, prompts
    are drawn as in training. A file gives half of its rows to the search and half to the tests.

    Where the candidates are too many to patch one by one, `scoring` is `integrated-gradients`:
    the circuit is then the fewest top edges that lose at most 30 times `threshold` in all.
    A circuit that turns out unfaithful comes with a warning.

    >>> discover_circuit(load("openai-community/gpt2", task="pairs.csv")).summary
    """
    task, kind = model.task, _ablation(model, ablation, counterfactual)
    conditions = (
        task.training_conditions if condition is None else task.chosen_conditions(condition)
    )
    require_count("prompts", prompts, MIN_PROMPTS, MAX_PROMPTS)
    require_patching(task, prompts, MIN_PROMPTS, copies=8)
    if not 0 < threshold < 1:
        raise InputError(f"threshold is {threshold}; give a share of the variance between 0 and 1")
    given = [edge for group in edge_groups(model, edges, by_region) for edge in group]
    candidates = list(
        dict.fromkeys(one for edge in given for one in graph.expand(edge, model.shape))
    )
    scoring = _scoring(model, len(candidates), scoring)
    is_exact = scoring == "exact"
    if memory == MEMORY:  # Every chunk reads all the weights, so a large model needs large ones.
        memory = min(max(MEMORY, 32 * model.shape.parameters), SEARCH_MEMORY)

    def sample(purpose: str, name: str | None = condition) -> Ablated:
        generator = stream(seed, "circuit", purpose)
        return Ablated.sample(model, kind, name, prompts, generator, memory, purpose == "test")

    def stage(text: str, on: Ablated) -> Ablated:
        on_stage(text)
        return on if is_exact else replace(on, on_progress=_by_quarters(text, on_stage))

    on_stage("Drawing the prompts")
    choosing, testing = sample("choose"), sample("test")
    if is_exact:
        table = edge_scores(choosing, candidates, on_stage)
    else:
        text = f"Estimating {len(candidates):,} edges on {len(choosing.batch)} prompts"
        table = _estimates(stage(text, choosing), candidates)
    scores = table["score" if is_exact else "attribution"].to_numpy()
    by_score = [candidates[row] for row in np.argsort(-scores, kind="stable")]
    pruned = (one_by_one if is_exact else in_one_cut)(choosing, by_score, threshold, on_stage)
    circuit, ranked, size = pruned.circuit, [*pruned.circuit, *pruned.lost], len(pruned.circuit)
    rank = {edge: number for number, edge in enumerate(ranked)}
    table["rank"] = [rank[edge] for edge in candidates]
    table["in_circuit"] = table["rank"] < size
    table = table.assign(**_declared(model, candidates, sees_position=kind == "zero"))
    table = table.sort_values("rank", ignore_index=True)
    if not is_exact:
        on_stage("Checking some estimates against exact patches")
        table.update(_checks(choosing, ranked, size, stream(seed, "circuit", "check")))

    fresh = stage("Measuring faithfulness on fresh prompts", testing)
    sizes = _sizes(size, len(ranked), is_exact)
    faithful = curve(fresh, ranked, sizes, stream(seed, "circuit", "random"))
    fresh = stage("Measuring completeness", testing)
    complete = completeness(fresh, circuit, stream(seed, "circuit", "parts"), not is_exact)
    minimal = minimality(stage("Measuring minimality", testing), circuit, not is_exact)

    apart = {name: partial(sample, "test", name) for name in conditions if len(conditions) > 1}
    if warning := _warning(faithful, pruned, threshold) or _hidden_by_pooling(apart, circuit):
        warnings.warn(warning, UnfaithfulCircuitWarning, stacklevel=3)
    return Discovery(
        circuit=tuple(circuit),
        ablation=kind,
        conditions=conditions,
        threshold=threshold,
        edges=table.assign(ablation=kind),
        faithfulness=faithful.assign(ablation=kind),
        completeness=complete.assign(ablation=kind),
        minimality=minimal.assign(ablation=kind),
        auroc=declared_auroc(model, candidates, scores),
        scoring=scoring,
        prompts=(len(choosing.batch), len(testing.batch)),
        warning=warning,
    )


def edge_scores(
    sample: Ablated, edges: Sequence[Edge], on_stage: OnStage = lambda stage: None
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


def _estimates(sample: Ablated, edges: Sequence[Edge]) -> pd.DataFrame:
    """The columns of `edge_scores`, from integrated gradients and with no exact `score` yet."""
    moved = estimated_changes(
        sample.model, sample.batch, edges, sample.values, sample.memory, STEPS, sample.on_progress
    )
    blank = dict.fromkeys(("score", "low", "high"), np.nan)
    return pd.DataFrame(ends(edges) | blank | {"attribution": sample.share(moved**2).numpy()})


def _checks(
    sample: Ablated, ranked: Sequence[Edge], size: int, generator: torch.Generator
) -> pd.DataFrame:
    """By rank, exact scores of the top edges and of random ones on both sides of the cut."""
    near = min(len(ranked), max(2 * size, SAMPLED_EDGES))
    ranks = list(to_check(torch.arange(near, 0, -1), SAMPLED_EDGES, generator))
    exact = sample.without([[ranked[rank]] for rank in ranks])
    return pd.DataFrame(sample.shares(exact, "score"), index=ranks)


def _warning(curve: pd.DataFrame, pruned: Pruned, threshold: float) -> str:
    """The first step at which faithfulness was lost: the candidates, the pruning, or the sample."""
    by_size = curve.set_index("size")["faithfulness"]
    own, together = by_size[len(pruned.circuit)], by_size.iloc[-1]
    if own >= FAITHFUL:
        if 1 - own < (1 - FAITHFUL) * (1 - by_size[0]):
            return ""
        return (
            f"This circuit shows little: the empty one has a faithfulness of {by_size[0]:z.2f}, "
            f"beside its {own:z.2f}. Give an ablation that changes the output more"
            + ", or a lower threshold" * bool(1 - own > threshold / 100)
            + "."
        )
    if together < FAITHFUL:
        cause = (
            f"Even all {by_size.index[-1]:,} candidates together have only {together:z.2f}: every "
            "other edge stays ablated, so they must hold whole paths from the embedding to the "
            "readout. Give more candidates, or none to search every edge."
        )
    elif pruned.faithfulness < FAITHFUL:
        cause = (
            f"The candidates together have {together:z.2f}, but the edges that were pruned add up "
            f"to much. Give a lower threshold than {threshold:g}."
        )
    else:
        cause = (
            f"It has {pruned.faithfulness:z.2f} on the prompts that chose it, so the search fitted "
            "those. Give more prompts, or a lower threshold."
        )
    return (
        f"This circuit does not stand in for the model: its faithfulness on fresh prompts is "
        f"{own:z.2f}, under {FAITHFUL}. {cause}"
    )


def _hidden_by_pooling(samples: Mapping[str, Callable[[], Ablated]], circuit: list[Edge]) -> str:
    """A condition with small answers hardly counts among the others."""
    for name, draw in samples.items():
        with suppress(InputError):  # Its predictions may not vary at all.
            sample = draw()
            if (own := 1 - float(sample.share(sample.alone([circuit])))) < FAITHFUL:
                return (
                    f"This circuit does not stand in for the model on {name} prompts: its "
                    f"faithfulness on those alone is {own:z.2f}, under {FAITHFUL}. Give that "
                    "condition, to find its own circuit."
                )
    return ""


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


def _scoring(model: Model, candidates: int, given: Scoring | None) -> Scoring:
    """From sizes alone. The number of prompts is left out, as it costs both ways alike."""
    if given is not None:
        require_known("scoring", given, get_args(Scoring))
        return given
    weights = sum(own.numel() for name, own in model.weights.items() if name.startswith("blocks."))
    work = candidates * 2 * weights * model.task.length
    return "exact" if work <= _EXACT_WORK else "integrated-gradients"


def _by_quarters(text: str, on_stage: OnStage) -> Callable[[float], None]:
    announced = {0}

    def announce(share: float) -> None:
        if (quarter := int(4 * share)) not in announced:
            announced.add(quarter)
            on_stage(f"{text}: {share:.0%} done")

    return announce


def _sizes(size: int, total: int, is_fine: bool) -> list[int]:
    """Even steps up to twice the circuit's size, then a few growing ones up to every edge."""
    near = np.linspace(0, min(total, 2 * size), 11 if is_fine else 9)
    far = np.geomspace(max(1, near[-1]), total, 4 if is_fine else 2)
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
    if ablation is None and counterfactual is None and not model.task.ideal_has_a_size:
        counterfactual = next(iter(model.task.counterfactuals))
    if counterfactual is None:
        require_known("ablation", "resample" if ablation is None else ablation, ABLATIONS)
        return ablation or "resample"
    if ablation is not None:
        raise InputError("both an ablation and a counterfactual were given; choose one")
    require_known("counterfactual", counterfactual, model.task.counterfactuals)
    if counterfactual in ABLATIONS:
        raise InputError(f"{counterfactual!r} also names an ablation; rename the counterfactual")
    return counterfactual
