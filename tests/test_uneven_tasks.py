"""A user's tasks that are less regular than the built-in ones, on exact models."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch
from mean_task import LENGTH, Mean, every_key, role, solver

import iclprobe
from iclprobe import InputError, Program, Theory
from iclprobe.analysis.report.opening import behaviour_sentence, learning
from iclprobe.analysis.verdicts.measuring import assess
from iclprobe.circuits.interchange import Donors
from iclprobe.trained_models.training.evaluation import behaviour, share_learned
from iclprobe.weights import Blueprint, stack

pytestmark = pytest.mark.lens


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


def test_a_readout_that_needs_every_example_predicts_but_is_not_patched(tmp_path):
    class Reading(Mean):
        name: str = "reading"

        def readout(self, outputs):
            return outputs[..., 0].cumsum(dim=-1)

    iclprobe.save(solver(Reading()), tmp_path / "model")
    model = iclprobe.load(tmp_path / "model", tasks=[Reading])
    batch = model.task.sample(4, torch.Generator())
    torch.testing.assert_close(model.predict(batch), batch.targets.cumsum(dim=-1))
    for call in (iclprobe.patch, iclprobe.ablate):
        with pytest.raises(InputError, match="its own outputs alone"):
            call(model, "L0H0.z")


def test_a_join_in_place_leaves_the_donors_as_they_were():
    class Joined(Mean):
        name: str = "joined"

        def join(self, context, query):
            context.values[:, -1] = query.values[:, -1]
            return context

    donors = Donors.sample(Joined(), "usual", 8, torch.Generator())
    assert (donors.donor.values[:, -1] != donors.pairs.base.values[:, -1]).all()


def test_an_interchange_at_tokens_that_move_gets_a_warning():
    class Moving(Mean):
        name: str = "moving"

        def drawn(self, hidden, generator):
            batch = super().drawn(hidden, generator)
            return replace(batch, masks={**batch.masks, "up": batch.values[..., 0] > 0})

        def join(self, context, query):
            return context

    with pytest.warns(UserWarning, match="at other places in other prompts") as caught:
        iclprobe.interchange(solver(Moving()), "L0.resid@up", prompts=32)
    assert [own.filename for own in caught] == [__file__]


@pytest.mark.parametrize(
    ("numbers", "message"),
    [(range(1, 9), "count from 0"), (range(-1, 7), "count from 0"), ([*range(7), 0], "highest")],
)
def test_a_program_is_refused_where_examples_are_numbered_otherwise(numbers, message):
    class Numbered(Mean):
        name: str = "numbered"

        def drawn(self, hidden, generator):
            batch = super().drawn(hidden, generator)
            return replace(batch, example_of=torch.tensor(numbers).expand_as(batch.example_of))

    program = Program("sum", lambda b, name: name("x", b.values).sum(dim=(1, 2)), {"x": "context"})
    theory = Theory("sums", roles=lambda _: [role()], programs=lambda _: [program])
    with pytest.raises(InputError, match=message):
        assess(solver(Numbered()), theory, prompts=64)


def test_two_predictions_in_one_example_have_one_share_learned():
    class Twice(Mean):
        name: str = "twice"

        def drawn(self, hidden, generator):
            batch = super().drawn(hidden, generator)
            return replace(batch, example_of=batch.example_of // 2)

    assert list(share_learned(behaviour(solver(Twice()), 64))) == pytest.approx([1])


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
            return {"belief": batch.values.where(batch.mask("query")[..., None], 1 / 3)}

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
