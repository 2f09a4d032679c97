"""Probing and comparing on a file of prompts."""

import re
from dataclasses import replace

import pandas as pd
import pytest
import torch
from byte_model import save_byte_model
from tiny_models import bridge

import iclprobe
from iclprobe import InputError
from iclprobe.analysis.cli import main
from iclprobe.analysis.report.prompts_page import notes
from iclprobe.analysis.verdicts import own_prompts
from iclprobe.analysis.verdicts.trial import judge
from iclprobe.circuits.faithfulness import Ablated
from iclprobe.probes.attention import score_heads
from iclprobe.trained_models.base.seeds import stream

pytestmark = pytest.mark.lens

WORDS = [a + b * n for a in "bdfgkp" for b, n in (("a", 1), ("o", 2), ("u", 3))]
TABLE = pd.DataFrame(
    {
        "prompt": f"<b>{word} {{{{who:x}}}}=1",
        "counterfactual": f"<b>{word} {{{{who:y}}}}=1",
        "answer": "2",
        "counterfactual_answer": "3",
    }
    for word in WORDS
)
PAIRS = pd.DataFrame({"input": WORDS, "label": [word.upper()[:2] for word in WORDS]})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("model"), layers=2)


@pytest.fixture(scope="module")
def model(folder):
    return iclprobe.load(folder, task=TABLE)


def test_a_probe_without_roles_gives_behaviour_maps_and_attention(model):
    tables = iclprobe.probe(model).tables
    batch = model.task.batch(torch.arange(len(TABLE)))
    assert tables["behaviour"]["logit_difference"][0] == pytest.approx(model.predict(batch).mean())
    assert tables["rows"]["row"].tolist() == 2 * [f"row {at}" for at in range(len(TABLE))]

    effects = tables["patching"].set_index("site")["effect"]
    assert effects["L0.resid@who"] == pytest.approx(1, abs=1e-4) and effects["L0.resid@last"] == 0
    assert effects["L1H0.z@last"] == pytest.approx(
        iclprobe.patch(model, "L1H0.z@last")["effect"][0]
    )

    _, cache = model.hooked().run_with_cache(model.encode(batch[2::3]))  # These have no padding.
    site = iclprobe.Site("z", 1, 0, "last")
    seen = own_prompts.attention_from(model, batch, [site])[2::3, 0]
    torch.testing.assert_close(seen.float(), cache["blocks.1.attn.hook_pattern"][:, 0, -1])
    assert tables["verdicts"].empty and tables["attended"]["site"].nunique() == 4


def test_a_large_model_keeps_every_row_at_the_last_token_and_the_page_says_what_is_left_out(
    model, monkeypatch
):
    monkeypatch.setattr(own_prompts, "MAP_WORK", 0)
    found = iclprobe.probe(model)
    sizes = found.tables["patching"].groupby("positions")[["pairs", "head"]].max()
    assert sizes["pairs"].to_dict() == {"who": 16, "between": 16, "last": 18}
    assert sizes["head"].notna().tolist() == [False, True, False]
    assert "use 16 rows" in found._repr_html_() and "last token only" in found._repr_html_()


def test_few_shot_roles_have_the_null_of_each_prompts_own_tokens(folder):
    model = iclprobe.load(folder, task=iclprobe.read_prompts(PAIRS, shots=2))
    task, roles = model.task, iclprobe.roles_for(model.task)
    batch = task.batch(torch.arange(task.rows))
    for row, words in enumerate(task.words(batch)):
        first, second, _ = task.grid.prompts.rows[row].versions[0].text.split("\n")
        (_, y1), (x2, y2) = first.split(": "), second.split(": ")
        label, query = (int(batch.mask(name)[row].nonzero().max()) for name in ("labels", "query"))
        keys = [
            role.keys(batch)[row, at]
            for role, at in zip(roles, (label, label, query, -1), strict=True)
        ]
        read = ["".join(word for word, own in zip(words, k, strict=True) if own) for k in keys]
        assert read == [x2, f" {y1}", f" {y1} {y2}", f" {y1} {y2}"]
    even = batch.mask("labels").sum(dim=1) / (~batch.padding).sum(dim=1)
    null = score_heads(model, batch, roles)[roles[-1]].mean("null")
    assert null.tolist() == pytest.approx([even.mean().item()] * 4)


