"""What makes a trained model a known answer. It is measured here without the verdict code."""

from collections import defaultdict
from itertools import product

import pytest
import torch

from iclprobe.analysis.papers.calibration.families import planting
from iclprobe.analysis.papers.calibration.families.planted_models import FAMILIES, FOLDER, SEEDS
from iclprobe.analysis.papers.calibration.families.planting import BOUNDS
from iclprobe.analysis.theory import roles_for
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading.checkpoint import read_checkpoint, save
from iclprobe.trained_models.network.forward import keys_of
from iclprobe.trained_models.tasks import also_known

DESIGNS = planting.designs()
SHIPPED = [(name, seed) for name in DESIGNS for seed in range(SEEDS)]


def last_prediction(model, batch, swaps=()):
    """A swap is a head, its component, the rows to replace, and what replaces them."""

    def edit(name):
        def swapped(own, at):
            own = own.clone()
            for (layer, head), component, rows, new in swaps:
                if (layer, component) == (at.index, name):
                    own[:, head] = new.where(rows[..., None], own[:, head])
            return own

        return swapped

    network = model.network
    edits = {(head[0], component): edit(component) for head, component, *_ in swaps}
    resid = network.run(network.embed(model.encode(batch)), edits)
    return model.task.readout(network.unembed(resid[:, model.task.readout_positions[-1]]))


@torch.no_grad()
def measure(model, design, seed, prompts=512):
    """Every figure that `BOUNDS` names, under each condition."""
    task, found = model.task, defaultdict(list)
    circuit, decoys = design.placed(seed), design.placed(seed, decoys=True)
    keys = keys_of(model.shape, ("pattern", "z"))
    for condition in task.conditions:
        generator = stream(0, "acceptance", condition)
        batch = task.sample(prompts, generator, condition)
        ideal, plain = task.ideal(batch)[:, -1], last_prediction(model, batch)
        cache = model.network.read(model.encode(batch), keys)
        found["error"].append((plain - ideal).square().mean() / ideal.var())

        patterns = [(head, design.pattern(role, batch)) for head, role in circuit + decoys]
        for (layer, head), pattern in patterns:
            # For shares, this is the sum of the lesser of each two weights.
            apart = (cache[layer, "pattern"][:, head] - pattern)[pattern.any(-1)].abs().sum()
            found["overlap"].append(1 - apart / 2 / pattern.abs().sum())
        swaps = [(head, "pattern", pattern.any(-1), pattern) for head, pattern in patterns]
        exact = last_prediction(model, batch, swaps)
        found["error on the exact patterns"].append((exact - ideal).square().mean() / ideal.var())

        swaps = []
        for layer in range(model.shape.n_layers):
            for head in range(model.shape.n_heads):
                rows = torch.ones(prompts, task.length, dtype=torch.bool)
                for role in (role for own, role in circuit if own == (layer, head)):
                    rows &= ~batch.mask(role.queries)
                swaps.append(((layer, head), "z", rows, cache[layer, "z"][:, head].roll(1, 0)))
        moved = last_prediction(model, batch, swaps) - plain
        found["moved by the rest"].append(moved.square().mean() / plain.var())

        for change in task.counterfactuals:
            other = task.counterfactual(batch, change, generator)
            cache = model.network.read(model.encode(other), keys)
            gap = task.ideal(other)[:, -1] - ideal
            along = gap / gap.square().sum()
            found["slope"].append(((last_prediction(model, other) - plain) * along).sum())
            for index, (head, role) in enumerate(circuit + decoys):
                component, rows = role.test.component, batch.mask(role.test.positions)
                swap = head, component, rows, cache[head[0], component][:, head[1]]
                kind = "effect where blind" if (role.name, change) in planting.BLIND else "effect"
                found[kind if index < len(circuit) else "effect of a decoy"].append(
                    ((last_prediction(model, batch, [swap]) - plain) * along).sum()
                )
    return {name: [float(value) for value in values] for name, values in found.items()}


def out_of_bounds(found):
    return {
        name: values
        for name, values in found.items()
        if not all(BOUNDS[name][0] <= value <= BOUNDS[name][1] for value in values)
    }


@pytest.mark.parametrize(("name", "seed"), SHIPPED)
def test_a_shipped_model_keeps_the_circuit_that_it_declares(name, seed):
    model, design = FAMILIES[f"planted-{name}"].build(seed).model, DESIGNS[name]
    assert model.task == design.task
    assert model.shape == design.recipe(seed).model
    assert model.config.training["steps"] == design.steps
    assert [(own.role, own.queries, own.heads) for own in model.config.circuit.roles] == [
        (role.name, role.queries, (head,)) for head, role in design.placed(seed)
    ]
    assert out_of_bounds(measure(model, design, seed)) == {}


