"""The public calls give on a GPU what they give on the CPU, whatever its settings."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pandas as pd
import pytest
import torch
from tiny_models import bridge, hooked_transformer, save_language_model

import iclprobe
from iclprobe.tasks import Induction
from iclprobe.trained_models.base.seeds import stream

pytestmark = pytest.mark.cuda

TOKENS = Induction(span=2, vocabulary=20)
assert_equal = partial(pd.testing.assert_frame_equal, check_dtype=False, atol=1e-4, rtol=1e-4)


def interventions(model):
    sites, few = ["L0.resid@context-labels", "L0H0.z", "L0H0.pattern@inputs"], {"prompts": 16}
    yield pd.DataFrame(model.predict(model.task.sample(4, stream(0))))
    for engine in ("auto", "hooks"):
        yield iclprobe.patch(model, sites, engine=engine, **few)
        for ablation in ("resample", "mean", "zero"):
            yield iclprobe.ablate(model, sites, ablation=ablation, engine=engine, **few)
    yield iclprobe.interchange(model, sites[0], **few)
    yield iclprobe.subspace_interchange(model, sites[0], steps=2, **few)
    yield iclprobe.attribute(model, sites[1], **few)
    if not model.shape.normalises_stream:
        yield iclprobe.patch_edges(model, **few)
        yield iclprobe.ablate_edges(model, ablation="mean", **few)
        yield iclprobe.attribute(model, steps=2, **few)


def test_interventions_on_every_architecture(any_model):
    for found, expected in zip(*map(interventions, (any_model.to("cuda"), any_model)), strict=True):
        assert_equal(found, expected, atol=1e-7, rtol=1e-7)


@contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("mode", [nullcontext, tf32, partial(torch.autocast, "cuda")])
def test_the_callers_precision_changes_no_result(mode):
    def tables(model):
        return iclprobe.patch(model, "L7H0.z", prompts=64), iclprobe.patch_edges(model, prompts=16)

    with mode():
        found = tables(iclprobe.load("retrieval-mixed", "cuda"))
    for pair in zip(found, tables(iclprobe.load("retrieval-mixed")), strict=True):
        assert_equal(*pair)


@pytest.mark.parametrize("mode", [nullcontext, tf32])
@pytest.mark.parametrize("engine", ["auto", "hooks"])
@pytest.mark.parametrize("kind", ["hooked", "gpt2", "llama"])
def test_a_live_model_is_wrapped_where_it_is(kind, engine, mode, tmp_path):
    if kind == "hooked":
        live = hooked_transformer(d_vocab=TOKENS.symbols)
    else:
        live = bridge(save_language_model(kind, tmp_path))
    sites = ["L0.resid@followers", "L0H1.z@followers", "L1H0.pattern@query"]
    expected = iclprobe.patch(iclprobe.wrap(live, TOKENS), sites, prompts=16)
    with mode():
        model = iclprobe.wrap(live.to("cuda"), TOKENS, engine=engine)
        assert model.device.type == "cuda" and model.is_fused == (engine == "auto")
        assert_equal(iclprobe.patch(model, sites, prompts=16), expected)


def test_a_model_with_a_layer_left_on_the_cpu_is_refused():
    live = hooked_transformer(d_vocab=TOKENS.symbols).to("cuda")
    live.blocks[1].cpu()
    with pytest.raises(iclprobe.InputError, match="spread over cpu and cuda:0"):
        iclprobe.wrap(live, TOKENS)


def test_a_model_is_saved_as_it_is_from_the_cpu(tmp_path):
    model = iclprobe.load("retrieval-vector")
    iclprobe.save(model.to("cuda"), tmp_path)
    assert iclprobe.load(tmp_path).fingerprint() == model.fingerprint()
