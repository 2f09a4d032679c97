"""Reading and editing a model's activations through TransformerLens hooks."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..base.errors import InputError, require_known
from ..tasks import Batch
from .forward import Cache, Edits, Key, Layer, keys_of
from .model import Model

HOOKS = {
    "resid": "hook_resid_pre",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "mlp": "hook_mlp_out",
}
"""The activations that can be edited, on any model."""
_SHOWN = {name: f"attn.hook_{name}" for name in "qkv"}
"""These can be read. An edit of a shared key would reach several heads."""


class Stop(Exception):
    """Raised by a hook that has seen all that it needs."""


@torch.no_grad()
def run_hooked(
    model: Model, batch: Batch, edits: Edits, reads: Iterable[Key] = ()
) -> Float[Tensor, "batch example"]:
    """The predictions under `edits`, which may look at their layer's activations in `reads`."""
    for _, component in edits:
        require_known("component", component, HOOKS)
    return _run(model, batch, edits, reads, {})


@torch.no_grad()
def read_hooked(model: Model, batch: Batch, keys: Iterable[Key]) -> dict[Key, Tensor]:
    seen: dict[Key, Tensor] = {}
    with suppress(Stop):
        _run(model, batch, {}, keys, seen, stops=True)
    return seen


@torch.no_grad()
def changes_on_seeing(
    model: Model,
    batch: Batch,
    donor: Batch,
    layers: Iterable[int],
    queries: Bool[Tensor, "batch pos"],
    keys: Bool[Tensor, "batch pos"],
) -> Float[Tensor, "batch example"]:
    """How the predictions move if `queries` see the donor's keys and values at `keys`.

    It needs no weights: all tokens see them, and the others then get their own outputs back.
    """
    names = [f"blocks.{layer}.attn.hook_{part}" for layer in layers for part in "kvz"]
    kept: dict[str, Tensor] = {}

    def keep(name: str, activation: Tensor, hook: Any) -> None:
        kept[name] = activation

    def put(name: str, activation: Tensor, hook: Any) -> Tensor:
        where = ~queries if name.endswith("z") else keys
        return kept[name].where(where[..., None, None].to(activation.device), activation)

    def predicted(prompts: Batch, hook: Any, parts: str) -> Tensor:
        hooks = [(name, partial(hook, name)) for name in names if name[-1] in parts]
        return model.read(model.outputs(prompts, hooks), prompts)

    predicted(donor, keep, "kv")
    before = predicted(batch, keep, "z")
    for name in names[:2]:
        _require_editable(model, batch[:1], name)
    return predicted(batch, put, "kvz") - before


def _require_editable(model: Model, batch: Batch, name: str) -> None:
    """A key's or value's hook may only show it, and then no swap would do anything."""
    reader = name[:-1] + ("pattern" if name.endswith("k") else "z")
    seen: list[Tensor] = []
    watch = (reader, lambda activation, hook: seen.append(activation))
    model.outputs(batch, [watch])
    model.outputs(batch, [watch, (name, lambda activation, hook: activation * torch.nan)])
    if len(seen) != 2 or torch.equal(*seen):
        raise InputError(f"{model.name} ignores edits at {name}, so no program can be tested on it")


def attention_patterns(
    model: Model, batch: Batch, signed: bool = False
) -> Float[Tensor, "batch layer head query key"]:
    """Every head's attention, on the CPU: the sizes of its weights, unless `signed`."""
    stacked = patterns_in(read_hooked(model, batch, keys_of(model.shape, ["pattern"])))
    return stacked if signed else stacked.abs_()


def patterns_in(seen: Cache) -> Float[Tensor, "batch layer head query key"]:
    stacked = torch.stack([seen[key] for key in sorted(seen) if key[1] == "pattern"], dim=1)
    return stacked.to("cpu", torch.promote_types(stacked.dtype, torch.float32))


def written_values(
    model: Model, activation: Callable[[Key], Tensor]
) -> Float[Tensor, "batch head key size"]:
    """Each value of a run, in a basis in which its length is that of what it writes."""
    found = []
    for layer in range(model.shape.n_layers):
        basis = torch.linalg.qr(model.head_writers(layer).mT.cpu().float(), mode="r").R
        found.append(activation((layer, "v")).cpu().float() @ basis.mT)
    return torch.cat(found, dim=1)


def _run(
    model: Model,
    batch: Batch,
    edits: Edits,
    reads: Iterable[Key],
    seen: dict[Key, Tensor],
    stops: bool = False,
) -> Float[Tensor, "batch example"]:
    shape, whole = model.shape, slice(0, batch.values.shape[1])

    def apply(key: Key, activation: Tensor, hook: Any) -> Tensor | None:
        by_head = key[1] in ("q", "k", "v", "z")
        value = activation.transpose(1, 2) if by_head else activation
        if key[1] in _SHOWN:  # Their hooks come before the keys are shared out and turned.
            value = value.repeat_interleave(shape.n_heads // value.shape[1], dim=1)
            if key[1] != "v":
                value = model.network.padded(batch.padding).blocks[0].heads.turned(value, whole)
        if key not in edits:
            seen[key] = value
            if stops and len(seen) == len(keys):
                raise Stop
            return None
        seen[key] = value = edits[key](value, Layer(key[0], whole, whole, known=seen))
        return value.transpose(1, 2) if by_head else value

    keys, names = dict.fromkeys([*reads, *edits]), HOOKS | _SHOWN
    hooks = [(f"blocks.{key[0]}.{names[key[1]]}", partial(apply, key)) for key in keys]
    outputs = model.outputs(batch, hooks)
    if silent := keys - seen.keys():
        raise RuntimeError(f"TransformerLens accepted hooks that never fired: {sorted(silent)}")
    return model.read(outputs, batch)
