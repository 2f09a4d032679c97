"""How far a model's predictions are from the task's ideal ones."""

import pandas as pd

from ..base.errors import InputError
from ..base.intervals import mean_interval
from ..base.seeds import stream
from ..network.model import Model

PLATEAU = 0.5
LEARNED = 0.9


def behaviour(model: Model, prompts: int = 4096, seed: int = 0) -> pd.DataFrame:
    """By condition and example: the model's loss, the ideal and context-free losses, and `excess`.

    `excess` is the mean squared distance to the ideal prediction. `low` and `high` bound `loss`.
    """
    task, tables = model.task, []
    for condition in task.conditions:
        batch = task.sample(prompts, stream(seed, "behaviour", condition), condition)
        predictions, ideal = model.predict(batch), task.ideal(batch)
        if not predictions.isfinite().all():
            raise InputError(f"{model.name} predicts NaN or infinity; its weights are too large")
        loss = mean_interval(task.loss(predictions, batch.targets))
        columns = {
            "example": batch.example_of[0, list(task.readout_positions)],
            "loss": loss.value,
            "low": loss.low,
            "high": loss.high,
            "ideal_loss": task.loss(ideal, batch.targets).mean(dim=0),
            "context_free_loss": task.loss(task.context_free(batch), batch.targets).mean(dim=0),
            "excess": ((predictions - ideal) ** 2).mean(dim=0),
        }
        tables.append(
            pd.DataFrame({"condition": condition, **{k: v.numpy() for k, v in columns.items()}})
        )
    return pd.concat(tables, ignore_index=True)


def share_learned(table: pd.DataFrame) -> pd.Series:
    """By condition, at the last example: 0 at the context-free loss, 1 at the ideal loss."""
    last = table[table["example"] == table["example"].max()].set_index("condition")
    gap = last["context_free_loss"] - last["ideal_loss"]
    return (last["context_free_loss"] - last["loss"]) / gap.where(gap > 1e-9)


def describe_learning(share: float, ideal_name: str) -> str:
    if pd.isna(share):
        return "nothing to learn in context"
    way = f"{max(share, 0):.0%} of the way from ignoring the context to {ideal_name}"
    if share < PLATEAU:
        return f"still on the plateau: {way}"
    return f"learned: {way}" if share >= LEARNED else f"not yet learned: {way}"
