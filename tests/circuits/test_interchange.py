import pytest
import torch

from iclprobe.analysis.loading import construct
from iclprobe.circuits import subspace
from iclprobe.circuits.interchange import Donors, interchange
from iclprobe.circuits.subspace import subspace_interchange
from iclprobe.tasks import SparseRetrieval, VectorRetrieval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks import Task


@pytest.fixture(scope="module")
def construction():
    return construct("one-sparse")


@pytest.mark.parametrize("task", [SparseRetrieval(sparsity=2), VectorRetrieval()])
def test_joining_keeps_one_context_and_the_other_query(task):
    context, query = (task.sample(8, stream(seed), "gaussian") for seed in (0, 1))
    joined, inputs = task.join(context, query), query.mask("query-inputs")
    earlier = context.example_of < task.examples - 1
    assert torch.equal(joined.values[earlier], context.values[earlier])
    assert torch.equal(joined.values[inputs], query.values[inputs])
    answer = (query.hidden["x"][:, -1] * context.hidden["hypothesis"]).sum(dim=-1)
    torch.testing.assert_close(task.ideal(joined)[:, -1], answer)


@pytest.mark.parametrize("condition", ["gaussian", "rademacher"])
def test_applying_copying_and_erasing_are_told_apart(condition):
    task = SparseRetrieval()
    donors = Donors.sample(task, condition, 1024, stream(0))
    base, donor = donors.pairs.base, donors.donor
    answers = [task.ideal(donors.pairs.other), task.ideal(donor), task.context_free(base)]
    answers += [0 * answers[0], task.ideal(task.join(base, donor))]
    table = donors.effects(torch.stack([(a - task.ideal(base))[:, -1] for a in answers], dim=1))
    assert list(table["applied"]) == pytest.approx([1, 0, 0, 0, 0], abs=0.1)
    assert list(table["copied"]) == pytest.approx([0, 1, 0, 0, 0], abs=0.1)
    assert list(table["effect"]) == pytest.approx([1, 0.5, 0.5, 0.5, 0.5], abs=0.1)


def test_the_intervals_cover_the_truth_about_as_often_as_they_should():
    task = SparseRetrieval()
    donors = Donors.sample(task, "gaussian", 256, stream(0))
    noise = torch.randn(256, 200, generator=stream(1), dtype=torch.float64)
    table = donors.effects(0.3 * donors.pairs.gap[:, None] + noise)
    for name, truth in (("applied", 0.3), ("copied", 0.0)):
        assert 0.88 < ((table[f"{name}_low"] < truth) & (truth < table[f"{name}_high"])).mean() < 1


def test_the_constructions_hypothesis_lives_in_the_labels_until_it_is_broadcast(construction):
    table = interchange(construction, condition="gaussian", prompts=256)
    assert len(table) == 4 * len(construction.task.regions)
    applied, copied = table.query("applied > 0.2"), table.query("copied > 0.2")
    assert list(applied["site"]) == ["L1.resid@context-labels", "L2.resid@context-labels"]
    assert list(applied["layer"]) == [1, 2]
    assert set(applied["positions"]) == {"context-labels"}
    assert [*applied["applied"], *applied["effect"]] == pytest.approx([1] * 4, abs=0.01)
    # The query's tokens then hold the hypothesis, but the donor's inputs too.
    assert list(copied["site"]) == ["L3.resid@query-inputs"]
    assert copied["copied"].item() == pytest.approx(1, abs=0.01)


def test_the_broadcast_head_carries_the_hypothesis_without_the_inputs(construction):
    sites = ["L2H0.z@query-inputs", ["L0.resid@context-inputs", "L0.resid@context-labels"]]
    table = interchange(construction, sites, prompts=64)
    assert list(table["applied"]) == pytest.approx([1] * 4, abs=0.01)
    assert list(table["positions"].isna()) == [False, True] * 2


@pytest.mark.parametrize(
    ("site", "whole"), [("L2.resid@context-labels", 1), ("L3.resid@query-inputs", 0)]
)
def test_a_small_subspace_of_the_construction_carries_the_hypothesis(construction, site, whole):
    options = {"condition": "gaussian", "prompts": 128}
    table = subspace_interchange(construction, site, rank=5, steps=40, **options)
    assert list(table["subspace"]) == ["learned", "random", "whole"]
    assert list(table["rank"]) == [5, 5, construction.shape.d_model]
    assert list(table["applied"]) == pytest.approx([1, 0, whole], abs=0.2)
    plain = interchange(construction, site, **options)
    assert table["effect"][2] == pytest.approx(plain["effect"].item(), abs=1e-3)


@pytest.mark.slow
def test_descent_finds_the_subspace_without_hidden_variables(construction, monkeypatch):
    monkeypatch.setattr(SparseRetrieval, "variables", Task.variables)
    site, options = "L3.resid@query-inputs", {"condition": "gaussian", "prompts": 128}
    table = subspace_interchange(construction, site, rank=6, steps=120, **options)
    assert table["applied"][0] > 0.8


def test_no_subspace_is_found_where_there_is_no_hypothesis(construction):
    site, options = "L1.resid@query-inputs", {"condition": "gaussian", "prompts": 128}
    table = subspace_interchange(construction, site, steps=20, **options)
    assert table["applied"].abs().max() < 0.2


def test_the_subspace_is_measured_on_prompts_that_training_never_saw(random_model, monkeypatch):
    swapped, measured, seen = subspace._swapped, subspace.swap_changes, {True: set(), False: set()}

    def in_training(model, site, basis, base, donor):
        seen[True] |= set(base.values[:, 0, 0].tolist())
        return swapped(model, site, basis, base, donor)

    def in_measuring(model, base, donor, swaps):
        seen[False] |= set(base.values[:, 0, 0].tolist())
        return measured(model, base, donor, swaps)

    monkeypatch.setattr(subspace, "_swapped", in_training)
    monkeypatch.setattr(subspace, "swap_changes", in_measuring)
    subspace_interchange(random_model(), "L1.resid", steps=2, condition="gaussian", prompts=64)
    assert seen[True] and seen[False] and not seen[True] & seen[False]
