"""The trainable state of a run, and one step of it. Nothing here looks at attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.errors import InputError
from ..base.seeds import stream
from ..network.architecture import Architecture
from ..network.encodings import Raw
from ..network.forward import Network
from .recipe import Recipe

_POSITIONS = "pos_embed.W_pos"


def initial_weights(shape: Architecture, generator: torch.Generator) -> dict[str, Tensor]:
    """Torch's default for `Linear`: uniform within 1 / sqrt(fan-in)."""
    fan_in = {"E": shape.d_vocab, "O": shape.n_heads * shape.d_head, "out": shape.mlp_width}
    fan_in["U"] = shape.d_readout or shape.d_model
    weights = {}
    for name, size in shape.shapes().items():
        if name.endswith((".w", ".b")):
            weights[name] = torch.full(size, float(name.endswith(".w")))
        elif name == _POSITIONS:
            weights[name] = 0.02 * torch.randn(size, generator=generator)
        else:
            bound = fan_in.get(name.rpartition("_")[2], shape.d_model) ** -0.5
            weights[name] = bound * (2 * torch.rand(size, generator=generator) - 1)
    return weights


class Learner:
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device, self.step = recipe, device, 0
        generator = stream(recipe.seed, "weights")
        weights = initial_weights(recipe.model, generator)
        is_factored = recipe.training.factored_positions and _POSITIONS in weights
        self.factors = _position_factors(recipe) if is_factored else {}
        for name, factor in self.factors.items():
            weights[name] = 0.7 * torch.randn(
                factor.shape[1], recipe.model.d_model, generator=generator
            )
        self.parameters = {name: w.to(device).requires_grad_() for name, w in weights.items()}
        self.optimizers = _optimizers(recipe, self.parameters)
        self.training_set = recipe.training_set()

    def weights(self) -> dict[str, Tensor]:
        """The parameters, with the position factors summed into an ordinary `W_pos`."""
        weights = dict(self.parameters)
        for name, factor in self.factors.items():
            weights[_POSITIONS] = weights[_POSITIONS] + factor.to(self.device) @ weights.pop(name)
        return weights

    def advance(self) -> None:
        """Take one step. Its batch depends on the seed and step alone, so resuming is exact."""
        task, schedule = self.recipe.task, self.recipe.training
        generator = stream(self.recipe.seed, "batch", self.step)
        if self.training_set is not None:
            drawn = torch.randint(schedule.prompts, (schedule.batch_size,), generator=generator)
            batch = self.training_set[drawn]
        elif schedule.curriculum_steps:
            stage = self.step // schedule.curriculum_steps
            batch = task.sample_stage(schedule.batch_size, generator, stage)
        else:
            batch = task.sample(schedule.batch_size, generator)

        network = Network(self.recipe.model, self.weights(), self.recipe.attention)
        features = Raw().encode(task, batch).to(self.device, torch.float32)
        outputs = network(features, task.readout_positions)
        task.training_loss(outputs, batch).mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), schedule.clip, foreach=True)
        if not norm.isfinite():
            raise InputError(f"training diverged at step {self.step}; lower training.learning_rate")
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = schedule.rate(self.step)
            optimizer.step()
            optimizer.zero_grad()
        self.step += 1

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "parameters": {name: value.detach() for name, value in self.parameters.items()},
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        for name, parameter in self.parameters.items():
            parameter.copy_(state["parameters"][name])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def _position_factors(recipe: Recipe) -> dict[str, Tensor]:
    """Each position's example and its slot in the example, one-hot."""
    example = recipe.task.sample(1, stream(0, "layout")).example_of[0]
    slot = (example[:, None] == example).tril(-1).sum(dim=1)
    unused = recipe.model.n_ctx - len(example)
    return {
        f"pos_embed.W_{name}": F.pad(F.one_hot(index).float(), (0, 0, 0, unused))
        for name, index in (("slot", slot), ("example", example))
    }


def _optimizers(recipe: Recipe, parameters: dict[str, Tensor]) -> list[torch.optim.Optimizer]:
    if recipe.training.optimizer == "adam":
        return [torch.optim.Adam(parameters.values(), foreach=True)]
    from pytorch_optimizer import SOAP  # Slow to import, and only training needs it.

    # By name, not by rank: b_Q is 2-D and W_Q is 3-D.
    matrices = [value for name, value in parameters.items() if "W_" in name]
    vectors = [value for name, value in parameters.items() if "W_" not in name]
    betas = (0.95, 0.99)
    return [
        SOAP(matrices, betas=betas, weight_decay=0.0, precondition_frequency=10),
        torch.optim.Adam(vectors, betas=betas, foreach=True),
    ]
