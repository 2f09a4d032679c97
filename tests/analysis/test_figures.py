"""What the reports' figures and sentences may and may not show."""

from dataclasses import replace
from itertools import pairwise
from math import nan

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from iclprobe import compare, load, probe, roles_for
from iclprobe.analysis.figures import attention, maps
from iclprobe.analysis.report.claims import result
from iclprobe.analysis.report.opening import opening
from iclprobe.analysis.report.patterns import role_patterns
from iclprobe.analysis.report.programs import program_sentence
from iclprobe.analysis.report.remarks import remarks
from iclprobe.analysis.verdicts.measuring import assess

SMALL = "construction:one-sparse,m=3,examples=3"


@pytest.fixture(scope="module")
def findings():
    return assess(load(SMALL), prompts=32)


def test_a_pattern_that_depends_on_content_is_drawn_for_single_prompts(findings):
    for role, pattern in role_patterns(findings, "rademacher", 1).items():
        assert pattern.predicted.index.nlevels == 1 + (role.depends_on == "content")
    pattern = role_patterns(findings, "rademacher", 1)[findings.roles[-1]]
    (observed,) = pattern.observed.values()
    assert list(observed.index) == [(i, query) for i in range(3) for query in ("x1.2", "x2.2")]
    np.testing.assert_allclose(observed, pattern.predicted, atol=1e-4)
    # In one prompt, and in no mean, the keys that get attention all get the same.
    for row in pattern.predicted.to_numpy():
        assert np.ptp(row[row > 0]) == 0


@pytest.mark.parametrize("tokens", [30, 200])
def test_token_labels_do_not_collide(tokens):
    names = [f"x{i}.0" for i in range(tokens)]
    figure = attention.side_by_side({"any": {"head": pd.DataFrame(np.eye(tokens), names, names)}})
    FigureCanvasAgg(figure).draw()
    for axis in (figure.axes[0].xaxis, figure.axes[0].yaxis):
        labels = axis.get_ticklabels()
        assert len(labels) >= 10
        assert all(own.get_text() == names[int(max(own.get_position()))] for own in labels)
        assert not any(a.overlaps(b) for a, b in pairwise(t.get_window_extent() for t in labels))


def test_a_cell_that_may_be_noise_is_blank():
    rows = [(0.11, -0.08, 0.27), (0.11, 0.02, 0.2), (-0.47, -0.6, -0.35), (nan, nan, nan)]
    table = pd.DataFrame(rows, columns=["effect", "low", "high"])
    np.testing.assert_equal([*maps.without_noise(table, "effect")["effect"]], [0, 0.11, -0.47, nan])
    among_many = maps.without_noise(table, "effect", cells=64)
    np.testing.assert_equal([*among_many["effect"]], [0, 0, -0.47, nan])


def test_a_refutation_beside_a_high_lift_says_why(findings):
    row = findings.verdicts.iloc[0].to_dict() | {"heads": "", "reason": "no-lift", "lift": 0.0}
    lifted = findings.tables["attention"].assign(lift=lambda t: (t["layer"] == 2).astype(float))
    said = result(replace(findings, tables={"attention": lifted}), row)
    assert "L2H0 has a plain lift of 1.00, which also counts" in said
    said = result(findings, row | {"reason": "rival", "with_pattern": "L2H0", "lift": 1})
    assert said.startswith("L2H0 has a weighed lift of 1.00, but another pattern fits better.")


@pytest.mark.parametrize("verdict", ["supported", "refuted"])
def test_an_unexplained_head_is_said_to_have_the_pattern_of_a_role_that_holds(findings, verdict):
    verdicts = findings.verdicts[:1].assign(verdict=verdict, with_pattern="L0H0 L1H0")
    numbers = {"effect": 0.4, "low": 0.3, "high": 0.5}
    head = verdicts.assign(heads="L1H0", site="L1H0.z", **numbers)
    tables = {"verdicts": verdicts, "unexplained": head, "knockout": head[:0], "outside": head[:0]}
    (said,) = remarks(replace(findings, tables=tables | {"heads": head.assign(disagree=False)}))
    assert ("It has the pattern of label-match" in said) == (verdict == "supported")


def test_an_observed_role_is_not_counted_as_a_step(findings):
    is_observed = findings.verdicts.eval("role == 'label-aggregation' and queries == 'inputs'")
    verdicts = findings.verdicts.assign(verdict=np.where(is_observed, "supported", "refuted"))
    said = opening(replace(findings, tables=findings.tables | {"verdicts": verdicts}))
    assert "None of the construction's steps is supported" in said
    assert "only observed, the evidence supports label-aggregation (inputs)." in said
    assert "encoding" not in said


@pytest.mark.parametrize(
    ("verdicts", "alike", "words"),
    [
        ("runs beaten", "", "it runs a, with fidelity 0.70 [0.60, 0.90], against 0.20 for b."),
        ("closest beaten", "", "no program is shown to reach 0.8. The closest is a"),
        ("undecided undecided", "b", "not shown to run any program"),
        ("cannot-tell cannot-tell", "b", "a has fidelity 0.70 [0.60, 0.90], but cannot be told"),
        ("partial beaten", "", "a has fidelity 0.70 [0.60, 0.90], but its own predictions are not"),
        ("no-match no-match", "", "it runs none of the programs"),
    ],
)
def test_a_program_is_named_only_as_far_as_its_verdict_goes(findings, verdicts, alike, words):
    columns = {"program": ["a", "b"], "fidelity": [0.7, 0.2], "verdict": verdicts.split()}
    table = pd.DataFrame(columns).assign(condition="gaussian", low=0.6, high=0.9, alike=alike)
    assert words in program_sentence(replace(findings, tables={"programs": table[::-1]}))


@pytest.mark.slow
def test_every_figure_names_its_conditions_and_a_comparison_draws_them_all():
    model = load(SMALL)
    for found in (probe(model, prompts=32), compare([model, model], prompts=32)):
        for name, figure in found.figures.items():
            words = " ".join(text.get_text() for text in figure.findobj(Text)).lower()
            conditions = [c for c in model.task.conditions if c in name] or model.task.conditions
            assert all(f"{condition} prompts" in words for condition in conditions), name


def test_a_panel_that_is_all_noise_says_so():
    cells = {"condition": ["a", "b"], "positions": "labels", "layer": 0, "applied": [0, 0.02]}
    blank, faint, _ = maps.by_layer_and_region(pd.DataFrame(cells), "applied", "applied").axes
    assert ["noise" in "".join(t.get_text() for t in ax.texts) for ax in (blank, faint)] == [1, 0]


def test_the_gate_is_explained_by_a_figure_that_fails_it(findings):
    effects = [1.24, 0.776, 1.24, 0.797]
    gate = findings.tables["gate"].assign(effect=effects, passed=[True, False] * 2)
    text = opening(replace(findings, tables=findings.tables | {"gate": gate}))
    assert "follows by 78% on Gaussian prompts and 79.7% on Rademacher" in text


@pytest.mark.slow
def test_a_joint_knockout_confines_each_role_to_its_own_keys():
    model = load(SMALL)
    known = {role.label: role for role in roles_for(model.task)}
    last, pooling = known["consistent-set (prediction)"], known["label-aggregation (labels)"]
    roles = [replace(last, name=pooling.name, keeps=last.keys), pooling]
    for ordered in roles, roles[::-1]:
        table = probe(model, ordered, prompts=64).tables["knockout"]
        rises = table.query("condition == 'rademacher'").set_index("queries")["rise"]
        assert rises.iloc[-1] == pytest.approx(rises["labels"], abs=0.02) and rises["labels"] > 0.05
