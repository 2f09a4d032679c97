"""From a blueprint's parts to an ordinary model. Only here are weights padded and scaled."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.network.architecture import Architecture
from iclprobe.trained_models.network.declared import Circuit, DeclaredRole, DeclaredSubspace
from iclprobe.trained_models.network.sites import Edge, Head, Site

from .signals import Signal, Subspace

MAX_PARAMETERS = 50_000_000


@dataclass(frozen=True)
class Part:
    """An embedding, a head or some MLP units."""

    space: Subspace
    inputs: Mapping[str, Signal]
    """What it reads, by component: `q`, `k` and `v`, or `mlp`, or nothing."""
    out: Tensor
    """Its rows of `W_E`, `W_pos`, `W_O` or `W_out`, in the columns of its subspace."""
    plays: tuple[tuple[str, str], ...] = ()

    @property
    def numbers(self) -> int:
        """Of the model's parameters, those that are its own."""
        reads = ({at.name: rows for at, rows in one.reads.items()} for one in self.inputs.values())
        return self.out.numel() + sum(rows.numel() for own in reads for rows in own.values())


def shape_of(
    parts: Sequence[Part], length: int, features: int, outputs: int, causal: bool
) -> Architecture:
    heads = [part for part in parts if "v" in part.inputs]
    units: Counter[int | None] = Counter()
    for part in parts:
        units[part.space.writer.layer] += len(part.out) * ("mlp" in part.inputs)
    d_mlp = max(units.values(), default=0)
    fields = {
        "n_layers": 1 + max((part.space.writer.layer or 0 for part in parts), default=0),
        "d_model": max((part.space.columns.stop for part in parts), default=1),
        "n_heads": 1 + max((part.space.writer.head or 0 for part in heads), default=0),
        "d_head": max((read.width for part in heads for read in part.inputs.values()), default=1),
        "n_ctx": length,
        "d_vocab": features,
        "d_vocab_out": outputs,
        "normalization_type": None,
        "attention_dir": "causal" if causal else "bidirectional",
        **({"d_mlp": d_mlp, "act_fn": "relu"} if d_mlp else {"attn_only": True}),
    }
    shape = Architecture.parse(fields, "the assembled model")
    refuse_many_parameters(shape.parameters)
    return shape


def refuse_many_parameters(count: int, qualifier: str = "") -> None:
    if count > MAX_PARAMETERS:
        raise InputError(
            f"{qualifier}{count:,} parameters are past the limit of {MAX_PARAMETERS:,} for a "
            "construction; use a smaller task"
        )


def weights_of(shape: Architecture, parts: Sequence[Part], readout: Signal) -> dict[str, Tensor]:
    weights = {name: torch.zeros(size).float() for name, size in shape.shapes().items()}
    used: Counter[int | None] = Counter()
    for part in parts:
        site, columns = part.space.writer, part.space.columns
        block = f"blocks.{site.layer}"
        if site.component == "embed":
            table = "pos_embed.W_pos" if part.space.positional else "embed.W_E"
            weights[table][:, columns] = part.out
        elif site.component == "mlp":
            units = slice(used[site.layer], used[site.layer] + len(part.out))
            used[site.layer] = units.stop
            weights[f"{block}.mlp.W_in"][:, units] = part.inputs["mlp"].matrix(shape.d_model)
            weights[f"{block}.mlp.b_in"][units] = part.inputs["mlp"].bias
            weights[f"{block}.mlp.W_out"][units, columns] = part.out
        else:
            # The model divides logits by the root of the padded d_head; the queries undo that.
            scaled = {**part.inputs, "q": part.inputs["q"] * shape.d_head**0.5}
            for letter, read in scaled.items():
                matrix = read.matrix(shape.d_model)
                weights[f"{block}.attn.W_{letter.upper()}"][site.head, :, : read.width] = matrix
                weights[f"{block}.attn.b_{letter.upper()}"][site.head, : read.width] = read.bias
            weights[f"{block}.attn.W_O"][site.head, : len(part.out), columns] = part.out
    weights["unembed.W_U"][:] = readout.matrix(shape.d_model)
    weights["unembed.b_U"][:] = readout.bias
    return weights


def circuit_of(parts: Sequence[Part], readout: Signal, uniform: bool | None) -> Circuit:
    """Walks back from the readout, so a part that nothing reads has no edge and plays no role."""
    reads = [(space, Site("readout")) for space in readout.reads]
    players: list[Part] = []
    for part in reversed(parts):
        if any(space is part.space for space, _ in reads):
            players.insert(0, part)
            reads[:0] = [
                (space, replace(part.space.writer, component=component))
                for component, signal in part.inputs.items()
                for space in signal.reads
            ]
    positional: dict[Edge, bool] = {}
    for space, target in reads:
        edge = Edge(space.writer, target)
        positional[edge] = positional.get(edge, True) and space.positional
    roles: dict[tuple[str, str], list[Head]] = {}
    for part in players:
        site = part.space.writer
        for role in part.plays:
            roles.setdefault(role, []).append((site.layer or 0, site.head or 0))
    return Circuit(
        roles=tuple(
            DeclaredRole(role=role, queries=queries, heads=tuple(heads))
            for (role, queries), heads in roles.items()
        ),
        edges=tuple(edge for edge in positional if not positional[edge]),
        position_edges=tuple(edge for edge in positional if positional[edge]),
        uniform=uniform,
        subspaces=tuple(
            DeclaredSubspace(name=name, start=columns.start, stop=columns.stop)
            for name, columns in {part.space.name: part.space.columns for part in parts}.items()
        ),
    )
