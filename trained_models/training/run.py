"""A training run in a folder: its curve, its resume state and its final checkpoint."""

import io
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ..base.devices import own_stream, resolve_device
from ..base.errors import InputError
from ..base.files import claimed, refuse_to_overwrite, write_atomically
from ..loading.checkpoint import (
    CONFIG,
    RESUME,
    WEIGHTS,
    read_checkpoint,
    read_config,
    write_checkpoint,
)
from ..network.model import Model
from ..tasks import also_known
from .evaluation import behaviour, share_learned
from .folder import CURVE, SNAPSHOTS, EarlierRun, read_state, snapshot_folder, weights_digest
from .learner import Learner
from .recipe import CURVE_PROMPTS, Recipe

Point = dict[str, Any]
"""A row of the training curve: `step`, `condition`, `loss`, `ideal_loss`, `excess`, `learned`."""
OnStep = Callable[[int, list[Point]], None]


@dataclass
class _Run:
    learner: Learner
    curve: list[Point] = field(default_factory=list)
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    replaces: str = ""
    """The digest of the checkpoint that it was told to overwrite."""

    def model(self) -> Model:
        learner = self.learner
        learner.require_finite(learner.step)
        record = {
            "recipe": learner.recipe.model_dump(mode="json"),
            "step": learner.step,
            "seconds": round(self.seconds, 1),
            "cpu_seconds": round(self.cpu_seconds, 1),
            "device": learner.device.type,
            "torch": str(torch.__version__),
        }
        if learner.recipe.training.targets == "ideal":
            record["origin"] = (
                f"It was trained on the predictions of {learner.recipe.task.ideal_name}, in place "
                "of the labels."
            )
        weights = {name: weight.detach() for name, weight in learner.weights().items()}
        return Model(learner.recipe.config(record), weights)

    def advance(self, wait: bool) -> None:
        """With `wait`, a GPU finishes the steps that it was sent, so that their time counts."""
        start, cpu_start = time.perf_counter(), time.process_time()
        self.learner.advance()
        if wait:
            self.learner.require_finite(self.learner.step)
        self.seconds += time.perf_counter() - start
        self.cpu_seconds += time.process_time() - cpu_start

    def evaluate(self) -> None:
        table = behaviour(self.model(), CURVE_PROMPTS, self.learner.recipe.seed)
        means = table.groupby("condition")[["loss", "ideal_loss", "excess"]].mean()
        means = means.assign(learned=share_learned(table)).reset_index()
        self.curve += [{"step": self.learner.step, **row} for row in means.to_dict("records")]

    def save(self, path: Path) -> None:
        state = {
            "recipe": self.learner.recipe.model_dump(mode="json"),
            "learner": self.learner.state(),
            "curve": self.curve,
            "seconds": (self.seconds, self.cpu_seconds),
            "replaces": self.replaces,
        }
        buffer = io.BytesIO()
        torch.save(state, buffer)
        write_atomically(path, buffer.getvalue())

    def restore(self, path: Path) -> None:
        state = read_state(path)
        try:
            self.learner.restore(state["learner"])
        except (RuntimeError, KeyError):
            raise InputError(f"{path} is damaged; start again with --overwrite") from None
        self.curve, (self.seconds, self.cpu_seconds) = state["curve"], state["seconds"]


def train(
    recipe: Recipe,
    folder: Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    on_step: OnStep = lambda step, curve: None,
) -> Model:
    """Train into `folder`. With `resume`, go on from wherever an earlier call was stopped."""
    train_together({folder: (recipe, on_step)}, resume=resume, overwrite=overwrite, device=device)
    with also_known([type(recipe.task)]):
        return read_checkpoint(folder)


