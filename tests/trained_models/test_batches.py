"""Blocks of steps drawn on a device. The CPU and `meta` stand in for it here; see tests/cuda."""

import pytest
import torch

from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.tasks import also_known
from iclprobe.trained_models.training import batches
from iclprobe.trained_models.training.batches import DeviceBatches
from iclprobe.trained_models.training.learner import Learner
from iclprobe.trained_models.training.recipe import Recipe

CPU, META = torch.device("cpu"), torch.device("meta")
RETRIEVAL = {"name": "sparse-retrieval", "m": 4, "examples": 3, "inputs": "gaussian"}


def recipe(task=RETRIEVAL, encoding="raw", seed=0, **training):
    parts = {"task": task, "model": {"n_layers": 1, "d_model": 8}, "encoding": {"name": encoding}}
    training = {"sampling": "device", "batch_size": 8} | training
    return Recipe.parse(parts | {"training": training, "seed": seed}, "recipe")


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(batches, "_BLOCK_STEPS", 3)


@pytest.fixture
def meta(monkeypatch):
    """It has no generator of its own."""
    real = torch.Generator
    monkeypatch.setattr(batches, "torch", type("Torch", (), {"Generator": lambda device: real()}))
    return META


@pytest.mark.parametrize("period", [0, 1, 2, 3, 5])
def test_each_step_has_new_prompts_of_its_own_stage_in_any_order(period):
    own, steps = recipe(curriculum_steps=period), range(12)
    forwards, backwards = DeviceBatches(own, CPU), DeviceBatches(own, CPU)
    drawn = torch.stack([forwards.at(step).hidden["x"] for step in steps])
    assert torch.equal(
        drawn, torch.stack([backwards.at(s).hidden["x"] for s in steps[::-1]]).flip(0)
    )
    assert drawn[..., -1].unique().numel() == 12 * 8 * 3
    live = [min(4, 2 + step // period) if period else 4 for step in steps]
    assert drawn[:, 0, 0].count_nonzero(dim=-1).tolist() == live


def test_another_seed_gives_other_prompts():
    first, second = (DeviceBatches(recipe(seed=seed), CPU).at(0) for seed in (0, 1))
    assert not torch.equal(first.values, second.values)


def test_the_cpu_ignores_the_setting():
    first, second = (Learner(recipe(sampling=one), CPU).batch() for one in ("cpu", "device"))
    assert torch.equal(first.values, second.values)


@pytest.mark.parametrize("encoding", ["raw", "labels-apart", "buckets", "fourier"])
@pytest.mark.parametrize(
    "name",
    ["sparse-retrieval", "vector-retrieval", "sparse-regression", "noise-mixture", "task-mixture"],
)
def test_nothing_is_left_on_the_cpu(name, encoding, meta):
    own = recipe({"name": name, "examples": 3}, encoding, targets="ideal")
    batch = DeviceBatches(own, meta).at(0)
    assert batch.targets.is_meta and own.encoding.encode(own.task, batch).is_meta
    assert DeviceBatches(own, CPU).at(0).targets.isfinite().all()  # No cache holds a meta tensor.


class ThroughNumpy(SparseRetrieval):
    name: str = "through-numpy"

    def tokens(self, x, y):
        return torch.from_numpy(super().tokens(x, y).numpy())


def test_a_task_that_needs_the_cpu_is_named(meta):
    with also_known([ThroughNumpy]), pytest.raises(InputError, match=r"cannot be sampled on meta"):
        DeviceBatches(recipe({"name": "through-numpy"}), meta).at(0)


@pytest.mark.parametrize(
    "settings", [{"task": {"name": "induction"}}, {"prompts": 9, "curriculum_steps": 0}]
)
def test_what_is_never_drawn_on_a_device_is_refused(settings):
    with pytest.raises(InputError, match='drop sampling = "device"'):
        recipe(**settings)
