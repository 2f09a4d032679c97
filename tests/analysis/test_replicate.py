"""`iclprobe replicate`: its report, its mistakes, and remaking the shipped tables."""

import json
import re
import shutil
from dataclasses import asdict, replace

import held
import pandas as pd
import pytest

from iclprobe.analysis.cli import main
from iclprobe.analysis.papers.retrieval import deflation, formation, universality
from iclprobe.analysis.replicate import stored
from iclprobe.analysis.replicate.experiment import Claim, Exhibit, Setup, Writeup
from iclprobe.analysis.replicate.replication import replicate
from iclprobe.analysis.report.page import Page
from iclprobe.analysis.sweep import store
from iclprobe.analysis.sweep.grid import read_grid
from iclprobe.analysis.theory import named
from iclprobe.analysis.verdicts.rule import THRESHOLDS
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.loading.checkpoint import read_checkpoint
from iclprobe.trained_models.training.learner import Learner
from iclprobe.trained_models.training.recipe import Recipe, read_recipe

EXPERIMENTS = named("experiments")
TINY = """
[task]
name = "sparse-retrieval"
m = 2
examples = 3
[model]
n_layers = 1
d_model = 8
[training]
steps = 2
snapshot_every = 2
optimizer = "adam"
"""


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """Tiny recipes in place of the shipped ones, and no tables."""
    folder = tmp_path / "shipped"
    folder.mkdir()
    (folder / "formation.toml").write_text(TINY)
    (folder / "universality.toml").write_text(f"prompts = 32\n{TINY}[[grid]]\nseeds = [0, 1]\n")
    for module in (formation, universality):
        monkeypatch.setattr(module, "SHIPPED", folder / module.NAME)
    monkeypatch.setattr(formation, "PROMPTS", 32)
    return folder


