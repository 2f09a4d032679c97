"""The `gpt2` and `EncoderTF` of a run, as the same functions under `HookedTransformer`'s names."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.loading.importing import Converted
from iclprobe.trained_models.loading.tensor_files import widened
from iclprobe.trained_models.tasks import Task
from iclprobe.trained_models.tasks.base import MAX_TOKENS

from .run_config import CONFIG, Backbone

READ_IN = "_read_in.weight"

_UNUSED = re.compile(r"_backbone\.(wte\.weight|h\.\d+\.attn\.(masked_)?bias)")
"""The token table, which `inputs_embeds` bypasses, and the masks that older releases saved."""


class _Stored:
    """A file's tensors. Each is taken once, in the shape that the config implies."""

    def __init__(self, tensors: Mapping[str, Tensor], path: Path) -> None:
        self.left, self.path = dict(tensors), path

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self.left or self.left[name].shape != shape:
            got = f"has shape {tuple(self.left[name].shape)}" if name in self.left else "is missing"
            raise InputError(
                f"{self.path}: {name} {got}, and {CONFIG} implies {shape}; use the run's own config"
            )
        return widened(self.left.pop(name))

    def pair(self, name: str, *shape: int) -> tuple[Tensor, Tensor]:
        """The weight and bias of a norm, or of one of GPT-2's maps, which are [in, out]."""
        return self.take(f"{name}.weight", *shape), self.take(f"{name}.bias", shape[-1])

    def linear(self, name: str, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
        """The same of an `nn.Linear`, which is stored as [out, in]."""
        return self.take(f"{name}.weight", outputs, inputs).T, self.take(f"{name}.bias", outputs)


def converted(sizes: Backbone, tensors: Mapping[str, Tensor], path: Path, task: Task) -> Converted:
    stored = _Stored(tensors, path)
    model = (_gpt2 if sizes.family == "gpt2" else _encoder)(sizes, stored, task)
    if extra := [name for name in stored.left if not _UNUSED.fullmatch(name)]:
        raise InputError(
            f"{path} has {extra[0]!r}, for which {CONFIG} has no place; use the run's own config"
        )
    return model


def _ends(stored: _Stored, channels: int, positions: Tensor) -> dict[str, Tensor]:
    """The read-in and the read-out. An embedding has no bias, so the read-in's joins `W_pos`."""
    W_E, b_E = stored.linear("_read_in", channels, positions.shape[1])
    W_U, b_U = stored.linear("_read_out", positions.shape[1], 1)
    return {
        "embed.W_E": W_E,
        "pos_embed.W_pos": positions + b_E,
        "unembed.W_U": W_U,
        "unembed.b_U": b_U,
    }


def _gpt2(sizes: Backbone, stored: _Stored, task: Task) -> Converted:
    width, heads, pair = sizes.n_embd, sizes.n_head, stored.pair
    positions = stored.take("_backbone.wpe.weight", 2 * sizes.n_positions, width)
    weights = _ends(stored, sizes.n_dims, positions)
    weights["ln_final.w"], weights["ln_final.b"] = pair("_backbone.ln_f", width)
    for layer in range(sizes.n_layer):
        theirs, own = f"_backbone.h.{layer}", {}
        own["ln1.w"], own["ln1.b"] = pair(f"{theirs}.ln_1", width)
        own["ln2.w"], own["ln2.b"] = pair(f"{theirs}.ln_2", width)
        own["mlp.W_in"], own["mlp.b_in"] = pair(f"{theirs}.mlp.c_fc", width, 4 * width)
        own["mlp.W_out"], own["mlp.b_out"] = pair(f"{theirs}.mlp.c_proj", 4 * width, width)
        W_O, own["attn.b_O"] = pair(f"{theirs}.attn.c_proj", width, width)
        own["attn.W_O"] = W_O.view(heads, -1, width)
        W_QKV, b_QKV = pair(f"{theirs}.attn.c_attn", width, 3 * width)
        for index, part in enumerate("QKV"):
            own[f"attn.W_{part}"] = W_QKV.view(width, 3, heads, -1)[:, index].transpose(0, 1)
            own[f"attn.b_{part}"] = b_QKV.view(3, heads, -1)[index]
        weights |= {f"blocks.{layer}.{name}": weight for name, weight in own.items()}
    return Converted(weights, task, usual={"act_fn": "gelu_new"})


def _encoder(sizes: Backbone, stored: _Stored, task: Task) -> Converted:
    """One unmasked, unscaled head with no biases and no W_O, and a norm after each sum."""
    width, length = sizes.n_embd, task.length
    blocks: dict[str, Tensor] = {}
    # Our ReLU attention divides by the number of tokens, and our softmax does not. Where the run
    # does the opposite, W_O makes up for it, which is right at one length only.
    gain = length ** ((sizes.encoder_activation == "relu") - sizes.normalize_attn)
    for layer in range(sizes.n_layer):
        own = {}
        for part, theirs in zip("QKV", ("_queries", "_keys", "_values"), strict=True):
            W = stored.take(f"{theirs}.{layer}.weight", width, width)
            own[f"attn.W_{part}"], own[f"attn.b_{part}"] = W.T[None], W.new_zeros(1, width)
        own["attn.W_O"] = gain * torch.eye(width, dtype=W.dtype)[None]
        own["attn.b_O"] = W.new_zeros(width)
        own["ln1.w"], own["ln1.b"] = stored.pair(f"_lns_1.{layer}", width)
        own["ln2.w"], own["ln2.b"] = stored.pair(f"_lns_2.{layer}", width)
        own["mlp.W_in"], own["mlp.b_in"] = stored.linear(f"_mlps.{layer}.0", width, width)
        own["mlp.W_out"], own["mlp.b_out"] = stored.linear(f"_mlps.{layer}.2", width, width)
        blocks |= {f"blocks.{layer}.{name}": weight for name, weight in own.items()}
    notes = [
        "An EncoderTF has one head a layer, whatever n_head says. It has no positions, so each "
        "row of W_pos is the read-in's bias."
    ]
    if gain == 1:
        # No tensor vouches for n_positions, and their model takes longer prompts too.
        longest = max(length, min(sizes.n_positions, MAX_TOKENS))
    else:
        longest = length
        notes.append(
            f"With {sizes.encoder_activation} and normalize_attn {sizes.normalize_attn}, the copy "
            f"equals it on prompts of {length} tokens only; import it again for another length."
        )
    return Converted(
        _ends(stored, sizes.n_dims + 1, W.new_zeros(longest, width)) | blocks,
        task,
        notes,
        usual={"act_fn": "relu", "attention_dir": "bidirectional", "attn_scale": 1},
        attention=sizes.encoder_activation,
        norm_placement="stream-after",
        is_for_one_length=gain != 1,
    )
