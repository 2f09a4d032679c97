"""Each kind of intervention, on both engines, against TransformerLens's own hooks."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import iclprobe
from iclprobe import Edge, InputError, Site
from iclprobe.circuits.engine import ablated, changes_under
from iclprobe.circuits.engine.fast import FastRun
from iclprobe.circuits.engine.interventions import (
    Confine,
    FromKeys,
    Impose,
    Patch,
    SeenFrom,
    Together,
)
from iclprobe.circuits.engine.run import HookedRun
from iclprobe.circuits.engine.wiring import Rewire, Wiring
from iclprobe.trained_models.base.seeds import stream

pytestmark = pytest.mark.lens

assert_close = partial(torch.testing.assert_close, atol=1e-5, rtol=1e-5)
both_engines = pytest.mark.parametrize("engine", [FastRun, HookedRun])


def prompts(model):
    return (model.task.sample(5, stream(seed)) for seed in (0, 1))


def positive(batch):
    """Keys that differ from prompt to prompt."""
    return (batch.values[:, None, :, 0] > 0).expand(-1, batch.values.shape[1], -1)


def everything(batch):
    return torch.ones_like(positive(batch))


def labels(batch):
    return everything(batch) & batch.mask("labels")[:, None]


@torch.no_grad()
def seen_by_brute_force(model, base, donor, queries):
    """Layer by layer: swap the keys for every query, and keep the chosen queries' outputs."""
    hooked, features = model.hooked(), model.encode(base)
    theirs, keys = (
        hooked.run_with_cache(model.encode(donor))[1],
        positive(base)[:, 0, :, None, None],
    )
    where, outputs = base.mask(queries)[..., None, None], []
    for layer in range(model.shape.n_layers):
        names = [f"blocks.{layer}.attn.hook_{name}" for name in "kv"]
        swaps = [(n, lambda x, hook, n=n: torch.where(keys, theirs[n], x)) for n in names]
        name = f"blocks.{layer}.attn.hook_z"
        with hooked.hooks(fwd_hooks=outputs + swaps):
            z = hooked.run_with_cache(features)[1][name]
        outputs.append((name, lambda x, hook, z=z: torch.where(where, z, x)))
    moved = hooked.run_with_hooks(features, fwd_hooks=outputs) - hooked(features)
    return moved[:, model.task.readout_positions[-1], :1]


@both_engines
def test_chosen_queries_alone_see_other_keys_and_values(any_model, engine):
    base, donor = prompts(any_model)
    sites = [Site("z", layer, None, "query-inputs") for layer in range(any_model.shape.n_layers)]
    expected = seen_by_brute_force(any_model, base, donor, "query-inputs")
    assert expected.abs().max() > 1e-4
    seen = SeenFrom(sites, positive, donor)
    assert_close(changes_under(any_model, base, [seen], engine, size=2), expected)


@both_engines
@torch.no_grad()
def test_a_heads_output_from_chosen_keys_is_the_donors(any_model, engine):
    (base, donor), hooked = prompts(any_model), any_model.hooked()

    def part(batch):
        cache = hooked.run_with_cache(any_model.encode(batch))[1]
        pattern, v = (cache[f"blocks.0.attn.hook_{name}"] for name in ("pattern", "v"))
        return (pattern[:, 0] * (positive(base) | positive(donor))) @ v[:, :, 0]

    def edit(z, hook, gap=(part(donor) - part(base)) * base.mask("inputs")[..., None]):  # noqa: B008
        return torch.cat([z[:, :, :1] + gap[:, :, None], z[:, :, 1:]], dim=2)

    features = any_model.encode(base)
    moved = hooked.run_with_hooks(features, fwd_hooks=[("blocks.0.attn.hook_z", edit)])
    expected = (moved - hooked(features))[:, 10, :1]
    assert expected.abs().max() > 1e-4
    given = FromKeys([Site("z", 0, 0, "inputs")], positive, donor)
    assert_close(changes_under(any_model, base, [given], engine, size=2), expected)


