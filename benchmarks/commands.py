"""What the command line costs, each in a process of its own."""

import subprocess
import sysconfig
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import psutil

from iclprobe.trained_models import zoo
from iclprobe.trained_models.loading.checkpoint import read_config
from iclprobe.trained_models.training.recipe import read_recipe

from .measure import Row

PROBE_PROMPTS = 1024
SHORT_STEPS = 300
_SAMPLING_SECONDS = 0.25
"""Reading a fork's memory takes milliseconds, of a core that the command wants."""


def help_text() -> list[Row]:
    cost = median([_iclprobe("--help") for _ in range(3)])
    return [{"benchmark": "help", "case": "--help"} | cost]


def probe(name: str) -> list[Row]:
    def cost(prompts: int) -> Row:
        with TemporaryDirectory() as folder:
            found = _iclprobe("probe", name, "--out", f"{folder}/out", "--prompts", str(prompts))
        return {"benchmark": "probe", "case": f"{prompts} prompts"} | found

    return [median([cost(PROBE_PROMPTS) for _ in range(3)]), cost(10 * PROBE_PROMPTS)]


def language_model() -> list[Row]:
    with TemporaryDirectory() as folder:
        cost = _iclprobe("probe", "openai-community/gpt2", "--task", "induction", "--out", folder)
    return [{"benchmark": "gpt2", "case": "induction"} | cost]


def retrain(name: str, steps: int | None) -> list[Row]:
    """The whole recipe, or its time projected from the first `steps`."""
    total = read_recipe(zoo.recipes()[name]).training.steps
    steps = steps or total
    with TemporaryDirectory() as folder:
        cost = _iclprobe("train", name, "--out", f"{folder}/out", "--steps", str(steps))
        stepping = (read_config(Path(folder, "out")).training or {})["seconds"]
    if steps == total:
        return [{"benchmark": "retrain-full", "case": "measured", "note": f"{total} steps"} | cost]
    cost["seconds"] += stepping * (total / steps - 1)
    note = f"{total} steps from {steps}, without the later evaluations"
    return [{"benchmark": "retrain", "case": "projected", "note": note} | cost]


def process_cost(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Row:
    """A command's time, and the most memory that it and its workers held together."""
    with TemporaryFile("w+") as errors:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, env=environment)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):  # One has just ended.
                peak = max(peak, _memory(process))
            with suppress(psutil.TimeoutExpired):  # A short command is sampled more often.
                process.wait(min(_SAMPLING_SECONDS, (time.perf_counter() - start) / 20))
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{errors.read()}")
    return {"seconds": time.perf_counter() - start, "peak_mb": peak / 2**20}


def _memory(process: psutil.Process) -> int:
    """A fork shares most pages with its parent, so only its own are added."""
    own = (child.memory_full_info().uss for child in process.children(recursive=True))
    return int(process.memory_info().rss + sum(own))


def _iclprobe(*arguments: str) -> Row:
    return process_cost([str(Path(sysconfig.get_path("scripts"), "iclprobe")), *arguments])


def median(costs: Sequence[Row]) -> Row:
    runs = sorted(costs, key=lambda row: row["seconds"])
    times = ", ".join(f"{run['seconds']:.3g}" for run in runs)
    peak = max(run["peak_mb"] for run in runs)
    return runs[len(runs) // 2] | {"peak_mb": peak, "note": f"median of {times}"}
