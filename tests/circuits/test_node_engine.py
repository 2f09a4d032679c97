"""The fused engine against plain hooks, TransformerLens's own patching, and a sum done by hand."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pandas as pd
import pytest
import torch

from iclprobe.analysis.loading import construct
from iclprobe.circuits.engine import fast
from iclprobe.circuits.engine.fast import FastRun
from iclprobe.circuits.engine.interventions import Patch
from iclprobe.circuits.engine.run import HookedRun
from iclprobe.circuits.pairs import Pairs
from iclprobe.circuits.patching import changes
from iclprobe.tasks import SparseRetrieval, VectorRetrieval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network import model as model_module
from iclprobe.trained_models.network.sites import Site

pytestmark = pytest.mark.lens


def pairs_for(model, counterfactual="move", condition="gaussian", prompts=5):
    return Pairs.sample(model.task, condition, counterfactual, prompts, stream(0))


def random_groups(model, count, draw):
    shape, task = model.shape, model.task
    components = ["resid", "pattern", "z"] + ["mlp"] * (not shape.attn_only)

    def site():
        component = draw.choice(components)
        head = draw.choice([None, *range(shape.n_heads)]) if component in ("pattern", "z") else None
        indices = tuple(draw.sample(range(-1, task.length), draw.randint(1, 2)))
        positions = draw.choice([None, indices, indices, draw.choice(task.regions)])
        return Site(component, draw.randrange(shape.n_layers), head, positions)

    return [[site() for _ in range(draw.randint(1, 3))] for _ in range(count)]


def assert_engines_agree(model, batch, groups, source):
    fused, hooked = (changes(model, batch, groups, source, run) for run in (FastRun, HookedRun))
    assert hooked.abs().max() > 1e-3
    # 4.x computes the norms without parameters in float32.
    torch.testing.assert_close(fused, hooked, atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_architecture_agrees_with_plain_hooks(random_model, seed):
    draw = random.Random(seed)
    model = random_model(
        seed,
        task=draw.choice([SparseRetrieval, VectorRetrieval])(m=3, examples=draw.randint(2, 3)),
        n_layers=draw.randint(1, 4),
        n_heads=draw.randint(1, 3),
        d_head=(3, 6, 14)[seed % 3],  # Narrow heads and wide ones have different kernels.
        normalization_type=("LN", "LNPre", "RMS", "RMSPre", None)[seed % 5],
        act_fn=("relu", "gelu", "gelu_new", "silu")[seed % 4],
        attn_only=draw.random() < 0.25,
        attention_dir="bidirectional" if draw.random() < 0.25 else "causal",
    )
    pairs = pairs_for(model, draw.choice(["move", "relabel"]), draw.choice(model.task.conditions))
    groups = random_groups(model, 24, draw)
    assert_engines_agree(model, pairs.base, groups, pairs.other)
    assert_engines_agree(model, pairs.base, groups[:8], lambda key: torch.tensor(0.0).double())


@pytest.mark.parametrize("condition", ["gaussian", "rademacher"])
def test_the_sharp_construction_agrees_with_plain_hooks(condition):
    model = construct("one-sparse").to(dtype=torch.float64)
    pairs = pairs_for(model, "move", condition)
    assert_engines_agree(model, pairs.base, random_groups(model, 40, random.Random(0)), pairs.other)


def test_positions_may_differ_from_prompt_to_prompt(random_model):
    model = random_model(n_layers=3)
    pairs = pairs_for(model)
    pairs.base.masks["large"] = pairs.base.values[..., 0] > 1
    pairs.base.masks["empty"] = pairs.base.values[..., 0] > 100
    groups = [[Site(part, 0, None, "large")] for part in ("resid", "pattern", "z", "mlp")]
    assert_engines_agree(model, pairs.base, [*groups, [Site("z", 1, 0, "empty")], []], pairs.other)


def test_a_patch_equal_to_the_runs_own_value_undoes_an_earlier_one(random_model):
    model = random_model(n_layers=3)
    pairs = pairs_for(model)
    own, other = FastRun(model, pairs.base), FastRun(model, pairs.other)
    early, late = Site("z", 0), Site("resid", 2)

    def source(key):
        return (own if key[0] == 2 else other).activation(key)

    moved = changes(model, pairs.base, [[early], [early, late]], source)
    assert moved[:, 0].abs().max() > 1e-3
    assert moved[:, 1].abs().max() < 1e-12


def test_chunks_and_stacks_do_not_change_the_result(random_model, monkeypatch):
    model = random_model(n_layers=3, d_head=12)
    pairs, groups = pairs_for(model), random_groups(model, 30, random.Random(0))
    together = changes(model, pairs.base, groups, pairs.other)
    monkeypatch.setattr(fast, "_STACK_BYTES", 0)
    monkeypatch.setattr(model_module, "_CHUNK_BYTES", 0)
    torch.testing.assert_close(changes(model, pairs.base, groups, pairs.other), together)


def test_two_threads_give_the_same_result_and_leave_the_setting(random_model, monkeypatch):
    model, run, used = random_model(n_layers=3), FastRun._stacked, set()
    pairs, groups = pairs_for(model), random_groups(model, 30, random.Random(0))
    alone = changes(model, pairs.base, groups, pairs.other)
    monkeypatch.setattr(
        FastRun, "_stacked", lambda *arguments: used.add(torch.get_num_threads()) or run(*arguments)
    )
    torch.set_num_threads(2)
    try:
        torch.testing.assert_close(changes(model, pairs.base, groups, pairs.other), alone)
        with ThreadPoolExecutor(1) as fresh:
            assert torch.get_num_threads() == fresh.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(1)
    assert used == {1}


@pytest.mark.parametrize(
    ("function", "component", "axes"),
    [
        ("resid_pre", "resid", ("layer", "pos")),
        ("mlp_out", "mlp", ("layer", "pos")),
        ("attn_head_out_by_pos", "z", ("layer", "pos", "head")),
        ("attn_head_out_all_pos", "z", ("layer", "head")),
        ("attn_head_pattern_by_pos", "pattern", ("layer", "head", "pos")),
        ("attn_head_pattern_all_pos", "pattern", ("layer", "head")),
    ],
)
@torch.no_grad()
def test_it_equals_transformer_lens_patching(random_model, function, component, axes):
    from transformer_lens import patching

    model = random_model()
    pairs, hooked, task = pairs_for(model), model.hooked(), model.task
    sizes = {"layer": 2, "head": 2, "pos": task.length}
    cells = pd.DataFrame(product(*(range(sizes[axis]) for axis in axes)), columns=axes)
    before = model.predict(pairs.base)[:, -1:]
    theirs = getattr(patching, f"get_act_patch_{function}")(
        hooked,
        model.encode(pairs.base),
        hooked.run_with_cache(model.encode(pairs.other))[1],
        lambda outputs: pairs.effect(outputs[:, task.readout_positions[-1]] - before)[0],
        index_axis_names=None,
        index_df=cells,
    )
    groups = [
        [Site(component, at["layer"], at.get("head"), (at["pos"],) if "pos" in at else None)]
        for at in cells.to_dict("records")
    ]
    ours = pairs.effect(changes(model, pairs.base, groups, pairs.other))
    assert theirs.abs().max() > 1e-4
    torch.testing.assert_close(ours, theirs.double(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("engine", [FastRun, HookedRun])
def test_a_model_that_can_be_solved_by_hand(random_model, engine):
    """Each layer adds the running mean to a stream of width 1; position 2 is read."""
    sizes = {"d_model": 1, "d_head": 1, "n_heads": 1}
    task = SparseRetrieval(m=3, examples=1)
    model = random_model(task=task, attn_only=True, normalization_type=None, **sizes)
    for name, weight in model.weights.items():
        weight.fill_(name.endswith(("W_E", "W_V", "W_O", "W_U")))
    first = torch.tensor([[1.0, 0, 0]])
    base, other = (task.batch(torch.tensor([[[x, 0.0, 0.0]]]), first) for x in (0.0, 18.0))
    # The other run: z is 18, 9, 6 in layer 0, which makes the stream 36, 9, 6; then z is 17.
    expected = {"L0.resid@0": 23, "L0.resid@1": 0, "L0.z@0": 6, "L0.z@1": 3, "L0.z@2": 8}
    expected |= {"L1.resid@0": 12, "L1.z@1": 0, "L1.z@2": 17, "L0.resid@3": 0, "L1.pattern": 0}
    moved = changes(model, base, [[Site.parse(site)] for site in expected], other, engine)
    assert moved[0].tolist() == pytest.approx(list(expected.values()))


def test_patching_leaves_both_caches_bit_identical(any_model):
    pairs = pairs_for(any_model, prompts=1)  # One prompt, so that slices are contiguous.
    runs = FastRun(any_model, pairs.base), FastRun(any_model, pairs.other)
    before = [{key: value.clone() for key, value in run.cache.items()} for run in runs]
    groups = random_groups(any_model, 40, random.Random(1))
    runs[0].under([Patch(group, runs[1].activation) for group in groups])
    for run, kept in zip(runs, before, strict=True):
        assert all(torch.equal(run.cache[key], value) for key, value in kept.items())
