import random

import pytest
import torch

from iclprobe.circuits.engine.fast import FastRun
from iclprobe.circuits.engine.run import HookedRun
from iclprobe.circuits.pairs import Pairs
from iclprobe.circuits.patching import ablation_losses, changes
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.sites import Site

pytestmark = pytest.mark.lens


def pairs_for(model, counterfactual="move", prompts=6):
    return Pairs.sample(model.task, "gaussian", counterfactual, prompts, stream(0))


def random_groups(model, count):
    draw, shape = random.Random(0), model.shape
    components = ["resid", "pattern", "z"] + ["mlp"] * (not shape.attn_only)

    def site():
        component = draw.choice(components)
        head = draw.choice([None, *range(shape.n_heads)]) if component in ("pattern", "z") else None
        indices = tuple(draw.sample(range(model.task.length), draw.randint(1, 2)))
        positions = draw.choice([None, indices, indices, draw.choice(model.task.regions)])
        return Site(component, draw.randrange(shape.n_layers), head, positions)

    return [[site() for _ in range(draw.randint(1, 3))] for _ in range(count)]


@pytest.mark.parametrize("counterfactual", ["move", "relabel"])
def test_the_fused_engine_equals_plain_hooks(any_model, counterfactual):
    pairs, groups = pairs_for(any_model, counterfactual), random_groups(any_model, 40)
    fused, hooked = (
        changes(any_model, pairs.base, groups, pairs.other, engine)
        for engine in (FastRun, HookedRun)
    )
    assert hooked.abs().max() > 0.01
    torch.testing.assert_close(fused, hooked, atol=1e-5, rtol=0)


@pytest.mark.parametrize("engine", [FastRun, HookedRun])
def test_the_first_residual_recovers_all_and_a_run_into_itself_nothing(random_model, engine):
    model = random_model()
    pairs = pairs_for(model)
    whole = changes(model, pairs.base, [[Site("resid", 0)]], pairs.other, engine)
    torch.testing.assert_close(
        whole, (model.predict(pairs.other) - model.predict(pairs.base))[:, -1:]
    )
    assert (
        changes(model, pairs.base, random_groups(model, 9), pairs.base, engine).abs().max() < 1e-9
    )


def test_batched_equals_looped(random_model):
    model = random_model()
    pairs, groups = pairs_for(model), random_groups(model, 9)
    looped = [
        changes(model, base, groups, other)
        for base, other in zip(pairs.base.chunks(1), pairs.other.chunks(1), strict=True)
    ]
    torch.testing.assert_close(changes(model, pairs.base, groups, pairs.other), torch.cat(looped))


def test_zero_ablating_a_layers_heads_keeps_its_output_bias(random_model):
    model, headless = random_model(), random_model()
    headless.weights["blocks.0.attn.W_O"].zero_()
    batch = pairs_for(model).base
    table = ablation_losses(model, batch, batch.rolled(), [[Site("z", 0)]], "zero")
    expected = ((headless.predict(batch) - batch.targets)[:, -1] ** 2).mean()
    assert table["loss"].item() == pytest.approx(expected.item())


@pytest.mark.parametrize("kind", ["mean", "resample"])
def test_ablating_the_first_residual_equals_running_other_inputs(random_model, kind):
    model = random_model()
    batch, reference = (model.task.sample(9, stream(seed), "gaussian") for seed in (0, 1))
    table = ablation_losses(model, batch, reference, [[Site("resid", 0)]], kind)
    values = reference.values.mean(0, keepdim=True) if kind == "mean" else reference.values
    outputs = model.network(values, model.task.readout_positions)[:, -1, 0]
    assert table["loss"].item() == pytest.approx(((outputs - batch.targets[:, -1]) ** 2).mean())


def test_the_effect_is_a_share_of_the_ideal_change(random_model):
    pairs = Pairs.sample(random_model().task, "rademacher", "relabel", 64, stream(0))
    table = pairs.effects(pairs.gap[:, None] * torch.tensor([1.0, 0.25, 0.0]))
    assert list(table["effect"]) == pytest.approx([1, 0.25, 0])
    assert 0 < table["pairs"][0] == (pairs.gap != 0).sum() < 64


@pytest.mark.parametrize(
    "site", ["L2H0.z", "L0H2.z", "L0H0.q", "L0.resid@lables", "L0.resid@12", "L0.atn", "L0H0.mlp"]
)
def test_a_site_that_the_model_lacks_raises(random_model, site):
    model = random_model()
    pairs = pairs_for(model)
    with pytest.raises(InputError):
        changes(model, pairs.base, [[Site.parse(site)]], pairs.other)
