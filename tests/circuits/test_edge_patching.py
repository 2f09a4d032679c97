import random
from functools import partial

import pytest
import torch

from iclprobe.analysis.loading import construct
from iclprobe.circuits.edges import circuit_changes, edge_changes
from iclprobe.circuits.engine import ABLATIONS, ablated
from iclprobe.circuits.engine.graph import all_edges, sources
from iclprobe.circuits.engine.run import HookedRun
from iclprobe.circuits.engine.wiring import chunk_size
from iclprobe.circuits.pairs import Pairs
from iclprobe.circuits.patching import changes
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.sites import Edge, Site
from iclprobe.trained_models.tasks import Batch

assert_close = partial(torch.testing.assert_close, atol=1e-5, rtol=0)


def pairs_for(model, counterfactual="move", prompts=5, condition="gaussian"):
    return Pairs.sample(model.task, condition, counterfactual, prompts, stream(0))


def random_groups(model, count, placed=True):
    """Single edges, a few, and most of the model; some repeated at other positions."""
    draw, edges = random.Random(0), all_edges(model.shape)

    def edge():
        whole = draw.choice(edges)
        indices = tuple(draw.sample(range(model.task.length), 2))
        positions = draw.choice([None, None, indices, draw.choice(model.task.regions)])
        if not placed:
            return whole
        if draw.random() < 0.5:
            return Edge(whole.source.at(positions), whole.target)
        return Edge(whole.source, whole.target.at(positions))

    return [[edge() for _ in range(draw.choice([1, 1, 4, len(edges)]))] for _ in range(count)]


class SplitInputs:
    """Edge patching by TransformerLens's own hooks. It shares no code with the engine."""

    def __init__(self, model):
        self.model, self.hooked = model, model.hooked()
        if type(self.hooked).__name__ != "HookedTransformer":
            pytest.skip("a native TransformerLens 4.x model has no split-input hooks")
        self.hooked.cfg.ungroup_grouped_query_attention = True
        self.hooked.set_use_attn_result(True)
        self.hooked.set_use_split_qkv_input(True)
        if not model.shape.attn_only:
            self.hooked.set_use_hook_mlp_in(True)

    def name(self, site):
        hook = {"z": "attn.hook_result", "mlp": "hook_mlp_out"}.get(site.component)
        return f"blocks.{site.layer}.{hook}" if hook else "blocks.0.hook_resid_pre"

    def output(self, cache, site):
        value = cache[self.name(site)]
        return value if site.head is None else value[:, :, site.head]

    def input_name(self, site):
        if site.component == "readout":
            return f"blocks.{self.model.shape.n_layers - 1}.hook_resid_post"
        hook = "hook_mlp_in" if site.component == "mlp" else f"hook_{site.component}_input"
        return f"blocks.{site.layer}.{hook}"

    @torch.no_grad()
    def changes(self, batch, groups, other, ablation="resample"):
        _, cache = self.hooked.run_with_cache(self.model.encode(other))
        replace = {"resample": torch.clone, "zero": torch.zeros_like}.get(
            ablation, partial(torch.mean, dim=0, keepdim=True)
        )
        cache = {name: replace(value) for name, value in cache.items()}
        predictions = torch.stack([self.run(batch, group, cache) for group in [[], *groups]], dim=1)
        return predictions[:, 1:] - predictions[:, :1]

    def run(self, batch, edges, cache):
        live, masks = {}, {}
        for edge in edges:
            ends = edge.source.at(None), edge.target.at(None)
            masks[ends] = edge.source.mask(batch) & edge.target.mask(batch) | masks.get(ends, False)

        def record(value, hook):
            live[hook.name] = value.clone()

        def patch(source, target, value, hook):
            value, gap = value.clone(), self.output(cache, source) - self.output(live, source)
            read = value if target.head is None else value[:, :, target.head]
            read += gap * masks[source, target][..., None]
            return value

        hooks = [(name, record) for name in {self.name(source) for source, _ in masks}]
        hooks += [(self.input_name(ends[1]), partial(patch, *ends)) for ends in masks]
        outputs = self.hooked.run_with_hooks(self.model.encode(batch), fwd_hooks=hooks)
        return outputs[:, self.model.task.readout_positions[-1], 0]


