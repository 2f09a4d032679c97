"""How far a model's predictions are from the task's ideal ones."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ..base.errors import InputError
from ..base.intervals import mean_interval
from ..base.seeds import stream
from ..network.model import Model
from ..tasks import Batch, Task
from ..tasks.distribution import DistributionTask

PLATEAU = 0.5
LEARNED = 0.9


def behaviour(model: Model, prompts: int = 4096, seed: int = 0) -> pd.DataFrame:
    """By condition and example: the model's loss, the ideal and context-free losses, and `excess`.

    An `excess` is a mean squared distance to the ideal prediction. `low` and `high` bound `loss`.
    Where predictions are distributions, the losses are cross-entropies, and an `excess` is a KL
    divergence from the ideal distribution, all in nats.
    """
    task, tables = model.task, []
    for condition in task.conditions:
        batch = task.sample(prompts, stream(seed, "behaviour", condition), condition)
        own, ideal, blind, excess, blind_excess = _scores(model, batch)
        if not excess.isfinite().all():
            raise InputError(f"{model.name} predicts NaN or infinity; its weights are too large")
        loss = mean_interval(own)
        columns = {
            "example": batch.example_of[0, list(task.readout_positions)],
            "loss": loss.value,
            "low": loss.low,
            "high": loss.high,
            "ideal_loss": ideal.mean(dim=0),
            "context_free_loss": blind.mean(dim=0),
            "excess": excess.mean(dim=0),
            "context_free_excess": blind_excess.mean(dim=0),
        }
        tables.append(
            pd.DataFrame({"condition": condition, **{k: v.numpy() for k, v in columns.items()}})
        )
    return pd.concat(tables, ignore_index=True)


@torch.no_grad()
def _scores(model: Model, batch: Batch) -> tuple[Float[Tensor, "batch example"], ...]:
    """The model's loss, the ideal and context-free losses, its excess and the context-free one."""
    task = model.task
    if isinstance(task, DistributionTask):
        each = model.in_chunks(
            len(batch), lambda rows: task.scores(model.outputs(batch[rows]), batch[rows])
        )
        return each.unbind(dim=-1)
    own, ideal, blind = model.predict(batch), task.ideal(batch), task.context_free(batch)
    losses = (task.loss(one, batch.targets) for one in (own, ideal, blind))
    is_squared = type(task).loss is Task.loss
    return *losses, (own - ideal) ** 2, (blind - ideal) ** 2 * (1 if is_squared else torch.nan)


def at_last_example(table: pd.DataFrame) -> pd.DataFrame:
    """Each condition's last row of `behaviour`. Two predictions may share an example."""
    return table.drop_duplicates("condition", keep="last")


def share_learned(table: pd.DataFrame) -> pd.Series:
    """By condition, at the last example: 0 for the context-free predictor, 1 for the ideal.

    Excesses leave out the labels' noise. Losses serve where a task has its own, or a table is old.
    """
    last = at_last_example(table).set_index("condition")
    if "context_free_excess" in last and last["context_free_excess"].notna().all():
        own, blind = last["excess"], last["context_free_excess"]
    else:
        own, blind = (last[name] - last["ideal_loss"] for name in ("loss", "context_free_loss"))
    return 1 - own / blind.where(blind > 1e-9 * last["context_free_loss"])


def describe_learning(share: float, ideal_name: str) -> str:
    if pd.isna(share):
        return "nothing to learn in context"
    if share < -PLATEAU:
        return "worse than ignoring the context"
    way = f"{max(share, 0):.0%} of the way from ignoring the context to {ideal_name}"
    if share < PLATEAU:
        return f"still on the plateau: {way}"
    return f"learned: {way}" if share >= LEARNED else f"not yet learned: {way}"
