from dataclasses import replace
from math import nan

import pandas as pd
import pytest
import torch

from iclprobe.analysis.api import probe
from iclprobe.analysis.loading import load
from iclprobe.analysis.papers.calibration.families.unlearned import stalled
from iclprobe.analysis.report.claims import claims
from iclprobe.analysis.report.opening import opening
from iclprobe.analysis.report.probe_page import role_patterns
from iclprobe.analysis.theory import roles_for
from iclprobe.analysis.verdicts.groups import opposed, pruned
from iclprobe.analysis.verdicts.measuring import assess
from iclprobe.analysis.verdicts.rule import REASONS, THRESHOLDS
from iclprobe.analysis.verdicts.trial import Trial, judge
from iclprobe.circuits import engine
from iclprobe.circuits.constructions.retrieval.one_sparse import uniform_retrieval
from iclprobe.circuits.constructions.retrieval.tokenised import Duplicating
from iclprobe.circuits.engine.fast import FastRun
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.intervals import Estimate
from iclprobe.trained_models.network.encodings import Fourier

pytestmark = pytest.mark.lens

A, B, C = (0, 0), (1, 0), (2, 0)


@pytest.fixture(scope="module")
def built():
    return load("construction:one-sparse,m=4,examples=4")


def supported(judgement, condition="rademacher"):
    rows = judgement.verdicts.query("verdict == 'supported' and condition == @condition")
    return {(row.role, row.queries): row.heads for row in rows.itertuples()}


def scaled(model, factor):
    return replace(
        model, weights={**model.weights, "unembed.W_U": factor * model.weights["unembed.W_U"]}
    )


@pytest.mark.parametrize(
    ("transfer", "imposed", "verdict"),
    [
        ((0.6, 0.9), (0.9, 1), "supported"),
        ((0.6, 0.9), (0.7, 1), "inconclusive"),
        ((0.6, 0.9), (0.1, 0.7), "refuted"),
        ((0.45, 0.9), (0.9, 1), "inconclusive"),
        ((0.2, 0.4), (0.9, 1), "minor"),
        ((0.05, 0.2), (0.9, 1), "inconclusive"),
        ((-0.3, 0.05), (0.1, 0.7), "pattern-only"),
        ((nan, nan), (0.9, 1), "inconclusive"),
        ((0.6, 0.9), (nan, nan), "inconclusive"),
    ],
)
def test_the_intervals_decide_the_verdict(transfer, imposed, verdict):
    estimates = (Estimate(sum(ends) / 2, *ends) for ends in (transfer, imposed))
    found, reason = THRESHOLDS.on_group(*estimates)
    assert found == verdict and reason in REASONS


@pytest.mark.parametrize(
    ("carried", "opposing"),
    [
        ({(A,): 0.1, (B,): -0.6, (A, B): -0.5}, (B,)),
        ({(A,): -0.3, (B,): -0.3, (A, B): -0.6}, ()),
        ({(A,): 0.5, (B,): -0.9, (A, B): 1.0}, ()),
    ],
    ids=["cancelling", "all-against", "only-together"],
)
def test_heads_are_set_apart_by_sign(carried, opposing):
    assert opposed((A, B), carried.__getitem__, THRESHOLDS) == opposing


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize(("scale", "opposing"), [(0.1, (B, C)), (0.01, ())])
def test_small_opposing_heads_are_set_apart_if_they_matter_together(scale, opposing, full):
    each = {A: 1.0, B: -0.4, C: -0.3, (3, 0): -0.01}
    found = opposed(tuple(each), lambda heads: scale * sum(map(each.get, heads)), THRESHOLDS, full)
    assert found == opposing


@pytest.mark.parametrize(
    ("effect", "kept"),
    [
        (lambda heads: 0.5 * (A in heads) + 0.5 * (B in heads), (A, B)),
        (lambda heads: float(A in heads or B in heads), (A, B)),
        (lambda heads: float(A in heads and B in heads), (A, B)),
        (lambda heads: 0.0, (A, B, C)),
        (lambda heads: 0.5 * (A in heads) + 0.04 * (B in heads) + 0.03 * (C in heads), (A, B)),
        (lambda heads: (A in heads) * (0.9 - 0.2 * (B in heads)), (A,)),
        (lambda heads: 0.2 * (A in heads) + 0.2 * (B in heads) + 0.03 * (C in heads), (A, B, C)),
    ],
    ids=["split", "backup", "both-needed", "no-effect", "add-up", "only-hinders", "all-small"],
)
def test_pruning_drops_only_what_adds_nothing(effect, kept):
    assert pruned((A, B, C), effect, THRESHOLDS) == kept


@pytest.mark.parametrize("noise", [0, 0.02])
def test_an_idle_head_is_dropped_where_no_head_adds_anything_alone_or_on_top(noise):
    def any_two(heads):
        return (len({*heads} - {(9, 9)}) >= 2) + noise * ((9, 9) in heads)

    assert (9, 9) not in pruned(((9, 9), A, B, C), any_two, THRESHOLDS)


