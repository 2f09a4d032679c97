"""`edge-sweep`: every edge patched exactly, by us and by TransformerLens 3.9 with split inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from iclprobe.circuits.edges import edge_changes
from iclprobe.circuits.engine.graph import all_edges
from iclprobe.circuits.pairs import Pairs
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Site


def contenders(model: Model, prompts: int) -> dict[str, Callable[[], torch.Tensor]]:
    """Each returns every edge's effect, and pays for its own cached runs."""
    task = model.task
    condition, counterfactual = task.conditions[0], next(iter(task.counterfactuals))
    pairs = Pairs.sample(task, condition, counterfactual, prompts, stream(0, "edge-sweep"))
    groups = [[edge] for edge in all_edges(model.shape)]
    return {
        "ours": lambda: pairs.effect(edge_changes(model, pairs.base, groups, pairs.other)),
        "transformer-lens": partial(_split_input_hooks, model, model.hooked(), pairs),
    }


@torch.no_grad()
def _split_input_hooks(model: Model, hooked: Any, pairs: Pairs) -> Tensor:
    """One pass and one hook an edge. Each costly option is on only while an edge needs it."""
    features, position = model.encode(pairs.base), model.task.readout_positions[-1]
    names = ("0.hook_resid_pre", "hook_result", "hook_mlp_out")
    hooked.set_use_attn_result(True)
    (outputs, base), (_, other) = (
        hooked.run_with_cache(inputs, names_filter=lambda name: name.endswith(names))
        for inputs in (features, model.encode(pairs.other))
    )
    hooked.set_use_attn_result(False)
    gaps = {name: other[name] - base[name] for name in base}

    def gap(source: Site) -> Tensor:
        if source.component == "z":
            return gaps[f"blocks.{source.layer}.attn.hook_result"][:, :, source.head]
        name = "0.hook_resid_pre" if source.layer is None else f"{source.layer}.hook_mlp_out"
        return gaps[f"blocks.{name}"]

    def add(change: Tensor, head: int | None, activation: Tensor, hook: Any) -> Tensor:
        if head is None:
            return activation + change
        activation[:, :, head] += change
        return activation

    predictions = []
    for edge in all_edges(model.shape):
        target = edge.target
        hooked.set_use_split_qkv_input(target.head is not None)
        if not model.shape.attn_only:
            hooked.set_use_hook_mlp_in(target.component == "mlp")
        name = {
            "mlp": f"blocks.{target.layer}.hook_mlp_in",
            "readout": f"blocks.{model.shape.n_layers - 1}.hook_resid_post",
        }.get(target.component, f"blocks.{target.layer}.hook_{target.component}_input")
        hook = partial(add, gap(edge.source), target.head)
        patched = hooked.run_with_hooks(features, fwd_hooks=[(name, hook)])
        predictions.append(model.task.readout(patched[:, position]))
    before = model.task.readout(outputs[:, position])
    return pairs.effect((torch.stack(predictions, dim=1) - before[:, None]).cpu().double())
