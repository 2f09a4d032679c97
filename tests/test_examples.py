"""The known answers in examples/, which use the public API alone."""

import re
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from byte_model import byte_tokenizer

import iclprobe
from iclprobe.analysis.verdicts.rule import THRESHOLDS
from iclprobe.analysis.verdicts.trial import Trial
from iclprobe.trained_models.loading.vocabulary import tokenised

EXAMPLES = Path(__file__).parents[1] / "examples"
markov, descent, ioi = (
    SimpleNamespace(**runpy.run_path(str(EXAMPLES / name)))
    for name in ("markov.py", "gradient_step.py", "ioi.py")
)


def seeded():
    return torch.Generator().manual_seed(0)


def verdicts(findings):
    return dict(zip(findings.verdicts["role"], findings.verdicts["verdict"], strict=True))


@pytest.mark.parametrize("name", ["markov.py", "gradient_step.py", "ioi.py"])
def test_an_example_imports_nothing_private(name):
    imported = re.findall(r"^(?:from|import) (iclprobe\S*)", (EXAMPLES / name).read_text(), re.M)
    assert set(imported) <= {"iclprobe", "iclprobe.tasks", "iclprobe.weights"}


def add_one_counts(before, after, state):
    followers = [b for a, b in zip(before[:-1], after[1:], strict=True) if a == state]
    return [(1 + followers.count(one)) / (3 + len(followers)) for one in range(3)]


def test_add_one_counts_are_the_ideal_and_are_calibrated_on_the_chains():
    task = markov.Markov(steps=12)
    batch = task.sample(20_000, seeded())
    ideal = task.ideal_distribution(batch)
    for prompt, own in zip(batch.values[:8, :, 0].tolist(), ideal[:8].tolist(), strict=True):
        for step, state in enumerate(prompt):
            seen = prompt[: step + 1]
            assert own[step] == pytest.approx(add_one_counts(seen, seen, state))
    came = torch.nn.functional.one_hot(batch.hidden["answers"], 3)
    assert ((came * (ideal - 1 / 3)).sum() / (ideal - 1 / 3).square().sum()) == pytest.approx(
        1, abs=0.02
    )


def test_relabel_keeps_the_keys_and_move_needs_only_the_new_predecessors():
    task = markov.Markov(steps=12)
    batch = task.sample(32, seeded())
    relabelled, moved = (task.counterfactual(batch, n, seeded()) for n in ("relabel", "move"))
    assert markov.followers(relabelled).equal(markov.followers(batch))
    assert not markov.followers(moved)[:, -1].equal(markov.followers(batch)[:, -1])
    olds, news = (prompts.values[..., 0].tolist() for prompts in (batch, moved))
    for old, new, ideal in zip(olds, news, task.ideal_distribution(moved)[:, -1], strict=True):
        assert ideal.tolist() == pytest.approx(add_one_counts(new, old, old[-1]))


@pytest.mark.slow
def test_both_roles_form_on_markov_chains(tmp_path):
    findings, run = markov.main(tmp_path, steps=400, judged=(0,), prompts=256)
    assert verdicts(findings) == {
        "previous-token": "supported",
        "statistical-induction": "supported",
    }
    untrained, trained = run.findings.values()
    assert "supported" not in verdicts(untrained).values()
    assert verdicts(trained) == verdicts(findings)
    found = markov.divergences(findings.model)
    assert found["bigram"] < 0.05 < found["unigram"] < found["uniform"]
    page = (tmp_path / "probe" / "report.html").read_text()
    assert "the cross-entropy is" in page and "differ by chance" not in page
    assert (tmp_path / "over-training" / "tables" / "onsets.csv").exists()


def test_the_construction_is_one_step_and_its_products_are_the_papers():
    model, size = descent.construction(), descent.D
    assert descent.distances(model) == pytest.approx(
        {"prediction": 0, "QK": 0, "OV": 0, "step size": descent.RATE}, abs=1e-6
    )
    qk, ov = descent.products(model)
    torch.testing.assert_close(qk, (torch.arange(size + 2) < size).double().diag())
    assert ov.nonzero().tolist() == [[size]]


