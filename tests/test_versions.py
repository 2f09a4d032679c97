"""Each library at work, for the ends of the ranges in pyproject.toml."""

import subprocess
import sys

import distributed
import pandas as pd
import pytest
from byte_model import save_byte_model
from release.compatible import STORED
from tiny_models import save_language_model

import iclprobe
from iclprobe.analysis.cli import _COMMANDS, main

pytestmark = pytest.mark.versions


def run(*words):
    assert main([str(word) for word in words]) == 0


def test_help_and_a_usage_error(capsys):
    assert b"replicate" in subprocess.check_output([sys.executable, "-m", "iclprobe", "--help"])
    for command in _COMMANDS:
        run(command.__name__.rstrip("_"), "--help")
        assert "Usage" in capsys.readouterr().out
    assert main(["probe", "--promts"]) == 2 and "see --help" in capsys.readouterr().err


def test_a_report_gives_the_constructions_verdicts(tmp_path):
    model = "construction:one-sparse,m=3,examples=3"
    run("probe", model, "--prompts", 64, "--fit", "--out", tmp_path)
    verdicts = pd.read_csv(tmp_path / "tables/verdicts.csv").query("role == 'consistent-set'")
    assert set(verdicts["verdict"]) == {"supported"} and any(tmp_path.glob("figures/*.pdf"))


def test_a_circuit_and_replications(tmp_path):
    run("circuit", STORED / "trained", "--prompts", 16, "--out", tmp_path / "circuit")
    run("replicate", "universality", "pretraining", "--out", tmp_path / "claims")
    assert pd.read_csv(tmp_path / "claims/tables/claims.csv")["held"].any()


def test_a_sweep_on_dask(tmp_path):
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(processes=False, protocol="tcp://", **options) as cluster:
        address = cluster.scheduler_address
        run("sweep", STORED / "sweep.toml", "--scheduler", address, "--out", tmp_path)
    assert set(pd.read_csv(tmp_path / "tables/runs.csv")["status"]) == {"finished"}


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_language_model_is_copied(family, tmp_path):
    assert iclprobe.load(save_language_model(family, tmp_path), task="text-retrieval").is_fused


def test_a_prompt_is_segmented(tmp_path):
    found = iclprobe.segment("a: b\nc: d\ne: f\ng:", str(save_byte_model(tmp_path)))
    assert found.examples == [("a", "b"), ("c", "d"), ("e", "f")]