@torch.no_grad()
def carriers(model, role, prompts=96):
    """The heads that move over 0.4 of the answer through the role's keys, with that share."""
    task, generator = model.task, stream(0, "carriers")
    batch = task.sample(prompts, generator)
    other = task.counterfactual(batch, role.test.counterfactual, generator)
    keys = keys_of(model.shape, ("pattern", "v", "z"))
    own, new = (model.network.read(model.encode(each), keys) for each in (batch, other))
    values = new if role.test.component == "z" else own
    predicted = (role.predicted(batch) + role.predicted(other) > 0)[:, None]
    plain = last_prediction(model, batch)
    gap = (task.ideal(other) - task.ideal(batch))[:, -1].float()
    found = {}
    for layer, head in product(range(model.shape.n_layers), range(model.shape.n_heads)):
        z = own[layer, "z"] - (own[layer, "pattern"] * predicted) @ own[layer, "v"]
        z = z + (new[layer, "pattern"] * predicted) @ values[layer, "v"]
        swap = (layer, head), "z", batch.mask(role.test.positions), z[:, head]
        found[layer, head] = (last_prediction(model, batch, [swap]) - plain) @ gap / (gap @ gap)
    return {head: float(share) for head, share in found.items() if abs(share) > 0.4}


@torch.no_grad()
def loss_when_confined(model, head, role, prompts=256):
    """The share of the variance that moves when the head reads only the keys that `role` keeps."""
    # Signs leave several coordinates consistent with one example, so every label is needed.
    batch = model.task.sample(prompts, stream(0, "confined"), "rademacher")
    kept, plain = role.keeps(batch), last_prediction(model, batch)
    swap = head, "pattern", kept.any(-1) & batch.mask(role.queries), kept.float()
    return (last_prediction(model, batch, [swap]) - plain).square().mean() / plain.var()


@torch.no_grad()
def best_fit(model, head, role, prompts=96):
    """The largest squared correlation of the head's weights with one of the role's quantities."""
    batch, key = model.task.sample(prompts, stream(0, "fit")), (head[0], "pattern")
    weights, keys = model.network.read(model.encode(batch), [key])[key], role.keys(batch)
    columns = [weights[:, head[1]].double(), *role.quantities(batch).values()]
    return torch.stack([own[keys] for own in columns]).corrcoef()[0, 1:].square().max()


@pytest.mark.parametrize(("name", "seed"), SHIPPED)
def test_the_declared_heads_and_no_others_play_each_role_of_the_task(name, seed):
    model = FAMILIES[f"planted-{name}"].build(seed).model
    for role in roles_for(model.task):
        found = carriers(model, role)
        if role.follows:
            # Both forms of a step have the same keys, and differ in how they weigh them.
            fits = {head: best_fit(model, head, role) for head in found}
            assert not any(0.05 < fit < 0.95 for fit in fits.values()), role.label
            found = {head: share for head, share in found.items() if fits[head] >= 0.95}
        if role.keeps:
            # A broadcast head also reads an earlier label, but only one, so it aggregates nothing.
            losses = {head: loss_when_confined(model, head, role) for head in found}
            assert not any(0.001 < loss < 0.1 for loss in losses.values()), role.label
            found = {head: share for head, share in found.items() if losses[head] >= 0.1}
        declared = model.config.circuit.heads(role.name, role.queries)
        assert found == pytest.approx(dict.fromkeys(declared, 1.0), abs=0.1), role.label


def test_the_checkpoints_are_small_and_hold_no_path():
    assert sum(path.stat().st_size for path in FOLDER.glob("*/*")) < 1_500_000
    assert not any(set(path.read_text()) & set("/\\") for path in FOLDER.glob("*/config.json"))


def test_every_checkpoint_belongs_to_a_family_and_seeds_wrap_round():
    assert {path.name for path in FOLDER.iterdir()} == {f"{name}-{seed}" for name, seed in SHIPPED}
    assert len(FAMILIES) == len(DESIGNS)
    assert FAMILIES["planted-direct"].build(SEEDS + 1).model.name == "direct-1"


def test_the_bounds_refuse_a_circuit_in_the_wrong_heads():
    model = FAMILIES["planted-twin-heads"].build(0).model
    failed = out_of_bounds(measure(model, DESIGNS["twin-heads"], seed=1, prompts=64))
    assert set(failed) == {"moved by the rest", "effect", "effect of a decoy"}


@pytest.mark.parametrize("name", ["direct", "resting-heads", "dual-step"])
def test_training_lowers_the_loss_and_the_model_can_be_saved(name, tmp_path):
    models = [planting.plant(name, 0, steps) for steps in (1, 20)]
    before, after = (planting.loss(model.network, DESIGNS[name], 0, 99, 64) for model in models)
    assert after < 0.9 * before
    save(models[1], tmp_path / "model")
    with also_known([type(DESIGNS[name].task)]):
        assert read_checkpoint(tmp_path / "model").config == models[1].config


def test_an_unknown_design_is_refused():
    with pytest.raises(InputError, match="four-step"):
        planting.plant("four-steps", 0)
