"""`iclprobe import` on runs of Bai et al.: their encoder, and their lists of tasks."""

import pytest
import torch
import torch.nn.functional as F
import yaml

import iclprobe
from iclprobe import InputError
from iclprobe.analysis.cli import main
from iclprobe.analysis.loading import importers
from iclprobe.analysis.report import comparison_page
from iclprobe.analysis.report.opening import opening
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading.importing import import_model
from iclprobe.trained_models.tasks.regression.families import (
    LinearRegression,
    LogisticClassification,
    NoiseMixture,
    SparseRegression,
    TaskMixture,
)

D, WIDTH, LAYERS = 4, 6, 2
SIZES = {"d": D, "examples": 7, "layout": "encoder"}


def entry(name, **kwargs):
    return {"name": name, "kwargs": kwargs}


def noisy(level, **kwargs):
    return entry("noisy_linear_regression", noise_std=level, normalize_w=True, **kwargs)


PLAIN, CLASSES = entry("linear_regression", normalize_w=True), entry("linear_classification")
SPARSE = entry("sparse_linear_regression", sparsity=2, normalize_w=True)
SOFT = entry("linear_classification", logistic=True, scale=2)
THREE_LEVELS = [noisy(0.7), noisy(0.2), PLAIN]


@pytest.fixture(scope="module")
def state():
    square = (WIDTH, WIDTH)
    shapes = {"_read_in": (WIDTH, D + 1), "_read_out": (1, WIDTH)}
    for i in range(LAYERS):
        shapes |= {f"_mlps.{i}.0": square, f"_mlps.{i}.2": square}
        shapes |= {f"_lns_1.{i}": (WIDTH,), f"_lns_2.{i}": (WIDTH,)}
    named = {f"{name}.weight": shape for name, shape in shapes.items()}
    named |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    for part in ("queries", "keys", "values"):
        named |= {f"_{part}.{i}.weight": square for i in range(LAYERS)}
    generator = stream(0)
    return {name: 0.7 * torch.randn(shape, generator=generator) for name, shape in named.items()}


def reference(state, x, y, encoder_activation="relu", normalize_attn=True):
    """The prediction for one prompt, a token at a time."""

    def pair(name):
        return state[f"{name}.weight"].double(), state[f"{name}.bias"].double()

    shown = [*y[:-1].tolist(), 0.0]
    tokens = [x.new_tensor([*point, label]) for point, label in zip(x.tolist(), shown, strict=True)]
    resid = [F.linear(token, *pair("_read_in")) for token in tokens]
    for i in range(LAYERS):
        Q, K, V = (state[f"_{part}.{i}.weight"].double() for part in ("queries", "keys", "values"))
        before, resid = torch.stack(resid), []
        for h in before:
            scores = before @ K.T @ Q @ h
            shares = scores.relu() if encoder_activation == "relu" else scores.softmax(0)
            read = V @ (shares @ before) / (len(x) if normalize_attn else 1)
            middle = F.layer_norm(h + read, (WIDTH,), *pair(f"_lns_1.{i}"))
            mlp = F.linear(F.linear(middle, *pair(f"_mlps.{i}.0")).relu(), *pair(f"_mlps.{i}.2"))
            resid.append(F.layer_norm(middle + mlp, (WIDTH,), *pair(f"_lns_2.{i}")))
    return F.linear(resid[-1], *pair("_read_out"))


def assert_same_outputs(model, state, **options):
    batch = model.task.sample(8, stream(0))
    prompts = zip(batch.hidden["x"], batch.hidden["y"], strict=True)
    expected = torch.stack([reference(state, x, y, **options) for x, y in prompts])
    assert expected.std() > 0.01
    torch.testing.assert_close(model.predict(batch), expected, atol=1e-4, rtol=0)


