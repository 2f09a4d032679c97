from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch

from iclprobe import InputError
from iclprobe.analysis.loading import construct
from iclprobe.analysis.theory import roles_for
from iclprobe.probes.attention import SCORES, output_uniformity, score_heads
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.model import Model

pytestmark = pytest.mark.lens

ROLES = [
    ("label-match", "labels"),
    ("label-aggregation", "labels"),
    ("label-aggregation", "inputs"),
    ("label-aggregation", "prediction"),
    ("hypothesis-broadcast", "inputs"),
    ("consistent-set", "prediction"),
]


def role_named(task, name, queries):
    return next(role for role in roles_for(task) if (role.name, role.queries) == (name, queries))


def predicted_rows(task, tokens, name, queries):
    """The documented table of roles, in plain loops: {query: {key: weight}}."""
    m, period, rows = task.m, task.m + 1, {}

    def shares(examples, start):
        fitting = [
            subset
            for subset in combinations(range(m), task.sparsity)
            if all(
                sum(tokens[e * period + j] for j in subset) == tokens[e * period + m]
                for e in examples
            )
        ]
        members = [j for subset in fitting for j in subset]
        return {start + j: members.count(j) / len(members) for j in members}

    slots = {"labels": [m], "inputs": range(m), "prediction": [m - 1]}[queries]
    for example in range(task.examples - 1) if queries == "labels" else range(1, task.examples):
        for query in (example * period + slot for slot in slots):
            labels = list(range(m, query + 1, period))
            rows[query] = {
                "label-match": shares([example], example * period),
                "label-aggregation": dict.fromkeys(labels, 1 / len(labels)),
                "hypothesis-broadcast": {labels[-1]: 1},
                "consistent-set": shares(range(example), example * period),
            }[name]
    return rows


def looped_scores(task, batch, patterns, name, queries):
    """Each scored row's example, mass, null, overlap and uniformity."""
    tokens, found = batch.values[..., 0].tolist(), []
    for prompt in range(len(batch)):
        others = predicted_rows(task, tokens[prompt - 1], name, queries)
        for query, wanted in predicted_rows(task, tokens[prompt], name, queries).items():
            row = patterns[prompt, query].copy()
            if name == "label-match":
                row[query] = 0
                row /= row.sum()
            mass = sum(row[key] for key in wanted)
            null = len(wanted) / (query + 1)
            if name in ("label-match", "consistent-set"):
                null = sum(row[key] for key in others[query])
            overlap = sum(min(row[key], share) for key, share in wanted.items())
            even = sum(min(row[key] / mass, share) for key, share in wanted.items())
            found.append(
                (
                    prompt,
                    query // (task.m + 1),
                    mass,
                    null,
                    overlap,
                    even if len(wanted) > 1 else np.nan,
                )
            )
    return np.array(found)


@pytest.mark.parametrize("sparsity", [1, 2])
@pytest.mark.parametrize(("name", "queries"), ROLES)
def test_scores_equal_plain_loops_over_the_cache(
    random_model, monkeypatch, name, queries, sparsity
):
    monkeypatch.setattr(Model, "chunk_size", 5)
    task = SparseRetrieval(m=4, examples=4, sparsity=sparsity)
    model, batch = random_model(task=task), task.sample(12, stream(0), "rademacher")
    _, cache = model.hooked().run_with_cache(model.encode(batch))
    rows = looped_scores(
        task, batch, cache["blocks.1.attn.hook_pattern"][:, 0].numpy(), name, queries
    )

    def expected(rows):
        mass, null, overlap = rows[:, 2:5].mean(axis=0)
        even = rows[~np.isnan(rows[:, 5]), 5]
        values = [
            mass,
            null,
            (mass - null) / (1 - null),
            overlap,
            even.mean() if len(even) else np.nan,
        ]
        return pytest.approx(values, abs=1e-6, nan_ok=True)

    role = role_named(task, name, queries)
    scores, head = score_heads(model, batch, [role])[role], "layer == 1 and head == 0"
    (whole,) = scores.table().query(head).to_dict("records")
    assert [whole[score] for score in SCORES] == expected(rows)
    assert whole["lift_low"] <= whole["lift"] <= whole["lift_high"]
    (second,) = scores.table_by_example().query(f"{head} and example == 2").to_dict("records")
    assert [second[score] for score in SCORES] == expected(rows[rows[:, 1] == 2])
    split = scores.table_by_group("coordinate", task.groups(batch))
    (own,) = split.query(f"{head} and coordinate == '1'").to_dict("records")
    prompts = batch.hidden["hypothesis"][:, 1].nonzero().flatten()
    assert [own[score] for score in SCORES] == expected(rows[np.isin(rows[:, 0], prompts)])


def test_a_head_that_is_blind_to_content_has_no_lift(random_model):
    model = random_model()
    model.weights["blocks.0.attn.W_K"].zero_()
    batch = model.task.sample(512, stream(0), "rademacher")
    for scores in score_heads(model, batch, roles_for(model.task)).values():
        assert scores.mean("lift")[:2].abs().max() < 1e-6


def test_permuting_the_residual_basis_changes_no_score(random_model):
    model, order = random_model(), torch.randperm(12, generator=stream(0))
    weights = {
        name: weight.index_select(weight.shape.index(12), order) if 12 in weight.shape else weight
        for name, weight in model.weights.items()
    }
    batch, roles = model.task.sample(16, stream(0)), roles_for(model.task)
    before, after = (score_heads(m, batch, roles) for m in (model, replace(model, weights=weights)))
    for role in roles:
        torch.testing.assert_close(before[role].by_prompt, after[role].by_prompt)


def test_the_output_weights_of_the_constructions_are_as_designed():
    uniform, argmax = construct("one-sparse"), construct("one-sparse-argmax")
    task, role = uniform.task, role_named(uniform.task, "consistent-set", "prediction")
    batch = task.sample(64, stream(0), "rademacher")
    sizes = (task.consistent(batch)[:, 1:] > 0).sum(dim=-1)
    assert output_uniformity(uniform, batch, role, 0.05).value == pytest.approx(1, abs=1e-3)
    one_of_each = (1 / sizes[sizes > 1]).mean().item()
    assert output_uniformity(argmax, batch, role, 0.05).value == pytest.approx(
        one_of_each, abs=1e-3
    )


@pytest.mark.parametrize("bad", [-1.0, torch.inf, torch.nan])
def test_weights_that_are_no_shares_are_refused(bad):
    task = SparseRetrieval(m=3, examples=3)
    role, batch = role_named(task, *ROLES[1]), task.sample(2, stream(0))
    spoilt = replace(role, weights=lambda batch: role.predicted(batch).fill_(bad))
    for use in (spoilt.predicted, spoilt.keys, spoilt.as_patched.predicted):
        with pytest.raises(InputError, match="non-negative and finite"):
            use(batch)
