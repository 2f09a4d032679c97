"""Reading and editing a model's activations through TransformerLens hooks."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..base.errors import require_known
from ..tasks import Batch
from .model import Model

Key = tuple[int, str]
"""A layer and a component. `resid` and `mlp` activations are [batch, pos, d_model], `z` is
[batch, head, pos, d_head], and `pattern` is [batch, head, query, key]."""

HOOKS = {
    "resid": "hook_resid_pre",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "mlp": "hook_mlp_out",
}


@torch.no_grad()
def run_hooked(
    model: Model, batch: Batch, edits: Mapping[Key, Callable[[Tensor], Tensor]]
) -> Float[Tensor, "batch example"]:
    """The predictions, with each activation in `edits` replaced by its function's result."""
    fired: set[Key] = set()

    def apply(key: Key, activation: Tensor, hook: Any) -> Tensor:
        fired.add(key)
        if key[1] == "z":
            return edits[key](activation.transpose(1, 2)).transpose(1, 2)
        return edits[key](activation)

    for _, component in edits:
        require_known("component", component, HOOKS)
    hooks = [(f"blocks.{key[0]}.{HOOKS[key[1]]}", partial(apply, key)) for key in edits]
    outputs = model.outputs(batch, hooks)
    if silent := edits.keys() - fired:
        raise RuntimeError(f"TransformerLens accepted hooks that never fired: {sorted(silent)}")
    return model.task.readout(outputs).cpu().double()


def keeping(keys: Iterable[Key], kept: dict[Key, Tensor]) -> dict[Key, Callable[[Tensor], Tensor]]:
    """Edits that change nothing, and put each activation in `kept`."""

    def keep(key: Key, activation: Tensor) -> Tensor:
        kept[key] = activation
        return activation

    return {key: partial(keep, key) for key in keys}


def read_hooked(model: Model, batch: Batch, keys: Iterable[Key]) -> dict[Key, Tensor]:
    activations: dict[Key, Tensor] = {}
    run_hooked(model, batch, keeping(keys, activations))
    return activations


def attention_patterns(model: Model, batch: Batch) -> Float[Tensor, "batch layer head query key"]:
    """Every head's attention, on the CPU."""
    keys = [(layer, "pattern") for layer in range(model.shape.n_layers)]
    patterns = read_hooked(model, batch, keys)
    stacked = torch.stack([patterns[key] for key in keys], dim=1)
    return stacked.to("cpu", torch.promote_types(stacked.dtype, torch.float32))
