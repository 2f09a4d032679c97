"""Models and roles that are built to fool a verdict."""

from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import torch

from iclprobe.analysis.api import probe
from iclprobe.analysis.loading import load
from iclprobe.analysis.papers.calibration.families.sets import SETTLING
from iclprobe.analysis.papers.calibration.wrong_roles import near_roles
from iclprobe.analysis.report.opening import opening
from iclprobe.analysis.report.remarks import remarks
from iclprobe.analysis.theory import roles_for
from iclprobe.analysis.verdicts.trial import judge
from iclprobe.circuits.constructions.retrieval import hard_cases
from iclprobe.circuits.constructions.retrieval.one_sparse import misses
from iclprobe.circuits.constructions.retrieval.tokenised import Tokenised
from iclprobe.probes.theories.retrieval import own_inputs, rows_that_matter
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.network.encodings import Fourier
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import name_heads

pytestmark = pytest.mark.lens

KINDS = [
    hard_cases.label_sink,
    hard_cases.first_token_sink,
    hard_cases.per_coordinate_match,
    hard_cases.per_coordinate_retrieve,
    hard_cases.raw_label,
    hard_cases.checksum,
    hard_cases.two_routes,
]


def built(circuit, m=4, examples=4):
    plan = Tokenised(SparseRetrieval(m=m, examples=examples), Fourier())
    return plan.assemble(circuit(plan), "hard")


def played(verdicts):
    rows = verdicts.query("measure == 'effect' and verdict in ('supported', 'redundant')")
    return set(rows[["condition", "role", "queries", "heads"]].itertuples(False, None))


def role_named(model, name, queries):
    return next(r for r in roles_for(model.task) if (r.name, r.queries) == (name, queries))


@pytest.mark.slow
@pytest.mark.parametrize("size", [(4, 4), (3, 6), (7, 3)], ids=str)
@pytest.mark.parametrize("circuit", KINDS)
def test_a_hard_case_gets_its_true_roles_and_no_others(circuit, size):
    model = built(circuit, *size)
    verdicts = judge(model, prompts=256).verdicts
    assert played(verdicts) == {
        (condition, own.role, own.queries, name_heads(own.heads))
        for condition in model.task.conditions
        for own in model.config.circuit.roles
    }
    spare = set(verdicts.query("verdict == 'redundant'")["role"])
    before_retrieval = {"label-match", "label-aggregation", "hypothesis-broadcast"}
    assert spare == (before_retrieval if circuit is hard_cases.two_routes else set())


def test_a_sink_is_discounted_in_a_row_of_three_keys():
    model = built(hard_cases.first_token_sink, m=2, examples=3)
    found = judge(model, [role_named(model, "label-aggregation", "labels")], 128).verdicts
    assert found["verdict"][0] == "supported"


def test_a_head_that_shares_a_role_with_many_is_not_dropped_for_its_small_part():
    model = built(hard_cases.per_coordinate_retrieve, m=9, examples=3)
    found = judge(model, [role_named(model, "consistent-set", "prediction")], 256, seed=16).verdicts
    assert [len(own.split()) for own in found.query("measure == 'effect'")["heads"]] == [9, 9]


@pytest.mark.slow
def test_a_pattern_is_not_forced_on_dropped_heads_that_have_another_job():
    model = load("construction:segmentation,examples=6")
    roles = [role for role in roles_for(model.task) if role.name == "prompt-sum"]
    assert judge(model, roles, 256).verdicts["verdict"][0] == "supported"


@pytest.mark.slow
def test_a_pattern_is_put_on_dropped_heads_that_complete_it_only_together():
    model = load("construction:segmentation,delimiters=4")
    roles = [role for role in roles_for(model.task) if role.name == "latest-delimiter"]
    assert judge(model, roles, 256).verdicts["verdict"][0] == "supported"


@pytest.mark.slow
def test_a_role_is_not_refuted_because_some_of_its_heads_add_nothing():
    model = load("construction:segmentation,examples=6,period=4")
    row = judge(model, roles_for(model.task)[:1], 256, seed=803).verdicts.iloc[0]
    assert (row["role"], row["lift"]) == ("latest-delimiter", pytest.approx(1))
    assert (row["verdict"], row["reason"]) == ("inconclusive", "idle-heads")


@pytest.mark.slow
def test_no_head_stays_in_a_group_for_what_it_added_to_dropped_ones():
    model = load("construction:segmentation,delimiters=4,examples=6,period=4")
    row = judge(model, roles_for(model.task)[1:2], 256, seed=491).verdicts.iloc[0]
    assert (row["role"], row["verdict"], row["heads"]) == ("previous-token", "supported", "L1H0")


