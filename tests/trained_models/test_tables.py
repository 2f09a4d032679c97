"""Users' tables of word pairs, and with them the reader that prompt files share."""

import csv
import json
import random

import pandas as pd
import pytest

from iclprobe import InputError, read_prompts
from iclprobe.trained_models.tasks.prompts.word_pairs import read_pairs
from iclprobe.trained_models.tasks.specs import as_prompts

PAIRS = [("Chile", "Santiago"), ("Mali", "Bamako"), ("Laos", "Vientiane")]
MARKS = ',;|"#- \n'
BODY = "".join(f"{x},{y}\n" for x, y in PAIRS)


def read(tmp_path, text, **options):
    (tmp_path / "pairs.csv").write_text(text, encoding="utf-8")
    found = read_pairs(tmp_path / "pairs.csv", **options)
    (pairs,) = found.tasks.values()
    return pairs, " ".join(found.notes)


def rows(pattern):
    return "".join(pattern.format(x=x, y=y, n=n + 1) + "\n" for n, (x, y) in enumerate(PAIRS))


@pytest.mark.parametrize(
    "text",
    [
        "# states, and their seats\nstate,seat\n" + BODY,
        "# state,seat\n" + BODY,
        "# state, seat\n" + BODY,
        "#, state, seat\n" + rows("{n},{x},{y}"),
        "# columns: label,input\nstate,seat\n" + BODY,
        "# each has a label,input\nstate,seat\n" + BODY,
        "# row number, label, input\n" + rows("{n},{y},{x}"),
        ",task,answer\n" + rows("{n},{x},{y}"),
        "input,label\n" + rows("\ufeff{x},{y}"),
        "state, seat\n" + BODY,
        "Seats, as of 1999\nstate,seat\n" + BODY,
        'The "best list\nstate,seat\n' + BODY,
        "Saved,2020-01-31\nBy,me\nanswers,questions\n" + rows("{y},{x}"),
        "| state | seat |\n| :-- | --: |\n" + rows("| {x} | {y} |"),
        "state | seat\n--- | ---\n" + rows("{x} | {y}"),
        f"```csv\nstate,seat\n{BODY}```\n",
        "By,me\n\nanswer,question\n" + rows("{y},{x}"),
        "state;seat (2020, official)\n" + rows("{x};{y}"),
        "state, seat 2020\n" + rows("{x}, {y}"),
        ",response,prompt\n" + rows("{n},{y},{x}"),
        "X,text,label\n" + rows("{n},{x},{y}"),
        "output,source\n" + rows("{y},{x}"),
        ",seat\n" + BODY,
        ",state,seat\n" + rows("{n},{x},{y}"),
        '"state","seat"\n' + rows('"{n}","{x}","{y}"'),
        '"","state","seat"\n' + rows('"{n}","{x}","{y}"'),
        "state\tseat\n" + rows("{n}\t{x}\t{y}"),
        "sentence,source,label\n" + rows("{x},web-{n},{y}"),
        "sentence,source,target\n" + rows("s{n},{x},{y}"),
        "id,source,label\n" + rows("{n},{x},{y}"),
        "target,note,source\n" + rows("{y},,{x}"),
        "input,label\n" + rows("{x},{y}\n\ufeffInput,Label"),
    ],
)
def test_the_forms_that_programs_and_people_write(text, tmp_path):
    pairs, notes = read(tmp_path, text)
    assert pairs == PAIRS and "Read 3 rows" in notes and "'Chile' -> 'Santiago'" in notes


@pytest.mark.parametrize(
    "header", ["state, GDP 2020", "# state, GDP per head", "state,2020", ",0", ",GDP", "0,1"]
)
@pytest.mark.parametrize("title", ["", "Wealth, May 2021\n", "# taken from an atlas, rounded\n"])
def test_the_header_above_numbers_may_look_like_a_remark(title, header, tmp_path):
    pairs, _ = read(tmp_path, f"{title}{header}\n" + rows("{x},{n}.5"))
    assert pairs == [("Chile", "1.5"), ("Mali", "2.5"), ("Laos", "3.5")]


