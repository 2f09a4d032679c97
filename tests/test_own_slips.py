"""Ordinary choices and slips in a user's own theory, on one head that is known to do the task."""

from dataclasses import replace
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F

from iclprobe import Batch, CausalTest, InputError, Program, Role, Task, Theory, compare, probe
from iclprobe.analysis.report import comparison_page, sentences
from iclprobe.analysis.verdicts.findings import assess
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
    is_padded: bool = False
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
        start = self.is_padded * torch.randint(EXAMPLES - 1, (prompts, 1), generator=generator)
        return self.labelled(F.normalize(x, dim=-1), start, generator)

    def labelled(self, x, start, generator):
        at = torch.arange(self.length).expand(len(x), -1)
        y = self.level + self.scale * torch.randn(at.shape, generator=generator).double()
        y = (y * (at < EXAMPLES)).gather(1, at.maximum(start))
        masks = {"context": (at >= start) & (at < EXAMPLES), "query": at == EXAMPLES, "all": at > 0}
        padding = at < start if self.is_padded else None
        batch = Batch(torch.cat([x, y[..., None]], -1), y, at, masks, {"start": start}, padding)
        return replace(batch, targets=self.ideal(batch))

    def counterfactual(self, batch, name, generator):
        return self.labelled(batch.values[..., :2], batch.hidden["start"], generator)

    def ideal(self, batch):
        weights = (context if self.is_even else kernel)(batch)[:, -1:].double()
        return (F.normalize(weights, p=1, dim=-1) @ batch.values[..., 2:])[..., 0]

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
    return plan.assemble(plan.attend("mean", scores, y))


def role(weights=kernel, test=RELABEL, name="smooth", queries="query", **options):
    return Role(name, queries, "it smooths", "a test", weights, test, "content", **options)


def verdicts(task, *roles):
    found = assess(solver(task), roles, prompts=256).verdicts
    return list(zip(found["role"], found["verdict"], found["reason"], strict=True))


def test_a_kernel_on_the_same_keys_in_every_prompt_is_found_and_a_wrong_one_is_not():
    wrong = role(lambda batch: context(batch) / kernel(batch).clamp(min=1e-9), name="inverse")
    found = verdicts(Smoothing(), role(), wrong)
    assert found == [("smooth", "supported", "carries"), ("inverse", "refuted", "rival")]


def test_the_output_is_not_weighed_by_one_channel_of_a_token():
    found = verdicts(Smoothing(is_even=True), role(context, claims_uniformity=True))
    assert [own[:2] for own in found] == [
        ("smooth", "supported"),
        ("smooth-uniformity", "supported"),
    ]


def test_a_patch_of_a_pattern_that_does_not_change_shows_nothing():
    slip = role(test=CausalTest("relabel", "pattern", "query"))
    assert verdicts(Smoothing(), slip) == [("smooth", "inconclusive", "same-pattern")]


def test_a_biased_context_free_predictor_makes_no_second_route():
    assert verdicts(Smoothing(level=3), role()) == [("smooth", "supported", "carries")]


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


def test_programs_see_the_padding():
    task = Smoothing(is_even=True, is_padded=True)

    def real(batch, variable):
        labels, cells = variable("y", batch.values[..., 2]), batch.mask("context")
        return (labels * cells).sum(dim=1) / cells.sum(dim=1)

    def padded(batch, variable):
        return variable("y", batch.values[..., 2])[:, :EXAMPLES].mean(dim=1)

    def donors(batch, generator):
        return task.counterfactual(batch, "relabel", generator)

    programs = [
        Program(own.__name__, own, {"y": "context"}, donors=donors) for own in (real, padded)
    ]
    theory = Theory("means", roles=lambda _: [role(context)], programs=lambda _: programs)
    found = assess(solver(task), theory, prompts=256).tables["programs"]
    assert list(found["verdict"]) == ["runs", "beaten"]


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
    found = sentences.claims(assess(solver(Smoothing()), roles, prompts=256))
    assert ["plain lift is only" in own["results"][0]["sentence"] for own in found] == [False, True]


def test_a_knockout_is_read_in_the_tasks_own_units():
    latest = role(context, keeps=lambda batch: context(batch) & (batch.example_of == 5)[:, None])
    found = probe(solver(Smoothing(is_even=True, scale=0.01)), [latest], prompts=64)
    assert sentences.remarks(found)[-1].endswith("so the model relies on more than that.")


def test_models_with_no_claim_in_common_are_not_said_to_agree():
    models = [solver(Smoothing(is_even=is_even)) for is_even in (False, True)]
    found = compare(models, lambda task: [role(name=f"even-{task.is_even}")], prompts=16)
    assert comparison_page.opening(found).startswith("No claim was judged on more than one model.")
