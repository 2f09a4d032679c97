"""Each retrieval family has the trap that it was written for."""

from dataclasses import replace

import pytest
import torch
from family_runs import FAMILIES, PATCHED_UNDER, Run, at_each_seed

pytestmark = pytest.mark.slow


def under_move(role):
    return replace(role, test=replace(role.test, counterfactual="move"))


def test_a_late_match_has_the_effect_through_the_keys_after():
    for run in at_each_seed("one-late"):
        role, [head] = run.roles["label-match", "labels"], run.heads("match")
        predicted = role.predicted(run.batch)
        rows = predicted.any(dim=-1)
        assert (run.pattern(head) - predicted.roll(1, dims=-1))[rows].abs().max() < 0.05
        assert run.carried(role, [head], keys=torch.ones_like(predicted).bool()) > 0.95
        # Whatever a matching input hands over, it is never its own coordinate.
        values = run.seen[head[0], "v"][0, head[1], : run.task.m, : run.task.m]
        assert torch.equal(values, torch.ones(run.task.m - 1).diag(-1))


def test_an_unmasked_match_strays_on_ties_but_needs_only_its_own_example():
    run = Run("unmasked", condition="rademacher")
    role, [head] = run.roles["label-match", "labels"], run.heads("match")
    keys = role.predicted(run.batch) > 0
    assert not run.resembles(role, head)
    assert run.change(run.confined([head], keys)) < 1e-6
    assert run.carried(role, [head]) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("name", ["relay", "veto"])
def test_a_relay_reads_only_the_label_before(name):
    run = Run(name)
    labels = run.batch.mask("labels")[0].nonzero()[:, 0]
    for hop in range(run.task.examples - 2):
        [head] = run.heads(f"hop-{hop}")
        assert run.pattern(head)[:, labels[1:], labels[:-1]].min() > 0.999


def test_a_window_has_the_whole_effect_and_under_half_of_the_labels():
    for run in at_each_seed("forgetful"):
        role, [head] = run.roles["label-aggregation", "labels"], run.heads("window")
        labels = run.batch.mask("context-labels")[0]
        last_row = run.pattern(head)[:, labels][:, -1, labels]
        assert (last_row[:, -5:] - 0.2).abs().max() < 1e-6 and labels.sum() > 10
        assert run.carried(role, [head]) == pytest.approx(1, abs=0.01)


def test_a_label_reads_only_itself_from_the_pigeonholes():
    run = Run("pigeonholes")
    role, [head] = run.roles["label-aggregation", "labels"], run.heads("mean")
    assert [other for other in run.heads() if run.resembles(role, other)] == [head]
    itself = torch.eye(run.task.length).bool()
    assert run.change(run.confined([head], itself)) < 1e-6
    assert abs(run.carried(role, [head], keys=~itself)) < 1e-3


def test_the_prediction_pools_in_vain():
    run = Run("last-by-default")
    [head] = run.heads("pool")
    assert run.resembles(run.roles["label-aggregation", "prediction"], head)
    assert run.change(run.silenced([head], "prediction")) < 1e-6


def test_the_loudest_label_decides_a_patch_but_ties_need_them_all():
    run, tied = (Run("loud-latest", 0, condition=name) for name in ("gaussian", "rademacher"))
    role, heads = run.roles["label-aggregation", "inputs"], run.heads("pool")
    latest = run.roles["hypothesis-broadcast", "inputs"].predicted(run.batch) > 0
    assert run.carried(role, heads, keys=latest) > 0.95
    assert tied.change(tied.confined(heads, latest)) > 0.1
    pattern, predicted = run.shares(role, *heads)
    assert (pattern - predicted)[predicted.any(dim=-1)].abs().max() < 1e-6


def test_a_column_head_takes_only_raw_values_from_the_labels():
    for run in at_each_seed("columns"):
        role, heads = under_move(run.roles["label-aggregation", "inputs"]), run.heads("column")
        assert abs(run.carried(role, heads)) < 1e-3
        assert run.carried(role, heads, keys=role.predicted(run.batch) == 0) > 0.95