@pytest.mark.lens
def test_edge_patching_equals_split_input_hooks(summing_model):
    pairs, reference = pairs_for(summing_model, "relabel"), SplitInputs(summing_model)
    unrelated, groups = (
        summing_model.task.sample(5, stream(1)),
        random_groups(summing_model, 20),
    )
    # A relabelled prompt starts as the base does, so its first positions are not recomputed.
    cases = [(pairs.other, "resample"), *[(unrelated, kind) for kind in ABLATIONS]]
    for (other, ablation), part in zip(
        cases, (groups, *[groups[i::4] for i in range(3)]), strict=True
    ):
        expected = reference.changes(pairs.base, part, other, ablation)
        assert expected.abs().max() > 0.01
        values = ablated(summing_model, other, ablation)
        assert_close(edge_changes(summing_model, pairs.base, part, values), expected)


@pytest.mark.lens
def test_every_single_edge_equals_split_input_hooks_in_float32(random_model):
    model = random_model(dtype=torch.float32, n_layers=3)
    pairs, groups = pairs_for(model, "relabel"), [[edge] for edge in all_edges(model.shape)]
    expected = SplitInputs(model).changes(pairs.base, groups, pairs.other).double()
    assert_close(edge_changes(model, pairs.base, groups, pairs.other), expected, atol=1e-4)


@pytest.mark.lens
@pytest.mark.parametrize("name", ["one-sparse", "vector"])
def test_a_sharp_construction_equals_split_input_hooks(name):
    model = construct(name).to(dtype=torch.float64)
    pairs = pairs_for(model, "relabel", 3)
    groups = [[edge] for edge in model.config.circuit.edges[-8:]] + random_groups(model, 4)
    expected = SplitInputs(model).changes(pairs.base, groups, pairs.other)
    assert expected.abs().max() > 0.1
    assert_close(edge_changes(model, pairs.base, groups, pairs.other), expected, atol=1e-4)


@pytest.mark.lens
def test_masks_may_differ_between_prompts(random_model):
    model = random_model()
    pairs = pairs_for(model)
    plain = pairs.base
    masks = {**plain.masks, "positive": plain.values[..., 0] > 0}
    batch = Batch(plain.values, plain.targets, plain.example_of, masks, plain.hidden)
    groups = [
        [Edge(edge.source.at("positive"), edge.target) for edge in group]
        for group in random_groups(model, 8, placed=False)
    ]
    expected = SplitInputs(model).changes(batch, groups, pairs.other)
    assert_close(edge_changes(model, batch, groups, pairs.other), expected)


@pytest.mark.lens
@pytest.mark.parametrize("positions", [None, "context-labels"])
def test_all_edges_out_of_a_node_equal_hooks_on_the_node(summing_model, positions):
    pairs, edges = pairs_for(summing_model), all_edges(summing_model.shape)
    writers = sources(summing_model.shape)
    groups = [
        [Edge(site.at(positions), edge.target) for edge in edges if edge.source == site]
        for site in writers
    ]
    nodes = [[site.at(positions)] for site in (Site("resid", 0), *writers[1:])]
    expected = changes(summing_model, pairs.base, nodes, pairs.other, HookedRun)
    assert_close(edge_changes(summing_model, pairs.base, groups, pairs.other), expected)


