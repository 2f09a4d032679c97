"""The commands that look into models: `probe`, `compare` and `circuit`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import forks
from ._options import Device, Out, Overwrite, PluginFile, Seed
from ._shared import opened, read_task, reported, say, show_report, show_table

if TYPE_CHECKING:
    from ..api import Findings

_FOR_DRAWING = ("matplotlib.figure", "matplotlib.backends.backend_pdf", "scipy.stats", "seaborn")

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A checkpoint folder, a zoo name, or construction:NAME,key=value."
    ),
]
SizedPrompts = Annotated[
    int | None,
    typer.Option(metavar="N", help="Prompts in each sample: 1024, or fewer for a large model."),
]
TaskName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The task, as NAME,key=value, or your own prompts, as FILE.csv,key=value. With it, "
        "MODEL may be on Hugging Face.",
    ),
]
Reference = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Measure effects against the ideal change, the model's own (model) or an estimator's.",
    ),
]


def probe(
    model: ModelName,
    out: Out = None,
    prompts: SizedPrompts = None,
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
    reference: Reference = None,
) -> None:
    """Test a model against its theory's roles, and write a report with verdicts."""
    from iclprobe.trained_models.base.errors import InputError

    from .. import api
    from ..loading import load, snapshots

    if len(steps := snapshots(model)) > 1:
        if fit or full:
            raise InputError("--fit and --full are for one model; probe one snapshot's folder")
        return compare([model], out, prompts, seed, device, overwrite, task, plugin, reference)
    own = opened(plugin)
    subject = load(steps[0] if steps else model, device, task=read_task(task), theory=own.theories)
    subject = subject.against(reference) if reference else subject
    work = partial(api.probe, subject, own.roles, prompts=prompts, seed=seed, fit=fit, full=full)
    forks.import_while_waiting(_FOR_DRAWING)
    found, folder = reported(work, api.Findings._page, out, subject.name, overwrite)
    _show_findings(found)
    show_report(folder)


def _show_findings(found: "Findings") -> None:
    from ..api import is_own
    from ..phrases import interval, number, on
    from ..report import prompts_page
    from ..report.opening import opening
    from ..report.probe_page import ranking
    from ..report.programs import program_sentence
    from ..verdicts.findings import CLAIM
    from ..verdicts.trial import as_judged

    if is_own(found.model):
        say(prompts_page.opening(found))
    else:
        say(opening(found))
        if program := program_sentence(found):
            say(program)
    if not found.roles:
        return
    rows = []
    for row in as_judged(found.verdicts).itertuples():
        claim = f"{row.role} ({row.queries})" if row.measure == "effect" else row.role
        value = interval(row.value, row.low, row.high)
        rows.append((row.condition, claim, row.heads, value, row.verdict))
    show_table(("prompts", "claim", "heads", "transfer or overlap", "verdict"), rows)
    for (condition, role, queries), best in ranking(found).groupby(CLAIM, sort=False):
        lifts = ", ".join(f"{row.name} {number(row.lift)}" for row in best.itertuples())
        say(f"Highest lift on {role} ({queries}) {on([condition])}: {lifts}")
    if not is_own(found.model) and (heads := list(found.tables["unexplained"]["heads"].unique())):
        say(f"Heads that matter but fit no role: {' '.join(heads)}")
    if found.fit and "linear" not in found.tables:
        say("There are no linear probes or subspaces to fit: the task names no hidden variables.")


def compare(
    models: Annotated[list[str], typer.Argument(metavar="MODEL MODEL...", help="As for probe.")],
    out: Out = None,
    prompts: SizedPrompts = None,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
    task: TaskName = None,
    plugin: PluginFile = None,
    reference: Reference = None,
) -> None:
    """Put models side by side: behaviour, roles, attention, and where verdicts differ."""
    from iclprobe.trained_models.base.files import expanded, folder_name
    from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS

    from .. import api
    from ..loading import load, snapshots
    from ..report import comparison_page, prompts_page, training_page
    from ..verdicts.budget import Budget

    own = opened(plugin)
    names = [each for name in models for each in snapshots(name) or [name]]
    wanted = read_task(task)
    subjects = [load(name, device, task=wanted, theory=own.theories) for name in names]
    for index, name in enumerate(names if len(models) > 1 else ()):
        if name not in models and Path(name).parent in map(expanded, models):  # Named by a step.
            run = folder_name(Path(name).resolve().parents[1])
            subjects[index] = replace(subjects[index], name=f"{run}/{subjects[index].name}")
    subjects = [subject.against(reference) if reference else subject for subject in subjects]
    if prompts is None and names != models:  # A run has dozens of snapshots.
        prompts = min(RELIABLE_PROMPTS, Budget.of(subjects[0]).prompts)
    work = partial(api.compare, subjects, own.roles, prompts=prompts, seed=seed)
    found, folder = reported(work, api.Comparison._page, out, "compare", overwrite)

    if found.steps:
        say(training_page.opening(found))
        return show_report(folder)
    if found.is_on_own_prompts:
        for name, each in found.findings.items():
            say(f"{name}: {prompts_page.opening(each)}")
    else:
        say(comparison_page.opening(found))
    if found.table("verdicts").empty:
        return show_report(folder)
    show_table(
        ("prompts", "claim", *found.findings),
        [
            (condition, f"{role} ({queries})", *verdicts)
            for (condition, role, queries), verdicts in found.verdicts.iterrows()
        ],
    )
    show_report(folder)


def circuit(
    context: typer.Context,
    model: ModelName,
    out: Out = None,
    ablation: Annotated[
        str,
        typer.Option(
            metavar="KIND",
            help="What edges outside the circuit carry: resample, mean, zero, or one of the "
            "task's counterfactuals. A prompt file's default is its own counterfactual.",
        ),
    ] = "resample",
    condition: Annotated[
        str | None, typer.Option(metavar="NAME", help="One kind of prompt; by default, as trained.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="X", help="Prune edges that are worth less faithfulness than this."),
    ] = None,
    prompts: Annotated[int, typer.Option(metavar="N", help="Prompts in each sample.")] = 256,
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
    from ..report.circuit_page import circuit_page, opening, remarks
    from ..verdicts.circuit_study import study_circuit

    own = opened(plugin)
    subject = load(model, device, task=read_task(task), theory=own.theories)
    require_known("ablation", ablation, [*ABLATIONS, *subject.task.counterfactuals])
    options: dict[str, Any] = {"ablation" if ablation in ABLATIONS else "counterfactual": ablation}
    # Left to itself, the search takes a prompt file's counterfactual, and otherwise resamples.
    if getattr(context.get_parameter_source("ablation"), "name", "") == "DEFAULT":
        options.clear()
    options |= {"condition": condition} | ({} if threshold is None else {"threshold": threshold})
    work = partial(study_circuit, subject, own.roles, prompts, seed, **options)
    found, folder = reported(work, circuit_page, out, f"circuit-{subject.name}", overwrite)

    say(opening(found))
    for remark in remarks(found).values():
        say(remark)
    show_report(folder)
