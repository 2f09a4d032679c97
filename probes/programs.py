"""A program: an algorithm that a model might run, with variables that can be swapped."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError, called
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks import Batch, Task

Variable = Callable[[str, Float[Tensor, "batch example ..."]], Tensor]
"""Names a value. The program goes on with what it returns, which may be partly another prompt's."""
Tokens = Bool[Tensor, "batch pos"]
_CHECKED = 32


@dataclass(frozen=True, eq=False)
class Program:
    """An algorithm for the last prediction, and the tokens at which the query reads its variables.

    `run(batch, variable)` gives one number for each prompt, or NaN where the program says nothing.
    It passes each named value through `variable`. A value has an entry for each example, and
    `held_at` names the token set that holds it. `donors(batch, generator)` gives the prompts from
    which a variable is swapped in; by default they are unrelated ones.

    >>> def mean_label(batch, variable):
    ...     return variable("label", batch.targets)[:, :-1].mean(dim=1)
    >>> mean = Program("mean-label", mean_label, {"label": "labels"}, claim="it averages labels")
    """

    name: str
    run: Callable[[Batch, Variable], Float[Tensor, " batch"]]
    held_at: Mapping[str, str]
    _: KW_ONLY
    claim: str = ""
    """What the model does if it runs this, as a phrase."""
    source: str = ""
    donors: Callable[[Batch, torch.Generator], Batch] | None = None

    def traced(self, batch: Batch) -> tuple[Float[Tensor, " batch"], dict[str, Tensor]]:
        """The prediction, and each variable's value."""
        values: dict[str, Tensor] = {}

        def keep(name: str, value: Tensor) -> Tensor:
            if name in values:
                raise InputError(f"the variable {name!r} is named twice; give each its own name")
            values[name] = value.clone()
            return value

        return self._ran(batch, keep), values

    def change(self, batch: Batch, donor: Batch, tokens: Tokens) -> Float[Tensor, " batch"]:
        """How the prediction moves if whatever `tokens` hold is the donor's.

        It is NaN where they hold only a part of some entry, since the program cannot say.
        """
        theirs, is_split = self.traced(donor)[1], torch.zeros(len(batch), dtype=torch.bool)

        def swap(name: str, value: Tensor) -> Tensor:
            inside, outside = (self._entries(name, value, batch, own) for own in (tokens, ~tokens))
            is_split.logical_or_((inside & outside).flatten(1).any(dim=1))
            return theirs[name].where(inside, value)

        moved = self._ran(batch, swap) - self.traced(batch)[0]
        return moved.where(~is_split, torch.nan)

    def unchanged(self, batch: Batch, donor: Batch, tokens: Tokens) -> list[str]:
        """The variables to which none of these swaps gives another value."""
        own, theirs = (self.traced(prompts)[1] for prompts in (batch, donor))
        return [
            name
            for name, value in own.items()
            if not (self._entries(name, value, batch, tokens) & (value != theirs[name])).any()
        ]

    def donors_for(
        self, task: Task, condition: str, batch: Batch, generator: torch.Generator
    ) -> Batch:
        if not self.donors:
            return task.sample(len(batch), generator, condition)
        donor = called(f"program {self.name!r}", self.donors, batch.copied(), generator)
        if not isinstance(donor, Batch) or donor.values.shape != batch.values.shape:
            raise self.fault("donors must give a Batch of the same shape as the one it is given")
        return donor

    def fault(self, cause: str) -> InputError:
        return InputError(f"program {self.name!r}: {cause}")

    def _ran(self, batch: Batch, variable: Variable) -> Tensor:
        """On a copy, which it may edit. It may give arrays for tensors."""

        def named(name: str, value: Tensor) -> Tensor:
            found = variable(name, torch.as_tensor(value)).clone()
            return found.numpy() if isinstance(value, np.ndarray) else found

        def prediction() -> Tensor:
            return torch.as_tensor(self.run(batch.copied(), named)).double()

        return called(f"program {self.name!r}", prediction)

    def _entries(self, name: str, value: Tensor, batch: Batch, tokens: Tokens) -> Tensor:
        """Whether any of `tokens` holds each example's entry, in a shape that fits `value`."""
        holders, entries = (batch.mask(self.held_at[name]) & tokens).long(), value.shape[1]
        counts = holders.new_zeros(len(batch), entries + 1)
        found = counts.scatter_add_(1, batch.example_of.clamp(max=entries), holders)[:, :-1] > 0
        return found.view(*found.shape, *[1] * (value.ndim - 2))


def check_programs(task: Task, programs: Sequence[Program]) -> None:
    batches = [task.sample(_CHECKED, stream(0), condition) for condition in task.conditions]
    names = set()
    for program in programs:
        if not isinstance(program, Program):
            raise InputError(f"{program!r:.60} is not a Program; give a list of Program objects")
        if not (isinstance(program.name, str) and re.fullmatch(r"\S+", program.name)):
            raise program.fault("its name must be one word; use hyphens")
        if program.name in names:
            raise InputError(f"two programs are called {program.name!r}; rename one")
        names.add(program.name)
        for batch in batches:
            _check_numbering(program, batch, task.readout_positions[-1])
        _check_shapes(program, batches[0], max(int(own.example_of.max()) for own in batches) + 1)
        _check_behaviour(program, batches)
        program.donors_for(task, task.conditions[0], batches[0], stream(1))


def _check_numbering(program: Program, batch: Batch, query: int) -> None:
    """Otherwise an entry would be swapped with another example's tokens."""
    examples = batch.example_of
    if examples.min() != 0 or not examples[:, query].equal(examples.amax(dim=1)):
        raise program.fault(
            "the task's example_of must count from 0, and be highest at the last prediction"
        )


def _check_shapes(program: Program, batch: Batch, most_examples: int) -> None:
    prediction, values = program.traced(batch)
    if prediction.shape != (len(batch),):
        raise program.fault(
            f"run must give one number a prompt, got shape {tuple(prediction.shape)}"
        )
    if not isinstance(program.held_at, Mapping):
        raise program.fault("held_at must be a dict, from each variable's name to a token set")
    if not values or values.keys() != program.held_at.keys():
        raise program.fault(
            f"run names the variables {sorted(values)}, and held_at {sorted(program.held_at)}; "
            "they must be the same, and at least one"
        )
    examples = int(batch.example_of.max()) + 1
    counts = examples, examples - 1, most_examples, most_examples - 1
    for name, value in values.items():
        if value.shape[:2] not in [(len(batch), count) for count in counts]:
            raise program.fault(
                f"the variable {name!r} has shape {tuple(value.shape)}; it needs an entry for each "
                f"prompt and example, so ({len(batch)}, {examples}, ...), or one example fewer"
            )
        holders = called(f"program {program.name!r}", batch.mask, program.held_at[name])
        if not (holders & (batch.example_of < examples - 1)).any():
            raise program.fault(f"{name!r} is held at no token of the context; name a set there")


def _check_behaviour(program: Program, batches: Sequence[Batch]) -> None:
    first, again = (torch.cat([program.traced(own)[0] for own in batches]) for _ in range(2))
    if not torch.allclose(first, again, equal_nan=True):
        raise program.fault("two runs on the same prompts differ; take out what is random")
    if first.isnan().all():
        raise program.fault("run gives NaN for every prompt")
    swaps = ((own, own.rolled(), torch.ones_like(own.example_of).bool()) for own in batches)
    if not any(program.change(*swap).nan_to_num().any() for swap in swaps):
        raise program.fault("no variable changes the prediction; use what `variable` returns")
