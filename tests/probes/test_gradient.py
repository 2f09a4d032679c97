"""The fit score and the gradient-step roles, on models whose mechanism is known."""

import base64
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.cross_decomposition import CCA
from sklearn.linear_model import LinearRegression as LeastSquares

from iclprobe.analysis.loading import construct
from iclprobe.analysis.papers.calibration.families.parts import gated
from iclprobe.analysis.papers.calibration.families.sets import SETTLING
from iclprobe.analysis.report.picker import picker_data
from iclprobe.analysis.theory import roles_for
from iclprobe.analysis.verdicts.measuring import assess
from iclprobe.analysis.verdicts.trial import judge
from iclprobe.circuits.constructions.regression.descent import MASK, SQUARED_LOSS, Descent
from iclprobe.circuits.constructions.regression.named import CATALOGUE
from iclprobe.circuits.constructions.signals import stack
from iclprobe.probes.attention import score_heads
from iclprobe.probes.fit import against_quantities, fit_heads
from iclprobe.probes.roles import check_roles
from iclprobe.probes.theories.regression.gradient import DUAL_STEP
from iclprobe.probes.theories.retrieval import BROADCAST
from iclprobe.tasks import SparseRetrieval
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.hooks import attention_patterns
from iclprobe.trained_models.network.model import Model
from iclprobe.trained_models.network.sites import parse_heads
from iclprobe.trained_models.tasks import TASKS
from iclprobe.trained_models.tasks.regression.families import LinearRegression
from iclprobe.trained_models.tasks.regression.linear import LinearTask
from iclprobe.weights import Blueprint

pytestmark = pytest.mark.lens

TASK = LinearRegression(d=2, examples=17, layout="encoder")
BATCH = TASK.sample(128, stream(0))


def dual_steps(plan, name):
    """Each token moves its own prediction by the others' residuals."""
    fit = 0
    for _ in range(4):
        residual = 0.6 * (plan.y - fit)
        for sign in (1, -1):
            scores = [(sign * plan.x, plan.x), (-MASK, plan.is_query)]
            plan.attend(name, scores, sign * residual, [(DUAL_STEP.name, "query")], add=True)
        fit = plan[name]
    return fit


def primal_steps(plan, name):
    w = plan.start
    for _ in range(4):
        w = plan.step(name, w, SQUARED_LOSS, 0.6)
    return plan.apply(f"{name}-prediction", w)


def verdicts(model):
    return judge(model, prompts=64).verdicts.set_index("role")


@pytest.mark.parametrize("layout", ["encoder", "interleaved"])
@pytest.mark.parametrize("kind", [task for task in TASKS.values() if issubclass(task, LinearTask)])
def test_each_task_has_both_roles_and_its_residuals_shrink(kind, layout):
    task = kind(examples=21, layout=layout)
    primal, dual = roles_for(task)
    check_roles(task, [primal, dual])
    batch = task.sample(16, stream(0))
    x, y, query = batch.hidden["x"], batch.hidden["y"], task.readout_positions[-1]
    keys = primal.predicted(batch)[0, query] > 0
    first, *_, last = (own[:, query, keys] for own in primal.quantities(batch).values())
    binary = ((y == 0) | (y == 1)).all(dim=1, keepdim=True)
    torch.testing.assert_close(first, y[:, :-1] - 0.5 * binary)
    assert (last.norm(dim=1) < first.norm(dim=1)).all()
    (similarity,) = dual.quantities(batch).values()
    torch.testing.assert_close(similarity[:, query, keys], (x[:, :-1] @ x[:, -1:].mT)[..., 0])


@pytest.mark.parametrize("stride", [1, 3])
def test_fit_is_scikit_learns_r2_on_the_keys_that_a_head_reaches(monkeypatch, stride):
    plan = Descent(TASK)
    unseen = plan.position("unseen", torch.arange(17) % stride > 0)
    scores = [(plan.x, plan.x), (0.7, plan.y), (1, 1), (-MASK, unseen)]
    model = plan.assemble(plan.attend("head", scores, 1))
    monkeypatch.setattr(Model, "chunk_size", 50)
    table = score_heads(model, BATCH, [DUAL_STEP])[DUAL_STEP].table().iloc[0]

    def r2(x):
        similarity = (x[:, :-1:stride] @ x[:, -1:].mT)[..., 0]
        weights = attention_patterns(model, BATCH)[:, 0, 0, -1, :-1:stride].double()
        columns = torch.stack([weights, similarity.relu(), (-similarity).relu()], dim=-1)
        columns = (columns - columns.mean(dim=1, keepdim=True)).flatten(0, 1).numpy()
        return (
            LeastSquares().fit(columns[:, 1:], columns[:, 0]).score(columns[:, 1:], columns[:, 0])
        )

    fit, null = r2(BATCH.hidden["x"]), r2(BATCH.hidden["x"].roll(1, dims=0))
    assert 0.5 < fit < 0.9
    expected = [fit, null, (fit - null) / (1 - null)]
    assert list(table[["fit", "null", "lift"]]) == pytest.approx(expected, abs=3e-4)
    assert table[["mass", "overlap", "uniformity", "mass_low"]].isna().all()


