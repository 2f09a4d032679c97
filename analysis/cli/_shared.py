"""What commands share: arguments, progress and tables. A user's text is never read as markup."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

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


_STYLES = {"supported": "bold blue", "held": "bold blue", "refuted": "red", "failed": "red"}


def printable(text: object) -> str:
    """One line, with control characters spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def say(text: object, stderr: bool = False) -> None:
    Console(stderr=stderr).print(Text(printable(text)), soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell), _STYLES.get(str(cell), "")) for cell in row))
    console = Console()
    # A pipe or a log has no width to fit.
    (console if console.is_terminal else Console(width=160)).print(table)


def show_report(folder: Path) -> None:
    say(f"Report: {folder / 'report.html'}")


@contextmanager
def stages() -> Iterator[Callable[[str], None]]:
    """Yield a function that announces a stage of the work: a spinner, or a line in a log."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda stage: say(f"{stage} ...", stderr=True)
        return
    with console.status("Starting") as status:
        yield lambda stage: status.update(Text(printable(stage)))
