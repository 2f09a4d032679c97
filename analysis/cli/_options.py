"""The options that several commands have."""

from pathlib import Path
from typing import Annotated

import typer

Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where to write. By default, a new folder.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result in --out.")]
Seed = Annotated[int, typer.Option(metavar="S", help="Seed for all sampling.")]
PluginFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A Python file with your own theory.")
]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]
