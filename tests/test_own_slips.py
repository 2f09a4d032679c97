"""Ordinary choices and slips in a user's own theory, on one head that is known to do the task."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

from iclprobe import (
    Batch,
    CausalTest,
    InputError,
    Program,
    Role,
    Task,
    Theory,
    compare,
    load,
    probe,
)
from iclprobe.analysis.report import comparison_page
from iclprobe.analysis.report.claims import claims
from iclprobe.analysis.report.opening import learning, opening
from iclprobe.analysis.report.remarks import remarks
from iclprobe.analysis.verdicts.measuring import assess
from iclprobe.circuits.constructions.induction import induction_circuit
from iclprobe.probes.linear import untrained_twin
from iclprobe.tasks import Induction, SparseRetrieval
from iclprobe.trained_models.training.evaluation import behaviour, share_learned
from iclprobe.weights import Blueprint

pytestmark = pytest.mark.lens

EXAMPLES, SHARPNESS = 6, 3.0
RELABEL = CausalTest("relabel", "z", "query")


def context(batch):
    return batch.mask("context")[:, None].expand(-1, EXAMPLES + 1, -1)


def kernel(batch):
    x = batch.values[..., :2]
    return (SHARPNESS * x @ x.mT).exp() * context(batch)


class Smoothing(Task):
    """A token is a direction and a label. The answer is a weighted mean of the labels."""

    name: str = "smoothing"
    is_even: bool = False
    padded: float = 0.0
    """The share of the prompts that may be shorter."""
    slope: float = 0.0
    scale: float = 1.0
    level: float = 0.0

    conditions: ClassVar = ("usual",)
    counterfactuals: ClassVar = {"relabel": "draws new labels"}
    regions: ClassVar = ("context", "query")
    length = property(lambda _: EXAMPLES + 1)
    channels = property(lambda _: 3)
    readout_positions = property(lambda _: (EXAMPLES,))

    def sample(self, prompts, generator, condition=None):
        x = torch.randn(prompts, self.length, 2, generator=generator).double()
        start = torch.randint(EXAMPLES - 1, (prompts, 1), generator=generator)
        start *= torch.rand(prompts, 1, generator=generator) < self.padded
        return self.labelled(F.normalize(x, dim=-1), start, generator)

    def labelled(self, x, start, generator):
        at = torch.arange(self.length).expand(len(x), -1)
        y = self.level + self.scale * torch.randn(at.shape, generator=generator).double()
        y = (y * (at < EXAMPLES)).gather(1, at.maximum(start))
        masks = {"context": (at >= start) & (at < EXAMPLES), "query": at == EXAMPLES, "all": at > 0}
        padding = at < start if self.padded else None
        batch = Batch(torch.cat([x, y[..., None]], -1), y, at, masks, {"start": start})
        batch = replace(batch, padding=padding)
        return replace(batch, targets=self.ideal(batch))

    def counterfactual(self, batch, name, generator):
        return self.labelled(batch.values[..., :2], batch.hidden["start"], generator)

    def ideal(self, batch):
        weights = (context if self.is_even else kernel)(batch)[:, -1:].double()
        mean = (F.normalize(weights, p=1, dim=-1) @ batch.values[..., 2:])[..., 0]
        return mean + self.slope * batch.values[:, -1:, 0]

    def context_free(self, batch):
        return 0 * batch.targets

    def token_names(self):
        return [f"t{at}" for at in range(self.length)]


def solver(task, hiding=10):
    """It leaves a trace of attention on the query itself, as a trained head would."""
    plan = Blueprint(task)
    x, y = plan.token("x", slice(2)), plan.token("y", slice(2, None))
    is_query = plan.position("is-query", (torch.arange(task.length) == EXAMPLES).long())
    scores = [(SHARPNESS * (not task.is_even) * x, x), (-hiding, is_query)]
    return plan.assemble(plan.attend("mean", scores, y) + task.slope * x[:1])


def role(weights=kernel, test=RELABEL, name="smooth", queries="query", **options):
    return Role(name, queries, "it smooths", "a test", weights, test, "content", **options)


def verdicts(task, *roles, hiding=10):
    found = assess(solver(task, hiding), roles, prompts=256).verdicts
    return list(zip(found["role"], found["verdict"], found["reason"], strict=True))


@pytest.fixture
def as_in_a_prompt_file(monkeypatch):
    """Only such a file may have padding, and no model of one has a known circuit."""
    monkeypatch.setattr("iclprobe.trained_models.tasks.check_interface", lambda task: None)


def test_a_task_of_ones_own_has_no_padding():
    with pytest.raises(InputError, match="sample sets padding, which is for files of prompts"):
        solver(Smoothing(padded=0.5))


@pytest.mark.usefixtures("as_in_a_prompt_file")
@pytest.mark.parametrize("padded", [0, 0.02])
def test_a_kernel_on_much_the_same_keys_in_every_prompt_is_found_and_a_wrong_one_is_not(padded):
    wrong = role(lambda batch: context(batch) / kernel(batch).clamp(min=1e-9), name="inverse")
    found = verdicts(Smoothing(padded=padded), role(), wrong, hiding=2.5)
    assert found == [("smooth", "supported", "carries"), ("inverse", "refuted", "no-lift")]


class Running(Smoothing):
    """The even mean counts the query's own empty label, so every key has a share."""

    name: str = "running"

    def ideal(self, batch):
        return batch.values[..., 2].mean(dim=1, keepdim=True)