def test_only_a_head_that_follows_the_quantity_has_lift():
    plan = Descent(TASK)
    heads = {
        "follows": [(plan.x, plan.x)],
        "follows, negated and small": [(-1e-6 * plan.x, plan.x)],
        "fixed direction": [([1, 2], plan.x)],
        "position": [(1, plan.position("index", torch.arange(17)))],
        "even": [(1, 1)],
        "itself, all but a trace": [(1e-6 * plan.x, plan.x), (1, plan.is_query)],
        "silent": [(1, -1)],
    }
    model = plan.assemble(sum(plan.attend(name, scores, 1) for name, scores in heads.items()))
    lifts = score_heads(model, BATCH, [DUAL_STEP])[DUAL_STEP].mean("lift").tolist()
    assert lifts == pytest.approx([1, 1, 0, 0, 0, 0, np.nan], abs=0.1, nan_ok=True)


def test_softmax_heads_on_interleaved_tokens_are_told_apart():
    task = LinearRegression(d=2, examples=17)
    plan, position = Blueprint(task), torch.arange(task.length)
    value, is_label = plan.token("value"), plan.position("is-label", position % 2)
    example = plan.position("example", torch.eye(17)[position // 2])
    x = plan.attend("x", [(40 * example, example), (-40, is_label)], value)
    kernel = plan.attend("kernel", [(0.3 * x, x), (40, is_label)], value[0])
    label = plan.attend("label", [(0.5 + 0 * x[0], value[0]), (40, is_label)], x)
    model = plan.assemble(kernel + label[0])
    scores = score_heads(model, task.sample(128, stream(0)), roles_for(task))
    primal, dual = (own.mean("lift")[2:] for own in scores.values())
    assert min(dual[0], primal[1]) > 0.7 and max(dual[1], primal[0]) < 0.05


def test_a_relu_heads_mass_is_a_share_of_its_row():
    task = SparseRetrieval(m=2, examples=3)
    plan, position = Blueprint(task, attention="relu"), torch.arange(9)
    ramp = plan.position("ramp", (position % 3 == 2) * position)
    model = plan.assemble(sum(plan.attend(str(s), [(s, ramp)], 1) for s in (1e-3, 50, -1)))
    scores = score_heads(model, task.sample(4, stream(0)), [BROADCAST])[BROADCAST]
    share = (1 + 5 / 7) / 2  # Example 1 sees label 2 alone; example 2 sees labels 2 and 5.
    assert scores.mean("mass").tolist() == pytest.approx([share, share, 0])


@pytest.mark.parametrize(
    "spec",
    ["ridge,d=2,steps=4", *(pytest.param(name, marks=pytest.mark.slow) for name in CATALOGUE)],
)
def test_a_constructions_declared_heads_are_supported_in_the_primal_form_alone(spec):
    model = construct(spec)
    found = judge(model, prompts=256 if spec == "select-ridge" else 128).verdicts
    declared = set(model.config.circuit.heads("gradient-step", "query"))
    for row in found.query("role == 'gradient-step'").itertuples():
        assert row.verdict == "supported" and set(parse_heads(row.heads)) <= declared
        if spec == "select-ridge":  # Its validation heads follow the residual too.
            assert {layer for layer, _ in set(parse_heads(row.with_pattern)) - declared} == {9}
        elif not spec.startswith(("logistic", "select-task")):  # Some of their heads are silent.
            assert set(parse_heads(row.with_pattern)) == declared
    assert set(found.query("role == 'dual-gradient-step'")["verdict"]) == {"refuted"}


@pytest.mark.slow
@pytest.mark.parametrize("used", ["gradient-step", "dual-gradient-step"])
def test_of_two_forms_that_both_run_the_one_that_is_read_is_supported(used):
    plan = Descent(TASK)
    forms = {"gradient-step": primal_steps(plan, "w"), "dual-gradient-step": dual_steps(plan, "f")}
    model = plan.assemble(forms.pop(used))
    found = verdicts(model)
    assert found.loc[used, "verdict"] == "supported"
    assert set(parse_heads(found.loc[used, "heads"])) <= set(
        model.config.circuit.heads(used, "query")
    )
    assert found.loc[next(iter(forms)), "verdict"] == "pattern-only"


def test_a_decoy_beside_the_real_heads_is_left_out_of_the_group():
    plan = Descent(TASK)
    plan.step("decoy", plan.start, SQUARED_LOSS, 0.6)
    row = verdicts(plan.assemble(primal_steps(plan, "w"))).loc["gradient-step"]
    assert row["verdict"] == "supported" and row["dropped"] == "L0H0 L0H1"


def in_batches(batches):
    """Dual steps, each on the examples whose index leaves one of its batch's remainders by 5."""
    plan = Descent(LinearRegression(d=2, examples=41, noise=0.25, layout="encoder"))
    index, fit = torch.arange(41), 0 * plan.y
    for step, remainders in enumerate(batches):
        seen = torch.isin(index % 5, torch.tensor(remainders)) & (index < 40)
        unseen, value = (
            plan.position(f"unseen-{step}", ~seen),
            20 / int(seen.sum()) * (plan.y - fit),
        )
        for sign in (1, -1):
            scores = [(sign * plan.x, plan.x), (-MASK, unseen)]
            fit = plan.attend("fit", scores, sign * value, add=True)
    return plan.assemble(fit)


@pytest.mark.slow
def test_heads_that_divide_the_examples_among_them_play_the_role():
    (row,) = judge(in_batches([[0], [1], [2], [3], [4]]), [DUAL_STEP], 128).verdicts.itertuples()
    assert row.verdict == "supported" and row.lift > 0.95


@pytest.mark.slow
def test_a_role_is_not_supported_if_no_head_ever_reaches_many_of_its_keys():
    fewer = replace(
        DUAL_STEP, name="fewer", weights=lambda b: DUAL_STEP.weights(b) * (torch.arange(41) % 5 < 3)
    )
    found = judge(in_batches([[0, 1, 2]] * 4), [DUAL_STEP, fewer], 128).verdicts
    assert list(found["reason"]) == ["loose-fit", "carries"]


def test_the_fit_of_heads_together_is_scikit_learns_canonical_correlation():
    plan = Descent(TASK)
    scores = [[(plan.x[0], plan.x[0])], [(-plan.x, plan.x), (2, plan.y)], [(plan.x[1], plan.x[0])]]
    model = plan.assemble(sum(plan.attend(str(i), own, 1) for i, own in enumerate(scores)))
    weights = attention_patterns(model, BATCH).flatten(1, 2)[:, :, -1, :-1].double().mT
    similarity = BATCH.hidden["x"][:, :-1] @ BATCH.hidden["x"][:, -1:].mT
    parts = torch.cat([similarity, -similarity], dim=-1).relu()
    fit = fit_heads(model, BATCH, [DUAL_STEP])[DUAL_STEP]
    for heads in ([0], [2, 0], [0, 1, 2]):
        sides = [
            (own - own.mean(1, keepdim=True)).flatten(0, 1) for own in (weights[..., heads], parts)
        ]
        blends = CCA(1, tol=1e-12).fit_transform(*(side.numpy() for side in sides))
        expected = np.corrcoef(*(blend.ravel() for blend in blends))[0, 1] ** 2
        assert fit.of(heads).together == pytest.approx(expected, abs=1e-4) and expected < 0.8


def test_heads_that_follow_a_related_quantity_get_no_support():
    (row,) = judge(SETTLING["instruments"].build(0).model, [DUAL_STEP], 256).verdicts.itertuples()
    assert row.transfer_low > 0.5 and (row.verdict, row.reason) == ("inconclusive", "loose-fit")


@pytest.mark.slow
def test_heads_that_each_hold_one_term_of_the_product_play_the_role_together():
    model = SETTLING["narrow-heads"].build(0, 4).model
    (row,) = judge(model, [DUAL_STEP], 256).verdicts.itertuples()
    assert row.lift < 0.25 and row.verdict == "supported"


def one_step(weights):
    """A step in one layer. `weights(y, clipped, x)` gives each pair of heads' weights."""
    plan = Descent(LinearRegression(d=2, examples=41, noise=0.25, layout="encoder"))
    y = plan.relu("label", stack(plan.y, -plan.y), [1, -1])
    clipped = plan.relu("clipped", stack(plan.y + 0.2, plan.y - 0.2), [1, -1]) - 0.2
    for weight in weights(y, clipped, plan.x[0]):
        for sign in (1, -1):
            w = plan.attend(
                "w", [(1, sign * weight - MASK * plan.is_query)], sign * plan.x, add=True
            )
    return plan.assemble(plan.apply("answer", w))


@pytest.mark.parametrize(
    ("weights", "reason", "heads"),
    [
        (lambda y, c, x: [0.3 * y, 5 * c], "loose-fit", 4),
        (lambda y, c, x: [0.75 * y, 2 * c], "carries", 2),
        (lambda y, c, x: [0.3 * y, 2.5 * c + 0.2 * x, 2.5 * c - 0.2 * x], "loose-fit", 6),
        (lambda y, c, x: [0.5 * y + 0.8 * x, 0.5 * y - 0.8 * x], "carries", 4),
    ],
    ids=["clipped heads carry", "true heads carry", "only noise cancels", "all misfit cancels"],
)
def test_a_head_that_fits_badly_plays_only_if_its_layer_cancels_the_misfit(weights, reason, heads):
    model = one_step(weights)
    (row,) = judge(model, roles_for(model.task)[:1], 256).verdicts.itertuples()
    assert (row.reason, row.heads.split()) == (reason, [f"L1H{head}" for head in range(heads)])


@pytest.mark.parametrize(("loud", "drained", "fit"), [(5, 5, 1), (1, 5, 1), (5, 1, 0.5)])
def test_attention_is_weighed_by_values_only_where_they_make_up_for_it(loud, drained, fit):
    plan = Descent(TASK)
    is_plain = plan.position("is-plain", torch.arange(17) % 4 > 0)
    key = plan.x + (loud - 1) * gated(plan, "loud", plan.x, is_plain)
    value = is_plain + (1 - is_plain) / drained
    model = plan.assemble(plan.attend("head", [(plan.x, key)], value))
    scores = score_heads(model, BATCH, [DUAL_STEP])[DUAL_STEP]
    assert scores.mean("fit")[-1] == pytest.approx(fit, abs=0.1 if fit < 1 else 1e-3)
    if fit == 1:
        patterns = attention_patterns(model, BATCH).flatten(1, 2)[:, -1:]
        torch.testing.assert_close(
            scores.fit.of([len(model.shape.heads) - 1]).imposed(BATCH, patterns), patterns
        )


def test_with_a_bias_the_fit_is_scikit_learns_r2_beyond_each_positions_mean(monkeypatch):
    plan = Descent(TASK)
    late = plan.position("late", 20 + 30 * torch.arange(17.0))
    heads = [[(plan.x, plan.x), (0.7, plan.y), (1, late)], [(1, late)]]
    model = plan.assemble(sum(plan.attend(str(i), own, 1) for i, own in enumerate(heads)))
    monkeypatch.setattr(Model, "chunk_size", 50)
    monkeypatch.setattr("iclprobe.probes.fit._FLAT", 1e-5)
    plain, allowing = (
        score_heads(model, BATCH, [DUAL_STEP], allows_bias=allows)[DUAL_STEP]
        for allows in (False, True)
    )
    similarity = (BATCH.hidden["x"][:, :-1] @ BATCH.hidden["x"][:, -1:].mT)[..., 0]
    weights = attention_patterns(model, BATCH)[:, 0, 0, -1, :-1].double()
    columns = torch.stack([weights, similarity.relu(), (-similarity).relu()], dim=-1)
    columns = columns - columns.mean(dim=1, keepdim=True)
    columns = (columns - columns.mean(dim=0)).flatten(0, 1).numpy()
    r2 = LeastSquares().fit(columns[:, 1:], columns[:, 0]).score(columns[:, 1:], columns[:, 0])
    assert plain.mean("lift")[0] < 0.01 and 0.5 < r2 < 0.9
    assert allowing.mean("fit").tolist() == pytest.approx([r2, 0], abs=1e-4)
    assert allowing.fit.of([0]).together == pytest.approx(r2, abs=1e-4)


@pytest.mark.parametrize(("on_sink", "lift"), [(0, 1), (3e3, 1), (1e9, 0)])
def test_a_sink_hides_no_fit_unless_it_leaves_only_a_trace(on_sink, lift):
    plan = Descent(TASK)
    scores = [(plan.x, plan.x), (1, 10 + on_sink * plan.is_query)]
    found = score_heads(plan.assemble(plan.attend("head", scores, 1)), BATCH, [DUAL_STEP])
    assert float(found[DUAL_STEP].mean("lift")) == pytest.approx(lift, abs=0.03)


def test_a_quantitys_own_bias_earns_no_lift():
    plan, ramp = Descent(TASK), 30 * torch.arange(17.0)
    model = plan.assemble(plan.attend("head", [(plan.x, plan.x), (2, plan.y), (1, 30)], 1))
    tilted = replace(
        DUAL_STEP, follows=lambda b: {n: q + ramp for n, q in DUAL_STEP.quantities(b).items()}
    )
    scores = score_heads(model, BATCH, [DUAL_STEP, tilted], allows_bias=True)
    plain, found = (float(own.mean("lift")) for own in scores.values())
    assert plain < 0.5 and found == pytest.approx(plain, abs=0.02)


def test_a_head_that_is_read_for_its_bias_alone_gets_no_support():
    """It weighs the early examples against the late ones, and follows the quantity to no effect."""
    plan = Descent(LinearRegression(d=2, examples=41, noise=0.25, layout="encoder"))
    early = plan.position("early", torch.linspace(9, 1, 41))
    for sign in (1, -1):
        scores = [(1, sign * plan.y - MASK * plan.is_query)]
        w = plan.attend("w", scores, sign * plan.x, add=True)
    scores = [(0.3 * plan.x, plan.x), (1, early - MASK * plan.is_query)]
    model = plan.assemble(plan.apply("answer", plan.attend("pool", scores, w / 5)))
    (row,) = judge(model, [DUAL_STEP], 256).verdicts.itertuples()
    assert row.lift > 0.9 and row.transfer_low > 0.5 and row.reason == "flat-suffices"


def test_random_weights_support_nothing():
    model, generator = construct("ridge,d=2,steps=2"), stream(0)
    weights = {k: 0.3 * torch.randn(w.shape, generator=generator) for k, w in model.weights.items()}
    assert (
        not verdicts(replace(model, weights=weights))["verdict"].isin(["supported", "minor"]).any()
    )


@pytest.mark.slow
def test_the_figure_names_the_step_and_the_picker_keeps_weights_above_one():
    plan = Descent(TASK)
    plan.attend("loud", [(300, plan.y)], 1)
    model = plan.assemble(primal_steps(plan, "w"))
    findings = assess(model, prompts=16)
    points = against_quantities(model, BATCH, findings.roles[0], [(0, 1), (1, 0)])
    assert list(points["quantity"].unique()) == ["residual at step 0", "residual at step 1"]
    first = points[points["head"] == "L0H1"]
    np.testing.assert_allclose(first["attention"], (-first["value"]).clip(0) / 17, atol=1e-6)

    def unpack(packed):
        cells, tops = (base64.b64decode(packed[part]) for part in ("cells", "tops"))
        rows = np.frombuffer(cells, np.uint8).reshape(-1, 17) / 255
        return (rows * np.frombuffer(tops, "<f4")[:, None]).reshape(
            6, len(model.shape.heads), -1, 17
        )

    data = picker_data(findings)["conditions"]["regression"]
    expected = attention_patterns(model, findings.showcase("regression")[0][:5])[:, 0, 0].numpy()
    tolerance = expected.max() / 255
    assert expected.max() > 10
    np.testing.assert_allclose(unpack(data["observed"])[1:, 0], expected, atol=tolerance)
    np.testing.assert_allclose(unpack(data["fitted"][0])[1:, 0], expected[:, -1:], atol=tolerance)


@pytest.mark.parametrize(
    "follows",
    [
        lambda b: b.values,
        lambda b: {},
        lambda b: {"q": b.values},
        lambda b: {"q": b.values.mT[:, :1] / 0},
    ],
)
def test_a_quantity_of_the_wrong_form_is_refused(follows):
    with pytest.raises(InputError, match="follows must give a dict of finite tensors"):
        replace(DUAL_STEP, follows=follows).quantities(BATCH)


def test_a_role_cannot_both_follow_a_quantity_and_claim_shares():
    with pytest.raises(InputError, match="not shares"):
        replace(DUAL_STEP, claims_uniformity=True)
