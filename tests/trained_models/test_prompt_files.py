"""Reading files of prompts, and laying them out as tokens."""

import json
from itertools import compress

import numpy as np
import pandas as pd
import pytest
import torch
from byte_model import byte_tokenizer

from iclprobe import InputError, Site, read_prompts
from iclprobe.trained_models.base.seeds import stream
from iclprobe.trained_models.loading.vocabulary import tokenised
from iclprobe.trained_models.tasks.specs import as_prompts

HEADER = "prompt,counterfactual,answer,counterfactual_answer\n"
CLEAN = HEADER + '"So, Al met","So, Bo met", Bo, Al\nA dog or a,A hen or a, hen, dog\n'
PAIRS = pd.DataFrame({"word": ["up", "cold", "in", "big", "on"], "opposite": [*"vwxyz"]})
TOKENIZER = byte_tokenizer()


def read(tmp_path, text, name="pairs.csv", encoding="utf-8", **options):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_prompts(tmp_path / name, **options)


def contents(prompts):
    return [(row.versions, row.answers, row.wrong) for row in prompts.rows]


def task_of(*rows, **options):
    table = pd.DataFrame(rows, columns=HEADER.strip().split(","))
    return tokenised(read_prompts(table, **options), TOKENIZER, len(TOKENIZER))


def spelt(task, version=0, mask=None):
    batch = task.batch(torch.arange(task.rows), version)
    chosen = batch.mask(mask) if mask else torch.ones_like(batch.mask("last"))
    return [
        "".join(word or "_" for word, is_in in zip(words, own, strict=True) if is_in)
        for words, own in zip(task.words(batch), chosen, strict=True)
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        (f"My pairs\n\n{CLEAN}\n,,,\n", "utf-8"),
        (CLEAN.replace(", Bo,", ",Bo,").replace(", Al\n", ",Al\n"), "utf-8"),
        (CLEAN.replace("or a,", "or a ,").replace(", hen, dog", ",hen,dog "), "utf-8"),
        (
            "id;Answer;Counterfactual answer;Prompt;Counterfactual\n"
            "1; Bo; Al;So, Al met;So, Bo met\n2; hen; dog;A dog or a;A hen or a\n",
            "utf-8",
        ),
        (
            'prompt, counterfactual, answer, counterfactual_answer\n"So, Al met", "So, Bo met", Bo,'
            " Al\nA dog or a, A hen or a, hen, dog\n",
            "utf-8",
        ),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, text, encoding):
    clean = read(tmp_path, CLEAN)
    assert (clean.rows[0].versions[1].text, clean.rows[1].answers) == ("So, Bo met", (" hen",))
    assert contents(read(tmp_path, text, encoding=encoding)) == contents(clean)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("{:30}, {:30}, {:9}, {}", None),
        ("{:30},{:30},{:9},{:25}", None),
        ("| {:30} | {:30} | {:9} | {:25} |", None),
        ("{}, {}, {}, {}", "{:30}, {:30}, {:9}, {}"),
        ("{},{},{},{}", '"{}","{}", "{}", "{}"'),
        ("{},{},{},{}", '"{}" , "{}" , "{}" , "{}" '),
    ],
)
def test_spaces_that_only_lay_a_table_out_are_not_read(header, row, tmp_path):
    cells = [("Peru is in", "Argentina is by", "America", "Chile"), ("1+1=", "2+2=", "2", "4")]
    lines = [
        header.format(*HEADER.strip().split(",")),
        *((row or header).format(*c) for c in cells),
    ]
    prompts = read(tmp_path, "\n".join(lines))
    assert prompts.rows == read(tmp_path, HEADER + "\n".join(map(",".join, cells))).rows
    assert "'Peru is in' -> ' America'" in prompts.reading


def test_spaces_that_are_meant_stay_and_several_are_noted(tmp_path):
    header = "prompt    , counterfactual , answer , counterfactual_answer\n"
    prompts = read(
        tmp_path, header + '"1 + 1 = " , "2 + 2 = " , 2 , 4\n"a ,  " , "b ,  " , c , d\n'
    )
    assert [row.answers for row in prompts.rows] == [(" 2",), ("  c",)]
    assert "In line 3 a prompt ends in several spaces" in " ".join(prompts.notes)


def test_an_answer_gets_a_space_only_where_words_would_run_together_and_that_is_said(tmp_path):
    text = HEADER + "from 17,from 18,33,01\n2+2=,2+3=,4,5\nNA,null,None,nan\nto,in,wards,side\n"
    prompts = read(tmp_path, text)
    assert [row.answers[0] for row in prompts.rows] == ["33", "4", " None", " wards"]
    assert prompts.rows[0].wrong == ("01",) and "In 2 of the rows" in prompts.notes[0]
    assert read(tmp_path, text, verbatim=True).rows[3].answers == ("wards",)