def test_a_role_on_every_visible_key_is_judged_by_its_shares():
    def decay(rate, batch):
        return (rate * batch.example_of[:, None]).exp().expand(-1, EXAMPLES + 1, -1)

    roles = [role(partial(decay, rate), name=f"rate-{rate}") for rate in (0.0, 1.0)]
    found = assess(solver(Running(is_even=True), hiding=0), roles, prompts=256)
    assert list(found.verdicts["verdict"]) == ["supported", "refuted"]
    assert found.tables["attention"]["lift"].isna().all()


def test_a_role_that_picks_among_all_the_keys_claims_nothing():
    every = role(lambda batch: torch.ones(len(batch), EXAMPLES + 1, EXAMPLES + 1), picks=True)
    found = verdicts(Smoothing(), every, role(context, name="context", picks=True))
    assert found == [("smooth", "inconclusive", "unscored"), ("context", "supported", "carries")]


def test_a_tasks_own_loss_says_how_far_a_model_has_come():
    class Signs(Smoothing):
        name: str = "signs"

        def loss(self, predictions, targets):
            return (predictions.sign() != targets.sign()).double()

    model = solver(Signs(), hiding=40)
    model.weights["unembed.W_U"].mul_(5)
    assert share_learned(behaviour(model, 256)).item() == 1


def test_a_token_set_that_the_counterfactual_moves_gives_no_verdict_against_the_role():
    class Marked(Smoothing):
        """The answer is the label after the one token whose direction is not 0."""

        name: str = "marked"

        def sample(self, prompts, generator, condition=None):
            y = torch.randn(prompts, self.length, 1, generator=generator).double()
            at = torch.arange(self.length).expand(prompts, -1)
            return self.marked(
                y, torch.randint(1, EXAMPLES - 1, (prompts, 1), generator=generator), at
            )

        def marked(self, y, mark, at):
            masks = {"context": at == mark + 1, "query": at == EXAMPLES}
            values = torch.cat([(at == mark)[..., None].expand(-1, -1, 2), y], dim=-1)
            return Batch(values, y[..., 0].gather(1, mark + 1), at, masks, {"mark": mark})

        def counterfactual(self, batch, name, generator):
            mark = batch.hidden["mark"] % (EXAMPLES - 2) + 1
            return self.marked(batch.values[..., 2:], mark, batch.example_of)

        def ideal(self, batch):
            return batch.targets

    plan, back = Blueprint(Marked()), torch.ones(EXAMPLES).diag(-1)
    at = plan.position("at", torch.eye(EXAMPLES + 1))
    flag = plan.attend("flag", [(40 * at @ back, at)], plan.token("mark", slice(1)))
    model = plan.assemble(plan.attend("fetch", [(40, flag)], plan.token("y", slice(2, None))))
    test = CausalTest("relabel", "z", "context")
    previous = role(lambda batch: back.expand(len(batch), -1, -1), test, queries="context")
    found = assess(model, [previous], prompts=256).verdicts.iloc[0]
    assert found["reason"] == "moved-tokens"


