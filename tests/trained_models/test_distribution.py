"""Predictions that are distributions, against direct computations on the whole vectors."""

from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F

import iclprobe
from iclprobe import Batch, InputError
from iclprobe.circuits.pairs import Pairs
from iclprobe.tasks import DistributionTask
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.tasks.interface import check_interface
from iclprobe.trained_models.training.evaluation import behaviour
from iclprobe.weights import Blueprint

HINT = 0.8


class Echo(DistributionTask):
    """Two symbols. The next is the first of them with probability `HINT`, and otherwise any."""

    name: str = "echo"
    size: int = 8

    conditions: ClassVar = ("plain",)
    counterfactuals: ClassVar = {"shift": "moves the first symbol on by one"}
    regions: ClassVar = ("context", "query")
    length: ClassVar = 2
    readout_positions: ClassVar = (1,)

    @property
    def words(self):
        return (None,) * self.size

    def token_names(self):
        return ["hint", "query"]

    def draw(self, prompts, generator, condition):
        symbols = torch.randint(self.size, (prompts, 3), generator=generator).double()
        echoes = torch.rand(prompts, generator=generator) < HINT
        return self._batch(symbols[:, :2], symbols[:, 0].where(echoes, symbols[:, 2])[:, None])

    def alter(self, batch, name, generator):
        symbols = (batch.values[..., 0] + torch.tensor([1, 0])) % self.size
        return self._batch(symbols, (batch.targets + 1) % self.size)

    def ideal_distribution(self, batch):
        hint = F.one_hot(batch.values[:, :1, 0].long(), self.size).double()
        return HINT * hint + (1 - HINT) / self.size

    def _batch(self, symbols, targets):
        position = torch.arange(2).expand(len(symbols), -1)
        masks = {"context": position == 0, "query": position == 1}
        return Batch(symbols[..., None], targets, position, masks, {})


def echoing(task, shift=0):
    """The ideal predictor, with its mass moved on by `shift` symbols."""
    plan = Blueprint(task)
    symbol, first = plan.token("symbol"), plan.position("first", [1, 0])
    hint = plan.attend("hint", [(40, first)], symbol)
    rows = HINT * torch.eye(task.size).double().roll(shift, dims=1) + (1 - HINT) / task.size
    return plan.assemble(hint @ rows.log())


def effect(model, prompts):
    return iclprobe.patch(model, ["L0H0.z@query"], prompts=prompts).iloc[0]


def test_the_ideal_predictor_has_no_excess_and_the_whole_effect():
    model = echoing(Echo())
    row = behaviour(model, 256).iloc[0]
    assert row["excess"] == pytest.approx(0, abs=1e-6)
    assert row["loss"] == pytest.approx(row["ideal_loss"])
    assert row["context_free_loss"] == pytest.approx(torch.tensor(8.0).log().item())
    assert effect(model, 64)["effect"] == pytest.approx(1)


@pytest.mark.parametrize("shift", [2, 4, 6])
def test_mass_on_a_wrong_answer_has_a_high_loss_and_no_effect(shift):
    model = echoing(Echo(), shift)
    row, found = behaviour(model, 256).iloc[0], effect(model, 4096)
    assert row["loss"] > row["context_free_loss"] and row["excess"] > 2
    assert -0.1 < found["low"] < 0 < found["high"] < 0.1


def test_losses_are_cross_entropies_and_the_excess_is_the_kl(random_model):
    task = Echo()
    model = random_model(task=task, d_vocab=8, d_vocab_out=9)  # The ninth is no answer.
    batch = task.sample(64, stream(0, "behaviour", "plain"), "plain")
    outputs, row = model.logits(batch), behaviour(model, 64).iloc[0]
    logs, ideal = outputs[:, 0, :8].log_softmax(dim=-1), task.ideal_distribution(batch)[:, 0]
    loss = F.nll_loss(logs, batch.hidden["answers"][:, 0]).item()
    assert row["loss"] == pytest.approx(loss) == task.training_loss(outputs, batch).mean().item()
    assert row["excess"] == pytest.approx(F.kl_div(logs, ideal, reduction="batchmean").item())


@pytest.mark.parametrize(("size", "tolerance"), [(2, 1e-9), (3, 0.03), (8, 0.03)])
def test_products_of_predictions_are_inner_products_of_distributions(size, tolerance):
    task = Echo(size=size)
    pairs = Pairs.sample(task, "plain", "shift", 20_000, stream(0))
    old, new = (task.ideal_distribution(batch) for batch in (pairs.base, pairs.other))
    noise = torch.randn(old.shape, generator=stream(1))
    patched = (0.5 * new.log() + noise).softmax(dim=-1)

    moved = task.project(patched - old, pairs.base)
    direct = ((patched - old) * (new - old)).sum() / (new - old).square().sum()
    assert pairs.effect(moved).item() == pytest.approx(direct.item(), abs=tolerance)
    brier = (patched - F.one_hot(pairs.base.hidden["answers"], size)).square().sum(dim=-1).mean()
    loss = task.loss(task.project(patched, pairs.base), pairs.base.targets).mean()
    assert loss.item() == pytest.approx(brier.item(), rel=tolerance)


def test_training_reaches_the_ideal_distribution(tmp_path):
    training = {"steps": 150, "warmup_steps": 10, "optimizer": "adam", "learning_rate": 0.03}
    shape = {"n_layers": 1, "d_model": 8, "attn_only": True}
    model = iclprobe.train({"task": Echo(size=3), "model": shape, "training": training}, tmp_path)
    assert behaviour(model, 256)["excess"].item() < 0.01


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("ideal_distribution", lambda self, batch: batch.targets, r"\(64, 1, 8\)"),
        ("ideal_distribution", lambda self, batch: torch.ones(64, 1, 8), "sum to 1"),
        ("alter", lambda self, b, *_: self._batch(b.values[..., 0], b.targets + 8), "0 to 7"),
        ("alter", lambda self, b, *_: self._batch(b.values[..., 0] / 2, b.targets), "indices"),
        ("sample_stage", lambda self, n, generator, _: self.draw(n, generator, None), "answers"),
    ],
)
def test_a_mistake_in_a_task_is_named(method, replacement, message):
    with pytest.raises(InputError, match=message):
        check_interface(type("Broken", (Echo,), {method: replacement})())


def test_what_cannot_be_measured_is_refused():
    with pytest.raises(ValueError, match="two or more answers"):
        Echo(size=1)
    with pytest.raises(ValueError, match="remove join"):
        type("Joined", (Echo,), {"join": lambda self, context, query: query})()

    class Certain(Echo):
        def ideal_distribution(self, batch):
            return super().ideal_distribution(batch).round()

    with pytest.raises(InputError, match="gives 0 to a target"):
        behaviour(echoing(Certain()), 64)