@pytest.fixture
def run(state, tmp_path):
    torch.save({"model_state_dict": state, "train_step": 10}, tmp_path / "state.pt")

    def with_config(tasks=(PLAIN,), training=None, **model):
        # The heads do not divide the width, and an encoder does not mind.
        sizes = {"n_dims": D, "n_embd": WIDTH, "n_head": 4, "n_layer": LAYERS, "n_positions": 9}
        ends = {"dims": D, "points": 7}
        ramps = {key: {"start": n, "end": n, "inc": 1, "interval": 5} for key, n in ends.items()}
        config = {
            "inherit": ["base.yaml"],
            "model": {"family": "EncoderTF", **sizes, **model},
            "training": {"data": "gaussian", "tasks": list(tasks), "curriculum": ramps}
            | (training or {}),
        }
        (tmp_path / "config.yaml").write_text(yaml.dump(config))
        return tmp_path

    return with_config


def imported(folder, task=None):
    return import_model(folder, task, "", importers())


@pytest.mark.parametrize("activation", ["relu", "softmax"])
@pytest.mark.parametrize("normalised", [True, False])
def test_a_saved_encoder_gives_the_references_outputs(state, run, activation, normalised):
    options = {"encoder_activation": activation, "normalize_attn": normalised}
    folder = run(**options)
    assert main(["import", str(folder), "--out", str(folder / "out")]) == 0
    model = iclprobe.load(folder / "out")
    assert_same_outputs(model, state, **options)
    assert_same_outputs(imported(folder, "linear-regression,examples=12"), state, **options)
    if (activation == "relu") == normalised:
        shorter = iclprobe.load(folder / "out", task="linear-regression,examples=4")
        assert_same_outputs(shorter, state, **options)
    else:
        assert "on prompts of 7 tokens only" in model.origin


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        ([{"name": "linear_regression"}], LinearRegression(noise=0, prior_variance=1, **SIZES)),
        ([PLAIN, noisy(0)], LinearRegression(noise=0, prior_variance=0.25, **SIZES)),
        ([noisy(0.3, scale=3)], LinearRegression(noise=0.3, prior_variance=2.25, **SIZES)),
        ([SPARSE], SparseRegression(noise=0, sparsity=2, prior_variance=0.5, **SIZES)),
        (
            [noisy(0.7), PLAIN],
            NoiseMixture(low_noise=0, high_noise=0.7, prior_variance=0.25, **SIZES),
        ),
        (
            THREE_LEVELS,
            NoiseMixture(
                low_noise=0, middle_noise=[0.2], high_noise=0.7, prior_variance=0.25, **SIZES
            ),
        ),
        ([CLASSES], LogisticClassification(signs="exact", **SIZES)),
        ([SOFT], LogisticClassification(signs="noisy", prior_variance=4, **SIZES)),
        ([CLASSES, PLAIN], TaskMixture(signs="exact", noise=0, prior_variance=0.25, **SIZES)),
        (
            [noisy(0.3, scale=4), SOFT],
            TaskMixture(signs="noisy", noise=0.3, prior_variance=4, **SIZES),
        ),
    ],
)
def test_a_list_of_tasks_becomes_the_same_distribution(run, tasks, expected):
    assert imported(run(tasks)).task == expected


def test_a_runs_output_on_classes_is_read_as_a_logit(state, run):
    model = imported(run([PLAIN, CLASSES]))
    batch = model.task.sample(8, stream(0), "classification")
    prompts = zip(batch.hidden["x"], batch.hidden["y"], strict=True)
    chance = torch.stack([reference(state, x, y) for x, y in prompts]).sigmoid()
    torch.testing.assert_close(model.predict(batch), chance - (1 - chance), atol=1e-4, rtol=0)
    half = imported(run([PLAIN, CLASSES]), "logistic-classification")
    assert torch.equal(half.predict(half.task.sample(8, stream(0))), model.predict(batch))


def test_a_default_that_replaces_a_setting_of_the_run_is_in_every_reports_opening(run, tmp_path):
    iclprobe.save(imported(run([PLAIN, CLASSES])), folder := tmp_path / "saved")
    sizes = ",".join(f"{key}={value}" for key, value in SIZES.items())
    model = iclprobe.load(folder, task=f"logistic-classification,{sizes},prior_variance=1")
    warning = ": this task has iclprobe's default signs=None, where the model's own has "
    found = iclprobe.compare([model, iclprobe.load(folder)], prompts=16)
    for text in (opening(found.findings["saved"]), comparison_page.opening(found)):
        assert text.count(f"{warning}signs=exact.") == text.count("WARNING") == 1