def test_falling_back_on_the_order_is_said_and_a_choice_ends_it(tmp_path):
    pairs, notes = read(tmp_path, BODY)
    assert pairs == PAIRS[1:] and "column 'Chile'" in notes and "taken to come first" in notes
    for text, columns in {
        rows("{y},{x}"): ("2", "1"),
        "Notes,none\nSeat,Size,My state\n" + rows("{y},{n},{x}"): ("my state", "seat"),
        "input,label\n" + BODY: (None, None),
    }.items():
        pairs, notes = read(tmp_path, text, columns=columns)
        assert pairs == PAIRS and "come first" not in notes
    with pytest.raises(InputError, match="no column 'stat'; did you mean 'state'"):
        read(tmp_path, "state,seat\n" + BODY, columns=("stat", "seat"))


def test_the_choice_of_columns_reaches_few_shot_prompts():
    frame = pd.DataFrame([(y, 0, x) for x, y in PAIRS], columns=["seat", "size", "state"])
    prompts = read_prompts(frame, shots=2, input_column="state", label_column="seat")
    assert prompts.rows[0].answers == (" Santiago\n",) and "'Chile' ->" in prompts.reading


def test_a_pair_that_reads_like_headings_stays_a_pair(tmp_path):
    pairs, notes = read(tmp_path, f"word,partner\n{BODY}answer,question\n")
    assert pairs == [*PAIRS, ("answer", "question")] and "may be the header" not in notes
    for line, options in {2: {}, 1: {"columns": ("1", "2")}}.items():
        text = "word,partner\n" * (line - 1) + f"answer,question\n{BODY}"
        pairs, notes = read(tmp_path, text, **options)
        assert pairs[1:] == PAIRS and f"The pair in line {line} may be the header" in notes


@pytest.mark.parametrize("texts", [['"Fine" is too much', "b", "c"], ['"So far', "b", 'so good"']])
def test_tabs_without_quoting_keep_their_quotation_marks(texts, tmp_path):
    body = "".join(f"{text}\tno\n" for text in texts)
    assert read(tmp_path, "input\tlabel\n" + body)[0] == [(text, "no") for text in texts]


@pytest.mark.parametrize(
    ("header", "rivals"),
    [
        ("question,label,answer,id", "'answer'"),
        ("source,label,target,id", "'target'"),
        ("question,answer,response,id", "'response'"),
        ("prompt,output,target,id", "'target'"),
        ("input,label,text,answer", "'text' or 'answer'"),
        ("sentence,label,word,id", "'word'"),
        ("source,label,review,id", "'review'"),
        ("question,response,correct_answer,id", "'correct_answer'"),
        ("input,label,note,id", None),
    ],
)
def test_other_columns_that_could_be_meant_are_named(header, rivals, tmp_path):
    text = f"{header}\n" + rows("{x},{y},yes,{n}")
    pairs, notes = read(tmp_path, text)
    assert pairs == PAIRS and (f"The column {rivals} could" in notes) == bool(rivals)
    assert "could" not in read(tmp_path, text, columns=tuple(header.split(",")[:2]))[1]


def test_inputs_that_may_be_row_numbers_are_said_to_be(tmp_path):
    assert "row numbers" in read(tmp_path, "No.,label\n" + rows("{n},{y}"))[1]
    assert "row numbers" in read(tmp_path, "input,label,note\n" + rows("{n},{x},{y},"))[1]
    assert "row numbers" in read(tmp_path, '"X","land","label"\n' + rows('{n},"{x}","{y}"'))[1]
    for index in ("id", "", "index"):
        assert "row numbers" in read(tmp_path, f"{index},label\n" + rows("1{n}0,{y}"))[1]
    assert "row numbers" not in read(tmp_path, "id,label\n" + BODY)[1]


@pytest.mark.parametrize(
    ("body", "first", "is_noted"),
    [
        ('input\tlabel\n"Jaws"\tfilm\n5" nail\ttool\n', "Jaws", True),
        ('input\tlabel\n"""Jaws"""\tfilm\n', '"Jaws"', False),
        ('"input"\t"label"\n"Jaws"\t"film"\n', "Jaws", False),
        ('input,label\n"Jaws",film\n', "Jaws", False),
    ],
)
def test_quotation_marks_that_may_be_text_go_with_a_note(body, first, is_noted, tmp_path):
    pairs, notes = read(tmp_path, body)
    assert (pairs[0][0], "Quotation marks around" in notes) == (first, is_noted)


