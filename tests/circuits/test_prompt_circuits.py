"""Edges and circuits on a file of prompts, whose two versions may differ in length."""

import json
from itertools import pairwise

import pandas as pd
import pytest
import torch
from byte_model import save_byte_model

import iclprobe
from iclprobe.analysis.cli import main
from iclprobe.circuits.attribution import estimated_changes
from iclprobe.circuits.edges import circuit_changes, edge_changes
from iclprobe.circuits.engine.graph import EMBED, all_edges
from iclprobe.circuits.engine.wiring import MEMORY
from iclprobe.circuits.faithfulness import Ablated
from iclprobe.trained_models.base.seeds import stream

pytestmark = [
    pytest.mark.lens,
    pytest.mark.filterwarnings("ignore:This circuit does not stand in"),
]

NAMES = ["Al", "Bo", "Eve", "Finn", "Jo", "Kim", "Li", "Omar", "Uma"]
TABLE = pd.DataFrame(
    [
        (f"{start}{{{{who:{one}}}}} is", f"{start}{{{{who:{other}}}}} is", one[0], other[0])
        for start in ("So ", "And so ")
        for one, other in pairwise(NAMES)
    ],
    columns=["prompt", "counterfactual", "answer", "counterfactual_answer"],
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("model"), layers=2)


def loaded(folder, metric="logit-difference", table=TABLE):
    return iclprobe.load(folder, task=iclprobe.read_prompts(table, metric=metric, verbatim=True))


@pytest.fixture(scope="module")
def model(folder):
    return loaded(folder)


@pytest.fixture(scope="module")
def pair(model):
    base, other = (model.task.batch(torch.arange(len(TABLE)), version) for version in (0, 1))
    assert not torch.equal(base.padding, other.padding)
    return base, other


def test_integrated_gradients_sum_to_the_patch_of_the_embedding(model, pair):
    base, other = pair
    edges = [edge for edge in all_edges(model.shape) if edge.source == EMBED]
    summed = estimated_changes(model, base, edges, other, steps=48).sum(dim=1)
    exact = edge_changes(model, base, [edges], other)[:, 0]
    torch.testing.assert_close(summed, exact, rtol=0, atol=0.02 * float(exact.abs().max()))


def test_keeping_some_edges_is_patching_the_others(model, pair):
    (base, other), edges = pair, all_edges(model.shape)
    kept = [edges[::2], edges[1::3], edges[-4:], []]
    others = [[edge for edge in edges if edge not in own] for own in kept]
    found, wanted = (
        circuit_changes(model, base, kept, other),
        edge_changes(model, base, others, other),
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4)


def test_the_search_and_the_tests_share_no_row_and_none_is_resampled_from_itself(model):
    choosing, testing = (
        Ablated.sample(model, "resample", None, 256, stream(0), MEMORY, side)
        for side in (False, True)
    )
    rows = torch.cat([own.batch.hidden["row"] for own in (choosing, testing)])
    assert sorted(rows.tolist()) == list(range(len(TABLE)))
    assert (testing.values.hidden["row"] != testing.batch.hidden["row"]).all()


@pytest.mark.parametrize(
    ("metric", "scoring"),
    [
        ("logit-difference", "integrated-gradients"),
        pytest.param("probability", "exact", marks=pytest.mark.slow),
        pytest.param("kl", "exact", marks=pytest.mark.slow),
        pytest.param("kl", "integrated-gradients", marks=pytest.mark.slow),
    ],
)
def test_the_curve_runs_from_the_counterfactual_to_the_model(folder, metric, scoring):
    alike = TABLE.replace(r"who:(\w)\w+", r"who:\1", regex=True)
    found = iclprobe.discover_circuit(loaded(folder, metric, alike), scoring=scoring)
    assert found.ablation == "counterfactual" and found.prompts == (8, 8) and found.circuit
    ends = found.faithfulness.iloc[[0, -1]]
    assert list(ends["faithfulness"]) == pytest.approx([-3, 1], abs=0.01)
    assert list(ends["recovered"]) == pytest.approx([0, 1], abs=0.01)


def test_too_few_rows_to_split_are_refused(folder):
    with pytest.raises(iclprobe.InputError, match="at least 4"):
        iclprobe.discover_circuit(loaded(folder, table=TABLE[:3]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "work", "ablation"),
    [([], 0, "counterfactual"), (["--ablation=resample", "--threshold=0.9"], 1e12, "resample")],
)
def test_the_command_reports_on_a_file(folder, tmp_path, monkeypatch, flags, work, ablation):
    monkeypatch.setattr("iclprobe.circuits.discovery._EXACT_WORK", work)
    TABLE.to_csv(file := tmp_path / "pairs.csv", index=False)
    out = tmp_path / "out"
    assert main(["circuit", str(folder), "--task", str(file), "--out", str(out), *flags]) == 0
    run, page = json.loads((out / "run.json").read_text()), (out / "report.html").read_text()
    assert run["arguments"]["ablation"] == ablation and "8 chose the circuit and 8 others" in page
    assert ("integrated gradients" in page) == (run["scoring"] != "exact") == (not work)
    assert all(note[:20] in page for note in iclprobe.read_prompts(file).notes)
    if flags:
        assert run["warning"] and run["warning"] in page
