"""Exact interventions that recompute only what they can reach and the last prediction can see."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.network.forward import (
    COMPONENTS,
    Cache,
    Edit,
    Key,
    Layer,
    keys_of,
    order_of,
)
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch

from .native import accelerator
from .run import Intervention, Run, edits_of
from .threads import spread
from .wide import cheapest, past_of

# Plans run together up to this working memory: enough to hide Python, and still in the cache.
_STACK_BYTES = 4 * 2**20
_SEEN_LATER = ("resid", "k", "v")
"""A change in these reaches other positions within its own layer."""


@dataclass(frozen=True)
class _Plan:
    """One intervention's edits, and where their consequences begin."""

    column: int
    edits: dict[Key, Edit]
    first: Key
    """The first activation that differs."""
    rows: slice
    """The positions at which that layer's output can differ."""
    start: int
    """The first position that can differ in any layer."""
    plain: int
    """The layer from which the model runs unedited, once the stream that enters it is known."""


class FastRun(Run):
    """The same results as `HookedRun`, from the one forward pass."""

    @torch.no_grad()
    def __init__(self, model: Model, batch: Batch, prompts: slice = slice(None)) -> None:
        super().__init__(model, batch, prompts)
        self.depth = model.shape.n_layers
        keys = [*keys_of(model.shape), (self.depth, "resid")]
        self.native = accelerator(model) if self.batch.padding is None else None
        self.cache = (self.native or self.network).read(model.encode(self.batch), keys)
        readout = model.task.readout_positions[-1]
        self.readout = slice(readout, readout + 1)
        # The last prediction depends on no position from here on.
        self.stop = readout + 1 if model.shape.causal else model.task.length
        self._reader = model.reader(self.batch)
        self.prediction = self.predicted(self.cache[self.depth, "resid"][:, self.readout])

    def activation(self, key: Key) -> Tensor:
        return self.cache[key]

    def predicted(self, final: Float[Tensor, "*batch 1 model"]) -> Float[Tensor, " *batch"]:
        return self._reader(final)[..., 0]

    @torch.no_grad()
    def under(self, interventions: Sequence[Intervention]) -> Float[Tensor, "batch intervention"]:
        predictions = self.prediction[:, None].repeat(1, len(interventions))
        plans = filter(None, map(self._plan, range(len(interventions)), interventions))
        past = self.cache if self.native else past_of(self.model, self.cache)

        @torch.inference_mode()
        def finish(stack: Sequence[_Plan]) -> None:
            first = stack[0]
            if self.native:
                layers, resid = range(first.plain, self.depth), self._edited(first)
                final = self.native.run(
                    resid, layers=layers, start=first.start, rows=self.readout, past=past
                )
            else:
                final = self._stacked(stack, past)
            found = self.predicted(final).view(len(stack), -1)
            predictions[:, [plan.column for plan in stack]] = found.T

        # Planning holds the interpreter and the native layers do not, so they overlap well.
        stacks = ([plan] for plan in plans) if self.native else self._stacks(list(plans))
        spread(finish, stacks, self.model.device)
        return predictions

    def _plan(self, column: int, intervention: Intervention) -> _Plan | None:
        """None if it changes nothing that the last prediction can see."""
        changes, causal = list(intervention(self)), self.model.shape.causal
        reach: dict[Key, list[int]] = defaultdict(list)
        for change in changes:
            layer, name = change.key
            at_the_end = layer + (name not in _SEEN_LATER) >= self.depth
            seen = range(self.stop)[self.readout if at_the_end else slice(None)]
            if positions := [position for position in change.positions if position in seen]:
                reach[change.key] += positions
        if not reach:
            return None
        first = min(reach, key=order_of)
        start = min(map(min, reach.values())) if causal else 0
        own = {name: positions for (layer, name), positions in reach.items() if layer == first[0]}
        low, high = min(chain(*own.values())), max(chain(*own.values()))
        rows = slice(start, self.stop) if own.keys() & _SEEN_LATER else slice(low, high + 1)
        # A later edit is kept even if it changes nothing now: it may undo what an earlier one does.
        edits = edits_of(change for change in changes if change.key[0] >= first[0])
        plain = max(layer + (name != "resid") for layer, name in edits)
        return _Plan(column, edits, first, rows, start, plain)

    def _edited(self, plan: _Plan) -> Float[Tensor, "batch pos model"]:
        """The stream that enters the plan's first plain layer: past the last, at the readout."""
        (layer, name), edits, span = plan.first, plan.edits, slice(plan.start, self.stop)
        span = self.readout if layer == self.depth else span
        resid = self.cache[layer, "resid"][:, span]
        if name != "resid" and layer + 1 < self.depth:
            # The layer's other rows are intact, so only these are redone.
            own = {key: edits.pop(key) for key in list(edits) if key[0] == layer}
            redone = self._layers(resid, own, plan, range(layer, layer + 1), plan.rows)
            layer += 1
            resid = self.cache[layer, "resid"][:, span].clone()
            resid[:, plan.rows.start - span.start : plan.rows.stop - span.start] = redone
        rows = self.readout if plan.plain == self.depth else span
        resid = self._layers(resid, edits, plan, range(layer, plan.plain), rows)
        edits.clear()  # They may hold on to tensors.
        return resid

    def _layers(
        self, resid: Tensor, edits: dict[Key, Edit], plan: _Plan, layers: range, rows: slice
    ) -> Tensor:
        """Up to the first activation that differs, the unpatched run's are used."""
        layer, name = plan.first
        keys = [(layer, own) for own, order in COMPONENTS.items() if order <= COMPONENTS[name]]
        known = {key: self.cache[key] for key in keys}
        start = plan.start if layer < self.depth else self.readout.start
        return (self.native or self.network).run(
            resid, edits, layers=layers, start=start, rows=rows, past=self.cache, known=known
        )

    def _stacks(self, plans: list[_Plan]) -> Iterator[list[_Plan]]:
        """Plans that start at the same position, in order of layer, as many as fit at once."""
        shape = self.model.shape
        per_row = 4 * shape.d_model + shape.mlp_width + 2 * shape.n_heads * self.stop
        # A layer's weights that are past the cache anyway are better read once for many plans.
        room = max(_STACK_BYTES, 4 * shape.parameters // shape.n_layers)
        ordered = sorted(plans, key=lambda plan: (plan.plain == self.depth, plan.start, plan.plain))
        for (_, start), group in groupby(ordered, lambda p: (p.plain == self.depth, p.start)):
            floats = (self.stop - start) * per_row + 2 * self.stop * shape.n_heads * shape.d_head
            size = max(1, room // (len(self.batch) * floats * self.model.dtype.itemsize))
            alike = list(group)
            yield from (alike[at : at + size] for at in range(0, len(alike), size))

    def _stacked(self, stack: Sequence[_Plan], past: Cache) -> Float[Tensor, "plan batch 1 model"]:
        """The final streams. Each plan joins the others at its first plain layer."""

        def join(streams: list[Tensor], resid: Tensor, at: Layer) -> Tensor:
            return torch.cat([resid, torch.stack(streams)])

        (first, streams), *later = (
            (layer, [self._edited(plan) for plan in plans])
            for layer, plans in groupby(stack, lambda plan: plan.plain)
        )
        joins = {(layer, "resid"): partial(join, own) for layer, own in later}
        layers, start = range(first, self.depth), stack[0].start
        network = self.once(cheapest, lambda: cheapest(self.model).padded(self.batch.padding))
        run = partial(network.run, start=start, rows=self.readout, past=past)
        stacked = streams[0][None] if len(streams) == 1 else torch.stack(streams)
        return run(stacked, joins, layers=layers)