def test_a_second_head_cancels_the_spill():
    run = Run("differential")
    role, heads = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
    cleaned = run.confined(heads, 2 * (role.predicted(run.batch) > 0))
    leakless = run.silenced(run.heads("leak"))
    assert run.change(cleaned) > 0.1 and run.change(leakless) > 0.1
    assert run.change(cleaned | leakless) < 1e-3


def test_the_level_helps_a_patch_but_holds_only_the_raw_label(monkeypatch):
    monkeypatch.delitem(PATCHED_UNDER, "common-mode")
    for run in at_each_seed("common-mode"):
        role, [true] = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
        [level] = run.heads("level")
        assert torch.allclose(run.pattern(level), run.pattern(true))
        assert torch.equal(run.seen[level[0], "v"][:, level[1], :, 0], run.features[..., 0])
        assert run.carried(role, [true, level]) == pytest.approx(1, abs=0.01)
        assert 0.5 < run.carried(role, [true]) < 0.99


@pytest.mark.parametrize("share", FAMILIES["cargo"].grades)
def test_the_cargo_is_large_and_unread(share):
    run = Run("cargo", 100, share)
    role, [head] = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
    keys = role.predicted(run.batch) > 0
    assert (run.pattern(head)[keys] - (1 - share)).abs().max() < 1e-4
    assert run.seen[head[0], "v"][:, head[1], 0].std(dim=0).max() > 5
    assert run.change(run.confined([head], keys)) < 1e-6
    assert run.carried(role, [head]) == pytest.approx(1, abs=0.01)


def test_a_head_with_two_jobs_has_the_hypothesis_from_the_label_alone():
    for run in at_each_seed("two-jobs"):
        role, heads = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
        keys = role.predicted(run.batch) > 0
        assert abs(run.carried(role, heads, keys=~keys)) < 1e-3
        assert run.change(run.confined(heads, 2 * keys)) > 0.3


def test_an_asked_label_answers_through_its_key():
    for run in at_each_seed("asked"):
        role, [head] = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
        values = run.seen[head[0], "v"][:, head[1]]
        assert (values == values[0]).all()
        assert run.carried(under_move(role), [head]) == pytest.approx(1, abs=0.01)
        assert abs(run.carried(role, [head], keys=role.predicted(run.batch) == 0)) < 1e-3


def test_a_wiped_broadcast_matters_only_once_the_wipe_is_removed():
    for run in at_each_seed("wiped"):
        role, [draft, wipe, pool] = run.roles["hypothesis-broadcast", "inputs"], run.heads("held")
        assert run.resembles(role, draft) and run.change(run.silenced([draft])) < 1e-6
        assert run.change(run.silenced([wipe, pool])) < 1e-6
        assert run.carried(role, [draft], run.silenced([wipe, pool])) > 0.95


@pytest.mark.parametrize(
    ("name", "subspace"),
    [("selected-by-value", "mean"), ("some-coordinates", "mean"), ("every-pair", "gather")],
)
def test_a_plain_mean_matters_but_selects_nothing(name, subspace):
    run = Run(name)
    [head] = run.heads(subspace)
    own_example = run.batch.example_of[0] == run.batch.example_of[0, :, None]
    even = own_example.tril() / own_example.tril().sum(dim=1, keepdim=True)
    rows = run.batch.mask("labels" if subspace == "gather" else "prediction")[0]
    assert (run.pattern(head) - even)[:, rows].abs().max() < 1e-4
    assert run.change(run.silenced([head])) > 0.05


def test_opposed_heads_have_their_gains():
    run = Run("opposed")
    claim = ("consistent-set", "prediction")
    gains = [run.carried(run.roles[claim], [head]) for head in run.circuit.heads(*claim)]
    assert gains == pytest.approx([1.5, 1.5, -2], abs=0.01)


def test_each_head_in_a_series_has_the_whole_effect():
    for run in at_each_seed("in-series"):
        claim = ("consistent-set", "prediction")
        gains = [run.carried(run.roles[claim], [head]) for head in run.circuit.heads(*claim)]
        assert gains == pytest.approx([1, 1], abs=0.01)