def test_the_output_from_every_key_is_the_whole_output(any_model):
    base, donor = prompts(any_model)
    sites = [Site("z", layer, 0) for layer in range(any_model.shape.n_layers)]
    parts = [
        FromKeys([site.at(where) for site in sites], everything, donor)
        for where in ("inputs", "labels")
    ]
    tried = [Patch(sites, donor), FromKeys(sites, everything, donor), Together(parts)]
    moved = changes_under(any_model, base, tried)
    assert moved.abs().max() > 1e-3
    assert_close(moved, moved[:, :1].expand_as(moved))


def test_interventions_of_several_kinds_and_sources_combine(any_model):
    (base, donor), last = prompts(any_model), any_model.shape.n_layers - 1
    each = [
        Patch([Site("z", 0, 0, (3,))], ablated(any_model, donor, "mean")),
        Patch([Site("pattern", last, 0, "query-prediction")], donor),
        SeenFrom([Site("z", 0, None, (4, 9))], labels, donor),
        FromKeys([Site("z", last, 0, "prediction")], positive, base.rolled()),
    ]
    if any_model.config.attention != "linear":
        each.append(Confine([Site("pattern", 0, 0, (5, 8))], everything, labels))
    tried = [*each, Together(each), Together(each[::-1]), Together(each[1::2]), Together([])]
    fast, hooked = (changes_under(any_model, base, tried, run) for run in (FastRun, HookedRun))
    assert hooked[:, -2].abs().max() > 1e-4
    assert_close(fast, hooked)


def test_heads_of_one_layer_take_different_sources_together(random_model):
    model = random_model()
    base, donor = prompts(model)
    mixed = FastRun(model, donor).activation((0, "z")) * torch.tensor([1, 0])[:, None, None]
    parts = [
        FromKeys([Site("z", 0, 0)], everything, donor),
        Patch([Site("z", 0, 1)], ablated(model, donor, "zero")),
    ]
    moved = changes_under(model, base, [Patch([Site("z", 0)], lambda key: mixed), Together(parts)])
    assert_close(moved[:, 0], moved[:, 1])


def test_interventions_that_would_undo_or_double_each_other_are_refused(random_model):
    model, sites, edges = random_model(), [Site("z", 1, 0)], [Edge.parse("L0H0.z -> L1H0.v")]
    base, donor = prompts(model)
    for parts, message in (
        ([Patch(sites, donor), FromKeys(sites, everything, donor)], "same place"),
        ([SeenFrom(sites, keys, donor) for keys in (positive, labels)], "same place"),
        ([Patch([Site("z", 0, 0)], donor), Rewire(Wiring(model, edges), edges, donor)], "one set"),
    ):
        with pytest.raises(InputError, match=message):
            changes_under(model, base, [Together(parts)])


def test_confining_a_head_to_one_key_makes_it_copy_that_value(random_model):
    model = random_model()
    base, _ = prompts(model)
    values = FastRun(model, base).activation((0, "v"))

    def first(batch):
        return everything(batch) & (torch.arange(12) == 0)

    sites = [Site("z", 0, 1)]
    tried = [Confine(sites, everything, first), Patch(sites, lambda key: values[:, :, :1])]
    confined, copied = changes_under(model, base, tried).unbind(dim=1)
    assert copied.abs().max() > 1e-3
    assert_close(confined, copied)


def test_signed_attention_has_no_knockout(random_model):
    model = random_model(attention="linear")
    with pytest.raises(InputError, match="signed and have no mass"):
        changes_under(model, next(prompts(model)), [Confine([Site("z", 0)], everything, labels)])


