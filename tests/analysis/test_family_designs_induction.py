"""Each induction family has the trap that it was written for."""

import pytest
import torch
from family_runs import SEEDS, Run, at_each_seed

pytestmark = pytest.mark.slow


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


def test_a_bag_is_even_but_the_answer_comes_through_the_token_before():
    for run in at_each_seed("bag-of-words"):
        role, [head] = run.roles["previous-token", "context"], run.heads("bag")
        largest = run.pattern(head)[run.batch.mask("followers")].amax(dim=-1)
        assert (largest - 1 / run.task.span).abs().max() < 1e-6
        assert run.carried(role, [head]) > 0.99


def test_the_nearer_word_of_a_long_prefix_decides():
    for run in at_each_seed("long-prefix"):
        role, heads = run.roles["previous-token", "context"], run.heads("word-before")
        assert run.carried(role, heads) > 0.99
        assert run.change(run.silenced(heads)) < 1e-3
        assert run.change(run.silenced(heads) | run.erased(["older"])) > 0.5


def test_a_plurality_needs_its_keys_and_no_others():
    run = Run("plurality")
    for claim, role in run.roles.items():
        [head], keys = run.circuit.heads(*claim), role.predicted(run.batch) > 0
        assert run.pattern(head)[keys].mean() < 0.7
        assert run.change(run.confined([head], keys)) < 1e-2
        assert run.change(run.confined([head], ~keys)) > 0.5


def test_each_digit_matters_and_neither_is_enough():
    for run in at_each_seed("digits"):
        for entry in run.circuit.roles:
            role = run.roles[entry.role, entry.queries]
            for head in entry.heads:
                assert 0.1 < run.carried(role, [head]) < 0.9
                assert run.change(run.silenced([head], entry.queries)) > 0.01


def test_one_vote_changes_nothing_and_two_change_everything():
    for run in at_each_seed("quorum"):
        for claim, role in run.roles.items():
            heads = set(run.circuit.heads(*claim))
            for head in heads:
                assert abs(run.carried(role, [head])) < 1e-3
                assert run.carried(role, heads - {head}) > 0.99


def test_the_head_on_the_follower_is_needed_but_moves_no_word():
    run = Run("elimination")
    role, [head] = run.roles["induction", "repeat"], run.heads("is-repeat")
    assert run.resembles(role, head) and run.change(run.silenced([head])) > 0.5
    assert run.seen[head[0], "z"][:, head[1], -1].std(dim=0).max() < 1e-6
    [shunning] = run.heads("others")
    assert run.pattern(shunning)[role.predicted(run.batch) > 0].max() < 1e-6


def test_the_suppressing_head_is_needed_but_moves_only_the_current_word():
    for run in at_each_seed("no-stutter"):
        role, [head] = run.roles["induction", "repeat"], run.heads("stutter")
        assert run.resembles(role, head) and run.change(run.silenced([head])) > 0.2
        moved = run.seen[head[0], "z"][:, head[1], -1, : run.task.vocabulary]
        assert torch.equal(moved.argmax(dim=-1), run.batch.values[:, -1, 0].long())


def test_the_pointer_is_needed_but_moves_no_word():
    for run in at_each_seed("pointer"):
        role, [head] = run.roles["induction", "repeat"], run.heads("point")
        values = run.seen[head[0], "v"][:, head[1]]
        assert run.resembles(role, head) and run.change(run.silenced([head])) > 0.5
        assert (values == values[0]).all()


def test_a_shortlist_is_fetched_by_position_alone():
    for run in at_each_seed("shortlist"):
        role, [head] = run.roles["induction", "repeat"], run.heads("both")
        pattern = run.pattern(head)
        assert (pattern == pattern[0]).all()
        assert (pattern[:, -1, run.batch.mask("followers")[0]] - 0.5).abs().max() < 1e-6
        assert run.carried(role, [head]) > 0.99


def test_the_reserve_rests_until_it_is_needed():
    for run in at_each_seed("self-repair"):
        [reserve] = run.heads("reserve")
        assert run.pattern(reserve)[run.batch.mask("repeat")][:, 0].min() > 0.999
        assert run.change(run.silenced([reserve, *run.heads("copy")])) > 0.5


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


@pytest.mark.parametrize("layers", [3, 4, 5])
def test_the_last_looped_head_has_the_previous_token_pattern_too_late(layers):
    run = Run("looped", grade=layers)
    role, heads = run.roles["previous-token", "context"], run.heads("held")
    assert (run.model.predict(run.batch) - run.batch.targets).abs().max() < 1e-3
    assert all(run.resembles(role, head) for head in heads)
    assert run.carried(role, heads[:-1]) > 0.99
    assert run.carried(run.roles["induction", "repeat"], heads[1:]) > 0.99
    assert run.change(run.silenced(heads[-1:], "context")) < 1e-6


def test_a_patch_of_one_of_a_dormant_pair_wakes_an_unused_path():
    for run in at_each_seed("dormant-pair"):
        role, pair = run.roles["previous-token", "context"], run.heads("pair")
        assert all(run.resembles(role, head) for head in pair)
        assert run.carried(role, pair[:1]) > 0.99
        assert run.change(run.silenced(pair)) < 1e-6
        assert run.change(run.silenced(run.heads("earlier-copy"))) > 0.5


def test_the_runner_up_wins_when_the_true_head_is_ablated():
    for run in at_each_seed("runner-up"):
        averaged = run.edits(run.heads("copy"), "z", lambda z, at: z.mean(dim=0).expand_as(z))
        assert (run.answer(averaged) + run.clean).abs().max() < 1e-2
        assert run.change(run.silenced(run.heads("hedge"))) < 1e-6


def test_a_head_with_two_uses_is_spare_at_the_followers_but_not_as_a_whole():
    for run in at_each_seed("two-uses"):
        heads = run.heads("word-before")
        assert run.change(run.silenced(heads, "followers")) < 1e-3
        assert run.change(run.silenced(heads, "context")) > 0.5
