"""`residual-sweep` and `head-sweep`: one patch for each site and position, by us and by peers.

Every contender pays for its own cached runs, but not for building its model, and returns the
effect of each patch on the last prediction.
"""

import io
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from iclprobe.circuits.pairs import Pairs
from iclprobe.circuits.patching import changes
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site

Cell = tuple[int, ...]
"""A layer, a position and, for a head, its index: the order that TransformerLens uses."""


@dataclass(frozen=True)
class Sweep:
    model: Model
    pairs: Pairs
    component: str
    cells: Sequence[Cell]

    @classmethod
    def over(
        cls, model: Model, component: str, prompts: int, counterfactual: str = "relabel"
    ) -> "Sweep":
        task, shape = model.task, model.shape
        pairs = Pairs.sample(task, task.conditions[0], counterfactual, prompts, stream(0, "sweep"))
        sizes = [shape.n_layers, task.length] + [shape.n_heads] * (component == "z")
        return cls(model, pairs, component, list(product(*map(range, sizes))))

    @property
    def hook(self) -> str:
        return {"resid": "hook_resid_pre", "z": "attn.hook_z"}[self.component]

    def features(self) -> tuple[Tensor, Tensor]:
        return self.model.encode(self.pairs.base), self.model.encode(self.pairs.other)

    def prediction(self, outputs: Tensor) -> Tensor:
        task = self.model.task
        return task.readout(outputs[:, task.readout_positions[-1]]).cpu().double()

    def effects(self, patched: Iterable[Tensor], before: Tensor) -> Tensor:
        return self.pairs.effect(torch.stack(list(patched), dim=1) - before[:, None])


def contenders(
    model: Model, prompts: int, component: str, counterfactual: str = "relabel"
) -> dict[str, Callable[[], Tensor]]:
    from nnsight import NNsight

    sweep = Sweep.over(model, component, prompts, counterfactual)
    return {
        "ours": partial(ours, sweep),
        "transformer-lens": partial(transformer_lens, sweep, model.hooked()),
        "nnsight": partial(nnsight, sweep, NNsight(model.hooked())),
        "tuned-hooks": partial(tuned_hooks, sweep, model.hooked()),
    }


def ours(sweep: Sweep) -> Tensor:
    groups = [
        [Site(sweep.component, layer, head[0] if head else None, (position,))]
        for layer, position, *head in sweep.cells
    ]
    return sweep.pairs.effect(changes(sweep.model, sweep.pairs.base, groups, sweep.pairs.other))


@torch.inference_mode()
def transformer_lens(sweep: Sweep, hooked: Any) -> Tensor:
    from transformer_lens import patching

    function = {
        "resid": patching.get_act_patch_resid_pre,
        "z": patching.get_act_patch_attn_head_out_by_pos,
    }[sweep.component]
    base, other = sweep.features()
    _, cache = hooked.run_with_cache(other, names_filter=lambda name: name.endswith(sweep.hook))
    before = sweep.prediction(hooked(base))

    def metric(outputs: Tensor) -> Tensor:
        return sweep.effects([sweep.prediction(outputs)], before)[0]

    # Left to itself, it would take the last axis of the features for the positions.
    cells = pd.DataFrame(sweep.cells)
    with redirect_stderr(io.StringIO()):  # Its progress bar.
        found = function(hooked, base, cache, metric, index_axis_names=None, index_df=cells)
    return found.cpu().double()


@torch.no_grad()
def nnsight(sweep: Sweep, traced: Any) -> Tensor:
    def point(layer: int) -> Any:
        block = traced.blocks[layer]
        return block.hook_resid_pre if sweep.component == "resid" else block.attn.hook_z

    base, other = sweep.features()
    cache, patched = {}, []
    with traced.trace(other):
        for layer in range(sweep.model.shape.n_layers):
            cache[layer] = point(layer).output
    with traced.trace(base):
        outputs = traced.output.save()
    for layer, *index in sweep.cells:
        with traced.trace(base):
            point(layer).output[:, *index] = cache[layer][:, *index]
            patched.append(sweep.prediction(traced.output))
    return sweep.effects(patched, sweep.prediction(outputs))


@torch.inference_mode()
def tuned_hooks(sweep: Sweep, hooked: Any) -> Tensor:
    """Resumes at the patched layer, and drops the tokens and the patches that cannot matter."""
    names = ("hook_resid_pre", sweep.hook)
    stop = sweep.model.task.readout_positions[-1] + 1 if sweep.model.shape.causal else None
    (outputs, base), (_, other) = (
        hooked.run_with_cache(features[:, :stop], names_filter=lambda name: name.endswith(names))
        for features in sweep.features()
    )
    before = sweep.prediction(outputs)

    def run(layer: int, position: int, *head: int) -> Tensor:
        name = f"blocks.{layer}.{sweep.hook}"
        index: tuple[slice | int, ...] = (slice(None), position, *head)
        if position >= outputs.shape[1] or torch.equal(base[name][index], other[name][index]):
            return before

        def edit(activation: Tensor, hook: Any) -> None:
            activation[index] = other[name][index]

        resid = base[f"blocks.{layer}.hook_resid_pre"].clone()
        return sweep.prediction(
            hooked.run_with_hooks(resid, start_at_layer=layer, fwd_hooks=[(name, edit)])
        )

    return sweep.effects((run(*cell) for cell in sweep.cells), before)
