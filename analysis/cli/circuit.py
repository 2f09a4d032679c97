from typing import Annotated, Any

import typer

from ._options import (
    Device,
    ModelName,
    Out,
    Overwrite,
    PluginFile,
    Prompts,
    Seed,
    TaskName,
    opened,
    output_folder,
)
from ._terminal import say, show_report, stages


def circuit(
    model: ModelName,
    out: Out = None,
    ablation: Annotated[
        str,
        typer.Option(
            metavar="KIND",
            help="What edges outside the circuit carry: resample, mean, zero, or one of the "
            "task's counterfactuals.",
        ),
    ] = "resample",
    condition: Annotated[
        str | None, typer.Option(metavar="NAME", help="One kind of prompt; by default, as trained.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="X", help="Prune edges that are worth less faithfulness than this."),
    ] = None,
    prompts: Prompts = 256,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
    task: TaskName = None,
    plugin: PluginFile = None,
) -> None:
    """Find the edges that carry a model's prediction, and write a report that tests them."""
    from iclprobe.circuits.engine import ABLATIONS
    from iclprobe.trained_models.base.errors import require_known

    from ..loading import load
    from ..report import circuit_sentences
    from ..report.circuit_page import circuit_page
    from ..report.page import report_folder
    from ..verdicts.circuit_study import study_circuit

    own = opened(plugin)
    subject = load(model, device, task=task, tasks=own.tasks)
    require_known("ablation", ablation, [*ABLATIONS, *subject.task.counterfactuals])
    options: dict[str, Any] = {"ablation" if ablation in ABLATIONS else "counterfactual": ablation}
    options |= {"condition": condition} | ({} if threshold is None else {"threshold": threshold})
    folder = output_folder(out, f"circuit-{subject.name}")
    with report_folder(folder, overwrite) as stage, stages() as announce:
        found = study_circuit(subject, own.roles, prompts, seed, announce, **options)
        announce("Drawing the report")
        circuit_page(found).write(stage)

    say(circuit_sentences.opening(found))
    for remark in circuit_sentences.remarks(found).values():
        say(remark)
    show_report(folder)
