import subprocess
import sys
from pathlib import Path

import pytest
import torch

from iclprobe.tasks import SparseRetrieval


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    """The benchmarks are not installed with the package."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2])


@pytest.mark.slow
@pytest.mark.parametrize("component", ["resid", "z"])
@pytest.mark.parametrize("peer", ["transformer_lens", "tuned_hooks", "nnsight"])
def test_every_peer_answers_the_same_question(random_model, component, peer):
    from benchmarks import node_sweeps

    model = random_model(task=SparseRetrieval(m=2, examples=2))
    sweep, hooked = node_sweeps.Sweep.over(model, component, 4), model.hooked()
    if peer == "nnsight":
        hooked = pytest.importorskip("nnsight").NNsight(hooked)
    theirs = getattr(node_sweeps, peer)(sweep, hooked)
    assert theirs.abs().max() > 1e-3
    torch.testing.assert_close(node_sweeps.ours(sweep), theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize("answer", [[1.0, 2.001], [1.0, torch.nan], [1.0]])
def test_a_peer_that_disagrees_stops_the_race(answer):
    from benchmarks.measure import race

    with pytest.raises(RuntimeError, match="peer differs"):
        race("x", {"ours": lambda: torch.tensor([1.0, 2.0]), "peer": lambda: torch.tensor(answer)})


def test_products_in_place_are_counted():
    from benchmarks.measure import matmul_flops

    left, right = torch.ones(2, 3), torch.ones(3, 5)
    assert matmul_flops(lambda: (left @ right).addmm_(left, right)) == 2 * (2 * 2 * 3 * 5)


def test_a_commands_memory_includes_its_workers():
    from benchmarks.commands import process_cost

    worker = "import time; held = b'x' * 2**27; time.sleep(1)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])"
    assert process_cost([sys.executable, "-c", parent])["peak_mb"] > 128


def test_a_command_that_fails_has_no_cost():
    from benchmarks.commands import process_cost

    with pytest.raises(RuntimeError, match="failed:\nthe cause"):
        process_cost([sys.executable, "-c", "raise SystemExit('the cause')"])


@pytest.mark.slow
def test_the_release_that_is_timed_is_not_todays_code():
    from benchmarks import release

    is_there = ["git", "cat-file", "-e", release.RELEASE]
    if subprocess.run(is_there, cwd=Path(__file__).parent, capture_output=True).returncode:
        pytest.skip("this copy has no history")
    with release.side_by_side() as commands:
        assert commands["ours"]("train", "--seeds", "0", "--help")["seconds"] > 0
        with pytest.raises(RuntimeError, match="No such option"):
            commands[release.RELEASE]("train", "--seeds", "0", "--help")


@pytest.mark.slow
def test_both_trainers_reach_the_same_model():
    from benchmarks import training

    recipe = training.papers_recipe()
    small = recipe.model.model_copy(update={"n_layers": 2, "d_model": 8, "d_head": 8})
    recipe, cpu = recipe.model_copy(update={"model": small}), torch.device("cpu")
    ours, theirs = (call() for call in training.contenders(recipe, cpu).values())
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
