import json
import os
import re
import subprocess
import sys

import pandas as pd
import pytest
import safetensors.torch
import torch

from iclprobe.analysis.cli import main
from iclprobe.analysis.loading import load
from iclprobe.trained_models.loading.checkpoint import save

COLUMNS = {
    "behaviour": "condition example loss ideal_loss excess",
    "attention": "condition role queries layer head mass null lift overlap uniformity",
    "patching": "condition counterfactual site effect low high",
    "verdicts": "condition role queries heads counterfactual site effect low high verdict",
}
AWKWARD_NAME = "=<img src=x onerror=alert(1)> $x^$ [red]"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    out = tmp_path_factory.mktemp("report") / "with space"
    assert main(["probe", "retrieval-mixed", "--out", f"{out}/", "--prompts", "96"]) == 0
    return out


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """An untrained checkpoint, written from the documented format without our writer."""
    folder = tmp_path_factory.mktemp("foreign") / AWKWARD_NAME
    folder.mkdir()
    sizes = {"n_layers": 2, "d_model": 24, "n_heads": 3, "d_head": 4, "d_mlp": 8, "n_ctx": 20}
    model = sizes | {"d_vocab": 1, "d_vocab_out": 1, "act_fn": "relu", "normalization_type": "LN"}
    task = {"name": "sparse-retrieval", "m": 3, "examples": 4, "sparsity": 1, "inputs": "mixed"}
    (folder / "config.json").write_text(json.dumps({"format": 1, "task": task, "model": model}))
    block = {f"attn.W_{x}": (3, 24, 4) for x in "QKV"} | {f"attn.b_{x}": (3, 4) for x in "QKV"}
    block |= {"attn.W_O": (3, 4, 24), "mlp.W_in": (24, 8), "mlp.b_in": (8,), "mlp.W_out": (8, 24)}
    block |= dict.fromkeys(["ln1.w", "ln1.b", "ln2.w", "ln2.b", "attn.b_O", "mlp.b_out"], (24,))
    shapes = {f"blocks.{layer}.{name}": size for layer in (0, 1) for name, size in block.items()}
    shapes |= {"embed.W_E": (1, 24), "pos_embed.W_pos": (20, 24), "unembed.W_U": (24, 1)}
    shapes |= {"ln_final.w": (24,), "ln_final.b": (24,), "unembed.b_U": (1,)}
    generator = torch.Generator().manual_seed(0)
    weights = {name: 0.3 * torch.randn(size, generator=generator) for name, size in shapes.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.slow
def test_a_run_writes_the_documented_files(report):
    assert sorted(p.name for p in report.iterdir()) == [
        "figures",
        "report.html",
        "run.json",
        "tables",
    ]
    for name, columns in COLUMNS.items():
        table = pd.read_csv(report / "tables" / f"{name}.csv")
        assert set(columns.split()) <= set(table)
        assert set(table["condition"]) == {"gaussian", "rademacher"}
    run = json.loads((report / "run.json").read_text())
    assert run["weights_sha256"] == load("retrieval-mixed").fingerprint()
    assert (run["seed"], run["arguments"]["prompts"]) == (0, 96)
    named = re.findall(r"figures/([\w-]+)\.pdf", (report / "report.html").read_text())
    saved = {path.name for path in (report / "figures").iterdir()}
    assert saved == {f"{name}.{kind}" for name in named for kind in ("pdf", "png")}


@pytest.mark.slow
def test_the_sentences_carry_the_tables_numbers(report):
    page = (report / "report.html").read_text()
    rows = pd.read_csv(report / "tables/verdicts.csv").dropna(subset="transfer")
    assert len(rows) and "This model has learned the task" in page
    for row in rows.itertuples():
        assert f"{row.transfer:z.2f} [{row.transfer_low:z.2f}, {row.transfer_high:z.2f}]" in page


@pytest.mark.slow
def test_the_page_works_offline_in_a_browser(report, tab):
    requests = []
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto((report / "report.html").as_uri())
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert [url[:5] for url in requests if url[:5] != "data:"] == ["file:"]
    assert tab.locator("#glance").evaluate("part => part.getBoundingClientRect().bottom") <= 768


@pytest.mark.lens
@pytest.mark.slow
def test_a_foreign_untrained_checkpoint_gets_an_honest_report(foreign, tmp_path, capsys):
    assert main(["probe", str(foreign), "--out", str(tmp_path), "--prompts", "32"]) == 0
    page, terminal = (tmp_path / "report.html").read_text(), capsys.readouterr().out
    assert terminal.startswith("This model has not learned the task")
    assert str(tmp_path / "report.html") in terminal
    assert "This model has not learned the task" in page and "<img src=x" not in page
    assert "supported" not in set(pd.read_csv(tmp_path / "tables/verdicts.csv")["verdict"])
    assert len(pd.read_csv(tmp_path / "tables/attention.csv")) == 2 * 6 * 6


@pytest.mark.slow
def test_fit_finds_the_constructions_hypothesis(tmp_path):
    model = "construction:one-sparse,m=3,examples=3"
    assert main(["probe", model, "--fit", "--prompts", "256", "--out", str(tmp_path)]) == 0
    rows = pd.read_csv(tmp_path / "tables/subspace.csv").query("condition == 'gaussian'")
    applied = rows.set_index(["site", "subspace"])["applied"]["L3.resid@query-inputs"]
    assert applied["learned"] > 0.9 and abs(applied["whole"]) < 0.3
    assert "figures/linear-hypothesis.pdf" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_comparison_shows_where_verdicts_differ(tmp_path, capsys):
    save(load("construction:one-sparse-argmax,m=3,examples=3"), tmp_path / AWKWARD_NAME)
    models = ["construction:one-sparse,m=3,examples=3", str(tmp_path / AWKWARD_NAME)]
    assert main(["compare", *models, "--out", str(tmp_path / "out"), "--prompts", "256"]) == 0
    terminal, page = capsys.readouterr().out, (tmp_path / "out/report.html").read_text()
    assert "differ on 2 of 14 claims" in terminal and AWKWARD_NAME in terminal
    assert f"On Rademacher prompts, running-set is run by {models[0]}." in terminal
    assert page.count('class="differs"') == 2 and "<img src=x" not in page
    names = pd.read_csv(tmp_path / "out/tables/verdicts.csv")["model"]
    assert list(names.unique()) == [models[0], f"'{AWKWARD_NAME}"]


def test_a_short_training_run_says_that_it_is_on_the_plateau(tmp_path, capsys):
    recipe = '[task]\nname="sparse-retrieval"\nm=3\n[model]\nn_layers=1\nd_model=8'
    (tmp_path / "tiny.toml").write_text(recipe)
    arguments = ["train", str(tmp_path / "tiny.toml"), "--out", str(tmp_path), "--steps", "3"]
    assert main([*arguments, "--seed", "7"]) == 0
    output = capsys.readouterr()
    assert "step 3/3  excess over Bayes" in output.err and "still on the plateau" in output.out
    assert "curriculum did not finish" in output.out
    assert load(tmp_path / "model.safetensors").config.training["recipe"]["seed"] == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("probe retrieval-mixd", "did you mean 'retrieval-mixed'"),
        ("probe one-sparse", "did you mean 'construction:one-sparse'"),
        ("probe no/such/folder", "no checkpoint folder"),
        ("probe ./retrieval-mixed", "no checkpoint folder"),
        ("probe .", "has no config.json"),
        ("probe file", "not a checkpoint"),
        ("probe retrieval-paper-literal", "iclprobe train"),
        ("probe construction:one-sparse,m=0", "m"),
        ("probe retrieval-mixed --prompts 0", "from 16 to 100,000"),
        ("probe retrieval-mixed --prompts many", "--prompts"),
        ("probe retrieval-mixed --promts 9", "--prompts"),
        ("probe retrieval-mixed --device mps", "unknown device"),
        ("probe retrieval-mixed --device cuda:63", "not available"),
        ("probe retrieval-mixed --out file/below", "cannot write"),
        ("probe", "MODEL"),
        ("prob", "No such command"),
        ("compare retrieval-mixed", "two or more"),
        ("train retrieval-mixd", "did you mean 'retrieval-mixed'"),
        ("train file", "not valid TOML"),
        ("train .", "cannot read"),
        ("train retrieval-mixed --steps 0", "steps"),
        ("train retrieval-mixed --out file", "cannot write"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("not a config")
    assert main(arguments.split()) == 2
    output = capsys.readouterr()
    assert message in output.err and output.err.count("\n") == 1 and not output.out
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.slow
def test_an_earlier_report_is_not_overwritten(report, capsys):
    before = (report / "report.html").read_bytes()
    assert main(["probe", "construction:one-sparse", "--out", str(report)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (report / "report.html").read_bytes() == before


def test_a_users_own_figures_survive_overwrite(tmp_path, capsys):
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/mine.pdf").write_text("mine")
    assert main(["probe", "construction:one-sparse", "--out", str(tmp_path), "--overwrite"]) == 2
    assert "not written by iclprobe" in capsys.readouterr().err
    assert (tmp_path / "figures/mine.pdf").read_text() == "mine"


def test_a_checkpoint_that_is_being_replaced_is_not_probed(random_model, tmp_path, capsys):
    save(random_model(), tmp_path)
    (tmp_path / "resume.pt").touch()
    assert main(["probe", str(tmp_path)]) == 2
    assert "--resume" in capsys.readouterr().err


def test_models_lists_the_zoo_and_the_constructions(capsys):
    assert main(["models"]) == 0
    assert {"retrieval-mixed", "construction:one-sparse"} <= set(capsys.readouterr().out.split())


def test_help_does_not_import_the_heavy_libraries():
    script = (
        "import sys; from iclprobe.analysis.cli import main; main(['--help']);"
        "assert not {'torch', 'pandas', 'matplotlib'} & set(sys.modules)"
    )
    assert "probe" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only there does torch use GNU's OpenMP")
@pytest.mark.parametrize(
    ("own", "spins"),
    [({}, 1000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)],
)
def test_idle_threads_spin_briefly_unless_the_user_has_chosen(own, spins):
    usual = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-m", "iclprobe", "models"]
    environment = usual | own | {"OMP_DISPLAY_ENV": "verbose"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
