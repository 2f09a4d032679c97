"""A live model's weights as one of our own models, and the comparison that shows it to be one."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..base.errors import InputError
from ..network.architecture import MAX_PARAMETERS, Architecture
from ..network.config import FORMAT, Config
from ..network.encodings import Raw
from ..network.forward import Key, Network, keeping, keys_of
from ..network.hooks import HOOKS, Stop
from ..network.model import Model
from ..network.parts import ACTIVATIONS
from .live import Live

TOLERANCE = 1e-4
"""For each attention weight, and for each output as a share of the largest."""
_ROUNDINGS = 4
"""Past that, a model gets this many times the distance between its float32 and float64 runs."""

_EMBEDDED_AT_ONCE = 64
_SYNONYMS = {"gelu_fast": "gelu_new", "gelu_pytorch_tanh": "gelu_new", "swish": "silu"}


class NotCovered(Exception):
    """Why our forward pass cannot stand in for a model, as a clause."""


@dataclass(frozen=True)
class Behaviour:
    """What a model does on some prompts."""

    outputs: Float[Tensor, "batch read output"]
    patterns: Float[Tensor, "layer batch head query key"]
    are_logits: bool

    def gaps(self, other: "Behaviour") -> Float[Tensor, " layers_and_output"]:
        """The largest differences. Attention counts too, as outputs may hardly depend on it."""
        theirs, own = (
            x - x.mean(dim=-1, keepdim=True) if self.are_logits else x  # A softmax drops the mean.
            for x in (other.outputs, self.outputs)
        )
        at_output = (own - theirs).abs().max() / own.abs().max().clamp(min=1e-30)
        by_layer = (self.patterns - other.patterns).abs().flatten(1).amax(dim=1)
        scales = self.patterns.abs().flatten(1).amax(dim=1).clamp(min=1)
        return torch.cat([by_layer / scales, at_output[None]]).nan_to_num(torch.inf)

    def equals(self, other: "Behaviour") -> bool:
        return bool(self.gaps(other).max() <= TOLERANCE)


def sizes_of(live: Live, seen: Behaviour) -> dict[str, Any]:
    cfg = live.module.cfg
    return {
        **{key: getattr(cfg, key) for key in ("d_model", "n_heads", "d_head", "attn_only")},
        "n_layers": len(seen.patterns),
        "d_mlp": None if cfg.attn_only else cfg.d_mlp,
        "n_ctx": live.task.length,
        "d_vocab": Raw().features(live.task),
        "d_vocab_out": seen.outputs.shape[-1],
        "attention_dir": "bidirectional" if seen.patterns.triu(1).any() else "causal",
    }


@torch.no_grad()
def equal_copy(live: Live, values: Tensor, truth: Behaviour) -> tuple[Model, float]:
    """Our model that does what `truth` holds on `values`, and the largest difference from it."""
    try:
        shapes, attention = _candidates(live, truth), _attention(truth.patterns)
        weights = _weights(live, shapes[0])
        features = Raw().of_values(live.task, values).to(live.sample)

        def first_gap(shape: Architecture) -> float:
            (pattern,) = (
                Network(shape, weights, attention).read(features, [(0, "pattern")]).values()
            )
            return max(float((pattern - truth.patterns[0]).abs().max()), TOLERANCE / 100)

        settings = {"task": live.task, "model": min(shapes, key=first_gap), "attention": attention}
        model = Model(Config.parse({"format": FORMAT} | settings, ""), weights)
    except InputError:
        raise NotCovered("its weights are not those of any block that iclprobe has") from None
    own = _behaviour(model, features, truth)
    gaps, allowed = truth.gaps(own), torch.tensor(TOLERANCE)
    if gaps.max() > TOLERANCE:
        # Huge scores, as in Pythia's late layers, magnify rounding. Other layers stay strict.
        exact = _behaviour(model.to(dtype=torch.float64), features.double(), truth)
        allowed = TOLERANCE + _ROUNDINGS * exact.gaps(own)
    if not (gaps <= allowed).all():
        raise NotCovered(f"iclprobe's block with its weights differs from it by {gaps.max():.0e}")
    return model, max(float(gaps.max()), torch.finfo(model.dtype).eps)


def _behaviour(model: Model, features: Tensor, like: Behaviour) -> Behaviour:
    """The last layer runs at every position here, for its whole pattern."""
    kept: dict[Key, Tensor] = {}
    network, edits = model.network, keeping(keys_of(model.shape, ["pattern"]), kept)
    final = network.run(network.embed(features), edits)[:, list(model.task.readout_positions)]
    return Behaviour(network.unembed(final), torch.stack(list(kept.values())), like.are_logits)


def _attention(patterns: Tensor) -> Any:
    if patterns.min() < 0:
        return "linear"
    return "softmax" if (patterns.sum(dim=-1) - 1).abs().max() < 1e-4 else "relu"


def _candidates(live: Live, truth: Behaviour) -> list[Architecture]:
    """A bridge's config may not say how scores are scaled or pairs turned, so each way is tried."""
    cfg, fields = live.module.cfg, sizes_of(live, truth)
    named = ("normalization_type", "eps", "gated_mlp", "parallel_attn_mlp", "norm_placement")
    fields |= {name: getattr(cfg, name) for name in (*named, "d_readout") if hasattr(cfg, name)}
    if not cfg.attn_only or fields.get("d_readout"):
        fields["act_fn"] = _SYNONYMS.get(cfg.act_fn, cfg.act_fn)
    if not cfg.attn_only and (W_in := _found(live, "blocks.0.mlp.W_in")) is not None:
        fields["d_mlp"] = W_in.shape[-1]
    if getattr(cfg, "n_key_value_heads", None) not in (None, cfg.n_heads):
        fields["n_key_value_heads"] = cfg.n_key_value_heads
    positions, act_fn = getattr(cfg, "positional_embedding_type", "standard"), fields.get("act_fn")
    obstacles = {
        f"it has {positions} positions": positions not in ("standard", "rotary"),
        f"its activation is {act_fn}": act_fn is not None and act_fn not in ACTIVATIONS,
        f"it computes in {live.sample.dtype}": live.sample.dtype.itemsize < 4,
        f"it has over {MAX_PARAMETERS:,} parameters": (
            Architecture.model_construct(**fields).parameters > MAX_PARAMETERS
        ),
    }
    if found := [reason for reason, holds in obstacles.items() if holds]:
        raise NotCovered(" and ".join(found))
    if positions == "rotary":
        original = getattr(getattr(live.module, "original_model", None), "config", None)
        rope = getattr(original, "rope_parameters", None) or {}
        fields |= {
            "positional_embedding_type": "rotary",
            "rotary_dim": cfg.rotary_dim or int(cfg.d_head * rope.get("partial_rotary_factor", 1)),
            "rotary_base": rope.get("rope_theta", cfg.rotary_base),
        }
    scales = [None, 1.0, *([cfg.attn_scale] if getattr(cfg, "attn_scale", 0) > 0 else [])]
    return [
        Architecture.parse(fields | {"attn_scale": scale, "rotary_adjacent_pairs": adjacent}, "")
        for scale, adjacent in product(scales, {False, positions == "rotary"})
    ]


