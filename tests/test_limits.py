"""What would not fit in memory is run in parts, or refused before anything is allocated for it."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import iclprobe
from iclprobe.analysis.cli import main
from iclprobe.trained_models.base import memory
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.encodings import Buckets
from iclprobe.trained_models.tasks.regression import posteriors
from iclprobe.trained_models.tasks.specs import as_task
from iclprobe.trained_models.training import learner
from iclprobe.trained_models.training import recipe as recipes
from iclprobe.trained_models.training.learner import Learner

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
from iclprobe.analysis.cli import main
print([main(line.split()) for line in sys.argv[1:]])
"""
RECIPE = '[task]\nname = "sparse-retrieval"\n[model]\nn_layers = 1\nd_model = 32\n[training]\n'


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds a process to this cap")
def test_under_a_cap_of_2_gib(tmp_path):
    (tmp_path / "wide.toml").write_text(f"{RECIPE}steps = 1\nbatch_size = 65536\n")
    lines = [
        "probe construction:ridge,d=128,steps=128",
        "probe construction:one-sparse,m=50 --prompts 100000",
        "train wide.toml --device cpu",
        "probe construction:ridge,d=20,examples=2000,steps=2 --prompts 16",
    ]
    command = [sys.executable, "-c", CAPPED, *lines]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("[2, 2, 0, 2]\n"), done.stderr
    assert "parameters are past the limit" in done.stderr
    assert "over half of the 2.1 GB of memory here; use fewer prompts" in done.stderr
    assert "9 heads on a prompt of 2,000 tokens" in done.stderr


def test_a_batch_in_parts_has_the_gradient_of_the_whole(monkeypatch):
    tables = {"task": {"name": "sparse-retrieval"}, "model": {"n_layers": 2, "d_model": 8}}
    recipe = recipes.Recipe.parse(tables | {"training": {"batch_size": 10}}, "recipe")

    def gradients():
        (one := Learner(recipe, torch.device("cpu"))).advance()
        return {name: own.grad for name, own in one.parameters.items()}

    whole = gradients()
    monkeypatch.setattr(recipes, "_CHUNK_BYTES", 3 * recipe._activation_bytes)
    assert recipe.chunk_size(on_cpu=True) == 3
    torch.testing.assert_close(gradients(), whole)


@pytest.mark.parametrize("encoding", ["raw", "labels-apart", "buckets", "random", "fourier"])
def test_encoding_in_parts_changes_no_weight(encoding, tmp_path, monkeypatch):
    recipe = {
        "task": {"name": "sparse-retrieval"},
        "encoding": {"name": encoding},
        "model": {"n_layers": 1, "d_model": 4},
        "training": {"steps": 2, "batch_size": 5},
    }
    whole = iclprobe.train(recipe, tmp_path / "whole")
    monkeypatch.setattr(learner, "_ENCODED_AT_ONCE", 2 * whole.task.length * whole.shape.d_vocab)
    assert iclprobe.train(recipe, tmp_path / "parts").fingerprint() == whole.fingerprint()


def test_a_wide_code_is_never_worked_out_for_a_whole_batch(monkeypatch):
    tables = {"task": {"name": "sparse-retrieval"}, "model": {"n_layers": 1, "d_model": 4}}
    recipe = recipes.Recipe.parse(tables | {"encoding": {"name": "buckets", "epsilon": 0.002}}, "")
    sizes, code = [], Buckets.code
    monkeypatch.setattr(Buckets, "code", lambda self, x: sizes.append(len(x)) or code(self, x))
    Learner(recipe, torch.device("cpu")).advance()
    assert max(sizes) < sum(sizes) == recipe.training.batch_size


@pytest.mark.parametrize("name", ["linear-regression", "logistic-classification"])
def test_posteriors_and_estimators_are_the_same_in_parts(name, monkeypatch):
    task = as_task(f"{name},d=3,examples=5")
    batch = task.sample(7, stream(0))
    whole = task.ideal(batch), task.estimators(batch)
    monkeypatch.setattr(posteriors, "_COVARIANCES_AT_ONCE", 3 * 3**2)
    assert len([*posteriors.in_parts(batch.hidden["x"], batch.hidden["y"])]) == 3
    torch.testing.assert_close((task.ideal(batch), task.estimators(batch)), whole)


