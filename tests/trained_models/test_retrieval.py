from itertools import combinations

import pytest
import torch

from iclprobe.tasks import SparseRetrieval, VectorRetrieval
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream

TASKS = [
    SparseRetrieval(),
    SparseRetrieval(m=2, examples=2),
    SparseRetrieval(m=6, examples=4, sparsity=3),
    VectorRetrieval(m=4, examples=3, sparsity=2),
]


def brute_force_bayes(x, y, sparsity):
    alive, predictions = list(combinations(range(len(x[0])), sparsity)), []
    for inputs, label in zip(x, y, strict=True):
        sums = {subset: sum(inputs[j] for j in subset) for subset in alive}
        predictions.append(sum(sums.values()) / len(sums))
        alive = [subset for subset in alive if abs(sums[subset] - label) < 1e-12]
    return predictions


@pytest.mark.parametrize("task", TASKS)
def test_the_ideal_prediction_equals_brute_force(task):
    batch = task.sample(40, stream(0))
    expected = [
        brute_force_bayes(x.tolist(), y.tolist(), task.sparsity)
        for x, y in zip(batch.hidden["x"], batch.targets, strict=True)
    ]
    torch.testing.assert_close(task.ideal(batch), torch.tensor(expected, dtype=torch.float64))


@pytest.mark.parametrize("m", [3, 5])
def test_the_bayes_loss_follows_its_closed_form(m):
    task = SparseRetrieval(m=m)
    expected = {
        "gaussian": [1 - 1 / m, 0, 0, 0, 0],
        "rademacher": [1 - (1 - (1 - 2**-k) ** m) / (m * 2**-k) for k in range(5)],
    }
    for condition, losses in expected.items():
        batch = task.sample(40_000, stream(0), condition)
        measured = task.loss(task.ideal(batch), batch.targets).mean(dim=0)
        assert measured.tolist() == pytest.approx(losses, abs=0.02)


def test_the_layout_is_the_papers():
    task = SparseRetrieval()
    batch = task.sample(3, stream(0))
    assert task.readout_positions == (4, 10, 16, 22, 28)
    assert batch.mask("labels")[0].nonzero().flatten().tolist() == [5, 11, 17, 23, 29]
    assert task.token_names()[3:7] == ["x0.3", "x0.4", "y0", "x1.0"]
    coordinate = batch.hidden["hypothesis"].argmax(dim=1)
    assert torch.equal(batch.values[range(3), 6 + coordinate], batch.values[:, 11])


def test_mixed_prompts_are_wholly_one_kind_or_the_other():
    is_sign = SparseRetrieval().sample(2000, stream(0)).values.abs().flatten(1) == 1
    assert (is_sign.all(dim=1) | ~is_sign.any(dim=1)).all()
    assert is_sign.all(dim=1).float().mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("task", TASKS)
def test_relabel_changes_the_hypothesis_and_keeps_the_inputs(task):
    batch = task.sample(200, stream(0))
    other = task.counterfactual(batch, "relabel", stream(1))
    inputs = batch.mask("inputs")
    assert torch.equal(other.values[inputs], batch.values[inputs])
    assert (other.hidden["hypothesis"] != batch.hidden["hypothesis"]).any(dim=1).all()
    assert (other.hidden["hypothesis"].sum(dim=1) == task.sparsity).all()


@pytest.mark.parametrize("task", TASKS)
def test_move_swaps_two_context_columns_and_keeps_the_labels(task):
    batch = task.sample(200, stream(0), "gaussian")
    other = task.counterfactual(batch, "move", stream(1))
    kept = batch.mask("context-labels") | batch.mask("query-inputs")
    assert torch.equal(other.values[kept], batch.values[kept])
    before, after = batch.hidden["x"][:, :-1], other.hidden["x"][:, :-1]
    assert ((before != after).sum(dim=-1) == 2).all()
    assert torch.equal(before.sort().values, after.sort().values)
    assert (task.ideal(other) != task.ideal(batch))[:, -1].all()


def test_the_curriculum_wakes_one_coordinate_a_stage():
    task = SparseRetrieval()
    for stage, live in [(0, 2), (2, 4), (9, 5)]:
        hidden = task.sample_stage(200, stream(0), stage).hidden
        expected = [False] * (5 - live) + [True] * live
        assert hidden["x"].flatten(0, 1).any(dim=0).tolist() == expected
        assert hidden["hypothesis"].any(dim=0).tolist() == expected


def test_sampling_repeats_and_leaves_the_global_generator():
    state, task = torch.get_rng_state(), SparseRetrieval(sparsity=2)
    first, again, other = (
        task.counterfactual(task.sample(9, stream(seed)), "move", stream(seed)).values
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sparsity": 6}, "sparsity 6 is above m"),
        ({"m": 0}, "m: input should be greater"),
        ({"m": True}, "m must be a number"),
        ({"m": 100, "examples": 100}, "past the limit"),
        ({"m": 60, "sparsity": 30}, "hypotheses"),
        ({"inputs": "uniform"}, "'gaussian'"),
        ({"exampels": 3}, "did you mean 'examples'"),
    ],
)
def test_an_impossible_setting_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        SparseRetrieval.parse(settings, "task")
