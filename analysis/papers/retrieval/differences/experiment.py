"""Which failures of the paper's claims are our training's: each difference, changed alone."""

from collections.abc import Iterator
from math import nan
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from iclprobe.probes.attention import output_uniformity
from iclprobe.probes.theories.retrieval import tokenised_roles
from iclprobe.probes.theories.retrieval_programs import retrieval_programs
from iclprobe.trained_models.base.intervals import Estimate, student_interval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading.checkpoint import read_checkpoint
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.training.evaluation import LEARNED

from ....loading import load
from ....plugins import NO_PLUGIN
from ....replicate import stored
from ....replicate.experiment import Claim, Exhibit, Setup, Writeup, judged
from ....several_runs import train_all
from ....verdicts.budget import Budget
from ....verdicts.programs import BEST, fidelities
from ....verdicts.rule import THRESHOLDS
from ..measures import RETRIEVAL, Measures
from . import figures
from .arms import SEEDS, STEPS, arms
from .evenness import ROUTES, Evenness

NAME, PROMPTS, _CHOOSING_PROMPTS = "differences", 1024, 256
SHIPPED = Path(__file__).parents[1] / "results" / NAME
INPUTS = ("mixed", "rademacher")
ZOO = ("retrieval-mixed", "retrieval-paper", "retrieval-paper-block")
PROGRAMS = ("running-set", "pooled-matches", "column-wise")


def remake(setup: Setup, folder: Path) -> stored.StoredTables:
    runs = {
        folder / f"{inputs}-{arm.name}-seed{seed}": (inputs, arm, seed)
        for inputs in INPUTS
        for arm in arms(inputs)
        for seed in SEEDS
    }
    train_all(
        {path: arm.recipe(seed) for path, (_, arm, seed) in runs.items()},
        NO_PLUGIN,
        lambda path, line: setup.announce(f"{path.name}: {line}"),
        resume=True,
        overwrite=False,
        device=setup.device,
    )
    models, rows = {}, []
    for path, (inputs, arm, seed) in runs.items():
        setup.announce(f"Measuring {path.name}")
        models[path.name] = model = read_checkpoint(path).to(setup.device)
        rows.append({"inputs": inputs, "arm": arm.name, "seed": seed} | measured(model, setup.seed))
    return stored.results({"runs": pd.DataFrame(rows)}, models, PROMPTS, setup.seed)


def measured(model: Model, seed: int) -> dict[str, Any]:
    """A model's row. Its head is the one with the most lift for `consistent-set`."""
    signs, reals = (Measures(model, kind, PROMPTS, seed) for kind in ("rademacher", "gaussian"))
    choice = Measures(model, "rademacher", _CHOOSING_PROMPTS, seed, "choice")
    layer = int(choice.scores[RETRIEVAL].interval("lift").value.argmax())
    (role,) = (role for role in tokenised_roles(signs.task) if role.name == RETRIEVAL)
    even, real = (Evenness(model, PROMPTS, stream(seed, NAME), real) for real in (False, True))
    programs = fidelities(model, retrieval_programs(model.task), Budget(PROMPTS), seed)
    programs = programs[programs["condition"] == "rademacher"].set_index("program")
    return {
        "rademacher": signs.way_to_bayes().value,
        "gaussian": reals.way_to_bayes().value,
        "layer": layer,
        "lift": signs.score(RETRIEVAL, layer + 1).value,
        "uniformity": signs.score(RETRIEVAL, layer + 1, "uniformity").value,
        "output_uniformity": float(output_uniformity(model, signs.batch, role, 0.05).value),
        "as_it_is": even.way_to_bayes(),
        "made_even": even.way_to_bayes(layer),
        "real_query": real.way_to_bayes(),
        **even.neglected(layer),
        **programs["fidelity"].to_dict(),
        "program": " ".join(programs.index[programs["verdict"].isin(BEST)]) or "none",
    }


def over_seeds(values: pd.Series) -> Estimate:
    return student_interval(values) if len(values) > 1 else Estimate(values.mean(), nan, nan)


def claims(runs: pd.DataFrame) -> Iterator[Claim]:
    """A run that did not learn its own prompts says nothing of either claim."""
    asked = {
        "mixed": ("A head splits uniformly", "Sec. 6", "uniformity", THRESHOLDS.uniform),
        "rademacher": ("Rademacher-trained succeeds on Gaussian", "Fig. 6", "gaussian", LEARNED),
    }
    for inputs, (claim, source, column, least) in asked.items():
        for arm in arms(inputs):
            own = runs[(runs["inputs"] == inputs) & (runs["arm"] == arm.name)]
            values = own.loc[own["has_learned"], column]
            measure = "uniformity" if inputs == "mixed" else "way to Bayes"
            measure += f", in the {len(values)} of {len(own)} seeds that learned"
            found = over_seeds(values)
            if column == "uniformity":  # Student's interval does not know that it is a share.
                found = Estimate(*np.clip(found, 0, 1).tolist())
            yield judged(f"{claim}: {arm.change}", source, measure, found, least=least)


