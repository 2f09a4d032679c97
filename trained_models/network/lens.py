"""Our weights as a TransformerLens model. Only this module knows 3.9 from 4.x.

It uses TransformerLens's own components wherever it has them, so that it can stand as a reference.
"""

import warnings
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import InputError
from .architecture import Architecture, Attention
from .parts import ACTIVATIONS, Part, Weights, attend, score_mask

HAS_HOOKED_TRANSFORMER = int(version("transformer-lens").split(".")[0]) < 4
_OUR_FIELDS = {"norm_placement", "d_readout", "attn_scale"}
"""TransformerLens lacks these, or does not take them alike in both versions."""


def build(shape: Architecture, weights: Weights, attention: Attention) -> Any:
    """A model that takes features [batch, pos, d_vocab], with a copy of the weights."""
    sample = weights["embed.W_E"]
    settings = shape.model_dump(exclude=_OUR_FIELDS) | {
        "d_mlp": shape.mlp_width or None,
        "rotary_dim": shape.rotated or None,
        "positional_embedding_type": "rotary" if shape.rotated else "standard",
        "dtype": sample.dtype,
        "device": str(sample.device),
        "init_weights": False,
    }
    if shape.positional_embedding_type == "none":
        weights = {**weights, "pos_embed.W_pos": sample.new_zeros(shape.n_ctx, shape.d_model)}
    builder = _hooked_transformer if HAS_HOOKED_TRANSFORMER else _bridge
    # Building advances the global generator, and 3.9 warns that 4.x has no HookedTransformer.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*deprecated")
        model = builder(shape, weights, attention, settings).eval()
    for name in shape.optional_parts.keys() & _OUR_FIELDS:  # So that `wrap` finds them.
        setattr(model.cfg, name, getattr(shape, name))
    return model


