from typing import Annotated

import typer

from ._options import (
    Device,
    ModelName,
    Out,
    Overwrite,
    PluginFile,
    Seed,
    TaskName,
    opened,
    output_folder,
)
from ._terminal import say, show_report, show_table, stages


def probe(
    model: ModelName,
    out: Out = None,
    prompts: Annotated[
        int | None,
        typer.Option(metavar="N", help="Prompts in each sample: 1024, or fewer for a large model."),
    ] = None,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
    task: TaskName = None,
    plugin: PluginFile = None,
    fit: Annotated[
        bool, typer.Option("--fit", help="Also fit linear probes and interchange subspaces.")
    ] = False,
    full: Annotated[
        bool, typer.Option("--full", help="Leave nothing out, however large the model.")
    ] = False,
) -> None:
    """Test a model against its theory's roles, and write a report with verdicts."""
    from ..loading import load
    from ..report import sentences
    from ..report.page import interval, number, report_folder
    from ..report.probe_page import probe_page, ranking
    from ..verdicts import findings
    from ..verdicts.comparison import CLAIM

    own = opened(plugin)
    subject = load(model, device, task=task, tasks=own.tasks)
    folder = output_folder(out, subject.name)
    with report_folder(folder, overwrite) as stage, stages() as announce:
        found = findings.probe(
            subject,
            own.roles,
            prompts=prompts,
            seed=seed,
            fit=fit,
            full=full,
            on_stage=announce,
        )
        announce("Drawing the report")
        probe_page(found).write(stage)

    say(sentences.opening(found))
    rows = found.verdicts.itertuples()
    show_table(
        ("prompts", "claim", "heads", "effect", "verdict"),
        [
            (
                row.condition,
                f"{row.role} ({row.queries})" if row.measure == "effect" else row.role,
                row.heads,
                interval(row.effect, row.low, row.high),
                row.verdict,
            )
            for row in rows
        ],
    )
    for (condition, role, queries), best in ranking(found).groupby(CLAIM, sort=False):
        lifts = ", ".join(f"{row.name} {number(row.lift)}" for row in best.itertuples())
        say(f"Highest lift on {role} ({queries}) {sentences.on([condition])}: {lifts}")
    if heads := list(found.tables["unexplained"]["heads"].unique()):
        say(f"Heads that matter but fit no role: {' '.join(heads)}")
    if fit and "linear" not in found.tables:
        say("There are no linear probes or subspaces to fit: the task names no hidden variables.")
    show_report(folder)
