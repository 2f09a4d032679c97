"""Programs, their swaps and their fidelities, against brute force and known models."""

from dataclasses import replace
from functools import partial
from math import nan

import pytest
import torch
from sklearn.linear_model import Lasso, Ridge
from sklearn.metrics import r2_score
from tiny_models import bridge, save_language_model

from iclprobe import InputError, Program, Theory, compare, load, wrap
from iclprobe.analysis.papers.calibration.families.sets import SETTLING
from iclprobe.analysis.theory import chosen_programs
from iclprobe.analysis.verdicts.budget import Budget
from iclprobe.analysis.verdicts.programs import fidelities, verdict
from iclprobe.analysis.verdicts.swaps import Swaps
from iclprobe.probes.linear import untrained_twin
from iclprobe.tasks import LinearRegression, SparseRegression, SparseRetrieval, VectorRetrieval
from iclprobe.trained_models.base.intervals import Estimate
from iclprobe.trained_models.base.seeds import stream

RETRIEVAL = {
    "one-sparse": "running-set",
    "pooled-matches": "pooled-matches",
    "column-wise": "column-wise",
}


def table(model, programs=None, prompts=256):
    programs = programs or chosen_programs(model.task, None)
    return fidelities(model, programs, Budget(prompts), 0).set_index(["condition", "program"])


def at(batch, tokens, example):
    return batch.mask(tokens) & (batch.example_of == example)


@pytest.mark.parametrize(
    "task", [SparseRetrieval(m=4, examples=3, sparsity=2), VectorRetrieval(m=4, examples=3)]
)
def test_retrieval_programs_move_as_bayes_does_on_a_spliced_prompt(task):
    running, pooled, columns = programs = chosen_programs(task, None)
    base = task.sample(128, stream(0), "rademacher")
    donor, before = running.donors(base, stream(1)), task.ideal(base)[:, -1]
    assert torch.equal(donor.targets, base.targets)
    for program in programs:
        torch.testing.assert_close(program.traced(base)[0], before)
    for example in range(2):
        x = base.hidden["x"].clone()
        x[:, example] = donor.hidden["x"][:, example]
        spliced = task.ideal(task.batch(x, base.hidden["hypothesis"]))[:, -1] - before
        whole = (task.ideal(donor)[:, -1] - before) * (example == 1)
        expected = {
            "labels": (whole, spliced, 0 * whole),
            "inputs": (0 * whole, 0 * whole, spliced),
        }
        assert spliced.any()
        for tokens, changes in expected.items():
            for program, change in zip((running, pooled, columns), changes, strict=True):
                found = program.change(base, donor, at(base, tokens, example))
                torch.testing.assert_close(found, change)


def test_the_descent_programs_are_scikit_learns_ridge():
    task = LinearRegression(d=3, examples=12, noise=0.5, layout="encoder")
    primal, dual = chosen_programs(task, None)
    base = task.sample(4, stream(0))
    donor = primal.donors(base, stream(1))
    penalty = task.objective("regression", 11).l2

    def ridge(y):
        fit, each = Ridge(penalty, fit_intercept=False).fit, zip(xs, y, strict=True)
        return torch.tensor([fit(x[:-1], own[:-1]).predict(x[-1:])[0] for x, own in each])

    xs, y = base.hidden["x"].numpy(), base.hidden["y"].numpy()
    spliced = y.copy()
    spliced[:, 2] = donor.hidden["y"][:, 2].numpy()
    moved = primal.change(base, donor, at(base, "context", 2))
    torch.testing.assert_close(moved, ridge(spliced) - ridge(y))
    torch.testing.assert_close(dual.traced(base)[0], ridge(y))
    every = sum(dual.change(base, donor, at(base, "context", e)) for e in range(11))
    torch.testing.assert_close(every, ridge(donor.hidden["y"].numpy()) - ridge(y))


def test_a_program_says_nothing_of_a_swap_that_splits_its_variable():
    task = SparseRetrieval(m=3, examples=3)
    columns, base = chosen_programs(task, None)[2], task.sample(4, stream(0), "rademacher")
    donor = columns.donors(base, stream(1))
    assert columns.change(base, donor, at(base, "prediction", 0)).isnan().all()


@pytest.mark.parametrize("seed", range(3))
def test_fidelity_is_r_squared_about_zero(seed):
    predicted, noise = torch.rand(2, 64, generator=stream(seed)).double() - 0.5
    moved = 0.7 * predicted + 0.3 * noise
    # Mirrored, the mean is 0, about which scikit-learn takes its variance.
    expected = r2_score(torch.cat([predicted, -predicted]), torch.cat([moved, -moved]))
    assert Swaps(None, None, predicted[:, None]).fidelity(moved, 0).value == pytest.approx(expected)


