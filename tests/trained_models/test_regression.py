"""The regression tasks: their layouts, their distributions, and Bayes against brute force."""

from itertools import combinations

import pytest
import torch
from torch.distributions import MultivariateNormal

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks import TASKS, check_interface, named_task
from iclprobe.trained_models.tasks.regression.estimators import least_squares
from iclprobe.trained_models.tasks.regression.families import (
    LinearRegression,
    LogisticClassification,
    NoiseMixture,
    SparseRegression,
    TaskMixture,
)
from iclprobe.trained_models.tasks.regression.linear import LinearTask

KINDS = [task for task in TASKS.values() if issubclass(task, LinearTask)]

every_task = pytest.mark.parametrize("kind", KINDS)
LEVELS = {"low_noise": 0.1, "middle_noise": (0.2, 0.6), "high_noise": 1.1}
both_layouts = pytest.mark.parametrize("layout", ["interleaved", "encoder"])


@every_task
@both_layouts
def test_a_task_keeps_the_interface_and_survives_its_config(kind, layout):
    task = kind(d=3, examples=4, layout=layout)
    check_interface(task)
    assert named_task(task.model_dump(mode="json")) == task
    batch = task.sample(8, stream(0))
    found = task.estimators(batch, penalties=[0.5])
    assert {"bayes", "least-squares", "averaging", "ridge-0.5"} <= found.keys()
    assert {guess.shape for guess in found.values()} == {batch.targets.shape}
    assert batch.mask("prediction")[0].nonzero()[:, 0].tolist() == list(task.readout_positions)


def test_the_two_layouts_token_by_token():
    hidden = (
        torch.tensor([[[1.0, 2.0], [3.0, 4.0]]]),
        torch.tensor([[1.0, 10.0]]),
        torch.tensor([[2.0, -2.0]]),
        torch.tensor([0]),
    )
    causal = LinearRegression(d=2, examples=2).batch(*hidden)
    assert causal.values.tolist() == [[[1, 2], [22, 0], [3, 4], [42, 0]]]
    assert causal.targets.tolist() == [[22, 42]]
    assert causal.mask("context-labels").tolist() == [[False, True, False, False]]
    assert causal.mask("query").tolist() == [[False, False, True, False]]
    encoder = LinearRegression(d=2, examples=2, layout="encoder").batch(*hidden)
    assert encoder.values.tolist() == [[[1, 2, 22], [3, 4, 0]]]
    assert encoder.targets.tolist() == [[42]]
    assert encoder.mask("query").tolist() == [[False, True]]
    assert encoder.masks.keys() == causal.masks.keys()


@every_task
def test_no_reference_prediction_sees_its_own_label_or_a_later_one(kind):
    task = kind(d=3, examples=6)
    batch = task.sample(32, stream(0))
    noise = batch.hidden["noise"].clone()
    noise[:, 3:] *= -1
    before, after = (task.estimators(b, [1.0]) for b in (batch, task.changed(batch, noise=noise)))
    for name in before:
        assert torch.equal(before[name][:, :4], after[name][:, :4]), name
        assert not torch.equal(before[name][:, 4], after[name][:, 4]), name


@every_task
def test_bayes_is_calibrated_on_the_tasks_own_prompts(kind):
    """Its errors are uncorrelated with anything that it could have used."""
    task = kind(d=3, examples=5)
    batch = task.sample(20_000, stream(0))
    errors = batch.targets - task.ideal(batch)
    for guess in (task.ideal(batch), batch.targets.roll(1, 1) * (torch.arange(5) > 0), 1.0):
        products = (errors * guess).sum(dim=1)
        assert products.mean().abs() < 4 * products.std() / len(batch) ** 0.5
    assert torch.allclose(task.context_free(batch), batch.targets.mean(), atol=0.02)


def conditional_mean(x, y, hypotheses):
    """The last label's mean under an even mixture of Gaussians, from their full covariances."""
    means, evidences = [], []
    for variances, noise in hypotheses:
        joint = (x * variances) @ x.mT + noise**2 * torch.eye(x.shape[1]).double()
        seen, labels = joint[:, :-1, :-1], y[:, :-1]
        means.append((joint[:, -1, :-1] * torch.linalg.solve(seen, labels)).sum(dim=1))
        evidences.append(MultivariateNormal(torch.zeros_like(labels), seen).log_prob(labels))
    return (torch.stack(evidences).softmax(dim=0) * torch.stack(means)).sum(dim=0)