def summary(runs: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Each arm's means over the seeds that learned, and the programs that those follow best."""
    keys = ["inputs", "arm"]
    learned = runs[runs["has_learned"]].groupby(keys, sort=False)
    table = runs.groupby(keys, sort=False).agg(learned=("has_learned", "sum"))
    best = learned["program"].agg(
        lambda names: ", ".join(f"{name} {count}" for name, count in names.value_counts().items())
    )
    return table.join(learned[columns].mean()).join(best).fillna({"program": ""}).reset_index()


def layers_of(model: Model, seed: int) -> pd.DataFrame:
    weights = Evenness(model, PROMPTS, stream(seed, NAME)).by_layer()
    layers = [f"layer {layer}" for layer in range(model.shape.n_layers)]
    return pd.DataFrame(weights.numpy(), index=[*layers, "own token", "output"])


def run(setup: Setup) -> Writeup:
    """Our training against the paper's, a difference at a time. Shipped tables, or --retrain."""
    found = stored.obtain(SHIPPED, setup, remake)
    runs = found.tables["runs"].assign(has_learned=lambda own: own["rademacher"] >= LEARNED)
    models = [load(name, setup.device) for name in ZOO]
    weights = {model.name: layers_of(model, setup.seed) for model in models}
    changes = [
        (inputs, arm.name, arm.change, arm.parent.name if arm.parent else "")
        for inputs in INPUTS
        for arm in arms(inputs)
    ]
    described = pd.DataFrame(changes, columns=["inputs", "arm", "change", "from"])
    labelled = runs.merge(described)
    mixed, signs = (labelled[labelled["inputs"] == inputs] for inputs in INPUTS)
    overview = ["uniformity", "output_uniformity", "gaussian", *PROGRAMS[:2]]
    evens = {"uniformity": "the head", "output_uniformity": "the output"}
    routes = summary(mixed, ["as_it_is", "made_even", *ROUTES])
    return Writeup(
        title="One difference at a time",
        method=(
            f"{len(runs)} small models: {len(SEEDS)} seeds of each arm, trained on mixed prompts "
            "as in Figure 8, or on Rademacher prompts as in Figure 6. The base trains for "
            f"{STEPS:,} steps. A run has learned if it comes {LEARNED} of the way to Bayes on "
            "Rademacher prompts. Its head is the one with the most lift for consistent-set. "
            "Layers and inputs count from 0."
        ),
        remarks=[
            *stored.origin(NAME, setup, found),
            "Every mixed run that learned had a curriculum, and most Rademacher runs had none. So "
            "a difference between the two kinds may be the curriculum's.",
            "The intervals are Student's, over the seeds that learned. No arm has the paper's "
            "800,000 steps, or all of its settings at once.",
        ],
        claims=list(claims(runs)),
        exhibits={
            "by-arm": Exhibit(
                figures.by_arm(
                    {
                        "Uniformity,\ntrained on mixed": (mixed, evens, THRESHOLDS.uniform),
                        "Uniformity,\ntrained on Rademacher": (signs, evens, THRESHOLDS.uniform),
                        "Way to Bayes,\ntrained on Rademacher": (
                            signs,
                            {"gaussian": "Gaussian prompts"},
                            LEARNED,
                        ),
                        "Fidelity,\ntrained on either": (
                            labelled,
                            {name: name for name in PROGRAMS[:2]},
                            THRESHOLDS.faithful,
                        ),
                    }
                ),
                "A mark for each run, hollow if it did not learn. The dashed lines are the "
                "criteria. Values under -1 are drawn at -1.",
            ),
            "arms": Exhibit(
                described.merge(summary(runs, overview)),
                "Means over the seeds that learned. gaussian is the way to Bayes on Gaussian "
                "prompts, and program counts the runs that follow each one best.",
            ),
            "by-layer": Exhibit(
                figures.by_layer(weights),
                "How each consistent input reaches the prediction after one Rademacher example, in "
                "three zoo models. It is negated, and the prediction sees that in one layer alone. "
                "1 is its weight under Bayes. The last input is the prediction's own token.",
            ),
            "neglected": Exhibit(
                routes.drop(columns=["inputs", "program"]),
                "Mixed runs, after one Rademacher example. as_it_is and made_even are the way to "
                "Bayes, before and after the head is made uniform. The rest is about the "
                "consistent input to which the head attends least, in multiples of an even share: "
                "that attention, and the input's weight in the prediction by each route.",
            ),
        },
        tables={
            "runs": runs,
            "by-layer": pd.concat(weights, names=["model", "route"]).reset_index(),
        },
        models=models,
    )