@pytest.mark.parametrize("placement", ["stream-before", "stream-after"])
def test_a_normalised_stream_has_nodes_and_no_edges(random_model, placement):
    model = random_model(norm_placement=placement)
    for call in (iclprobe.patch_edges, iclprobe.ablate_edges, iclprobe.discover_circuit):
        with pytest.raises(InputError, match=r"no sum of what .* has no edges"):
            call(model, prompts=16)
    table = iclprobe.attribute(model, prompts=16)
    assert table["site"].nunique() == 6 and table["effect"].abs().max() > 0


def test_a_parallel_mlp_does_not_read_its_own_layers_heads(random_model):
    with pytest.raises(InputError, match="must be computed before"):
        iclprobe.patch_edges(random_model(parallel_attn_mlp=True), "L0H0.z -> L0.mlp", prompts=4)


@both_engines
def test_a_constant_in_a_softmax_heads_values_changes_no_patch_through_keys(random_model, engine):
    model = random_model()
    bias, out = model.weights["blocks.0.attn.b_V"], model.weights["blocks.0.attn.W_O"]
    folded = {
        "blocks.0.attn.b_V": 0 * bias,
        "blocks.0.attn.b_O": model.weights["blocks.0.attn.b_O"]
        + bias.flatten() @ out.flatten(0, 1),
    }
    base, donor = prompts(model)

    def moved(model, rests):
        resting = ablated(model, base, "mean") if rests else None
        patch = FromKeys([Site("z", 0, 0, "prediction")], labels, donor, resting=resting)
        return changes_under(model, base, [patch], engine)

    twin = replace(model, weights={**model.weights, **folded})
    assert_close(moved(model, True), moved(twin, True))
    assert (moved(model, False) - moved(twin, False)).abs().max() > 1e-4


@both_engines
@torch.no_grad()
def test_an_imposed_pattern_takes_the_heads_place(random_model, engine):
    model = random_model()
    (base, _), hooked = prompts(model), model.hooked()

    def swap(pattern, hook):
        return torch.where(base.mask("inputs")[:, None, :, None], pattern.flip(1), pattern)

    features = model.encode(base)
    moved = hooked.run_with_hooks(features, fwd_hooks=[("blocks.0.attn.hook_pattern", swap)])
    expected = (moved - hooked(features))[:, 10, :1]
    sites = [Site("pattern", 0, head, "inputs") for head in (0, 1)]
    imposed = Impose(sites, lambda batch, patterns: patterns.flip(1))
    assert expected.abs().max() > 1e-4
    assert_close(changes_under(model, base, [imposed], engine, size=2), expected)


def test_remembered_runs_are_made_once_and_give_the_same_changes(random_model, monkeypatch):
    from iclprobe.circuits import engine

    model, generator = random_model(), stream(0)
    batch, other = (model.task.sample(6, generator) for _ in range(2))
    patches = [[Patch([Site("z", layer, 0)], other)] for layer in (0, 1)]
    monkeypatch.setattr(type(model), "chunk_size", 2)
    expected = [changes_under(model, batch, own) for own in patches]
    monkeypatch.setattr(engine, "_KEPT_PER_PARAMETER", 10**9)
    monkeypatch.setattr(engine, "_MAX_KEPT_BYTES", 2 * 5 * model.bytes_per_prompt)
    remembering, made, fastest = engine.Remembering(model, batch, [other], 1), [], engine.fastest
    monkeypatch.setattr(engine, "fastest", lambda *given: made.append(given[2]) or fastest(*given))
    for own, moved in zip(patches, expected, strict=True):
        assert changes_under(model, batch, own, remembering).equal(moved)
    assert [prompts.stop for prompts in made] == [2, 4, 6, 6]
    for own in (batch, other, batch.rolled()):
        torch.testing.assert_close(remembering.predict(own), model.predict(own)[:, -1])
    assert [prompts.stop for prompts in made[4:]] == [6, 6, 2, 4, 6]
    del made[4:]
    with remembering.with_more_room():
        for own, moved in zip(patches, expected, strict=True):
            assert changes_under(model, batch, own, remembering).equal(moved)
    assert [prompts.stop for prompts in made[4:]] == [6] and not remembering.runs
