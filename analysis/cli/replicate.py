from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.files import expanded

from ._options import Device, Out, Overwrite, PluginFile, Seed
from ._shared import opened, reported, say, show_report, show_table
from .segment import unescaped


def replicate(
    experiments: Annotated[
        list[str] | None, typer.Argument(metavar="[EXPERIMENT...]", help="By default, all.")
    ] = None,
    out: Out = None,
    seed: Seed = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
    retrain: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Remake the shipped result tables, in DIR."),
    ] = None,
    lm: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Run this language model: Hugging Face name or folder."),
    ] = None,
    pairs: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For delimiters: your CSV of inputs and labels."),
    ] = None,
    input_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="In --pairs: a heading, or a number if it has none."),
    ] = None,
    label_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Likewise, for the labels.")
    ] = None,
    lsep: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="For delimiters: a label delimiter to try; repeatable."),
    ] = None,
    esep: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="For delimiters: an example delimiter, likewise."),
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the experiments.")] = False,
    plugin: PluginFile = None,
) -> None:
    """Redo the papers' experiments, and report which of their claims hold."""
    from ..theory import about, named

    own = opened(plugin).theories
    if listing:
        rows = [(name, about(one)) for name, one in named("experiments", own).items()]
        show_table(("experiment", "what it tests"), rows)
        return

    from iclprobe.trained_models.base.devices import resolve_device
    from iclprobe.trained_models.tasks.prompts.word_pairs import read_pairs

    from ..replicate import replication
    from ..replicate.experiment import Setup

    setup = Setup(
        seed,
        str(resolve_device(device)),
        retrain=retrain and expanded(retrain),
        lm=lm,
        pairs=pairs and expanded(pairs),
        lsep=unescaped(lsep),
        esep=unescaped(esep),
    )
    names = replication.chosen(experiments or (), setup, own)
    if setup.pairs:
        read = read_pairs(setup.pairs, columns=(input_column, label_column))
        setup = replace(setup, word_pairs=read)
        say(" ".join(read.notes))
    elif input_column or label_column:
        raise InputError("--input-column and --label-column are for --pairs; give that too")

    def work(on_stage: Callable[[str], None]) -> replication.Replication:
        return replication.replicate(names, replace(setup, announce=on_stage), own)

    found, folder = reported(work, replication.replication_page, out, "replicate", overwrite)

    say(replication.opening(found))
    columns = ("experiment", "claim", "measured", "result")
    show_table(columns, [[row[name] for name in columns] for row in replication.claim_rows(found)])
    for table, caption in (writeup.advice for writeup in found.writeups.values() if writeup.advice):
        say(caption)
        show_table(list(table), table.itertuples(index=False))
    show_report(folder)