@pytest.mark.parametrize("examples", [2, 4, 12])
def test_the_exact_predictors_agree_with_gaussian_conditioning(examples):
    size = {"d": 4, "examples": examples, "layout": "encoder"}
    supports = [torch.eye(4).double()[list(s)].sum(dim=0) for s in combinations(range(4), 2)]
    for task, hypotheses in {
        LinearRegression(prior_variance=2, noise=0.3, **size): [(2, 0.3)],
        NoiseMixture(**size): [(0.25, 0.1), (0.25, 0.5)],
        NoiseMixture(**LEVELS, **size): [(0.25, noise) for noise in (0.1, 0.2, 0.6, 1.1)],
        SparseRegression(**size): [(support / 2, 0.1) for support in supports],
    }.items():
        batch = task.sample(64, stream(0))
        expected = conditional_mean(batch.hidden["x"], batch.hidden["y"], hypotheses)
        assert torch.allclose(task.ideal(batch)[:, 0], expected, atol=1e-8)


def test_without_noise_bayes_is_least_squares_or_finds_the_support():
    task = LinearRegression(d=8, examples=17, noise=0, prior_variance=1)
    batch = task.sample(128, stream(0))
    assert batch.hidden["w"].var() == pytest.approx(1, abs=0.15)
    assert torch.allclose(task.ideal(batch), task.fitted(batch, least_squares), atol=1e-4)
    sparse = SparseRegression(d=6, examples=8, noise=0)
    batch = sparse.sample(128, stream(0))
    assert (batch.hidden["w"].count_nonzero(dim=1) == 2).all()
    assert torch.allclose(sparse.ideal(batch)[:, 4:], batch.targets[:, 4:], atol=1e-4)


@pytest.mark.parametrize(("variance", "tolerance"), [(None, 0.003), (12.5, 0.03)])
def test_the_approximate_classifier_is_close_to_a_posterior_on_a_grid(variance, tolerance):
    task = LogisticClassification(d=2, examples=21, prior_variance=variance)
    batch = task.sample(32, stream(0))
    z = torch.cartesian_prod(*[torch.linspace(-5, 5, 81).double()] * 2)
    logits = batch.hidden["x"] @ z.T * task.variance**0.5
    fits = torch.nn.functional.logsigmoid(logits * (2 * batch.targets[..., None] - 1))
    posterior = (fits.cumsum(dim=1) - fits - z.square().sum(dim=1) / 2).softmax(dim=-1)
    exact = (posterior * logits.sigmoid()).sum(dim=-1)
    assert (task.ideal(batch) - exact).square().mean().sqrt() < tolerance


def test_one_label_tells_the_task_mixture_its_component():
    task = TaskMixture(examples=4)
    for condition, part in task.components.items():
        batch = task.sample(16, stream(0), condition)
        assert torch.equal(batch.values, part.sample(16, stream(0)).values)
        assert torch.allclose(task.ideal(batch)[:, 1:], part.ideal(batch)[:, 1:])
        assert torch.allclose(task.ideal(batch)[:, 0], torch.tensor(0.25).double())


@pytest.mark.parametrize("kind", [NoiseMixture, TaskMixture])
def test_switching_gives_the_other_components_prompt_of_the_same_draws(kind):
    task = kind(examples=4)
    first, second = (task.sample(16, stream(0), condition) for condition in task.conditions)
    assert not torch.equal(first.values, second.values)
    assert torch.equal(task.switched(first).values, second.values)
    assert torch.equal(task.switched(second).values, first.values)
    assert task.variables(second)[task.variable].unique().tolist() == [1]


@every_task
@both_layouts
def test_relabelling_and_joining_change_what_they_say(kind, layout):
    task = kind(d=3, examples=4, layout=layout)
    batch, other = task.sample(16, stream(0)), task.sample(16, stream(1))
    relabelled = task.counterfactual(batch, "relabel", stream(2)).hidden
    changed = {name for name in relabelled if not torch.equal(relabelled[name], batch.hidden[name])}
    assert changed == {"w", "y"}
    joined, context, query = task.join(batch, other), batch.mask("context"), batch.mask("query")
    assert torch.equal(joined.values[context], batch.values[context])
    assert torch.equal(joined.values[query], other.values[query])
    assert torch.equal(joined.hidden["w"], batch.hidden["w"])


