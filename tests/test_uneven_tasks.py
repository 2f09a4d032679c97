"""A user's tasks and roles that are less regular than the built-in ones, on exact models."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch

import iclprobe
from iclprobe import Batch, CausalTest, InputError, Program, Role, Task, Theory
from iclprobe.analysis.report.opening import behaviour_sentence, learning
from iclprobe.analysis.verdicts.findings import assess
from iclprobe.weights import Blueprint, stack

pytestmark = pytest.mark.lens

LENGTH = 8
TEST = CausalTest("redraw", "z", "query")


class Mean(Task):
    """The last two tokens each predict `sign` times the mean so far. A short prompt opens with
    a 0, which counts as part of the next example."""

    name: str = "mean"
    sign: float = 1.0
    short: float = 0.0

    conditions: ClassVar = ("usual",)
    counterfactuals: ClassVar = {"redraw": "draws new values"}
    regions: ClassVar = ("context", "query")
    length = property(lambda _: LENGTH)
    readout_positions = property(lambda _: (LENGTH - 2, LENGTH - 1))

    def sample(self, prompts, generator, condition=None):
        flips, draws = torch.rand(2, prompts, 2, generator=generator)
        is_short = (draws[:, :1] < self.short) | (condition == "short")
        return self.drawn({"short": is_short, "flip": 2.0 * (flips < 0.5) - 1}, generator)

    def drawn(self, hidden, generator):
        at = torch.arange(LENGTH).expand(len(hidden["short"]), -1)
        x = torch.randn(at.shape, generator=generator).double() * ~(hidden["short"] & (at == 0))
        example = (at - hidden["short"].long()).clamp(min=0)
        masks = {"context": at < LENGTH - 1, "query": at == LENGTH - 1}
        means = self.sign * (x.cumsum(dim=1) / (at + 1))[:, -2:]
        return Batch(x[..., None], self.answer(means, hidden), example, masks, hidden)

    def answer(self, means, hidden):
        return means

    def counterfactual(self, batch, name, generator):
        return self.drawn(batch.hidden, generator)

    def ideal(self, batch):
        return batch.targets

    def context_free(self, batch):
        return 0 * batch.targets

    def token_names(self):
        return [f"t{at}" for at in range(LENGTH)]


def solver(task, outputs=lambda mean: mean):
    plan = Blueprint(task)
    return plan.assemble(outputs(task.sign * plan.attend("mean", [], plan.token("x"))))


def every_key(batch):
    return torch.ones(len(batch), LENGTH, LENGTH).tril()


def role(weights=every_key, depends_on="position", name="pool", **options):
    return Role(name, "query", "it pools", "a test", weights, TEST, depends_on, **options)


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


class Flipped(Mean):
    name: str = "flipped"

    def answer(self, means, hidden):
        return means * hidden["flip"]

    def read_predictions(self, outputs, batch):
        return outputs[..., 0] * batch.hidden["flip"]


class Chance(Mean):
    name: str = "chance"
    outputs = property(lambda _: 2)

    def answer(self, means, hidden):
        return means.sigmoid()

    def readout(self, outputs):
        return outputs.softmax(dim=2)[..., 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("task", [Flipped(), Chance()])
def test_both_engines_read_a_tasks_own_predictions_alike(task, dtype):
    model = solver(task, lambda mean: stack(0, mean) if task.outputs > 1 else mean).to(dtype=dtype)
    sites = ["L0H0.z", "L0.resid@context"]
    fused, hooks = (iclprobe.patch(model, sites, prompts=32, engine=e) for e in ("fused", "hooks"))
    assert fused["effect"][0] == pytest.approx(1, abs=1e-4)
    pd.testing.assert_frame_equal(fused, hooks, atol=1e-4)


def test_a_readout_that_mixes_examples_and_a_join_in_place_are_refused():
    class Summed(Mean):
        name: str = "summed"

        def readout(self, outputs):
            return outputs[..., 0].cumsum(dim=-1)

    class Joined(Mean):
        name: str = "joined"

        def join(self, context, query):
            context.values[:, -1] = query.values[:, -1]
            return context

    for task, message in (Summed(), "its own outputs alone"), (Joined(), "in place"):
        with pytest.raises(InputError, match=message):
            solver(task)


def test_a_loss_that_weighs_examples_does_not_weigh_sites():
    class Weighted(Mean):
        name: str = "weighted"

        def loss(self, predictions, targets):
            return (predictions - targets) ** 2 * torch.tensor([0, 1])

    found = [iclprobe.ablate(solver(t), ["L0H0.z"] * 2, prompts=32) for t in (Weighted(), Mean())]
    pd.testing.assert_frame_equal(*found)


def test_a_variable_that_is_constant_in_a_region_has_no_r2_there():
    class Believing(Mean):
        name: str = "believing"

        def variables(self, batch):
            return {"belief": batch.values.where(batch.mask("query")[..., None], 0.1)}

    found = iclprobe.linear_probes(solver(Believing()), prompts=64)
    assert list(found["r2"].isna()) == list(found["positions"] == "context")


def test_a_blueprint_keeps_its_own_copy_of_an_array():
    plan, table = Blueprint(task := Mean()), np.zeros(LENGTH)
    signal = plan.position("zero", table)
    table += 1
    assert not plan.assemble(signal).predict(task.sample(2, torch.Generator())).any()


def test_a_condition_with_fewer_examples_still_counts():
    class Mixed(Mean):
        name: str = "mixed"
        conditions: ClassVar = ("usual", "short")

        def answer(self, means, hidden):
            return means + 3 * hidden["short"]

        def context_free(self, batch):
            return 0 * batch.targets + 3 * batch.hidden["short"]

    found = assess(solver(Mixed()), [role()], prompts=256)
    assert "is far from the ideal predictor on short prompts" in learning(found)
    assert "9.000 [9.000, 9.000] on short prompts" in behaviour_sentence(found)


def test_an_exact_program_is_run_though_some_prompts_have_fewer_examples():
    def mean(batch, variable):
        x = batch.values[..., 0] * batch.mask("context")
        held = variable("value", torch.zeros_like(x).scatter_add(1, batch.example_of, x))
        return (held.sum(dim=1) + batch.values[:, -1, 0]) / LENGTH

    def donors(batch, generator):
        return task.drawn(batch.hidden, generator)

    task = Mean(short=0.5)
    program = Program("mean", mean, {"value": "context"}, donors=donors)
    theory = Theory("means", roles=lambda _: [role()], programs=lambda _: [program])
    row = assess(solver(task), theory, prompts=256).tables["programs"].iloc[0]
    assert (row["verdict"], row["fidelity"]) == ("runs", pytest.approx(1, abs=1e-3))


@pytest.mark.slow
def test_a_report_keeps_apart_what_is_named_alike(tmp_path):
    class Grouped(Mean):
        name: str = "grouped"
        group_name: ClassVar = "label"

        def groups(self, batch):
            return {"up": batch.targets[:, -1] > 0, "down": batch.targets[:, -1] <= 0}

    def study(model, prompts, seed):
        return pd.DataFrame({"kind": [*"aab"], "x": [1, 3, 5]}).groupby("kind").mean()

    first = role(lambda batch: every_key(batch) * (torch.arange(LENGTH) < 6), name="lag = 1")
    roles = [first, replace(first, name="lag > 1", weights=lambda b: every_key(b).flip(-1))]
    theory = Theory("lags", roles=lambda _: roles, studies={"means": study})
    found = iclprobe.probe(solver(Grouped()), theory, prompts=64)
    found.write(tmp_path)
    names = sorted(path.stem for path in tmp_path.glob("figures/pattern-*.png"))
    assert names == ["pattern-lag-1-query", "pattern-lag-1-query-2"]
    assert list(pd.read_csv(tmp_path / "tables/study_means.csv")["kind"]) == ["a", "b"]