def test_a_copy_that_is_right_at_one_length_is_put_to_no_other(run, tmp_path):
    iclprobe.save(imported(run([PLAIN], normalize_attn=False)), folder := tmp_path / "saved")
    assert iclprobe.load(folder, task="linear-regression,noise=0.3").task.noise == 0.3
    with pytest.raises(InputError, match="this task's have 3; import the run again"):
        iclprobe.load(folder, task="linear-regression,examples=3")


def test_another_task_takes_what_the_run_says(run):
    half = imported(run([CLASSES, noisy(0.3, scale=3)]), "linear-regression")
    assert half.task == LinearRegression(noise=0.3, prior_variance=2.25, **SIZES)
    assert "another task: task-mixture" in half.origin
    assert "noise=0.3, prior_variance=2.25" in half.origin
    two = imported(run(THREE_LEVELS), "noise-mixture,low_noise=0.6,middle_noise=").task
    assert two == NoiseMixture(low_noise=0.6, high_noise=0.7, prior_variance=0.25, **SIZES)
    one = imported(run([noisy(0.7), PLAIN]), "linear-regression,noise=0.7")
    assert one.task == LinearRegression(noise=0.7, prior_variance=0.25, **SIZES)
    assert "trained on another task: noise-mixture" in one.origin
    sparse = imported(run([noisy(0.7), SPARSE], {"lasso_guided_opt": True}), "sparse-regression")
    assert sparse.task == SparseRegression(noise=0, sparsity=2, prior_variance=0.5, **SIZES)
    assert "lasso_guided_opt" in sparse.origin


@pytest.mark.parametrize(
    ("tasks", "wanted", "message"),
    [
        ([noisy(0.2), PLAIN, PLAIN], None, "unequal odds"),
        ([noisy(0.2, scale=2), PLAIN], None, "differ in the variance"),
        ([SPARSE, PLAIN], None, "no built-in mixture has linear-regression and sparse-regression"),
        ([PLAIN, SOFT], None, "differ in the variance"),
        ([PLAIN, PLAIN, CLASSES], None, "unequal odds"),
        ([*THREE_LEVELS, CLASSES], None, "no built-in mixture has"),
        ([entry("linear_classification", scale=0)], None, "prior_variance"),
        ([noisy(0.2, renormalize_ys=True)], None, "'renormalize_ys'"),
        ([entry("linear_regression", normalize_w="false")], None, "not true or false"),
        ([{"name": "linear_regression", "kwarg": {}}], None, "did you mean 'kwargs'"),
        ([], None, "neither task nor tasks"),
        (THREE_LEVELS, "linear-regression", "add noise=X"),
        (THREE_LEVELS, "noise-mixture,low_noise=0.2", "middle_noise= for none"),
        ([noisy(0.2, renormalize_ys=True)], "linear-regression", "noise=X,prior_variance=X"),
        ([CLASSES], LogisticClassification(**SIZES), "outputs are logits"),
        ([PLAIN], "linear-regression,d=5,layout=interleaved", "needs d=4, layout=encoder"),
    ],
)
def test_a_task_that_would_mislead_is_refused_by_its_cause(run, tasks, wanted, message):
    with pytest.raises(InputError, match=message) as caught:
        imported(run(tasks), wanted)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_layer": 1}, "has no place"),
        ({"training": {"curriculum": {}}}, "inherit is not followed"),
        ({"family": "gpt2", "n_head": 2}, r"wpe\.weight is missing"),
        ({"encoder_activation": "tanh"}, "encoder_activation"),
        ({"training": {"task": "linear_regression"}}, "both task and tasks"),
    ],
)
def test_a_config_that_is_not_the_runs_is_refused(run, changes, message):
    with pytest.raises(InputError, match=message):
        imported(run(**changes))


def test_tasks_that_differ_in_their_second_condition_alone_are_not_called_the_same(run, tmp_path):
    iclprobe.save(imported(run([PLAIN, CLASSES])), folder := tmp_path / "saved")
    models = [iclprobe.load(folder, task=f"task-mixture,signs={own}") for own in ("exact", "noisy")]
    assert not iclprobe.compare(models, prompts=16)._page().context["same_task"]
