import os
import random
import shutil
import threading
import time
from functools import partial

import pytest
import torch

import iclprobe
from iclprobe.analysis.loading import construct
from iclprobe.circuits.engine import changes_under, native
from iclprobe.circuits.engine.fast import FastRun
from iclprobe.circuits.engine.interventions import FromKeys, Impose, Patch, SeenFrom
from iclprobe.circuits.engine.kernel import Kernel
from iclprobe.circuits.engine.run import HookedRun
from iclprobe.circuits.engine.threads import in_turns, out_of_turn
from iclprobe.circuits.pairs import Pairs
from iclprobe.circuits.patching import changes
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.forward import keys_of
from iclprobe.trained_models.network.hooks import HOOKS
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


@pytest.fixture(params=range(20))
def drawn(request, random_model):
    """A model of any kind that the accelerator covers, and a number of prompts."""
    seed = request.param
    draw = random.Random(seed)
    model = random_model(
        seed,
        dtype=torch.float32,
        n_layers=draw.randint(2, 4),
        n_heads=draw.randint(1, 3),
        d_model=draw.choice([7, 8, 10, 19]),
        d_head=(1, 3, 9)[seed % 3],
        attn_scale=draw.choice([None, 0.7]),
        d_mlp=draw.choice([1, 6, 16]),
        normalization_type=("LN", "LNPre", "RMS", "RMSPre", None)[seed % 5],
        act_fn=("relu", "gelu", "gelu_new", "silu")[seed % 4],
        attn_only=seed in (3, 10, 17),
        attention_dir="bidirectional" if seed in (2, 9, 16) else "causal",
    )
    return model, draw.choice([1, 8, 19, 35])


def assert_near(found, expected):
    """Without a norm, random weights make the activations large."""
    atol = 2e-4 * max(1, float(expected.abs().max()))
    torch.testing.assert_close(found.double(), expected, atol=atol, rtol=0)


def test_single_patches_equal_float64_hooks(drawn, native_calls):
    assert_equals_exact_hooks(*drawn)
    assert native_calls


def test_every_activation_and_prediction_equals_float64_hooks(drawn, native_calls):
    model, prompts = drawn
    batch, exact = model.task.sample(prompts, stream(0)), model.to(dtype=torch.float64)
    run, hooked = FastRun(model, batch), HookedRun(exact, batch)
    for key in keys_of(model.shape, [*HOOKS, *"qkv"]):
        assert_near(run.activation(key), hooked.activation(key))
    native_calls.clear()
    assert_near(native.accelerated(model).predict(batch), exact.predict(batch))
    assert native_calls


def test_edits_in_several_layers_equal_float64_hooks(drawn, native_calls):
    model, prompts = drawn
    base, donor = (model.task.sample(prompts, stream(seed)) for seed in (0, 1))
    last = model.shape.n_layers - 1

    def positive(batch):
        return (batch.values[:, None, :, 0] > 0).expand(-1, batch.values.shape[1], -1)

    def ends(component, positions):
        return [Site(component, layer, 0, positions) for layer in (0, last)]

    tried = [
        intervention
        for positions in (None, (3, 4), "query-inputs")
        for intervention in (
            Patch(ends("z", positions), donor),
            Patch([*ends("pattern", positions), Site("resid", 1, None, (5,))], donor),
            Patch([Site("z", 0, 0), Site("z" if model.shape.attn_only else "mlp", last)], donor),
            FromKeys(ends("z", positions), positive, donor),
            SeenFrom(ends("z", positions), positive, donor),
            Impose(ends("pattern", positions), lambda batch, patterns: patterns.sqrt()),
        )
    ]
    expected = changes_under(model.to(dtype=torch.float64), base, tried, HookedRun)
    assert expected.abs().max() > 1e-3
    assert_near(changes_under(model, base, tried), expected)


def test_edges_equal_those_in_float64(drawn, native_calls):
    model, _ = drawn
    found, expected = (
        iclprobe.patch_edges(own, condition="gaussian", counterfactual="move", prompts=32)["effect"]
        for own in (model, model.to(dtype=torch.float64))
    )
    assert_near(torch.tensor(found.values), torch.tensor(expected.values))
    assert native_calls


@pytest.mark.parametrize("prompts", [33, 64, 150])
def test_threads_and_chunks_change_nothing(random_model, native_calls, monkeypatch, prompts):
    model = random_model(dtype=torch.float32)
    pairs = Pairs.sample(model.task, "gaussian", "move", prompts, stream(0))

    def results():
        moved = changes(model, pairs.base, single_sites(model), pairs.other)
        return torch.cat([moved, native.accelerated(model).predict(pairs.base)], dim=1)

    whole = results()
    monkeypatch.setattr(type(model), "chunk_size", 32)
    alone = results()
    torch.set_num_threads(3)
    try:
        assert torch.equal(results(), alone) and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
    assert_near(alone, whole)


@pytest.fixture
def in_two_threads(random_model, native_calls, monkeypatch):
    """Runs some interventions on four chunks of prompts."""
    model = random_model(dtype=torch.float32)
    base, donor = (model.task.sample(128, stream(seed)) for seed in (0, 1))
    monkeypatch.setattr(type(model), "chunk_size", 32)
    torch.set_num_threads(2)
    yield lambda keys: changes_under(
        model, base, [FromKeys([Site("z", 0, 0)], partial(keys), donor) for _ in range(20)]
    )
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)


def every_key(batch):
    return torch.ones(len(batch), 1, 1, dtype=torch.bool).expand(-1, *[batch.values.shape[1]] * 2)


def test_a_users_function_never_runs_in_two_threads_at_once(in_two_threads):
    inside, threads = threading.Lock(), set()

    def keys(batch):
        assert inside.acquire(blocking=False)
        threads.add(threading.get_ident())
        time.sleep(0.001)
        inside.release()
        return every_key(batch)

    in_two_threads(keys)
    assert len(threads) == 2


def test_an_error_in_one_job_stops_the_others(in_two_threads):
    started, finished = threading.Event(), []

    def job(fails):
        if fails:
            with out_of_turn():
                started.wait()
            raise KeyError("the user's own")
        started.set()
        for _ in range(10_000):
            with out_of_turn():
                time.sleep(0.001)
        finished.append(True)

    with pytest.raises(KeyError, match="user's own"):
        in_turns(job, [True, False])
    assert not finished


@pytest.mark.parametrize("engine", ["auto", "hooks"])
@pytest.mark.parametrize("name", ["blocks.1.mlp.W_out", "blocks.0.attn.W_K"])
@pytest.mark.parametrize("edit", [torch.Tensor.zero_, lambda weight: weight.data.neg_()])
def test_a_weight_that_is_changed_in_place_counts(random_model, native_calls, engine, name, edit):
    used, fresh = (random_model(dtype=torch.float32, d_head=9) for _ in range(2))
    effects = partial(iclprobe.patch, sites="L0H0.z", prompts=32, engine=engine)
    before = effects(used)
    for model in (used, fresh):
        edit(model.weights[name])
    assert effects(used).equals(effects(fresh)) and not effects(used).equals(before)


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
