"""The constructions of Bai et al. against plain loops, closed forms and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn import linear_model

from iclprobe.analysis.loading import construct
from iclprobe.circuits.constructions.disguises import rotated, shuffled
from iclprobe.circuits.constructions.regression.descent import (
    NEAR_BINARY,
    TIE,
    held_by_layer,
    sigmoid_error,
    sigmoid_pieces,
)
from iclprobe.circuits.constructions.regression.named import CATALOGUE, SelectRidge
from iclprobe.circuits.discovery import declared_auroc, edge_scores
from iclprobe.circuits.engine.graph import all_edges
from iclprobe.circuits.engine.wiring import MEMORY
from iclprobe.circuits.faithfulness import Ablated
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.hooks import read_hooked


def prompts(model, count=16, condition=None):
    batch = model.task.sample(count, stream(0), condition)
    return batch, batch.hidden["x"], batch.hidden["y"]


def descend(x, y, steps, rate, l2=0.0, l1=0.0, link=lambda s: s):
    """Every iterate from w = 0 on, as [batch, step, coordinate]."""
    path, n = [torch.zeros_like(x[:, 0])], x.shape[1]
    for _ in range(steps):
        error = link((x * path[-1][:, None]).sum(-1)) - y
        w = path[-1] - rate / n * ((error[..., None] * x).sum(1) + l2 * path[-1])
        path.append(w.sign() * (w.abs() - rate * l1 / n).clamp(min=0))
    return torch.stack(path, dim=1)


def assert_near(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("spec", "l2", "l1"),
    [
        ("ridge,penalty=1.5", 1.5, 0),
        ("ridge,d=1,examples=2,penalty=0", 0, 0),
        ("ridge,d=12,examples=9,noise=0.25", 0.75, 0),
        ("lasso,penalty=2", 0, 2),
        ("lasso,d=12,examples=7,sparsity=1,penalty=0.3", 0, 0.3),
    ],
)
def test_w_is_the_iterate_at_every_layer(spec, l2, l1):
    model = construct(f"{spec},steps=5,rate=0.2")
    batch, x, y = prompts(model)
    path = descend(x[:, :-1], y[:, :-1], 5, 0.2, l2, l1)
    assert_near(held_by_layer(model, batch, "w")[:, :6], path)
    assert_near(model.predict(batch)[:, 0], (path[:, -1] * x[:, -1]).sum(-1))


@pytest.mark.lens
def test_transformer_lens_holds_the_same_w_in_every_token():
    model = construct("ridge,steps=3,rate=0.3,penalty=1")
    batch, x, y = prompts(model, 4)
    resid = read_hooked(model, batch, [(3, "resid")])[3, "resid"].double()
    expected = descend(x[:, :-1], y[:, :-1], 3, 0.3, 1)[:, -1:].expand(-1, 21, -1)
    assert_near(resid[..., model.config.circuit.columns("w")], expected)


@pytest.mark.parametrize(
    ("spec", "estimator", "tolerance"),
    [
        ("ridge,steps=24", linear_model.Ridge(2, fit_intercept=False), 1e-4),
        ("lasso,steps=24", linear_model.Lasso(2 / 40, fit_intercept=False, tol=1e-10), 1e-4),
        (
            "logistic,steps=6,heads=8",
            linear_model.LogisticRegression(C=1 / 2, fit_intercept=False, tol=1e-10),
            0.03,
        ),
    ],
    ids=["ridge", "lasso", "logistic"],
)
def test_w_converges_to_scikit_learns(spec, estimator, tolerance):
    model = construct(f"{spec},d=2,examples=41,penalty=2")
    batch, x, y = prompts(model, 6)
    fits = [
        estimator.fit(a[:-1], b[:-1]).coef_.ravel()
        for a, b in zip(x.numpy(), y.numpy(), strict=True)
    ]
    assert_near(held_by_layer(model, batch, "w")[:, -1], torch.tensor(np.stack(fits)), tolerance)


@pytest.mark.parametrize("name", CATALOGUE)
def test_a_step_costs_one_layer_and_no_width(name):
    few, more = (construct(f"{name},steps={steps}").shape for steps in (2, 3))
    assert (more.n_layers, more.d_model) == (few.n_layers + 1, few.d_model)


def test_the_sum_of_relus_is_within_its_stated_error_of_the_sigmoid_everywhere():
    s = torch.linspace(-30, 30, 6001, dtype=torch.float64)
    for count in (2, 3, 8, 16, 64):
        knots, bends = sigmoid_pieces(count)
        error = ((s[:, None] - knots).relu() @ bends - s.sigmoid()).abs().max()
        assert 0.9 * sigmoid_error(count) <= error <= 1.001 * sigmoid_error(count) <= 0.8 / count**2


def test_the_logistic_error_stays_under_its_bound_and_falls_with_heads():
    last = []
    for heads in (4, 8, 16):
        model = construct(f"logistic,steps=4,heads={heads},rate=1,penalty=5")
        batch, x, y = prompts(model)
        w = held_by_layer(model, batch, "w")[:, :5]
        error = (w - descend(x[:, :-1], y[:, :-1], 4, 1, 5, link=torch.sigmoid)).norm(dim=-1)
        assert (error <= torch.arange(5) * sigmoid_error(heads)).all()
        assert_near(model.predict(batch)[:, 0], (w[:, -1] * x[:, -1]).sum(-1).sigmoid(), 2e-4)
        last.append(error[:, -1].mean())
    assert last[0] > 2 * last[1] > 4 * last[2]


@pytest.mark.parametrize("penalties", ["0.05/5", "8/0/2"])
def test_select_ridge_predicts_with_the_lowest_validation_loss(penalties):
    settings = SelectRidge.parse({"steps": 4, "validation": 6, "penalties": penalties}, "test")
    model, (rate, levels) = settings.build("model"), settings.schedule
    batch, x, y = prompts(model, 256)
    w = torch.stack([descend(x[:, :14], y[:, :14], 4, rate, level)[:, -1] for level in levels], 1)
    fits = w @ x.mT
    losses, order = (fits - y[:, None])[..., 14:20].square().mean(-1).sort(dim=1)
    ranked, found = fits[..., -1].gather(1, order), model.predict(batch)[:, 0]
    clear = losses[:, 1] - losses[:, 0] > 2 * TIE * (ranked.amax(1) - ranked.amin(1))
    assert clear.sum() > 250 and len(order[:, 0].unique()) == len(levels)
    assert_near(found[clear], ranked[clear, 0])
    assert (ranked.amin(1) - 1e-4 <= found).all() and (found <= ranked.amax(1) + 1e-4).all()


@pytest.mark.parametrize(
    ("condition", "specialist"), [("regression", "ridge"), ("classification", "logistic,heads=2")]
)
def test_select_task_runs_the_specialist_and_decides_before_it_fits(condition, specialist):
    model = construct("select-task,steps=3")
    batch, *_ = prompts(model, 64, condition)
    assert_near(model.predict(batch), construct(f"{specialist},steps=3").predict(batch), 1e-5)
    assert (held_by_layer(model, batch, "binary")[:, 2:] == (condition == "classification")).all()
    assert not held_by_layer(model, batch, "w")[:, :3].any()


@pytest.mark.parametrize(("shift", "binary"), [(0.5, 0.5), (1.01, 0), (-1.01, 0)])
def test_the_binary_test_fades_over_its_stated_range(shift, binary):
    model = construct("select-task,steps=1")
    batch, *_ = prompts(model, 4, "classification")
    batch.values[:, :-1, -1] += shift * NEAR_BINARY
    assert held_by_layer(model, batch, "binary")[:, -1, 0].tolist() == pytest.approx(
        [binary] * 4, abs=1e-3
    )


@pytest.mark.parametrize(
    ("spec", "auroc"),
    [
        ("ridge,steps=3", 1),
        ("lasso,d=4,steps=3", 1),
        pytest.param("select-ridge,steps=3", 0.99, marks=pytest.mark.slow),
        # Their last sigmoid heads speak only at logits that these prompts seldom reach.
        pytest.param("logistic", 0.85, marks=pytest.mark.slow),
        pytest.param("select-task,steps=3", 0.85, marks=pytest.mark.slow),
    ],
)
def test_edge_scores_find_the_declared_circuit_and_nothing_else(spec, auroc):
    model = construct(spec)
    declared, edges = set(model.config.circuit.edges), all_edges(model.shape)
    sample = Ablated.sample(model, "resample", None, 16, stream(0), MEMORY)
    scores = edge_scores(sample, edges)["score"].to_numpy()
    assert {edge for edge, score in zip(edges, scores, strict=True) if score > 1e-11} <= declared
    assert declared_auroc(model, edges, scores) >= auroc


def test_a_named_subspace_survives_shuffling_and_is_withdrawn_by_rotation():
    model = construct("ridge,steps=2")
    batch, *_ = prompts(model, 2)
    moved = shuffled(model, 1, stream(0))
    assert_near(held_by_layer(moved, batch, "w"), held_by_layer(model, batch, "w"))
    with pytest.raises(InputError, match="unknown subspace 'w'"):
        held_by_layer(rotated(model, stream(0)), batch, "w")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ridge,steps=0", "steps"),
        ("ridge,examples=1", "examples"),
        ("ridge,examples=5000", "past the limit"),
        ("ridge,rate=2", "diverges at rate 2"),
        ("ridge,penalty=-1", "penalty"),
        ("ridge,heads=4", "unknown key 'heads'"),
        ("logistic,heads=1", "heads"),
        ("lasso,d=3,sparsity=4", "sparsity 4 is above d"),
        ("select-ridge,validation=20", "none to train on"),
        ("select-ridge,examples=2", "none to train on"),
        ("select-ridge,penalties=1", "2 to 8 different"),
        ("select-ridge,penalties=1/1", "2 to 8 different"),
        ("select-ridge,penalties=1/x", "valid number"),
        ("select-ridge,low_noise=1", "not below high_noise"),
    ],
)
def test_an_impossible_setting_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        construct(spec)
