"""What commands share: reports, progress and tables. A user's text is never read as markup."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from iclprobe.trained_models.base.files import expanded, unused_folder

if TYPE_CHECKING:
    from iclprobe.trained_models.tasks.prompts.rows import Prompts

    from ..plugins import Plugin
    from ..report.page import Page

Found = TypeVar("Found")


def opened(plugin: Path | None) -> "Plugin":
    """Every command that knows of tasks starts here, which installs the built-in theories."""
    from .. import papers  # noqa: F401
    from ..plugins import read_plugin

    return read_plugin(plugin and expanded(plugin))


def read_task(task: str | None) -> "str | Prompts | None":
    """A file of prompts is read once, before any work, and what was read is shown."""
    from iclprobe.trained_models.tasks.prompts.rows import PromptFileWarning
    from iclprobe.trained_models.tasks.specs import as_prompts

    if task is None or (prompts := as_prompts(task)) is None:
        return task
    say(prompts.reading)
    warnings.simplefilter("ignore", PromptFileWarning)  # The report has these notes.
    return prompts


_STYLES = {
    **dict.fromkeys(("supported", "held"), "bold blue"),
    **dict.fromkeys(("refuted", "failed"), "red"),
    "redundant": "green",
}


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


def reported(
    work: Callable[..., Found],
    page: Callable[[Found], "Page"],
    out: Path | None,
    name: str,
    overwrite: bool,
) -> tuple[Found, Path]:
    """Do `work(on_stage=...)` and write its page: in `out`, or a new folder under `reports/`."""
    from ..report.folder import report_folder

    stem = re.sub(r"[^\w.]+", "-", name).strip("-.")[:80] or "run"
    folder = unused_folder(Path("reports", stem)) if out is None else expanded(out)
    with report_folder(folder, overwrite) as stage, stages() as announce:
        found = work(on_stage=announce)
        announce("Drawing the report")
        page(found).write(stage)
    return found, folder
