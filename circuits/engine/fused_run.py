"""Exact patching that recomputes only what a patch can reach and the last prediction can see."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.network.hooks import Key
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.tasks import Batch

from ..arguments import Group
from .hooked_run import Source, site_masks
from .kernels import Edits, kernels
from .native import NativeLayers, in_lanes, native_layers
from .threads import spread

# Groups run together up to this working memory: enough to hide Python, and still in the cache.
_STACK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class _Patch:
    """New values for one activation, at the run of positions from `start` that `where` spans."""

    start: int
    where: Tensor
    values: Tensor

    @property
    def stop(self) -> int:
        return self.start + self.values.shape[-2]

    def first_change(self, activation: Tensor, seen: range) -> int | None:
        """The first position in `seen` at which it would alter `activation`."""
        old = activation[..., self.start : self.stop, :]
        differs = ((self.values != old) & self.where).movedim(-2, 0).flatten(1).any(dim=1)
        changed = (self.start + index for index, flag in enumerate(differs.tolist()) if flag)
        return next((position for position in changed if position in seen), None)

    def write(self, activation: Tensor, start: int) -> None:
        """Apply it in place to `activation`, whose rows are the positions from `start`."""
        low, high = max(start, self.start), min(start + activation.shape[-2], self.stop)
        if low < high:
            target = activation[..., low - start : high - start, :]
            rows = slice(low - self.start, high - self.start)
            values = self.values[..., rows, : target.shape[-1]]
            target.copy_(torch.where(self.where[..., rows, :], values, target))


@dataclass(frozen=True)
class _Plan:
    """One group's patches, and where their consequences begin."""

    column: int
    patches: dict[Key, _Patch]
    start: int
    """The first position that can differ in any layer."""
    layer: int
    """The first layer whose input differs."""
    redo: slice | None
    """The positions at which the layer before it is patched, if it is."""

    @property
    def is_applied_on_entry(self) -> bool:
        """Whether the layers run unedited once the stream that enters them is patched."""
        return all(key[0] < self.layer or key == (self.layer, "resid") for key in self.patches)