def test_one_huge_change_does_not_decide_a_fidelity():
    predicted, moved = torch.ones(2, 109).double()
    predicted[0], moved[0] = 1e3, 0
    # Its capped square c is 9 times the mean, (108 + c) / 109, which is 9 in 109 of the sum.
    assert Swaps(None, None, predicted[:, None]).fidelity(moved, 0).value == pytest.approx(
        100 / 109
    )


@pytest.mark.parametrize(
    ("own", "rivals", "has_alike", "expected"),
    [
        ((0.9, 0.85, 0.95), [(0, 0, 0)], False, "runs"),
        ((0.9, 0.85, 0.95), [(0.9, 0.85, 0.95)], True, "cannot-tell"),
        ((nan, nan, nan), [(1, 1, 1)], False, "cannot-tell"),
        ((0.7, 0.6, 0.85), [(0.2, 0.1, 0.3), (nan, nan, nan)], False, "closest"),
        ((0.7, 0.6, 0.85), [(0.5, 0.4, 0.7)], False, "undecided"),
        ((0.7, 0.6, 0.85), [], False, "undecided"),
        ((0.2, 0.1, 0.3), [(0.7, 0.6, 0.85)], False, "beaten"),
        ((0.03, 0.02, 0.04), [(0, 0, 0)], False, "no-match"),
        ((0, 0, 0), [(0.03, 0.02, 0.04)], False, "no-match"),
    ],
)
def test_the_verdict(own, rivals, has_alike, expected):
    own, rivals = Estimate(*own), [Estimate(*rival) for rival in rivals]
    assert verdict(own, rivals, has_alike, agreement=1.0) == expected
    assert verdict(own, rivals, has_alike, agreement=0.5) != "runs"


@pytest.mark.parametrize("size", ["m=4,examples=4", "m=6,examples=3"])
@pytest.mark.parametrize(("construction", "true"), RETRIEVAL.items())
def test_each_construction_runs_its_own_program_alone(construction, true, size):
    model = load(f"construction:{construction},{size}")
    for condition in model.task.conditions:
        batch = model.task.sample(64, stream(0), condition)
        torch.testing.assert_close(model.predict(batch), model.task.ideal(batch), atol=1e-3, rtol=0)
    found = table(model)
    assert set(found.loc["gaussian", "verdict"]) == {"cannot-tell"}
    assert found.loc["gaussian", "fidelity"].isna().all()
    for name, row in found.loc["rademacher"].iterrows():
        assert row["fidelity"] > 0.999 if name == true else row["fidelity"] < 0.05
        assert row["verdict"] == ("runs" if name == true else "beaten")
        assert abs(row["untrained"]) < 0.1
    layer = {"running-set": "2", "pooled-matches": "1", "column-wise": "0"}[true]
    assert found.loc[("rademacher", true), "layers"] == layer


@pytest.mark.slow
@pytest.mark.parametrize("true", ["primal-descent", "dual-descent"])
def test_primal_and_dual_descent_are_told_apart(true):
    is_primal = true == "primal-descent"
    model = load("construction:ridge") if is_primal else SETTLING["preconditioned"].build(0).model
    verdicts = table(model, prompts=1024).loc["regression", "verdict"]
    assert verdicts.pop(true) in ("runs", "closest") and list(verdicts) == ["beaten"]