@every_task
def test_the_curriculum_wakes_one_coordinate_a_stage_and_ends_at_the_task(kind):
    task = kind(d=4, examples=3)
    stages = [task.sample_stage(4, stream(0), stage) for stage in range(3)]
    assert [int(stage.hidden["x"][0, 0].count_nonzero()) for stage in stages] == [2, 3, 4]
    assert torch.equal(stages[-1].values, task.sample(4, stream(0)).values)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (LinearRegression, {"noise": -1}, "noise"),
        (LinearRegression, {"noise": True}, "must be a number"),
        (LinearRegression, {"examples": 1}, "examples"),
        (LinearRegression, {"examples": 2000}, "past the limit"),
        (LinearRegression, {"layout": "causal"}, "'interleaved' or 'encoder'"),
        (SparseRegression, {"sparsity": 11}, "above d = 10"),
        (LogisticClassification, {"prior_variance": 6}, "not approximated well"),
        (TaskMixture, {"prior_variance": 6}, "not approximated well"),
        (NoiseMixture, {"low_noise": 0.5}, "not below high_noise"),
        (NoiseMixture, {"middle_noise": "0.3:0.2"}, "does not rise"),
        (NoiseMixture, {"middle_noise": 0.5}, "middle_noise= for none"),
        (NoiseMixture, {"middle_noise": "0.2/0.3"}, "valid number"),
        (TaskMixture, {"prior_variance": 6, "signs": "noisy"}, "not approximated well"),
    ],
)
def test_an_impossible_task_is_refused(kind, settings, message):
    with pytest.raises(InputError, match=message):
        kind.parse(settings, "task")


@pytest.mark.parametrize(
    ("kind", "setting", "value"),
    [
        (NoiseMixture, "middle_noise", (0.2, 0.3)),
        (LogisticClassification, "signs", "exact"),
        (TaskMixture, "signs", "exact"),
        (TaskMixture, "signs", "noisy"),
    ],
)
def test_an_optional_setting_is_stored_only_if_set(kind, setting, value):
    task = kind(d=2, examples=3, **{setting: value})
    check_interface(task)
    assert named_task(task.model_dump(mode="json")) == task
    assert setting not in kind().model_dump_json() and "prior_variance" in kind().model_dump()
    assert kind().has_squared_loss and task.has_squared_loss == (setting != "signs")


def test_middle_levels_are_drawn_evenly_and_only_without_a_condition():
    task = NoiseMixture(d=2, examples=50, **LEVELS)
    batch = task.sample(2000, stream(0))
    errors = batch.targets - (batch.hidden["x"] * batch.hidden["w"][:, None]).sum(dim=-1)
    level = task.variables(batch)["noise-level"][:, 0, 0] + 0.1
    for noise in (0.1, 0.2, 0.6, 1.1):
        own = (level - noise).abs() < 1e-9
        assert own.sum() == pytest.approx(500, abs=70)
        assert errors[own].std() == pytest.approx(noise, rel=0.03)
    with pytest.raises(InputError, match="neither condition"):
        task.switched(batch)
    extremes = NoiseMixture(d=2, examples=50, low_noise=0.1, high_noise=1.1)
    for name in task.conditions:
        assert torch.equal(*(each.sample(4, stream(0), name).values for each in (task, extremes)))


def test_noisy_signs_are_the_usual_classes_under_other_names():
    usual, signed = (LogisticClassification(examples=6, signs=signs) for signs in (None, "noisy"))
    first, second = usual.sample(16, stream(0)), signed.sample(16, stream(0))
    assert torch.equal(second.targets, 2 * first.targets - 1)
    for name in ("bayes", "logistic"):
        expected = 2 * usual.estimators(first)[name] - 1
        assert torch.allclose(signed.estimators(second)[name], expected)


def test_bayes_for_exact_signs_is_close_to_the_vote_of_consistent_weights():
    task = LogisticClassification(d=4, examples=11, signs="exact")
    batch = task.sample(16, stream(0))
    votes = (batch.hidden["x"].float() @ torch.randn(4, 40_000, generator=stream(1))).sign()
    alive = (votes == batch.targets[..., None]).float().cumprod(dim=1)[:, :-1]
    exact = (votes[:, 1:] * alive).sum(dim=-1) / alive.sum(dim=-1)
    assert (task.ideal(batch)[:, 1:] - exact).square().mean().sqrt() / 2 < 0.03


def test_a_signed_mixture_reads_a_logit_on_its_classes_alone():
    task = TaskMixture(d=2, examples=40, noise=0, signs="exact")
    outputs = torch.tensor(3.0).log().expand(2, 8, 40, 1)  # Odds of 3 to 1.
    for (name, part), read in zip(task.components.items(), (1.098612, 0.5), strict=True):
        batch = task.sample(8, stream(0), name)
        assert task.read_predictions(outputs, batch).unique().item() == pytest.approx(read)
        assert torch.allclose(task.ideal(batch), part.ideal(batch))
        assert not task.context_free(batch).any()


def test_too_many_supports_can_be_sampled_but_have_no_bayes_predictor():
    task = SparseRegression(d=100, sparsity=5, examples=3)
    batch = task.sample(2, stream(0))
    with pytest.raises(InputError, match="too many for the exact Bayes"):
        task.ideal(batch)
