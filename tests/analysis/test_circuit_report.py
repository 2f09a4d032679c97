import json
import re
from dataclasses import replace

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from iclprobe.analysis.cli import main
from iclprobe.analysis.loading import load
from iclprobe.analysis.report import circuit_page as sentences
from iclprobe.analysis.report.circuit_page import circuit_page
from iclprobe.analysis.verdicts.circuit_study import construction_for, study_circuit
from iclprobe.analysis.verdicts.trial import judge
from iclprobe.tasks import SparseRetrieval, VectorRetrieval

SMALL = "construction:one-sparse-decoy,m=3,examples=3"


def quiet(stage):
    pass


@pytest.mark.lens
@pytest.mark.slow
def test_the_command_writes_an_offline_report_of_the_declared_circuit(tmp_path, capsys):
    assert main(["circuit", SMALL, "--out", str(tmp_path), "--prompts", "64"]) == 0
    assert "Scoring" in capsys.readouterr().err
    edges = pd.read_csv(tmp_path / "tables" / "edges.csv")
    assert {"source", "target", "score", "declared"} <= set(edges)
    assert roc_auc_score(edges["declared"], edges["score"]) >= 0.99
    run, declared = json.loads((tmp_path / "run.json").read_text()), load(SMALL).config.circuit
    assert set(run["circuit"]) == set(map(str, declared.edges))
    assert run["arguments"]["ablation"] == "resample"
    page = (tmp_path / "report.html").read_text()
    assert "Under resample ablation" in page and "all 9 declared edges" in page
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="(.*?)"', page)
    )
    assert len(list((tmp_path / "figures").glob("*.pdf"))) == page.count("<img") == 6


@pytest.mark.slow
@pytest.mark.lens
def test_heads_are_labelled_by_the_roles_they_play_and_a_decoy_by_none():
    model = load(SMALL)
    found = study_circuit(model, None, 64, 0, quiet)
    declared = {(head, entry.role) for entry in model.config.circuit.roles for head in entry.heads}
    assert set(sentences.head_roles(found)) == declared
    assert found.failed == []
    partly = sentences.opening(replace(found, failed=["rademacher"]))
    assert partly.startswith("This model has not learned the task on Rademacher prompts.")


@pytest.mark.lens
@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0.003, 0.999])
def test_an_untrained_model_is_said_not_to_have_learned(random_model, tmp_path, threshold):
    found = study_circuit(
        random_model(n_layers=1), None, 16, 0, quiet, counterfactual="move", threshold=threshold
    )
    assert bool(found.discovery.circuit) == (threshold < 0.5)
    circuit_page(found).write(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "This model has not learned the task. Under move ablation" in page
    assert "swaps two input columns" in page


@pytest.mark.parametrize(
    ("task", "name"),
    [
        (SparseRetrieval(inputs="gaussian"), "construction:one-sparse"),
        (SparseRetrieval(m=4, sparsity=2), "construction:s-sparse,m=4"),
        (VectorRetrieval(examples=3), "construction:vector,examples=3"),
        (VectorRetrieval(sparsity=2), None),
    ],
)
def test_a_task_is_matched_with_the_construction_for_its_prompts(task, name):
    assert getattr(construction_for(task), "name", None) == name


@pytest.mark.parametrize(
    "option", ["--ablation=resampel", "--condition=x", "--threshold=2", "--prompts=1"]
)
def test_a_mistake_is_one_line_and_leaves_nothing_behind(tmp_path, capsys, option):
    assert main(["circuit", SMALL, "--out", str(tmp_path / "out"), option]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.lens
def test_the_shipped_models_circuit_is_faithful_and_beats_random_ones(tmp_path):
    assert main(["circuit", "retrieval-mixed", "--out", str(tmp_path)]) == 0
    size = len(json.loads((tmp_path / "run.json").read_text())["circuit"])
    row = pd.read_csv(tmp_path / "tables" / "faithfulness.csv", index_col="size").loc[size]
    assert row["low"] > 0.8 and row["random_best"] < 0.5
    verdicts = pd.read_csv(tmp_path / "tables" / "verdicts.csv")["verdict"]
    assert list(verdicts) == list(judge(load("retrieval-mixed")).verdicts["verdict"])


@pytest.mark.slow
@pytest.mark.lens
def test_a_circuit_that_only_misses_declared_edges_says_which():
    found = study_circuit(load(SMALL), None, 16, 0, quiet, counterfactual="relabel")
    text = " ".join([sentences.opening(found), *sentences.remarks(found).values()])
    assert "it misses" in text and "adds" not in text
