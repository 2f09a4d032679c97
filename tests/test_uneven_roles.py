"""A user's roles whose rows or keys differ from prompt to prompt, on exact models."""

from dataclasses import replace

import pytest
import torch
from mean_task import LENGTH, Mean, every_key, role, solver

from iclprobe import Batch, CausalTest
from iclprobe.analysis.verdicts.edits import Imposed
from iclprobe.analysis.verdicts.evidence import Sample
from iclprobe.analysis.verdicts.measuring import assess
from iclprobe.probes.attention import score_heads
from iclprobe.probes.nulls import OtherKeys, null_of
from iclprobe.trained_models.base.seeds import stream
from iclprobe.weights import Blueprint

pytestmark = pytest.mark.lens

AT = torch.arange(LENGTH)


@pytest.mark.parametrize("least", [-9.0, 0.0, 1.0])
def test_an_even_head_has_no_lift_however_few_prompts_score_its_row(least):
    def all_but_the_smallest(batch):
        x = batch.values[..., 0]
        keys = (x.abs() > x.abs().amin(dim=1, keepdim=True)) & (x[:, -1:] > least)
        return keys[:, None] * every_key(batch)

    found = assess(solver(Mean()), [role(all_but_the_smallest, "content")], prompts=256)
    assert found.verdicts["verdict"].item() == "refuted"
    lifts = found.verdicts["lift"].item(), found.tables["attention"]["lift"].item()
    assert lifts == pytest.approx((0, 0), abs=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_uniform_head_is_so_with_either_sign_and_with_its_own_key_ignored(sign):
    plan = Blueprint(Mean(sign=sign))
    hidden = plan.position("hidden", [1.0] + [0.0] * (LENGTH - 1))
    model = plan.assemble(sign * plan.attend("mean", [(-40, hidden)], plan.token("x")))
    later = role(
        lambda batch: every_key(batch) * (torch.arange(LENGTH) > 0),
        ignores_self=True,
        claims_uniformity=True,
    )
    found = assess(model.against("model"), [later], prompts=256).verdicts
    assert list(found["verdict"]) == ["supported"] * 3
    assert list(found["effect"][1:]) == pytest.approx([1, 1], abs=1e-4)


class Moving(Mean):
    name: str = "moving"

    def drawn(self, hidden, generator):
        batch = super().drawn(hidden, generator)
        place = torch.randint(2, LENGTH, (len(batch), 1), generator=generator)
        return replace(batch, masks={**batch.masks, "moving": place == AT})


def one_or_two_back(batch):
    """One back in three prompts of four."""
    lag = 1 + (batch.hidden["flip"] > 0).all(dim=1)
    return (AT[:, None] - AT) == lag[:, None, None]


MOVING = replace(
    role(one_or_two_back, "content"), queries="moving", test=CausalTest("redraw", "z", "moving")
)


def test_a_head_with_a_fixed_offset_has_no_lift_for_a_content_role_whose_query_moves():
    plan = Blueprint(Moving())
    at, before = (plan.position(n, torch.eye(LENGTH).roll(-k, 1)) for k, n in enumerate("ab"))
    model = plan.assemble(plan.attend("previous", [(40 * before, at)], plan.token("x")))
    sample = Sample(model, [MOVING], "usual", 512, 0, "test")
    scores = sample.scores[MOVING]
    assert scores.mean("mass").item() == pytest.approx(0.75, abs=0.05)
    lifts = scores.mean("lift").item(), sample.lifts[MOVING].value.item()
    assert lifts == pytest.approx((0, 0), abs=0.04)  # A row's first prompt has the even null.


@pytest.mark.parametrize("size", [1, 7, 40])
@pytest.mark.parametrize("ignores_self", [False, True])
def test_each_row_gets_the_keys_of_the_last_prompt_that_scored_it(size, ignores_self):
    def sparse(batch):
        return batch.values * batch.values.mT > 1

    own = replace(MOVING, weights=sparse, ignores_self=ignores_self)
    batch = Moving().sample(40, stream(0))
    keys = own.predicted(batch) > 0
    expected = keys[-1:].repeat(40, 1, 1)
    for prompt, row in keys.any(dim=-1).nonzero():
        expected[prompt + 1 :, row] = keys[prompt, row]
    found = torch.cat([*map(OtherKeys(own, batch), batch.chunks(size))])
    assert expected.any() and found.equal(expected)


def test_a_row_that_one_prompt_alone_scores_is_not_its_own_null():
    batch = Moving().sample(4, stream(0))
    batch = replace(batch, masks={"moving": torch.arange(4, 8)[:, None] == AT})
    theirs = null_of(solver(Moving()), MOVING, batch).other_keys(batch)
    assert not (theirs & MOVING.keys(batch))[:-1].any()


@pytest.mark.parametrize(("least", "ignores_self"), [(-9.0, False), (1.0, False), (1.0, True)])
def test_the_harm_of_wrong_shares_is_not_thinned_by_prompts_left_out(least, ignores_self):
    def first_of_two(batch):
        shares = torch.tensor([1, 1e-9] + [0] * (LENGTH - 2))
        is_scored = batch.hidden["flip"].sum(dim=1) > least
        return shares * is_scored[:, None, None] + ignores_self * torch.eye(LENGTH)

    wrong = role(lambda b: every_key(b) * first_of_two(b), ignores_self=ignores_self)
    sample = Sample(solver(Mean()), [wrong], "usual", 4096, 0, "test")
    # The mean of 8 moves by (x0 - x1) / 8, which adds 2/64 to an error that is 1/8 at worst.
    assert sample.kept((Imposed(wrong, ((0, 0),)),)).value == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(("first", "reason"), [(20, "carries"), (250, "few-prompts")])
def test_a_role_is_judged_on_the_prompts_that_have_its_rows_if_there_are_enough(first, reason):
    class Late(Mean):
        name: str = "late"

        def sample(self, prompts, generator, condition=None):
            batch = super().sample(prompts, generator, condition)
            return replace(batch, hidden={**batch.hidden, "late": torch.arange(prompts) >= first})

    def pooled(batch):
        return every_key(batch) * batch.hidden["late"][:, None, None]

    late = role(pooled, keeps=lambda batch: pooled(batch).bool() & (AT == 0))
    assert assess(solver(Late()), [late], prompts=256).verdicts["reason"].item() == reason


def test_two_changed_answers_decide_nothing():
    class Seldom(Mean):
        name: str = "seldom"

        def counterfactual(self, batch, name, generator):
            return Batch.joined([super().counterfactual(batch, name, generator)[:2], batch[2:]])

    assert assess(solver(Seldom()), [role()], prompts=256).verdicts["reason"][0] == "few-prompts"


def test_in_a_choice_of_two_a_role_transfers_the_share_of_the_prompts_that_it_scores():
    class Negated(Mean):
        name: str = "negated"

        def counterfactual(self, batch, name, generator):
            return replace(batch, values=-batch.values, targets=-batch.targets)

    some = role(lambda b: every_key(b) * (b.hidden["flip"].sum(dim=1) > -1)[:, None, None])
    sample = Sample(solver(Negated()), [some], "usual", 2048, 0, "test")
    assert sample.transfers(some, ((0, 0),), (), 0.05)["redraw"].value == pytest.approx(0.75, 0.05)


@pytest.mark.parametrize("attention", ["relu", "linear"])
def test_a_quantity_is_followed_exactly_though_the_count_of_keys_varies(attention):
    def two_or_all(batch):
        is_scored = batch.values[:, -1:] > 1.5
        return (
            is_scored * every_key(batch) * ((AT < 2) | (batch.hidden["flip"][:, :1] > 0))[:, None]
        )

    plan = Blueprint(task := Mean(), attention=attention)
    x = plan.token("x")
    model = plan.assemble(plan.attend("sum", [(1, x + 4)], x))
    own = role(two_or_all, "content", follows=lambda batch: {"x": batch.values.mT})
    scores = score_heads(model, task.sample(256, stream(0)), [own])[own]
    assert scores.mean("fit").item() == pytest.approx(1, abs=0.015)