@pytest.mark.parametrize("stray", ["#Peru,Lima", "Peru,NA", "Peru,#N/A", "\nTotal,3", "a,b,c"])
def test_a_row_that_may_be_no_data_is_kept_and_named(stray, tmp_path):
    pairs, notes = read(tmp_path, f"input,label,\n{BODY}{stray}\n")
    assert len(pairs) == 4 and f"another table: {5 + stray.count(chr(10))}." in notes


@pytest.mark.parametrize(
    "stray", ["Bolivia,Sucre  # or La Paz", "Source: an atlas, 2024", "Total,3"]
)
def test_a_remark_in_a_table_of_two_columns_is_named(stray, tmp_path):
    assert "another table: 5." in read(tmp_path, f"input,label\n{BODY}{stray}\n")[1]


@pytest.mark.parametrize("name", ["Total", "Grand Total", "**Sum**", "Totals:", "Totana"])
def test_a_total_below_other_numbers_is_named(name, tmp_path):
    notes = read(tmp_path, "input,label\n" + rows("{x},{n}.5") + f"{name},7.5\n")[1]
    assert ("another table: 5." in notes) == (name != "Totana")


@pytest.mark.parametrize("pattern", ["{x},#00{n}", "{x},{y}\n", "{x}, {y}", "{x},C#"])
def test_rows_that_are_all_alike_are_not_suspected(pattern, tmp_path):
    assert "may hold" not in read(tmp_path, "input,label\n" + rows(pattern))[1]


def test_pairs_are_read_from_json_and_from_an_index_of_text(tmp_path):
    path = tmp_path / "pairs.json"
    path.write_text(json.dumps([{"Output": y, "input": x} for x, y in PAIRS], indent=1))
    frame = pd.DataFrame(PAIRS, columns=["input", "output"]).assign(n=1).set_index("input")
    assert read_pairs(path).tasks == read_pairs(frame).tasks == {"output": PAIRS}
    for stored, message in {
        '{"a": "b"}': 'no list of "pairs"',
        '[{"input": "a", "label": NaN}]': "pair 0: 'label' is empty",
        '[{"input": "a", "label": ["b"]}]': "pair 0: 'label' is a list",
    }.items():
        path.write_text(stored)
        with pytest.raises(InputError, match=message):
            read_pairs(path)
    with pytest.raises(InputError, match="is a Series"):
        read_prompts(frame["output"], shots=2)


@pytest.mark.parametrize(
    "template", ["{input} -> {label}; ", "{input}, {label}, ", "{input}\t{label}\n"]
)
@pytest.mark.parametrize("spec", ["{},shots=2,template={}", "{}, template={},shots=2"])
def test_a_typed_template_is_kept_whole(template, spec, tmp_path):
    (path := tmp_path / "pairs.csv").write_text("input,label\n" + BODY)
    typed = spec.format(path, template.encode("unicode_escape").decode())
    assert as_prompts(typed).rows == read_prompts(path, shots=2, template=template).rows


def test_other_separators_inside_cells_do_not_mislead(tmp_path):
    assert len(read(tmp_path, "letters\tlast\na, b\tb\nw, x, y, z\tz\n")[0]) == 2
    poem = "red; blue\nsweet; you\nend; now"
    assert read(tmp_path, f'poem,mood\n"{poem}",glad\n')[0] == [(poem, "glad")]


def test_quoting_that_may_have_swallowed_rows_is_said(tmp_path):
    pairs, notes = read(tmp_path, 'input,label\n"a,1\nb,2\nc",3\nd,4\n')
    assert len(pairs) == 2 and "join several lines into one row, from line 2" in notes


