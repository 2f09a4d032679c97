import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from iclprobe.analysis.loading import construct
from iclprobe.circuits.constructions.retrieval import named as retrieval
from iclprobe.circuits.discovery import (
    UnfaithfulCircuitWarning,
    _scoring,
    _warning,
    declared_auroc,
    discover_circuit,
    edge_scores,
)
from iclprobe.circuits.engine.graph import EMBED, READOUT, all_edges, node
from iclprobe.circuits.engine.wiring import MEMORY
from iclprobe.circuits.faithfulness import Ablated, completeness, minimality
from iclprobe.circuits.pruning import Pruned
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.sites import Edge

pytestmark = pytest.mark.filterwarnings("ignore:This circuit does not stand in")


def sample(model, ablation="resample", prompts=32):
    return Ablated.sample(model, ablation, None, prompts, stream(0), MEMORY)


@pytest.fixture(scope="module")
def decoy():
    return construct("one-sparse-decoy,m=3,examples=3")


@pytest.fixture(scope="module")
def found(decoy):
    return discover_circuit(decoy, prompts=128)


@pytest.mark.slow
@pytest.mark.parametrize("name", retrieval.CATALOGUE)
def test_edge_scores_find_each_retrieval_constructions_declared_circuit(name):
    model = construct(name)
    declared = model.config.circuit
    edges = [edge for edge in all_edges(model.shape) if edge not in declared.position_edges]
    scores = edge_scores(sample(model, prompts=16), edges)["score"]
    assert roc_auc_score([edge in declared.edges for edge in edges], scores) >= 0.99


def test_the_auroc_counts_ties_as_half_and_leaves_out_position_edges(decoy):
    declared, edges = decoy.config.circuit, all_edges(decoy.shape)
    scores = torch.randint(3, (len(edges),), generator=stream(0)).numpy()
    seen = np.array([edge not in declared.position_edges for edge in edges])
    truth = np.array([edge in declared.edges for edge in edges])
    expected = roc_auc_score(truth[seen], scores[seen])
    assert declared_auroc(decoy, edges, scores) == pytest.approx(expected)


def test_discovery_finds_the_declared_circuit_and_not_the_decoy(decoy, found):
    assert set(found.circuit) == set(decoy.config.circuit.edges)
    assert found.edges["declared"].equals(found.edges["in_circuit"])
    assert found.summary["low"] > 0.999 and found.summary["random_high"] < 0
    assert found.completeness["gap"].abs().max() < 1e-3
    assert found.minimality["needed"].all()
    assert found.scoring == "exact" and not found.warning


@pytest.mark.slow
def test_integrated_gradients_rank_the_edges_and_a_few_are_checked_exactly(random_model):
    model = random_model(n_layers=3)
    found = discover_circuit(model, prompts=16, threshold=0.01, scoring="integrated-gradients")
    assert "integrated gradients" in repr(found)
    assert len(found.minimality) == 32 < len(found.circuit) < len(found.edges)
    checked = found.edges.dropna(subset="score")
    edges = [Edge.parse(f"{row.source} -> {row.target}") for row in checked.itertuples()]
    chosen_on = Ablated.sample(model, "resample", None, 16, stream(0, "circuit", "choose"), MEMORY)
    assert list(checked["score"]) == pytest.approx(list(edge_scores(chosen_on, edges)["score"]))
    assert len(checked) == 32 and found.edges["attribution"].notna().all()
    sources = {edge.source for edge in found.circuit}
    assert {node(edge.target) for edge in found.circuit} ^ sources == {EMBED, READOUT}


def test_the_scoring_follows_from_the_sizes(decoy):
    assert _scoring(decoy, 10**3, None) == _scoring(decoy, 10**9, "exact") == "exact"
    assert _scoring(decoy, 10**9, None) == "integrated-gradients"


@pytest.mark.parametrize("scoring", ["exact", "integrated-gradients"])
def test_candidates_that_hold_no_whole_path_bring_a_warning(decoy, scoring):
    with pytest.warns(UnfaithfulCircuitWarning, match="Even all 8 candidates together"):
        found = discover_circuit(
            decoy, decoy.config.circuit.edges[:-1], prompts=16, scoring=scoring
        )
    assert "Give more candidates" in found.warning and found.warning in repr(found)


@pytest.mark.parametrize(("chosen", "remedy"), [(0.6, "than 0.1"), (0.95, "more prompts")])
def test_a_warning_tells_too_much_pruning_from_too_few_prompts(chosen, remedy):
    curve = pd.DataFrame({"size": [0, 1, 9], "faithfulness": [-1, 0.5, 1]})
    assert remedy in _warning(curve, Pruned([Edge.parse("embed -> readout")], [], chosen), 0.1)


@pytest.mark.parametrize(("empty", "warns"), [(-1, False), (0, False), (0.72, True), (0.86, True)])
def test_a_faithfulness_that_the_empty_circuit_nearly_has_brings_a_warning(empty, warns):
    curve = pd.DataFrame({"size": [0, 1, 9], "faithfulness": [empty, 0.86, 1]})
    warning = _warning(curve, Pruned([Edge.parse("embed -> readout")], [], 0.86), 0.1)
    assert (f"the empty one has a faithfulness of {empty:.2f}" in warning) == bool(warning) == warns