@pytest.mark.parametrize(("component", "marks"), [("z", 1), ("pattern", 1), ("z", 3)])
@pytest.mark.parametrize(("is_stale", "reason"), [(False, "carries"), (True, "stale-keys")])
def test_hidden_values_that_a_counterfactual_forgets_give_no_verdict(
    component, marks, is_stale, reason
):
    def marked(batch, first):
        return ((batch.example_of - first) % EXAMPLES < marks) & (batch.example_of < EXAMPLES)

    class Pointed(Smoothing):
        """The answer is the mean label of the tokens whose direction is not 0."""

        name: str = "pointed"

        def sample(self, prompts, generator, condition=None):
            batch = super().sample(prompts, generator)
            return self.pointed(batch, torch.randint(EXAMPLES, (prompts, 1), generator=generator))

        def pointed(self, batch, mark):
            values = batch.values.clone()
            values[..., :2] = marked(batch, mark)[..., None]
            batch = replace(batch, values=values, hidden={"mark": mark})
            return replace(batch, targets=self.ideal(batch))

        def counterfactual(self, batch, name, generator):
            other = self.pointed(batch, (batch.hidden["mark"] + 1) % EXAMPLES)
            return replace(other, hidden=batch.hidden) if is_stale else other

        def ideal(self, batch):
            return (batch.values[..., 0] * batch.values[..., 2]).sum(dim=1, keepdim=True) / marks

    def at_mark(batch):
        return marked(batch, batch.hidden["mark"])[:, None].expand(-1, EXAMPLES + 1, -1)

    plan = Blueprint(Pointed())
    mark, y = plan.token("mark", slice(1)), plan.token("y", slice(2, None))
    model = plan.assemble(plan.attend("fetch", [(40, mark)], y))
    own = role(at_mark, CausalTest("relabel", component, "query"))
    assert assess(model, [own], prompts=256).verdicts["reason"][0] == reason


@pytest.mark.parametrize("peeks", [False, True])
def test_an_ideal_that_reads_the_answer_is_doubted_where_a_model_fails(peeks):
    class Peeking(SparseRetrieval):
        name: str = "peeking"

        def ideal(self, batch):
            return batch.targets if peeks else super().ideal(batch)

    model = load("construction:one-sparse,m=3,examples=3", task=Peeking(m=3, examples=3))
    found = assess(model if peeks else untrained_twin(model, 0), prompts=64)
    assert not found.tables["gate"]["passed"].all()
    assert ("Check that ideal reads only" in opening(found)) == peeks


def test_an_ideal_is_not_doubted_where_the_first_example_holds_the_context():
    model = untrained_twin(induction_circuit(Induction(span=3, vocabulary=16)), 0)
    text = opening(assess(model, prompts=16))
    assert "has not learned" in text and "WARNING" not in text


def test_a_counterfactual_may_edit_no_part_of_its_batch():
    class Editing(Smoothing):
        name: str = "editing"

        def counterfactual(self, batch, name, generator):
            batch.hidden["start"].add_(1)
            return super().counterfactual(batch, name, generator)

    with pytest.raises(InputError, match="edits its batch in place"):
        solver(Editing())


def test_the_output_is_not_weighed_by_one_channel_of_a_token():
    found = verdicts(Smoothing(is_even=True), role(context, claims_uniformity=True))
    assert [own[:2] for own in found] == [
        ("smooth", "supported"),
        ("smooth-uniformity", "supported"),
    ]


@pytest.mark.parametrize(
    "follows", [None, lambda b: {"share": F.normalize(kernel(b), p=1, dim=-1)}]
)
def test_a_patch_of_a_pattern_that_does_not_change_shows_nothing(follows):
    slip = role(test=CausalTest("relabel", "pattern", "query"), follows=follows)
    assert verdicts(Smoothing(), slip) == [("smooth", "inconclusive", "same-pattern")]


