"""The one error that a user's mistake raises."""

import traceback
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """A mistake in what the user gave. The message is one line with the cause and the remedy."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest known one, or else all of them."""
    choices = list(known)
    unprefixed = [choice for choice in choices if choice.endswith(f":{name}")]
    if nearest := unprefixed or get_close_matches(name, choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(choices)}" if choices else "there are none to choose from"


def require_known(kind: str, name: str, known: Iterable[str]) -> None:
    choices = list(known)
    if name not in choices:
        raise InputError(f"unknown {kind} {name!r}; {suggest(name, choices)}")


def require_count(name: str, value: int, least: int, most: int | None = None) -> None:
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_whole or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise InputError(f"{name} is {value!r}; give a whole number {bounds}")


def describe_exception(error: BaseException) -> str:
    """In one line, what a user's own code raised, and where in it. Call it where that is caught."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    where = (
        f"{own[-1].name} ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else "it"
    )
    return f"{where} raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())[:500]
    return text if isinstance(error, InputError) else f"{type(error).__name__}: {text}"


def called(what: str, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Call a user's own function. Whatever it raises becomes one line, which starts with `what`."""
    try:
        return function(*arguments, **named)
    except Exception as error:
        raise InputError(f"{what}: {describe_exception(error)}") from None