@pytest.mark.parametrize("ablation", ["resample", "zero"])
def test_keeping_a_circuit_equals_patching_all_other_edges(summing_model, ablation):
    batch, edges = pairs_for(summing_model).base, all_edges(summing_model.shape)
    values = ablated(summing_model, summing_model.task.sample(5, stream(1)), ablation)
    circuits = [[], edges, *random_groups(summing_model, 8, placed=False)]
    # Circuits one edge apart share most of their stages.
    circuits += [
        [edge for edge in edges if edge != dropped] for dropped in edges[:: len(edges) // 4]
    ]
    others = [[edge for edge in edges if edge not in circuit] for circuit in circuits]
    assert_close(
        circuit_changes(summing_model, batch, circuits, values),
        edge_changes(summing_model, batch, others, values),
    )


def test_a_circuit_keeps_an_edge_only_at_its_positions(summing_model):
    pairs, edges = pairs_for(summing_model), all_edges(summing_model.shape)
    kept, patched = (
        [Edge(edge.source, edge.target.at(positions)) for edge in edges[::2]]
        for positions in ("inputs", "labels")
    )
    assert_close(
        circuit_changes(summing_model, pairs.base, [kept + edges[1::2]], pairs.other),
        edge_changes(summing_model, pairs.base, [patched], pairs.other),
    )


def test_all_edges_recover_everything_and_a_run_into_itself_nothing(summing_model):
    pairs, edges = pairs_for(summing_model), all_edges(summing_model.shape)
    whole = (summing_model.predict(pairs.other) - summing_model.predict(pairs.base))[:, -1:]
    assert_close(edge_changes(summing_model, pairs.base, [edges], pairs.other), whole)
    assert not edge_changes(
        summing_model, pairs.base, random_groups(summing_model, 9), pairs.base
    ).any()


@pytest.mark.parametrize("prompts", [1, 8])
def test_split_inputs_change_no_output(summing_model, prompts):
    batch = pairs_for(summing_model, prompts=prompts).base
    values = ablated(summing_model, batch, "zero")
    assert (
        circuit_changes(summing_model, batch, [all_edges(summing_model.shape)], values).abs().max()
        < 1e-12
    )


def test_zeroing_the_edges_out_of_a_layers_heads_keeps_its_output_bias(random_model):
    model, headless = random_model(), random_model()
    headless.weights["blocks.0.attn.W_O"].zero_()
    batch = pairs_for(model).base
    edges = [edge for edge in all_edges(model.shape) if str(edge.source).startswith("L0H")]
    moved = edge_changes(model, batch, [edges], ablated(model, batch, "zero"))
    assert_close(moved, (headless.predict(batch) - model.predict(batch))[:, -1:])


def test_an_edge_without_a_head_means_all_of_the_layers_heads(random_model):
    model = random_model()
    pairs = pairs_for(model)
    named = [Edge.parse(f"L0H{a}.z -> L1H{b}.k") for a in range(2) for b in range(2)]
    moved = edge_changes(model, pairs.base, [[Edge.parse("L0.z -> L1.k")], named], pairs.other)
    assert moved[:, 0].any()
    assert_close(moved[:, 0], moved[:, 1])


@pytest.mark.parametrize("engine", [edge_changes, circuit_changes])
@pytest.mark.parametrize("ablation", ["resample", "mean"])
def test_a_small_memory_budget_gives_the_same_result(random_model, engine, ablation):
    model = random_model()
    pairs, groups = pairs_for(model), random_groups(model, 6)
    assert chunk_size(model, 1) == 1 and chunk_size(model, 2**26) > len(pairs.base)
    looped, batched = (
        engine(model, pairs.base, groups, ablated(model, pairs.other, ablation), n)
        for n in (1, 2**26)
    )
    assert_close(looped, batched)


@pytest.mark.parametrize("engine", [edge_changes, circuit_changes])
def test_weights_and_cache_are_unchanged_and_no_graph_is_held(summing_model, engine):
    pairs, before = pairs_for(summing_model), summing_model.fingerprint()
    for weight in summing_model.weights.values():
        weight.requires_grad_()
    groups = random_groups(summing_model, 5)
    means = ablated(summing_model, pairs.other, "mean")
    embedding = means((0, "resid")).clone()
    first, second = engine(summing_model, pairs.base, groups + groups[::-1], means).chunk(2, dim=1)
    assert_close(first, second.flip(1), atol=1e-12)  # Rounding depends on the place in a stack.
    assert not first.requires_grad
    assert torch.equal(means((0, "resid")), embedding) and summing_model.fingerprint() == before


def test_more_threads_give_the_same_result(random_model):
    model = random_model()
    pairs, groups = pairs_for(model), random_groups(model, 12)
    expected = edge_changes(model, pairs.base, groups, pairs.other)
    torch.set_num_threads(2)
    try:
        assert_close(edge_changes(model, pairs.base, groups, pairs.other), expected, atol=1e-12)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    "edge",
    [
        "L1H0.z -> L1H1.q",
        "L1.mlp -> L0.mlp",
        "L0H0.q -> readout",
        "embed -> L1H0.z",
        "L0.resid -> readout",
        "embed -> L2H0.q",
        "L0H2.z -> readout",
        "embed@lables -> L0.mlp",
        "embed@labels -> L0H0.k@inputs",
    ],
)
def test_an_edge_that_the_model_lacks_raises(random_model, edge):
    model = random_model()
    pairs = pairs_for(model)
    with pytest.raises(InputError):
        edge_changes(model, pairs.base, [[Edge.parse(edge)]], pairs.other)
