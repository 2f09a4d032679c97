"""Tasks that are unlike the shipped ones, each on a model whose answer is known."""

from dataclasses import replace
from typing import ClassVar

import pytest
import torch

import iclprobe
from iclprobe import Batch, Task
from iclprobe.circuits.discovery import UnfaithfulCircuitWarning
from iclprobe.weights import Blueprint

pytestmark = pytest.mark.lens

LENGTH, CHANNELS = 24, 16


class Fetch(Task):
    """One token of the context is not 0. The answer is the sum of its first two numbers.

    In each condition one of the two is 0, and in `large` the other is multiplied by `factor`.
    """

    name: str = "fetch"
    factor: float = 1.0

    conditions: ClassVar = ("large", "small")
    counterfactuals: ClassVar = {"redraw": "draws a new token"}
    regions: ClassVar = ("marked", "query")
    length = property(lambda _: LENGTH)
    channels = property(lambda _: CHANNELS)
    readout_positions = property(lambda _: (LENGTH - 1,))

    def sample(self, prompts, generator, condition=None):
        kind = torch.randint(2, (prompts,), generator=generator)
        kind = kind if condition is None else 0 * kind + self.conditions.index(condition)
        place = torch.randint(LENGTH - 1, (prompts, 1), generator=generator)
        return self.drawn({"kind": kind, "place": place}, generator)

    def drawn(self, hidden, generator):
        token = torch.randn(len(hidden["kind"]), CHANNELS, generator=generator).double()
        token[:, :2] *= torch.tensor([self.factor, 1.0]).diag()[hidden["kind"]]
        at = torch.arange(LENGTH).expand(len(token), -1)
        masks = {"marked": at == hidden["place"], "query": at == LENGTH - 1}
        values = token[:, None] * masks["marked"][..., None]
        return Batch(values, token[:, :2].sum(dim=1, keepdim=True), at, masks, hidden)

    def counterfactual(self, batch, name, generator):
        return self.drawn(batch.hidden, generator)

    def join(self, context, query):
        return context

    def variables(self, batch):
        return {"last-number": batch.values[..., -1:]}

    def ideal(self, batch):
        return batch.targets

    def context_free(self, batch):
        return 0 * batch.targets

    def token_names(self):
        return [f"t{at}" for at in range(LENGTH)]


def solver(task):
    """A head for each condition."""
    plan = Blueprint(task)
    token = plan.token("token", slice(CHANNELS))
    large, small = (plan.attend(f"mean-{at}", [], token[at : at + 1]) for at in range(2))
    return plan.assemble(LENGTH * (large + small))


def test_a_circuit_that_leaves_out_a_condition_with_small_answers_has_a_warning():
    assert not iclprobe.discover_circuit(solver(Fetch())).warning
    with pytest.warns(UnfaithfulCircuitWarning, match="on small prompts"):
        assert iclprobe.discover_circuit(solver(Fetch(factor=100))).summary["faithfulness"] > 0.99


def test_to_apply_and_to_copy_are_not_told_apart_where_the_query_has_no_say():
    row = iclprobe.interchange(solver(Fetch()), "L0.resid", condition="small").iloc[0]
    assert row["effect"] == pytest.approx(1) and row.filter(regex="applied|copied").isna().all()


def test_a_token_that_moves_has_one_probe_for_all_its_places():
    found = iclprobe.linear_probes(solver(Fetch()), condition="small", prompts=128)
    assert found.query("positions == 'marked' and control == 'none'")["r2"].item() > 0.99


def test_a_subspace_is_learned_alike_in_any_unit():
    class Even(Fetch):
        name: str = "even"

        def variables(self, batch):
            return {}

        def ideal(self, batch):
            return batch.targets * 1e-6

    model = solver(Even())
    weights = model.weights | {"unembed.W_U": model.weights["unembed.W_U"] * 1e-6}
    found = iclprobe.subspace_interchange(
        replace(model, weights=weights), "L0.resid", rank=1, steps=60, condition="small"
    )
    assert found.set_index("subspace")["effect"]["learned"] > 0.9


@pytest.mark.parametrize("call", [iclprobe.patch, iclprobe.patch_edges, iclprobe.attribute])
def test_a_mistyped_counterfactual_is_refused_though_the_task_ignores_its_name(call):
    sites = "L0H0.z -> readout" if call is iclprobe.patch_edges else "L0H0.z"
    with pytest.raises(iclprobe.InputError, match="did you mean 'redraw'"):
        call(solver(Fetch()), sites, counterfactual="redrew")


def test_a_counterfactual_is_not_taken_for_the_ablation_of_its_name():
    class Resampled(Fetch):
        name: str = "resampled"
        counterfactuals: ClassVar = {"resample": "draws a new token"}

    with pytest.raises(iclprobe.InputError, match="also names an ablation"):
        iclprobe.discover_circuit(solver(Resampled()), counterfactual="resample")


def test_a_warning_points_at_the_callers_line():
    with pytest.warns(UserWarning) as caught:
        iclprobe.ablate(solver(Fetch()), "L0H0.z@marked", condition="small")
        iclprobe.discover_circuit(solver(Fetch(factor=100)))
    assert [warning.filename for warning in caught] == [__file__] * 2
