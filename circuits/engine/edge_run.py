"""Exact edge patching, which recomputes only what an edge can reach and the prediction can see.

A patched edge adds a *gap* to its target's input: the source's replacement, less what the source
writes in this run. Other readers of the source do not see it.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from iclprobe.trained_models.tasks import Batch

from .hooked_run import Source
from .kernels import kernels
from .trace import project, trace, written
from .wiring import Junction, Wire, Wiring, by_stage


class EdgeRun:
    """One batch's last prediction, and that prediction with some edges patched."""

    @torch.no_grad()
    def __init__(self, wiring: Wiring, batch: Batch, values: Source) -> None:
        self.wiring, self.masks = wiring, wiring.masks(batch)
        model, order = wiring.model, wiring.order
        intact = trace(model, batch)
        self.prediction = intact.prediction
        self.resid = {stage: inputs[0][:, order] for stage, inputs in intact.inputs.items()}
        self.qkv = [qkv[:, :, order] for qkv in intact.qkv]
        self.replacements = written(model, values, intact)[:, :, order]
        own = written(model, intact.nodes.__getitem__, intact)[:, :, order]
        self.gaps = self.replacements - own
        self.differs = self.gaps.ne(0).any(dim=-1).any(dim=1).cpu().numpy()
        self.causal_mask = model.network.mask(len(order))
        self.kernels = kernels(model)
        self.memory = [
            kernel.memory(kernel.norm(self.resid[2 * layer]))
            for layer, kernel in enumerate(self.kernels)
        ]

    @torch.no_grad()
    def __call__(self, wires: Sequence[Wire]) -> Float[Tensor, " batch"]:
        if not (rows := self._rows(wires)):
            return self.prediction
        wiring, model, arriving = self.wiring, self.wiring.model, by_stage(wires)
        junctions = {stage: wiring.junction(own, self.masks) for stage, own in arriving.items()}
        first, last = min(junctions), max(self.resid)
        resid = self.resid[first][:, -(rows if first <= last - 2 else 1) :]
        # A source downstream of a patch no longer writes what it did, so its gap is taken anew.
        stale = {stage for wire in wires if (stage := wiring.stage_of[wire.source]) >= first}
        gaps = self.gaps[:, :, -rows:].clone() if stale else self.gaps
        unpatched = min(max(junctions) // 2 + 1, len(self.kernels))
        for stage in (stage for stage in self.resid if first <= stage < 2 * unpatched):
            block, junction = model.network.blocks[stage // 2], junctions.get(stage)
            if stage % 2:
                output = block.mlp(junction.inputs(resid, gaps)[0] if junction else resid)
            else:
                z = self._attend(stage // 2, resid, junction, gaps, intact=stage == first)
                output = block.attn_out(z)
            kept = slice(-output.shape[1], None)
            if stage in stale:
                own = wiring.writers(stage)
                now = output if stage % 2 else torch.einsum("bhpk,hkd->hbpd", z, block.W_O)
                gaps[own, :, kept] = self.replacements[own, :, kept] - now
            resid = output.add_(resid[:, kept])
        for layer in range(unpatched, len(self.kernels)):
            resid = self._plain_layer(layer, resid.contiguous())
        if last in junctions:
            resid = junctions[last].inputs(resid, gaps)[0]
        return model.task.readout(model.network.unembed(resid[:, 0]))

    def _attend(
        self, layer: int, resid: Tensor, junction: Junction | None, gaps: Tensor, intact: bool
    ) -> Float[Tensor, "batch head pos d_head"]:
        """The heads' outputs at the rows of `resid`, or in the last layer at the readout alone."""
        block, rows = self.wiring.model.network.blocks[layer], resid.shape[1]
        if intact:
            qkv = self.qkv[layer][:, :, -rows:].clone()
        else:
            mixed = F.linear(block.norm1(resid), block.W_QKV, block.b_QKV)
            qkv = mixed.unflatten(-1, (-1, block.shape.d_head)).permute(2, 0, 1, 3)
        if junction:
            qkv[junction.slots] = project(block, junction.inputs(resid, gaps), junction.slots)
        heads = block.shape.n_heads
        q, kv = qkv[:heads], qkv[heads:]
        if rows < len(self.causal_mask):
            kv = torch.cat([self.qkv[layer][heads:, :, :-rows], kv], dim=2)
        if layer == block.shape.n_layers - 1:
            q = q[:, :, -1:]
        k, v = kv.transpose(0, 1).chunk(2, dim=1)
        return block.pattern(q.transpose(0, 1), k, self.causal_mask[-q.shape[2] :]) @ v

    def _plain_layer(self, layer: int, resid: Tensor) -> Float[Tensor, "batch rows model"]:
        """A layer past the last patched edge, in place, on the kernels of node patching."""
        kernel, rows = self.kernels[layer], resid.shape[1]
        normed = kernel.norm(resid)
        memory = torch.cat([self.memory[layer][:, :-rows], kernel.memory(normed)], dim=1)
        if kernel is self.kernels[-1]:
            resid, normed = resid[:, -1:].contiguous(), normed[:, -1:]
        pattern = kernel.pattern(normed, memory, self.causal_mask[-resid.shape[1] :])
        kernel.finish(resid, pattern, memory, {})
        return resid

    def _rows(self, wires: Sequence[Wire]) -> int:
        """How many of the last rows can change: none before the first gap that is not zero."""
        changed = np.zeros(len(self.causal_mask), dtype=bool)
        for source, place in {(wire.source, wire.place) for wire in wires}:
            changed |= self.differs[source] & self.masks[place].any(axis=0)
        if not changed.any():
            return 0
        return len(changed) - (int(changed.argmax()) if self.wiring.model.shape.causal else 0)
