"""Fitting attention as a sum of a few terms."""

import pytest
import torch

from iclprobe.probes.formula import MAX_TERMS, fit_formula, overlap
from iclprobe.probes.vocabulary import Rows, vocabulary
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.parts import attend
from iclprobe.trained_models.tasks import TASKS

TASK = SparseRetrieval(m=4, examples=4)
POSITION = torch.arange(TASK.length)
MASK = torch.full((TASK.length, TASK.length), -torch.inf).triu(1).double()
OWN_EXAMPLE = POSITION[:, None] // 5 == POSITION // 5
PRODUCT = "keys whose value has a high product with its own"


def fitted(config, logits_of, condition="gaussian", queries="labels"):
    """The formula, and its overlap on other prompts. The truth uses the network's own attention."""
    views = []
    for seed in (0, 1):
        batch = TASK.sample(64, stream(seed), condition)
        rows = Rows(TASK, batch, *batch.mask(queries).nonzero().T)
        logits = logits_of(batch.values[..., 0]).expand(64, -1, -1)
        views.append((rows, attend(config.attention, logits + MASK, MASK)[rows.prompt, rows.query]))
    formula = fit_formula(config, vocabulary(TASK, batch), *views[0])
    return formula, overlap(formula.pattern(views[1][0]), views[1][1])


def weights_of(formula):
    return {part.term.keys: part.weight for part in formula.parts}


@pytest.mark.parametrize("attention", ["softmax", "relu", "linear"])
def test_a_planted_formula_is_recovered(random_model, attention):
    config = random_model(task=TASK, attention=attention).config
    formula, fit = fitted(config, lambda x: 2 * OWN_EXAMPLE - 0.7 * x[:, :, None] * x[:, None] - 1)
    assert weights_of(formula) == pytest.approx({PRODUCT: -0.7, "its own example": 2}, abs=0.01)
    assert formula.parts[0].term.keys == PRODUCT
    assert fit > 0.999


def test_hard_attention_is_fitted_without_a_leak(random_model):
    config = random_model(task=TASK).config
    formula, fit = fitted(config, lambda x: 60.0 * (OWN_EXAMPLE & (POSITION % 5 == 2)).double())
    assert list(weights_of(formula)) == ["input 2 of its own example"]
    assert fit > 1 - 1e-8


def test_terms_that_the_prompts_cannot_tell_apart_are_twins(random_model):
    config = random_model(task=TASK).config

    def near(x):
        return -((x[:, :, None] - x[:, None]) ** 2)

    (on_signs,), (on_reals,) = (fitted(config, near, c)[0].parts for c in TASK.conditions[::-1])
    assert (on_reals.term.label, on_reals.twins) == ("matches by distance", ())
    assert {term.label for term in (on_signs.term, *on_signs.twins)} == {
        f"matches by {name}" for name in ("product", "distance", "equality")
    }


@pytest.mark.parametrize("attention", ["softmax", "relu", "linear"])
def test_attention_outside_the_vocabulary_fits_poorly(random_model, attention):
    config = random_model(task=TASK, attention=attention).config
    formula, fit = fitted(config, lambda x: 6 * (9 * x[:, :, None] * x[:, None]).sin())
    assert fit < 0.6 and len(formula.parts) <= MAX_TERMS


@pytest.mark.parametrize("attention", ["softmax", "relu", "linear"])
def test_logits_of_zero_need_no_term(random_model, attention):
    formula, fit = fitted(
        random_model(task=TASK, attention=attention).config, lambda x: 0 * MASK.exp()
    )
    assert formula.parts == () and fit == pytest.approx(1)


@pytest.mark.parametrize("name", sorted(TASKS))
def test_every_task_has_finite_terms_with_short_labels(name):
    task = TASKS[name]()
    batch = task.sample(4, stream(0))
    rows = Rows(task, batch, *batch.mask(task.regions[-1]).nonzero().T)
    terms = vocabulary(task, batch)
    assert len({term.keys for term in terms}) == len(terms)
    for term in terms:
        assert term(rows).isfinite().all()
        assert len(term.label.split()) <= 4 and len(term.opposite.split()) <= 4