def test_a_head_with_part_of_the_pattern_must_add_on_top():
    def effect(heads):
        return 0.5 * (A in heads or B in heads) + 0.5 * (C in heads)

    assert pruned((A, B, C), effect, THRESHOLDS, partly=(B, C)) == (A, C)


def test_a_head_with_part_of_the_pattern_goes_if_it_only_made_up_for_a_dropped_one():
    def effect(heads):
        return (A in heads) - 0.3 * (B in heads and C not in heads)

    assert pruned((A, B, C), effect, THRESHOLDS, partly=(B, C)) == (A,)


def test_the_construction_gets_its_own_roles_and_no_others(built):
    judgement = judge(built, prompts=128)
    roles = {
        ("label-match", "labels"): "L0H0",
        ("label-aggregation", "labels"): "L1H0",
        ("hypothesis-broadcast", "inputs"): "L2H0",
        ("consistent-set", "prediction"): "L3H0",
    }
    assert supported(judgement, "gaussian") == roles
    assert supported(judgement) == roles | {
        ("consistent-set-uniformity", "prediction"): "L3H0",
        ("consistent-set-output-uniformity", "prediction"): "",
    }
    assert list(judgement.verdicts["effect"].dropna()) == pytest.approx([1] * 10, abs=1e-2)


def test_the_argmax_construction_fails_only_uniformity():
    judgement = judge(load("construction:one-sparse-argmax,m=4,examples=4"), prompts=128)
    verdicts = judgement.verdicts.query("condition == 'rademacher'").set_index("role")["verdict"]
    assert verdicts["consistent-set"] == "supported"
    assert verdicts["consistent-set-uniformity"] == "refuted"


def test_the_decoy_has_the_pattern_and_is_in_no_supported_group():
    model = load("construction:one-sparse-decoy,m=4,examples=4")
    rows = judge(model, prompts=128).verdicts.query(
        "verdict == 'supported' and measure == 'effect'"
    )
    assert (rows["with_pattern"] != rows["heads"]).any() and (rows["dropped"] != "").any()
    for row in rows.itertuples():
        declared = model.config.circuit.heads(row.role, row.queries)
        assert row.heads.split() == [f"L{layer}H{head}" for layer, head in declared]


@pytest.mark.parametrize("factor", [0.7, 2.0])
def test_a_model_that_undershoots_or_overshoots_fails_the_gate(built, factor):
    judgement = judge(scaled(built, factor), prompts=64)
    assert list(judgement.gates["effect"]) == pytest.approx([factor] * 4, abs=1e-2)
    assert not judgement.gates["passed"].any() and not supported(judgement)


@pytest.mark.slow
def test_a_model_on_the_plateau_supports_nothing():
    judgement = judge(stalled(0), prompts=128)
    assert not judgement.gates["passed"].any()
    assert "supported" not in set(judgement.verdicts["verdict"])


def test_groups_are_chosen_and_tested_on_different_prompts(built):
    trial = Trial(built, prompts=16)
    chosen, tested = (
        samples["gaussian"].batch.values for samples in (trial.choosing, trial.testing)
    )
    assert not set(chosen.flatten().tolist()) & set(tested.flatten().tolist())
    assert trial.corrected_alpha(THRESHOLDS) == 0.05 / 16


def test_a_seed_fixes_the_result(random_model):
    first, again, other = (judge(random_model(), prompts=16, seed=s).gates for s in (1, 1, 2))
    pd.testing.assert_frame_equal(first, again)
    assert not first.equals(other)


@pytest.mark.slow
def test_knockout_and_ablation_give_the_closed_form_on_the_construction(built):
    tables = probe(built, prompts=1024).tables
    knockout = tables["knockout"].set_index("condition")["loss"]
    # Confined to the latest label, it is the Bayes predictor after one example.
    assert knockout["rademacher"] == pytest.approx(1 - (1 - 0.5**4) / 2, abs=0.07)
    assert knockout["gaussian"] < 1e-3
    # A mean pattern averages the inputs; a resampled one picks the wrong input 3 times in 4.
    retrieval = tables["ablation"].query("role == 'consistent-set' and condition == 'gaussian'")
    assert list(retrieval["loss"]) == pytest.approx([0.75, 1.5], rel=0.15)
    assert tables["unexplained"].empty and tables["outside"].empty


@pytest.mark.slow
def test_a_head_whose_role_is_left_out_is_named_as_unexplained(built):
    roles = [role for role in roles_for(built.task) if role.name != "label-match"]
    unexplained = probe(built, roles, prompts=64).tables["unexplained"]
    assert list(unexplained["heads"]) == ["L0H0", "L0H0"]
    assert list(unexplained["effect"]) == pytest.approx([1, 1], abs=1e-2)


