from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from iclprobe.trained_models.base.files import expanded

from ._options import Device, PluginFile
from ._shared import opened, say, show_report, show_table, stages

if TYPE_CHECKING:
    from ..sweep.grid import GridRun
    from ..sweep.results import Sweep


def sweep(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML grid of runs.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write, or go on. Default: runs/sweep-NAME."),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Local processes. Default: one a core, up to 8.")
    ] = None,
    device: Device = "auto",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs, and write nothing.")
    ] = False,
    plugin: PluginFile = None,
) -> None:
    """Train and probe a grid of tasks, shapes and seeds, and compare them in one report."""
    from ..sweep.running import check_options, plan, run_sweep

    path, own = expanded(config), opened(plugin)
    folder = expanded(out) if out else Path("runs", f"sweep-{path.stem}")
    if dry_run:
        check_options(scheduler, workers, device)
        _list(plan(path, folder, own, scheduler is None), folder)
        return
    try:
        with stages() as on_stage:
            found = run_sweep(
                path,
                folder,
                scheduler=scheduler,
                workers=workers,
                device=device,
                plugin=own,
                on_stage=on_stage,
                on_end=partial(say, stderr=True),
            )
    except KeyboardInterrupt:
        say("Stopped. The finished runs are kept; run the same command to go on.", stderr=True)
        raise
    _summarise(found)
    show_report(folder)
    if found.errors:
        raise typer.Exit(1)


def _list(states: "list[tuple[GridRun, str]]", folder: Path) -> None:
    from ..sweep.store import FINISHED

    rows = [
        (run.name, run.task, f"{run.recipe.model.parameters:,}", run.recipe.training.steps, state)
        for run, state in states
    ]
    show_table(("run", "task", "parameters", "steps", "state"), rows)
    left, first = sum(state != FINISHED for _, state in states), states[0][0]
    say(
        f"{left} of {len(states)} to do in {folder}, each probed on {first.prompts:,} prompts "
        f"with seed {first.probe_seed}. Nothing was written."
    )


def _summarise(found: "Sweep") -> None:
    from ..phrases import number
    from ..sweep.results import claims, opening

    show_table(
        ("run", "status", "distance to the ideal", "fails the gate on"),
        [(r.model, r.status, number(r.excess, 4), r.fails_gate) for r in found.runs.itertuples()],
    )
    rows = []
    for row in claims(found, "all"):
        counts = (f"{v['runs']}/{v['judged']} {v['verdict']}" for v in row["verdicts"] if v["runs"])
        rows.append((row["condition"], f"{row['role']} ({row['queries']})", ", ".join(counts)))
    if rows:
        show_table(("prompts", "claim", "verdicts"), rows)
    say(opening(found))
    if found.reused:
        say(f"Reused {len(found.reused)} that had finished before.")
    for name, error in found.errors.items():
        say(f"{name} failed: {error}")
