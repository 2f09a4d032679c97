"""Our weights as a TransformerLens model. Only this module knows 3.9 from 4.x."""

import warnings
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import InputError
from .architecture import Architecture
from .forward import Attention, Weights, attend, score_mask

HAS_HOOKED_TRANSFORMER = int(version("transformer-lens").split(".")[0]) < 4


def build(shape: Architecture, weights: Weights, attention: Attention) -> Any:
    """A model that takes features [batch, pos, d_vocab]. The weights are copied, not processed."""
    builder = _hooked_transformer if HAS_HOOKED_TRANSFORMER else _bridge
    # Building advances the global generator, and 3.9 warns that 4.x has no HookedTransformer.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*deprecated")
        return builder(shape, weights, attention).eval()


def _settings(shape: Architecture, weights: Weights) -> dict[str, Any]:
    sample = weights["embed.W_E"]
    return shape.model_dump() | {
        "d_mlp": shape.mlp_width or None,
        "dtype": sample.dtype,
        "device": str(sample.device),
        "init_weights": False,
    }


def _hooked_transformer(shape: Architecture, weights: Weights, attention: Attention) -> Any:
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.components import Embed, PosEmbed

    class FeatureEmbed(Embed):
        def forward(self, features: Tensor) -> Tensor:
            return features @ self.W_E

    class FeaturePosEmbed(PosEmbed):
        """The parent takes the last axis for the length, and would give every token W_pos[0]."""

        def forward(self, features: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return super().forward(features[..., 0], *args, **kwargs)

    model = HookedTransformer(HookedTransformerConfig(**_settings(shape, weights)))
    model.embed, model.pos_embed = FeatureEmbed(model.cfg), FeaturePosEmbed(model.cfg)
    if attention == "relu":
        for layer, block in enumerate(model.blocks):
            block.attn = _hooked_relu_attention(shape)(model.cfg, "global", layer)
    model.setup()
    model.to(model.cfg.device, print_details=False)
    _copy_into(model, weights)
    return model


def _bridge(shape: Architecture, weights: Weights, attention: Attention) -> Any:
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge.sources import build_bridge_from_module
    from transformer_lens.model_bridge.sources.native import NativeModel

    class FeatureEmbed(nn.Embedding):
        def forward(self, input: Tensor) -> Tensor:
            return input @ self.weight

    class FeatureModel(NativeModel):
        """The parent takes float input as the residual stream, and has no output bias."""

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.tok_embed = FeatureEmbed(shape.d_vocab, shape.d_model)
            self.head = nn.Linear(shape.d_model, shape.d_vocab_out)
            if attention == "relu":
                for layer in self.layers:
                    layer.attn = _native_relu_attention(shape)(config)

        def forward(self, *args: Any, inputs_embeds: Tensor, **kwargs: Any) -> Tensor:
            # Under start_at_layer the input is a residual stream, which the bridge injects later.
            if inputs_embeds.shape[-1] == shape.d_vocab:
                inputs_embeds = self.tok_embed(inputs_embeds)
            return super().forward(*args, inputs_embeds=inputs_embeds, **kwargs)

    settings = _settings(shape, weights)
    config = TransformerBridgeConfig(**settings | {"act_fn": shape.act_fn or "relu"})
    native = FeatureModel(config).to(settings["device"], settings["dtype"])
    _copy_into(native, dict(_as_native(name, weight) for name, weight in weights.items()))
    return build_bridge_from_module(native, "TransformerLensNative", tl_config=config)


def _hooked_relu_attention(shape: Architecture) -> type:
    """A module of its own: a pattern rebuilt in a hook would swallow later edits of Q and K."""
    from transformer_lens.components import Attention as SoftmaxAttention

    class ReluAttention(SoftmaxAttention):
        def forward(
            self, query_input: Tensor, key_input: Tensor, value_input: Tensor, **others: Any
        ) -> Tensor:
            _refuse_padding_and_caches(others)
            q, k, v = self.calculate_qkv_matrices(query_input, key_input, value_input)
            scores = self.calculate_attention_scores(q, k)
            mask = score_mask(shape, scores.shape[-1], scores)
            pattern = self.hook_pattern(attend("relu", self.hook_attn_scores(scores + mask), mask))
            result = torch.einsum("bphk,hkd->bphd", self.calculate_z_scores(v, pattern), self.W_O)
            if self.cfg.use_attn_result:
                result = self.hook_result(result)
            return result.sum(dim=2) + self.b_O

    return ReluAttention


def _native_relu_attention(shape: Architecture) -> type:
    from transformer_lens.model_bridge.sources.native.model import NativeAttention

    class ReluAttention(NativeAttention):
        def forward(
            self, hidden_states: Tensor, pattern_fn: Any = None, **others: Any
        ) -> tuple[Tensor, Tensor]:
            _refuse_padding_and_caches(others)
            q, k, v = (
                part(hidden_states)
                .view(*hidden_states.shape[:2], shape.n_heads, -1)
                .transpose(1, 2)
                for part in (self.q, self.k, self.v)
            )
            mask = score_mask(shape, q.shape[2], q)
            pattern = attend("relu", q @ k.mT / self.scale + mask, mask)
            pattern = pattern_fn(pattern) if pattern_fn else pattern
            return self.o((pattern @ v).transpose(1, 2).flatten(2)), pattern

    return ReluAttention


def _refuse_padding_and_caches(arguments: dict[str, Any]) -> None:
    """Either would change the length by which ReLU attention divides."""
    padding = arguments.get("attention_mask")
    if arguments.get("past_kv_cache_entry") or not (padding is None or padding.all()):
        raise InputError("ReLU attention takes neither padding nor a key cache; pass whole prompts")


def _as_native(name: str, weight: Tensor) -> tuple[str, Tensor]:
    """One of `HookedTransformer`'s parameters, as `NativeModel` names and lays it out."""
    if table := {"embed.W_E": "tok_embed", "pos_embed.W_pos": "pos"}.get(name):
        return f"{table}.weight", weight
    module, _, leaf = name.replace("blocks", "layers").replace("ln_final", "ln_out").rpartition(".")
    kind, _, part = leaf.partition("_")
    if part == "U":
        module = "head"
    elif part:
        module += f".fc_{part}" if part in ("in", "out") else f".{part.lower()}"
    if kind == "W":
        weight = weight.mT.flatten(0, 1) if part in ("Q", "K", "V") else weight.flatten(0, -2).T
    return (f"{module}.bias", weight.flatten()) if kind == "b" else (f"{module}.weight", weight)


@torch.no_grad()
def _copy_into(module: nn.Module, weights: Weights) -> None:
    parameters = dict(module.named_parameters())
    if differ := parameters.keys() ^ weights.keys():
        raise RuntimeError(f"this TransformerLens names its parameters differently: {differ}")
    for name, parameter in parameters.items():
        parameter.copy_(weights[name])