def train_together(
    runs: Mapping[Path, tuple[Recipe, OnStep]], *, resume: bool, overwrite: bool, device: str
) -> None:
    """The runs take their steps in turn, and each ends as it would alone.

    On a GPU each has a stream of its own, so that they fill it together. On a CPU, stacking them
    into one batched model is no faster.
    """
    target = resolve_device(device)
    with ExitStack() as stack:
        stack.enter_context(also_known({type(recipe.task) for recipe, _ in runs.values()}))
        going = deque[tuple[Recipe, Any, Iterator[bool]]]()
        for folder, (recipe, on_step) in runs.items():
            recipe.require_memory(on_cpu=target.type == "cpu")
            stack.enter_context(claimed(folder))
            if wanted := to_train(recipe, folder, resume, overwrite):
                wanted.require_reachable()
                steps = _steps(wanted, folder, resume, target, on_step)
                going.append((wanted, own_stream(target), steps))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        while going:
            recipe, own, steps = run = going.popleft()
            # The order of sums depends on the thread count, so the recipe fixes it.
            if torch.get_num_threads() != recipe.training.threads:
                torch.set_num_threads(recipe.training.threads)
            with own:
                if next(steps, False):
                    going.append(run)


def to_train(recipe: Recipe, folder: Path, resume: bool, overwrite: bool) -> Recipe | None:
    """None if the run is finished. Raises if it would replace something unasked."""
    if resume and overwrite:
        raise InputError("--resume and --overwrite contradict each other; pass one")
    earlier = EarlierRun.of(folder)
    unfinished = earlier.saved_step is not None
    if resume and unfinished:
        state = read_state(folder / RESUME)
        _require_same_recipe(state["recipe"], recipe, folder)
        recipe = recipe.as_begun(state["recipe"])
        if earlier.saved_step != recipe.training.steps:  # At the end, the checkpoint is its own.
            _refuse_later_checkpoint(state, folder)
    elif resume and (folder / CONFIG).exists():
        record = read_config(folder).training or {}
        _require_same_recipe(record.get("recipe"), recipe, folder)
        if record.get("step", recipe.training.steps) < recipe.training.steps:
            raise InputError(f"{folder} is a snapshot, with no optimiser's state; resume its run")
        return None
    elif unfinished and not overwrite:
        raise InputError(f"{folder} holds an unfinished run; pass --resume or --overwrite")
    elif not overwrite:
        refuse_to_overwrite(folder, (CONFIG, WEIGHTS, CURVE, SNAPSHOTS))
    earlier.refuse_foreign_files(recipe)
    return recipe


def _steps(
    recipe: Recipe, folder: Path, resume: bool, device: torch.device, on_step: OnStep
) -> Iterator[bool]:
    """The whole run, which pauses after each step."""
    run, schedule = _Run(Learner(recipe, device), replaces=weights_digest(folder)), recipe.training
    if resume and (folder / RESUME).exists():
        run.restore(folder / RESUME)
    else:
        run.evaluate()
        EarlierRun.of(folder).clear()
        run.save(folder / RESUME)

    while run.learner.step < schedule.steps:
        if schedule.snapshot_every and run.learner.step % schedule.snapshot_every == 0:
            write_checkpoint(run.model(), snapshot_folder(folder, run.learner.step))
        taken = run.learner.step + 1
        is_due = taken % schedule.evaluate_every == 0 or taken == schedule.steps
        run.advance(wait=is_due)
        if is_due:
            run.evaluate()
            run.save(folder / RESUME)
        on_step(run.learner.step, run.curve)
        yield True

    curve = pd.DataFrame(run.curve).to_csv(index=False, float_format="%.6g")
    write_atomically(folder / CURVE, curve.encode())
    write_checkpoint(run.model(), folder)
    (folder / RESUME).unlink()


def _refuse_later_checkpoint(state: Mapping[str, Any], folder: Path) -> None:
    found = weights_digest(folder)
    if found and found != state.get("replaces", found):  # An older state does not say.
        raise InputError(
            f"the model in {folder} was saved after this run began, which would replace it; move "
            f"its {CONFIG} and {WEIGHTS}"
        )


def _require_same_recipe(stored: Any, recipe: Recipe, folder: Path) -> None:
    remedy = "resume with the same config and options, or choose another --out"
    if stored is None:
        raise InputError(f"{folder} holds a checkpoint from elsewhere; choose another --out")
    if difference := recipe.difference(stored):
        raise InputError(f"{folder} was run with {difference}; {remedy}")
