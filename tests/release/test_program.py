"""Programs as the release's manual wrote them: a task, a role and weights of one's own."""

import runpy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from release import observed
from release.compatible import STORED, frozen, lost

import iclprobe
from iclprobe.tasks import SparseRetrieval
from iclprobe.weights import Blueprint, stack

PLUGIN = STORED / "recall.py"


@pytest.fixture(scope="module")
def plugin():
    return runpy.run_path(str(PLUGIN))


def test_a_checkpoint_of_ones_own_task_opens_and_is_probed(plugin):
    model = iclprobe.load(STORED / "recall", tasks=[plugin["Recall"]])
    assert lost(frozen("predictions")["recall"], observed.predictions(model), 1e-4) == []
    findings = iclprobe.probe(model, plugin["roles"], prompts=16)
    assert "key-match" in set(findings.verdicts["role"])


def test_a_theory_is_written_as_weights(plugin):
    task = plugin["Recall"]()
    plan = Blueprint(task)
    key, value = plan.token("key", slice(task.keys)), plan.token("value", slice(task.keys, None))
    is_query = plan.position("is-query", torch.arange(task.length) == task.keys)
    scores = [(40 * key @ torch.eye(task.keys), plan["key"]), (-100, is_query)]
    found = plan.attend("found", scores, value, plays=[("key-match", "query")])
    parts = plan.relu("parts", stack(found, -found))
    model = plan.assemble(((1 + parts[0]) * 2 - 2 * parts[1:].sum() - 2) / 2, name="by-hand")

    batch = task.sample(16, observed.seeded(0))
    torch.testing.assert_close(model.predict(batch), task.ideal(batch), rtol=0, atol=1e-4)
    assert model.config.circuit.heads("key-match", "query") == ((0, 0),)


def test_sites_and_edges_are_written_as_they_were():
    site = iclprobe.Site("pattern", 1, 0, "query-prediction")
    edge = iclprobe.Edge(iclprobe.Site("z", 0, 0), iclprobe.Site("k", 1, 1))
    assert (str(site), str(edge)) == ("L1H0.pattern@query-prediction", "L0H0.z -> L1H1.k")
    model = iclprobe.load(STORED / "trained")
    for call, objects, text in [
        (iclprobe.patch, [site], str(site)),
        (iclprobe.patch, [[site, "L0.mlp@3,7"]], f"{site} + L0.mlp@3,7"),
        (iclprobe.patch_edges, [edge], str(edge)),
    ]:
        assert call(model, objects, prompts=16).equals(call(model, text, prompts=16))


@pytest.mark.slow
def test_the_command_takes_the_plugin(tmp_path):
    words = ("probe", STORED / "recall", "--plugin", PLUGIN, "--prompts", 16)
    observed.run(*words, "--out", tmp_path)
    assert "key-match" in (tmp_path / "tables/verdicts.csv").read_text()


def test_positions_may_be_any_sequence_and_a_batch_may_be_empty():
    model = iclprobe.load(STORED / "one-sparse")
    mask = np.arange(6) % 3 == 2
    forms = (2, 5), [2, 5], np.array([2, 5]), mask, tuple(mask.tolist())
    sites = [iclprobe.Site("z", 0, 0, own) for own in forms]
    assert iclprobe.patch(model, sites, prompts=16).groupby("site").ngroups == 1
    assert model.predict(model.task.sample(2, torch.Generator())[:0]).shape == (0, 2)


@pytest.mark.lens
def test_a_subclass_may_add_its_parents_roles_and_a_batch_fields_of_its_own():
    class Mine(SparseRetrieval):
        name: str = "mine"
        unrelated: int = 3

    @dataclass(frozen=True)
    class Noted(iclprobe.Batch):
        note: str

    model = iclprobe.load(STORED / "one-sparse", task=Mine(m=2, examples=2))
    own = iclprobe.roles_for(SparseRetrieval(m=2, examples=2))
    roles = [own[0], *iclprobe.roles_for(model.task), *own[1:]]
    found = iclprobe.compare([model, model], roles, prompts=16).findings[model.name].roles
    assert all(judged is given for judged, given in zip(found, own, strict=True))
    assert [iclprobe.Role(**vars(role)) for role in found] == own
    assert Noted(*[None] * 5, "a note").note == "a note"
