"""`wrap`: a live TransformerLens model as a `Model`, on the fused pass if that equals it."""

from contextlib import suppress
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ..base.errors import InputError
from ..base.seeds import stream
from ..network.architecture import MAX_PARAMETERS, Architecture
from ..network.config import FORMAT, Config
from ..network.encodings import Raw
from ..network.forward import ACTIVATIONS
from ..network.hooks import HOOKS
from ..network.model import Model
from ..tasks import Task
from ..tasks.specs import as_task
from .live import Forward, HookedModel, Live, Stop, Unavailable

TOLERANCE = 1e-4
"""For each attention weight, and for each output as a share of the largest."""

_PROMPTS, _EMBEDDED_AT_ONCE = 8, 64
_TANH_GELUS = ("gelu_fast", "gelu_pytorch_tanh")


class _NotCovered(Exception):
    """Why the fused pass cannot stand in for a model, as a clause."""


def wrap(
    model: Any, task: Task | str, *, forward: Forward | None = None, name: str | None = None
) -> Model:
    """Your `HookedTransformer` or `TransformerBridge`, ready to be probed on `task`.

    `model` is left as it was. If the fused engine reproduces its outputs and attention on the
    task's prompts, the result holds a copy of the weights; otherwise it runs `model` itself under
    hooks. `is_fused` says which, and `origin` why.

    `forward` calls `model` in your own way. It takes the prompts' values (batch, position,
    channel), or token ids for a task in text, and returns (batch, position, output).
    """
    task = as_task(task)
    live = Live(model, task, forward)
    samples = [task.sample(_PROMPTS, stream(0, "wrap", c), c) for c in task.conditions]
    values = torch.cat([batch.values for batch in samples])
    outputs, patterns = _observe(live, values)
    _require_working_hooks(live, values[:1])
    sizes = _sizes(live, outputs, patterns)
    name = name or str(getattr(model.cfg, "model_name", None) or "model")
    source = f"This is a {type(model).__name__}"
    try:
        fused = _fused(live, sizes, patterns)
        gap = _require_equal(fused, values, outputs, patterns)
    except _NotCovered as reason:
        origin = f"{source}, run under plain hooks because {reason}. {_processing(model)}"
        shape = Architecture.model_construct(**sizes)
        config = Config.model_construct(
            format=FORMAT, task=task, model=shape, training={"origin": origin}
        )
        refusal = (
            f"{name} runs under plain hooks because {reason}, and edges, circuits, fitted probes "
            "and saving need the fused engine; use probe, patch, ablate or interchange"
        )
        return HookedModel(config, Unavailable(refusal), name, live=live)
    origin = (
        f"{source}, copied to the fused engine, whose outputs and attention on {len(values)} "
        f"prompts are within {gap:.0e} of the original's. {_processing(model)}"
    )
    if live.ids is not None:
        origin += f" The copy has only the {len(live.ids):,} tokens that the task uses."
    config = fused.config.model_copy(update={"training": {"origin": origin}})
    return Model(config, fused.weights, name)