def test_linear_probes_count_the_streams_that_they_keep(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 2**31)
    with pytest.raises(iclprobe.InputError, match="GB of memory here; use fewer prompts"):
        iclprobe.linear_probes(iclprobe.load("construction:one-sparse"), prompts=50_000)


def test_gradients_that_would_not_fit_are_refused(monkeypatch):
    model = iclprobe.load("construction:logistic,examples=1000")
    monkeypatch.setattr(memory, "memory_limit", lambda: 2**29)
    with pytest.raises(iclprobe.InputError, match="gradients of 64 prompts of 1,000 tokens"):
        iclprobe.subspace_interchange(model, "L0.resid", prompts=16)
    with pytest.raises(iclprobe.InputError, match="one prompt of 1,000 tokens"):
        iclprobe.attribute(model, prompts=2)


def test_training_counts_the_prompts_of_its_curve(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 2**29)
    task = {"name": "vector-retrieval", "m": 200, "examples": 400}
    recipe = {"task": task, "model": {"n_layers": 1, "d_model": 4}, "training": {"batch_size": 2}}
    with pytest.raises(iclprobe.InputError, match="the curve's prompts"):
        iclprobe.train(recipe, tmp_path)


def test_what_is_held_already_counts_against_an_exact_size(tmp_path, monkeypatch):
    (tmp_path / "status").write_text("Name:\tpython\nVmData:\t 900 kB\nRssAnon:\t 400 kB\n")
    monkeypatch.setattr(memory, "_STATUS", tmp_path / "status")
    monkeypatch.setattr(memory, "memory_limit", lambda: 1024 * 1000)
    memory.require_room(1024 * 600, "it", "shrink it")
    caps = {memory.resource.RLIMIT_DATA: (1024 * 1000, -1)}
    monkeypatch.setattr(memory.resource, "getrlimit", lambda kind: caps.get(kind, (-1, -1)))
    with pytest.raises(iclprobe.InputError, match="is left of the"):
        memory.require_room(1024 * 101, "it", "shrink it")


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_a_failed_allocation_is_one_line(allocate, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Learner, "__init__", lambda *_: allocate(2**58))
    assert main(["train", "retrieval-mixed", "--out", str(tmp_path)]) == 2
    said = capsys.readouterr().err
    assert said.startswith("iclprobe: out of memory; ") and said.count("\n") == 1


@pytest.mark.parametrize("call", [iclprobe.patch, iclprobe.ablate, iclprobe.interchange])
def test_an_intervention_on_too_many_prompts_is_refused(call, random_model):
    with pytest.raises(iclprobe.InputError, match="GB of memory here; use fewer prompts"):
        call(random_model(), "L1.resid", prompts=10**12)


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("shapes = [{}, { n_heads = 32 }]", "prompts must be at most 3,906"),
        ("tasks = [{}, { m = 300 }]", "use fewer prompts"),
        ("shapes = [{}, { d_model = 2048 }]", "use a smaller model"),
    ],
)
def test_a_sweep_checks_its_limits_first(block, message, options, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 4 * 10**9)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    grid = tmp_path / "grid.toml"
    grid.write_text(f'base = "retrieval-mixed"\nprompts = 5000\n[[grid]]\n{block}\n')
    assert main(["sweep", str(grid), "--out", str(tmp_path / "out"), *options]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("own", "caps"),
    [
        ("0::/", {"memory.max": 1000}),
        ("0::/job/step/task", {"job/memory.max": 1000, "job/step/task/memory.max": "max"}),
        ("0::/job", {"memory.max": 1000, "job/memory.max": 2000, "other/memory.max": 1}),
        ("5:cpu:/a\n4:memory:/job/step", {"memory/job/memory.limit_in_bytes": 1000}),
        ("4:memory:/as/the/host:sees/it", {"memory/memory.limit_in_bytes": 1000}),
    ],
)
def test_the_lowest_cap_on_a_job_or_container_holds(own, caps, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.memory_limit() > 10**9
    for name, content in (caps | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.memory_limit() == 1000
