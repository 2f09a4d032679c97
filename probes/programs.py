"""A program: an algorithm that a model might run, with variables that can be swapped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError, called
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks import Batch, Task

Variable = Callable[[str, Float[Tensor, "batch example ..."]], Tensor]
"""Names a value. The program goes on with what it returns, which may be partly another prompt's."""
Tokens = Bool[Tensor, "batch pos"]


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
            values[name] = value
            return value.clone()

        return self.run(batch, keep).double(), values

    def change(self, batch: Batch, donor: Batch, tokens: Tokens) -> Float[Tensor, " batch"]:
        """How the prediction moves if whatever `tokens` hold is the donor's.

        It is NaN where they hold only a part of some entry, since the program cannot say.
        """
        theirs, is_split = self.traced(donor)[1], torch.zeros(len(batch), dtype=torch.bool)

        def swap(name: str, value: Tensor) -> Tensor:
            holders = batch.mask(self.held_at[name])
            inside, outside = (_by_example(batch, holders & own) for own in (tokens, ~tokens))
            is_split.logical_or_((inside & outside).any(dim=1))
            inside = inside[:, : value.shape[1]]
            return theirs[name].where(inside.view(*inside.shape, *[1] * (value.ndim - 2)), value)

        moved = self.run(batch, swap).double() - self.traced(batch)[0]
        return moved.where(~is_split, torch.nan)


def _by_example(batch: Batch, tokens: Tokens) -> Bool[Tensor, "batch example"]:
    counts = torch.zeros(len(batch), int(batch.example_of.max()) + 1, dtype=torch.long)
    return counts.scatter_add_(1, batch.example_of, tokens.long()) > 0


def check_programs(task: Task, programs: Sequence[Program]) -> None:
    batch, names = task.sample(8, stream(0), task.conditions[0]), set()
    for program in programs:
        if not isinstance(program, Program):
            raise InputError(f"{program!r:.60} is not a Program; give a list of Program objects")
        if program.name in names:
            raise InputError(f"two programs are called {program.name!r}; rename one")
        names.add(program.name)
        called(f"program {program.name!r}", _check, program, batch)


def _check(program: Program, batch: Batch) -> None:
    prediction, values = program.traced(batch)
    if prediction.shape != (len(batch),):
        raise InputError(f"run must give one number a prompt, got shape {tuple(prediction.shape)}")
    if not values or values.keys() != program.held_at.keys():
        raise InputError(
            f"run names the variables {sorted(values)}, and held_at {sorted(program.held_at)}; "
            "they must be the same, and at least one"
        )
    examples = int(batch.example_of.max()) + 1
    for name, value in values.items():
        if value.shape[:2] not in [(len(batch), count) for count in (examples, examples - 1)]:
            raise InputError(
                f"the variable {name!r} has shape {tuple(value.shape)}; it needs an entry for each "
                f"prompt and example, so ({len(batch)}, {examples}, ...), or one example fewer"
            )
        if not (batch.mask(program.held_at[name]) & (batch.example_of < examples - 1)).any():
            raise InputError(f"{name!r} is held at no token of the context; name a token set there")
    donor = program.donors(batch, stream(1)) if program.donors else batch
    if not isinstance(donor, Batch) or donor.values.shape != batch.values.shape:
        raise InputError("donors must give a Batch of the same shape as the one that it is given")