def test_the_sparse_programs_are_scikit_learns_lasso_and_ridge():
    task = SparseRegression(d=4, examples=9, layout="encoder")
    programs, base = chosen_programs(task, None), task.sample(4, stream(0))
    donor, l1 = programs[0].donors(base, stream(1)), task.objective("regression", 8).l1
    xs, y = base.hidden["x"].numpy(), base.hidden["y"].numpy()
    spliced = y.copy()
    spliced[:, 2] = donor.hidden["y"][:, 2].numpy()
    for program, fitter in zip(
        programs, (Lasso(l1 / 8, tol=1e-10), Ridge(task.penalty)), strict=True
    ):
        fit = fitter.set_params(fit_intercept=False, max_iter=100_000).fit
        after, before = (
            torch.tensor(
                [
                    fit(x[:-1], own[:-1]).predict(x[-1:])[0]
                    for x, own in zip(xs, labels, strict=True)
                ]
            )
            for labels in (spliced, y)
        )
        moved = program.change(base, donor, at(base, "context", 2))
        torch.testing.assert_close(moved, after - before, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("true", ["primal-descent", "ridge-descent"])
def test_the_lasso_and_ridge_are_told_apart(true):
    model = load("construction:lasso")
    if true == "ridge-descent":  # Its penalty is the one that suits the sparse task.
        dense = load("construction:ridge,d=10,noise=0.1,steps=12")
        task = model.task.model_copy(update={"examples": dense.task.examples})
        model = replace(dense, config=dense.config.model_copy(update={"task": task}))
    verdicts = table(model, prompts=1024).loc["regression", "verdict"]
    assert verdicts.pop(true) in ("runs", "closest") and list(verdicts) == ["beaten"]


def test_random_weights_match_no_program():
    found = table(untrained_twin(load("construction:one-sparse,m=4,examples=3"), 1))
    assert set(found.loc["rademacher", "verdict"]) == {"no-match"}


def test_programs_that_never_disagree_cannot_be_told_apart():
    model = load("construction:one-sparse,m=4,examples=3")
    running = chosen_programs(model.task, None)[0]
    alone = table(model, [running]).loc["rademacher"]
    assert list(alone["verdict"]) == ["runs"]
    twins = table(model, [running, replace(running, name="twin")]).loc["rademacher"]
    assert list(twins["fidelity"]) == pytest.approx([1, 1], abs=0.01)
    assert list(twins["verdict"]) == ["cannot-tell"] * 2
    assert list(twins["alike"]) == ["twin", "running-set"]


def test_each_pair_has_a_program_that_moves_and_a_rival_that_disagrees():
    task = SparseRetrieval(m=4, examples=4)
    programs = chosen_programs(task, None)
    predicted = Swaps.draw(task, "rademacher", programs, 64, stream(0)).predicted
    assert (predicted.amax(dim=1) > predicted.amin(dim=1)).all()
    assert (predicted.count_nonzero(dim=0) >= 32).all()


@pytest.mark.lens
def test_a_live_model_moves_under_hooks_as_it_does_in_the_fast_engine(random_model):
    model = random_model(task=SparseRetrieval(m=3, examples=3))
    live = wrap(model.hooked(), model.task, engine="hooks")
    swaps = Swaps.draw(model.task, "rademacher", chosen_programs(model.task, None), 16, stream(0))
    windows = [range(model.shape.n_layers), range(1, 2)]
    fast = swaps.moved(model, windows)
    assert not live.is_fused and fast.abs().amax(dim=0).min() > 1e-3
    torch.testing.assert_close(swaps.moved(live, windows), fast, atol=1e-4, rtol=0)
    assert table(live, prompts=64).loc["rademacher", "fidelity"].notna().all()


@pytest.mark.lens
@pytest.mark.parametrize("part", "kv")
def test_a_live_model_that_ignores_edits_of_keys_or_values_is_refused(part, random_model):
    model = random_model(task=SparseRetrieval(m=3, examples=3))
    hooked, name = model.hooked(), f"blocks.0.attn.hook_{part}"
    live = wrap(hooked, model.task, engine="hooks")
    point = hooked.hook_dict[name]
    point._call_impl = lambda x, show=point._call_impl: (show(x), x)[1]
    swaps = Swaps.draw(model.task, "rademacher", chosen_programs(model.task, None), 16, stream(0))
    with pytest.raises(InputError, match=f"ignores edits at {name}"):
        swaps.moved(live, [range(2)])


@pytest.mark.lens
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_so_does_a_language_model(family, tmp_path):
    task = "text-retrieval,m=2,examples=3"
    model = load(save_language_model(family, tmp_path), task=task)
    live = wrap(bridge(tmp_path), task, engine="hooks")
    program = Program("p", lambda b, v: v("y", b.targets)[:, :-1].sum(1), {"y": "labels"})
    swaps = Swaps.draw(model.task, model.task.conditions[0], [program], 4, stream(0))
    fast, slow = (swaps.moved(own, [range(2)]) for own in (model, live))
    assert model.is_fused and fast.abs().max() > 1e-4
    torch.testing.assert_close(slow, fast, atol=1e-2 * float(fast.abs().max()), rtol=0)


def test_a_lone_program_answers_for_the_swaps_that_it_ignores():
    model = load("construction:ridge,d=3,examples=12")
    primal = chosen_programs(model.task, None)[0]
    first = torch.arange(11) == 0
    only_first = replace(primal, run=lambda b, v: primal.run(b, lambda n, y: v(n, y) * first))
    assert table(model, [primal], 128)["fidelity"].item() > 0.8
    assert table(model, [only_first], 128)["fidelity"].item() < 0


def test_a_program_with_the_right_changes_and_the_wrong_answer_is_partial():
    model = load("construction:pooled-matches,m=3,examples=3")
    pooled = chosen_programs(model.task, None)[1]
    row = table(model, [replace(pooled, run=lambda b, v: pooled.run(b, v) + 1)]).iloc[1]
    assert row["fidelity"] > 0.999 and row["verdict"] == "partial"


def test_a_variable_at_the_wrong_tokens_loses_though_its_rival_cannot_say():
    model = load("construction:column-wise,m=3,examples=3")
    programs = chosen_programs(model.task, None)
    wrong = replace(programs[1], name="wrong", held_at={"matches": "prediction"})
    found = table(model, [*programs, wrong]).loc["rademacher"]
    assert list(found["verdict"]) == ["beaten", "beaten", "runs", "beaten"]
    assert list(found["untested"]) == ["", "", "label", ""]


@pytest.mark.slow
def test_a_program_may_edit_its_batch_and_use_numpy():
    def edits(batch, variable):
        x = batch.hidden["x"]
        last = x[:, -1].clone().numpy()
        x -= batch.targets[..., None]
        open_ = variable("matches", x.numpy() == 0)[:, :-1].all(axis=1)
        return (open_ * last).sum(axis=1) / open_.sum(axis=1)

    model = load("construction:pooled-matches,m=3,examples=3")
    programs = chosen_programs(model.task, None)
    mine = [programs[0], replace(programs[1], run=edits), programs[2]]
    columns = ["fidelity", "verdict", "pairs"]
    assert table(model, mine, 128)[columns].equals(table(model, programs, 128)[columns])


def test_a_task_with_one_hypothesis_has_no_programs():
    assert chosen_programs(SparseRetrieval(m=2, sparsity=2), None) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["retrieval-mixed", "retrieval-paper", "retrieval-rademacher"])