def test_the_products_give_any_layers_prediction():
    model, generator = descent.construction(), seeded()
    # The last biases and the skip connection are no part of the head.
    noisy = {
        name: weight + 0.3 * torch.randn(weight.shape, generator=generator)
        for name, weight in model.weights.items()
        if re.search("[Wb]_[QKV]|W_O", name)
    }
    model, batch = replace(model, weights=model.weights | noisy), descent.TASK.sample(8, generator)
    (qk, ov), tokens = (
        descent.products(model),
        torch.nn.functional.pad(batch.values, (0, 1), value=1),
    )
    expected = (tokens[:, -1:] @ qk @ tokens.mT) @ tokens @ ov / (descent.N + 1)
    torch.testing.assert_close(model.predict(batch), expected, atol=1e-4, rtol=1e-4)


def test_the_exact_steps_head_has_half_of_the_ideal_effect_and_all_of_its_estimators():
    model = descent.construction()
    for_bayes, for_a_step = (
        iclprobe.patch(one, ["L0H0.z@query"]).iloc[0]
        for one in (model, model.against(descent.one_step))
    )
    assert for_bayes["low"] < descent.RATE < for_bayes["high"] < 0.8
    assert for_a_step["effect"] == pytest.approx(1)


@pytest.mark.slow
def test_an_exact_step_fails_the_gate_for_bayes_and_passes_against_its_estimator():
    model = descent.construction()
    roles = [role for role in iclprobe.roles_for(model.task) if role.name == "dual-gradient-step"]
    both = iclprobe.compare([model, model.against(descent.one_step)], roles, prompts=256)
    for_bayes, for_a_step = both.findings.values()
    assert not for_bayes.tables["gate"]["passed"].any()
    assert verdicts(for_bayes) == {"dual-gradient-step": "inconclusive"}
    assert for_a_step.tables["gate"]["effect"].item() == pytest.approx(1)
    assert verdicts(for_a_step) == {"dual-gradient-step": "supported"}


@pytest.mark.slow
def test_a_trained_layer_of_linear_attention_takes_one_step(tmp_path):
    findings, found = descent.main(tmp_path)
    assert verdicts(findings) == {"gradient-step": "refuted", "dual-gradient-step": "supported"}
    assert max(found["prediction"], found["QK"], found["OV"]) < 0.1
    assert found["step size"] == pytest.approx(descent.RATE, abs=0.02)
    assert (tmp_path / "products.png").exists()


def test_the_roles_of_indirect_object_identification_point_at_the_right_words():
    task = tokenised(iclprobe.read_prompts(ioi.prompts(8)), byte_tokenizer(), 300)
    for version, answers in enumerate(("answers", "wrong")):
        batch = task.batch(torch.arange(8), version)
        keys = ioi.ROLES[0].keys(batch)[:, -1]
        for row, words, own in zip(task.grid.prompts.rows, task.words(batch), keys, strict=True):
            name = "".join(word for word, is_key in zip(words, own, strict=True) if is_key)
            assert (name,) == getattr(row, answers) and row.versions[version].text.count(name) == 1


@pytest.mark.slow
def test_gpt2_has_the_published_heads_of_indirect_object_identification():
    model = iclprobe.load("openai-community/gpt2", task=ioi.prompts())
    published = {name: set(heads.split()) for name, heads in ioi.PUBLISHED.items()}
    (judged,) = Trial(model, ioi.ROLES[:2], full=False).judge([THRESHOLDS])  # As `probe` does.
    movers, inhibitors = judged.verdicts.itertuples()
    assert published["negative name-mover"] <= set(movers.opposing.split())
    assert {"L9H9", "L10H0"} <= set(movers.heads.split())
    assert {"L7H9", "L8H6", "L8H10"} <= set(inhibitors.heads.split())
    assert inhibitors.transfer_low > 0.1 and "L9H9.q" in inhibitors.into

    found = iclprobe.discover_circuit(model)
    classes = ioi.against_published(found).set_index("class")["found"].map(len)
    assert classes.drop("unpublished").sum() > 26 / 2 and found.summary["recovered"] > 0.8
