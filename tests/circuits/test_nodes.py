import gc
import weakref
from dataclasses import replace

import pandas as pd
import pytest
import torch

from iclprobe.analysis.loading import construct
from iclprobe.circuits.engine.fast import FastRun
from iclprobe.circuits.engine.run import Change, HookedRun
from iclprobe.circuits.interchange import interchange
from iclprobe.circuits.patching import ablate, changes, patch
from iclprobe.circuits.subspace import subspace_interchange
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network import hooks
from iclprobe.trained_models.network.sites import Site

SITES = ["L0H1.z@labels", "L1.resid@context-labels", ["L0.mlp", "L1H0.pattern"]]
CALLS = {
    "patch": lambda model, **more: patch(model, SITES, prompts=16, **more),
    "zero": lambda model, **more: ablate(model, SITES, ablation="zero", prompts=16, **more),
    "mean": lambda model, **more: ablate(model, SITES, ablation="mean", prompts=16, **more),
    "resample": lambda model, **more: ablate(model, SITES, prompts=16, **more),
    "interchange": lambda model, **more: interchange(model, SITES, prompts=16, **more),
    "subspace": lambda model, **more: subspace_interchange(
        model, "L1.resid", condition="gaussian", steps=2, prompts=16, **more
    ),
}


def test_the_constructions_heads_matter_where_the_theory_says():
    sites = ["L1H0.z@labels", "L3H0.pattern@query-prediction", "L1H0.z@inputs"]
    table = patch(construct("one-sparse"), sites, prompts=32)
    assert len(table) == 2 * 2 * 3
    assert list(table["effect"]) == pytest.approx([1, 1, 0] * 4, abs=0.02)
    assert (
        (table["low"] <= table["effect"] + 1e-9) & (table["effect"] <= table["high"] + 1e-9)
    ).all()


def test_ablating_the_constructions_last_head_costs_the_answers_variance():
    sites = ["L3H0.z", "L3H0.z@labels"]
    table = ablate(
        construct("one-sparse"), sites, ablation="zero", condition="gaussian", prompts=256
    )
    assert table["low"][0] < 1 < table["high"][0]
    assert table["rise"][1] == 0


def test_sites_may_be_text_values_or_groups(random_model):
    together = [Site("mlp", 0), "L1H0.z@3,10"]
    options = {"condition": "gaussian", "counterfactual": "move", "prompts": 8}
    table = patch(random_model(), [together, "L0.mlp + L1H0.z@3,10", Site("mlp", 0)], **options)
    assert list(table["site"]) == ["L0.mlp + L1H0.z@3,10"] * 2 + ["L0.mlp"]
    assert table["effect"][0] == pytest.approx(table["effect"][1])
    assert table["effect"][0] != pytest.approx(table["effect"][2])
    alone = patch(random_model(), "L0.mlp", **options)
    assert alone["effect"].item() == pytest.approx(table["effect"][2])


@pytest.mark.lens
@pytest.mark.parametrize("call", ["patch", "zero", "mean", "resample"])
def test_both_engines_give_the_same_table(random_model, call):
    model = random_model()
    pd.testing.assert_frame_equal(CALLS[call](model), CALLS[call](model, engine="hooks"))
    assert "hooked" in model._derived


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_depends_on_its_seed_and_changes_nothing(random_model, call):
    model = random_model()
    state, fingerprint = torch.get_rng_state(), model.fingerprint()
    table = call(model)
    assert table.equals(call(model))
    assert not table.equals(call(model, seed=1))
    assert torch.equal(torch.get_rng_state(), state)
    assert model.fingerprint() == fingerprint
    assert torch.is_grad_enabled()
    assert not torch.is_inference_mode_enabled()


@pytest.mark.parametrize("call", ["patch", "mean", "interchange"])
def test_permuting_the_residual_basis_changes_no_score(random_model, call):
    model = random_model()
    order = torch.randperm(12, generator=stream(0))
    # No other axis of this model has 12 entries.
    permuted = {
        name: weight.index_select(weight.shape.index(12), order) if 12 in weight.shape else weight
        for name, weight in model.weights.items()
    }
    pd.testing.assert_frame_equal(CALLS[call](replace(model, weights=permuted)), CALLS[call](model))


@pytest.mark.lens
@pytest.mark.parametrize("engine", [FastRun, HookedRun])
def test_no_graph_cache_or_model_is_held_afterwards(random_model, engine):
    model, runs = random_model(), []

    class Watched(engine):
        def __init__(self, *arguments):
            assert sum(run() is not None for run in runs) <= 1
            super().__init__(*arguments)
            runs.append(weakref.ref(self))

    for weight in model.weights.values():
        weight.requires_grad_()
    batch = model.task.sample(model.chunk_size + 1, stream(0))
    moved = changes(model, batch, [[Site("z", 0)]], batch.rolled(), Watched)
    assert not moved.requires_grad
    assert [run() for run in runs] == [None] * 4
    held = weakref.ref(model)
    del model
    gc.collect()
    assert held() is None


@pytest.mark.lens
def test_only_the_users_hooks_remain_after_a_patch_fails(random_model):
    model, seen = random_model(), []
    batch = model.task.sample(4, stream(0))
    run = HookedRun(model, batch)
    point = model._hooked.hook_dict["blocks.0.hook_mlp_out"]
    point.add_hook(lambda activation, hook: seen.append(1))
    with pytest.raises(RuntimeError):
        run.under([lambda run: [Change((1, "z"), lambda z, at: z @ torch.zeros(12).double(), ())]])
    seen.clear()
    torch.testing.assert_close(hooks.run_hooked(model, batch, {}), model.predict(batch))
    assert seen == [1]


@pytest.mark.parametrize(
    ("function", "sites", "options", "message"),
    [
        (patch, [], {}, "empty"),
        (patch, [[]], {}, "empty"),
        (patch, [3], {}, "not a site"),
        (patch, None, {}, "not a site"),
        (patch, [[["L0.mlp"]]], {}, "not a site"),
        (patch, "L0.mlp", {"engine": "hook"}, "did you mean 'hooks'"),
        (patch, "L0.mlp", {"counterfactual": "relable"}, "did you mean 'relabel'"),
        (patch, "L0.mlp", {"condition": "mixed"}, "unknown condition"),
        (patch, "L0.mlp", {"prompts": 1}, "at least 2"),
        (ablate, "L0.mlp", {"prompts": 8.0}, "whole number"),
        (ablate, "L0.mlp", {"ablation": "means"}, "did you mean 'mean'"),
        (ablate, "L9.mlp", {"ablation": "mean"}, "the layers are 0 to 1"),
        (interchange, "embed", {}, "end of an edge"),
        (interchange, None, {"prompts": 4}, "at least 16"),
        (subspace_interchange, "L0.mlp", {}, "not one residual site"),
        (subspace_interchange, "L5.resid", {}, "the layers are 0 to 1"),
        (subspace_interchange, "L0.resid", {"rank": 13}, "from 1 to 12"),
        (subspace_interchange, "L0.resid", {"steps": 0}, "at least 1"),
    ],
)
def test_a_mistake_raises_one_line(random_model, function, sites, options, message):
    with pytest.raises(InputError, match=message) as error:
        function(random_model(), sites, **options)
    assert "\n" not in str(error.value)
