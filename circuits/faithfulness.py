"""How well a circuit stands in for its model: faithfulness, completeness and minimality.

Faithfulness is 1 - mean((altered - intact)^2) / variance(intact), over last predictions. It is not
scaled by the empty circuit's error: under resampling, that would give 0.5 to a constant output.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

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


@dataclass(frozen=True)
class Ablated:
    """A sample of prompts, and the values that ablated edges carry on them."""

    model: Model
    batch: Batch
    values: Source
    spread: Float[Tensor, "batch 1"]
    """Each intact prediction's squared distance from their mean."""
    memory: int

    @classmethod
    def sample(
        cls,
        model: Model,
        ablation: str,
        condition: str | None,
        prompts: int,
        generator: torch.Generator,
        memory: int,
    ) -> Self:
        """`ablation` is one of `ABLATIONS`, or else one of the task's counterfactuals."""
        task = model.task
        batch = task.sample(prompts, generator, condition)
        if ablation in ABLATIONS:
            reference = task.sample(prompts, generator, condition)
            values = ablated(model, reference, ablation)
        else:
            values = task.counterfactual(batch, ablation, generator)
        intact = model.predict(batch)[:, -1:]
        if not intact.std() > 1e-5 * intact.abs().mean():
            raise InputError(
                f"{model.name}'s last prediction does not vary with the prompt, so no circuit can "
                "explain it; use a model that does the task"
            )
        return cls(model, batch, values, (intact - intact.mean()) ** 2, memory)

    def without(self, groups: Groups) -> Float[Tensor, "batch group"]:
        """The squared change in each prediction when a group is ablated."""
        return edge_changes(self.model, self.batch, groups, self.values, self.memory) ** 2

    def alone(self, circuits: Groups) -> Float[Tensor, "batch group"]:
        """The squared change in each prediction when all but a circuit is ablated."""
        return circuit_changes(self.model, self.batch, circuits, self.values, self.memory) ** 2

    def share(self, errors: Float[Tensor, "batch group"]) -> Float[Tensor, " group"]:
        """Of the variance of the intact predictions."""
        return errors.sum(dim=0) / self.spread.sum()

    def shares(self, errors: Float[Tensor, "batch group"], name: str, prefix: str = "") -> Columns:
        """Table columns for `share` and its interval."""
        if not errors.isfinite().all():
            raise InputError(f"{self.model.name} overflows under this ablation; choose another")
        found = ratio_interval(errors, self.spread)
        columns = {name: found.value, f"{prefix}low": found.low, f"{prefix}high": found.high}
        return {key: column.numpy() for key, column in columns.items()}

    def faithfulness(
        self, errors: Float[Tensor, "batch group"], name: str, prefix: str = ""
    ) -> Columns:
        return self.shares(self.spread - errors, name, prefix)


def curve(
    sample: Ablated, ranked: Sequence[Edge], sizes: Sequence[int], generator: torch.Generator
) -> pd.DataFrame:
    """A row for each size: the faithfulness of that many top edges, and of as many random ones."""
    draws = [torch.randperm(len(ranked), generator=generator) for _ in range(RANDOM_CIRCUITS)]
    orders = [ranked, *[[ranked[index] for index in draw] for draw in draws]]
    errors = sample.alone([order[:size] for order in orders for size in sizes])
    errors = errors.unflatten(1, (len(orders), len(sizes)))
    by_draw = 1 - errors[:, 1:].sum(dim=0) / sample.spread.sum()
    return pd.DataFrame(
        {
            "size": sizes,
            **sample.faithfulness(errors[:, 0], "faithfulness"),
            **sample.faithfulness(errors[:, 1:].mean(dim=1), "random", "random_"),
            "random_best": by_draw.amax(dim=0).numpy(),
        }
    )


def completeness(
    sample: Ablated, circuit: Sequence[Edge], generator: torch.Generator
) -> pd.DataFrame:
    """A row for each part of the circuit: the faithfulness of circuit and model without it.

    A model that suffers less than the circuit has a backup that the circuit lacks: `gap` > 0.
    """
    parts = _parts(circuit, generator)
    rests = [[edge for edge in circuit if edge not in part] for part in parts.values()]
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


def _parts(circuit: Sequence[Edge], generator: torch.Generator) -> Mapping[str, list[Edge]]:
    """Nothing, the edges out of each node, and a few random sets of about a tenth of the edges."""
    parts: dict[str, list[Edge]] = {"nothing": []}
    for edge in circuit:
        parts.setdefault(f"edges out of {node(edge.source)}", []).append(edge)
    for number in range(_RANDOM_SUBSETS if circuit else 0):
        chosen = torch.randperm(len(circuit), generator=generator)[: 1 + round(len(circuit) / 10)]
        parts[f"random set {number + 1}"] = [circuit[index] for index in chosen]
    return parts


def drops(sample: Ablated, circuit: Sequence[Edge]) -> Float[Tensor, "batch edge"]:
    """How much each prompt's squared error rises when one edge is left out of the circuit."""
    # Circuits that differ at the same target share the most work, so they are run together.
    order = sorted(range(len(circuit)), key=lambda index: str(circuit[index].target))
    rests = [[*circuit[:index], *circuit[index + 1 :]] for index in order]
    errors = sample.alone([circuit, *rests])
    return (errors[:, 1:] - errors[:, :1])[:, torch.tensor(order, dtype=torch.long).argsort()]


def minimality(sample: Ablated, circuit: Sequence[Edge]) -> pd.DataFrame:
    """A row for each edge: the `drop` in the circuit's faithfulness without it."""
    if not circuit:
        return pd.DataFrame(columns=["source", "target", "drop", "low", "high", "needed"])
    table = pd.DataFrame(ends(circuit) | sample.shares(drops(sample, circuit), "drop"))
    return table.assign(needed=table["low"] > 0)


def ends(edges: Sequence[Edge]) -> Columns:
    return {
        "source": [str(edge.source) for edge in edges],
        "target": [str(edge.target) for edge in edges],
    }
