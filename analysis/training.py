"""`train`: from any kind of recipe to a trained model."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from iclprobe.trained_models import zoo
from iclprobe.trained_models.base.errors import InputError, suggest
from iclprobe.trained_models.base.files import expanded
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Task, also_known
from iclprobe.trained_models.training import run as training
from iclprobe.trained_models.training.evaluation import describe_learning
from iclprobe.trained_models.training.recipe import Recipe, read_recipe


def train(
    config: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    tasks: Iterable[type[Task]] = (),
    on_stage: Callable[[str], None] = lambda stage: None,
) -> Model:
    """Train into the checkpoint folder `out`, and return the model, on the CPU.

    `config` is a TOML file, a zoo name, or a dict with a recipe's keys, whose `task` may be a
    `Task`. `tasks` are classes of your own that it may name. `on_stage` gets a line at each
    evaluation.
    """
    recipe = find_recipe(config, tasks)

    def on_step(step: int, curve: list[training.Point]) -> None:
        if line := progress_line(recipe, step, curve):
            on_stage(line)

    return training.train(
        recipe, expanded(out), resume=resume, overwrite=overwrite, device=device, on_step=on_step
    )


def find_recipe(config: str | Path | Mapping[str, Any], tasks: Iterable[type[Task]]) -> Recipe:
    with also_known(tasks):
        if isinstance(config, Mapping):
            return Recipe.parse(config, "the recipe")
        shipped = zoo.recipes()
        path = (
            shipped[config] if isinstance(config, str) and config in shipped else expanded(config)
        )
        if not os.path.exists(path):  # noqa: PTH110 - Path's raises on an overlong name.
            raise InputError(
                f"there is no file or recipe {str(config)!r}; {suggest(str(config), shipped)}"
            )
        return read_recipe(path)


def progress_line(recipe: Recipe, step: int, curve: list[training.Point]) -> str | None:
    """How far the run is from the ideal predictor, if it was evaluated at this step."""
    latest = curve[-len(recipe.task.conditions) :]
    trained_on = recipe.task.training_conditions
    if not (points := [p for p in latest if p["step"] == step and p["condition"] in trained_on]):
        return None
    excess = ", ".join(f"{p['condition']} {p['excess']:.4f}" for p in points)
    ideal = recipe.task.ideal_name
    status = describe_learning(min(p["learned"] for p in points), ideal)
    return f"step {step}/{recipe.training.steps}  excess over {ideal}: {excess}  {status}"
