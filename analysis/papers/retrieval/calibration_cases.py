"""Models whose truth is known, and how the verdicts on one of them compare with that truth."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd
import torch

from iclprobe.circuits.constructions.retrieval.controls import CONTROLS
from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS
from iclprobe.trained_models.network.declared import Circuit
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import parse_heads
from iclprobe.trained_models.training.evaluation import PLATEAU, behaviour, share_learned
from iclprobe.trained_models.training.learner import Learner
from iclprobe.trained_models.training.recipe import Recipe

from ...verdicts.rule import Thresholds
from ...verdicts.trial import RoleVerdicts, Trial

_PLATEAU_STEPS = 400


def _briefly_trained(seed: int, steps: int, layers: int, heads: int) -> Model:
    """A model under plain Adam, which plays no role: it does not use its context."""
    recipe = {
        "seed": seed,
        "task": {"name": "sparse-retrieval"},
        "model": {"n_layers": layers, "n_heads": heads, "d_model": 32},
        "training": {"optimizer": "adam", "learning_rate": 1e-3, "curriculum_steps": 0},
    }
    learner = Learner(Recipe.parse(recipe, "calibration"), torch.device("cpu"))
    for _ in range(steps):
        learner.advance()
    weights = {name: weight.detach() for name, weight in learner.weights().items()}
    return Model(learner.recipe.config().model_copy(update={"circuit": Circuit()}), weights)


def stalled(seed: int) -> Model:
    model = _briefly_trained(seed, _PLATEAU_STEPS, layers=4, heads=1)
    if share_learned(behaviour(model, 1024)).max() >= PLATEAU:
        raise RuntimeError(f"the control for the plateau has left it (seed {seed})")
    return replace(model, name="plateau")


def cases(seed: int) -> Iterator[tuple[str, Model]]:
    """One model of each family."""
    for family, build in CONTROLS.items():
        yield family, build(seed)
    yield "untrained", _briefly_trained(seed, 0, layers=2 + seed % 3, heads=1 + seed % 2)


def marked(model: Model, seed: int, variants: Sequence[Thresholds]) -> list[pd.DataFrame]:
    """Under each set of thresholds, every claim about `model` beside the truth."""
    trial = Trial(model, prompts=RELIABLE_PROMPTS, seed=seed)
    return [_mark(model, judgement) for judgement in trial.judge(variants)]


def _mark(model: Model, judgement: RoleVerdicts) -> pd.DataFrame:
    """Adds `true`, and what each method gets: `found`, and `false` (a wrong claim or head).

    The method `attention` takes every head with enough lift to play the role.
    """
    circuit, rows = model.config.circuit, []
    assert circuit is not None
    for row in judgement.verdicts.to_dict("records"):
        supported = row["verdict"] == "supported"
        if row["measure"] == "effect":
            truth = set(circuit.heads(row["role"], row["queries"]))
            named = {
                "": set(parse_heads(row["heads"])) if supported else set(),
                "attention_": set(parse_heads(row["with_pattern"])),
            }
            row["true"] = bool(truth)
            for method, heads in named.items():
                row[f"{method}found"] = bool(truth) and truth <= heads
                row[f"{method}false"] = bool(heads - truth)
        elif circuit.uniform is not None:
            row["true"] = circuit.uniform
            row["found"] = supported and circuit.uniform
            row["false"] = supported and not circuit.uniform
            # Attention alone is not asked about uniformity, so it can neither miss nor err here.
            row["attention_found"], row["attention_false"] = True, False
        else:
            continue
        rows.append(row)
    return pd.DataFrame(rows)
