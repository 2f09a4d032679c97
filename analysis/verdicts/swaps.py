"""Pairs of prompts on which programs disagree, and what a model does on reading each swap."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.circuits.engine import changes_under
from iclprobe.circuits.engine.interventions import SeenFrom
from iclprobe.probes.programs import Program
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks import Batch, Task

_SWAPPED = "swapped"
_TOKENS_A_ROUND, _ROUNDS = 2**16, 32
_ROUNDING = 1e-6
_DISAGREES = 0.9
"""A rival disagrees if it misses a program's change by this share of it."""


@dataclass(frozen=True)
class Swaps:
    """In each pair, the query reads some tokens of one context example from the donor."""

    base: Batch
    donor: Batch
    predicted: Float[Tensor, "batch program"]
    """How each program's last prediction moves."""

    @classmethod
    def draw(
        cls,
        task: Task,
        condition: str,
        programs: Sequence[Program],
        pairs: int,
        generator: torch.Generator,
    ) -> Self:
        """Up to `pairs` for each program, on which it moves and a rival disagrees.

        They are shared evenly among its rivals. The model has no say in the choice.
        """
        found = []
        for index, program in enumerate(programs):
            wanted = torch.tensor(-(-pairs // max(1, len(programs) - 1)))
            for _ in range(_ROUNDS):
                pool = cls._pool(task, condition, program, programs, generator)
                telling = pool._disagreements(index)
                taken = telling & (telling.cumsum(dim=0) <= wanted)
                found.append(pool[taken.any(dim=1)])
                wanted = wanted - taken.sum(dim=0)
                if not taken.any() or not wanted.any():
                    break
        base, donor = (_joined([getattr(own, side) for own in found]) for side in ("base", "donor"))
        return cls(base, donor, torch.cat([own.predicted for own in found]))

    @classmethod
    def _pool(
        cls,
        task: Task,
        condition: str,
        program: Program,
        programs: Sequence[Program],
        generator: torch.Generator,
    ) -> Self:
        """Each pair swaps one of the program's variables, at one example."""
        count = _TOKENS_A_ROUND // task.length
        base = task.sample(count, generator, condition)
        if program.donors:
            donor = program.donors(base, generator)
        else:
            donor = task.sample(count, generator, condition)
        holders = torch.stack([base.mask(name) for name in program.held_at.values()])
        variable = torch.randint(len(holders), (count,), generator=generator)
        example = torch.randint(int(base.example_of.max()), (count, 1), generator=generator)
        tokens = holders[variable, torch.arange(count)] & (base.example_of == example)
        predicted = torch.stack([own.change(base, donor, tokens) for own in programs], dim=1)
        predicted = predicted.where(~(predicted.abs() < _ROUNDING), 0.0)
        return cls(replace(base, masks={**base.masks, _SWAPPED: tokens}), donor, predicted)

    def _disagreements(self, program: int) -> Bool[Tensor, "batch rival"]:
        """Where no rival ever disagrees, any pair on which the program moves will do."""
        own = self.predicted[:, [program]]
        moves = self.predicted.isfinite().all(dim=1, keepdim=True) & (own != 0)
        telling = moves & ((own - self.predicted).abs() >= _DISAGREES * own.abs())
        telling[:, program] = moves[:, 0] & ~telling.any()
        return telling

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, pairs: Tensor) -> Self:
        return type(self)(self.base[pairs], self.donor[pairs], self.predicted[pairs])

    def moved(self, model: Model, windows: Sequence[range]) -> Float[Tensor, "batch window"]:
        """How the model's last prediction moves, if its query sees the donor in each run of layers.

        The context's own tokens keep their states, so nothing is computed again from the swap.
        """
        swaps = [
            SeenFrom([Site("z", layer) for layer in layers], _read_by_query, self.donor)
            for layers in windows
        ]
        return changes_under(model, self.base, swaps)


def _read_by_query(batch: Batch) -> Bool[Tensor, "batch query key"]:
    is_query = batch.example_of == batch.example_of.max()
    return is_query[:, :, None] & batch.mask(_SWAPPED)[:, None]


def _joined(batches: Sequence[Batch]) -> Batch:
    def whole(part: str) -> Tensor:
        return torch.cat([getattr(batch, part) for batch in batches])

    def by_name(part: str) -> dict[str, Tensor]:
        each = [getattr(batch, part) for batch in batches]
        return {name: torch.cat([own[name] for own in each]) for name in each[0]}

    return Batch(
        whole("values"), whole("targets"), whole("example_of"), by_name("masks"), by_name("hidden")
    )