@pytest.mark.parametrize(
    ("task", "prompts", "message"),
    [
        (SparseRetrieval(m=3, examples=1), 16, "no context"),
        (SparseRetrieval(m=2, sparsity=2), 16, "one hypothesis"),
        (SparseRetrieval(m=3), 3, "from 16 to 100,000"),
    ],
)
def test_what_cannot_be_probed_is_refused(random_model, task, prompts, message):
    with pytest.raises(InputError, match=message):
        judge(random_model(task=task), prompts=prompts)


def retrieving_with_gains(*gains):
    task = SparseRetrieval(m=3, examples=3)
    plan = Duplicating(task, Fourier(), "consistent-set", torch.tensor(gains))
    return plan.assemble(uniform_retrieval(plan))


@pytest.mark.slow
def test_a_head_that_works_against_its_group_is_set_apart_and_drawn_alone():
    findings = probe(retrieving_with_gains(2.0, -1.0), prompts=64)
    rows = findings.verdicts.query("role == 'consistent-set'")
    assert (
        rows[["heads", "opposing", "verdict"]].to_numpy().tolist()
        == [["L3H0", "L3H1", "supported"]] * 2
    )
    heads = findings.tables["heads"].query("role == 'consistent-set'")
    assert list(heads["part"]) == ["member", "opposing"] * 2
    assert list(heads["transfer"]) == pytest.approx([2, -1] * 2, abs=0.02)
    assert not heads["disagree"].any() and findings.tables["unexplained"].empty
    role = findings.roles[-1]
    drawn = role_patterns(findings, "gaussian", 5)[role].observed
    assert list(drawn) == ["L3H0", "L3H1 (opposing)"]


@pytest.mark.slow
def test_each_member_has_its_own_share():
    heads = probe(retrieving_with_gains(0.7, 0.3), prompts=256).tables["heads"]
    own = heads.query("role == 'consistent-set' and condition == 'gaussian'")
    assert list(own["transfer"]) == pytest.approx([0.7, 0.3], abs=0.01)
    assert list(own["lost"]) == pytest.approx([0.7, 0.3], abs=0.01)


def test_one_label_cannot_show_aggregation():
    findings = assess(load("construction:one-sparse,m=3,examples=2"), prompts=64)
    verdicts = findings.verdicts.query("role == 'label-aggregation'")["verdict"]
    assert "supported" not in set(verdicts)
    said = [result["sentence"] for claim in claims(findings) for result in claim["results"]]
    assert any("one key alone does as much" in sentence for sentence in said)


def test_an_offset_passes_the_gate_but_is_not_called_learning(built):
    shifted = replace(built, weights={**built.weights, "unembed.b_U": torch.tensor([3.0])})
    text = opening(assess(shifted, prompts=32))
    assert "far from Bayes" in text and "has learned" not in text and "preview" in text


def test_a_bidirectional_model_fails_the_gate(built):
    shape = built.shape.model_copy(update={"attention_dir": "bidirectional"})
    findings = assess(
        replace(built, config=built.config.model_copy(update={"model": shape})), prompts=32
    )
    assert not findings.tables["gate"]["passed"].any()
    assert "can read the labels" in opening(findings)


@pytest.mark.parametrize("reference", ["ideal", "model"])
def test_a_model_with_room_for_its_runs_makes_each_once(built, monkeypatch, reference):
    model, made, start = built.against(reference), [], FastRun.__init__
    monkeypatch.setattr(engine, "_KEPT_PER_PARAMETER", 0)
    roles = [replace(role, claims_uniformity=False) for role in roles_for(model.task)]
    expected = judge(model, roles, prompts=16)
    monkeypatch.setattr(engine, "_KEPT_PER_PARAMETER", 10**9)
    monkeypatch.setattr(FastRun, "__init__", lambda *own: made.append(own[2]) or start(*own))
    monkeypatch.setattr(type(model), "predict", None)
    found = judge(model, roles, prompts=16)
    assert len(made) == len({id(batch) for batch in made})
    pd.testing.assert_frame_equal(found.gates, expected.gates, atol=1e-5)
    pd.testing.assert_frame_equal(found.verdicts, expected.verdicts, atol=1e-4)


@pytest.mark.parametrize("factor", [0.05, 0.3])
def test_heads_that_carry_all_of_a_weak_models_answer_are_not_called_minor(built, factor):
    tested = judge(scaled(built, factor), prompts=64).verdicts.query("heads != ''")
    assert set(zip(tested["verdict"], tested["reason"], strict=True)) == {("inconclusive", "gate")}


def test_a_model_that_passes_the_gate_may_still_fall_short():
    found = assess(load("construction:ridge,steps=1,rate=1,examples=31"), prompts=64)
    assert opening(found).startswith("This model uses its context, but its loss falls short of")


def test_a_model_whose_predictions_overflow_is_refused(random_model):
    model = random_model(dtype=torch.float32, normalization_type=None)
    huge = replace(model, weights={name: 1e12 * w for name, w in model.weights.items()})
    with pytest.raises(InputError, match="no effect can be measured on random"):
        judge(huge, prompts=16)
