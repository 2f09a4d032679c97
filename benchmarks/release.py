"""Our commands side by side with those of the first release, which is read from git's history."""

import os
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from iclprobe import load
from iclprobe.trained_models.base.seeds import stream

from .commands import median, process_cost
from .measure import Row

RELEASE = "632ab5a"
MODEL, QUICK_RECIPE = "retrieval-mixed", "retrieval-quick"
_PACKAGES = ("analysis", "circuits", "probes", "trained_models")
_SEEDS, _ROUNDS, _PROMPTS = (0, 1, 2), 3, 8192

Command = Callable[..., Row]


def probe() -> list[Row]:
    """The default report. The two take turns, so that a slow spell falls on both."""

    def cost(command: Command, *options: str) -> Row:
        with TemporaryDirectory() as folder:
            return command("probe", MODEL, "--out", f"{folder}/out", *options)

    with side_by_side() as commands:
        cost(commands[RELEASE], "--prompts", "32")  # Compiles it.
        rounds = [{name: cost(own) for name, own in commands.items()} for _ in range(_ROUNDS)]
    return [
        {"benchmark": "probe-release", "case": name} | median([own[name] for own in rounds])
        for name in commands
    ]


def train() -> list[Row]:
    """The release's recipe in its own code, and our quick one, with what each model learned."""
    rows, recipes = [], {RELEASE: MODEL, "ours": QUICK_RECIPE}
    with side_by_side() as commands:
        for seed, (name, command) in ((s, own) for s in _SEEDS for own in commands.items()):
            with TemporaryDirectory() as folder:
                out = f"{folder}/out"
                cost = command("train", recipes[name], "--seed", str(seed), "--out", out)
                rows.append({"benchmark": "train-release", "case": f"{name}, seed {seed}"} | cost)
                rows[-1]["note"] = f"excess over Bayes: {_excess(out)}"
            print(*rows[-1].values(), flush=True)
    return rows


def _excess(checkpoint: str) -> str:
    model, found = load(checkpoint), []
    for condition in model.task.conditions:
        batch = model.task.sample(_PROMPTS, stream(0, "benchmark", condition), condition)
        excess = (model.predict(batch) - model.task.ideal(batch)).square().mean()
        found.append(f"{condition} {excess:.4f}")
    return ", ".join(found)


@contextmanager
def side_by_side() -> Iterator[dict[str, Command]]:
    """The two command lines, on the same libraries."""
    with TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", RELEASE], cwd=Path(__file__).parents[1]
        )
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        for package in _PACKAGES:
            Path(folder, package).rename(Path(folder, "iclprobe", package))
        yield {RELEASE: partial(_run, {"PYTHONPATH": folder}), "ours": partial(_run, {})}


def _run(environment: dict[str, str], *arguments: str) -> Row:
    command = [sys.executable, "-P", "-m", "iclprobe", *arguments]
    return process_cost(command, os.environ | environment)
