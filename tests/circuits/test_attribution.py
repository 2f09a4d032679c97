import pytest
import torch

import iclprobe
from iclprobe.circuits.attribution import estimated_changes
from iclprobe.circuits.edges import edge_changes
from iclprobe.circuits.engine import ablated
from iclprobe.circuits.engine.fast import FastRun
from iclprobe.circuits.engine.graph import all_edges, sources
from iclprobe.circuits.patching import changes
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.sites import Edge, Site


def sites_of(model):
    layers = range(model.shape.n_layers)
    nodes = [*sources(model.shape)[1:], Site("z", 0), Site("pattern", 0, 0)]
    nodes += [Site(component, layer) for component in ("resid", "pattern") for layer in layers]
    nodes += [site.at("context-labels") for site in nodes[:2]] + [Site("resid", 0, None, (1, 5))]
    edges = [*all_edges(model.shape), Edge.parse("embed -> L0.v")]
    edges += [Edge(edge.source, edge.target.at("query-inputs")) for edge in edges[::4]]
    return nodes, edges


def exact_changes(model, batch, nodes, edges, source):
    at_nodes = changes(model, batch, [[site] for site in nodes], source)
    return torch.cat([at_nodes, edge_changes(model, batch, [[e] for e in edges], source)], dim=1)


@pytest.mark.parametrize(
    ("ablation", "steps"), [("resample", None), ("mean", None), ("zero", None), ("resample", 3)]
)
def test_attribution_is_exact_on_a_linear_model(random_model, ablation, steps):
    model = random_model(n_layers=3, normalization_type=None, attn_only=True, act_fn=None)
    for name, weight in model.weights.items():
        if name.endswith("W_K"):  # Equal keys fix the attention, so the model is linear.
            weight.zero_()
    batch, other = (model.task.sample(4, stream(seed)) for seed in (0, 1))
    (nodes, edges), source = sites_of(model), ablated(model, other, ablation)
    exact = exact_changes(model, batch, nodes, edges, source)
    assert exact.abs().max() > 0.1
    estimates = estimated_changes(model, batch, nodes + edges, source, steps=steps)
    torch.testing.assert_close(estimates, exact)


def test_integrated_gradients_out_of_the_embedding_sum_to_the_whole_change(random_model):
    model = random_model()
    batch, other = (model.task.sample(3, stream(seed)) for seed in (0, 1))
    other.values[:, :4] = batch.values[:, :4]  # These tokens are skipped.
    edges = [edge for edge in all_edges(model.shape) if edge.source == Site("embed")]
    whole = (model.predict(other) - model.predict(batch))[:, -1]
    for steps, is_complete in ((None, False), (64, True)):
        found = estimated_changes(model, batch, [Site("resid", 0), *edges], other, steps=steps)
        torch.testing.assert_close(found[:, 0], found[:, 1:].sum(dim=1))
        assert torch.allclose(found[:, 0], whole, rtol=0.01) == is_complete


@pytest.mark.slow
def test_integrated_gradients_find_an_edge_into_a_saturated_softmax():
    model, edge = iclprobe.load("retrieval-mixed"), "embed -> L0H0.k"
    options = {"counterfactual": "relabel", "condition": "gaussian", "prompts": 32, "check": 1}
    plain, summed = (iclprobe.attribute(model, edge, steps=n, **options) for n in (None, 16))
    assert plain["effect"].item() < 0.1 and min(summed[["effect", "exact"]].iloc[0]) > 0.5
    with pytest.raises(InputError, match="steps"):
        iclprobe.attribute(model, edge, steps=0)


def test_attribution_is_the_limit_of_small_exact_patches(summing_model):
    batch, other = (summing_model.task.sample(3, stream(seed)) for seed in (0, 1))
    own, others = (FastRun(summing_model, prompts).cache for prompts in (batch, other))
    (nodes, edges), step = sites_of(summing_model), 1e-6
    small = exact_changes(
        summing_model, batch, nodes, edges, lambda k: own[k].lerp(others[k], step)
    )
    estimates = estimated_changes(summing_model, batch, nodes + edges, other, memory=1)
    torch.testing.assert_close(estimates, small / step, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_attribution_leaves_no_gradient_and_holds_no_graph(random_model, mode):
    model = random_model()
    before, batch = model.fingerprint(), model.task.sample(3, stream(0))
    for weight in model.weights.values():
        weight.requires_grad_()
    with mode():
        model.predict(batch)
        estimates = estimated_changes(model, batch, all_edges(model.shape), batch.rolled())
    assert estimates.any() and not estimates.requires_grad
    assert all(weight.grad is None for weight in model.weights.values())
    assert model.fingerprint() == before


@pytest.mark.parametrize("site", ["L0H0.q", "embed", "L2.mlp", "L0.mlp@lables"])
def test_a_node_that_cannot_be_patched_raises(random_model, site):
    model = random_model()
    batch = model.task.sample(2, stream(0))
    with pytest.raises(InputError):
        estimated_changes(model, batch, [Site.parse(site)], batch.rolled())
