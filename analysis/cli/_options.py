"""The arguments that several commands share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from iclprobe.trained_models.base.files import expanded, unused_folder

if TYPE_CHECKING:
    from ..plugins import Plugin

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A checkpoint folder, a zoo name, or construction:NAME,key=value."
    ),
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where to write. By default, a new folder.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result in --out.")]
Prompts = Annotated[int, typer.Option(metavar="N", help="Prompts in each sample.")]
SizedPrompts = Annotated[
    int | None,
    typer.Option(metavar="N", help="Prompts in each sample: 1024, or fewer for a large model."),
]
TaskName = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The task, as NAME,key=value. With it, MODEL may be on Hugging Face."
    ),
]
Seed = Annotated[int, typer.Option(metavar="S", help="Seed for all sampling.")]
PluginFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A Python file with your own theory.")
]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]


def opened(plugin: Path | None) -> "Plugin":
    """Every command that knows of tasks starts here, which installs the built-in theories."""
    from .. import papers  # noqa: F401
    from ..plugins import read_plugin

    return read_plugin(plugin and expanded(plugin))


def output_folder(out: Path | None, name: str) -> Path:
    """`--out`, or else a folder under `reports/` that no earlier run has used."""
    if out is not None:
        return expanded(out)
    return unused_folder(Path("reports", re.sub(r"[^\w.]+", "-", name).strip("-.")[:80] or "run"))