def test_every_input_with_several_labels_is_listed_and_left_out(tmp_path):
    pairs, notes = read(tmp_path, f"input,label\nbow,knot\nrow,line\n{BODY}row,fight\nbow,ship\n")
    assert pairs == PAIRS and "'bow' ('knot' or 'ship'), 'row' ('fight' or 'line')" in notes


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_whatever_the_csv_module_writes_comes_back(separator, quoting, tmp_path):
    draw = random.Random(0)
    for _ in range(50):
        cells = [f"a{''.join(draw.choices(MARKS, k=3))}{n}" for n in range(8)]
        pairs = list(zip(cells[::2], cells[1::2], strict=True))
        with (tmp_path / "pairs.csv").open("w", newline="") as file:
            writer = csv.writer(file, delimiter=separator, quoting=quoting)
            writer.writerows([("input", "label"), *pairs])
        assert read_pairs(tmp_path / "pairs.csv").tasks == {"label": pairs}


@pytest.mark.parametrize(
    "text",
    [
        'input,label\nNA,"1,5"\n007,né\n',
        "\ufeffsep=;\r\nCode;Value;\r\nNA;1,5;\r\n;;\r\n007;né;\r\n",
        "My pairs, 2024\n\nid\tLabel\tInput\n1\t1,5\tNA\n2\tné\t007\n3\tné\t007",
        'Codes\n,code, value\n,NA, "1,5"\n,code, value\n, 007 ,né',
    ],
)
def test_pairs_are_read_as_text_however_they_were_saved(text, tmp_path):
    (tmp_path / "pairs.csv").write_bytes(text.encode())
    assert list(read_pairs(tmp_path / "pairs.csv").tasks.values()) == [
        [("NA", "1,5"), ("007", "né")]
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no two columns"),
        ("input,label\n", "0 distinct pairs"),
        ("a,b,c\n1,2,3\n", "head two of them input and label"),
        ("input,label\na,b\nLima, Peru,c\n", "line 3: more cells"),
        ("input,label\na,b\nc\n", "line 3: 'label' is empty"),
        ("input,label\na,b\na,c\n", r"0 distinct pairs.*'a' \('b' or 'c'\)"),
        ("input,label\nLouvre,Paris, France\nTate,London, England\n", "line 2: more cells"),
        ("input\tlabel\nhot\tcold\tadjective\n", "line 2: more cells"),
        ("input,label\na,b\nlabel,input\nd,c\n", "line 3: the header comes again in another order"),
        ("input,input,label\na,b,c\n", "one column each"),
        ('{"input": "a", "label": "b"}\n{"input": "c", "label": "d"}\n', "line 1: this is JSON"),
        ('[\n {"input":"a","label":"b"},\n {"input":"c","label":"d"}\n]\n', "2: this is JSON"),
        ('input,label\na,"b\nc,d\ne,f\n', "line 2: a quotation mark is never closed"),
        ('input,label\na,b\nc,"d\ne,f\n', "line 3: a quotation mark is never closed"),
        ('input,label\n"a,b\nc,d\n"e,f\ng,h\n', "line 2: a quotation mark is never closed"),
    ],
)
def test_a_faulty_table_is_refused_with_its_line(text, message, tmp_path):
    (tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_pairs(tmp_path / "pairs.csv")


@pytest.mark.parametrize(
    ("header", "is_reversed"),
    [
        *((header, False) for header in ("source,text", "country,source", "target,city", "task,y")),
        *((header, True) for header in ("label,input", "label,sentence", "answer,question")),
    ],
)
def test_two_columns_are_in_order_unless_their_names_say_otherwise(header, is_reversed, tmp_path):
    (tmp_path / "pairs.csv").write_text(f'{header}\n"a" ,"b\n""c"" d" \n')
    pair = ("a", 'b\n"c" d')
    (found,) = read_pairs(tmp_path / "pairs.csv").tasks.values()
    assert found == [pair[::-1] if is_reversed else pair]


@pytest.mark.parametrize(
    "text",
    [
        "input,label\n-----,-----\n" + BODY,
        "# label,input\ninput,label\n" + BODY,
        "| **label** | `input` |\n|-|-|\n" + rows("| {y} | {x} |"),
        "+---+---+\n| input | label |\n+---+---+\n" + rows("| {x} | {y} |") + "+---+---+\n",
        " input | label\n-------+------\n" + rows(" {x} | {y}"),
    ],
)
def test_rules_and_the_markup_of_headings_are_no_data(tmp_path, text):
    assert read(tmp_path, text)[0] == PAIRS


@pytest.mark.parametrize("missing", ["NA", "None", "null", "<NA>", "n/a", "#N/A", r"\N"])
def test_missing_values_are_named_however_many_they_are(tmp_path, missing):
    assert "2, 3, 4" in read(tmp_path, "input,label\n" + rows("{x}," + missing))[1]


def test_a_comma_that_a_spare_column_takes_up_is_named(tmp_path):
    notes = read(tmp_path, f"input,label,note\n{BODY}Korea, South,Seoul\n")[1]
    assert "a separator too many or another table: 5" in notes


def test_another_separator_at_the_end_of_every_line_joins_no_label(tmp_path):
    with pytest.raises(InputError, match="every line ends with ';'"):
        read(tmp_path, "input,label;;\n" + rows("{x},{y};;"))


def test_row_numbers_are_named_on_either_side_and_a_real_x_is_kept(tmp_path):
    assert "labels may be row numbers" in read(tmp_path, "No.,input\n" + rows("{n},{x}"))[1]
    assert read(tmp_path, "X,Y,text\n" + rows("{n},{y},note"))[0][0] == ("1", "Santiago")


def test_every_level_of_text_in_an_index_is_a_column():
    frame = pd.DataFrame(PAIRS, columns=["input", "label"]).assign(task=[*"aab"], id=range(3))
    indexed = frame.astype({"input": "category"}).set_index(["task", "id", "input"])
    assert read_pairs(indexed).tasks == {"a": PAIRS[:2], "b": PAIRS[2:]}


def test_an_index_that_repeats_a_column_or_holds_the_keys_of_a_concat_is_none():
    frame = pd.DataFrame(PAIRS, columns=["input", "label"])
    assert read_pairs(frame.set_index("input", drop=False)).tasks == {"label": PAIRS}
    parts = {"first": frame[:1], "rest": frame[1:]}
    assert read_pairs(pd.concat(parts).set_axis(["a", "b"], axis=1)).tasks == {"b": PAIRS}


def test_labels_of_dashes_or_of_code_are_data(tmp_path):
    assert ("-", "---") in read(tmp_path, f"input,label\n{BODY}-,---\n")[0]
    (path := tmp_path / "code.csv").write_text("stop,break;\nskip,continue;\n")
    assert read_pairs(path, columns=("1", "2")).tasks["2"][0] == ("stop", "break;")


def test_a_key_that_only_later_objects_have_is_named(tmp_path):
    stored = [{"input": x, "label": y} for x, y in PAIRS]
    stored[-1]["task"] = "other"
    (path := tmp_path / "pairs.json").write_text(json.dumps(stored))
    assert "not read: task" in read_pairs(path).notes[-1]


def test_a_comment_that_names_the_columns_is_not_the_header(tmp_path):
    names = "prompt,counterfactual,answer,counterfactual_answer\n"
    (tmp_path / "own.csv").write_text(f"# columns: {names}{names}" + rows("{x} is,{y} is, a, b"))
    assert len(read_prompts(tmp_path / "own.csv").rows) == len(PAIRS)


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ('input\tlabel\tnote\n"Up\tfilm\nEmma\tbook\tx\nIt"\tbook\na\tb\n', "join several lines"),
        ("input,label,note\n" + rows("{x},{y},") + "1,000,many\n", "too many or another table: 5"),
    ],
)
def test_a_spare_column_hides_no_slip(text, note, tmp_path):
    assert note in read(tmp_path, text)[1]


def test_a_frames_whole_numbers_stay_whole_and_its_named_index_is_a_column():
    frame = pd.DataFrame({"input": [11, 12, 13], "label": [2, 3, None], "note": [*"abc"]})
    (pairs,) = read_pairs(frame.dropna().set_index("input")).tasks.values()
    assert pairs == [("11", "2"), ("12", "3")]
