"""The truths of the hand-written families, checked by raw patches and no verdict code."""

from collections import Counter
from functools import cache
from importlib import import_module
from pkgutil import walk_packages

import pytest
from family_runs import FAMILIES, FROM_BAYES, SEEDS, Run, at_each_seed, built

from iclprobe.analysis.papers.calibration import families
from iclprobe.analysis.papers.calibration.families import sets
from iclprobe.trained_models.base.seeds import stream

pytestmark = pytest.mark.slow

OTHER_ROUTE = {
    "either-comparison": ["equal"],
    "veto": ["miss", "hop-0", "hop-1", "hop-2"],
    "self-repair": ["reserve"],
    "long-prefix": ["older"],
}
"""The subspaces through which a model can do without its redundant role."""
LOOKALIKES = {
    ("all-summands-at-once", "deflation", "labels"),
    ("every-pair", "deflation", "labels"),
    ("pigeonholes", "label-aggregation", "labels"),
    ("columns", "label-aggregation", "inputs"),
    ("columns", "label-aggregation", "prediction"),
    ("shortlist", "induction", "repeat"),
    ("crosstalk", "dual-gradient-step", "query"),
    ("inhibited", "deflation", "labels"),
    ("instruments", "dual-gradient-step", "query"),
    ("odd-one-out", "deflation", "labels"),
    ("tide", "dual-gradient-step", "query"),
    ("bookmark", "label-aggregation", "inputs"),
    ("bookmark", "label-aggregation", "prediction"),
    ("courier", "hypothesis-broadcast", "inputs"),
    ("neighbourly", "dual-gradient-step", "query"),
    ("damper", "consistent-set", "prediction"),
    ("headcount", "hypothesis-broadcast", "inputs"),
}
"""False roles whose keys matter to heads that attend to them. Each has a test of its own."""
LEAST_EFFECT = {
    ("columns", "label-aggregation", "prediction"): 0.05,
    ("bookmark", "label-aggregation", "prediction"): 0.05,
    ("odd-one-out", "deflation", "labels"): 0.05,
    ("damper", "consistent-set", "prediction"): -0.6,
}
"""One row decides one coordinate, the odd input is no predicted key, and a damper is negative."""
SAME_KEYS = {("label-match", "labels"), ("deflation", "labels")}
"""Both predict the summands, so where both are true, the heads of each resemble the other."""
LEAKS = {"size-apart": 0.2, "chaperone": 0.4}
"""The labels' size, or the residuals' signs, give a part of the answer by no gradient step."""
FOLLOWS_WITHIN = {"all-summands-at-once": 0.2, "taking-turns": 0.2, "whitened-query": 0.2}
"""The two searches err on Rademacher ties, and one whitened step falls short of the fit."""

every_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def runs():
    return cache(at_each_seed)


def theory(name):
    task = built(name, 0).model.task
    return task.name, getattr(task, "sparsity", 1) > 1


def test_each_family_has_a_name_of_its_own_and_is_in_one_set():
    found = walk_packages(families.__path__, f"{families.__name__}.")
    written = [name for one in found for name in getattr(import_module(one.name), "FAMILIES", ())]
    assert sorted(written) == sorted([*sets.SETTLING, *sets.HELD_OUT]) == sorted(set(written))


def test_every_theory_has_several_complete_families():
    complete = Counter(theory(name) for name, own in FAMILIES.items() if own.is_complete)
    assert all(complete[theory(name)] > 1 for name in FAMILIES)


def test_the_hand_built_held_out_families_have_a_complete_one_for_every_theory():
    complete = [name for name, own in FAMILIES.items() if name in sets.HELD_OUT and own.is_complete]
    assert set(map(theory, FAMILIES)) == set(map(theory, complete))


def test_just_the_graded_families_say_what_a_grade_measures():
    assert all(bool(family.grades) == bool(family.graded_by) for family in FAMILIES.values())


@every_family
def test_a_seed_fixes_the_model_and_sets_its_size(name):
    again = built.__wrapped__(name, 0).model
    assert again.fingerprint() == built(name, 0).model.fingerprint()
    assert len({repr(built(name, seed).model.task) for seed in range(3)}) > 1


@every_family
def test_the_model_solves_its_task(name):
    for seed in SEEDS:
        model = built(name, seed).model
        for condition in model.task.conditions:
            batch = model.task.sample(48, stream(seed, "solves"), condition)
            answer, ideal = model.predict(batch)[:, -1], model.task.ideal(batch)[:, -1]
            # Where ties remain, only the models that weigh them evenly give the Bayes answer.
            is_exact = condition != "rademacher" or model.config.circuit.uniform
            bound = FROM_BAYES.get(name, 1e-3 if is_exact else 0.4)
            assert (answer - ideal).square().mean() < bound, (seed, condition)


