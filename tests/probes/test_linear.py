import pytest
import torch

from iclprobe.analysis.loading import construct
from iclprobe.probes.linear import linear_probes, untrained_twin
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks import Task

pytestmark = pytest.mark.lens


def test_a_label_narrows_the_consistent_set_at_its_own_token():
    task = SparseRetrieval(m=3, examples=2)
    batch = task.batch(torch.tensor([[[1.0, 1, -1], [1, -1, 1]]]), torch.tensor([[1.0, 0, 0]]))
    expected = [[1, 1, 1]] * 3 + [[1, 1, 0]] * 4 + [[1, 0, 0]]
    assert task.variables(batch)["consistent-set"][0].tolist() == expected


def test_the_construction_shows_the_hypothesis_exactly_where_it_writes_it():
    table = linear_probes(construct("one-sparse"), condition="gaussian", prompts=256)
    assert len(table) == 2 * 4 * 4 * 3
    at_labels = (table["positions"] == "context-labels") & (table["layer"] >= 1)
    written = (table["control"] == "none") & (at_labels | (table["layer"] == 3))
    assert table[written]["low"].min() > 0.95
    assert table[~written]["r2"].max() < 0.05


def test_on_ambiguous_prompts_no_probe_beats_the_bayes_posterior():
    table = linear_probes(construct("one-sparse"), condition="rademacher", prompts=256)
    ceiling = 1 - 0.117 / 0.8  # Bayes loss after four examples, over the loss after none.
    assert 0.3 < table.query("variable == 'hypothesis'")["low"].max() < ceiling


def test_a_relation_that_holds_only_in_the_training_half_scores_below_zero(
    random_model, monkeypatch
):
    def variables(task, batch):
        sign = torch.where(torch.arange(len(batch)) < len(batch) // 2, 1, -1)
        return {"value": batch.values, "flipped": batch.values * sign[:, None, None]}

    monkeypatch.setattr(SparseRetrieval, "variables", variables)
    table = linear_probes(random_model(n_layers=1), condition="gaussian", prompts=128)
    r2 = table.query("control != 'shuffled-labels'").groupby("variable")["r2"]
    assert r2.min()["value"] > 0.99
    assert r2.max()["flipped"] < -2


def test_it_depends_on_its_seed_and_changes_nothing(random_model):
    model = random_model(n_layers=1)
    state, fingerprint = torch.get_rng_state(), model.fingerprint()
    first, again, other = (linear_probes(model, prompts=32, seed=seed) for seed in (0, 0, 1))
    assert first.equals(again)
    assert not first.equals(other)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.fingerprint() == fingerprint


def test_mistakes_raise(random_model, monkeypatch):
    model = random_model()
    with pytest.raises(InputError, match="at least 16"):
        linear_probes(model, prompts=8)
    with pytest.raises(InputError, match="did you mean 'gaussian'"):
        linear_probes(model, condition="gausian")
    monkeypatch.setattr(SparseRetrieval, "variables", Task.variables)
    with pytest.raises(InputError, match="no hidden variables"):
        linear_probes(model)
    with pytest.raises(InputError, match="`join`"):
        Task.join(model.task, *[model.task.sample(2, stream(0))] * 2)


def test_a_variable_that_each_condition_fixes_is_probed_on_mixed_prompts():
    table = linear_probes(construct("select-task,d=2,examples=7,steps=1"), prompts=64)
    conditions = table.groupby("variable")["condition"].agg(set).to_dict()
    assert conditions == {"w": {"regression", "classification"}, "task-type": {"mixed"}}
    found = table.query("variable == 'task-type' and control == 'none' and positions == 'query'")
    assert (found["r2"] > 0.99).tolist() == [False, False, True, True]


@pytest.mark.parametrize("name", ["ridge,noise=20", "lasso,steps=32"])
def test_the_untrained_twin_of_a_deep_model_with_no_norm_stays_finite(name):
    model = construct(name)
    assert untrained_twin(model, 0).predict(model.task.sample(512, stream(1))).isfinite().all()
