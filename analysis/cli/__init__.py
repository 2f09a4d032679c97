"""The command line. Commands import torch only once they run, which keeps `--help` quick."""

import io
import os
import signal
import sys
from collections.abc import Sequence

import typer

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.memory import is_out_of_memory

from .. import forks
from ..processes import collecting_rarely
from . import models, probing, replicate, segment, sweep
from ._shared import printable

_COMMANDS = (
    probing.probe,
    probing.compare,
    probing.circuit,
    models.train,
    sweep.sweep,
    replicate.replicate,
    segment.segment,
    models.import_,
    models.models,
)


def _app() -> typer.Typer:
    app = typer.Typer(
        help="Test whether a transformer learns in context the way a theory says it could.",
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in _COMMANDS:
        app.command(command.__name__.rstrip("_"))(command)
    return app


@collecting_rarely()
def run() -> int:
    """The program: `main`, in a process that is ours alone."""
    forks.allow()
    # Torch's idle threads spin for milliseconds, which on a shared core stalls every small product.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Arrow, in which pandas keeps text, would reserve 1 GB, and `ulimit` counts that as used.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    return main()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake is one line on stderr, and exit status 2."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # It may not be UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Being terminated cleans up as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _app()(words, prog_name="iclprobe", standalone_mode=False) or 0
    except InputError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename or 'the system'}: {error.strerror or error}"
    except Exception as error:
        if is_out_of_memory(error):
            message = "out of memory; use fewer or shorter prompts, or a smaller model or batch"
        # Typer's usage errors come from click, which some of its releases hold privately.
        elif hasattr(error, "format_message"):
            message = f"{error.format_message().rstrip('.')} (see --help)"
        else:
            raise
    finally:
        signal.signal(signal.SIGTERM, before)
    print(f"iclprobe: {printable(message)}", file=sys.stderr)
    return 2
