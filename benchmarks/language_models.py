"""`gpt2-head-sweep` and `pythia-head-sweep`: every head at the last token, on the IOI prompts.

Every contender pays for its own cached runs, but not for loading its model. It returns each
patch's mean change in the logit difference: Pythia's own change is too near 0 to divide by.
"""

import io
import runpy
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from iclprobe import Site, load
from iclprobe.circuits.patching import changes
from iclprobe.trained_models.loading.pretrained import read_pretrained
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.padding import Padding
from iclprobe.trained_models.tasks import Batch
from iclprobe.trained_models.tasks.prompts.task import logit_difference

from .measure import TOLERANCE, Row, race

ROWS = 24
_WRITERS = ("attn.c_proj", "attention.dense")


def head_sweep(benchmark: str, name: str, rows: int = ROWS, device: str = "cpu") -> list[Row]:
    """Pythia magnifies rounding, so answers may differ by as much as float32 moves one prompt's."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/ioi.py"))
    model: Any = load(name, device, task=example["prompts"](rows))
    pair = [model.task.batch(torch.arange(rows), version) for version in (0, 1)]
    sites = [[Site("z", layer, head, "last")] for layer, head in model.shape.heads]
    _, network = read_pretrained(name, with_tokenizer=False)

    exact = model.to(dtype=torch.float64).predict(pair[0])
    rounding = float((model.predict(pair[0]) - exact).abs().max())
    contenders: dict[str, Callable[[], Tensor]] = {
        "ours": lambda: changes(model, pair[0], sites, pair[1]).mean(dim=0),
        "transformer-lens": partial(transformer_lens, model, model.hooked(), *pair),
        "tuned-hooks": partial(tuned_hooks, model, network.to(device), *pair),
    }
    found = race(benchmark, contenders, TOLERANCE + rounding)
    return [row | {"prompts": rows} for row in found]


def _padding(batch: Batch) -> Padding:
    assert batch.padding is not None  # The frames differ in length.
    return Padding(batch.padding)


@torch.inference_mode()
def transformer_lens(model: Model, hooked: Any, base: Batch, other: Batch) -> Tensor:
    """Its own sweep: a whole run for each head. The prompts are padded on the right."""
    from transformer_lens.patching import generic_activation_patch

    last, far = ((torch.arange(len(b)), _padding(b).positions[:, -1]) for b in (base, other))
    own, theirs = (_padding(batch).packed(model.encode(batch)) for batch in (base, other))

    def metric(logits: Tensor) -> Tensor:
        return logit_difference(logits[last][:, None], base).mean()

    def setter(z: Tensor, index: list[int], donor: Tensor) -> Tensor:
        z[*last, index[1]] = donor[*far, index[1]]
        return z

    _, cache = hooked.run_with_cache(theirs, names_filter=lambda name: name.endswith("hook_z"))
    before, heads = metric(hooked(own)), pd.DataFrame(model.shape.heads)
    with redirect_stderr(io.StringIO()):  # Its progress bar.
        patched = generic_activation_patch(hooked, own, cache, metric, setter, "z", index_df=heads)
    return (patched - before).cpu().double()


@torch.inference_mode()
def tuned_hooks(model: Any, network: Any, base: Batch, other: Batch) -> Tensor:
    """Hugging Face's model on the last token alone, with a layer's heads in one batch."""
    heads = model.shape.n_heads
    writers = [module for name, module in network.named_modules() if name.endswith(_WRITERS)]
    answers = network.get_output_embeddings().weight[base.hidden["answers"]]
    contrast = (answers * base.hidden["signs"][..., None].to(answers)).sum(dim=1)

    def run(batch: Batch, cache: Any = None) -> tuple[Tensor, Any]:
        padding, (start, copies) = _padding(batch), (0, 1) if cache is None else (-1, heads)
        inputs = {
            "input_ids": model.task.grid.ids[batch.values[:, start:, 0].long()],
            "attention_mask": (~padding.cells).long(),
            "position_ids": padding.positions[:, start:],
        }
        repeated = {n: x.repeat_interleave(copies, 0).to(model.device) for n, x in inputs.items()}
        found = network.base_model(**repeated, past_key_values=cache, use_cache=True)
        final = found.last_hidden_state[:, -1].unflatten(0, (-1, copies))
        return (final * contrast[:, None]).sum(dim=-1).mean(dim=0), found.past_key_values

    def put(donor: Tensor, _: Any, inputs: tuple[Tensor]) -> None:
        z = inputs[0].view(len(base), heads, heads, -1)
        z.diagonal(dim1=1, dim2=2).copy_(donor.view(len(base), heads, -1).mT)

    donors: list[Tensor] = []
    hooks = [w.register_forward_pre_hook(lambda _, x: donors.append(x[0][:, -1])) for w in writers]
    run(other)
    for hook in hooks:
        hook.remove()
    before, cache = run(base)
    cache.batch_repeat_interleave(heads)
    patched = []
    for writer, donor in zip(writers, donors, strict=True):
        cache.crop(-1)
        with writer.register_forward_pre_hook(partial(put, donor)):
            patched.append(run(base, cache)[0])
    return (torch.cat(patched) - before).cpu().double()
