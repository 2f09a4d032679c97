"""`replicate`: run named experiments, and gather their claims."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd

from iclprobe.trained_models.base.errors import InputError, require_known

from . import EXPERIMENTS, MODULES, NEED_A_LANGUAGE_MODEL, NEED_TRAINING
from .experiment import Setup, Writeup

_COLUMNS = ["experiment", "claim", "measured", "low", "high", "held", "source", "measure"]


@dataclass(frozen=True)
class Replication:
    setup: Setup
    writeups: Mapping[str, Writeup]

    @property
    def claims(self) -> pd.DataFrame:
        """`held` is True, False, or missing where the interval does not decide."""
        rows = [
            {"experiment": name, **asdict(claim)}
            for name, writeup in self.writeups.items()
            for claim in writeup.claims
        ]
        return pd.DataFrame(rows, columns=_COLUMNS).astype({"held": "boolean"})

    def write(self, folder: str | Path, overwrite: bool = False) -> Path:
        """Write the report, its tables and its figures. Returns the page's path."""
        from ..report.page import write_report
        from .replication_page import replication_page

        return write_report(lambda: replication_page(self), folder, overwrite)


def chosen(names: Sequence[str], setup: Setup) -> list[str]:
    """The experiments named, each once. If none is: all that can use the user's own material."""
    for name in names:
        require_known("experiment", name, EXPERIMENTS)
    takers: dict[str, Sequence[str]] = {
        own: NEED_A_LANGUAGE_MODEL if own == "lm" else ("delimiters",) for own in setup.own
    }
    able = [name for name in EXPERIMENTS if all(name in some for some in takers.values())]
    names = list(dict.fromkeys(names or able))
    if setup.retrain is not None:
        takers["retrain"] = (*NEED_TRAINING, *NEED_A_LANGUAGE_MODEL)
    for option, some in takers.items():
        if not set(names) & set(some):
            raise InputError(f"--{option} is for {', '.join(some)}; name one, or drop it")
    return names


def replicate(names: Sequence[str] = (), setup: Setup | None = None) -> Replication:
    setup, writeups = setup or Setup(), {}
    for name in chosen(names, setup):
        setup.announce(f"Running {name}")
        module = importlib.import_module(f"iclprobe.analysis.papers.{MODULES[name]}")
        writeups[name] = module.run(setup)
    return Replication(setup, writeups)