def test_a_role_that_is_ablated_at_tokens_that_move_gets_a_note(folder):
    model = iclprobe.load(folder, task=iclprobe.read_prompts(PAIRS, shots=2))
    match, *_, at_last = iclprobe.roles_for(model.task)
    for role in (match, at_last):
        said = " ".join(notes(own_prompts.measure_prompts(model, [role], None, 0, is_brief=True)))
        assert ("'labels' are at other places" in said) == (role is match)
        assert "'last' are" not in said


def test_a_lone_carrier_is_needed_though_every_row_has_the_same_answer(folder):
    """One head looks at the cue and writes the answer. A mean over the prompts would still do."""
    model = iclprobe.load(folder, task=iclprobe.read_prompts(TABLE, verbatim=True))
    weights = {name: 0 * weight for name, weight in model.weights.items()}
    token = model.task.grid.tokenizer.convert_tokens_to_ids
    x, y = (model.task.grid.ids == token(cue) for cue in "xy")
    weights["embed.W_E"][:, :3] = torch.stack([torch.ones_like(x), x | y, x.float() - y.float()], 1)
    for name, at in {"Q": (0, 0), "K": (1, 0), "V": (2, 0), "O": (0, 3)}.items():
        weights[f"blocks.1.attn.W_{name}"][0, *at] = 8 if name in "QK" else 1
    weights["unembed.W_U"][3, token("2")] = 8
    shape = model.shape.model_copy(update={"normalization_type": None})
    weights = {name: weights[name] for name in shape.shapes()}
    model = replace(model, config=model.config.model_copy(update={"model": shape}), weights=weights)

    def cue(batch):
        return batch.mask("changed")[:, None].expand(-1, model.task.length, -1)

    test = iclprobe.CausalTest("counterfactual", "z", "last")
    found = judge(model, [iclprobe.Role("cue", "last", "", "", cue, test, "position")], 16)
    (row,) = found.verdicts.itertuples()
    assert (row.heads, row.verdict) == ("L1H0", "supported") and row.transfer > 0.85
    rises = [iclprobe.ablate(model, "L1H0.z", ablation=a)["rise"][0] for a in ("mean", "resample")]
    assert rises == pytest.approx([8, 8], abs=0.01)


@pytest.mark.parametrize("ablation", ["mean", "resample"])
def test_no_empty_circuit_is_faithful_because_the_rows_share_an_answer(folder, ablation):
    table = TABLE.assign(prompt="x=", counterfactual=[f"{at:c}=" for at in range(65, 83)])
    sample = Ablated.sample(iclprobe.load(folder, task=table), ablation, None, 8, stream(0), 2**28)
    assert float(sample.share(sample.alone([[]]))) > 0.1


def test_kl_is_from_each_model_as_it_is_now(folder):
    prompts = iclprobe.read_prompts(TABLE, metric="kl")
    model = iclprobe.load(folder, task=prompts)
    live = iclprobe.wrap(mine := bridge(folder), prompts, engine="hooks")
    models, batch = (model, model.to(), live), model.task.sample(4, stream(0))
    for _ in range(2):
        assert max(own.predict(batch).abs().max() for own in models) < 1e-5
        model.weights["blocks.0.mlp.W_out"].mul_(-30)
        mine.add_hook("blocks.0.hook_mlp_out", lambda own, hook: -30 * own)