def test_reading_the_first_label_is_no_aggregation_even_with_no_rival_role():
    model = built(hard_cases.first_label)
    for queries in ("inputs", "prediction"):
        role = role_named(model, "label-aggregation", queries)
        row = judge(model, [role], prompts=128).verdicts.iloc[0]
        assert (row["verdict"], row["reason"]) == ("refuted", "rival")


@pytest.mark.parametrize("read", [0, 1, -2], ids=["first", "middle", "last"])
def test_an_even_spread_of_which_one_key_is_read_is_no_aggregation(read):
    def circuit(plan):
        missed = plan.relu("one-label", misses(plan) + plan.label_of[read] - 1)
        return plan.apply(2 * plan.examples * plan.aggregate("aggregate", missed))

    model = built(circuit)
    row = judge(model, [role_named(model, "label-aggregation", "labels")], 128).verdicts.iloc[0]
    assert row["lift"] > 0.99 and row["transfer"] > 0.99
    assert (row["verdict"], row["reason"]) == ("inconclusive", "one-key")


@pytest.mark.parametrize(("later", "reason"), [(0.0, "carries"), (1.0, "later-keys")])
def test_a_role_is_not_supported_by_the_part_of_it_that_a_causal_model_can_see(later, reason):
    model = load("construction:one-sparse,m=3,examples=5")
    true = role_named(model, "label-aggregation", "labels")

    def weights(batch):
        keys = true.keys(batch)
        return keys + later * keys.any(dim=-1, keepdim=True) * torch.ones_like(keys).triu(1)

    verdicts = judge(model, [replace(true, weights=weights)], 128).verdicts
    assert set(verdicts["reason"]) == {reason}


@pytest.mark.parametrize("factor", [0.0, -1.0])
@pytest.mark.slow
def test_breaking_the_answer_has_an_effect_and_no_transfer(factor):
    model = built(partial(hard_cases.checksum, factor=factor))
    role = role_named(model, "label-aggregation", "prediction")
    findings = probe(model, [replace(role, test=replace(role.test, also=()))], prompts=256)
    row = findings.verdicts.iloc[0]
    # Of g = new - old, scaling the old answer by `factor` makes (1 - factor) / 2.
    assert row["effect"] == pytest.approx((1 - factor) / 2, abs=0.15)
    assert abs(row["transfer"]) < 0.02 and row["verdict"] == "pattern-only"


def test_a_second_counterfactual_tells_a_raw_label_from_a_hypothesis():
    model = built(hard_cases.raw_label)
    row = judge(model, [role_named(model, "hypothesis-broadcast", "inputs")], 128).verdicts.iloc[0]
    assert row["effect"] > 0.9 and abs(row["transfer"]) < 0.02
    assert (row["weakest"], row["verdict"]) == ("move", "pattern-only")


@pytest.mark.slow
def test_heads_that_are_small_alone_are_reported_together_when_no_role_covers_them():
    model = built(hard_cases.per_coordinate_match, m=8, examples=3)
    findings = probe(model, roles_for(model.task)[1:], prompts=64)
    assert findings.tables["unexplained"].query("condition == 'gaussian'").empty
    assert list(findings.tables["outside"]["effect"]) == pytest.approx([1] * 4, abs=0.02)
    assert sum("roles leave something out" in text for text in remarks(findings)) == 2


@pytest.mark.slow
def test_a_route_that_outvotes_another_is_flagged_as_patchable_but_not_needed():
    findings = probe(built(partial(hard_cases.two_routes, gain=0.5), m=3), prompts=128)
    heads = findings.tables["heads"].query("condition == 'gaussian'").set_index("role")
    assert heads.loc["hypothesis-broadcast", "disagree"]
    assert heads.loc["hypothesis-broadcast", ["transfer", "lost"]].tolist() == pytest.approx(
        [1, 0], abs=0.05
    )
    assert not heads.loc["consistent-set", "disagree"]
    assert any("Patching and ablation disagree" in text for text in remarks(findings))
    assert "has another route that suffices" in opening(findings)


def test_heads_that_stand_in_for_each_other_are_one_group_and_no_second_route():
    model = SETTLING["quorum"].build(0).model
    verdicts = judge(model, prompts=256).verdicts
    assert list(verdicts["verdict"]) == ["supported"] * 2
    assert list(verdicts["heads"]) == ["L0H0 L0H1 L0H2", "L1H0 L1H1 L1H2"]


def test_a_head_that_one_counterfactual_leaves_alone_is_no_member():
    model = SETTLING["common-mode"].build(0).model
    role = role_named(model, "hypothesis-broadcast", "inputs")
    true = name_heads(model.config.circuit.heads(role.name, role.queries))
    for row in judge(model, [role], prompts=256).verdicts.itertuples():
        assert row.heads == true and len(row.dropped.split()) == 1


