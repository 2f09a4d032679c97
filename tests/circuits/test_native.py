import os
import random
import shutil

import pytest
import torch

from iclprobe.analysis.loading import construct
from iclprobe.circuits.engine import native
from iclprobe.circuits.engine.kernel import Kernel
from iclprobe.circuits.engine.run import HookedRun
from iclprobe.circuits.pairs import Pairs
from iclprobe.circuits.patching import changes
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.sites import Site

pytestmark = pytest.mark.lens


def single_sites(model):
    components = ["resid", "z", "pattern"] + ["mlp"] * (not model.shape.attn_only)
    return [
        [Site(component, layer, None, positions)]
        for component in components
        for layer in range(model.shape.n_layers)
        for positions in (None, (1,), (5,), "query-inputs")
    ]


@pytest.fixture
def native_calls(monkeypatch):
    if isinstance(native.library(), str):
        assert not shutil.which("cc"), "there is a compiler, but the build failed"
        pytest.skip("needs a C compiler")
    calls, run = [], Kernel.run
    monkeypatch.setattr(Kernel, "run", lambda *a: calls.append(1) or run(*a))
    return calls


def assert_equals_exact_hooks(model, prompts):
    pairs = Pairs.sample(model.task, "gaussian", "move", prompts, stream(0))
    groups, exact = single_sites(model), model.to(dtype=torch.float64)
    expected = changes(exact, pairs.base, groups, pairs.other, HookedRun)
    assert expected.abs().max() > 1e-3
    found = changes(model, pairs.base, groups, pairs.other)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_the_native_layers_equal_float64_hooks(random_model, native_calls, seed):
    draw = random.Random(seed)
    model = random_model(
        seed,
        dtype=torch.float32,
        n_layers=draw.randint(2, 3),
        n_heads=draw.randint(1, 3),
        d_model=draw.choice([7, 8, 10]),
        d_head=(1, 3, 9)[seed % 3],
        attn_scale=draw.choice([None, 0.7]),
        d_mlp=draw.choice([1, 6, 16]),
        normalization_type=("LN", "LNPre", "RMS", "RMSPre", None)[seed % 5],
        act_fn=("relu", "gelu", "gelu_new", "silu")[seed % 4],
        attn_only=seed in (3, 10, 17),
        attention_dir="bidirectional" if seed in (2, 9, 16) else "causal",
    )
    assert_equals_exact_hooks(model, prompts=draw.choice([1, 8, 19, 35]))
    assert native_calls


def test_they_follow_a_sharp_construction(native_calls):
    assert_equals_exact_hooks(construct("one-sparse,m=3,examples=3"), prompts=9)
    assert native_calls


@pytest.mark.parametrize(
    ("file", "kept", "reason"),
    [
        ("_native*.so", 0.5, "damaged"),
        ("_native*.so", 0, "damaged"),
        ("_native*.so", None, "damaged"),
        ("native.c", 0.9, "out of date"),
        ("_native*.sha256", 0, "not built"),
        ("_native*.sha256", None, "not built"),
    ],
)
def test_a_damaged_build_is_skipped_with_its_reason(
    random_model, native_calls, monkeypatch, tmp_path, file, kept, reason
):
    for path in native._SOURCE.parent.glob("*native*"):
        shutil.copy(path, tmp_path)
    monkeypatch.setattr(native, "_SOURCE", tmp_path / "native.c")
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    for path in tmp_path.glob(file):
        if kept is None:
            path.unlink()
        else:
            os.truncate(path, int(kept * path.stat().st_size))
    model = random_model(dtype=torch.float32)
    assert_equals_exact_hooks(model, prompts=3)
    record = native.accelerator_record(model)
    assert not native_calls and not record["ran"] and reason in record["reason"]


def test_the_record_says_whether_it_ran(random_model, native_calls, monkeypatch):
    model, rotary = (
        random_model(dtype=torch.float32, d_head=4, positional_embedding_type=positions)
        for positions in ("standard", "rotary")
    )
    assert native.accelerator_record(model) == {"ran": False, "reason": "nothing needed it"}
    assert_equals_exact_hooks(rotary, prompts=3)
    assert not native_calls and "plain" in native.accelerator_record(rotary)["reason"]
    with monkeypatch.context() as patched:
        patched.setenv("ICLPROBE_NATIVE", "0")
        assert_equals_exact_hooks(model, prompts=3)
        assert not native_calls and "ICLPROBE" in native.accelerator_record(model)["reason"]
    assert_equals_exact_hooks(model, prompts=3)
    assert native.accelerator_record(model) == {"ran": True}