def test_trained_models_are_closest_to_pooled_matches(name):
    found = table(load(name), prompts=1024).loc["rademacher"]
    assert list(found["verdict"]) == ["beaten", "closest", "beaten"]
    assert found["fidelity"].iloc[1] == pytest.approx(0.7, abs=0.12)
    assert (found["high"].iloc[[0, 2]] < 0.2).all()


def first_match(task, batch, variable):
    matches = variable("matches", batch.hidden["x"] == batch.targets[..., None])[:, 0]
    return (matches * batch.hidden["x"][:, -1]).sum(dim=-1) / matches.sum(dim=-1)


@pytest.mark.lens
@pytest.mark.slow
def test_a_users_program_joins_the_papers_in_a_comparison():
    def programs(task):
        donors = chosen_programs(task, None)[0].donors
        return [Program("first", partial(first_match, task), {"matches": "labels"}, donors=donors)]

    models = [SETTLING["first-label"].build(0).model, load("construction:one-sparse,examples=3")]
    found = compare(models, Theory("mine", programs=programs), prompts=128).table("programs")
    running = found.query("verdict == 'runs'")
    assert list(running["model"]) == [model.name for model in models]
    assert list(running["program"]) == ["first", "running-set"]


def labels(batch, variable):
    return variable("label", batch.targets)[:, 0]


def mine(answer):
    return Program("p", lambda b, v: answer(v("y", b.targets), b), {"y": "labels"})


@pytest.mark.parametrize(
    ("programs", "message"),
    [
        (["labels"], "is not a Program"),
        ([Program("p", labels, {"label": "labels"})] * 2, "two programs are called 'p'"),
        ([Program("p", labels, {"y": "labels"})], r"variables \['label'\], and held_at \['y'\]"),
        ([Program("p", labels, {"label": "lables"})], "program 'p'.*unknown token set 'lables'"),
        ([Program("p", labels, {"label": "query-inputs"})], "held at no token of the context"),
        ([Program("p", lambda b, v: v("y", b.targets), {"y": "labels"})], "one number a prompt"),
        ([Program("p", lambda b, v: v("y", b.targets[:, 0]), {"y": "labels"})], "each prompt and"),
        ([Program("p", lambda b, v: v("y", v("y", b.targets)), {"y": "labels"})], "named twice"),
        ([Program("p", lambda b, v: 1 / 0, {})], "program 'p'.*ZeroDivisionError"),
        ([Program("p", labels, {"label": "labels"}, donors=lambda b, g: b[:1])], "same shape"),
        ([Program("p q", labels, {"label": "labels"})], "one word"),
        ([Program("p", labels, "labels")], "held_at must be a dict"),
        ([mine(lambda y, b: y[:, 0] + torch.rand(len(y)))], "what is random"),
        ([mine(lambda y, b: y[:, 0] * nan)], "NaN for every prompt"),
        ([mine(lambda y, b: b.targets[:, 0])], "use what `variable` returns"),
    ],
)
def test_a_faulty_program_is_refused_by_name(programs, message):
    with pytest.raises(InputError, match=message):
        chosen_programs(SparseRetrieval(), Theory("mine", programs=lambda task: programs))
