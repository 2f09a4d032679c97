"""The release's names, signatures and command line."""

import json
import re
from functools import reduce
from importlib import import_module

import pytest
import torch
from release import observed
from release.compatible import FROZEN, STORED, broken_calls, frozen, lost

import iclprobe

LINES = [
    re.fullmatch(r"([\w.]+)(?:\((.*)\))?", line).groups()
    for line in (FROZEN / "signatures.txt").read_text().splitlines()
    if line and not line.startswith("#")
]
NAMES = {name: parameters for name, parameters in LINES if name.startswith("iclprobe.")}
MEMBERS = {name: parameters for name, parameters in LINES if name not in NAMES}
TASKS = [name.rpartition(".")[2] for name in NAMES if name.startswith("iclprobe.tasks.")]


@pytest.fixture(scope="module")
def instances():
    """Members are looked up on objects, so a field may become a property."""
    from iclprobe import weights

    model, findings = iclprobe.load(observed.RETRIEVAL), observed.findings(observed.RETRIEVAL)
    plan, role = weights.Blueprint(model.task), iclprobe.roles_for(model.task)[0]
    site, tasks = iclprobe.Site("z", 0, 0), [getattr(iclprobe.tasks, name)() for name in TASKS]
    objects = [
        *(model, findings, plan, plan.token("value"), role, role.test, site, *tasks),
        *(weights.Buckets(), weights.Fourier(), weights.RandomVectors()),
        model.task.sample(2, observed.seeded(0)),
        iclprobe.Edge(site, iclprobe.Site("readout")),
        iclprobe.compare([model, iclprobe.load(STORED / "trained")], prompts=16),
        iclprobe.discover_circuit(model, ["embed -> L3H0.v"], prompts=16),
        iclprobe.Segmentation(":", ";", [], None, None, None, False, [], findings.verdicts),
    ]
    found = {type(one).__name__: [one] for one in objects}
    return found | {
        "Task": tasks,
        "separation": [weights.separation(weights.Fourier(), torch.ones(2))],
    }


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_takes_the_calls_that_it_took(name):
    home, _, last = name.rpartition(".")
    module = import_module(home)
    assert last in module.__all__
    found = getattr(module, last)
    assert NAMES[name] is None or broken_calls(NAMES[name], found) == []


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if "figures" in n else n for n in MEMBERS]
)
def test_a_documented_member_is_there_and_takes_the_calls_that_it_took(name, instances):
    owner, *path = name.split(".")
    for instance in instances[owner]:
        found = reduce(getattr, path, instance)
        if MEMBERS[name] is None:
            assert not hasattr(found, "__self__"), "it has become a method"
        else:
            assert broken_calls(MEMBERS[name], found) == []


def test_classes_keep_their_public_bases():
    assert issubclass(iclprobe.InputError, ValueError)
    assert all(issubclass(getattr(iclprobe.tasks, name), iclprobe.Task) for name in TASKS)


def test_every_command_argument_and_flag_is_there_with_its_default():
    then, now = frozen("command_line"), observed.command_line()
    assert lost(then, now) == []
    new = [key for key in now if key not in then and key.split()[0] in then]
    assert [key for key in new if now[key][1] == "required"] == []


@pytest.mark.parametrize("command", frozen("listings"))
def test_a_listing_has_every_name_that_it_had(command, capsys):
    observed.run(*command.split())
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert lost(frozen("listings")[command], listed) == []


@pytest.mark.parametrize(("name", "task"), frozen("zoo").items())
def test_a_zoo_name_is_a_model_of_the_same_task(name, task):
    assert lost(task, iclprobe.load(name).task.model_dump(mode="json")) == []


@pytest.mark.parametrize(("name", "defaults"), frozen("constructions").items())
def test_a_construction_keeps_its_parameters_and_their_defaults(name, defaults):
    bare, spelt = (iclprobe.load(f"construction:{name}{rest}") for rest in ("", f",{defaults}"))
    assert bare.task == spelt.task
    torch.testing.assert_close(dict(bare.weights), dict(spelt.weights), rtol=1e-4, atol=1e-6)


def test_a_recipe_keeps_its_keys_and_their_defaults(tmp_path):
    least = {"task": {"name": "sparse-retrieval"}, "model": {"n_layers": 1, "d_model": 4}}
    iclprobe.train(least | {"training": {"steps": 1}}, tmp_path, device="cpu")
    record = json.loads((tmp_path / "config.json").read_text())["training"]
    assert lost(frozen("recipe"), record["recipe"]) == []
    assert {"step", "seconds", "cpu_seconds", "device", "torch"} <= set(record)
