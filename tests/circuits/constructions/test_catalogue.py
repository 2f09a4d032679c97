from dataclasses import replace
from fractions import Fraction
from itertools import combinations

import pytest
import torch

from iclprobe.analysis.loading import construct
from iclprobe.analysis.papers.retrieval.deflation import applied_hypothesis, inconsistency
from iclprobe.analysis.theory import named
from iclprobe.analysis.verdicts.trial import judge
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading.checkpoint import read_checkpoint, save
from iclprobe.trained_models.network.hooks import run_hooked
from iclprobe.trained_models.network.sites import name_heads

CONDITIONS = ["gaussian", "rademacher"]
SIZES = ["m=2,examples=2", "m=5,examples=5", "m=8,examples=3", "m=3,examples=12", "m=17,examples=4"]


def prompts(model, condition=None, count=48):
    return model.task.sample(count, stream(0), condition)


def brute_force(batch, sparsity, choose):
    """The mean prediction of the consistent subsets that `choose` keeps; of all at example 0."""
    predictions = []
    for x, y in zip(batch.hidden["x"].tolist(), batch.targets.tolist(), strict=True):
        alive = list(combinations(range(len(x[0])), sparsity))
        for example, (row, label) in enumerate(zip(x, y, strict=True)):
            kept = choose(alive) if example else alive
            predictions.append(sum(row[j] for subset in kept for j in subset) / len(kept))
            alive = [subset for subset in alive if abs(sum(row[j] for j in subset) - label) < 1e-9]
    return torch.tensor(predictions, dtype=torch.float64).view_as(batch.targets)


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("name", "choose"),
    [
        ("one-sparse", lambda alive: alive),
        ("one-sparse-decoy", lambda alive: alive),
        ("pooled-matches", lambda alive: alive),
        ("column-wise", lambda alive: alive),
        ("one-sparse-argmax", lambda alive: alive[:1]),
        ("vector", lambda alive: alive[-1:]),
    ],
    ids=["bayes", "decoy", "pooled", "columns", "lowest", "highest"],
)
def test_one_sparse_predictions_equal_brute_force(name, choose, size, condition):
    model = construct(f"{name},{size}")
    batch = prompts(model, condition)
    expected = brute_force(batch, 1, choose)
    torch.testing.assert_close(model.predict(batch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("spec", "count"), [("m=5", 4096), ("encoding=random", 1024), ("m=64", 64)]
)
def test_one_gaussian_example_is_enough(spec, count):
    model = construct(f"one-sparse,examples=2,{spec}")
    batch = prompts(model, "gaussian", count)
    assert (model.predict(batch) - batch.targets)[:, 1].square().mean() <= 1e-3


@pytest.mark.parametrize("encoding", ["random", "buckets"])
def test_every_encoding_gives_bayes_on_rademacher_inputs(encoding):
    model = construct(f"one-sparse,encoding={encoding}")
    batch = prompts(model, "rademacher")
    torch.testing.assert_close(model.predict(batch), model.task.ideal(batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("m", "sparsity"), [(4, 1), (3, 2), (5, 2), (10, 2), (4, 3), (10, 3)])
def test_deflation_equals_brute_force_on_gaussian_inputs(m, sparsity):
    model = construct(f"s-sparse,m={m},sparsity={sparsity},examples=3")
    batch = prompts(model, "gaussian")
    expected = brute_force(batch, sparsity, lambda alive: alive)
    torch.testing.assert_close(model.predict(batch), expected, atol=1e-4, rtol=0)


def deflate_by_counting(x, truth):
    """Appendix E on Rademacher inputs, in exact arithmetic: each label's set of coordinates."""
    found = [[] for _ in x]
    for _ in truth:
        votes = [Fraction(0)] * len(x[0])
        for row, own in zip(x, found, strict=True):
            free = [j for j in range(len(row)) if j not in own]
            left = {j: sum(row[k] == row[j] for k in truth) for j in free}
            left = {j: count - sum(row[k] == row[j] for k in own) for j, count in left.items()}
            best = [j for j in free if left[j] == max(left.values())]
            votes = [v + Fraction(j in best, len(best)) for j, v in enumerate(votes)]
            own.append(max(free, key=lambda j: (votes[j], -j)))
    return found


@pytest.mark.parametrize(("m", "sparsity"), [(5, 2), (6, 3)])
def test_deflations_failures_on_rademacher_inputs_are_the_algorithms_own(m, sparsity):
    model = construct(f"s-sparse,m={m},sparsity={sparsity}")
    batch = model.task.sample(64, stream(0, "inconsistency", "rademacher"), "rademacher")
    expected, failures = torch.zeros(64, 4, m).double(), 0
    for prompt, (x, truth) in enumerate(zip(*batch.hidden.values(), strict=True)):
        found = deflate_by_counting(x.tolist(), truth.nonzero().flatten().tolist())
        for example in range(4):
            expected[prompt, example, found[example]] = 1
        failures += bool((x[:4, found[3]].sum(dim=1) != batch.targets[prompt, :4]).any())
    torch.testing.assert_close(applied_hypothesis(model, batch)[:, 1:], expected, atol=1e-3, rtol=0)
    last = inconsistency(model, prompts=64).iloc[-1]
    assert last["failures"] == failures > 0
    assert 0 < last["low"] < failures / 64 < last["high"]


def test_depth_grows_as_the_paper_says():
    def layers(spec):
        return construct(spec).shape.n_layers

    assert layers("one-sparse,m=20") == 4 and construct("one-sparse").shape.n_heads == 1
    assert [layers(f"s-sparse,sparsity={s}") for s in (1, 2, 3)] == [4, 7, 10]
    assert [layers(f"vector,m={m}") for m in (2, 4, 5, 64)] == [4, 5, 6, 9]


def test_the_decoy_has_the_true_pattern_and_no_reader():
    model = construct("one-sparse-decoy")
    weights = model.weights
    for name in ("W_Q", "W_K", "b_Q", "b_K"):
        assert torch.equal(*weights[f"blocks.3.attn.{name}"])
    assert weights["blocks.3.attn.W_O"][1].any()
    assert not (weights["blocks.3.attn.W_O"][1] @ weights["unembed.W_U"]).any()
    circuits = (own.config.circuit for own in (model, construct("one-sparse")))
    decoy, plain = (circuit.model_dump(exclude={"subspaces"}) for circuit in circuits)
    assert decoy == plain


def test_the_declared_edges_of_one_sparse():
    assert set(map(str, construct("one-sparse").config.circuit.edges)) == {
        *("embed -> L0H0.q", "embed -> L0H0.k", "L0H0.z -> L0.mlp", "L0.mlp -> L1H0.v"),
        *("L1H0.z -> L2H0.v", "L2H0.z -> L2.mlp", "L2.mlp -> L3H0.k", "embed -> L3H0.v"),
        "L3H0.z -> readout",
    }


@pytest.mark.parametrize("name", ["one-sparse", "one-sparse-argmax", "vector"])
def test_the_embedding_does_not_see_the_hypothesis(name):
    model = construct(name)
    batch = prompts(model)
    assert torch.equal(model.predict(replace(batch, hidden={})), model.predict(batch))


@pytest.mark.parametrize("spec", [*named("constructions"), "one-sparse,encoding=random"])
def test_a_construction_survives_saving(spec, tmp_path):
    model = construct(spec)
    assert model.name == f"construction:{spec}"
    save(model, tmp_path / "saved")
    loaded, batch = read_checkpoint(tmp_path / "saved"), prompts(model, count=8)
    assert loaded.config == model.config
    assert torch.equal(loaded.predict(batch), model.predict(batch))


@pytest.mark.lens
@pytest.mark.parametrize("name", named("constructions"))
def test_transformer_lens_computes_the_same(name):
    model = construct(name)
    batch = prompts(model, count=32)
    expected = model.predict(batch)
    torch.testing.assert_close(run_hooked(model, batch, {}), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        "s-sparse,m=4,examples=3",
        "vector,m=5",
        "vector,m=8",
        "s-sparse,m=6,sparsity=3,examples=4",
    ],
)
def test_the_declared_roles_of_a_search_are_the_supported_ones(spec):
    model = construct(spec)
    verdicts = judge(model, prompts=64).verdicts
    rows = verdicts.query("condition == 'gaussian' and verdict == 'supported'")
    found = {(r.role, r.queries, r.heads) for r in rows.itertuples() if "uniformity" not in r.role}
    assert found == {(r.role, r.queries, name_heads(r.heads)) for r in model.config.circuit.roles}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("one-spars", "did you mean 'one-sparse'"),
        ("", "choose from one-sparse"),
        ("s-sparse,sparcity=2", "did you mean 'sparsity'"),
        ("one-sparse,sparsity=2", "unknown key 'sparsity'"),
        ("one-sparse,m", "not key=value"),
        ("one-sparse,m=3,m=4", "set twice"),
        ("one-sparse,m=2.5", "valid integer"),
        ("one-sparse,examples=1", "greater than or equal to 2"),
        ("one-sparse-decoy,role=match", "'label-match'"),
        ("s-sparse,sparsity=6", "sparsity 6 is above m = 5"),
        ("s-sparse,sharpness=nan", "finite"),
        ("one-sparse,examples=100000", "past the limit"),
        ("vector,m=2000", "wider than the limit"),
        ("vector,m=380", "parameters are past the limit"),
    ],
)
def test_an_impossible_construction_is_refused_in_one_line(spec, message):
    with pytest.raises(InputError, match=message) as error:
        construct(spec)
    assert "\n" not in str(error.value)
