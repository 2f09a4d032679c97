"""Running a circuit alone: every edge but a few is patched.

This is edge patching seen from the other side. Each input starts as the sum of the replacements,
and a kept edge adds a *gap* to it: what its source writes in this run, less its replacement.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.tasks import Batch

from .hooked_run import Source
from .trace import project, trace, written
from .wiring import Wire, Wiring, by_stage


class CircuitRun:
    """One batch's last prediction, and that prediction when only some edges are left intact.

    A stage is computed only if the circuit joins it to the readout, and only if its inputs differ
    from those of the circuit before, so similar circuits are best run one after another.
    """

    @torch.no_grad()
    def __init__(self, wiring: Wiring, batch: Batch, values: Source) -> None:
        self.wiring, self.masks = wiring, wiring.masks(batch)
        model, order = wiring.model, wiring.order
        intact = trace(model, batch)
        self.prediction = intact.prediction
        self.replacements = written(model, values, intact)[:, :, order]
        self.gaps = torch.zeros_like(self.replacements)
        self.gaps[0] = intact.nodes[0, "resid"][:, order] - self.replacements[0]
        self.resid, self.qkv, resid = {}, {}, self.replacements[0]
        *stages, self.last = intact.inputs
        for stage in stages:
            block, self.resid[stage] = model.network.blocks[stage // 2], resid
            if stage % 2 == 0:
                slots = range(3 * model.shape.n_heads)
                self.qkv[stage] = project(block, resid.expand(len(slots), -1, -1, -1), slots)
                resid = resid + block.b_O
            resid = resid + self.replacements[wiring.writers(stage)].sum(dim=0)
        self.resid[self.last] = resid
        self.causal_mask = model.network.mask(len(order))
        self.made_from: dict[int, object] = {}
        self.version = dict.fromkeys([-1, *stages], 0)

    @torch.no_grad()
    def __call__(self, wires: Sequence[Wire]) -> Float[Tensor, " batch"]:
        model, stage_of, arriving = self.wiring.model, self.wiring.stage_of, by_stage(wires)
        joined = {self.last}
        for stage in reversed(self.resid):
            if stage in joined:
                joined |= {stage_of[wire.source] for wire in arriving.get(stage, ())}
        for stage in sorted(joined - {-1, self.last}):
            incoming = arriving.get(stage, [])
            inputs = {(wire, self.version[stage_of[wire.source]]) for wire in incoming}
            if inputs != self.made_from.get(stage):
                output, own = self._outputs(stage, incoming), self.wiring.writers(stage)
                rows = slice(-output.shape[-2], None)
                self.gaps[own, :, rows] = output.sub_(self.replacements[own, :, rows])
                self.made_from[stage] = inputs
                self.version[stage] += 1
        final = self._stream(self.last, arriving.get(self.last, []))
        return model.task.readout(model.network.unembed(final[:, 0]))

    def _stream(self, stage: int, wires: Sequence[Wire]) -> Float[Tensor, "batch rows model"]:
        """What an MLP or the readout reads. After the last attention, only the last row matters."""
        resid = self.resid[stage] if stage <= self.last - 2 else self.resid[stage][:, -1:]
        return (
            self.wiring.junction(wires, self.masks).inputs(resid, self.gaps)[0] if wires else resid
        )

    def _outputs(self, stage: int, wires: Sequence[Wire]) -> Float[Tensor, "own batch rows model"]:
        block = self.wiring.model.network.blocks[stage // 2]
        if stage % 2:
            return block.mlp(self._stream(stage, wires))[None]
        slots = list(self.qkv[stage])
        if wires:
            junction = self.wiring.junction(wires, self.masks)
            fresh = project(block, junction.inputs(self.resid[stage], self.gaps), junction.slots)
            for slot, value in zip(junction.slots, fresh, strict=True):
                slots[slot] = value
        q, k, v = torch.stack(slots, dim=1).chunk(3, dim=1)
        if stage == self.last - 2:
            q = q[:, :, -1:]
        z = block.pattern(q, k, self.causal_mask[-q.shape[2] :]) @ v
        return torch.einsum("bhpk,hkd->hbpd", z, block.W_O)
