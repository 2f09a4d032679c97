"""Models that do not use their context, so that every role is false of them."""

from dataclasses import replace

import torch

from iclprobe.trained_models.network.declared import Circuit
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval
from iclprobe.trained_models.training.evaluation import PLATEAU, behaviour, share_learned
from iclprobe.trained_models.training.learner import Learner
from iclprobe.trained_models.training.recipe import Recipe

_PLATEAU_STEPS = 150


def untrained(seed: int) -> Model:
    """Random weights, in a shape that `seed` also sets."""
    model = _briefly_trained(seed, 0, layers=2 + seed % 3, heads=1 + seed % 2)
    return replace(model, name=f"untrained,seed={seed}")


def stalled(seed: int) -> Model:
    """Trained only until it predicts about as well as is possible without the context."""
    model = _briefly_trained(seed, _PLATEAU_STEPS, layers=4, heads=1)
    if share_learned(behaviour(model, 1024)).max() >= PLATEAU:
        raise RuntimeError(f"the control for the plateau has left it (seed {seed})")
    return replace(model, name=f"plateau,seed={seed}")


def _briefly_trained(seed: int, steps: int, layers: int, heads: int) -> Model:
    """Under plain Adam with no curriculum, which is slow to leave the plateau."""
    recipe = {
        "seed": seed,
        "task": {"name": SparseRetrieval().name},
        "model": {"n_layers": layers, "n_heads": heads, "d_model": 32},
        "training": {"optimizer": "adam", "learning_rate": 1e-3, "curriculum_steps": 0},
    }
    learner = Learner(Recipe.parse(recipe, "calibration"), torch.device("cpu"))
    for _ in range(steps):
        learner.advance()
    weights = {name: weight.detach() for name, weight in learner.weights().items()}
    return Model(learner.recipe.config().model_copy(update={"circuit": Circuit()}), weights)
