"""Running interventions: one interface, the hook reference, and the fast paths."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.base.errors import require_known
from iclprobe.trained_models.network.forward import Key, keys_of
from iclprobe.trained_models.network.hooks import HOOKS
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch

from .fast import FastRun
from .native import accelerated
from .run import HookedRun, Intervention, Run, Source

Engine = Callable[[Model, Batch, slice], Run]
Ablation = Literal["zero", "mean", "resample"]

_KEPT_PER_PARAMETER, _MAX_KEPT_BYTES = 26, 2_250_000_000
_BRIEFLY_KEPT_BYTES = 96 * 2**20
"""For each batch."""

ABLATIONS = {
    "resample": "what it carries on an unrelated prompt",
    "mean": "its average over unrelated prompts, position by position",
    "zero": "zero",
}
"""What each ablation puts in place of a value."""


def fastest(model: Model, batch: Batch, prompts: slice = slice(None)) -> Run:
    return (FastRun if model.is_fused else HookedRun)(model, batch, prompts)


ENGINES: Mapping[str, Engine] = {"auto": fastest, "fused": FastRun, "hooks": HookedRun}


class Remembering:
    """An engine that keeps the unpatched runs of one batch and of its donors, while they fit.

    A large model's runs take seconds to make again. A small one has no room, and keeps none.
    `sharing` is how many such engines share the room.
    """

    def __init__(self, model: Model, batch: Batch, donors: Sequence[Batch], sharing: int) -> None:
        self.model, self.batch, self.donors = model, batch, donors
        room = min(_KEPT_PER_PARAMETER * model.shape.parameters, _MAX_KEPT_BYTES)
        self.prompts = room // (model.bytes_per_prompt * (1 + len(donors)) * sharing)
        self.briefly = max(self.prompts, _BRIEFLY_KEPT_BYTES // model.bytes_per_prompt)
        self.chunks = accelerated(model).chunks(len(batch))
        self.runs: dict[int, Run] = {}

    @contextmanager
    def with_more_room(self) -> Iterator[None]:
        """For many short steps in a row, where a small model gains too. All is then forgotten."""
        usual, self.prompts = self.prompts, self.briefly
        try:
            yield
        finally:
            self.prompts = usual
            self.runs.clear()

    def __call__(self, model: Model, batch: Batch, prompts: slice) -> Run:
        is_known = any(batch is own for own in (self.batch, *self.donors))
        if not (is_known and prompts.stop <= self.prompts and prompts in self.chunks):
            return fastest(model, batch, prompts)
        if prompts.start not in self.runs:
            self.runs[prompts.start] = fastest(model, self.batch, prompts)
        run = self.runs[prompts.start]
        return run if batch is self.batch else run.donor(batch)

    def predict(self, batch: Batch) -> Float[Tensor, " batch"]:
        """The last prediction. Where no run is kept, a plain pass is quicker than a run."""
        if self.chunks[0].stop > self.prompts:
            return accelerated(self.model).predict(batch)[:, -1]
        return torch.cat([self(self.model, batch, own).prediction for own in self.chunks])


def changes_under(
    model: Model,
    batch: Batch,
    interventions: Sequence[Intervention],
    engine: Engine = fastest,
    size: int | None = None,
    beside: Batch | None = None,
) -> Float[Tensor, "batch intervention"]:
    """How the last prediction moves under each. They share the unpatched runs, `size` at a time.

    With `beside`, one more column has how it moves when those prompts are run instead.
    """

    # A function, so that one chunk's caches are freed before the next one's are made.
    def moved(prompts: slice) -> Tensor:
        run = engine(model, batch, prompts)
        others = [] if beside is None else [run.donor(beside).prediction[:, None]]
        return torch.cat([run.under(interventions), *others], dim=1) - run.prediction[:, None]

    chunked = model if engine is HookedRun else accelerated(model)
    return chunked.in_chunks(len(batch), moved, size)


def ablated(model: Model, reference: Batch, ablation: str, engine: Engine = fastest) -> Source:
    """The source for an ablation. `reference` holds prompts unrelated to those being patched."""
    require_known("ablation", ablation, ABLATIONS)
    if ablation == "resample":
        return reference
    zero = torch.zeros((), dtype=model.dtype, device=model.device)
    if ablation == "zero":
        return lambda key: zero
    sums: dict[Key, Tensor] = dict.fromkeys(keys_of(model.shape, HOOKS), zero)
    exact = torch.promote_types(model.dtype, torch.float32)
    for prompts in accelerated(model).chunks(len(reference)):
        run = engine(model, reference, prompts)
        sums = {key: sums[key] + run.activation(key).sum(dim=0, dtype=exact) for key in sums}
    return {
        key: (total / len(reference)).to(model.dtype) for key, total in sums.items()
    }.__getitem__
