"""Pairs of prompts on which programs disagree, and what a model does on reading each swap."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.circuits.engine import changes_under
from iclprobe.circuits.engine.interventions import SeenFrom
from iclprobe.probes.programs import Program
from iclprobe.trained_models.base.intervals import RELIABLE_PROMPTS, Estimate, ratio_interval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.hooks import changes_on_seeing
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site
from iclprobe.trained_models.tasks import Batch, Task

_SWAPPED = "swapped"
_TOKENS_A_ROUND, _ROUNDS = 2**16, 32
_ROUNDING = 1e-6
"""A change under this share of the ideal answers' usual size is none."""
_DISAGREES = 0.9
"""A rival disagrees if it misses a program's change by this share of it."""
_UNSELECTED = 4
"""So many times more pairs are taken where they are not chosen, since few of them may move."""
_LARGEST, _CAPPING_ROUNDS = 3, 32
"""A predicted change counts for at most this many times their root mean square."""


@dataclass(frozen=True)
class Swaps:
    """In each pair, the query reads some tokens of one context example from the donor."""

    base: Batch
    donor: Batch
    predicted: Float[Tensor, "batch program"]
    """How each program's last prediction moves, or NaN where it says nothing."""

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
        usual = task.ideal(task.sample(RELIABLE_PROMPTS, stream(0), condition))[:, -1]
        found, rounding = [], _ROUNDING * float(usual.abs().mean())
        for index, program in enumerate(programs):
            wanted = torch.full((len(programs),), -(-pairs // max(1, len(programs) - 1)))
            wanted[index] = _UNSELECTED * pairs
            for _ in range(_ROUNDS):
                pool = cls._pool(task, condition, program, programs, rounding, generator)
                telling = pool._disagreements(index)
                taken = telling & (telling.cumsum(dim=0) <= wanted)
                found.append(pool[taken.any(dim=1)])
                wanted = wanted - taken.sum(dim=0)
                if not (telling.any(dim=0) & (wanted > 0)).any():
                    break
        base, donor = (
            Batch.joined([getattr(own, side) for own in found]) for side in ("base", "donor")
        )
        return cls(base, donor, torch.cat([own.predicted for own in found]))

    @classmethod
    def _pool(
        cls,
        task: Task,
        condition: str,
        program: Program,
        programs: Sequence[Program],
        rounding: float,
        generator: torch.Generator,
    ) -> Self:
        """Each pair swaps one of the program's variables, at one example."""
        count = _TOKENS_A_ROUND // task.length
        base = task.sample(count, generator, condition)
        donor = program.donors_for(task, condition, base, generator)
        holders = torch.stack([base.mask(name) for name in program.held_at.values()])
        variable = torch.randint(len(holders), (count,), generator=generator)
        example = torch.randint(int(base.example_of.max()), (count, 1), generator=generator)
        example %= base.example_of.amax(dim=1, keepdim=True).clamp(min=1)  # Some may have fewer.
        tokens = holders[variable, torch.arange(count)] & (base.example_of == example)
        predicted = torch.stack([own.change(base, donor, tokens) for own in programs], dim=1)
        predicted = predicted.where(~(predicted.abs() < rounding), 0.0)
        return cls(replace(base, masks={**base.masks, _SWAPPED: tokens}), donor, predicted)

    def _disagreements(self, program: int) -> Bool[Tensor, "batch rival"]:
        """Where no rival ever disagrees, the pairs are taken as they come.

        The program then answers for those on which it says that nothing moves, too.
        """
        own = self.predicted[:, [program]]
        moves = own.abs() > 0
        telling = moves & ((own - self.predicted).abs() >= _DISAGREES * own.abs())
        telling[:, program] = own[:, 0].isfinite() & moves.any() & ~telling.any()
        return telling

    @property
    def tokens(self) -> Bool[Tensor, "batch pos"]:
        return self.base.mask(_SWAPPED)

    @cached_property
    def scales(self) -> Float[Tensor, " batch"]:
        """Under 1 for the largest changes, or in a regression five pairs could outweigh all."""
        sizes = self.predicted.nan_to_num(0, 0, 0).abs().amax(dim=1)
        cap = torch.tensor(torch.inf)
        for _ in range(_CAPPING_ROUNDS):  # The mean is itself of the capped sizes.
            cap = _LARGEST * sizes[sizes > 0].minimum(cap).square().mean().sqrt()
        return (cap / sizes).clamp(max=1)

    def fidelity(
        self, moved: Float[Tensor, " batch"], program: int, alpha: float = 0.05
    ) -> Estimate[float]:
        """1 if the model moves as the program does, and 0 if it does not move.

        Pairs on which the program says nothing do not count.
        """
        both = torch.stack([moved, self.predicted[:, program]]) * self.scales
        moved, predicted = both.where(self.predicted[:, program].isfinite(), 0.0)
        return ratio_interval(predicted**2 - (moved - predicted) ** 2, predicted**2, alpha).at()

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, pairs: Tensor) -> Self:
        return type(self)(self.base[pairs], self.donor[pairs], self.predicted[pairs])

    def moved(self, model: Model, windows: Sequence[range]) -> Float[Tensor, "batch window"]:
        """How the model's last prediction moves, if its query sees the donor in each run of layers.

        No other token sees the donor, so nothing in the context is computed again from it.
        """
        if not model.is_fused:
            under_hooks = partial(self._under_hooks, model, windows)
            return model.in_chunks(len(self), under_hooks, model.chunk_size)
        swaps = [
            SeenFrom([Site("z", layer) for layer in layers], _read_by_query, self.donor)
            for layers in windows
        ]
        return changes_under(model, self.base, swaps)

    def _under_hooks(self, model: Model, windows: Sequence[range], pairs: slice) -> Tensor:
        base, donor, keys = self.base[pairs], self.donor[pairs], self.tokens[pairs]
        moved = {
            layers: changes_on_seeing(model, base, donor, layers, in_query(base), keys)[:, -1]
            for layers in set(windows)
        }
        return torch.stack([moved[layers] for layers in windows], dim=1)


def in_query(batch: Batch) -> Bool[Tensor, "batch pos"]:
    return batch.example_of == batch.example_of.amax(dim=1, keepdim=True)


def _read_by_query(batch: Batch) -> Bool[Tensor, "batch query key"]:
    return in_query(batch)[:, :, None] & batch.mask(_SWAPPED)[:, None]
