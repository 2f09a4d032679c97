"""Probing language models by name or folder, and the budget that a large model gets."""

import json
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from tiny_models import save_language_model

import iclprobe
from iclprobe import InputError
from iclprobe.analysis.cli import main
from iclprobe.analysis.theory import named, roles_for
from iclprobe.analysis.verdicts import budget
from iclprobe.analysis.verdicts.budget import Budget
from iclprobe.probes.attention import score_heads
from iclprobe.trained_models import zoo
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.network.architecture import Architecture
from iclprobe.trained_models.tasks.induction import Induction

INDUCTION = "induction,span=2,vocabulary=20"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {kind: save_language_model(kind, root / kind) for kind in ("gpt2", "llama", "gemma")}


@pytest.mark.slow
@pytest.mark.lens
@pytest.mark.parametrize(
    ("kind", "task", "map_work", "engine", "mapped"),
    [
        ("gpt2", INDUCTION, 1e12, "fused", "coarse"),
        ("gemma", "text-retrieval,m=2,examples=3", 0, "hooks", "none"),
    ],
)
def test_the_page_says_how_the_model_was_run_and_what_was_left_out(
    folders, tmp_path, monkeypatch, capsys, kind, task, map_work, engine, mapped
):
    monkeypatch.setattr(budget, "_SAMPLE_WORK", 0)
    monkeypatch.setattr(budget, "MAP_WORK", map_work)
    command = ["probe", str(folders[kind]), "--task", task, "--prompts", "16", "--fit"]
    assert main([*command, "--out", str(tmp_path)]) == 0
    assert "has not learned the task" in capsys.readouterr().out
    run, page = json.loads((tmp_path / "run.json").read_text()), tmp_path / "report.html"
    assert (run["engine"], run["patching_map"]) == (engine, mapped)
    assert ("under plain hooks" in page.read_text()) == (engine == "hooks")
    assert "Groups are not pruned" in page.read_text()
    patching = pd.read_csv(tmp_path / "tables/patching.csv")
    assert {"site", "effect"} <= set(patching) and patching.empty == (mapped == "none")


@pytest.mark.slow
@pytest.mark.lens
def test_a_coarse_probe_is_a_part_of_the_full_one(folders, monkeypatch):
    model = iclprobe.load(folders["gpt2"], task=INDUCTION)
    monkeypatch.setattr(budget, "_SAMPLE_WORK", 0)
    coarse, full = (iclprobe.probe(model, prompts=16, full=full) for full in (False, True))
    assert (coarse.map, full.map) == ("coarse", "full")
    for name in ("attention", "gate"):
        pd.testing.assert_frame_equal(coarse.tables[name], full.tables[name])
    part, whole = (
        f.tables["patching"].set_index(["counterfactual", "site"]) for f in (coarse, full)
    )
    assert len(part) == 2 * (2 * 4 + 4) < len(whole)
    assert part["effect"].tolist() == pytest.approx(whole["effect"][part.index].tolist(), abs=1e-5)


@pytest.mark.lens
def test_text_retrieval_is_the_text_that_the_model_would_be_given(folders):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    before = torch.get_rng_state()
    model = iclprobe.load(folders["llama"], task="text-retrieval,m=2,examples=3")
    assert torch.equal(before, torch.get_rng_state())
    task, tokenizer = model.task, AutoTokenizer.from_pretrained(folders["llama"])
    batch = task.sample(1, stream(0))
    text = "".join(task.words[int(symbol)] for symbol in batch.values[0, 1:-1, 0])
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text)]])
    logits = AutoModelForCausalLM.from_pretrained(folders["llama"])(ids).logits[0, -1]
    answers = [tokenizer.encode(word)[0] for word in task.words[: task.outputs]]
    expected = logits[answers].softmax(0).double() @ task.worth
    assert model.predict(batch)[0, -1].item() == pytest.approx(expected.item(), abs=1e-4)


def test_the_budget_follows_the_size():
    def sized(layers, heads, width, is_fused=True):
        sizes = dict(n_layers=layers, n_heads=heads, d_model=width, d_head=width // heads)
        shape = Architecture(**sizes, n_ctx=64, d_vocab=1, d_vocab_out=1, act_fn="gelu")
        return SimpleNamespace(shape=shape, task=Induction(), is_fused=is_fused)

    gpt2 = sized(12, 12, 768)
    assert Budget.of(sized(4, 4, 64)) == Budget(1024, "full")
    assert Budget.of(gpt2) == Budget(32, "coarse")
    assert Budget.of(gpt2, prompts=256) == Budget(256, "coarse")
    assert Budget.of(gpt2, full=True) == Budget(32, "full")
    assert Budget.of(sized(12, 12, 768, is_fused=False)) == Budget(32, "none")


@pytest.mark.slow
def test_every_shipped_model_gets_the_whole_probe():
    for name in (*zoo.checkpoints(), *(f"construction:{name}" for name in named("constructions"))):
        assert Budget.of(iclprobe.load(name)) == Budget(1024, "full"), name


def test_a_checkpoint_can_be_put_to_another_task():
    usual = iclprobe.load("retrieval-mixed")
    shorter = iclprobe.load("retrieval-mixed", task="sparse-retrieval,examples=3")
    assert shorter.task == usual.task.model_copy(update={"examples": 3})
    assert shorter.fingerprint() == usual.fingerprint()
    with pytest.raises(InputError, match=r"does not fit this induction task: model\.d_vocab is 1"):
        iclprobe.load("retrieval-mixed", task=INDUCTION)


def test_mistakes_get_one_line_and_no_code_of_the_models_runs(folders, tmp_path):
    def changed(name, **settings):
        folder = shutil.copytree(folders["gpt2"], tmp_path / name)
        config = json.loads((folder / "config.json").read_text()) | settings
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    custom = changed("custom", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (custom / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    mistakes = [
        (folders["gpt2"], None, "needs a task"),
        ("some-org/model", None, "needs a task"),
        (folders["gpt2"], "sparse-retrieval", "cannot read the real numbers"),
        ("./nowhere", "induction", "is not a folder"),
        (custom, "induction", "custom code"),
        (changed("deeper", n_layer=3), "induction", "has no weights for"),
        (changed("huge", n_embd=2**14), "induction", "past the limit"),
    ]
    for name, task, message in mistakes:
        with pytest.raises(InputError, match=message) as caught:
            iclprobe.load(name, task=task)
        assert "\n" not in str(caught.value)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_gpt2s_known_heads_lead_the_ranking():
    model = iclprobe.load("openai-community/gpt2", task="induction")
    assert model.is_fused
    batch = model.task.sample(16, stream(0))
    previous, induction = (
        [scores.heads[index] for index in scores.mean("lift").argsort(descending=True)]
        for scores in score_heads(model, batch, roles_for(model.task)).values()
    )
    assert {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)} == set(induction[:5])
    assert previous[0] == (4, 11)