def test_the_report_opens_with_every_claim_and_its_result(tmp_path, monkeypatch, capsys):
    claims = [
        Claim("a <b>", "Fig. 1", "x", 0.797, 0.796, 0.798, True),
        Claim("b", "Fig. 2", "x", 250, 0, 500, False),
        Claim("c", "Fig. 3", "x", 0.5, 0.1, 0.9, None),
    ]
    exhibits = {"shown": Exhibit(pd.DataFrame({"a_b": [0.25]}), "A caption.")}
    outcome = Writeup("Title", "Method.", claims, exhibits, {"kept": pd.DataFrame({"a": [1]})})
    setups = []
    monkeypatch.setattr(deflation, "run", lambda setup: setups.append(setup) or outcome)
    command = ["replicate", "deflation", "deflation", "--seed", "3", "--out", str(tmp_path)]

    assert main(command) == 0
    assert [setup.seed for setup in setups] == [3]
    assert "1 held and 1 failed; the data leave 1 undecided" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "tables/claims.csv", dtype=str, keep_default_na=False)
    assert list(table)[:6] == ["experiment", "claim", "measured", "low", "high", "held"]
    assert list(table["held"]) == ["True", "False", ""]
    saved = {path.stem for path in (tmp_path / "tables").iterdir()}
    assert saved == {"claims", "deflation-shown", "deflation-kept"}
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    first = re.search(r"<table.*?</table>", page, re.DOTALL)[0]
    assert re.findall(r'class="badge (\w+)"', first) == ["held", "failed", "undecided"]
    for text in ("a &lt;b&gt;", "0.797 [0.796, 0.798]", "250 [0, 500]"):
        assert text in first

    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["deflation", "label-nosie"], "did you mean 'label-noise'"),
        (["outcome"], "unknown experiment 'outcome'"),
        (["deflation", "--device", "tpu"], "unknown device"),
        (["deflation", "--retrain", "runs"], "--retrain is for formation, universality"),
        (["formation"], "replicate formation --retrain DIR"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(arguments, message, shipped, tmp_path, capsys):
    assert main(["replicate", *arguments, "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_the_experiments_can_be_listed(capsys):
    assert main(["replicate", "--list"]) == 0
    listed = capsys.readouterr().out
    assert all(name in listed for name in EXPERIMENTS)


@pytest.mark.lens
@pytest.mark.slow
def test_retraining_makes_tables_that_can_be_shipped(shipped, tmp_path, monkeypatch):
    names, work = ["formation", "universality"], tmp_path / "work"
    for run in read_grid(shipped / "universality.toml"):  # Here, to save starting workers.
        folder = store.run_folder(work / "universality", run)
        assert not store.complete(replace(run, probe_seed=3), folder, "cpu", lambda stage: None)
    monkeypatch.setattr(Page, "write", lambda page, folder: None)  # The sweep's own report.
    fresh = replicate(names, Setup(seed=3, retrain=work))

    assert all("with seed 3," in fresh.writeups[name].remarks[0] for name in names)
    record = json.loads((work / "results/formation/provenance.json").read_text())
    assert [model["name"] for model in record["models"]] == ["step-0", "step-2"]
    final = record["models"][-1]
    assert final["weights_sha256"] == read_checkpoint(work / "formation").fingerprint()
    assert Recipe.parse(final["training"]["recipe"], "") == read_recipe(shipped / "formation.toml")
    # Two steps teach nothing: the loss never falls, and no run supports anything.
    assert {claim.held for claim in fresh.writeups["formation"].claims} == {None}
    assert {claim.measured for claim in fresh.writeups["universality"].claims} == {0}

    shutil.copytree(work / "results", shipped, dirs_exist_ok=True)
    again = replicate(names)
    pd.testing.assert_frame_equal(again.claims, fresh.claims)
    for name in names:
        assert fresh.writeups[name].remarks[0].startswith("Measured in this run")
        assert again.writeups[name].remarks[0].startswith("Not run here")

    monkeypatch.setattr(Learner, "advance", lambda self: pytest.fail("trained again"))
    assert formation.remake(Setup(), work / "formation").provenance["models"] == record["models"]
    shutil.rmtree(work / "formation/snapshots")
    with pytest.raises(InputError, match="step-000000 is missing"):
        formation.remake(Setup(), work / "formation")


@pytest.mark.slow
def test_the_shipped_tables_are_of_the_shipped_recipes():
    recipes = {
        formation: {read_recipe(formation.SHIPPED.with_suffix(".toml"))},
        universality: {run.recipe for run in read_grid(universality.SHIPPED.with_suffix(".toml"))},
    }
    for module, expected in recipes.items():
        record = json.loads((module.SHIPPED / stored.PROVENANCE).read_text())
        assert {Recipe.parse(m["training"]["recipe"], "") for m in record["models"]} == expected
        assert {"own_gate": THRESHOLDS.own_gate} | record["thresholds"] == asdict(THRESHOLDS)


def test_every_experiment_has_its_results_pinned():
    assert set(held.pinned()["experiment"]) == set(EXPERIMENTS)


def test_the_claims_of_the_shipped_trainings_go_as_pinned():
    names = ["formation", "universality", "differences", "pretraining"]
    claims = replicate(names).claims
    held.assert_pinned(claims, names)
    for changed in (claims.assign(held=~claims["held"]), claims.assign(held=None), claims[1:]):
        with pytest.raises(AssertionError, match=r"held\.py formation"):
            held.assert_pinned(changed, names)


@pytest.mark.slow
def test_the_papers_experiments_run_in_full(tmp_path):
    names = [name for name in EXPERIMENTS if name != "calibration"]
    assert main(["replicate", *names, "--out", str(tmp_path)]) == 0
    claims = pd.read_csv(tmp_path / "tables/claims.csv")
    assert list(claims["experiment"].unique()) == names
    assert claims["claim"].is_unique
    held.assert_pinned(claims, names)
    too_few = claims["measure"].str.contains(r"in the [01] of \d+ seeds that learned")
    unmeasured = too_few | claims["measure"].str.contains("same prompts, from 1.00;", regex=False)
    assert claims.loc[unmeasured, ["low", "high", "held"]].isna().all(axis=None)
    rest = claims[~unmeasured]
    assert ((rest["low"] <= rest["measured"]) & (rest["measured"] <= rest["high"])).all()
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<img") == len(list((tmp_path / "figures").glob("*.png")))
    assert (
        page.count("Not run here") == sum("retrain" in e.takes for e in EXPERIMENTS.values()) == 6
    )
