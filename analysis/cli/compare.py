from typing import Annotated

import typer

from ._options import (
    Device,
    Out,
    Overwrite,
    PluginFile,
    Seed,
    SizedPrompts,
    TaskName,
    opened,
    output_folder,
)
from ._terminal import say, show_report, show_table, stages


def compare(
    models: Annotated[list[str], typer.Argument(metavar="MODEL MODEL...", help="As for probe.")],
    out: Out = None,
    prompts: SizedPrompts = None,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
    task: TaskName = None,
    plugin: PluginFile = None,
) -> None:
    """Put models side by side: behaviour, roles, attention, and where verdicts differ."""
    from ..loading import load
    from ..report.comparison_page import comparison_page, opening
    from ..report.page import report_folder
    from ..verdicts import comparison

    own = opened(plugin)
    subjects = [load(name, device, task=task, tasks=own.tasks) for name in models]
    folder = output_folder(out, "compare")
    with report_folder(folder, overwrite) as stage, stages() as announce:
        found = comparison.compare(
            subjects, own.roles, prompts=prompts, seed=seed, on_stage=announce
        )
        announce("Drawing the report")
        comparison_page(found).write(stage)

    say(opening(found))
    show_table(
        ("prompts", "claim", *found.findings),
        [
            (condition, f"{role} ({queries})", *verdicts)
            for (condition, role, queries), verdicts in found.verdicts.iterrows()
        ],
    )
    show_report(folder)
