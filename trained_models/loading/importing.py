"""Models that were trained elsewhere: `HookedTransformer` state dicts, and papers' own runs."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field
from torch import Tensor

from ..base.errors import InputError
from ..base.settings import Settings
from ..network.architecture import Architecture, Attention
from ..network.config import FORMAT, Config
from ..network.model import Model, check_shapes
from ..tasks import Task
from ..tasks.specs import as_task, split_settings
from ..tasks.tokens import TokenTask
from .checkpoint import CONFIG
from .tensor_files import read_tensors, widened
from .vocabulary import token_ids

_BUFFERS = re.compile(r"blocks\.\d+\.attn\.(mask|IGNORE)")
_FEATURES = {
    r"rotary_": "rotary positions",
    r"W_gate$": "gated MLPs",
    r"attn\._W_K$": "heads that share keys",
    r"attn\.[qk]_norm\.": "normalised queries and keys",
    r"ln[12]_post\.": "norms after each layer",
    r"mlp\.ln\.": "a norm inside the MLP",
    r"mlp\.experts\.": "a mixture of experts",
    r"^(pos_)?embed\.(?!W_E$|W_pos$)": "an embedding of its own",
    r"^unembed\.(?!W_U$|b_U$)": "an unembedding of its own",
}
_UNREAD = (
    *("positional_embedding_type", "attn_scores_soft_cap", "output_logits_soft_cap", "final_rms"),
    *("parallel_attn_mlp", "use_local_attn", "scale_attn_by_inverse_layer_idx"),
    *("clip_qkv", "use_logn_attn"),
)
"""Settings that leave no trace in the tensors, and are covered only if they are off."""
_OF_AN_OPTIMISER = re.compile(r"(^|_)lr($|_)|learning_rate|beta|weight_decay|optimi[sz]er")
_OFF, _MAX_NESTING = ("standard", -1, False, None), 3
ONLY_LENGTH = "only_length"
"""In a checkpoint's record: the one length of prompt at which it equals what was imported."""
_WRAP = "give the live model to iclprobe.wrap"


class Untold(Settings):
    """What tensors cannot tell, under `HookedTransformerConfig`'s names."""

    act_fn: str | None = None
    normalization_type: str | None = None
    attention_dir: str = "causal"
    eps: float = 1e-5
    attn_scale: float | None = Field(None, gt=0)
    """What the scores are divided by, if not the root of `d_head`."""