def test_the_curve_runs_from_an_unrelated_prompt_to_the_whole_model(found):
    empty, whole = found.faithfulness.iloc[0], found.faithfulness.iloc[-1]
    assert empty["size"] == 0 and empty["low"] < -1 < empty["high"]
    assert (whole["faithfulness"], whole["random"]) == pytest.approx((1, 1))


def test_a_constant_output_is_not_faithful(decoy):
    zeroed = sample(decoy, "zero")
    intact = decoy.predict(zeroed.batch)[:, -1]
    empty = zeroed.faithfulness(zeroed.alone([[]]), "faithfulness")["faithfulness"].item()
    assert empty == pytest.approx(-(intact.mean() ** 2 / intact.var(correction=0)).item(), abs=1e-4)


@pytest.mark.slow
def test_zero_ablation_sees_position_and_a_counterfactual_only_what_it_changes():
    model = construct("one-sparse,m=3,examples=3")
    declared, values = model.config.circuit, Edge.parse("embed -> L3H0.v")
    zero = discover_circuit(model, ablation="zero", prompts=16)
    assert set(zero.circuit) == {*declared.edges, *declared.position_edges}
    assert set(zero.edges["ablation"]) == {"zero"}
    relabel = discover_circuit(model, declared.edges, counterfactual="relabel", prompts=16)
    assert values in declared.edges and values not in relabel.circuit


@pytest.fixture
def doubled(random_model):
    """Two heads that each drive the same saturating MLP unit: either one is enough."""
    model = random_model(n_layers=1, d_mlp=2, normalization_type=None, act_fn="relu")
    weights = {name: weight.zero_() for name, weight in model.weights.items()}
    weights["embed.W_E"][0, 0] = weights["unembed.W_U"][2, 0] = 1
    weights["blocks.0.attn.W_V"][:, 0, 0] = weights["blocks.0.attn.W_O"][:, 0, 1] = 1
    weights["blocks.0.mlp.W_in"][1], weights["blocks.0.mlp.b_in"][1] = 1e6, -1
    weights["blocks.0.mlp.W_out"][:, 2] = torch.tensor([1.0, -1.0])
    return model


def test_of_two_edges_that_back_each_other_up_one_stays_and_the_gap_shows(doubled):
    found = discover_circuit(doubled, ablation="zero", prompts=64)
    backups = found.edges.query("target == 'L0.mlp' and source != 'embed'")
    assert backups["score"].max() < 1e-9 and backups["in_circuit"].sum() == 1
    assert found.summary["low"] > 0.999 and found.completeness["low"].max() > 0.5


def test_minimality_names_an_idle_edge_and_completeness_a_missing_one(decoy):
    declared, idle = list(decoy.config.circuit.edges), Edge.parse("L3H1.z -> readout")
    table = minimality(sample(decoy, prompts=128), [*declared[:4], idle, *declared[4:]])
    assert list(table.query("not needed")["source"]) == ["L3H1.z"]
    assert completeness(sample(decoy, prompts=128), declared[1:], stream(0))["low"][0] > 0.1


@pytest.mark.slow
def test_edges_outside_the_candidates_stay_ablated(decoy):
    declared = decoy.config.circuit.edges
    by_region = discover_circuit(decoy, declared, by_region=True, prompts=32)
    assert Edge.parse("L2.mlp -> L3H0.k@query-inputs") in by_region.circuit
    assert Edge.parse("L2.mlp -> L3H0.k@context-labels") not in by_region.circuit
    assert len(by_region.circuit) < len(by_region.edges) and by_region.summary["low"] > 0.99
    assert discover_circuit(decoy, declared[:-1], prompts=32).faithfulness["high"].max() < 0.5


@pytest.mark.slow
def test_a_seed_fixes_the_result_and_the_tests_are_on_fresh_prompts(random_model):
    model, state = random_model(n_layers=1, n_heads=1), torch.get_rng_state()
    first, again, other = (discover_circuit(model, prompts=16, seed=seed) for seed in (0, 0, 1))
    assert first.edges.equals(again.edges) and first.faithfulness.equals(again.faithfulness)
    assert not first.edges.equals(other.edges) and torch.equal(torch.get_rng_state(), state)
    chosen_on = Ablated.sample(model, "resample", None, 16, stream(0, "circuit", "choose"), MEMORY)
    seen = 1 - chosen_on.share(chosen_on.alone([[]])).item()
    assert first.faithfulness["faithfulness"][0] != pytest.approx(seen)
    assert first.auroc is None and first.edges["declared"].isna().all()


@pytest.mark.parametrize(
    "options",
    [
        {"ablation": "noise"},
        {"ablation": "zero", "counterfactual": "move"},
        {"counterfactual": "zero"},
        {"condition": "normal"},
        {"prompts": 3},
        {"scoring": "fast"},
        {"threshold": 0},
        {"threshold": float("nan")},
    ],
)
def test_bad_input_raises(random_model, options):
    with pytest.raises(InputError):
        discover_circuit(random_model(), **options)


def test_a_constant_model_has_no_circuit(random_model):
    model = random_model()
    model.weights["unembed.W_U"].zero_()
    with pytest.raises(InputError, match="does not vary"):
        discover_circuit(model, prompts=16)