@pytest.mark.parametrize("task", [Smoothing(level=3), Smoothing(slope=4)])
def test_a_part_of_the_answer_that_needs_no_context_makes_no_second_route(task):
    assert verdicts(task, role()) == [("smooth", "supported", "carries")]


@pytest.mark.parametrize("rounding", [0, 1e-7])
def test_a_counterfactual_that_changes_no_answer_is_named(rounding):
    class Controlled(Smoothing):
        name: str = "controlled"
        counterfactuals: ClassVar = {"relabel": "draws new labels", "control": "does nothing"}

        def counterfactual(self, batch, name, generator):
            same = replace(batch, values=batch.values * (1 + rounding))
            return same if name == "control" else super().counterfactual(batch, name, generator)

    with pytest.raises(InputError, match="under 'control', which changed the ideal prediction in"):
        verdicts(Controlled(), role())


@pytest.mark.parametrize("scale", [1, 1e-14, 1e6])
def test_programs_are_judged_alike_in_any_unit(scale):
    task = Smoothing(is_even=True, scale=scale)

    def mean(batch, variable):
        return variable("y", batch.values[..., 2])[:, :EXAMPLES].mean(dim=1)

    def first(batch, variable):
        return variable("y", batch.values[..., 2])[:, 0]

    def donors(batch, generator):
        return task.counterfactual(batch, "relabel", generator)

    programs = [
        Program(own.__name__, own, {"y": "context"}, donors=donors) for own in (mean, first)
    ]
    theory = Theory("means", roles=lambda _: [role(context)], programs=lambda _: programs)
    found = assess(solver(task), theory, prompts=256).tables["programs"]
    assert list(found["verdict"]) == ["runs", "beaten"]


@pytest.mark.parametrize("scale", [1e-14, 1e-8, 1e6])
def test_a_verdict_and_its_numbers_are_the_same_in_any_unit(scale):
    usual, scaled = (
        assess(solver(Smoothing(scale=own)), [role()], prompts=256).verdicts for own in (1, scale)
    )
    pd.testing.assert_frame_equal(usual, scaled, atol=1e-3)


def test_the_order_of_the_roles_leaves_the_columns_alone():
    follower = role(context, name="follow", follows=lambda batch: {"kernel": kernel(batch)})
    one, other = (
        assess(solver(Smoothing()), roles, prompts=16).tables["attention"]
        for roles in ([role(), follower], [follower, role()])
    )
    assert sorted(one.columns) == sorted(other.columns) and one.columns[0] == "condition"


def test_a_role_that_is_false_of_its_untested_rows_gets_a_caveat():
    def weights(batch):
        return kernel(batch).where(batch.mask("query")[..., None], torch.eye(EXAMPLES + 1)[0])

    roles = [role(), role(weights, name="mixed", queries="all")]
    found = claims(assess(solver(Smoothing()), roles, prompts=256))
    assert ["plain lift is only" in own["results"][0]["sentence"] for own in found] == [False, True]


@pytest.mark.parametrize("units", [{"scale": 0.01}, {"level": 12}])
def test_a_knockout_is_read_in_the_tasks_own_units(units):
    latest = role(context, keeps=lambda batch: context(batch) & (batch.example_of == 5)[:, None])
    found = probe(solver(Smoothing(is_even=True, **units)), [latest], prompts=64)
    assert remarks(found)[-1].endswith("so the model relies on more than that.")


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_a_model_far_from_the_ideal_has_not_learned_in_any_unit(scale):
    model = solver(Smoothing(scale=scale, slope=4 * scale))
    model = replace(model, config=model.config.model_copy(update={"task": Smoothing(scale=scale)}))
    assert "its loss is far from" in learning(assess(model, [role()], prompts=64))


def test_models_with_no_claim_in_common_are_not_said_to_agree():
    models = [solver(Smoothing(is_even=is_even)) for is_even in (False, True)]
    found = compare(models, lambda task: [role(name=f"even-{task.is_even}")], prompts=16)
    assert comparison_page.opening(found).startswith("No claim was judged on more than one model.")