def test_a_key_that_one_counterfactual_leaves_alone_is_a_sink():
    model = SETTLING["cargo"].build(0, 0.85).model
    role = role_named(model, "hypothesis-broadcast", "inputs")
    assert set(judge(model, [role], prompts=256).verdicts["verdict"]) == {"supported"}


def test_heads_that_cancel_exactly_play_no_role():
    verdicts = judge(SETTLING["dormant-pair"].build(0).model, prompts=256).verdicts
    assert list(verdicts["verdict"]) == ["pattern-only", "supported"]


def test_a_head_whose_ablation_gives_the_other_answer_is_not_said_to_carry_nothing():
    verdicts = judge(SETTLING["runner-up"].build(100).model, prompts=256).verdicts
    assert list(verdicts["verdict"]) == ["supported", "inconclusive"]


@pytest.mark.slow
def test_a_pattern_whose_level_alone_is_read_gets_no_support():
    row = judge(SETTLING["tide"].build(0).model, prompts=256).verdicts.iloc[1]
    assert row["transfer_low"] > 0.5 and row["reason"] == "flat-suffices"


def coordinates(count, batch):
    return own_inputs(batch, (torch.arange(5) < count).expand_as(batch.hidden["x"]).double())


def previous_example(batch):
    example = batch.example_of
    return (example[:, :, None] == example[:, None] + 1) & rows_that_matter(batch)


@pytest.mark.parametrize(
    ("like", "weights"),
    [
        (("consistent-set", "prediction"), partial(coordinates, 2)),
        (("consistent-set", "prediction"), partial(coordinates, 5)),
        (("label-match", "labels"), partial(coordinates, 2)),
        (("label-match", "labels"), partial(coordinates, 5)),
        (("hypothesis-broadcast", "inputs"), previous_example),
    ],
)
def test_a_wrong_role_that_overlaps_a_right_one_is_rejected_alone(like, weights):
    model = load("construction:one-sparse,examples=3")
    role = replace(role_named(model, *like), name="guess", weights=weights, depends_on="position")
    verdicts = judge(model, [role], prompts=128).verdicts
    assert set(verdicts["verdict"]) <= {"refuted", "pattern-only"}


@pytest.mark.parametrize("like", [("label-match", "labels"), ("consistent-set", "prediction")])
def test_true_keys_that_a_role_never_names_are_not_taken_for_sinks(like):
    model = load("construction:one-sparse,examples=3")
    true = role_named(model, *like)
    folded = next(role for role in near_roles(model, [true]) if "never" in role.name)
    verdicts = judge(model, [folded], prompts=256).verdicts.query("condition == 'gaussian'")
    assert verdicts["lift"].min() > 0.75 and list(verdicts["reason"]) == ["rival"]


@pytest.mark.parametrize("component", ["pattern", "z"])
def test_a_role_that_picks_among_fixed_keys_is_tested_on_what_it_picks(component):
    model = load("construction:one-sparse,examples=3")
    true = role_named(model, "consistent-set", "prediction")
    loose = {"weights": partial(coordinates, 5), "depends_on": "position", "picks": True}
    role = replace(true, test=replace(true.test, component=component), **loose)
    verdicts = judge(model, [role], prompts=128).verdicts.query("measure == 'effect'")
    assert list(verdicts["transfer"]) == pytest.approx([1, 1], abs=0.02)


def test_a_role_that_ignores_self_may_have_weight_there():
    model = load("construction:one-sparse,examples=3")
    true = role_named(model, "label-match", "labels")
    itself = torch.eye(model.task.length)
    role = replace(true, weights=lambda batch: true.predicted(batch) + itself)
    assert set(judge(model, [role], prompts=128).verdicts["verdict"]) == {"supported"}


def test_no_support_rests_on_a_counterfactual_that_only_erases_the_answer(monkeypatch):
    def blanked(task, batch, name, generator):
        return task.batch(0 * batch.hidden["x"], batch.hidden["hypothesis"])

    model = load("construction:one-sparse,examples=3")
    monkeypatch.setattr(SparseRetrieval, "counterfactual", blanked)
    true = role_named(model, "consistent-set", "prediction")
    role = replace(true, test=replace(true.test, component="z"))
    row = judge(model, [role], prompts=128).verdicts.iloc[0]
    assert row["transfer"] == pytest.approx(1, abs=0.02)
    assert (row["verdict"], row["reason"]) == ("inconclusive", "only-erases")


def test_plain_hooks_give_the_same_verdicts(monkeypatch):
    model = built(hard_cases.two_routes, m=3, examples=3)
    fused = judge(model, prompts=32).verdicts
    monkeypatch.setattr(Model, "is_fused", False)
    pd.testing.assert_frame_equal(judge(model, prompts=32).verdicts, fused, atol=1e-3)