def _hooked_transformer(
    shape: Architecture, weights: Weights, attention: Attention, settings: dict[str, Any]
) -> Any:
    from transformer_lens import HookedTransformer, HookedTransformerConfig, components

    class FeatureEmbed(components.Embed):
        def forward(self, features: Tensor) -> Tensor:
            return features @ self.W_E

    class FeaturePosEmbed(components.PosEmbed):
        """The parent takes the last axis for the length, and would give every token W_pos[0]."""

        def forward(self, features: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return super().forward(features[..., 0], *args, **kwargs)

    class HiddenUnembed(components.Unembed):
        def forward(self, resid: Tensor) -> Tensor:
            hidden = ACTIVATIONS[shape.act_fn or ""](self.hook_in(resid) @ self.W_in + self.b_in)
            return self.hook_out(hidden @ self.W_U + self.b_U)

    class StreamNormBlock(components.TransformerBlock):
        def forward(self, resid: Tensor, shortformer_pos_embed: None = None, **others: Any) -> Any:
            if self.cfg.use_split_qkv_input or self.cfg.use_attn_in or self.cfg.use_hook_mlp_in:
                raise InputError("a normalised stream has no edges, and so no hooks on inputs")

            def heads(x: Tensor) -> Tensor:
                return self.hook_attn_out(self.attn(x, x, x, **others))

            resid = _added(shape, self.hook_resid_pre(resid), self.ln1, heads)
            if not shape.attn_only:
                resid = _added(shape, self.hook_resid_mid(resid), self.ln2, self.apply_mlp)
            return self.hook_resid_post(resid)

    config = HookedTransformerConfig(**settings, attn_scale=shape.attn_scale or -1.0)
    model = HookedTransformer(config)
    model.embed = FeatureEmbed(config)
    if not shape.rotated:
        model.pos_embed = FeaturePosEmbed(config)
    if shape.normalises_stream:
        model.ln_final = nn.Identity()
    if shape.d_readout:
        model.unembed = HiddenUnembed(config)
        for name in ("W_in", "b_in", "W_U"):
            setattr(model.unembed, name, nn.Parameter(weights[f"unembed.{name}"].detach().clone()))
    for layer in range(shape.n_layers):
        if shape.normalises_stream:
            model.blocks[layer] = StreamNormBlock(config, layer)
        if attention != "softmax":
            kind = _hooked_without_softmax(type(model.blocks[layer].attn), shape, attention)
            model.blocks[layer].attn = kind(config, "global", layer)
    model.setup()
    model.to(config.device, print_details=False)
    _copy_into(model, weights)
    return model


def _bridge(
    shape: Architecture, weights: Weights, attention: Attention, settings: dict[str, Any]
) -> Any:
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge.generalized_components.base import GeneralizedComponent
    from transformer_lens.model_bridge.sources import build_bridge_from_module
    from transformer_lens.model_bridge.sources.native import model as native

    class FeatureEmbed(nn.Embedding):
        def forward(self, input: Tensor) -> Tensor:
            return input @ self.weight

    class HiddenHead(nn.Linear):
        fc_in: nn.Linear
        W_in = property(lambda self: self.fc_in.weight.T)
        b_in = property(lambda self: self.fc_in.bias)

        def forward(self, input: Tensor) -> Tensor:
            return super().forward(ACTIVATIONS[shape.act_fn or ""](self.fc_in(input)))

    class HalvesRotary(native.NativeRotary):
        """The parent turns adjacent numbers only, so the two halves are interleaved for it."""

        def apply_rope(self, q: Tensor, k: Tensor, **options: Any) -> tuple[Tensor, ...]:
            order = torch.arange(shape.d_head)
            order[: shape.rotated] = torch.arange(shape.rotated).view(2, -1).T.flatten()
            return super().apply_rope(q[..., order], k[..., order], **options)

    class OtherBlock(native.NativeBlock):
        def forward(self, hidden_states: Tensor, **others: Any) -> tuple[Tensor]:
            def heads(x: Tensor) -> Tensor:
                return self.attn(x, **others)[0]

            resid = _added(shape, hidden_states, self.ln1, heads)
            if shape.parallel_attn_mlp:
                return (resid + self.mlp(self.ln2(hidden_states)),)
            return (resid if shape.attn_only else _added(shape, resid, self.ln2, self.mlp),)

    class FeatureModel(native.NativeModel):
        """The parent takes float input as the residual stream."""

        def forward(self, *args: Any, inputs_embeds: Tensor, **kwargs: Any) -> Tensor:
            # Under start_at_layer the input is a residual stream, which the bridge injects later.
            if inputs_embeds.shape[-1] == shape.d_vocab:
                inputs_embeds = self.tok_embed(inputs_embeds)
            return super().forward(*args, inputs_embeds=inputs_embeds, **kwargs)

    def adapt(adapter: Any) -> None:
        if shape.normalises_stream:
            adapter.component_mapping["ln_final"] = GeneralizedComponent(name="ln_out")
        blocks = adapter.component_mapping["blocks"]
        blocks.hook_aliases = dict(blocks.hook_aliases)  # The class's own are shared.
        if shape.parallel_attn_mlp:
            blocks.hook_aliases.pop("hook_resid_mid", None)
        elif shape.norm_placement == "stream-after" and not shape.attn_only:
            blocks.hook_aliases["hook_resid_mid"] = "ln1.hook_out"

    config = TransformerBridgeConfig(**settings | {"act_fn": shape.act_fn or "relu"})
    model = FeatureModel(config)
    model.tok_embed = FeatureEmbed(shape.d_vocab, shape.d_model)
    model.head = nn.Linear(shape.d_model, shape.d_vocab_out)
    if shape.d_readout:
        model.head = HiddenHead(shape.d_readout, shape.d_vocab_out)
        model.head.fc_in = nn.Linear(shape.d_model, shape.d_readout)
    if shape.normalises_stream:
        model.ln_out = nn.Identity()
    if shape.rotated and not shape.rotary_adjacent_pairs:
        model.rotary = HalvesRotary(config)
    kind = OtherBlock if shape.normalises_stream or shape.parallel_attn_mlp else native.NativeBlock
    for layer in range(shape.n_layers):
        block = model.layers[layer] = kind(config, model.rotary)
        if attention != "softmax":
            block.attn = _native_without_softmax(shape, attention)(config, model.rotary)
        block.attn.scale = shape.attn_scale or block.attn.scale
        if shape.gated_mlp:
            block.mlp.out = nn.Linear(shape.mlp_width, shape.d_model)
    _copy_into(model.to(settings["device"], settings["dtype"]), _as_native(shape, weights))
    return build_bridge_from_module(
        model, "TransformerLensNative", tl_config=config, post_adapter_hook=adapt
    )


def _added(shape: Architecture, resid: Tensor, norm: Part, part: Part) -> Tensor:
    if shape.norm_placement == "stream-after":
        return norm(resid + part(resid))
    normed = norm(resid)
    return (normed if shape.normalises_stream else resid) + part(normed)


def _hooked_without_softmax(parent: Any, shape: Architecture, attention: Attention) -> type:
    """A module of its own: a pattern rebuilt in a hook would swallow later edits of Q and K."""

    class WithoutSoftmax(parent):
        def forward(
            self, query_input: Tensor, key_input: Tensor, value_input: Tensor, **others: Any
        ) -> Tensor:
            _refuse_padding_and_caches(others)
            q, k, v = self.calculate_qkv_matrices(query_input, key_input, value_input)
            if shape.rotated:
                q, k = self.hook_rot_q(self.apply_rotary(q)), self.hook_rot_k(self.apply_rotary(k))
            scores = self.calculate_attention_scores(q, k)
            mask = score_mask(shape, scores.shape[-1], scores)
            scores = self.hook_attn_scores(scores + mask)
            z = self.calculate_z_scores(v, self.hook_pattern(attend(attention, scores, mask)))
            result = torch.einsum("bphk,hkd->bphd", z, self.W_O)
            if self.cfg.use_attn_result:
                result = self.hook_result(result)
            return result.sum(dim=2) + self.b_O

    return WithoutSoftmax


def _native_without_softmax(shape: Architecture, attention: Attention) -> type:
    from transformer_lens.model_bridge.sources.native.model import NativeAttention

    class WithoutSoftmax(NativeAttention):
        def forward(
            self, hidden_states: Tensor, pattern_fn: Any = None, **others: Any
        ) -> tuple[Tensor, Tensor]:
            _refuse_padding_and_caches(others)
            q, k, v = (
                part(hidden_states).view(*hidden_states.shape[:2], -1, shape.d_head).transpose(1, 2)
                for part in (self.q, self.k, self.v)
            )
            if self.rotary is not None:
                q, k = self.rotary.apply_rope(q, k)
            k, v = (shared.repeat_interleave(self.kv_repeats, dim=1) for shared in (k, v))
            mask = score_mask(shape, q.shape[2], q)
            pattern = attend(attention, q @ k.mT / self.scale + mask, mask)
            pattern = pattern_fn(pattern) if pattern_fn else pattern
            return self.o((pattern @ v).transpose(1, 2).flatten(2)), pattern

    return WithoutSoftmax


def _refuse_padding_and_caches(arguments: dict[str, Any]) -> None:
    """Either would change the length by which the scores are divided."""
    padding = arguments.get("attention_mask")
    if arguments.get("past_kv_cache_entry") or not (padding is None or padding.all()):
        raise InputError(
            "attention without a softmax takes neither padding nor a key cache; pass whole prompts"
        )


def _as_native(shape: Architecture, weights: Weights) -> dict[str, Tensor]:
    """`HookedTransformer`'s parameters, as `NativeModel` names and lays them out."""
    modules = {"embed": "tok_embed", "pos_embed": "pos", "ln_final": "ln_out", "unembed": "head"}
    found = {}
    for name, weight in weights.items():
        module, _, leaf = name.replace("blocks", "layers").rpartition(".")
        kind, _, part = leaf.lstrip("_").partition("_")
        gated = shape.gated_mlp and module.endswith("mlp")
        if gated and leaf == "b_in":  # It follows the gate, where the native MLP has no bias.
            continue
        if gated and leaf == "b_out":
            weight = weight + weights[f"{name[:-3]}in"] @ weights[name.replace("b_out", "W_out")]
        module = modules.get(module, module)
        if part not in ("", "E", "pos", "U"):
            module += f".fc_{part}" if part in ("in", "out") and not gated else f".{part.lower()}"
        if kind == "W" and part not in ("E", "pos"):
            weight = weight.mT.flatten(0, 1) if part in ("Q", "K", "V") else weight.flatten(0, -2).T
        found[f"{module}.{'bias' if kind == 'b' else 'weight'}"] = (
            weight.flatten() if kind == "b" else weight
        )
    return found


@torch.no_grad()
def _copy_into(module: nn.Module, weights: Weights) -> None:
    parameters = dict(module.named_parameters())
    if differ := parameters.keys() ^ weights.keys():
        raise RuntimeError(f"this TransformerLens names its parameters differently: {differ}")
    for name, parameter in parameters.items():
        parameter.copy_(weights[name])
