"""Training on a GPU: the CPU's steps, replayed as a graph, with no waiting."""

import pytest
import torch
from scipy.stats import ks_2samp

import iclprobe
from iclprobe.analysis.cli import main
from iclprobe.trained_models import zoo
from iclprobe.trained_models.base.devices import own_stream
from iclprobe.trained_models.training import run, soap
from iclprobe.trained_models.training.learner import Learner
from iclprobe.trained_models.training.recipe import Recipe

pytestmark = pytest.mark.cuda

CUDA = torch.device("cuda")
RETRIEVAL = {"name": "sparse-retrieval", "m": 3, "examples": 3}
MODELS = {
    "plain": {},
    "paper-block": {"norm_placement": "stream-before", "act_fn": "gelu_new"},
    "llama": {"positional_embedding_type": "rotary", "n_heads": 2, "normalization_type": "RMS"},
}


def recipe(task=RETRIEVAL, model=None, seed=0, **training):
    training = {"steps": 25, "warmup_steps": 5, "curriculum_steps": 10} | training
    parts = {"task": task, "model": {"n_layers": 2, "d_model": 16} | (model or {}), "seed": seed}
    return Recipe.parse(parts | {"training": training}, "recipe")


@pytest.fixture(autouse=True)
def recordable():
    with own_stream(CUDA):
        yield


def stepped(learner, steps):
    for _ in range(steps):
        learner.advance()
    return {name: weight.detach().cpu() for name, weight in learner.weights().items()}


@pytest.mark.parametrize(
    ("task", "model"),
    [
        *((RETRIEVAL, model) for model in MODELS.values()),
        ({"name": "task-mixture", "d": 3, "examples": 4}, {}),
        ({"name": "induction", "span": 2, "vocabulary": 8}, {}),
    ],
)
def test_adam_takes_the_cpus_steps(task, model):
    """A large epsilon, or Adam would magnify the rounding in gradients that are truly 0."""
    own = recipe(task, model, optimizer="adam", epsilon=1e-4)
    start, expected = (stepped(Learner(own, torch.device("cpu")), steps) for steps in (0, 25))
    torch.testing.assert_close(stepped(Learner(own, CUDA), 25), expected, atol=1e-4, rtol=0)
    assert max((expected[name] - start[name]).abs().max() for name in start) > 1e-2


@pytest.mark.parametrize("optimizer", ["soap", "adam"])
@pytest.mark.parametrize("model", MODELS.values(), ids=list(MODELS))
def test_a_replayed_step_is_the_plain_one(model, optimizer):
    replayed, plain = (Learner(recipe(model=model, optimizer=optimizer), CUDA) for _ in range(2))
    plain.replay = lambda *inputs: plain.recorded_step(*(one.to(CUDA) for one in inputs))
    torch.testing.assert_close(stepped(replayed, 25), stepped(plain, 25), atol=0, rtol=0)


@pytest.mark.parametrize("sampling", ["cpu", "device"])
@pytest.mark.parametrize("optimizer", ["soap", "adam"])
def test_a_step_never_waits_for_the_gpu(optimizer, sampling):
    stepped(learner := Learner(recipe(optimizer=optimizer, sampling=sampling), CUDA), 5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(soap.RENEW_EVERY):
            learner.advance()
        with pytest.raises(RuntimeError, match="synchronizing"):
            learner.require_finite(learner.step)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_tf32_rounds_the_gradient_only_where_it_is_asked_for():
    def gradient(device, precision):
        learner = Learner(recipe(model={"d_model": 64}, precision=precision), torch.device(device))
        learner.advance()
        return torch.cat([one.grad.flatten().cpu() for one in learner.parameters.values()])

    exact = gradient("cpu", "float32")
    errors = [(gradient("cuda", one) - exact).norm() / exact.norm() for one in ("float32", "tf32")]
    assert errors[0] < 1e-5 < errors[1] < 1e-2


@pytest.mark.parametrize("name", ["sparse-retrieval", "sparse-regression", "task-mixture"])
def test_the_gpu_draws_the_cpus_distribution(name):
    own = recipe({"name": name, "examples": 4}, sampling="device", targets="ideal", batch_size=8192)
    found, expected = (Learner(own, device).batch() for device in (CUDA, torch.device("cpu")))
    assert found.values.is_cuda
    for part in ("values", "targets"):
        first, second = (getattr(one, part).flatten(1).cpu() for one in (found, expected))
        tests = ks_2samp(first.float(), second.float())
        assert tests.pvalue.min() * len(tests.pvalue) > 1e-4


@pytest.mark.parametrize(("optimizer", "sampling"), [("soap", "cpu"), ("adam", "device")])
def test_runs_side_by_side_end_as_they_do_alone_and_resumed(optimizer, sampling, tmp_path):
    def stop(step, curve):
        if step == 14:
            raise KeyboardInterrupt

    settings = {"optimizer": optimizer, "sampling": sampling, "evaluate_every": 12}
    recipes = [recipe(seed=seed, **settings) for seed in range(3)]
    runs = {tmp_path / str(one.seed): (one, lambda step, curve: None) for one in recipes}
    run.train_together(runs, resume=False, overwrite=False, device="cuda")
    for folder, (one, _) in runs.items():
        with pytest.raises(KeyboardInterrupt):
            run.train(one, alone := folder.with_suffix(".alone"), device="cuda", on_step=stop)
        found = run.train(one, alone, device="cuda", resume=True)
        assert found.fingerprint() == iclprobe.load(folder).fingerprint()


@pytest.mark.parametrize(("first", "then"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_run_goes_on_on_another_device(first, then, tmp_path):
    def stop(step, curve):
        if step == 13:
            raise KeyboardInterrupt

    own = recipe(steps=19, evaluate_every=12, epsilon=1e-4)
    with pytest.raises(KeyboardInterrupt):
        run.train(own, tmp_path / "moved", device=first, on_step=stop)
    moved = run.train(own, tmp_path / "moved", device=then, resume=True)
    expected = run.train(own, tmp_path / "stayed", device=first)
    torch.testing.assert_close(moved.weights, expected.weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("optimizer", ["soap", "adam"])
def test_a_run_that_diverges_is_stopped(optimizer, tmp_path):
    model = {"normalization_type": None, "n_layers": 6}
    wild = recipe(model=model, optimizer=optimizer, learning_rate=1e3, clip=0)
    with pytest.raises(iclprobe.InputError, match=r"diverged at step \d;"):
        run.train(wild, tmp_path, device="cuda")


@pytest.mark.parametrize("name", zoo.recipes())
def test_every_shipped_recipe_trains(name, tmp_path):
    assert main(["train", name, "--steps", "6", "--seeds", "0,1", "--out", str(tmp_path)]) == 0
    record = iclprobe.load(tmp_path / "seed1").config.training
    assert (record["device"], record["step"]) == ("cuda", 6)
