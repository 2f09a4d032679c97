from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from sklearn.linear_model import LinearRegression

from iclprobe.circuits.pairs import Pairs
from iclprobe.tasks import Induction, SparseRetrieval
from iclprobe.tasks import LinearRegression as Regression
from iclprobe.trained_models.base.seeds import stream


def sampled(task, counterfactual="relabel"):
    pairs = Pairs.sample(task, task.conditions[-1], counterfactual, 256, stream(0))
    return pairs, *(task.ideal(batch)[:, -1] for batch in (pairs.base, pairs.other))


@pytest.mark.parametrize("task", [SparseRetrieval(), Regression()], ids=lambda task: task.name)
def test_the_transfer_is_the_new_answers_coefficient(task):
    pairs, old, new = sampled(task)
    moved = 0.3 * new - 0.8 * old + torch.randn(256, generator=stream(1)).double()
    blind = [task.context_free(batch)[:, -1] for batch in (pairs.base, pairs.other)]
    fit = LinearRegression().fit(torch.stack([new, old, *blind], dim=1), moved)
    found = pairs.transfer_interval(moved, 0 * moved, 0.05)
    assert [found.value, pairs.transfer(moved)] == pytest.approx([fit.coef_[0]] * 2)
    assert found.low < 0.3 < found.high
    assert [pairs.transfer(-old), pairs.transfer(-2 * old)] == pytest.approx([0, 0], abs=1e-9)
    assert pairs.transfer(new - old) == pytest.approx(1)


@pytest.mark.parametrize("classes", [3, 10, 10**6])
@pytest.mark.parametrize(("share", "trace"), [(0.05, 0), (0.3, 0), (0.7, 0), (0.3, 1e-3)])
def test_to_break_just_the_answers_that_change_transfers_nothing(classes, share, trace):
    pairs, *_ = sampled(Regression())
    generator = stream(2)
    old, drawn = torch.randint(classes, (2, 256, 1), generator=generator).double() / classes - 0.5
    is_redrawn = torch.rand(256, 1, generator=generator) < share
    new = drawn.where(is_redrawn, old + trace * drawn)
    task = SimpleNamespace(
        ideal_has_a_size=True,
        ideal=lambda batch: new if batch is pairs.other else old,
        context_free=lambda batch: 0 * old,
    )
    pairs, broken = replace(pairs, task=task), -2 * (old * is_redrawn)[:, 0]
    found = [pairs.transfer_interval(x, 0 * x, 0.05).value for x in (broken, pairs.gap)]
    assert [*found, pairs.transfer(broken)] == pytest.approx([0, 1, 0], abs=1e-6)


def test_where_the_new_answer_is_the_old_one_negated_ablation_tells_carrying_from_breaking():
    pairs, old, new = sampled(Induction())
    assert pairs.news is None
    carrier = pairs.transfer_interval(new - old, -old, 0.05)
    breaker = pairs.transfer_interval(-old, -old, 0.05)
    assert [*carrier, *breaker] == pytest.approx([1, 1, 1, 0, 0, 0])


def test_an_ablation_that_gives_the_other_answer_too_leaves_the_transfer_open():
    pairs, old, new = sampled(Induction())
    assert list(pairs.transfer_interval(new - old, new - old, 0.05)) == pytest.approx([0, 0, 1])
    assert pairs.transfer_interval(0 * old, new - old, 0.05).high == 0


def scaled(factor):
    """Pairs whose counterfactual multiplies the labels, and so the answer."""
    pairs, *_ = sampled(Regression())
    ideal = pairs.task.ideal(pairs.base)
    task = SimpleNamespace(
        ideal_has_a_size=True,
        ideal=lambda batch: 0.5 + ideal * (factor if batch is pairs.other else 1),
        context_free=lambda batch: 0.5 + 0 * ideal,
    )
    return replace(pairs, task=task), ideal[:, -1]


@pytest.mark.parametrize("factor", [-2, -0.5, 0.5, 2])
def test_carrying_is_told_from_breaking_whatever_multiplies_the_answer(factor):
    pairs, old = scaled(factor)
    assert pairs.news is None and not pairs.only_erases
    assert pairs.transfer_interval(pairs.gap, -old, 0.05).value == pytest.approx(1)
    assert pairs.transfer_interval(-old, -old, 0.05).value <= 0


def test_a_counterfactual_that_only_erases_the_answer_has_no_news_but_its_effect():
    pairs, old = scaled(0)
    assert pairs.news is None and pairs.only_erases
    assert list(pairs.transfer_interval(-0.7 * old, -old, 0.05)) == pytest.approx([0.7] * 3)