def test_token_ids_are_spelt_out_and_not_compared_across_tokenizers(folder):
    ids = {"answer": "correct_idx", "counterfactual_answer": "incorrect_idx"}
    table = TABLE.rename(columns={"prompt": "clean", "counterfactual": "corrupted", **ids})
    with pytest.warns(UserWarning, match="The answers are token ids"):
        models = [iclprobe.load(folder, task=table)]
    models.append(iclprobe.load(folder, task=models[0].task.grid.prompts))
    vars(models[1].task.grid)["spelt_ids"] = ["un", "ct"]
    with pytest.raises(InputError, match="spell the answers' token ids differently"):
        iclprobe.compare(models)


def test_a_comparison_without_roles_and_a_study_of_ones_own(model):
    both = iclprobe.compare([model, model])
    assert both.verdicts.empty and both.differs().empty and len(both.table("patching")) == 8
    theory = iclprobe.Theory("own", studies={"size": lambda m, rows, seed: pd.DataFrame([rows])})
    assert iclprobe.probe(model, theory).tables["study_size"].iloc[0, 0] == len(TABLE)


def test_mistakes_get_one_line(model, folder, tmp_path):
    role = iclprobe.Role(
        "any", "last", "", "", lambda batch: batch.values @ batch.values.mT,
        iclprobe.CausalTest("counterfactual", "z", "last"), "position",
    )  # fmt: skip
    by_kl = iclprobe.load(folder, task=iclprobe.read_prompts(TABLE[:3], metric="kl"))
    mistakes = {
        "has no tokenizer": lambda: iclprobe.load("retrieval-mixed", task=TABLE),
        "cannot hold": lambda: iclprobe.save(model, tmp_path),
        "unknown reference": lambda: model.against("ideal"),
        "same task": lambda: iclprobe.compare([model, by_kl]),
        "is for probing": lambda: iclprobe.train({"task": model.task}, tmp_path),
        "on the logit difference": lambda: iclprobe.probe(by_kl, [role]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(InputError, match=message):
            mistake()


@pytest.mark.slow
def test_the_commands_write_pages_in_which_a_users_text_stays_text(folder, tmp_path, capsys):
    TABLE.to_csv(tmp_path / "pairs.csv", index=False)
    PAIRS.to_csv(tmp_path / "words.csv", index=False)
    commands = {
        "pairs.csv": ["probe", str(folder)],
        "pairs.csv,metric=kl": ["compare", str(folder), str(folder)],
        "words.csv,shots=2": ["compare", str(folder), str(folder)],
        "words.csv,shots=3": ["probe", str(folder)],
    }
    for index, (task, command) in enumerate(commands.items()):
        out = tmp_path / str(index)
        assert main([*command, "--task", f"{tmp_path}/{task}", "--out", str(out)]) == 0
        page, verdicts = (out / "report.html").read_text(), pd.read_csv(out / "tables/verdicts.csv")
        assert "L1H1.z@last" in set(pd.read_csv(out / "tables/patching.csv")["site"])
        if task.startswith("pairs"):
            assert "&lt;b&gt;ba x=1" in page and "<b>ba" not in page
        else:  # Its weights are random.
            assert len(verdicts) >= 4 and "supported" not in set(verdicts["verdict"])
            assert "no role that is tested on them can be supported" in capsys.readouterr().out


@pytest.mark.slow
def test_a_claim_that_one_model_lacks_shifts_no_verdict(folder, tmp_path):
    model = iclprobe.load(folder, task=iclprobe.read_prompts(PAIRS, shots=2))
    roles = iclprobe.roles_for(model.task)[:2]
    found = iclprobe.compare([model, model], roles, prompts=16)
    first = next(iter(found.findings.values()))
    first.tables["verdicts"] = first.verdicts.assign(verdict="refuted", reason="no-lift")[1:]
    page = found.write(tmp_path).read_text()
    heading, row, _ = re.findall(r"<tr>.*?</tr>", page.partition('id="models"')[2], re.S)[:3]
    assert heading.index(roles[1].label) < heading.index(roles[0].label)
    assert row.index("refuted") < row.index("not judged")