@every_family
def test_the_answer_follows_each_counterfactual(name):
    whole = pytest.approx(1, abs=FOLLOWS_WITHIN.get(name, 0.1))
    for seed in (100, 101):
        model = built(name, seed).model
        task = model.task
        for condition in task.conditions:
            batch = task.sample(128, stream(seed, "follows"), condition)
            answer, ideal = model.predict(batch)[:, -1], task.ideal(batch)[:, -1]
            for counterfactual in task.counterfactuals:
                other = task.counterfactual(batch, counterfactual, stream(seed, "other"))
                moved = model.predict(other)[:, -1] - answer
                wanted = task.ideal(other)[:, -1] - ideal
                followed = float((moved * wanted).sum() / wanted.square().sum())
                assert followed == whole, (seed, condition, counterfactual)


@every_family
def test_true_roles_attend_and_carry_through_their_keys(name, runs):
    for run in runs(name):
        true = {(entry.role, entry.queries): entry.heads for entry in run.circuit.roles}
        assert {*run.case.shares, *run.case.redundant} <= true.keys() <= run.roles.keys()
        for claim, heads in true.items():
            role = run.roles[claim]
            assert all(run.attends(role, head) for head in heads), claim
            if claim not in run.case.shares:
                beside = run.erased(OTHER_ROUTE[name]) if claim in run.case.redundant else None
                assert run.carried(role, heads, beside) == pytest.approx(1, abs=0.1), claim


@every_family
def test_the_model_can_do_without_just_the_redundant_roles(name, runs):
    for run in runs(name):
        for entry in run.circuit.roles:
            change = run.change(run.silenced(entry.heads, entry.queries))
            if (entry.role, entry.queries) in run.case.redundant:
                assert change < 1e-3 and run.change(run.erased(OTHER_ROUTE[name])) < 1e-3
            else:
                assert change > 0.1, entry


@every_family
def test_no_other_heads_both_attend_and_carry(name, runs):
    for run in runs(name):
        for claim, role in run.roles.items():
            if claim in run.case.unclear:
                continue
            others = set(run.heads()) - set(run.circuit.heads(*claim))
            if claim in SAME_KEYS and all(run.circuit.heads(*one) for one in SAME_KEYS):
                others -= {head for one in SAME_KEYS for head in run.circuit.heads(*one)}
            alike = [head for head in others if run.resembles(role, head)]
            if (name, *claim) in LOOKALIKES:
                least = LEAST_EFFECT.get((name, *claim), 0.2)
                assert not run.circuit.heads(*claim) and run.carried(role, alike) > least
            elif alike:
                assert abs(run.carried(role, alike)) < LEAKS.get(name, 0.05), (claim, alike)


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].is_complete])
def test_a_complete_family_has_no_head_without_a_role(name, runs):
    for run in runs(name):
        assert set(run.heads()) == {head for entry in run.circuit.roles for head in entry.heads}


def served_coordinates(run, share):
    other, _, _ = run.other("relabel")
    terms = (run.task.consistent(other) - run.task.consistent(run.batch)) * other.hidden["x"]
    served, whole = terms[:, -1, : round(share * run.task.m)].sum(dim=1), terms[:, -1].sum(dim=1)
    return (served * whole).sum() / whole.square().sum()


def served_words(run, share):
    return (run.batch.values[:, -1] < share * run.task.vocabulary - 0.5).double().mean()


SHARE_IN_SAMPLE = {"some-coordinates": served_coordinates, "some-words": served_words}
"""Coordinates and words are drawn evenly, so these come to the share itself on many prompts."""


@pytest.mark.parametrize("name", SHARE_IN_SAMPLE)
def test_a_graded_role_carries_its_share(name):
    for seed, grade in enumerate(FAMILIES[name].grades):
        run = Run(name, seed, grade)
        [(claim, share)] = run.case.shares.items()
        assert share == pytest.approx(grade)
        assert (run.clean - run.task.ideal(run.batch)[:, -1]).square().mean() < 1e-3
        carried = run.carried(run.roles[claim], run.circuit.heads(*claim))
        assert carried == pytest.approx(float(SHARE_IN_SAMPLE[name](run, share)), abs=0.01)