def test_spaces_at_the_join_are_kept_and_lists_stay_lists():
    rows = [("if x:\n  ", "if y:\n  ", "return", "pass"), ("a cat", "a dog", ".", "and")]
    rows += [("1 = ", "2 = ", np.array([np.int64(5), 6]), [7])]
    read = read_prompts(
        pd.DataFrame(rows, columns=["clean", "corrupt", "answers", "wrong_answers"])
    )
    assert [(row.versions[1].text, row.answers, row.wrong) for row in read.rows] == [
        ("if y:\n", ("  return",), ("  pass",)),
        ("a dog", (".",), (" and",)),
        ("2 = ", (5, 6), (7,)),
    ]


def test_what_the_eye_would_miss_gets_a_note(tmp_path):
    clean = read(tmp_path, CLEAN)
    assert not clean.notes and "2 rows" in clean.reading and "'So, Al met' ->" in clean.reading
    notes = read(tmp_path, CLEAN + "a,a,.,!\n b,c,.,!\nd\xa0e,f,.,!\na,a,.,!\n").notes
    expected = (
        "same in line 4, line 7",
        "In line 5, line 6 a prompt opens",
        "1 of the rows repeat",
    )
    assert all(words in note for words, note in zip(expected, notes, strict=True))


def test_the_layouts_of_eap_ig_and_auto_circuit(tmp_path):
    eap = (
        ",clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n0,ab,cb,x,5,7\n1,de,fe,y,6,8\n"
    )
    task = tokenised(read(tmp_path, eap), TOKENIZER, 300)
    assert (spelt(task, 1), task.grid.answers.tolist()) == (["<s>cb", "<s>fe"], [[5, 7], [6, 8]])

    pair = {"clean": "abc", "corrupt": "xbc", "answers": [".", "!"], "wrong_answers": [9]}
    stored = {"word_idxs": {"first": 0, "too": 0}, "prompts": [pair, pair | {"clean": "dbc"}]}
    task = tokenised(read(tmp_path, json.dumps(stored), "pairs.json"), TOKENIZER, 300)
    assert task.grid.signs[0].tolist() == [0.5, 0.5, -1]
    assert (spelt(task, 0, "first"), spelt(task, 1, "first")) == (["a", "d"], ["x", "x"])
    assert spelt(task, 0, "too") == ["a", "d"]


def test_spans_line_up_prompts_of_different_lengths():
    task = task_of(
        ("a{{who:xyz}}b{{it:p}}c", "a{{who:w}}b{{it:qr}}c", "1", "2"),
        ("{{who:m}}no", "kno", "1", "2"),
        verbatim=True,
    )
    assert spelt(task) == ["<s>axyzb_pc", "<s>_____mno"]
    assert spelt(task, 1) == ["<s>a__wbqrc", "<s>_____kno"]
    assert spelt(task, 1, "who") == ["w", "k"] and spelt(task, 0, "between") == ["b", "n"]
    assert task.regions == ("who", "it", "between", "last")


def test_an_index_counts_a_prompts_own_tokens_whatever_the_other_rows():
    task = task_of(("abc=", "aBc=", "1", "2"), ("defghi=", "dEfghi=", "1", "2"))
    batch = task.batch(torch.arange(2))
    marked = Site.parse("L0.mlp@2,-1").mask(batch).tolist()
    chosen = ["".join(compress(*row)) for row in zip(task.words(batch), marked, strict=True)]
    assert chosen == ["b=", "e="]


@pytest.mark.parametrize(
    ("prompt", "other", "note"),
    [
        ("x y=", "x {{s:z}}=", "'s' is not marked in the prompt of row 1"),
        ("{{s:x}} y=", "y {{s:z}}=", "In 1 of the rows a span is at another place"),
    ],
)
def test_a_span_that_is_missing_or_elsewhere_is_named(prompt, other, note):
    sound = ("x {{s:y}}=", "x {{s:z}}=", "1", "2")
    assert not task_of(sound, ("v {{s:y}}=", "v {{s:z}}=", "1", "2")).grid.notes
    with pytest.warns(UserWarning, match=note):
        task_of(sound, (prompt, other, "1", "2"))


def test_copies_of_a_row_fall_in_one_half():
    task = task_of(*[(f"{at % 4}a=", f"{at % 4}b=", "1", "2") for at in range(12)])
    halves = [task.kept_apart(own).sample(12, stream(0)).hidden["row"] for own in (False, True)]
    assert [len(own) for own in halves] == [6, 6]
    assert not {*(halves[0] % 4).tolist()} & {*(halves[1] % 4).tolist()}


def test_a_templates_long_ending_makes_no_answer_long():
    pairs = pd.DataFrame({"input": [*"abcd"], "label": ["w", "x", "y", "zz"]})
    prompts = read_prompts(pairs, shots=2, template="{input}={label};; ")
    assert tokenised(prompts, TOKENIZER, len(TOKENIZER)).grid.long_answers == 1


