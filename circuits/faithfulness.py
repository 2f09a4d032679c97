"""How well a circuit stands in for its model: faithfulness, completeness and minimality.

Faithfulness is 1 - mean((altered - intact)^2) / variance(intact), over last predictions. It is not
scaled by the empty circuit's error: under resampling, that would give 0.5 to a constant output.

A metric such as a logit difference has each row's right answer on its positive side, so its
variance over rows says nothing. There the variance is that within each pair of prompts.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.intervals import ratio_interval
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Edge
from iclprobe.trained_models.tasks import Batch

from .edges import circuit_changes, edge_changes
from .engine import ABLATIONS, ablated
from .engine.graph import node
from .engine.run import Source

Groups = Sequence[Sequence[Edge]]
Columns = dict[str, Any]
RANDOM_CIRCUITS = 8
_RANDOM_SUBSETS = 8
SAMPLED_NODES, SAMPLED_SUBSETS, SAMPLED_EDGES = 12, 4, 32
"""How much is tested where testing everything would cost too much."""


@dataclass(frozen=True)
class Ablated:
    """A sample of prompts, and the values that ablated edges carry on them."""

    model: Model
    batch: Batch
    values: Source
    spread: Float[Tensor, "batch 1"]
    """Each intact prediction's squared distance from their mean, or from its pair's."""
    memory: int
    on_progress: Callable[[float], None] = lambda share: None

    @classmethod
    def sample(
        cls,
        model: Model,
        ablation: str,
        condition: str | None,
        prompts: int,
        generator: torch.Generator,
        memory: int,
        is_for_testing: bool = False,
    ) -> Self:
        """`ablation` is one of `ABLATIONS`, or else one of the task's counterfactuals."""
        task = model.task.kept_apart(is_for_testing)
        batch = task.sample(prompts, generator, condition)
        if len(batch) < 2:
            raise InputError(
                "a circuit is chosen on half of the rows and tested on the rest; give at least 4"
            )
        if ablation not in ABLATIONS:
            values: Source = task.counterfactual(batch, ablation, generator)
        else:
            # A second draw from a few rows would pair some of them with themselves.
            is_finite = task is not model.task
            drawn = batch.rolled() if is_finite else task.sample(prompts, generator, condition)
            values = ablated(model, task.for_ablation(batch, drawn), ablation)
        intact = model.predict(batch)[:, -1:]
        if task.ideal_has_a_size:
            centre = intact.mean()
        else:
            pairing = next(iter(task.counterfactuals)) if ablation in ABLATIONS else ablation
            other = task.counterfactual(batch, pairing, generator)
            centre = (intact + model.predict(other)[:, -1:]) / 2
        spread = (intact - centre) ** 2
        if not spread.mean().sqrt() > 1e-5 * intact.abs().mean():
            raise InputError(
                f"{model.name}'s last prediction does not vary with the prompt, so no circuit can "
                "explain it; use a model that does the task"
            )
        return cls(model, batch, values, spread, memory)

    def without(self, groups: Groups) -> Float[Tensor, "batch group"]:
        """The squared change in each prediction when a group is ablated."""
        return edge_changes(self.model, self.batch, groups, self.values, self.memory) ** 2

    def alone(self, circuits: Groups) -> Float[Tensor, "batch group"]:
        """The squared change in each prediction when all but a circuit is ablated."""
        return self.moved(circuits) ** 2

    def moved(self, circuits: Groups) -> Float[Tensor, "batch group"]:
        return circuit_changes(
            self.model, self.batch, circuits, self.values, self.memory, self.on_progress
        )

    def share(self, errors: Float[Tensor, "batch group"]) -> Float[Tensor, " group"]:
        """Of the variance of the intact predictions."""
        return errors.sum(dim=0) / self.spread.sum()

    def shares(self, errors: Float[Tensor, "batch group"], name: str, prefix: str = "") -> Columns:
        """Table columns for `share` and its interval."""
        if not errors.isfinite().all():
            raise InputError(f"{self.model.name} overflows under this ablation; choose another")
        return _ratios(errors, self.spread, name, prefix)

    def faithfulness(
        self, errors: Float[Tensor, "batch group"], name: str, prefix: str = ""
    ) -> Columns:
        return self.shares(self.spread - errors, name, prefix)


def _ratios(top: Tensor, bottom: Tensor, name: str, prefix: str) -> Columns:
    found = ratio_interval(top, bottom)
    columns = {name: found.value, f"{prefix}low": found.low, f"{prefix}high": found.high}
    return {key: column.numpy() for key, column in columns.items()}


