import json
import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from iclprobe.trained_models.base.errors import InputError

from ._options import Device
from ._shared import expanded, say, show_table, stages

if TYPE_CHECKING:
    from iclprobe.probes.segment.prompts import Segmentation

MAX_BYTES = 200_000
_SHOWN_PAIRS = 10


def segment(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="The prompt, or - for standard input.")
    ],
    lm: Annotated[
        str,
        typer.Option(metavar="NAME", help="A causal language model: Hugging Face name or folder."),
    ] = "openai-community/gpt2",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    lsep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT", help=r"A candidate label delimiter; repeatable. \n and \t work."
        ),
    ] = None,
    esep: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="A candidate example delimiter, likewise."),
    ] = None,
    literal: Annotated[
        bool,
        typer.Option("--literal", help="Use the paper's objective as written. It often fails."),
    ] = False,
    device: Device = "auto",
) -> None:
    """Find the delimiters and examples in a few-shot prompt."""
    prompt = _read(file)

    from iclprobe.probes.segment import prompts

    with stages() as announce:
        found = prompts.segment(
            prompt,
            lm,
            lsep=unescaped(lsep),
            esep=unescaped(esep),
            objective="literal" if literal else "form",
            device=device,
            on_stage=announce if sys.stderr.isatty() else lambda stage: None,
        )
    if as_json:
        record = {**vars(found), "ranking": found.ranking.to_dict("records")}
        print(json.dumps(record))
    else:
        _show(found)
    for warning in found.warnings:
        say(f"Warning: {warning}", stderr=True)


def unescaped(delimiters: list[str] | None) -> list[str] | None:
    """Shells make it hard to type a newline or a tab."""
    escapes = {"n": "\n", "t": "\t", "\\": "\\"}
    return [re.sub(r"\\([nt\\])", lambda m: escapes[m[1]], one) for one in delimiters or ()] or None


def _read(file: str) -> str:
    from iclprobe.trained_models.base.settings import decode_text, read_text

    if file != "-":
        return read_text(expanded(file), MAX_BYTES)
    if sys.stdin is None:
        raise InputError("standard input is closed; pipe a prompt in, or name a file")
    if sys.stdin.isatty():
        say("Type the prompt, and end it with Ctrl-D.", stderr=True)
    return decode_text(sys.stdin.buffer.read(MAX_BYTES + 1), "standard input", MAX_BYTES)


def _show(found: "Segmentation") -> None:
    say(f"Label delimiter {found.lsep!r}, example delimiter {found.esep!r}")
    ranks = [
        (rank, repr(row.lsep), repr(row.esep), row.examples, f"{row.log_likelihood:.1f}")
        for rank, row in enumerate(found.ranking.head(_SHOWN_PAIRS).itertuples(), 1)
    ]
    show_table(("rank", "lsep", "esep", "examples", "log-likelihood"), ranks)
    if (hidden := len(found.ranking) - _SHOWN_PAIRS) > 0:
        say(f"... and {hidden} more pairs, which --json lists.")
    if found.margin is None:
        say("Margin: no other pair is feasible.")
    else:
        say(f"Margin: {found.margin:.1f} nats over the next pair.")
    if found.instruction:
        say(f"Instruction: {found.instruction}")
    rows = [(n, x, "(none)" if y is None else y) for n, (x, y) in enumerate(found.examples, 1)]
    show_table(("example", "input", "label"), rows)
    say("No open query." if found.query is None else f"Query: {found.query}")