@pytest.mark.parametrize(
    ("prompt", "answer", "read"),
    [("nằm ở", "Paris", " Paris"), ("هي", "باريس", " باريس"), ("首都是", "巴黎", "巴黎")],
)
def test_an_answer_gets_a_space_in_any_script_that_has_them(prompt, answer, read):
    table = pd.DataFrame([(prompt, "x", answer, "y")] * 2, columns=HEADER.strip().split(","))
    assert read_prompts(table).rows[0].answers == (read,)


def test_answers_are_told_apart_at_their_first_different_token():
    task = task_of(("<s>in", "on", " New York", " New Delhi"), ("a:", "b: ", " cat", " cut"))
    assert spelt(task) == ["<s>in New ", "<s>_____a:"]
    assert [*map(TOKENIZER.decode, task.grid.answers.flatten())] == ["Y", "D", " cat", " c"]
    assert task.grid.long_answers == 2


def test_a_sample_holds_no_row_twice_and_the_halves_share_none():
    task = task_of(*[(f"a{n}", f"b{n}", "1", "2") for n in range(9)])
    assert sorted(task.sample(512, stream(0)).hidden["row"].tolist()) == [*range(9)]
    halves = [task.kept_apart(side).sample(512, stream(0)).hidden["row"] for side in (False, True)]
    assert sorted(torch.cat(halves).tolist()) == [*range(9)] and len(halves[1]) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no two columns"),
        ("prompt,answer\na,b\nc,d\n", "lacks the column 'counterfactual'.*shots=5"),
        (HEADER.replace("\n", ",answer\n") + "a,b,c,d,e\n", "two columns called 'answer'"),
        (HEADER, "has 0 rows"),
        (CLEAN + "So, Al met,So, Bo met, Bo, Al\n", "line 4: more cells.*quotation marks"),
        (CLEAN + '"a\nb",c\n', "line 4: 'answer' is empty"),
        (CLEAN + '"a,b,c,d\n', "line 4: a quotation mark is never closed"),
        (CLEAN + "{{last:a}},b,1,2\n", "'last' is made for you"),
        (CLEAN + "ab,c,1,2\na,b,1,2\nd,ef,1,2\n", "line 4, line 6: .*different numbers of tokens"),
        (CLEAN + "{{x:a}}bc,{{x:de}}fgh,1,2\n", "line 4: .*outside any span"),
        (CLEAN + "a,b,12,123\n", "line 4: no token tells the answers apart"),
        (CLEAN + "{{a name:x}},y,1,2\n", "line 4: .*not well marked"),
        (CLEAN + "{{a:x {{b:y}} z}},y,1,2\n", "line 4: .*not well marked"),
        (CLEAN + "a,b,['1'],2\n", "line 4: 'answer' is a list written as text"),
        (CLEAN + "a,b,1,1\n", "line 4: no token tells the answers apart"),
        ("clean,corrupted,correct_idx,incorrect_idx\na,b,1,2\na,c,x,2\n", "line 3: 'correct_idx'"),
        ("clean,corrupted,correct_idx,incorrect_idx\na,b,1,2\na,c,999,2\n", "line 3: the model's"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as caught:
        tokenised(read(tmp_path, text), TOKENIZER, len(TOKENIZER))
    assert "\n" not in str(caught.value)


def test_settings_follow_the_files_name(tmp_path):
    (path := tmp_path / "a, b.csv").write_text(CLEAN)
    assert as_prompts(f"{path},metric=kl").metric == "kl"
    assert as_prompts("induction,span=4") is None
    PAIRS.to_csv(path, index=False)
    text = as_prompts(rf"{path},shots=2,template={{input}}={{label}}\n").rows[0].versions[0].text
    assert text.count("\n") == 2 and text.endswith("up=")
    for setting, message in {"metrc=kl": "did you mean 'metric'", "shots=9": "at least 10"}.items():
        with pytest.raises(InputError, match=message):
            as_prompts(f"{path},{setting}")


def test_few_shot_prompts_against_a_reading_of_their_text():
    prompts, right = read_prompts(PAIRS, shots=3), dict(PAIRS.to_numpy())
    for row, query in zip(prompts.rows, right, strict=True):
        true, copied, shuffled = (
            dict(line.split(": ") for line in own.text.removesuffix(f"{query}:").splitlines())
            for own in row.versions
        )
        assert len(true) == 3 and query not in true and true.items() <= right.items()
        assert list(copied.items()) == [(word, word) for word in true]
        assert list(shuffled) == list(true) and sorted(shuffled.values()) == sorted(true.values())
        assert all(shuffled[word] != true[word] for word in true)
        assert (row.answers, row.wrong) == ((f" {right[query]}\n",), (f" {query}\n",))
    task = tokenised(prompts, TOKENIZER, len(TOKENIZER))
    assert spelt(task, 0, "query") == list(right) and task.grid.long_answers == 5
    assert [own.replace(" ", "") for own in spelt(task, 1, "labels")] == spelt(task, 0, "inputs")
