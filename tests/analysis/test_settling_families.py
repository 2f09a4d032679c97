"""The truths that the settling families state, checked with no verdict code."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from iclprobe.analysis.papers.calibration.families.settling import FAMILIES
from iclprobe.analysis.theory import roles_for
from iclprobe.circuits.constructions.retrieval import hard_cases
from iclprobe.circuits.constructions.retrieval.controls import CONTROLS
from iclprobe.circuits.constructions.retrieval.tokenised import Tokenised
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.encodings import Fourier
from iclprobe.trained_models.network.hooks import attention_patterns, read_hooked, run_hooked
from iclprobe.trained_models.tasks.retrieval.sparse import SparseRetrieval
from iclprobe.trained_models.training.evaluation import behaviour, share_learned

MATCH, AGGREGATION = ("label-match", "labels"), ("label-aggregation", "labels")
BROADCAST, RETRIEVAL = ("hypothesis-broadcast", "inputs"), ("consistent-set", "prediction")
UNLEARNED = {"untrained", "plateau"}
# The controls have tests of their own, beside the constructions'.
BUILT = [name for name in FAMILIES if name not in {*UNLEARNED, *CONTROLS}]


@cache
def built(name, *grade, seed=1):
    return FAMILIES[name].build(seed, *grade).model


def extremes(name, seed):
    """The family's model at its lowest and its highest grade, or its only one."""
    grades = FAMILIES[name].grades
    ends = [grades[:1], grades[-1:]] if grades else [()]
    return [built(name, *grade, seed=seed) for grade in ends]


def prompts(model, condition=None):
    return model.task.sample(32, stream(0), condition or model.task.conditions[0])


def error(model, condition=None):
    """The last prediction's squared distance from the ideal one, as a share of the ideal's."""
    batch = prompts(model, condition)
    ideal = model.task.ideal(batch)[:, -1]
    return float((model.predict(batch)[:, -1] - ideal).square().sum() / ideal.square().sum())


def heads(model, claim):
    return model.config.circuit.heads(*claim)


def declared(model):
    return {head for entry in model.config.circuit.roles for head in entry.heads}


def writers(model):
    """The heads that are not idle."""
    return {(i, j) for i, j in model.shape.heads if model.weights[f"blocks.{i}.attn.W_O"][j].any()}


def without(model, removed):
    weights = {name: weight.clone() for name, weight in model.weights.items()}
    for layer, head in removed:
        weights[f"blocks.{layer}.attn.W_O"][head] = 0
    return replace(model, weights=weights)


def role_of(model, claim):
    return next(role for role in roles_for(model.task) if (role.name, role.queries) == claim)


def attention(model, claim, chosen):
    """On the role's rows: the chosen heads' attention [head, row, key], and the predicted."""
    batch = prompts(model)
    predicted, patterns = role_of(model, claim).predicted(batch), attention_patterns(model, batch)
    rows = predicted.any(dim=-1)
    return torch.stack([patterns[:, i, j][rows] for i, j in chosen]).double(), predicted[rows]


def mass(model, claim, chosen):
    """The chosen heads' mean attention to the role's keys, summed over them."""
    seen, predicted = attention(model, claim, chosen)
    return float((seen * (predicted > 0)).sum(dim=(0, 2)).mean())


def patched(model, claim, chosen=None, counterfactual=None):
    """The weights of the old and the new answer, once the heads' outputs are patched."""
    task, batch, test = model.task, prompts(model), role_of(model, claim).test
    other = task.counterfactual(batch, counterfactual or test.counterfactual, stream(1))
    chosen = chosen or heads(model, claim)
    donor = read_hooked(model, other, {(layer, "z") for layer, _ in chosen})

    def patch(z, layer):
        own = torch.tensor([(layer.index, head) in chosen for head in range(z.shape[1])])
        where = own[:, None, None] & batch.mask(test.positions)[:, None, :, None]
        return torch.where(where, donor[layer.index, "z"], z)

    output = run_hooked(model, batch, dict.fromkeys(donor, patch))[:, -1]
    answers = torch.stack([task.ideal(own)[:, -1] for own in (batch, other)], dim=1)
    return pytest.approx(torch.linalg.lstsq(answers, output).solution.tolist(), abs=0.03)


def impostor(model, claim):
    """The head that plays no role, is not idle, and has the most mass on the role's keys."""
    return [max(writers(model) - declared(model), key=lambda head: mass(model, claim, [head]))]


@pytest.mark.parametrize("name", BUILT)
def test_a_model_solves_its_task_and_is_bayes_where_it_claims_uniformity(name):
    for model in (model for seed in range(2) for model in extremes(name, seed)):
        assert error(model) < 0.2
        if model.config.circuit.uniform:
            assert max(error(model, condition) for condition in model.task.conditions) < 1e-4


@pytest.mark.parametrize("name", ["untrained", pytest.param("plateau", marks=pytest.mark.slow)])
def test_an_unlearned_model_ignores_its_context_and_declares_no_role(name):
    assert share_learned(behaviour(built(name), 256)).max() < 0.1
    assert not declared(built(name))


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].is_complete])
def test_a_complete_model_needs_only_the_heads_that_play_a_role(name):
    for model in extremes(name, 1):
        pruned = without(model, set(model.shape.heads) - declared(model))
        assert error(pruned) == pytest.approx(error(model), abs=0.02)


def test_a_seed_sets_the_size_whatever_the_grade_and_repeats_exactly():
    tasks = [built("label-sink", seed=seed).task for seed in range(24)]
    assert {task.m for task in tasks} == set(range(3, 7))
    assert {task.examples for task in tasks} == {3, 4}
    assert len({model.task for model in extremes("zero-sink-share", 1)}) == 1
    again = FAMILIES["weight-noise"].build(1, 1e-3).model
    assert again.fingerprint() == built("weight-noise", 1e-3).fingerprint()


