"""`python -m benchmarks [NAME...]`: races against peers, and what our own commands cost."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd
import torch

from iclprobe import load
from iclprobe.trained_models.base.errors import suggest
from iclprobe.trained_models.network.model import Model

from . import (
    commands,
    edge_sweep,
    language_models,
    node_sweeps,
    release,
    scaling,
    segmenting,
    training,
)
from .measure import Row, race

MODEL = "retrieval-mixed"
ONLY_WHEN_NAMED = (
    *("residual-sweep-move", "head-sweep-move"),
    *("train-release", "retrain-full", "segment", "gpt2"),
)
COST_COLUMNS = ["benchmark", "case", "seconds", "peak_mb", "gflops", "note"]


def benchmarks(model: Model, prompts: int) -> dict[str, Callable[[], list[Row]]]:
    def nodes(name: str, *options: str) -> dict[str, Callable[[], list[Row]]]:
        return {name: lambda: race(name, node_sweeps.contenders(model, prompts, *options))}

    def heads(family: str, source: str) -> dict[str, Callable[[], list[Row]]]:
        name = f"{family}-head-sweep"
        return {name: lambda: language_models.head_sweep(name, source, device=str(model.device))}

    return {
        **nodes("residual-sweep", "resid"),
        **nodes("head-sweep", "z"),
        # Relabel leaves the first example's inputs alone; move leaves less to skip.
        **nodes("residual-sweep-move", "resid", "move"),
        **nodes("head-sweep-move", "z", "move"),
        "edge-sweep": lambda: race("edge-sweep", edge_sweep.contenders(model, prompts)),
        **heads("gpt2", "openai-community/gpt2"),
        **heads("pythia", "EleutherAI/pythia-70m"),
        "train-steps": lambda: race(
            "train-steps", training.contenders(training.papers_recipe(), model.device)
        ),
        "flops": lambda: scaling.flops(model, prompts),
        "scaling": lambda: scaling.scaling(model, prompts),
        "help": commands.help_text,
        "probe": lambda: commands.probe(MODEL),
        "probe-release": release.probe,
        "train-release": release.train,
        "retrain": lambda: commands.retrain(MODEL, commands.SHORT_STEPS),
        "retrain-full": lambda: commands.retrain(MODEL, None),
        "segment": segmenting.twenty_examples,
        "gpt2": commands.language_model,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all but {', '.join(ONLY_WHEN_NAMED)}")
    parser.add_argument("--prompts", type=int, default=128, help="in each sweep")
    parser.add_argument("--device", default="cpu", help="for the sweeps and train-steps")
    parser.add_argument("--out", type=Path, default=Path("reports/bench"))
    options = parser.parse_args(arguments)
    if options.prompts < 2:
        parser.error(f"--prompts is {options.prompts}; give at least 2")
    known = benchmarks(load(MODEL, options.device), options.prompts)
    for name in options.names:
        if name not in known:
            parser.error(f"unknown benchmark {name!r}; {suggest(name, known)}")

    setting = {"prompts": options.prompts, "threads": torch.get_num_threads()}
    setting["device"] = options.device
    print(f"{MODEL}, torch {torch.__version__}, {setting}", flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    tables: dict[str, list[pd.DataFrame]] = {"speed.csv": [], "costs.csv": []}
    for name in options.names or [name for name in known if name not in ONLY_WHEN_NAMED]:
        table = pd.DataFrame(known[name]())
        print(f"\n{table.to_string(index=False, float_format='{:.4g}'.format)}", flush=True)
        file = "speed.csv" if "peer" in table else "costs.csv"
        tables[file].append(
            table.assign(**setting | dict(table))
            if "peer" in table
            else table.reindex(columns=COST_COLUMNS)
        )
        # After each one, so that a later failure loses nothing.
        pd.concat(tables[file]).to_csv(options.out / file, index=False, float_format="%.4g")
    print(f"\nWrote {', '.join(str(options.out / file) for file in tables if tables[file])}")


if __name__ == "__main__":
    main()
