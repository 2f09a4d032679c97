from dataclasses import replace

import pytest
import torch

from iclprobe.analysis.loading import construct
from iclprobe.analysis.theory import roles_for
from iclprobe.circuits.constructions.disguises import rotated, shuffled
from iclprobe.circuits.constructions.retrieval.controls import CONTROLS
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading.checkpoint import read_checkpoint, save
from iclprobe.trained_models.network.hooks import attention_patterns


def excess(model, condition):
    batch = model.task.sample(64, stream(0), condition)
    return float((model.predict(batch) - model.task.ideal(batch))[:, 1:].square().mean())


def without(model, heads):
    weights = {name: weight.clone() for name, weight in model.weights.items()}
    for layer, head in heads:
        weights[f"blocks.{layer}.attn.W_O"][head] = 0
    return replace(model, weights=weights)


def duplicated(model):
    (entry,) = (entry for entry in model.config.circuit.roles if len(entry.heads) > 1)
    return entry


@pytest.mark.parametrize("name", CONTROLS)
def test_a_control_solves_the_task_and_is_bayes_where_it_claims_uniformity(name):
    for seed in range(4):
        model = CONTROLS[name](seed)
        assert excess(model, "gaussian") < (0.02 if name == "noisy" else 1e-6)
        if model.config.circuit.uniform:
            assert excess(model, "rademacher") < (0.02 if name == "noisy" else 1e-6)
        elif model.config.circuit.uniform is False:
            assert excess(model, "rademacher") > 0.1


@pytest.mark.parametrize("name", sorted(CONTROLS.keys() - {"noisy"}))
def test_the_heads_outside_the_declared_circuit_do_nothing(name):
    model = CONTROLS[name](0)
    circuit = model.config.circuit
    used = {(e.source.layer, e.source.head) for e in circuit.edges + circuit.position_edges}
    batch = model.task.sample(32, stream(0))
    pruned = without(model, set(model.shape.heads) - used)
    torch.testing.assert_close(pruned.predict(batch), model.predict(batch), atol=1e-3, rtol=0)
    for entry in circuit.roles:
        assert excess(without(model, entry.heads), "gaussian") > 0.1


@pytest.mark.lens
@pytest.mark.parametrize("name", CONTROLS)
def test_the_declared_heads_have_their_roles_patterns(name):
    model = CONTROLS[name](1)
    batch = model.task.sample(16, stream(0), "gaussian")
    patterns = attention_patterns(model, batch).double()
    for role in roles_for(model.task):
        predicted = role.predicted(batch)
        for layer, head in model.config.circuit.heads(role.name, role.queries):
            seen = patterns[:, layer, head] * (1 - role.ignores_self * torch.eye(model.task.length))
            overlap = torch.minimum(seen / seen.sum(-1, keepdim=True), predicted).sum(-1)
            assert overlap[predicted.any(-1)].mean() > 0.9


def test_a_backup_is_enough_alone_and_a_share_of_a_split_is_not():
    for seed in range(6):
        for name, enough in (("backup", True), ("split", False)):
            model = CONTROLS[name](seed)
            for head in duplicated(model).heads:
                assert (excess(without(model, [head]), "gaussian") < 1e-6) == enough


def test_seeds_vary_the_size_and_the_role_and_repeat_exactly(tmp_path):
    models = [CONTROLS["split"](seed) for seed in range(24)]
    assert {model.task.m for model in models} == {3, 4, 5, 6}
    assert {model.task.examples for model in models} == {3, 4, 5}
    assert len({duplicated(model).role for model in models}) == 4
    model = CONTROLS["noisy"](3)
    assert model.fingerprint() == CONTROLS["noisy"](3).fingerprint()
    save(model, tmp_path / "saved")
    assert read_checkpoint(tmp_path / "saved").config == model.config


def test_disguises_keep_the_function_and_hide_the_basis(random_model):
    model = construct("one-sparse-argmax")
    hidden = rotated(shuffled(model, 2, stream(0)), stream(1))
    batch = model.task.sample(32, stream(0))
    torch.testing.assert_close(hidden.predict(batch), model.predict(batch), atol=1e-3, rtol=0)
    assert hidden.weights["embed.W_E"].all() and hidden.shape.n_heads == 3
    with pytest.raises(InputError, match="normalisation"):
        rotated(random_model(), stream(0))