def _weights(live: Live, shape: Architecture) -> dict[str, Tensor]:
    weights = _embedding(live, has_positions=not shape.rotated)
    for name, size in shape.shapes().items():
        if name in weights:
            continue
        weight = _found(live, name.replace("._", "."))
        if weight is None and shape.parallel_attn_mlp:  # Its two parts may share one norm.
            weight = _found(live, name.replace("ln2", "ln1"))
        if weight is None and not name.rpartition(".")[2].lstrip("_").startswith("b"):
            raise NotCovered(f"it has no {name}")
        if weight is None:  # A layer without a bias.
            weight = live.sample.new_zeros(size)
        elif name.endswith("_U") and live.ids is not None:
            weight = weight[..., live.answers]
        elif "._" in name:  # Shared keys may come repeated for each head.
            weight = weight[:: max(1, len(weight) // size[0])]
        weights[name] = weight.detach().clone(memory_format=torch.contiguous_format)
    return weights


def _found(live: Live, name: str) -> Tensor | None:
    try:
        return reduce(getattr, name.split("."), live.module)
    except (AttributeError, ValueError, RuntimeError):
        return None


def _embedding(live: Live, has_positions: bool) -> dict[str, Tensor]:
    """`W_E` and `W_pos`, read off the stream that enters layer 0, so any affine read-in serves."""
    found: list[Tensor] = []

    def keep(positions: int | None, resid: Tensor, hook: Any) -> None:
        found.append(resid[:, :positions].clone())
        raise Stop

    def embed(tokens: Tensor, positions: int | None) -> None:
        inputs = live.encode(tokens.double()[:, None].repeat(1, live.task.length, 1))
        with suppress(Stop):
            live.run(inputs, [(f"blocks.0.{HOOKS['resid']}", partial(keep, positions))])

    features = Raw().features(live.task)
    basis = torch.eye(features) if live.ids is None else torch.arange(features)[:, None]
    embed(torch.zeros_like(basis[:1]), None)
    for tokens in basis.split(_EMBEDDED_AT_ONCE):
        embed(tokens, 1)
    (blank,), *firsts = found
    if not has_positions:
        return {"embed.W_E": torch.cat(firsts)[:, 0]}
    return {"embed.W_E": torch.cat(firsts)[:, 0] - blank[0], "pos_embed.W_pos": blank}
