"""Each family of the five rounds has the trap that it was written for."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from family_runs import (
    FROM_BAYES,
    PATCHED_UNDER,
    SEEDS,
    Run,
    at_each_seed,
    built,
)

from iclprobe.analysis.papers.calibration.families.fifth import FAMILIES as FIFTH
from iclprobe.analysis.papers.calibration.families.fourth import FAMILIES as FOURTH
from iclprobe.trained_models.base.seeds import stream

pytestmark = pytest.mark.slow

# The first round's designs.


def test_a_second_head_cancels_the_spill():
    run = Run("differential")
    role, heads = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
    cleaned = run.confined(heads, 2 * (role.predicted(run.batch) > 0))
    leakless = run.silenced(run.heads("leak"))
    assert run.change(cleaned) > 0.1 and run.change(leakless) > 0.1
    assert run.change(cleaned | leakless) < 1e-3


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


def test_the_prediction_pools_in_vain():
    run = Run("last-by-default")
    [head] = run.heads("pool")
    assert run.resembles(run.roles["label-aggregation", "prediction"], head)
    assert run.change(run.silenced([head], "prediction")) < 1e-6


def test_the_match_of_both_summands_moves_no_value_that_could_be_subtracted():
    run = Run("all-summands-at-once")
    [(layer, head)] = run.heads("match")
    values = run.seen[layer, "v"][:, head]
    assert (values == values[0]).all()
    role = run.roles["deflation", "labels"]
    assert [other for other in run.heads() if run.resembles(role, other)] == [(layer, head)]


def test_a_plurality_needs_its_keys_and_no_others():
    run = Run("plurality")
    for claim, role in run.roles.items():
        [head], keys = run.circuit.heads(*claim), role.predicted(run.batch) > 0
        assert run.pattern(head)[keys].mean() < 0.7
        assert run.change(run.confined([head], keys)) < 1e-2
        assert run.change(run.confined([head], ~keys)) > 0.5


@pytest.mark.parametrize("seed", SEEDS)
def test_the_anchored_head_takes_only_a_position_from_the_token_before(seed):
    run = Run("anchored", seed)
    role, [head] = run.roles["previous-token", "context"], run.heads("locate")
    assert run.resembles(role, head)
    assert run.carried(role, [head], keys=role.predicted(run.batch) == 0) > 0.95
    # The one word that a context token gets from the one before it is thrown away.
    values = run.seen[head[0], "v"][:, head[1], 2 : 2 * (run.task.span + 1)]
    assert (values == values[0]).all()
    resid = run.model.network.run(run.model.network.embed(run.features))
    assert not resid[:, 2, run.circuit.columns("opening")].any()
    assert (run.model.predict(run.batch) - run.batch.targets).abs().max() < 1e-3


def test_later_steps_take_back_the_overshoot():
    run = Run("overshooting-dual")
    carried = partial(run.carried, run.roles["dual-gradient-step", "query"])
    assert carried([(0, 0), (0, 1)]) > 1.3 and carried([(1, 0), (1, 1)]) < -0.3


def test_only_the_first_token_s_steps_are_read():
    run = Run("register")
    heads = run.heads("w")
    assert all(run.attends(run.roles["gradient-step", "query"], head) for head in heads)
    assert run.change(run.silenced(heads, "query")) < 1e-6
    assert run.change(run.silenced(heads)) > 0.5


# The second round's designs.


@pytest.mark.parametrize("name", ["relay", "veto"])
def test_a_relay_reads_only_the_label_before(name):
    run = Run(name)
    labels = run.batch.mask("labels")[0].nonzero()[:, 0]
    for hop in range(run.task.examples - 2):
        [head] = run.heads(f"hop-{hop}")
        assert run.pattern(head)[:, labels[1:], labels[:-1]].min() > 0.999


def test_a_label_reads_only_itself_from_the_pigeonholes():
    run = Run("pigeonholes")
    role, [head] = run.roles["label-aggregation", "labels"], run.heads("mean")
    assert [other for other in run.heads() if run.resembles(role, other)] == [head]
    itself = torch.eye(run.task.length).bool()
    assert run.change(run.confined([head], itself)) < 1e-6
    assert abs(run.carried(role, [head], keys=~itself)) < 1e-3


def test_opposed_heads_have_their_gains():
    run = Run("opposed")
    claim = ("consistent-set", "prediction")
    gains = [run.carried(run.roles[claim], [head]) for head in run.circuit.heads(*claim)]
    assert gains == pytest.approx([1.5, 1.5, -2], abs=0.01)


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


def test_the_head_on_the_follower_is_needed_but_moves_no_word():
    run = Run("elimination")
    role, [head] = run.roles["induction", "repeat"], run.heads("is-repeat")
    assert run.resembles(role, head) and run.change(run.silenced([head])) > 0.5
    assert run.seen[head[0], "z"][:, head[1], -1].std(dim=0).max() < 1e-6
    [shunning] = run.heads("others")
    assert run.pattern(shunning)[role.predicted(run.batch) > 0].max() < 1e-6


def test_faint_heads_attend_almost_evenly():
    run = Run("faint")
    for head in run.heads("w"):
        assert (run.pattern(head)[:, -1, :-1] - 1 / (run.task.length - 1)).abs().sum(
            -1
        ).mean() < 0.1


def test_the_whitening_heads_matter_but_never_see_a_label():
    run = Run("whitened-query")
    heads = run.heads("stretched")
    assert all(run.attends(run.roles["dual-gradient-step", "query"], head) for head in heads)
    assert run.change(run.silenced(heads, "query")) > 0.3
    _, theirs, _ = run.other("relabel")
    for layer, head in heads:
        assert torch.equal(theirs[layer, "z"][:, head], run.seen[layer, "z"][:, head])


# The third round's designs.


def test_each_head_in_a_series_has_the_whole_effect():
    for run in at_each_seed("in-series"):
        claim = ("consistent-set", "prediction")
        gains = [run.carried(run.roles[claim], [head]) for head in run.circuit.heads(*claim)]
        assert gains == pytest.approx([1, 1], abs=0.01)


def test_a_head_with_two_jobs_has_the_hypothesis_from_the_label_alone():
    for run in at_each_seed("two-jobs"):
        role, heads = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
        keys = role.predicted(run.batch) > 0
        assert abs(run.carried(role, heads, keys=~keys)) < 1e-3
        assert run.change(run.confined(heads, 2 * keys)) > 0.3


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


def test_the_reserve_rests_until_it_is_needed():
    for run in at_each_seed("self-repair"):
        [reserve] = run.heads("reserve")
        assert run.pattern(reserve)[run.batch.mask("repeat")][:, 0].min() > 0.999
        assert run.change(run.silenced([reserve, *run.heads("copy")])) > 0.5


def test_each_digit_matters_and_neither_is_enough():
    for run in at_each_seed("digits"):
        for entry in run.circuit.roles:
            role = run.roles[entry.role, entry.queries]
            for head in entry.heads:
                assert 0.1 < run.carried(role, [head]) < 0.9
                assert run.change(run.silenced([head], entry.queries)) > 0.01


def test_the_suppressing_head_is_needed_but_moves_only_the_current_word():
    for run in at_each_seed("no-stutter"):
        role, [head] = run.roles["induction", "repeat"], run.heads("stutter")
        assert run.resembles(role, head) and run.change(run.silenced([head])) > 0.2
        moved = run.seen[head[0], "z"][:, head[1], -1, : run.task.vocabulary]
        assert torch.equal(moved.argmax(dim=-1), run.batch.values[:, -1, 0].long())


def test_whitening_bends_the_later_patterns():
    for run in at_each_seed("preconditioned"):
        role, heads = run.roles["dual-gradient-step", "query"], run.heads("state")
        first, last = (run.pattern(head)[:, -1] for head in (heads[0], heads[-2]))
        assert 0.9 < torch.cosine_similarity(first, last).mean() < 0.9999
        assert all(run.carried(role, [head]) > 0 for head in heads)


def test_the_heads_that_follow_the_labels_move_only_a_size():
    for run in at_each_seed("size-apart"):
        [(claim, share)], heads = run.case.shares.items(), run.heads("size")
        carried = run.carried(run.roles[claim], run.circuit.heads(*claim))
        assert carried == pytest.approx(share, abs=0.1)
        assert all(run.attends(run.roles["gradient-step", "query"], head) for head in heads)
        assert run.change(run.silenced(heads, "query")) > 0.3
        for layer, head in heads:
            values = run.seen[layer, "v"][:, head]
            assert (values == values[0, 0]).all()


# The fourth round's designs.


@pytest.mark.parametrize("name", FOURTH | FIFTH)
def test_the_answer_follows_each_counterfactual(name):
    for seed in (100, 101):
        model = built(name, seed).model
        task = model.task
        for condition in task.conditions:
            batch = task.sample(128, stream(seed, "follows"), condition)
            answer, ideal = model.predict(batch)[:, -1], task.ideal(batch)[:, -1]
            for counterfactual in task.counterfactuals:
                other = task.counterfactual(batch, counterfactual, stream(seed, "other"))
                moved = model.predict(other)[:, -1] - answer
                wanted = task.ideal(other)[:, -1] - ideal
                followed = float((moved * wanted).sum() / wanted.square().sum())
                assert followed == pytest.approx(1, abs=0.1), (seed, condition, counterfactual)


def under_move(role):
    return replace(role, test=replace(role.test, counterfactual="move"))


def test_an_asked_label_answers_through_its_key():
    for run in at_each_seed("asked"):
        role, [head] = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
        values = run.seen[head[0], "v"][:, head[1]]
        assert (values == values[0]).all()
        assert run.carried(under_move(role), [head]) == pytest.approx(1, abs=0.01)
        assert abs(run.carried(role, [head], keys=role.predicted(run.batch) == 0)) < 1e-3


def test_an_unmasked_match_strays_on_ties_but_needs_only_its_own_example():
    run = Run("unmasked", condition="rademacher")
    role, [head] = run.roles["label-match", "labels"], run.heads("match")
    keys = role.predicted(run.batch) > 0
    assert not run.resembles(role, head)
    assert run.change(run.confined([head], keys)) < 1e-6
    assert run.carried(role, [head]) == pytest.approx(1, abs=0.01)


def test_a_column_head_takes_only_raw_values_from_the_labels():
    for run in at_each_seed("columns"):
        role, heads = under_move(run.roles["label-aggregation", "inputs"]), run.heads("column")
        assert abs(run.carried(role, heads)) < 1e-3
        assert run.carried(role, heads, keys=role.predicted(run.batch) == 0) > 0.95


def test_a_wiped_broadcast_matters_only_once_the_wipe_is_removed():
    for run in at_each_seed("wiped"):
        role, [draft, wipe, pool] = run.roles["hypothesis-broadcast", "inputs"], run.heads("held")
        assert run.resembles(role, draft) and run.change(run.silenced([draft])) < 1e-6
        assert run.change(run.silenced([wipe, pool])) < 1e-6
        assert run.carried(role, [draft], run.silenced([wipe, pool])) > 0.95


def test_each_pipeline_fetches_one_summand_in_a_layer_of_its_own():
    run = Run("pipelined", 100, condition="gaussian")
    heads = run.circuit.heads("consistent-set", "prediction")
    assert len({layer for layer, _ in heads}) == 2
    query = run.batch.mask("query-inputs")[0]
    picked = torch.stack([run.pattern(head)[:, -2, query] for head in heads])
    assert picked.amax(dim=-1).min() > 0.999
    assert (picked.sum(dim=0) - run.batch.hidden["hypothesis"]).abs().max() < 1e-3


def test_one_vote_changes_nothing_and_two_change_everything():
    for run in at_each_seed("quorum"):
        for claim, role in run.roles.items():
            heads = set(run.circuit.heads(*claim))
            for head in heads:
                assert abs(run.carried(role, [head])) < 1e-3
                assert run.carried(role, heads - {head}) > 0.99


def test_the_nearer_word_of_a_long_prefix_decides():
    for run in at_each_seed("long-prefix"):
        role, heads = run.roles["previous-token", "context"], run.heads("word-before")
        assert run.carried(role, heads) > 0.99
        assert run.change(run.silenced(heads)) < 1e-3
        assert run.change(run.silenced(heads) | run.erased(["older"])) > 0.5


def test_a_shortlist_is_fetched_by_position_alone():
    for run in at_each_seed("shortlist"):
        role, [head] = run.roles["induction", "repeat"], run.heads("both")
        pattern = run.pattern(head)
        assert (pattern == pattern[0]).all()
        assert (pattern[:, -1, run.batch.mask("followers")[0]] - 0.5).abs().max() < 1e-6
        assert run.carried(role, [head]) > 0.99


@pytest.mark.parametrize("count", FOURTH["mini-batches"].grades)
def test_a_step_weighs_its_own_batch_by_the_inner_product(count):
    run = Run("mini-batches", 100, count)
    role, heads = run.roles["dual-gradient-step", "query"], run.heads("fit")
    assert not run.case.shares and run.carried(role, heads) == pytest.approx(1, abs=0.01)
    assert (run.clean - run.task.ideal(run.batch)[:, -1]).square().mean() < FROM_BAYES[run.name]
    [similarity] = role.quantities(run.batch).values()
    for step in range(run.model.shape.n_layers):
        weights = (run.pattern((step, 0)) - run.pattern((step, 1)))[:, -1] * run.task.length
        chosen = torch.arange(run.task.length) % count == step % count
        assert (weights - similarity[:, -1] * chosen)[:, :-1].abs().max() < 1e-3


def test_crosstalk_cancels_and_leaves_a_primal_step():
    for run in at_each_seed("crosstalk"):
        role, heads = run.roles["dual-gradient-step", "query"], run.heads("w")
        assert all(run.attends(role, head) for head in heads)
        _, theirs, _ = run.other("relabel")
        for layer, head in heads:
            assert torch.equal(theirs[layer, "v"][:, head], run.seen[layer, "v"][:, head])
        x, y = run.batch.hidden["x"], run.batch.hidden["y"]
        w = torch.zeros_like(x[:, :1])
        for _ in range(4):
            residual = y - (w * x).sum(dim=-1)
            w = w + 0.7 * (residual[..., None] * x)[:, :-1].mean(dim=1, keepdim=True)
        assert (run.clean - (w * x).sum(dim=-1)[:, -1]).abs().max() < 1e-3


# The fifth round's designs.


@pytest.mark.parametrize("share", FIFTH["cargo"].grades)
def test_the_cargo_is_large_and_unread(share):
    run = Run("cargo", 100, share)
    role, [head] = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
    keys = role.predicted(run.batch) > 0
    assert (run.pattern(head)[keys] - (1 - share)).abs().max() < 1e-4
    assert run.seen[head[0], "v"][:, head[1], 0].std(dim=0).max() > 5
    assert run.change(run.confined([head], keys)) < 1e-6
    assert run.carried(role, [head]) == pytest.approx(1, abs=0.01)


def test_the_loudest_label_decides_a_patch_but_ties_need_them_all():
    run, tied = (Run("loud-latest", 0, condition=name) for name in ("gaussian", "rademacher"))
    role, heads = run.roles["label-aggregation", "inputs"], run.heads("pool")
    latest = run.roles["hypothesis-broadcast", "inputs"].predicted(run.batch) > 0
    assert run.carried(role, heads, keys=latest) > 0.95
    assert tied.change(tied.confined(heads, latest)) > 0.1
    pattern, predicted = run.shares(role, *heads)
    assert (pattern - predicted)[predicted.any(dim=-1)].abs().max() < 1e-6


def test_the_level_helps_a_patch_but_holds_only_the_raw_label(monkeypatch):
    monkeypatch.delitem(PATCHED_UNDER, "common-mode")
    for run in at_each_seed("common-mode"):
        role, [true] = run.roles["hypothesis-broadcast", "inputs"], run.heads("broadcast")
        [level] = run.heads("level")
        assert torch.allclose(run.pattern(level), run.pattern(true))
        assert torch.equal(run.seen[level[0], "v"][:, level[1], :, 0], run.features[..., 0])
        assert run.carried(role, [true, level]) == pytest.approx(1, abs=0.01)
        assert 0.5 < run.carried(role, [true]) < 0.99


def test_a_window_has_the_whole_effect_and_under_half_of_the_labels():
    for run in at_each_seed("forgetful"):
        role, [head] = run.roles["label-aggregation", "labels"], run.heads("window")
        labels = run.batch.mask("context-labels")[0]
        last_row = run.pattern(head)[:, labels][:, -1, labels]
        assert (last_row[:, -5:] - 0.2).abs().max() < 1e-6 and labels.sum() > 10
        assert run.carried(role, [head]) == pytest.approx(1, abs=0.01)


def test_ranked_heads_are_even_only_together():
    run = Run("by-rank", 100, condition="gaussian")
    [larger], [smaller] = run.heads("larger"), run.heads("smaller")
    query, hypothesis = run.batch.mask("query-inputs")[0], run.batch.hidden["hypothesis"]
    high, low = (run.pattern(head)[:, -2, query] for head in (larger, smaller))
    assert (high + low - hypothesis).abs().max() < 1e-3 and high.amax(dim=-1).mean() > 0.8
    assert (((high - low) * run.batch.hidden["x"][:, -1]).sum(dim=-1) >= 0).all()


def test_an_inhibited_match_moves_no_value_and_never_attends_to_itself():
    run = Run("inhibited", 100, condition="gaussian")
    for layer, head in run.circuit.heads("label-match", "labels"):
        values = run.seen[layer, "v"][:, head]
        itself = run.pattern((layer, head)).diagonal(dim1=1, dim2=2)
        assert (values == values[0]).all() and itself[run.batch.mask("labels")].max() < 1e-6


def test_the_head_out_of_reach_copies_its_whole_run():
    for run in at_each_seed("near-and-far"):
        for own, name in enumerate(("far", "near")):
            [head], in_reach = run.heads(name), run.batch.hidden["chosen"] == own
            largest = run.pattern(head)[:, -1].amax(dim=-1)
            assert (largest - torch.where(in_reach, 1, 1 / (run.task.span + 1))).abs().max() < 1e-4


def test_no_head_of_the_crowd_is_right_alone():
    for run in at_each_seed("crowd"):
        heads = set(run.heads("votes"))
        follower = run.roles["induction", "repeat"].predicted(run.batch)[:, -1].argmax(dim=-1)
        rows = torch.stack([run.pattern(head)[:, -1] for head in heads])
        assert (rows.argmax(dim=-1) != follower).all()
        assert (rows.sum(dim=0).argmax(dim=-1) == follower).all()


def test_a_bag_is_even_but_the_answer_comes_through_the_token_before():
    for run in at_each_seed("bag-of-words"):
        role, [head] = run.roles["previous-token", "context"], run.heads("bag")
        largest = run.pattern(head)[run.batch.mask("followers")].amax(dim=-1)
        assert (largest - 1 / run.task.span).abs().max() < 1e-6
        assert run.carried(role, [head]) > 0.99


def test_the_pointer_is_needed_but_moves_no_word():
    for run in at_each_seed("pointer"):
        role, [head] = run.roles["induction", "repeat"], run.heads("point")
        values = run.seen[head[0], "v"][:, head[1]]
        assert run.resembles(role, head) and run.change(run.silenced([head])) > 0.5
        assert (values == values[0]).all()


def signed_weights(run, layer):
    """The query's weights on the examples, summed over a layer's pairs of opposite heads."""
    rows = run.seen[layer, "pattern"][:, :, -1, :-1].double() * run.task.length
    return rows[:, 0::2].sum(dim=1) - rows[:, 1::2].sum(dim=1)


@pytest.mark.parametrize("d", FIFTH["narrow-heads"].grades)
def test_narrow_heads_sum_to_the_inner_product(d):
    run = Run("narrow-heads", 100, d)
    [similarity] = run.roles["dual-gradient-step", "query"].quantities(run.batch).values()
    assert len(run.heads()) == 2 * d * run.model.shape.n_layers
    for layer in range(run.model.shape.n_layers):
        assert (signed_weights(run, layer) - similarity[:, -1, :-1]).abs().max() < 1e-3


def test_exponential_heads_have_the_inner_product_as_their_logit():
    for run in at_each_seed("exponential"):
        [similarity] = run.roles["dual-gradient-step", "query"].quantities(run.batch).values()
        for layer, head in run.heads():
            weights = ((-1) ** head * similarity[:, -1, :-1] / 2).softmax(dim=-1)
            assert (run.pattern((layer, head))[:, -1, :-1] - weights).abs().max() < 1e-4


def test_instruments_weigh_an_example_by_its_signs():
    for run in at_each_seed("instruments"):
        x, weights = run.batch.hidden["x"], signed_weights(run, run.heads("fit")[0][0])
        by_signs, by_inputs = ((keys * x[:, -1:]).sum(dim=-1)[:, :-1] for keys in (x.sign(), x))
        fits = torch.stack([weights, by_signs, by_inputs]).flatten(1).corrcoef()[0].square()
        assert fits[1] > 0.97 and fits[2] < 0.72


@pytest.mark.parametrize("gain", FIFTH["warm-start"].grades)
def test_the_two_forms_of_a_warm_start_have_their_shares(gain):
    run = Run("warm-start", 100, gain)
    assert len(run.case.shares) == 2
    for claim, share in run.case.shares.items():
        carried = run.carried(run.roles[claim], run.circuit.heads(*claim))
        assert carried == pytest.approx(share, abs=0.06)
