"""The trainable state of a run, and one step of it. Nothing here looks at attention."""

from collections.abc import Iterable
from math import inf, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.devices import products
from ..base.errors import InputError
from ..base.seeds import normal, stream, uniform
from ..network.architecture import Architecture
from ..network.forward import Network
from ..tasks import Batch
from .batches import Batches, DeviceBatches
from .recipe import Initialisation, Recipe
from .replay import Replay
from .soap import Soap

_POSITIONS = "pos_embed.W_pos"
_ENCODED_AT_ONCE = 2**22


def initial_weights(
    shape: Architecture, generator: torch.Generator, scheme: Initialisation = "torch"
) -> dict[str, Tensor]:
    """Uniform within 1 / sqrt(n), where n is a matrix's fan-in.

    Under `torch`, a bias has its matrix's n, as in `Linear`, and positions are small and normal.
    Under `uniform`, n is a bias's own size, and the length of the table of positions.
    """
    fan_in = {"E": shape.d_vocab, "O": shape.n_heads * shape.d_head, "out": shape.mlp_width}
    fan_in |= {"U": shape.d_readout or shape.d_model, "pos": shape.n_ctx}
    weights = {}
    for name, size in shape.shapes().items():
        if name.endswith((".w", ".b")):
            weights[name] = torch.full(size, float(name.endswith(".w")), dtype=torch.float32)
        elif name == _POSITIONS and scheme == "torch":
            weights[name] = 0.02 * normal(generator, *size)
        else:
            n = fan_in.get(name.rpartition("_")[2], shape.d_model)
            n = prod(size) if scheme == "uniform" and "W_" not in name else n
            weights[name] = n**-0.5 * (2 * uniform(generator, *size) - 1)
    return weights


