"""A grid file: a base recipe, and the tasks, shapes, schedules and seeds to lay over it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StrictInt

from iclprobe.trained_models import zoo
from iclprobe.trained_models.base.errors import InputError, suggest
from iclprobe.trained_models.base.files import expanded
from iclprobe.trained_models.base.intervals import MAX_PROMPTS, MIN_PROMPTS
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.base.settings import Settings, read_toml
from iclprobe.trained_models.network.architecture import Architecture
from iclprobe.trained_models.network.encodings import Raw
from iclprobe.trained_models.training.recipe import Recipe

from ..plugins import NO_PLUGIN, Plugin

MAX_RUNS = 1000
_SECTIONS = ("task", "model", "training")

Table = dict[str, Any]
Axis = Annotated[list[Table], Field(min_length=1)]


class _Block(Settings):
    """Every combination of its lists is a run. A list that is left out keeps the base's values."""

    tasks: Axis = Field(default_factory=lambda: [Table()])
    shapes: Axis = Field(default_factory=lambda: [Table()])
    schedules: Axis = Field(default_factory=lambda: [Table()])
    seeds: Annotated[list[StrictInt], Field(min_length=1)] | None = None

    @property
    def size(self) -> int:
        return len(self.tasks) * len(self.shapes) * len(self.schedules) * len(self.seeds or [0])


class _File(Settings):
    base: str | None = None
    task: Table = Field(default_factory=dict)
    model: Table = Field(default_factory=dict)
    training: Table = Field(default_factory=dict)
    prompts: int = Field(1024, ge=MIN_PROMPTS, le=MAX_PROMPTS)
    probe_seed: int = Field(0, ge=0)
    grid: Axis


@dataclass(frozen=True)
class GridRun:
    """One model to train, and how to probe it."""

    plugin: Plugin
    """First, since unpickling it defines the class of the recipe's task."""
    name: str
    recipe: Recipe
    prompts: int
    probe_seed: int

    @property
    def task(self) -> str:
        settings = self.recipe.task.model_dump()
        return " ".join([settings.pop("name"), *(f"{k}={v}" for k, v in settings.items())])

    @property
    def shape(self) -> str:
        return _size(self.recipe.model)


def read_grid(path: Path, plugin: Plugin = NO_PLUGIN) -> list[GridRun]:
    """The runs of a grid file, in its order and each once. All of them have been validated."""
    stored = read_toml(path)
    if not isinstance(stored.get("grid"), list):
        raise InputError(f"{path} has no [[grid]] block; add one, with seeds = [0, 1] under it")
    file = _File.parse(stored, str(path))
    blocks = {
        (source := f"{path}, [[grid]] {number}"): _Block.parse(block, source)
        for number, block in enumerate(file.grid, 1)
    }
    if file.base is None and not (file.task and file.model):
        raise InputError(
            f'{path} has no recipe; add base = "retrieval-mixed", or [task] and [model]'
        )
    if (size := sum(block.size for block in blocks.values())) > MAX_RUNS:
        raise InputError(
            f"{path} asks for {size:,} runs, past the limit of {MAX_RUNS:,}; split the grid"
        )
    # As typed, so that what follows from a shape, such as d_head, is worked out for each anew.
    typed = _laid_over(_read_base(file.base, path), file.task, file.model, file.training)
    base = Recipe.parse(typed, f"{path}, base recipe")
    runs: dict[str, GridRun] = {}
    for source, block in blocks.items():
        for recipe in _recipes(block, typed, base.seed, source):
            name = _name(recipe, base)
            run = GridRun(plugin, name, recipe, file.prompts, file.probe_seed)
            if runs.setdefault(name, run).recipe.model_dump() != recipe.model_dump():
                raise InputError(f"{source}: two runs are named {name}; rename the task's setting")
    return list(runs.values())


def _read_base(name: str | None, grid: Path) -> Table:
    if name is None:
        return {}
    path = zoo.recipes().get(name, grid.parent / expanded(name))
    if not path.is_file():
        raise InputError(
            f"{grid}: base {name!r} is neither a zoo recipe nor a file beside the grid; "
            f"{suggest(name, zoo.recipes())}"
        )
    typed = read_toml(path)
    Recipe.parse(typed, str(path))
    return typed


def _laid_over(recipe: Table, *changes: Table) -> Table:
    return recipe | {
        section: recipe.get(section, {}) | change
        for section, change in zip(_SECTIONS, changes, strict=True)
    }


def _recipes(block: _Block, base: Table, base_seed: int, source: str) -> Iterator[Recipe]:
    for changes in product(block.tasks, block.shapes, block.schedules):
        listed = ", ".join(f"{k} = {v!r:.40}" for change in changes for k, v in change.items())
        where = f"{source} with {listed}" if listed else source
        for seed in block.seeds or [base_seed]:
            recipe = Recipe.parse(_laid_over(base, *changes) | {"seed": seed}, where)
            if not recipe.task.sample(1, stream(0)).example_of.any():
                raise InputError(f"{where}: one example leaves no context to probe; use more")
            yield recipe


def _name(recipe: Recipe, base: Recipe) -> str:
    """The shape, whatever else departs from the base, and the seed.

    Over one base, equal recipes share a name, and the rest of the grid has
    no part in it. So duplicates collapse, and a grid can grow without renaming its runs.
    """
    shape, task = recipe.model, recipe.task
    usual = {section: _settings(base, section) for section in _SECTIONS}
    usual["model"] |= {
        **shape.model_dump(include={"n_layers", "n_heads", "d_model"}),
        "d_head": shape.d_model / shape.n_heads,
        "n_ctx": task.length,
        # Under the raw encoding a task in text has always had its d_vocab in the name.
        "d_vocab": task.channels if recipe.encoding == Raw() else shape.d_vocab,
    }
    departures = [
        f"{key}={value}"
        for section in _SECTIONS
        for key, value in _settings(recipe, section).items()
        if value != usual[section].get(key)
    ]
    return "-".join([_size(shape), *departures, f"seed{recipe.seed}"])


def _settings(recipe: Recipe, section: str) -> Table:
    """With those that are stored only if set: to unset one is a departure too."""
    own = getattr(recipe, section)
    return {key: getattr(own, key) for key in type(own).model_fields} | dict(own.model_dump())


def _size(shape: Architecture) -> str:
    return f"L{shape.n_layers}H{shape.n_heads}D{shape.d_model}"