@dataclass(frozen=True)
class Converted:
    """Weights under `HookedTransformer`'s names, with what their source says of them."""

    weights: Mapping[str, Tensor]
    task: Task
    notes: Sequence[str] = ()
    """Sentences on their origin."""
    usual: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Untold` as the source's code has them. `--set` goes before these."""
    attention: Attention = "softmax"
    norm_placement: str = "input"
    is_for_one_length: bool = False
    """Whether they equal their source only on prompts of the task's length."""


@dataclass(frozen=True)
class Importer:
    """Reads the runs of a paper's own training code: folders with weights, and a `config` file."""

    what: str
    config: str
    tensor: str
    """The name of a tensor by which its weights are known."""
    weights_in: Callable[[Path], Path]
    convert: Callable[[Path, Mapping[str, Tensor], Mapping[str, Any], Task | str | None], Converted]
    """It takes the path, its tensors, the rest of the file and the task asked for."""


def import_model(
    source: Path, task: Task | str | None, settings: str, importers: Sequence[Importer]
) -> Model:
    """`settings` gives the fields of `Untold`, as `key=value,key=value`."""
    given = split_settings(settings.split(","), "--set", "act_fn=gelu") if settings else {}
    untold = Untold.parse(given, "--set")
    path = _weights_file(source, importers)
    tensors, around = read_tensors(path)
    known: set[str] = set()
    if importer := next((one for one in importers if one.tensor in tensors), None):
        found = importer.convert(path, tensors, around, task)
    elif "blocks.0.attn.W_Q" not in tensors:
        raise InputError(
            f"{path} has no blocks.0.attn.W_Q or {' or '.join(one.tensor for one in importers)}, "
            "so it is neither a HookedTransformer's state dict nor "
            f"{' nor '.join(one.what for one in importers)}; {_WRAP}"
        )
    elif task is None:
        _require_plain(tensors, path)
        raise InputError(f"{path} does not say what it was trained on; name that with --task")
    else:
        stored = _stored_settings(around, tensors, given, path)
        read = ", ".join(f"{key}={value}" for key, value in stored.items())
        whose = f", whose config has {read}" if read else ""
        note = f"Imported from the state dict {path.name}{whose}."
        found, known = Converted(tensors, as_task(task), [note], stored), {*stored}
    usual = {key: value for key, value in found.usual.items() if not given.get(key)}
    untold = untold.model_copy(update=usual)
    tensors, task = dict(found.weights), found.task
    _require_plain(tensors, path)
    weights = {name: tensor for name, tensor in tensors.items() if not _BUFFERS.fullmatch(name)}
    shape = _architecture(weights, untold, found.norm_placement, path)
    try:
        check_shapes(shape, weights)
        weights = {name: widened(weight) for name, weight in weights.items()}
        if isinstance(task, TokenTask):
            shape, weights = _for_symbols(shape, weights, task)
        notes = *found.notes, _assumptions(untold, {*known, *given}, shape)
        limit = {ONLY_LENGTH: task.length} if found.is_for_one_length else {}
        record = {"origin": " ".join(notes), **limit}
        config = {"format": FORMAT, "task": task, "model": shape, "training": record}
        config["attention"] = found.attention
        return Model(Config.parse(config, f"it does not fit the task {task.name}"), weights)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _weights_file(source: Path, importers: Sequence[Importer]) -> Path:
    if os.path.isfile(source):  # noqa: PTH113 - Path's raises on an overlong name.
        named = [one.weights_in(source.parent) for one in importers if source.name == one.config]
        return named[0] if named else source
    if not os.path.isdir(source):  # noqa: PTH112
        raise InputError(f"there is no file or folder {source}; check the path")
    able = [one for one in importers if (source / one.config).exists()]
    if (source / CONFIG).exists() and not able:
        raise InputError(
            f"{source} has a {CONFIG}: a checkpoint or a Hugging Face model needs no import; "
            "probe it as it is"
        )
    return (able or importers)[0].weights_in(source)


def _stored_settings(
    around: Mapping[str, Any], tensors: Mapping[str, Tensor], given: Mapping[str, Any], path: Path
) -> dict[str, Any]:
    """The fields of `Untold` that are not `given`, from every config of the tensors' sizes."""
    sizes = dict(zip(("d_head", "d_model"), tensors["blocks.0.attn.W_Q"].shape[::-1], strict=False))
    sizes["n_layers"] = sum(name.endswith("attn.W_Q") for name in tensors)
    found: dict[str, Any] = {}
    for cfg in _nested(around):
        if {"n_ctx", "d_head"} <= cfg.keys() and all(cfg.get(k, n) == n for k, n in sizes.items()):
            for key, value in _settings_in(dict(cfg), path).items():
                if key not in given and found.setdefault(key, value) != value:
                    raise InputError(
                        f"{path} has both {key}={found[key]} and {key}={value}; choose with --set"
                    )
    return found


def _settings_in(cfg: dict[str, Any], path: Path) -> dict[str, Any]:
    """Of a `HookedTransformerConfig` that was saved as a dict."""
    if "normalization_type" not in cfg and any(_OF_AN_OPTIMISER.search(str(key)) for key in cfg):
        cfg.pop("eps", None)  # It may be the optimiser's.
    if not str(cfg.get("normalization_type", "LN")).startswith("LN"):
        cfg.pop("final_rms", None)  # It changes nothing then.
    for key in (key for key in _UNREAD if cfg.get(key) not in _OFF):
        raise InputError(f"{path} has {key}={cfg[key]!s:.40}, which import does not read; {_WRAP}")
    found = {key: cfg[key] for key in Untold.model_fields if key in cfg}
    if found.get("attn_scale") == -1:
        del found["attn_scale"]
    if found.get("normalization_type", "") is None:
        found["normalization_type"] = "none"
    found |= {} if cfg.get("use_attn_scale", True) else {"attn_scale": 1}
    return Untold.parse(found, str(path)).model_dump(exclude_unset=True)


def _nested(outer: Mapping[str, Any], depth: int = _MAX_NESTING) -> Iterator[Mapping[str, Any]]:
    yield outer
    for inner in outer.values() if depth else ():
        if isinstance(inner, Mapping):
            yield from _nested(inner, depth - 1)


def _require_plain(tensors: Mapping[str, Tensor], path: Path) -> None:
    for name, tensor in tensors.items():
        found = next((what for pattern, what in _FEATURES.items() if re.search(pattern, name)), "")
        if name.endswith("attn.mask") and tensor.ndim == 2 and not tensor[-1:, :1].all():
            found = "local attention"
        if found:
            raise InputError(f"{path} has {found} ({name}), which import does not read; {_WRAP}")
    if "blocks.0.ln1.b" in tensors and "ln_final.w" in tensors and "ln_final.b" not in tensors:
        raise InputError(f"{path} has final_rms, which import does not read; {_WRAP}")
    if "pos_embed.W_pos" not in tensors:
        raise InputError(f"{path} has no learned positions (pos_embed.W_pos); {_WRAP}")


def _architecture(
    weights: Mapping[str, Tensor], untold: Untold, norm_placement: str, path: Path
) -> Architecture:
    def size(name: str, axis: int) -> int:
        if name not in weights or weights[name].ndim <= axis:
            raise InputError(f"{path} has no usable {name}; save the whole state dict")
        return weights[name].shape[axis]

    def ask(key: str, choices: str) -> InputError:
        return InputError(f"{path} does not tell its {key}; add --set {key}=X, with X {choices}")

    attn_only = "blocks.0.mlp.W_in" not in weights
    if not (attn_only or untold.act_fn):
        raise ask("act_fn", "relu, gelu, gelu_new or silu")
    scaled, shifted = (f"blocks.0.ln1.{part}" in weights for part in "wb")
    norm = untold.normalization_type or ("LN" if shifted else "RMS" if scaled else None)
    if norm is None:
        raise ask("normalization_type", "LNPre, RMSPre or none")
    n_heads, d_model, d_head = (size("blocks.0.attn.W_Q", axis) for axis in range(3))
    fields: dict[str, Any] = {
        "n_layers": sum(name.endswith("attn.W_Q") for name in weights),
        "d_model": d_model,
        "n_heads": n_heads,
        "d_head": d_head,
        "d_mlp": None if attn_only else size("blocks.0.mlp.W_in", 1),
        "n_ctx": size("pos_embed.W_pos", 0),
        "d_vocab": size("embed.W_E", 0),
        "d_vocab_out": size("unembed.W_U", 1),
        "normalization_type": norm,
        "norm_placement": norm_placement,
        "attn_only": attn_only,
    }
    told = untold.model_dump(include={"act_fn", "attention_dir", "eps", "attn_scale"})
    return Architecture.parse(fields | told, str(path))


def _for_symbols(
    shape: Architecture, weights: dict[str, Tensor], task: TokenTask
) -> tuple[Architecture, dict[str, Tensor]]:
    """Only the tokens that stand for the task's symbols: those that `wrap` would choose."""
    ids = token_ids(task, None, min(shape.d_vocab, shape.d_vocab_out))
    answers = ids[: task.outputs]
    kept = {name: weights[name][..., answers] for name in ("unembed.W_U", "unembed.b_U")}
    sizes = {"d_vocab": len(ids), "d_vocab_out": len(answers)}
    return shape.model_copy(update=sizes), weights | kept | {"embed.W_E": weights["embed.W_E"][ids]}


def _assumptions(untold: Untold, known: set[str], shape: Architecture) -> str:
    usual = {
        "act_fn": untold.act_fn,
        "attention_dir": untold.attention_dir,
        "eps": untold.eps if shape.normalization_type else None,
        "attn_scale": f"{shape.attn_scale or shape.d_head**0.5:g}",
    }
    assumed = [f"{key}={value}" for key, value in usual.items() if value and key not in known]
    assumed += ["standard positions (not ALiBi or shortformer)", "global attention"]
    assumed += ["no soft caps", "no scaling of attention by layer", "no final_rms"]
    return (
        "The weights were not processed. Tensors cannot tell these, so they are assumed: "
        f"{', '.join(assumed)}, and each MLP after its attention."
    )
