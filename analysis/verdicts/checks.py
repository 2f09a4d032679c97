"""Quick checks of a task or a model, on which a report's caveats and remarks rest."""

from dataclasses import replace

import torch

from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Task

from .rule import THRESHOLDS


def ideal_peeks(task: Task, condition: str) -> bool:
    """Whether `ideal` knows something at the first example. A good model then fails the gate."""
    read = task.readout_positions
    if read[0] * len(read) >= task.length:  # Context comes first, as a run that is then asked.
        return False
    batch = task.sample(RELIABLE_PROMPTS, stream(0), condition)
    ideal, blind = task.ideal(batch), task.context_free(batch)
    differs = (ideal - blind)[:, 0].norm() > THRESHOLDS.minor * ideal[:, -1].norm()
    return bool(differs) and not batch.example_of[:, read[0]].any()


def ignores_labels(model: Model) -> bool:
    batch = model.task.sample(8, stream(0), model.task.conditions[0])
    if (labels := batch.masks.get("labels")) is None:
        return False
    spoiled = replace(batch, values=batch.values + labels[..., None])
    return torch.allclose(model.predict(spoiled), model.predict(batch), atol=1e-4)


def loss_of_a_wrong_answer(task: Task, condition: str) -> float:
    """What another prompt's answer adds to the loss: the task's own unit for it."""
    batch = task.sample(RELIABLE_PROMPTS, stream(0), condition)
    ideal = task.ideal(batch)
    rise = task.loss(ideal.roll(1, dims=0), batch.targets) - task.loss(ideal, batch.targets)
    return float(rise[:, -1].mean())
