"""Changes that hide how a construction was written, and leave its circuit what it was."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import normal
from iclprobe.trained_models.network.declared import Circuit
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import Edge, Head, Site

_READERS = ("W_Q", "W_K", "W_V", "W_in", "W_U")
_WRITERS = ("W_E", "W_pos", "W_O", "b_O", "W_out", "b_out")


def shuffled(model: Model, idle: int, generator: torch.Generator) -> Model:
    """Add `idle` heads a layer, which attend at random and write nothing, and permute the heads."""
    shape = model.shape.model_copy(update={"n_heads": model.shape.n_heads + idle})
    weights = dict(model.weights)
    moved: dict[Head, Head] = {}
    for layer in range(shape.n_layers):
        order = torch.randperm(shape.n_heads, generator=generator)
        moved |= {(layer, old): (layer, new) for new, old in enumerate(order.tolist())}
        for part in ("W_Q", "W_K", "W_V", "W_O", "b_Q", "b_K", "b_V"):
            name = f"blocks.{layer}.attn.{part}"
            extra = normal(generator, idle, *weights[name].shape[1:])
            scale = 0.0 if part == "W_O" else shape.d_model**-0.5
            weights[name] = torch.cat([weights[name], scale * extra])[order]
    circuit = model.config.circuit and _relocated(model.config.circuit, moved)
    config = model.config.model_copy(update={"model": shape, "circuit": circuit})
    return replace(model, config=config, weights=weights)


def rotated(model: Model, generator: torch.Generator) -> Model:
    """The same function in a random orthonormal basis of the residual stream."""
    if model.shape.normalization_type is not None:
        raise InputError(f"{model.name} has a normalisation, so rotating it would change it")
    width = model.shape.d_model
    basis = torch.linalg.qr(normal(generator, width, width).double()).Q
    weights = dict(model.weights)
    for name, weight in model.weights.items():
        if name.endswith(_READERS):
            weights[name] = (basis.T @ weight.double()).to(weight.dtype)
        elif name.endswith(_WRITERS):
            weights[name] = (weight.double() @ basis).to(weight.dtype)
    # No column holds a named subspace any more.
    circuit = model.config.circuit and model.config.circuit.model_copy(update={"subspaces": ()})
    return replace(
        model, config=model.config.model_copy(update={"circuit": circuit}), weights=weights
    )


def noisy(model: Model, level: float, generator: torch.Generator) -> Model:
    """Add Gaussian noise with standard deviation `level` to every weight and bias."""
    weights = {
        name: weight + level * normal(generator, *weight.shape)
        for name, weight in model.weights.items()
    }
    return replace(model, weights=weights)


def _relocated(circuit: Circuit, moved: Mapping[Head, Head]) -> Circuit:
    def site(old: Site) -> Site:
        if old.layer is None or old.head is None:
            return old
        return replace(old, head=moved[old.layer, old.head][1])

    def edges(old: tuple[Edge, ...]) -> tuple[Edge, ...]:
        return tuple(Edge(site(edge.source), site(edge.target)) for edge in old)

    return Circuit(
        roles=tuple(
            entry.model_copy(update={"heads": tuple(sorted(moved[head] for head in entry.heads))})
            for entry in circuit.roles
        ),
        edges=edges(circuit.edges),
        position_edges=edges(circuit.position_edges),
        uniform=circuit.uniform,
        subspaces=circuit.subspaces,
    )