class Learner:
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device, self.step = recipe, device, 0
        schedule, generator = recipe.training, stream(recipe.seed, "weights")
        weights = initial_weights(recipe.model, generator, schedule.initialisation)
        is_factored = schedule.factored_positions and _POSITIONS in weights
        factors = _position_factors(recipe) if is_factored else {}
        for name, factor in factors.items():
            weights[name] = 0.7 * normal(generator, factor.shape[1], recipe.model.d_model)
        self.factors = {name: factor.to(device) for name, factor in factors.items()}
        self.parameters = {name: w.to(device).requires_grad_() for name, w in weights.items()}
        is_drawn_there = device.type == "cuda" and schedule.sampling == "device"
        self.batches = DeviceBatches(recipe, device) if is_drawn_there else Batches(recipe)

        # By name, not by rank: b_Q is 2-D and W_Q is 3-D.
        rotated = [name for name in weights if "W_" in name and schedule.optimizer == "soap"]
        matrices = [self.parameters[name] for name in rotated]
        self.soap = Soap(matrices, schedule.betas, schedule.epsilon) if matrices else None
        self.adam = torch.optim.Adam(
            [value for name, value in self.parameters.items() if name not in rotated],
            torch.zeros((), dtype=torch.float32, device=device),  # A graph would fix a number.
            schedule.betas,
            schedule.epsilon,
            fused=True,
            capturable=device.type == "cuda",
        )
        self.finite_steps = torch.zeros((), dtype=torch.int64, device=device)
        self.read = torch.tensor(recipe.task.readout_positions, device=device)
        self.chunk_size = recipe.chunk_size(on_cpu=device.type == "cpu")
        # A task's own loss may use the CPU, which no graph can.
        is_whole = schedule.batch_size <= self.chunk_size
        is_recorded = device.type == "cuda" and recipe.task.has_squared_loss and is_whole
        self.replay = Replay(self.recorded_step, device) if is_recorded else None

    def weights(self) -> dict[str, Tensor]:
        """The parameters, with the position factors summed into an ordinary `W_pos`."""
        weights = dict(self.parameters)
        for name, factor in self.factors.items():
            weights[_POSITIONS] = weights[_POSITIONS] + factor @ weights.pop(name)
        return weights

    def network(self) -> Network:
        return Network(self.recipe.model, self.weights(), self.recipe.attention)

    def batch(self) -> Batch:
        return self.batches.at(self.step)

    def advance(self, loss: Tensor | None = None) -> None:
        """Take one step, down the task's loss unless another is given."""
        rate = self.recipe.training.rate(self.step)
        self.adam.param_groups[0]["lr"].fill_(rate)
        with products(self.recipe.training.precision):
            if loss is None:
                self._learn(self.batch())
            else:
                self._descend([loss])
        # Asking a GPU waits for it, but SOAP cannot set up its bases from NaN.
        if self.device.type == "cpu" or not self.step:
            self.require_finite(self.step + 1)
        if self.soap:
            self.soap.param_groups[0]["lr"] = rate
            self.soap.step()
        self.step += 1

    def _learn(self, batch: Batch) -> None:
        if self.replay:
            self.replay(self._features(batch), batch.targets.float())
        else:
            chunks = batch.chunks(self.chunk_size)
            self._descend(self._loss(chunk) * (len(chunk) / len(batch)) for chunk in chunks)

    def _features(self, batch: Batch) -> Tensor:
        """In parts, since a code is worked out in several copies, in float64."""
        task, encode = self.recipe.task, self.recipe.encoding.encode
        size = max(1, _ENCODED_AT_ONCE // (task.length * self.recipe.model.d_vocab))
        if len(batch) <= size:
            return encode(task, batch).float()
        shape = len(batch), task.length, self.recipe.model.d_vocab
        features = batch.values.new_empty(shape, dtype=torch.float32)
        for part, rows in zip(batch.chunks(size), features.split(size), strict=True):
            rows.copy_(encode(task, part))
        return features

    def _loss(self, batch: Batch) -> Tensor:
        task = self.recipe.task
        outputs = self.network()(self._features(batch).to(self.device), task.readout_positions)
        return task.training_loss(outputs, batch).mean()

    def recorded_step(self, features: Tensor, targets: Tensor) -> None:
        """What `_learn` does under a squared loss, with nothing taken from the CPU."""
        task, network = self.recipe.task, self.network()
        with self.device:
            outputs = network.unembed(network.run(network.embed(features))[:, self.read])
        self._descend([task.loss(task.readout(outputs), targets).mean()])

    def _descend(self, losses: Iterable[Tensor]) -> None:
        """Down their sum. Each is made only once the one before has freed its activations."""
        for parameter in self.parameters.values():
            parameter.grad = None
        for loss in losses:
            loss.backward()
        limit = self.recipe.training.clip or inf
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), limit, foreach=True)
        self.finite_steps += norm.isfinite()
        self.adam.step()
        if self.soap:
            self.soap.observe()

    def require_finite(self, steps: int) -> None:
        if (finite := int(self.finite_steps)) < steps:
            raise InputError(f"training diverged at step {finite}; lower training.learning_rate")

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.soap, self.adam] if self.soap else [self.adam]

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "parameters": {name: value.detach() for name, value in self.parameters.items()},
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.finite_steps.fill_(self.step)
        for name, parameter in self.parameters.items():
            parameter.copy_(state["parameters"][name])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            # The stored settings may be another device's, so only the moments are taken.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
        if self.soap:
            self.soap.param_groups[0]["step"] = self.step


def _position_factors(recipe: Recipe) -> dict[str, Tensor]:
    """Each position's example and its slot in the example, one-hot."""
    example = recipe.task.sample(1, stream(0, "layout")).example_of[0]
    slot = (example[:, None] == example).tril(-1).sum(dim=1)
    unused = recipe.model.n_ctx - len(example)
    return {
        f"pos_embed.W_{name}": F.pad(F.one_hot(index).float(), (0, 0, 0, unused))
        for name, index in (("slot", slot), ("example", example))
    }