def curve(
    sample: Ablated, ranked: Sequence[Edge], sizes: Sequence[int], generator: torch.Generator
) -> pd.DataFrame:
    """A row for each size: the faithfulness of that many top edges, and of as many random ones.

    `sizes` start at 0. A metric also gets the share of its mean that is `recovered`, from the empty
    circuit's to the model's.
    """
    draws = [torch.randperm(len(ranked), generator=generator) for _ in range(RANDOM_CIRCUITS)]
    orders = [ranked, *[[ranked[index] for index in draw] for draw in draws]]
    moved = sample.moved([order[:size] for size in sizes for order in orders])
    moved = moved.unflatten(1, (len(sizes), len(orders))).mT
    errors, empty = moved**2, moved[:, 0, :1]
    by_draw = 1 - errors[:, 1:].sum(dim=0) / sample.spread.sum()
    table = pd.DataFrame(
        {
            "size": sizes,
            **sample.faithfulness(errors[:, 0], "faithfulness"),
            **sample.faithfulness(errors[:, 1:].mean(dim=1), "random", "random_"),
            "random_best": by_draw.amax(dim=0).numpy(),
        }
    )
    if sample.model.task.ideal_has_a_size:
        return table
    for name, own in (("recovered", moved[:, 0]), ("random_recovered", moved[:, 1:].mean(dim=1))):
        table = table.assign(**_ratios(own - empty, -empty, name, f"{name}_"))
    return table


def completeness(
    sample: Ablated, circuit: Sequence[Edge], generator: torch.Generator, sampled: bool = False
) -> pd.DataFrame:
    """A row for each part of the circuit: the faithfulness of circuit and model without it.

    A model that suffers less than the circuit has a backup that the circuit lacks: `gap` > 0.
    """
    parts = _parts(circuit, generator, sampled)
    rests = [[edge for edge in circuit if edge not in part] for part in map(set, parts.values())]
    in_circuit, in_model = sample.alone(rests), sample.without(list(parts.values()))
    return pd.DataFrame(
        {
            "removed": list(parts),
            "size": [len(part) for part in parts.values()],
            **sample.faithfulness(in_circuit, "circuit", "circuit_"),
            **sample.faithfulness(in_model, "model", "model_"),
            **sample.shares(in_circuit - in_model, "gap"),
        }
    )


def _parts(
    circuit: Sequence[Edge], generator: torch.Generator, sampled: bool
) -> Mapping[str, list[Edge]]:
    """Nothing, the edges out of each node, and a few random sets of about a tenth of the edges.

    If `sampled`, the nodes are the sources of the circuit's first edges.
    """
    parts: dict[str, list[Edge]] = {"nothing": []}
    for edge in circuit:
        parts.setdefault(f"edges out of {node(edge.source)}", []).append(edge)
    subsets = _RANDOM_SUBSETS
    if sampled:
        parts, subsets = dict(list(parts.items())[: 1 + SAMPLED_NODES]), SAMPLED_SUBSETS
    for number in range(subsets if circuit else 0):
        chosen = torch.randperm(len(circuit), generator=generator)[: 1 + round(len(circuit) / 10)]
        parts[f"random set {number + 1}"] = [circuit[index] for index in chosen]
    return parts


def drops(
    sample: Ablated, circuit: Sequence[Edge], tried: Sequence[Edge]
) -> Float[Tensor, "batch edge"]:
    """How much each prompt's squared error rises when one of `tried` is left out of the circuit."""
    # Circuits that differ at the same target share the most work, so they are run together.
    order = sorted(range(len(tried)), key=lambda index: str(tried[index].target))
    rests = [[edge for edge in circuit if edge is not tried[index]] for index in order]
    errors = sample.alone([circuit, *rests])
    return (errors[:, 1:] - errors[:, :1])[:, torch.tensor(order, dtype=torch.long).argsort()]


def minimality(sample: Ablated, circuit: Sequence[Edge], sampled: bool = False) -> pd.DataFrame:
    """A row for each edge: the `drop` in the circuit's faithfulness without it.

    If `sampled`, the rows are for a few edges, evenly spaced from the first to the last.
    """
    if not circuit:
        return pd.DataFrame(columns=["source", "target", "drop", "low", "high", "needed"])
    count = min(SAMPLED_EDGES, len(circuit)) if sampled else len(circuit)
    tried = [circuit[round(at)] for at in np.linspace(0, len(circuit) - 1, count)]
    table = pd.DataFrame(ends(tried) | sample.shares(drops(sample, circuit, tried), "drop"))
    return table.assign(needed=table["low"] > 0)


def ends(edges: Sequence[Edge]) -> Columns:
    return {
        "source": [str(edge.source) for edge in edges],
        "target": [str(edge.target) for edge in edges],
    }