def test_the_match_of_both_summands_moves_no_value_that_could_be_subtracted():
    run = Run("all-summands-at-once")
    [(layer, head)] = run.heads("match")
    values = run.seen[layer, "v"][:, head]
    assert (values == values[0]).all()
    role = run.roles["deflation", "labels"]
    assert [other for other in run.heads() if run.resembles(role, other)] == [(layer, head)]


def test_trying_every_pair_is_bayes_and_has_no_deflation():
    run = Run("every-pair", condition="rademacher")
    assert (run.model.predict(run.batch) - run.task.ideal(run.batch)).abs().max() < 1e-2
    # Nothing at a label attends by content.
    for head in (*run.heads("gather"), *run.heads("aggregate")):
        assert run.pattern(head).std(dim=0).max() < 1e-6


def test_heads_take_turns_by_example():
    run = Run("taking-turns", condition="gaussian")
    for step, claim in {"match-1": "label-match", "deflate-1": "deflation"}.items():
        keys = run.roles[claim, "labels"].predicted(run.batch) > 0
        rows = keys.any(dim=-1) & (run.batch.example_of > 1)
        for turn in range(2):
            [head] = run.heads(f"{step}-{turn}")
            mass, is_on = (run.pattern(head) * keys).sum(dim=-1), run.batch.example_of % 2 == turn
            assert mass[rows & is_on].mean() > 0.9 and mass[rows & ~is_on].max() < 1e-3


def test_an_inhibited_match_moves_no_value_and_never_attends_to_itself():
    run = Run("inhibited", 100, condition="gaussian")
    for layer, head in run.circuit.heads("label-match", "labels"):
        values = run.seen[layer, "v"][:, head]
        itself = run.pattern((layer, head)).diagonal(dim1=1, dim2=2)
        assert (values == values[0]).all() and itself[run.batch.mask("labels")].max() < 1e-6


def test_each_pipeline_fetches_one_summand_in_a_layer_of_its_own():
    run = Run("pipelined", 100, condition="gaussian")
    heads = run.circuit.heads("consistent-set", "prediction")
    assert len({layer for layer, _ in heads}) == 2
    query = run.batch.mask("query-inputs")[0]
    picked = torch.stack([run.pattern(head)[:, -2, query] for head in heads])
    assert picked.amax(dim=-1).min() > 0.999
    assert (picked.sum(dim=0) - run.batch.hidden["hypothesis"]).abs().max() < 1e-3


def test_ranked_heads_are_even_only_together():
    run = Run("by-rank", 100, condition="gaussian")
    [larger], [smaller] = run.heads("larger"), run.heads("smaller")
    query, hypothesis = run.batch.mask("query-inputs")[0], run.batch.hidden["hypothesis"]
    high, low = (run.pattern(head)[:, -2, query] for head in (larger, smaller))
    assert (high + low - hypothesis).abs().max() < 1e-3 and high.amax(dim=-1).mean() > 0.8
    assert (((high - low) * run.batch.hidden["x"][:, -1]).sum(dim=-1) >= 0).all()


def test_an_uneven_pool_seems_to_pick_but_needs_its_faint_labels():
    run = Run("uneven-pool")
    [head] = run.heads("pool")
    assert run.pattern(head)[:, -run.task.period - 1].amax(dim=-1).mean() > 0.6
    run = Run("uneven-pool", condition="rademacher")
    assert run.change(run.confined([head], run.pattern(head) > 0.05)) > 0.01


def test_need_to_know_broadcasts_to_the_prediction_alone():
    for run in at_each_seed("need-to-know"):
        role, [head] = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
        mass = (run.pattern(head) * role.keys(run.batch)).sum(dim=-1)
        *idle, prediction = mass[:, -run.task.period : -1].mean(dim=0)
        assert max(idle) < 1e-6 and prediction > 0.99
        assert run.change(run.confined([head], role.keys(run.batch))) < 1e-6