def _observe(live: Live, values: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs, and the attention as [layer, batch, head, query, key]."""
    seen: list[Tensor] = []
    layers, length = len(live.module.blocks), live.task.length
    names = [f"blocks.{layer}.{HOOKS['pattern']}" for layer in range(layers)]
    hooks = [(name, lambda pattern, hook: seen.append(pattern.clone())) for name in names]
    outputs = live.attempt(live.encode(values), hooks)
    expected = (len(values), live.module.cfg.n_heads, length, length)
    if [tuple(pattern.shape) for pattern in seen] != [expected] * layers:
        raise InputError(
            f"a run did not give one attention pattern of {length} by {length} in each of the "
            f"model's {layers} layers; call it once, with a token for each of the task's"
        )
    if not outputs.isfinite().all():
        raise InputError("the model gives NaN or infinite outputs; use one that did not diverge")
    return outputs, torch.stack(seen)


def _require_working_hooks(live: Live, values: Tensor) -> None:
    """Some hooks only show an activation. A patch there would silently have no effect."""
    last, inputs = len(live.module.blocks) - 1, live.encode(values)
    for component, hook_name in HOOKS.items():
        if component != "mlp" or not live.module.cfg.attn_only:
            name = f"blocks.{last}.{hook_name}"
            if not live.attempt(inputs, [(name, lambda x, hook: x * torch.nan)]).isnan().any():
                raise InputError(f"the model ignores edits at {name}, so it cannot be patched")


def _sizes(live: Live, outputs: Tensor, patterns: Tensor) -> dict[str, Any]:
    cfg = live.module.cfg
    return {
        **{key: getattr(cfg, key) for key in ("d_model", "n_heads", "d_head", "attn_only")},
        "n_layers": len(patterns),
        "d_mlp": None if cfg.attn_only else cfg.d_mlp,
        "n_ctx": live.task.length,
        "d_vocab": Raw().features(live.task),
        "d_vocab_out": outputs.shape[-1],
        "attention_dir": "bidirectional" if patterns.triu(1).any() else "causal",
    }


def _fused(live: Live, sizes: dict[str, Any], patterns: Tensor) -> Model:
    """The model as the fused pass would compute it. Only a comparison shows that it does."""
    cfg = live.module.cfg
    act_fn = None if cfg.attn_only else "gelu_new" if cfg.act_fn in _TANH_GELUS else cfg.act_fn
    positions = getattr(cfg, "positional_embedding_type", "standard")
    obstacles = {
        f"it has {positions} positions": positions != "standard",
        "it has gated MLPs": getattr(cfg, "gated_mlp", False),
        "its heads share keys": getattr(cfg, "n_key_value_heads", None) not in (None, cfg.n_heads),
        f"its activation is {act_fn}": act_fn is not None and act_fn not in ACTIVATIONS,
        f"it computes in {live.sample.dtype}": live.sample.dtype.itemsize < 4,
        f"it has over {MAX_PARAMETERS:,} parameters": (
            Architecture.model_construct(**sizes).parameters > MAX_PARAMETERS
        ),
    }
    if found := [reason for reason, holds in obstacles.items() if holds]:
        raise _NotCovered(" and ".join(found))
    sums_to_one = (patterns.sum(dim=-1) - 1).abs().max() < TOLERANCE
    kinds = {"act_fn": act_fn, "normalization_type": cfg.normalization_type, "eps": cfg.eps}
    settings = {"format": FORMAT, "task": live.task, "model": sizes | kinds}
    try:
        config = Config.parse(settings | {"attention": "softmax" if sums_to_one else "relu"}, "")
        shapes = config.model.shapes()
        weights = _embedding(live)
        weights |= {n: _weight(live, n, size) for n, size in shapes.items() if n not in weights}
        return Model(config, weights)
    except InputError:
        raise _NotCovered("its weights are not those of a plain transformer") from None


def _embedding(live: Live) -> dict[str, Tensor]:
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
    return {"embed.W_E": torch.cat(firsts)[:, 0] - blank[0], "pos_embed.W_pos": blank}


def _weight(live: Live, name: str, size: tuple[int, ...]) -> Tensor:
    try:
        weight = reduce(getattr, name.split("."), live.module)
    except (AttributeError, ValueError, RuntimeError):
        raise _NotCovered(f"it has no {name}") from None
    if weight is None:  # A layer without a bias.
        return live.sample.new_zeros(size)
    if name.startswith("unembed.") and live.ids is not None:
        weight = weight[..., live.ids[: live.task.outputs]]
    return weight.detach().clone(memory_format=torch.contiguous_format)


@torch.no_grad()
def _require_equal(fused: Model, values: Tensor, outputs: Tensor, patterns: Tensor) -> float:
    """The largest difference. Attention is compared too, as the outputs may hardly depend on it."""
    network, task, gaps = fused.network, fused.task, []
    resid = network.embed(Raw().of_values(task, values).to(fused.device, fused.dtype))
    for block, theirs in zip(network.blocks, patterns, strict=True):
        q, k, v = block.qkv(resid)
        pattern = block.pattern(q, k, network.mask(task.length))
        gaps.append((pattern - theirs).abs().max() / theirs.max().clamp(min=1))
        resid = resid + block.attn_out(pattern @ v)
        if not fused.shape.attn_only:
            resid = resid + block.mlp(resid)
    ours = network.unembed(resid[:, list(task.readout_positions)])
    gaps.append((ours - outputs).abs().max() / outputs.abs().max().clamp(min=1e-30))
    if not (gap := float(torch.stack(gaps).max())) <= TOLERANCE:
        raise _NotCovered(f"a plain transformer with its weights differs from it by {gap:.0e}")
    return max(gap, torch.finfo(fused.dtype).eps)


def _processing(model: Any) -> str:
    """iclprobe folds and centres nothing, but TransformerLens may have on loading."""
    if getattr(model, "_weights_processed", False):
        return "TransformerLens had processed its weights (compatibility mode); iclprobe did not."
    if getattr(model.cfg, "original_architecture", None) and not hasattr(model, "original_model"):
        return "TransformerLens may have processed its weights on loading; iclprobe did not."
    return "Its weights were not processed."
