"""Numbers and lists as they stand in a sentence."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from iclprobe.trained_models.tasks import TASKS

_MAX_NAMED = 12


def number(value: Any, digits: int = 2) -> str:
    """A dash for a missing value, and never a negative zero."""
    return "–" if pd.isna(value) else f"{value:z.{digits}f}"


def interval(value: Any, low: Any, high: Any, digits: int = 2) -> str:
    if pd.isna(value) or pd.isna(low):
        return number(value, digits)
    return f"{number(value, digits)} [{number(low, digits)}, {number(high, digits)}]"


def digits_for(size: float) -> int:
    """Three decimals, so that 0.797 does not read as meeting 0.8; none on a count of steps."""
    return 0 if size >= 100 else 4 if 1e-4 < size < 1e-2 else 3


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(words: Iterable[str], joint: str = "and") -> str:
    *most, last = words
    return f"{', '.join(most)} {joint} {last}" if most else last


def named(heads: Sequence[str]) -> str:
    if len(heads) <= _MAX_NAMED:
        return listed(heads)
    return f"{len(heads)} heads from {heads[0]} to {heads[-1]}"


def spoken(condition: str) -> str:
    """A condition's name as it stands inside a sentence."""
    is_a_name = any(condition in task.eponyms for task in TASKS.values())
    return condition.capitalize() if is_a_name else condition


def on(conditions: Iterable[str]) -> str:
    return f"on {listed(map(spoken, conditions))} prompts"
