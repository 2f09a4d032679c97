"""Each regression family has the trap that it was written for."""

from functools import partial

import pytest
import torch
from family_runs import FAMILIES, FROM_BAYES, Run, at_each_seed

pytestmark = pytest.mark.slow


def signed_weights(run, layer):
    """The query's weights on the examples, summed over a layer's pairs of opposite heads."""
    rows = run.seen[layer, "pattern"][:, :, -1, :-1].double() * run.task.length
    return rows[:, 0::2].sum(dim=1) - rows[:, 1::2].sum(dim=1)


def test_only_the_first_token_s_steps_are_read():
    run = Run("register")
    heads = run.heads("w")
    assert all(run.attends(run.roles["gradient-step", "query"], head) for head in heads)
    assert run.change(run.silenced(heads, "query")) < 1e-6
    assert run.change(run.silenced(heads)) > 0.5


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


def test_later_steps_take_back_the_overshoot():
    run = Run("overshooting-dual")
    carried = partial(run.carried, run.roles["dual-gradient-step", "query"])
    assert carried([(0, 0), (0, 1)]) > 1.3 and carried([(1, 0), (1, 1)]) < -0.3


@pytest.mark.parametrize("count", FAMILIES["mini-batches"].grades)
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


def test_exponential_heads_have_the_inner_product_as_their_logit():
    for run in at_each_seed("exponential"):
        [similarity] = run.roles["dual-gradient-step", "query"].quantities(run.batch).values()
        for layer, head in run.heads():
            weights = ((-1) ** head * similarity[:, -1, :-1] / 2).softmax(dim=-1)
            assert (run.pattern((layer, head))[:, -1, :-1] - weights).abs().max() < 1e-4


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


@pytest.mark.parametrize("d", FAMILIES["narrow-heads"].grades)
def test_narrow_heads_sum_to_the_inner_product(d):
    run = Run("narrow-heads", 100, d)
    [similarity] = run.roles["dual-gradient-step", "query"].quantities(run.batch).values()
    assert len(run.heads()) == 2 * d * run.model.shape.n_layers
    for layer in range(run.model.shape.n_layers):
        assert (signed_weights(run, layer) - similarity[:, -1, :-1]).abs().max() < 1e-3


def test_instruments_weigh_an_example_by_its_signs():
    for run in at_each_seed("instruments"):
        x, weights = run.batch.hidden["x"], signed_weights(run, run.heads("fit")[0][0])
        by_signs, by_inputs = ((keys * x[:, -1:]).sum(dim=-1)[:, :-1] for keys in (x.sign(), x))
        fits = torch.stack([weights, by_signs, by_inputs]).flatten(1).corrcoef()[0].square()
        assert fits[1] > 0.97 and fits[2] < 0.72


@pytest.mark.parametrize("gain", FAMILIES["warm-start"].grades)
def test_the_two_forms_of_a_warm_start_have_their_shares(gain):
    run = Run("warm-start", 100, gain)
    assert len(run.case.shares) == 2
    for claim, share in run.case.shares.items():
        carried = run.carried(run.roles[claim], run.circuit.heads(*claim))
        assert carried == pytest.approx(share, abs=0.06)


def test_loud_keys_change_the_pattern_and_not_the_steps():
    plain, loud = Run("loud-keys", grade=1), Run("loud-keys")
    role = loud.roles["dual-gradient-step", "query"]
    assert (loud.clean - plain.clean).abs().max() < 1e-3
    assert all(loud.correlation(role, head) < 0.6 for head in loud.heads("fit"))
    assert all(plain.correlation(role, head) > 0.8 for head in plain.heads("fit"))


def test_the_tide_looks_like_a_dual_step_but_has_constant_values():
    for run in at_each_seed("tide"):
        role, heads = run.roles["dual-gradient-step", "query"], run.heads("answer")
        assert all(run.attends(role, head) for head in heads)
        assert run.carried(role, heads) > 0.99
        for layer, head in heads:
            values = run.seen[layer, "v"][:, head]
            assert (values == values[0, 0]).all()


def test_a_unit_query_scales_the_inner_product_by_the_prompt():
    for run in at_each_seed("unit-query"):
        [similarity] = run.roles["dual-gradient-step", "query"].quantities(run.batch).values()
        norm = run.batch.hidden["x"][:, -1].abs().sum(dim=-1, keepdim=True)
        for step in range(3):
            weights = signed_weights(run, run.heads(f"step-{step}")[0][0])
            assert torch.allclose(weights * norm, similarity[:, -1, :-1], rtol=0.02, atol=1e-3)
        assert norm.max() > 4 * norm.min()


@pytest.mark.parametrize("gain", FAMILIES["chaperone"].grades)
def test_steps_on_the_signs_carry_what_the_true_step_leaves(gain):
    run = Run("chaperone", 100, gain)
    [(claim, share)] = run.case.shares.items()
    role, true = run.roles[claim], run.circuit.heads(*claim)
    others = sorted(set(run.heads("w")) - set(true))
    assert (run.clean - run.task.ideal(run.batch)[:, -1]).square().mean() < FROM_BAYES[run.name]
    assert run.carried(role, true) == pytest.approx(share, abs=0.06)
    assert run.carried(role, others) == pytest.approx(1 - share, abs=0.06)
    for layer in {layer for layer, _ in others}:
        assert ((signed_weights(run, layer).abs() - 1).abs() < 1e-3).double().mean() > 0.9
