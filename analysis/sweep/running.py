"""A sweep from its grid file to its report."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from iclprobe.probes.roles import check_roles
from iclprobe.trained_models.base.devices import resolve_device
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.files import expanded
from iclprobe.trained_models.training.folder import EarlierRun

from ..plugins import NO_PLUGIN, Plugin
from ..processes import events
from ..report.folder import refuse_foreign_entries, report_folder
from ..several_runs import runs_at_once, train_all
from ..theory import chosen_roles, tasks_of
from ..verdicts.budget import require_probe_limits, require_probe_memory
from ..verdicts.findings import Lineup
from . import store
from .cluster import run_on_cluster
from .grid import GridRun, read_grid
from .results import Sweep, sweep_page

_ATTEMPTS = 3


def plan(
    config: Path, folder: Path, plugin: Plugin, is_local: bool = True, probe_seed: int | None = None
) -> list[tuple[GridRun, str]]:
    """Each run of the grid, and how far it has come in `folder`. Nothing is written.

    All that would stop a probe is checked here, or it would wait for the training.
    """
    with tasks_of(plugin.theories):
        runs = _as_begun(read_grid(config, plugin), folder)
        if probe_seed is not None:
            runs = [replace(run, probe_seed=probe_seed) for run in runs]
        for run in runs:
            task = run.recipe.task
            require_probe_limits(run.name, run.recipe.model, run.prompts)
            if is_local:  # A cluster's workers have memory of their own.
                require_probe_memory(task, run.recipe.model, run.prompts)
                run.recipe.require_memory(on_cpu=not torch.cuda.is_available())
            if plugin.path:
                check_roles(task, chosen_roles(task, plugin.roles))
        refuse_foreign_entries(folder, "sweep")
        states = [(run, store.state(run, store.run_folder(folder, run))) for run in runs]
        for run, state in states:
            if plugin.path and state in ("new", "partly trained"):
                run.recipe.require_reachable()
        return states


def _as_begun(runs: list[GridRun], folder: Path) -> list[GridRun]:
    """New runs take the former settings of those that are there, or the sweep would mix them."""
    for run in (run for run in runs if run.recipe.task.former_settings):
        with suppress(InputError):  # Its state names the fault.
            stored = EarlierRun.of(store.run_folder(folder, run)).recipe
            if stored and run.recipe.as_begun(stored) != run.recipe:
                return [replace(own, recipe=own.recipe.as_begun(stored)) for own in runs]
    return runs


def run_sweep(
    config: str | Path,
    folder: str | Path,
    *,
    scheduler: str | None = None,
    workers: int | None = None,
    device: str = "auto",
    plugin: Plugin = NO_PLUGIN,
    probe_seed: int | None = None,
    on_stage: Callable[[str], None] = lambda stage: None,
    on_end: Callable[[str], None] = lambda line: None,
) -> Sweep:
    """Do the runs of the grid that `folder` lacks, and write the report on them all.

    A run that fails does not raise: see `Sweep.errors`. `on_end` gets a line as each run ends.
    """
    config, folder = expanded(config), expanded(folder)
    check_options(scheduler, workers, device)
    states = plan(config, folder, plugin, scheduler is None, probe_seed)
    runs = [run for run, _ in states]
    pending = [run for run, state in states if state != store.FINISHED]
    ended: dict[str, str] = {}

    def count() -> str:
        return f"[{len(runs) - len(pending) + len(ended)}/{len(runs)}]"

    def staged(run: GridRun, stage: str) -> None:
        on_stage(f"{count()} {run.name}: {stage}")

    def finished(run: GridRun, error: str) -> None:
        if not error and store.state(run, store.run_folder(folder, run)) != store.FINISHED:
            error = "its worker has another version of iclprobe; install the same one everywhere"
        ended[run.name] = error
        on_end(f"{count()} {run.name} " + (f"failed: {error}" if error else "finished"))

    with report_folder(folder, overwrite=True) as stage, tasks_of(plugin.theories):
        if pending and scheduler is not None:
            run_on_cluster(pending, folder, device, scheduler, staged, finished)
        elif pending:
            is_shared = workers is None and resolve_device(device).type == "cuda"
            if is_shared:
                train_side_by_side(pending, folder, device, staged)
            usual = 1 if is_shared else runs_at_once([run.recipe for run in pending])
            run_locally(pending, folder, device, workers or usual, staged, finished)
        on_stage("Drawing the report")
        sweep = _collect(runs, folder, ended)
        sweep_page(sweep, config, scheduler).write(stage)
    return sweep


def run_locally(
    runs: Sequence[GridRun],
    sweep: Path,
    device: str,
    workers: int,
    on_stage: Callable[[GridRun, str], None],
    on_end: Callable[[GridRun, str], None],
) -> None:
    """A run whose process dies is taken up by a new one, from its last saved step."""
    job = partial(store.complete_in, sweep, device)
    with closing(events(job, runs, workers, _ATTEMPTS)) as news:
        for index, kind, text in news:
            (on_stage if kind == "stage" else on_end)(runs[index], text)


def train_side_by_side(
    runs: Sequence[GridRun], sweep: Path, device: str, on_stage: Callable[[GridRun, str], None]
) -> None:
    """After a failure, `run_locally` resumes each run alone, and names the cause."""
    named = {store.run_folder(sweep, run): run for run in runs}
    with suppress(InputError, torch.OutOfMemoryError):
        train_all(
            {folder: run.recipe for folder, run in named.items()},
            runs[0].plugin,
            lambda folder, line: on_stage(named[folder], line),
            resume=True,
            overwrite=False,
            device=device,
        )


def check_options(scheduler: str | None, workers: int | None, device: str) -> None:
    if scheduler is not None and not scheduler.strip():
        raise InputError("--scheduler is empty; pass tcp://HOST:PORT, or leave it out")
    if workers is not None and scheduler is not None:
        raise InputError("--workers counts local processes, and a cluster has its own; pass one")
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be 1 or more, got {workers}")
    # A cluster's workers may have a GPU where this machine has none.
    if scheduler is None or not device.startswith("cuda"):
        resolve_device(device)


def _collect(runs: list[GridRun], folder: Path, ended: dict[str, str]) -> Sweep:
    """From the disk alone, so the report is the same wherever and whenever the runs were done."""
    findings, workplaces = {}, {}
    errors = {run.name: error for run in runs if (error := ended.get(run.name))}
    for run in runs:
        if run.name in errors:
            continue
        if stored := store.read_findings(run, store.run_folder(folder, run)):
            findings[run.name], workplaces[run.name] = stored
        else:
            errors[run.name] = "its folder changed during the sweep; run the same command again"
    reused = [name for name in findings if name not in ended]
    return Sweep(runs, Lineup(findings), errors, workplaces, reused)
