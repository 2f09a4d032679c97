"""Training several runs at once: in a process for each core, or side by side on a GPU."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from iclprobe.trained_models.base.devices import resolve_device
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.training import run as training
from iclprobe.trained_models.training.recipe import Recipe

from .loading import telling
from .plugins import Plugin
from .processes import Tell, cpu_count, events

MAX_AT_ONCE = 8

OnLine = Callable[[Path, str], None]


def train_all(
    runs: Mapping[Path, Recipe],
    plugin: Plugin,
    on_line: OnLine,
    *,
    resume: bool,
    overwrite: bool,
    device: str,
) -> None:
    """Train each recipe into its folder. Each ends with the weights that it would have alone."""
    todo = [run for run in runs.items() if training.to_train(run[1], run[0], resume, overwrite)]
    together = partial(training.train_together, resume=resume, overwrite=overwrite, device=device)
    if resolve_device(device).type == "cuda":  # Processes would only take turns on it.
        for start in range(0, len(todo), MAX_AT_ONCE):
            group = todo[start : start + MAX_AT_ONCE]
            together({at: (own, telling(own, partial(on_line, at))) for at, own in group})
        return
    failures = []
    jobs, workers = [(plugin, *run) for run in todo], runs_at_once(list(runs.values()))
    with closing(events(partial(_work, together), jobs, workers)) as news:
        for index, kind, text in news:
            if kind == "stage":
                on_line(todo[index][0], text)
            elif kind == "failure":
                failures.append(f"{todo[index][0]}: {text}")
    if failures:
        raise InputError(failures[0])


def runs_at_once(recipes: list[Recipe]) -> int:
    """How many fill the cores."""
    threads = max(recipe.training.threads for recipe in recipes)
    return max(1, min(cpu_count() // threads, MAX_AT_ONCE))


def _work(together: Callable[..., None], job: tuple[Plugin, Path, Recipe], tell: Tell) -> None:
    """The plugin comes first, since unpickling it defines the class of the recipe's task."""
    _, folder, recipe = job
    together({folder: (recipe, telling(recipe, tell))})
