from itertools import combinations

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models import zoo
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.training import soap
from iclprobe.trained_models.training.learner import Learner, initial_weights
from iclprobe.trained_models.training.recipe import Recipe, read_recipe

CPU = torch.device("cpu")
RETRIEVAL = {"name": "sparse-retrieval", "m": 4, "examples": 3}


def recipe(task=RETRIEVAL, model=None, encoding="raw", **training):
    parts = {"task": task, "model": {"n_layers": 1, "d_model": 8} | (model or {})}
    return Recipe.parse(parts | {"encoding": {"name": encoding}, "training": training}, "recipe")


@pytest.mark.parametrize("longest", [100, 3])
def test_soap_takes_the_librarys_steps(longest, monkeypatch):
    """The gradients have full rank along each axis, or the first bases would be arbitrary."""
    from pytorch_optimizer import SOAP  # The 4.x environment has none.

    monkeypatch.setattr(soap, "_MAX_AXIS", longest)
    generator, shapes = stream(0), [(3, 3), (2, 3, 4), (3, 3), (1, 4, 4), (2, 3, 4)]
    ours = [torch.randn(shape, generator=generator) for shape in shapes]
    theirs, settings = [one.clone() for one in ours], {"betas": (0.9, 0.95), "eps": 1e-8}
    optimizers = [
        soap.Soap(ours, **settings),
        SOAP(theirs, weight_decay=0.0, max_precondition_dim=longest, **settings),
    ]
    start = ours[0].clone()
    for _ in range(3 * soap.RENEW_EVERY + 5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn(one.shape, generator=generator) + 0.5
        optimizers[0].observe()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.05
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert (ours[0] - start).abs().max() > 0.3


@pytest.mark.parametrize("stage", [0, 1, 5])
def test_the_ideal_targets_of_retrieval_average_the_live_subsets_that_fit(stage):
    task = RETRIEVAL | {"m": 5, "sparsity": 2}
    learner = Learner(recipe(task, targets="ideal", curriculum_steps=1, batch_size=16), CPU)
    learner.step = stage
    batch, live = learner.batch(), range(max(0, 2 - stage), 5)
    labels = batch.values[batch.mask("labels")].view(16, 3)
    for x, y, found in zip(batch.hidden["x"], labels, batch.targets, strict=True):
        sums = [x[:, list(subset)].sum(dim=1) for subset in combinations(live, 2)]
        for seen in range(3):
            fitting = [own[seen] for own in sums if torch.allclose(own[:seen], y[:seen])]
            assert found[seen] == pytest.approx(sum(fitting) / len(fitting))


@pytest.mark.parametrize(
    "task",
    [
        {"name": "noise-mixture", "d": 4, "examples": 6},
        {"name": "sparse-regression", "d": 4, "examples": 6},
        {"name": "task-mixture", "d": 4, "examples": 6},
    ],
    ids=lambda task: task["name"],
)
def test_an_ideal_target_is_the_labels_mean_in_the_first_stage(task):
    """Then both give the same expected gradient: the label's error is unrelated to the target."""
    labelled, ideal = (
        Learner(recipe(task, targets=targets, batch_size=8192), CPU).batch()
        for targets in ("labels", "ideal")
    )
    assert torch.equal(labelled.values, ideal.values)
    errors = labelled.targets - ideal.targets
    for moment in (errors, errors * ideal.targets):
        assert moment.mean().abs() < 4 * moment.mean(dim=1).std() / 8192**0.5
    assert errors.square().mean() < 0.8 * labelled.targets.var()


class OwnCurriculum(SparseRetrieval):
    name: str = "own-curriculum"

    def sample_stage(self, prompts, generator, stage):
        return self.sample(prompts, generator, "rademacher")


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"name": "induction"}, "a loss or read-out of its own"),
        ({"name": "logistic-classification"}, "no stage_ideal"),
        (OwnCurriculum(), "no stage_ideal"),
    ],
)
def test_ideal_targets_are_refused_where_they_could_be_wrong(task, message):
    with pytest.raises(InputError, match=message):
        recipe(task, targets="ideal")
    if "stage" in message:
        assert recipe(task, targets="ideal", curriculum_steps=0)


def test_labels_apart_have_a_channel_of_their_own():
    own = recipe(encoding="labels-apart")
    batch = own.task.sample(4, stream(0))
    features = own.encoding.encode(own.task, batch).view(4, 3, 5, 2)
    assert torch.equal(features[:, :, :4, 0], batch.hidden["x"])
    assert torch.equal(features[:, :, 4, 1], batch.targets)
    assert not features[:, :, :4, 1].any() and not features[:, :, 4, 0].any()
    assert Learner(own, CPU).weights()["embed.W_E"].shape == (2, 8)


def test_the_literal_recipe_starts_and_steps_as_the_papers_code_does():
    literal = read_recipe(zoo.recipes()["retrieval-paper-literal"])
    schedule = literal.training
    weights = initial_weights(literal.model, stream(0), schedule.initialisation)
    sizes = {"mlp.W_in": 128, "mlp.b_in": 512, "mlp.W_out": 512, "mlp.b_out": 128, "attn.b_Q": 128}
    sizes = {f"blocks.0.{name}": n for name, n in sizes.items()} | {"pos_embed.W_pos": 30}
    for name, n in sizes.items():
        assert 0.9 < weights[name].abs().max() * n**0.5 <= 1, name
    assert "ln_final.w" not in weights and schedule.betas == (0.9, 0.98)
    rates = [schedule.rate(step) / 1e-4 for step in (80_000, 160_000, 320_000, 480_000, 799_999)]
    assert rates == pytest.approx([0.5, 1, (1 + 0.5**0.5) / 2, 0.5, 0], abs=1e-4)


def test_a_clip_of_zero_leaves_the_gradient_alone():
    def size(clip):
        learner = Learner(recipe(clip=clip), CPU)
        learner.advance()
        return torch.cat([one.grad.flatten() for one in learner.parameters.values()]).norm()

    assert size(0) == size(1e9) > size(0.01) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(("precision", "setting"), [("float32", "ieee"), ("tf32", "tf32")])
def test_a_recipes_precision_holds_in_its_steps_alone(precision, setting):
    learner, matmul = Learner(recipe(precision=precision), CPU), torch.backends.cuda.matmul
    before, seen = matmul.fp32_precision, []
    learner.parameters["embed.W_E"].register_hook(lambda _: seen.append(matmul.fp32_precision))
    learner.advance()
    assert seen == [setting] and matmul.fp32_precision == before


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("model", [{}, {"positional_embedding_type": "rotary"}])
def test_the_step_that_a_gpu_records_is_the_plain_one_and_asks_for_no_value(model):
    """These calls read a tensor's value or make one from a list, which a graph cannot record."""
    barred = {"_local_scalar_dense", "nonzero", "lift_fresh", "is_nonzero", "equal"}
    plain, recorded = (Learner(recipe(model=model, optimizer="adam"), CPU) for _ in range(2))
    recorded.replay = recorded.recorded_step
    for _ in range(2):
        with Calls() as usual:
            plain.advance()
        recorded.advance()
    gradients = ([one.grad for one in own.parameters.values()] for own in (plain, recorded))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
    batch = recorded.batch()
    inputs = batch.values.float(), batch.targets.float()
    with Calls() as calls:
        recorded.recorded_step(*inputs)
    assert usual.names & barred and not calls.names & barred
