"""The commands that make and list models: `train`, `import` and `models`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.files import expanded

from ._options import Device, Overwrite, PluginFile
from ._shared import opened, say, show_table

if TYPE_CHECKING:
    from iclprobe.trained_models.network.model import Model
    from iclprobe.trained_models.training.recipe import Recipe

_SUMMARY_PROMPTS, _SUMMARY_BYTES = 4096, 2**27


def train(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A TOML recipe or a zoo name.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The checkpoint folder. Default: runs/NAME.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="Replace the recipe's seed.")
    ] = None,
    seeds: Annotated[
        str | None,
        typer.Option(metavar="S,S,...", help="Train these seeds at once, each into DIR/seedS."),
    ] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Replace its steps.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with a stopped run.")] = False,
    overwrite: Overwrite = False,
    device: Device = "auto",
    plugin: PluginFile = None,
) -> None:
    """Train a model from a recipe, showing its distance to the ideal predictor."""
    from iclprobe.trained_models.loading.checkpoint import read_checkpoint
    from iclprobe.trained_models.training import run as training

    from ..loading import find_recipe
    from ..several_runs import train_all
    from ..theory import tasks_of

    own = opened(plugin)
    recipe = find_recipe(config, own.theories).replacing(seed, steps)
    folder = expanded(out) if out else Path("runs", Path(config).stem)
    runs = {folder / f"seed{one}": recipe.replacing(one) for one in _several(seeds, seed)}
    options: dict[str, Any] = {"resume": resume, "overwrite": overwrite, "device": device}
    with tasks_of(own.theories):
        try:
            if runs:
                train_all(runs, own, lambda at, line: say(f"{at.name}: {line}", True), **options)
            else:
                with _progress(recipe) as on_step:
                    training.train(recipe, folder, on_step=on_step, **options)
        except KeyboardInterrupt:
            flag = "--resume in place of --overwrite" if overwrite else "--resume"
            say(f"Stopped. Run the same command with {flag} to go on.", stderr=True)
            raise
        for checkpoint in runs or [folder]:
            _summarise(read_checkpoint(checkpoint), recipe)
            say(f"Checkpoint: {checkpoint}")


def _several(seeds: str | None, seed: int | None) -> list[int]:
    if seeds is None:
        return []
    if seed is not None:
        raise InputError("--seed and --seeds both set the seed; pass one")
    if not re.fullmatch(r"[\s,]*(\d{1,20}\b[\s,]*)+", seeds, re.ASCII):
        raise InputError(f"--seeds takes whole numbers, as in 0,1,2; got {seeds!r:.60}")
    return [int(one) for one in re.findall(r"\d+", seeds)]


@contextmanager
def _progress(recipe: "Recipe") -> Iterator[Callable[[int, list[dict[str, Any]]], None]]:
    """A bar in a terminal, and a line at each evaluation everywhere."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from ..loading import progress_line

    console, steps = Console(stderr=True), recipe.training.steps
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Training", total=steps)

        def on_step(step: int, curve: list[dict[str, Any]]) -> None:
            bar.update(task, completed=step)
            if line := progress_line(recipe, step, curve):
                console.print(line, highlight=False, markup=False, soft_wrap=True)

        yield on_step


def _summarise(model: "Model", recipe: "Recipe") -> None:
    from iclprobe.trained_models.tasks import prompt_bytes
    from iclprobe.trained_models.training import evaluation
    from iclprobe.trained_models.training.recipe import CURVE_PROMPTS

    fitting = max(CURVE_PROMPTS, _SUMMARY_BYTES // prompt_bytes(model.task))
    table = evaluation.behaviour(model, min(_SUMMARY_PROMPTS, fitting), seed=1)
    shares, ideal = evaluation.share_learned(table), model.task.ideal_name
    states = [evaluation.describe_learning(share, ideal) for share in shares]
    last = evaluation.at_last_example(table)
    losses = (last[name].map("{:.4f}".format) for name in ("loss", "ideal_loss"))
    rows = zip(last["condition"], *losses, states, strict=True)
    show_table(("prompts", "loss at the last example", ideal, "state"), rows)
    if shares[list(model.task.training_conditions)].min() < evaluation.PLATEAU:
        remedy = "Train for longer"
        if recipe.training.prompts:
            remedy += " or, if its loss rose, on more than this fixed set of prompts"
        say(f"This run is still on the plateau, and its attention means little. {remedy}.")
    if recipe.ends_in_curriculum():
        say(
            "The curriculum did not finish, so the model never saw the whole task. "
            "Raise steps, or lower training.curriculum_steps."
        )


def import_(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="SOURCE",
            help="A HookedTransformer's state dict, or a run of Garg et al. or Bai et al.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The checkpoint folder to write.")],
    task: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The task, as NAME,key=value. A run names its own."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="What tensors cannot tell: act_fn, normalization_type, attention_dir, eps or "
            "attn_scale. Repeat it, or separate with commas.",
        ),
    ] = None,
    overwrite: Overwrite = False,
    plugin: PluginFile = None,
) -> None:
    """Convert a model that was trained elsewhere into a checkpoint."""
    from iclprobe.trained_models.loading.checkpoint import WEIGHTS, save
    from iclprobe.trained_models.loading.importing import import_model

    from ..loading import importers
    from ..report.probe_page import describe
    from ..theory import tasks_of

    source, out = expanded(source), expanded(out)
    if source.resolve() == (out / WEIGHTS).resolve():
        raise InputError(f"the checkpoint would replace {source} itself; choose another --out")
    with tasks_of(opened(plugin).theories):
        model = import_model(source, task, ",".join(settings or ()), importers())
    save(model, out, overwrite=overwrite)
    say(model.origin)
    say(f"{describe(model)}.")
    say(f"Checkpoint: {out}")


def models(plugin: PluginFile = None) -> None:
    """List the shipped models, the constructions, and the recipes that have no model."""
    from iclprobe.trained_models import zoo
    from iclprobe.trained_models.base.settings import read_text

    from ..theory import about, named

    built, trained = named("constructions", opened(plugin).theories), zoo.checkpoints()
    rows = [
        (name, "trained" if name in trained else "recipe only", read_text(path).split("\n")[0][2:])
        for name, path in zoo.recipes().items()
    ]
    rows += [(f"construction:{name}", "built", about(one)) for name, one in built.items()]
    show_table(("name", "kind", "what it is"), rows)
