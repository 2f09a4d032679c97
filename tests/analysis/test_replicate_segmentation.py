"""Theorem 5, Figure 9, and a user's own pairs."""

import shutil
from itertools import product
from math import log, prod

import pandas as pd
import pytest
from byte_model import save_byte_model

from iclprobe.analysis.cli import main
from iclprobe.analysis.papers.segmentation import ambiguous_text, delimiters
from iclprobe.analysis.papers.segmentation import success_rate as segmentation
from iclprobe.analysis.papers.segmentation.synthetic_source import P0, RIVALS, TRUE, Source
from iclprobe.analysis.replicate.experiment import Setup
from iclprobe.analysis.replicate.replication import chosen, replicate
from iclprobe.probes.segment.feasible import feasible_parses
from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.tasks.prompts.word_pairs import read_pairs


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return str(save_byte_model(tmp_path_factory.mktemp("lm")))


def test_c_and_nu_have_their_closed_forms():
    """The nearest rival trades one true cut for one decoy, and each has odds of 16 to 1."""
    source = Source(0.6)
    assert source.c == pytest.approx((2 * 0.6 - 1) * log(16))
    assert source.nu == pytest.approx(0.5**4 * 0.1**2 * 0.025**2)
    assert source.guarantee(source.enough(0.05)) == pytest.approx(0.95, abs=1e-4)
    assert all(sum(row.values()) == pytest.approx(1) for row in P0.values())


def test_drawn_counts_give_the_chance_that_cutting_every_prompt_gives():
    def likelihood(text, lsep, esep):
        spans = text.removesuffix(lsep).replace(esep, lsep).split(lsep)
        tokens = "$".join(spans)
        following = (P0[a][b] for a, b in zip(tokens[::2], tokens[1::2], strict=False))
        return prod(following)

    source, marks, chance = Source(0.7), ",/-;,/-;,/", 0.0
    for words in product("cj", repeat=len(marks)):
        text = "".join(map("".join, zip(words, marks, strict=True)))
        if likelihood(text, *TRUE) > 1.001 * max(likelihood(text, *pair) for pair in RIVALS):
            tells = ((w == "c") == (m in TRUE) for w, m in zip(words, marks, strict=True))
            chance += prod(0.7 if tell else 0.3 for tell in tells)
    assert source.successes(2, 100_000, seed=0) / 100_000 == pytest.approx(chance, abs=0.005)


def test_the_text_prompts_fit_their_own_pair_and_a_decoy(monkeypatch):
    monkeypatch.setattr(ambiguous_text, "PROMPTS", 3)
    for kind, _, examples, text, pair in ambiguous_text.prompts(seed=0):
        sizes = {(p.lsep, p.esep): len(p.examples) for p in feasible_parses(text)[0]}
        assert sizes[pair] == examples
        assert kind == ambiguous_text.MOST or list(sizes.values()).count(examples) > 1


def test_a_prompt_is_written_as_people_type_it():
    pairs = [("a", "b c"), ("d", "e")]
    assert delimiters.written(pairs, ":", "\n") == ("a: b c\nd: e", [(3, 6), (10, 11)])
    assert delimiters.written(pairs, "is not", "/")[0] == "a is not b c / d is not e"
    assert delimiters.written(pairs, "\nA:", " ; ")[0] == "a\nA: b c ; d\nA: e"


def test_changes_are_paired_and_the_largest_counts_in_size():
    shifts = {(":", "N"): 0, (":", "/"): -2, (":", "but"): 1, ("is", "N"): 0}
    rows = [("t", *c, p, 2 + p % 3 + d, 5) for p in range(30) for c, d in shifts.items()]
    answers = pd.DataFrame(rows, columns=["task", "lsep", "esep", "prompt", "right", "asked"])
    table = delimiters.accuracies(answers).set_index("delimiter")
    assert list(table["accuracy"]) == pytest.approx([0.6, 0.2, 0.8, 0.6, 0.6])
    assert table.loc["/", "low"] < 0.19
    assert list(table.loc["/", "change":]) == pytest.approx([-0.4] * 3)
    assert delimiters.largest_change(answers, "esep") == pytest.approx([0.4] * 3)
    assert delimiters.largest_change(answers, "lsep") == (0, 0, 0)
    both = pd.concat([answers, answers.assign(task="opposite", right=5 - answers["right"])])
    assert delimiters.largest_change(both, "esep") == pytest.approx([0.4] * 3)


def test_own_material_chooses_the_experiments_that_can_use_it(tmp_path):
    assert chosen([], Setup(lm="x")) == ["segmentation", "delimiters"]
    assert chosen([], Setup(lm="x", pairs=tmp_path)) == ["delimiters"]
    with pytest.raises(InputError, match="--pairs is for delimiters"):
        chosen(["segmentation"], Setup(pairs=tmp_path))


def test_a_users_pairs_and_delimiters_stay_text(lm, tmp_path, capsys):
    pairs, out = tmp_path / "pairs.csv", tmp_path / "out"
    pairs.write_text("x,=<b>$y$\n" + "".join(f"w{n},v{n}\n" for n in range(5)))
    own = ["--pairs", str(pairs), "--lm", lm, "--lsep", "=<i>", "--lsep", r"\t", "--esep", ";"]
    assert main(["replicate", *own, "--out", str(out)]) == 0
    said = capsys.readouterr().out
    assert said.startswith("Read 5 rows of pairs.csv") and "'w0' -> 'v0'" in said.splitlines()[0]
    assert '"=<i>"' in said
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "Measured in this run" in page and "=&lt;b&gt;$y$" in page and "=<i>" not in page
    answers = pd.read_csv(out / "tables/delimiters-answers.csv")
    assert (set(answers["task"]), set(answers["asked"])) == ({"'=<b>$y$"}, {2})
    assert len(answers) == 2 * delimiters.PROMPTS


@pytest.mark.slow
def test_remade_tables_can_be_shipped(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(ambiguous_text, "PROMPTS", 2)
    monkeypatch.setattr(delimiters, "PROMPTS", 2)
    monkeypatch.setattr(delimiters, "PAIRS_A_PROMPT", 4)
    monkeypatch.setattr(segmentation, "SOURCES", (Source(0.9),))
    fresh = replicate(setup=Setup(lm=lm, retrain=tmp_path))
    shutil.copytree(tmp_path / "results", tmp_path / "new")
    for module in (segmentation, delimiters):
        monkeypatch.setattr(module, "SHIPPED", tmp_path / "new" / module.NAME)
    again = replicate(list(fresh.writeups))
    pd.testing.assert_frame_equal(again.claims, fresh.claims)
    for replication, words in ((fresh, "Measured in this run"), (again, "Not run here")):
        assert all(words in " ".join(one.remarks) for one in replication.writeups.values())


@pytest.mark.slow
def test_the_shipped_tables_start_as_a_fresh_run_does(monkeypatch):
    monkeypatch.setattr(ambiguous_text, "PROMPTS", 4)
    monkeypatch.setattr(delimiters, "PROMPTS", 1)
    pairs = read_pairs(delimiters.FACTS / "relations.csv")
    for file, fresh in (
        ("segmentation/trials.csv", ambiguous_text.remake(Setup()).tables["trials"]),
        ("delimiters/answers.csv", delimiters.quiz(Setup(), pairs).tables["answers"]),
    ):
        shipped = pd.read_csv(delimiters.SHIPPED.parent / file)
        start = shipped[shipped["prompt"] <= fresh["prompt"].max()].reset_index(drop=True)
        pd.testing.assert_frame_equal(start, fresh)
