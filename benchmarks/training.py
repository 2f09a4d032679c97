"""`train-steps`: the paper's recipe, by us and by a plain loop over a TransformerLens model.

Both start from the same weights and take the same batches, in float32 and at the full learning
rate. Each returns its model's predictions.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from iclprobe import Model
from iclprobe.trained_models import zoo
from iclprobe.trained_models.base.devices import own_stream
from iclprobe.trained_models.training.learner import Learner
from iclprobe.trained_models.training.recipe import Recipe, read_recipe

STEPS, _WARM_UP = 50, 5

Trainer = Callable[[int], Tensor]


def papers_recipe() -> Recipe:
    recipe = read_recipe(zoo.recipes()["retrieval-paper-literal"])
    training = recipe.training.model_copy(update={"warmup_steps": 0})
    return recipe.model_copy(update={"training": training})


def contenders(recipe: Recipe, device: torch.device) -> dict[str, Callable[[], Tensor]]:
    trainers = {"ours": ours(recipe, device), "transformer-lens": transformer_lens(recipe, device)}
    for trainer in trainers.values():
        trainer(_WARM_UP)
    return {name: partial(trainer, STEPS) for name, trainer in trainers.items()}


def ours(recipe: Recipe, device: torch.device) -> Trainer:
    with (stream := own_stream(device)):
        learner = Learner(recipe, device)

    def take(steps: int) -> Tensor:
        with stream:
            for _ in range(steps):
                learner.advance()
            features = recipe.encoding.encode(recipe.task, learner.batch()).to(device).float()
            return learner.network()(features, recipe.task.readout_positions).detach().cpu()

    return take


def transformer_lens(recipe: Recipe, device: torch.device) -> Trainer:
    source, schedule = Learner(recipe, device), recipe.training
    model = Model(recipe.config(), {name: own.detach() for name, own in source.weights().items()})
    hooked, read = model.hooked(), list(recipe.task.readout_positions)
    adam = torch.optim.Adam(
        hooked.parameters(), schedule.learning_rate, schedule.betas, schedule.epsilon, fused=True
    )

    def take(steps: int) -> Tensor:
        for _ in range(steps):
            batch = source.batch()
            adam.zero_grad()
            recipe.task.training_loss(hooked(model.encode(batch))[:, read], batch).mean().backward()
            adam.step()
            source.step += 1
        return hooked(model.encode(source.batch()))[:, read].detach().cpu()

    return take
