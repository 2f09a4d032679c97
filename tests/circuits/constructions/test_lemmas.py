"""Lemmas 1 and 2 on the models' own activations, in each example where Assumption 2 holds."""

from itertools import product
from math import e

import pytest
import torch

from iclprobe.circuits.constructions.retrieval import one_sparse
from iclprobe.circuits.constructions.retrieval.searches import deflating_retrieval
from iclprobe.circuits.constructions.retrieval.tokenised import Tokenised
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.encodings import Buckets, Fourier, RandomVectors, separation

PROMPTS = 24


def activations(model, batch):
    """The last residual stream, by example and slot. No subspace is ever overwritten."""
    network, task = model.network, model.task
    resid = network.run(network.embed(model.encode(batch)))
    return resid.unflatten(1, (task.examples, task.period))


def examples_that_satisfy(encoding, batch, tau):
    x = batch.hidden["x"]
    every = list(product(range(len(x)), range(x.shape[1])))
    kept = [index for index in every if separation(encoding, x[index]).holds(tau)]
    assert len(kept) >= len(every) / 5
    return kept


@pytest.mark.parametrize("encoding", [Buckets(), RandomVectors(), Fourier()], ids=lambda e: e.name)
@pytest.mark.parametrize("m", [2, 6])
@pytest.mark.parametrize(("sharpness", "constant"), [(1.0, 1.0), (one_sparse.SHARPNESS, e)])
def test_lemma_1(monkeypatch, encoding, m, sharpness, constant):
    """The paper states the constant e. At its own sharpness of 1, its proof gives 1."""
    monkeypatch.setattr(one_sparse, "SHARPNESS", sharpness)
    plan = Tokenised(SparseRetrieval(m=m, examples=3), encoding)
    model = plan.assemble(one_sparse.uniform_retrieval(plan))
    batch = model.task.sample(PROMPTS, stream(m))
    output = plan["match"].read(activations(model, batch)[:, :, -1])
    far = (batch.hidden["x"] - batch.targets[..., None]).abs() > encoding.epsilon
    true = (output * batch.hidden["hypothesis"][:, None]).sum(dim=-1)
    margin = true - output.where(far, -torch.inf).amax(dim=-1)
    for index in examples_that_satisfy(encoding, batch, tau=1):
        assert margin[index] >= constant / (4 * (m + 1))


def test_lemma_1s_stated_constant_fails_at_the_papers_sharpness(monkeypatch):
    monkeypatch.setattr(one_sparse, "SHARPNESS", 1.0)
    plan = Tokenised(SparseRetrieval(m=9, examples=2), Buckets())
    model = plan.assemble(one_sparse.uniform_retrieval(plan))
    x = torch.tensor([1.0] * 8 + [-1.0]).expand(1, 2, 9)
    batch = model.task.batch(x, torch.eye(9)[:1])
    output = plan["match"].read(activations(model, batch)[0, 0, -1])
    assert float(output[0] - output[8]) == pytest.approx((e - 1) / (9 * e + 1), abs=1e-5)
    assert output[0] - output[8] < e / (4 * (9 + 1))


@pytest.mark.parametrize(
    ("encoding", "sparsity"),
    [
        (Buckets(additive=True), 2),
        (Buckets(additive=True), 3),
        (RandomVectors(dimensions=256, additive=True), 2),
        (Fourier(frequencies=128, additive=True), 2),
    ],
    ids=["buckets-2", "buckets-3", "random-2", "fourier-2"],
)
def test_lemma_2(encoding, sparsity):
    plan = Tokenised(SparseRetrieval(m=4, examples=2, sparsity=sparsity), encoding)
    model = plan.assemble(deflating_retrieval(plan, sparsity))
    batch = model.task.sample(PROMPTS, stream(sparsity))
    resid, x = activations(model, batch), batch.hidden["x"]
    truth = batch.hidden["hypothesis"].bool()
    codes, labels = plan.code.read(resid[:, :, :-1]), resid[:, :, -1]
    rounds = [(plan["label-code"].read(labels), torch.zeros_like(x))]
    for size in range(1, sparsity):
        deflated = (size + 1) * plan[f"deflate-{size}"].read(labels)
        rounds.append(deflated.split([encoding.width, 4], dim=-1))
    kept = examples_that_satisfy(encoding, batch, tau=2 * sparsity)
    for size, (rest, found) in enumerate(rounds):
        inside = [(p, i) for p, i in kept if found[p, i, ~truth[p]].sum() < 0.5]
        assert len(inside) >= len(kept) / 3
        for prompt, example in inside:
            chosen, row = found[prompt, example] > 0.5, x[prompt, example]
            products = codes[prompt, example] @ rest[prompt, example]
            far = ((row[:, None] - row[truth[prompt]]).abs() >= encoding.epsilon).all(dim=1)
            assert chosen.sum() == size
            assert (products[truth[prompt] & ~chosen] >= 3 / 4).all()
            assert (products[far] <= 1 / 4).all()
