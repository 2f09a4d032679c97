"""The prompts of each step. They depend on the seed and step alone, so resuming is exact."""

from dataclasses import replace

import torch

from ..base.errors import InputError, describe_exception
from ..base.seeds import stream
from ..tasks import Batch, prompt_bytes
from .recipe import Recipe

_BLOCK_STEPS, _BLOCK_BYTES = 256, 2**27


class Batches:
    """Drawn on the CPU, one step at a time."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.training_set = recipe, recipe.training_set()

    def at(self, step: int) -> Batch:
        generator = stream(self.recipe.seed, "batch", step)
        return self._draw(self.recipe.training.batch_size, generator, step)

    def _draw(self, prompts: int, generator: torch.Generator, step: int) -> Batch:
        task, schedule = self.recipe.task, self.recipe.training
        stage = step // schedule.curriculum_steps if schedule.curriculum_steps else None
        if self.training_set is not None:
            drawn = torch.randint(schedule.prompts, (prompts,), generator=generator)
            batch = self.training_set[drawn]
        elif stage is not None:
            batch = task.sample_stage(prompts, generator, stage)
        else:
            batch = task.sample(prompts, generator)
        if schedule.targets == "labels":
            return batch
        ideal = task.ideal(batch) if stage is None else task.stage_ideal(batch, stage)
        return replace(batch, targets=ideal)


class DeviceBatches(Batches):
    """Drawn on a device, for many steps at once, since a small draw costs as much as a large."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        super().__init__(recipe)
        fitting = _BLOCK_BYTES // (recipe.training.batch_size * prompt_bytes(recipe.task))
        self.device, self.steps = device, max(1, min(_BLOCK_STEPS, fitting))
        self.first, self.block = -1, list[Batch]()

    def at(self, step: int) -> Batch:
        period = self.recipe.training.curriculum_steps
        within = (step % period if period else step) % self.steps  # No block spans two stages.
        if self.first != step - within:
            self.first, self.block = step - within, self._block(step - within)
        return self.block[within]

    def _block(self, first: int) -> list[Batch]:
        size, generator = self.recipe.training.batch_size, torch.Generator(self.device)
        generator.manual_seed(stream(self.recipe.seed, "block", first).initial_seed())
        try:
            with self.device:
                return list(self._draw(self.steps * size, generator, first).chunks(size))
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"{self.recipe.task.name} cannot be sampled on {self.device} "
                f'({describe_exception(error)}); set training.sampling = "cpu"'
            ) from None
