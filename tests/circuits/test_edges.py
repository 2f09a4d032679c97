import pytest

from iclprobe.analysis.loading import construct
from iclprobe.circuits.edges import ablate_edges, attribute, patch_edges
from iclprobe.circuits.engine.graph import all_edges
from iclprobe.circuits.patching import ablate, patch
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.network.sites import Edge

ONE = {"condition": "gaussian", "counterfactual": "relabel", "prompts": 16}
INTERVAL = ["effect", "low", "high"]


def out_of(model, source):
    return [edge for edge in all_edges(model.shape) if str(edge.source) == source]


def test_none_means_every_edge_condition_and_counterfactual(random_model):
    table = patch_edges(random_model(), prompts=16)
    # Layer 0: 6 + 3 edges. Layer 1: 6 * 4 + 6. The readout: 7.
    assert len(table.drop_duplicates(["condition", "counterfactual", "source", "target"])) == 4 * 46
    assert (table["low"] <= table["effect"]).all() and (table["effect"] <= table["high"]).all()


def test_the_hypothesis_reaches_a_constructions_last_head_through_its_keys_alone():
    edges = ["L2.mlp -> L3H0.k", "L2.mlp -> L3H0.q", "embed -> L3H0.v"]
    table = patch_edges(construct("one-sparse"), edges, **ONE)
    assert list(table["effect"]) == pytest.approx([1, 0, 0], abs=0.02)
    table = patch_edges(construct("one-sparse"), edges[0], by_region=True, **ONE)
    effects = table.set_index("target")["effect"]
    assert effects["L3H0.k@query-inputs"] == pytest.approx(1, abs=0.02)
    assert effects["L3H0.k@context-labels"] == pytest.approx(0, abs=0.02)


def test_a_set_is_a_list_or_joined_text_and_matches_the_nodes_table(random_model):
    model = random_model()
    edges = out_of(model, "L0H1.z")
    table = patch_edges(model, [edges, " + ".join(map(str, edges))], **ONE)
    expected = patch(model, ["L0H1.z"] * 2, **ONE)
    assert table[INTERVAL].to_numpy() == pytest.approx(expected[INTERVAL].to_numpy())


@pytest.mark.parametrize("kind", ["zero", "mean", "resample"])
def test_ablating_the_edges_out_of_a_node_matches_the_nodes_table(random_model, kind):
    model, columns = random_model(), ["loss", "rise", "low", "high"]
    table = ablate_edges(model, [out_of(model, "L0.mlp")], ablation=kind, prompts=16)
    expected = ablate(model, "L0.mlp", ablation=kind, prompts=16)
    assert table[columns].to_numpy() == pytest.approx(expected[columns].to_numpy())
    assert set(table["ablation"]) == {kind}


def test_attribution_reports_its_error_against_exact_patches(random_model):
    model, edge = random_model(), "L0H0.z -> L1H1.v"
    table = attribute(model, ["L0.mlp", edge], check=None, **ONE)
    exact = [patch(model, "L0.mlp", **ONE), patch_edges(model, edge, **ONE)]
    assert list(table["exact"]) == pytest.approx([part["effect"].item() for part in exact])
    assert list(table["error"]) == pytest.approx(list(table["effect"] - table["exact"]))
    assert table["error"].abs().min() > 1e-9


@pytest.mark.parametrize("check", [0, 1, 6])
def test_attribution_checks_the_largest_estimates_and_a_random_few(random_model, check):
    table = attribute(random_model(), check=check, **ONE)
    assert len(table) == 6 + 46
    assert list(table["exact"].notna()) == list(table["checked"] != "")
    assert table["exact"].count() == check
    largest = table["effect"].abs().nlargest(check - check // 2).index
    assert set(table.index[table["checked"] == "largest"]) == set(largest)


@pytest.mark.parametrize(
    ("function", "edges", "options"),
    [
        (patch_edges, [], {}),
        (patch_edges, "L0H0.z", {}),
        (patch_edges, [3], {}),
        (patch_edges, None, {"prompts": 0}),
        (patch_edges, None, {"counterfactual": "relable"}),
        (patch_edges, None, {"condition": "normal"}),
        (patch_edges, None, {"memory": "1 GB"}),
        (patch_edges, Edge.parse("embed@labels -> L0.mlp"), {"by_region": True}),
        (ablate_edges, None, {"ablation": "noise"}),
        (attribute, [], {}),
        (attribute, "L0.mlp + L1.mlp", {}),
        (attribute, None, {"check": -1}),
    ],
)
def test_bad_input_raises_one_line(random_model, function, edges, options):
    with pytest.raises(InputError) as error:
        function(random_model(), edges, **{"prompts": 4} | options)
    assert "\n" not in str(error.value)