@pytest.mark.lens
@pytest.mark.parametrize("name", ["induction", "label-sink", "raw-label", "checksum"])
def test_the_declared_heads_attend_as_predicted_and_carry_the_answer(name):
    model = built(name)
    for entry in model.config.circuit.roles:
        claim = entry.role, entry.queries
        seen, predicted = attention(model, claim, entry.heads)
        # A matching label keeps half of its attention for itself.
        share = 0.5 if claim == MATCH else 1
        assert (seen[0] - share * predicted)[predicted > 0].abs().mean() < 0.01
        # Induction's new answer is the old one negated, so the fit splits it between the two.
        assert patched(model, claim) == ([-0.5, 0.5] if name == "induction" else [0, 1])


@pytest.mark.lens
def test_the_label_sink_carries_the_answer_but_not_from_the_labels():
    model, claim = built("label-sink"), ("label-aggregation", "inputs")
    ((layer, head),) = sink = impostor(model, claim)
    assert mass(model, claim, sink) == pytest.approx(0.6, abs=0.01)
    assert patched(model, claim, sink) == [0, 1]
    batch = prompts(model)
    values = read_hooked(model, batch, [(layer, "v")])[layer, "v"][:, head]
    assert not values[batch.mask("labels")].any()


@pytest.mark.lens
@pytest.mark.parametrize("name", ["zero-sink-share", "constant-sink-share"])
def test_a_sink_takes_its_share_of_the_attention_and_none_of_the_effect(name):
    model = built(name, 0.8)
    for claim in (AGGREGATION, BROADCAST):
        ((layer, head),) = heads(model, claim)
        seen, predicted = attention(model, claim, [(layer, head)])
        expected = 0.2 * predicted + 0.8 * (torch.arange(model.task.length) == 0)
        torch.testing.assert_close(seen[0], expected, atol=1e-3, rtol=0)
        assert patched(model, claim) == [0, 1]
        values = read_hooked(model, prompts(model), [(layer, "v")])[layer, "v"][:, head, 0]
        assert values.std(dim=0).max() < 1e-3
        assert (values.abs().max() < 1e-3) == (name == "zero-sink-share")


@pytest.mark.lens
@pytest.mark.parametrize(
    ("name", "claim", "total"), [("matching-heads", MATCH, 0.5), ("retrieving-heads", RETRIEVAL, 1)]
)
def test_heads_that_share_a_role_have_its_pattern_and_its_effect_only_together(name, claim, total):
    model = built(name, 4)
    group = heads(model, claim)
    assert len(group) == 4
    assert mass(model, claim, group) == pytest.approx(total, abs=0.01)
    assert max(mass(model, claim, [head]) for head in group) < 0.6 * total
    assert patched(model, claim) == [0, 1]


@pytest.mark.lens
def test_the_raw_label_passes_for_a_hypothesis_under_one_counterfactual_only():
    model = built("raw-label")
    reader = impostor(model, BROADCAST)
    assert mass(model, BROADCAST, reader) > 0.99
    assert patched(model, BROADCAST, reader, "relabel") == [0, 1]
    assert patched(model, BROADCAST, reader, "move") == [1, 0]


@pytest.mark.lens
def test_the_first_label_alone_gives_the_answer():
    model, claim = built("first-label"), ("label-aggregation", "inputs")
    reader = impostor(model, claim)
    assert attention(model, claim, reader)[0][..., model.task.m].min() > 0.99
    assert patched(model, claim, reader) == [0, 1]
    assert error(model, "rademacher") > 0.1


@pytest.mark.lens
@pytest.mark.parametrize("factor", [-1.0, 0.0])
def test_a_patched_checksum_scales_the_old_answer_and_brings_no_new_one(factor):
    model, claim = built("checksum-factor", factor), ("label-aggregation", "prediction")
    summer = impostor(model, claim)
    assert mass(model, claim, summer) > 0.99
    assert patched(model, claim, summer) == [factor, 0]


@pytest.mark.lens
@pytest.mark.parametrize(("gain", "weights"), [(0.5, [0, 1]), (1, [0.5, 0.5]), (2, [1, 0])])
def test_either_route_is_enough_and_the_stronger_wins_a_patch(gain, weights):
    case = FAMILIES["second-route-gain"].build(1, gain)
    model = case.model
    assert case.redundant == {MATCH, AGGREGATION, BROADCAST}
    first, second = [heads(model, c) for c in case.redundant], writers(model) - declared(model)
    for removed in (*first, second):
        assert error(without(model, removed)) < 1e-4
    assert error(without(model, [*heads(model, BROADCAST), *second])) > 0.1
    assert patched(model, BROADCAST) == weights


@pytest.mark.lens
@pytest.mark.parametrize("share", [0.15, 0.7])
def test_each_role_carries_its_stated_share(share):
    case = FAMILIES["share"].build(1, share)
    assert case.shares == dict.fromkeys([MATCH, AGGREGATION, BROADCAST, RETRIEVAL], share)
    for claim in case.shares:
        assert patched(case.model, claim) == [1 - share, share]


def test_a_route_with_no_share_declares_no_role():
    assert not declared(built("share", 0.0))


@pytest.mark.parametrize(
    ("circuit", "grade", "message"),
    [
        (hard_cases.first_token_sink, 1, "share of 1"),
        (hard_cases.per_coordinate_match, 4, "give 1 to 3"),
        (hard_cases.two_routes, 0, "gain of 0"),
    ],
)
def test_an_impossible_grade_is_refused(circuit, grade, message):
    with pytest.raises(InputError, match=message):
        circuit(Tokenised(SparseRetrieval(m=3, examples=3), Fourier()), grade)