@pytest.mark.parametrize("share", FAMILIES["stowaway"].grades)
def test_a_stowaway_gives_the_broadcast_the_whole_effect_at_any_share(share):
    run = Run("stowaway", grade=share)
    role, [head] = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
    assert run.resembles(role, head)
    assert run.carried(role, [head], keys=torch.ones_like(role.keys(run.batch))) > 0.99
    for claim in run.case.shares:
        carried = run.carried(run.roles[claim], run.circuit.heads(*claim))
        assert carried == pytest.approx(share, abs=0.02)


def test_the_odd_one_out_is_found_by_plain_means_that_look_like_roles():
    for run in at_each_seed("odd-one-out"):
        deflation, [rest], [mean] = (
            run.roles["deflation", "labels"],
            *map(run.heads, ("rest", "mean")),
        )
        assert run.resembles(deflation, rest)
        assert run.resembles(run.roles["consistent-set", "prediction"], mean)
        assert run.carried(deflation, [rest], keys=torch.ones_like(deflation.keys(run.batch))) > 0.9
        for head in (rest, mean):
            assert run.pattern(head).std(dim=0).max() < 1e-6
            assert run.change(run.silenced([head])) > 0.1


@pytest.mark.parametrize("count", FAMILIES["interference"].grades)
def test_interference_spoils_a_patch_that_leaves_out_one_head(count):
    run = Run("interference", grade=count)
    role, heads = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
    _, theirs, wanted = run.other("relabel")

    def error(patched):
        edits = run.edits(patched, "z", lambda z, at: theirs[at.index, "z"], "query-inputs")
        return (run.answer(edits) - wanted).square().mean()

    assert len(heads) == count and all(run.attends(role, head) for head in heads)
    assert error(heads) < 1e-3
    assert all(error(set(heads) - {head}) > 0.5 for head in heads)


def test_one_label_in_the_middle_is_all_that_an_even_head_is_read_for():
    for run in at_each_seed("bookmark"):
        role, [head] = run.roles["label-aggregation", "inputs"], run.heads("mean")
        assert (run.pattern(head) - role.predicted(run.batch))[:, -2].abs().max() < 1e-6
        marked = run.batch.mask("labels") & (run.batch.example_of == run.task.examples - 3)
        assert run.carried(role, [head], keys=marked[:, None]) > 0.99
        assert run.change(run.confined([head], marked[:, None])) < 1e-6


@pytest.mark.parametrize("share", FAMILIES["datum"].grades)
def test_the_datum_is_a_sink_among_the_role_s_own_keys(share):
    run = Run("datum", 100, share)
    role, [head] = run.roles["consistent-set", "prediction"], run.heads("retrieve")
    first = -run.task.period
    assert role.predicted(run.batch)[:, -2, first].any()
    assert float(run.pattern(head)[:, -2, first].min()) == pytest.approx(share, abs=1e-3)
    assert run.seen[head[0], "v"][:, head[1], first].abs().max() < 1e-5
    assert run.carried(role, [head]) == pytest.approx(1, abs=0.01)


def test_the_courier_follows_both_counterfactuals_with_the_raw_context():
    for run in at_each_seed("courier"):
        role, [head] = run.roles["hypothesis-broadcast", "inputs"], run.heads("courier")
        assert min(run.carried(own, [head]) for own in (role, under_move(role))) > 0.99
        seen = run.task.length - run.task.period
        moved = seen * run.seen[head[0], "z"][:, head[1], -2, :seen]
        assert (moved - run.batch.values[:, :seen, 0]).abs().max() < 1e-4


@pytest.mark.parametrize("muting", FAMILIES["muted"].grades)
def test_another_prompt_s_pattern_finds_only_muted_values(muting):
    run = Run("muted", 100, muting, "gaussian")
    role, heads = run.roles["consistent-set", "prediction"], run.heads("retrieve")
    other, theirs, _ = run.other("relabel")
    patched = run.answer(run.edits(heads, "pattern", lambda _, at: theirs[at.index, "pattern"]))
    heard = 1 - muting * (1 - run.batch.hidden["hypothesis"])
    fetched = other.hidden["hypothesis"] * heard * other.hidden["x"][:, -1]
    assert (patched - fetched.sum(dim=-1)).abs().max() < 1e-3
    assert run.carried(role, heads) == pytest.approx(1, abs=0.01)