class FusedRun:
    """The same interface and results as `HookedRun`."""

    @torch.no_grad()
    def __init__(self, model: Model, batch: Batch) -> None:
        self.model, self.batch, self.kernels = model, batch, kernels(model)
        self.readout, self.last = model.task.readout_positions[-1], model.shape.n_layers - 1
        self.cache: dict[Key, Tensor] = {}
        resid = model.network.embed(model.encode(batch))
        self.mask = model.network.mask(resid.shape[1])
        # The last prediction depends on no position from here on.
        self.stop = self.readout + 1 if model.shape.causal else resid.shape[1]
        for layer, kernel in enumerate(self.kernels):
            normed = kernel.norm(self._keep((layer, "resid"), resid))
            memory = self._keep((layer, "memory"), kernel.memory(normed))
            pattern = kernel.pattern(normed, memory, self.mask)
            edits = {name: partial(self._keep, (layer, name)) for name in ("pattern", "z", "mlp")}
            kernel.finish(resid := resid.clone(), pattern, memory, edits)
        self.prediction = self._read(resid[:, self.readout])

    def activation(self, key: Key) -> Tensor:
        return self.cache[key]

    @torch.no_grad()
    def patched(self, groups: Sequence[Group], source: Source) -> Float[Tensor, "batch group"]:
        native, device = native_layers(self.model), self.model.device
        predictions = self.prediction[:, None].repeat(1, len(groups))

        # Planning holds the interpreter and the native layers do not, so they overlap well.
        @torch.inference_mode()
        def finish_or_defer(column: int) -> _Plan | None:
            plan = self._plan(column, groups[column], source)
            if not (native and plan and plan.is_applied_on_entry):
                return plan
            predictions[:, column] = self._run_native(native, plan)
            return None

        deferred = spread(finish_or_defer, range(len(groups)), device)
        stacks = list(self._stacks([plan for plan in deferred if plan]))
        for stack, found in zip(stacks, spread(self._run, stacks, device), strict=True):
            predictions[:, [plan.column for plan in stack]] = found.view(len(stack), -1).T
        return predictions

    def _plan(self, column: int, group: Group, source: Source) -> _Plan | None:
        """None if the group changes nothing that the last prediction can see."""
        patches, changes = {}, {}
        for key, where in site_masks(group, self.model, self.batch).items():
            if span := where.flatten(0, -3).any(dim=0).nonzero()[:, 0].tolist():
                rows, values = slice(span[0], span[-1] + 1), source(key).expand_as(self.cache[key])
                # Kept even if it changes nothing now: it may undo what an earlier patch does.
                patches[key] = _Patch(span[0], where[..., rows, :], values[..., rows, :])
                late = key[0] == self.last and key[1] != "resid"
                seen = range(self.readout, self.readout + 1) if late else range(self.stop)
                if (position := patches[key].first_change(self.cache[key], seen)) is not None:
                    changes[key] = position
        if not changes:
            return None
        layer, start = min(changes)[0], min(changes.values()) if self.model.shape.causal else 0
        if (layer, "resid") in changes or layer == self.last:
            return _Plan(column, patches, start, layer, None)
        own = [key for key in changes if key[0] == layer]
        low, high = min(changes[key] for key in own), max(patches[key].stop for key in own)
        return _Plan(column, patches, start, layer + 1, slice(low, min(high, self.stop)))

    def _stacks(self, plans: list[_Plan]) -> Iterator[list[_Plan]]:
        """Plans that start at the same position, in order of layer, as many as fit at once."""
        shape, by_start = self.model.shape, defaultdict(list)
        for plan in sorted(plans, key=lambda plan: plan.layer):
            by_start[plan.start].append(plan)
        per_row = 4 * shape.d_model + shape.mlp_width + 2 * shape.n_heads * self.stop
        # A layer's weights that are past the cache anyway are better read once for many groups.
        room = max(_STACK_BYTES, 4 * shape.parameters // shape.n_layers)
        for start, alike in by_start.items():
            floats = (self.stop - start) * per_row + self.stop * self.cache[0, "memory"].shape[-1]
            size = max(1, room // (len(self.batch) * floats * self.model.dtype.itemsize))
            yield from (alike[at : at + size] for at in range(0, len(alike), size))

    @torch.inference_mode()
    def _run(self, stack: list[_Plan]) -> Tensor:
        """The last predictions of a stack, end to end. Each plan joins it at its own layer."""
        start, streams = stack[0].start, torch.stack([self._entering(plan) for plan in stack])
        for layer in range(stack[0].layer, self.last + 1):
            plans, kernel = [plan for plan in stack if plan.layer <= layer], self.kernels[layer]
            resid, edits = streams[: len(plans)].flatten(0, 1), _edits(plans, layer, start)
            normed = kernel.norm(edits["resid"](resid) if "resid" in edits else resid)
            earlier = self.cache[layer, "memory"][:, :start].expand(len(plans), -1, -1, -1)
            later = kernel.memory(normed).unflatten(0, (len(plans), -1))
            memory = torch.cat([earlier, later], dim=2).flatten(0, 1)
            if layer == self.last:
                row, start = slice(self.readout - start, self.readout - start + 1), self.readout
                resid, normed = _copy(resid[:, row]), normed[:, row]
                edits = _edits(plans, layer, start)
            mask = self.mask[start : start + resid.shape[1], : self.stop]
            kernel.finish(resid, kernel.pattern(normed, memory, mask), memory, edits)
        return self._read(resid[:, 0])

    @cached_property
    def _memories(self) -> Tensor:
        layers = range(self.last + 1)
        return torch.stack([in_lanes(self.cache[at, "memory"][:, : self.stop]) for at in layers])

    def _run_native(self, native: NativeLayers, plan: _Plan) -> Tensor:
        resid = self._entering(plan)
        if patch := plan.patches.get((plan.layer, "resid")):
            patch.write(resid := resid.clone(), plan.start)
        return self._read(native.finish(resid, plan.layer, self._memories, self.readout))

    def _entering(self, plan: _Plan) -> Float[Tensor, "batch pos model"]:
        """The stream that enters the plan's layer, from its first position on."""
        resid = self.cache[plan.layer, "resid"][:, plan.start : self.stop]
        if (rows := plan.redo) is None:
            return resid
        # The patched layer's input is intact, so its attention and its other rows are too.
        layer, resid = plan.layer - 1, resid.clone()
        redone = _copy(self.cache[layer, "resid"][:, rows])
        kernel, edits = self.kernels[layer], _edits([plan], layer, rows.start)
        if "pattern" in edits:
            pattern = _copy(self.cache[layer, "pattern"][:, :, rows])
            kernel.finish(redone, pattern, self.cache[layer, "memory"], edits)
        else:
            kernel.finish_from_z(redone, _copy(self.cache[layer, "z"][:, :, rows]), edits)
        resid[:, rows.start - plan.start : rows.stop - plan.start] = redone
        return resid

    def _keep(self, key: Key, activation: Tensor) -> Tensor:
        self.cache[key] = activation
        return activation

    def _read(self, resid: Float[Tensor, "batch model"]) -> Float[Tensor, " batch"]:
        return self.model.task.readout(self.model.network.unembed(resid)).cpu().double()


def _edits(plans: list[_Plan], layer: int, start: int) -> Edits:
    """In-place edits of a layer's activations, which hold one batch for each plan."""

    def edit(key: Key, activation: Tensor) -> Tensor:
        for plan, part in zip(plans, activation.chunk(len(plans)), strict=True):
            if key in plan.patches:
                plan.patches[key].write(part, start)
        return activation

    return {key[1]: partial(edit, key) for plan in plans for key in plan.patches if key[0] == layer}


def _copy(rows: Tensor) -> Tensor:
    """Kernels work in place, and `contiguous()` alone could hand them the cache itself."""
    return rows.clone(memory_format=torch.contiguous_format)
