"""A seed draws the prompts that it drew in the release."""

import pytest
from release import observed
from release.compatible import frozen, lost

import iclprobe


@pytest.mark.parametrize("call", frozen("prompts"))
def test_a_task_draws_the_same_prompts_and_counterfactuals(call):
    task = eval(call, dict(vars(iclprobe.tasks)))
    assert lost(frozen("prompts")[call], observed.prompts(task), 1e-4) == []


@pytest.mark.parametrize(
    ("name", "seed"), [("seed 7", {"seed": 7}), pytest.param("no seed", {}, marks=pytest.mark.slow)]
)
def test_a_call_measures_on_the_same_prompts(name, seed):
    assert lost(frozen("effects")[name], observed.effects(**seed), 1e-4) == []
