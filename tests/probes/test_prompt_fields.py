"""What belongs to a prompt's fields, and what to its frame."""

import random
from contextlib import suppress
from itertools import product

import pytest
import templates
from readings import PAIRS, only, read

from iclprobe.probes.segment.feasible import feasible_parses
from iclprobe.probes.segment.parses import Parse
from iclprobe.probes.segment.prompts import conclude
from iclprobe.probes.segment.trimming import without_delimiter_in_labels
from iclprobe.trained_models.base.errors import InputError


@pytest.mark.parametrize(
    ("above", "form"),
    [
        ("", "{} ({})"),
        ("", "{} — **{}**"),
        ("", "- {} - {}"),
        ("", "maps({}, {})."),
        ("", "{}? {}"),
        ("", ">>> {}\n{}"),
        ("", "The word {} becomes {} in English."),
        ("", "If it says {}, then the output is {}."),
        ("", "{} => {} END"),
        ("", "\\begin{{ask}}\n{}\n\\end{{ask}}\n\\begin{{say}}\n{}\n\\end{{say}}"),
        ("", "[|user|]{}\n[|bot|]{}[|endofturn|]"),
        ("", '{{in: "{}", want: "{}", ok: true}},'),
        ("", "Text: {}\nLabel: {}\nChecked: yes"),
        ("", "{} __label__{}"),
        ("", "“{}”的类别是{}。"),
        ("Be brief.\n", "<|user|>\n{}<|bot|>\n{}"),
        ("Use this form.\nQ: <a dish>\nA: <its kind>\n", "Q: {}\nA: {}"),
        ("word,label\n", "{},{}"),
        ("id\tword\ttarget\n", "7\t{}\t{}"),
        ("Fill it in.\n| Dish | Kind |\n| --- | :-: |\n", "| {} | {} |"),
        ("Dish | Kind\n--- | ---\n", "{} | {}"),
        ("Dish | Kind\n-----+-----\n", "{} | {}"),
        ("input -> output\n", "{} -> {}"),
        ("Q: Dish A: Kind\n\n", "Q: {} A: {}"),
        ("- Dish -> Kind\n\n", "- {} -> {}"),
        ("", "{} /{}/"),
        ("", "{} ||{}||"),
        ("", "»{}« heißt »{}«"),
        ("", "; {}\n: {}"),
    ],
)
def test_the_frame_around_a_label_and_a_header_are_in_no_example(above, form):
    rows = [form.format(*pair) for pair in [*PAIRS, ("tea", "$")]]
    found = read(above + "\n".join(rows).partition("$")[0])
    assert templates.is_right(found, PAIRS, "tea")
    assert found.instruction == (above.strip() or None)


@pytest.mark.parametrize(
    ("form", "labels"),
    [
        ("Text: {}\nFields:\n{}", ["topic: mail\nurgent: no", "topic: bill\nurgent: no"]),
        ("评论“{}”的情感是{}。", ["正面", "负面"]),
        ("Der Satz „{}“ heißt: „{}“", ["nass", "weit"]),
    ],
)
def test_a_label_keeps_what_it_shares_by_chance_and_no_more(form, labels):
    rows = map(form.format, ("wet", "far"), labels)
    prompt = "\n\n".join([*rows, form.rpartition("{}")[0].format("late")])
    assert only(prompt).labels == labels


@pytest.mark.parametrize("numbers", [(1, 2, 3, 4), range(1, 7), (1, 2, 5, 7, 3)])
@pytest.mark.parametrize(
    ("x", "lsep", "y", "esep"),
    [
        ("Q: {}", "\nA: ", "{}", "\n"),
        ("Input: f({})", "\nOutput: ", "{}", "\n\n"),
        ("{} + 3", " = ", "{}", "\n"),
        ("Q: {} * 7", " = ", "{}", "\n"),
        ("{}%", ": ", "{}", "\n"),
        ("page{}.txt", " = ", "{}", "\n"),
        ("Input: {} mod 3", " Output: ", "{}", "\n"),
        ("Q: {} squared", "\nA: ", "{}", "\n"),
        ("{} km", " | ", "{}000 m", "; "),
    ],
)
def test_an_input_keeps_what_counts_up_or_never_changes(x, lsep, y, esep, numbers):
    *examples, (query, _) = [(x.format(n), y.format(n * n)) for n in numbers]
    parse = only("".join(f"{a}{lsep}{b}{esep}" for a, b in examples) + query + lsep)
    assert ([*parse.examples], parse.query) == (examples, query)


def test_a_query_with_fewer_columns_than_the_inputs_gets_a_warning():
    parses, _ = feasible_parses("s/cow/calf/g\ns/dog/puppy/g\ns/hen/")
    (late,) = (parse for parse in parses if parse.labels == ["g", "g"])
    assert "labels may start sooner" in conclude([(late, 0.0)]).warnings[0]


def test_a_table_is_limited_by_its_rows_and_not_by_its_cells():
    draw = random.Random(0)
    rows = [",".join(str(draw.randrange(100)) for _ in range(21)) for _ in range(60)]
    *examples, (query, _) = (tuple(row.rsplit(",", 1)) for row in rows)
    assert [*only("\n".join([*rows[:-1], f"{query},"])).examples] == examples


@pytest.mark.parametrize("token", ["<s>", "<|endoftext|>\n", "[CLS]"])
def test_a_start_token_alone_is_an_empty_prompt(token):
    with pytest.raises(InputError, match="empty"):
        feasible_parses(token)


def test_a_semicolon_is_the_frame_s_within_a_line_and_the_label_s_at_its_end():
    prompt = "in: wet, out: a; in: far, out: b; in: late, out:"
    assert only(prompt).labels == ["a", "b"]
    assert only(prompt.replace("; ", ";\n")).labels == ["a;", "b;"]


@pytest.mark.parametrize("esep", ["&", "；"])
def test_a_sign_that_alone_parts_the_examples_is_in_no_label(esep):
    assert only(esep.join(["in=wet out=a", "in=far out=b", "in=late out="])).labels == ["a", "b"]


@pytest.mark.parametrize(
    "labels", [("It is wet!", "Was it so far away!"), ("(a)", "(b c)"), ("f(a, b);", "g(c, 1);")]
)
def test_labels_may_end_their_own_sentences_and_brackets_without_a_warning(labels):
    found = read("Q: x\nA: {}\n\nQ: y\nA: {}\n\nQ: z\nA:".format(*labels))
    assert (tuple(y for _, y in found.examples), found.warnings) == (labels, [])


def test_a_label_runs_to_its_closing_quotation_mark():
    prompt = "'a' is 'It is wet.' to me\n'b' is 'Go far.' to me\n'c' is '"
    assert only(prompt).labels == ["It is wet.", "Go far."]


def test_the_line_above_numbered_rows_is_a_header():
    parse = only("Fill it in.\n\nno\tword\tyoung\n1\tcow\tcalf\n2\tdog\tpuppy\n3\then\t")
    assert (parse.instruction, parse.labels) == (
        "Fill it in.\n\nno\tword\tyoung",
        ["calf", "puppy"],
    )


def test_a_fixed_line_within_the_inputs_is_no_label_delimiter():
    asked = "-- Table: {}\n-- Write one query.\n-- {}\n".format
    parse = only(f"{asked('a', 'Sum it.')}SUM x\n\n{asked('b', 'Go')}MAX y\n\n{asked('c', 'Top?')}")
    assert parse.labels == ["SUM x", "MAX y"]


def test_an_input_with_two_labels_gets_a_warning():
    found = conclude([(only("wet -> a\nwet -> b\nfar -> c\nold -> d\nlate ->"), 0.0)])
    assert ["'wet' has several labels" in one for one in found.warnings] == [True]


@pytest.mark.parametrize(
    ("form", "ending"),
    [
        ("-- {}\nSELECT {} FROM users;\n\n", "FROM users;"),
        ("Q: {}\nSQL:\n{}\nFROM users;\n\n", "FROM users;"),
        ("Q: {}\nA: It is {} km\n\n", "km"),
        ("{} => {} END\n", None),
        ("{} is {} but ", None),
        ('{{in: "{}", want: "{}", ok: true}}\n', None),
    ],
)
def test_words_that_are_taken_from_every_label_are_named(form, ending):
    prompt = "".join(form.format(*pair) for pair in [*PAIRS, ("tea", "$")]).partition("$")[0]
    found = read(prompt)
    assert templates.is_right(found, PAIRS, "tea")
    named = [one.partition(" follows every label")[0] for one in found.warnings]
    assert named == [repr(ending)] * bool(ending)


def test_a_named_example_delimiter_leaves_the_labels_whole():
    prompt = "maps(a, b).\nmaps(c, d).\nmaps(e,"
    assert only(prompt).examples[0] == ("maps(a", "b")
    for esep, label in (("\n", "b)."), (only(prompt).esep, "b")):
        assert only(prompt, esep=[esep]).examples[0] == ("maps(a", label)


@pytest.mark.parametrize("aside", ["Now it is your turn.\n\n", "### Test\n", "Last one:\n"])
@pytest.mark.parametrize("form", ["{} -> {}\n", "Q: {}\nA: {}\n\n", "<q>{}</q><a>{}</a>\n"])
def test_what_introduces_the_query_is_an_instruction(form, aside):
    examples = "".join(form.format(*pair) for pair in PAIRS)
    found = read(f"Name it.\n\n{examples}{aside}" + form.format("tea", "$").partition("$")[0])
    assert templates.is_right(found, PAIRS, "tea")
    assert found.instruction == f"Name it.\n{aside.strip()}"
    assert "above the query" in found.warnings[0]


@pytest.mark.parametrize(
    ("prompt", "warning"),
    [
        ("Q: a\nA: 1 stars\n\nQ: b\nA: 2 stars\n\nQ: c\nA:", "every label ends with ' stars'"),
        ("Q: a\nA: 10 stars\n\nQ: b\nA: 20 stars\n\nQ: c\nA:", "every label ends with ' stars'"),
        ("Q: a\nA: b\nWhy: c\n\nQ: d\nA: e\nWhy: f\n\nQ: g\nA:", "may run on"),
        ("Q: a\nA: b\n\nQ: c\nA: d\n\nthat is all\n\nQ: e\nA:", "may run on"),
        ("Q: a\nA: b!\n\nQ: c\nA: d!\n\nQ: e\nA:", "every label ends with '!'"),
        ("Q: a\nA: b()\n\nQ: c\nA: d()\n\nQ: e\nA:", "every label ends with '()'"),
        ('x="a" y="b" id="k"\nx="c" y="d" id="m"\nx="e" y="', "may run on"),
        ("Q: a\nA: b\nc\nd\n\nQ: e\nA: f\ng\nh\ni\n\nQ: j\nA: k\nl", "may be a query"),
        ("Word - Form\ncow - calf\ndog - puppy\nhen -", "opens otherwise"),
        ("Form: word -> young\ncow -> calf\ndog -> puppy\nhen ->", "opens otherwise"),
        ("country,capital\nPeru,Lima\nCuba,Havana\nChad,", "name the columns"),
        ('d = {}\nd["a"] = 1\nd["b"] = 2\nd["c"] =', "was read as an instruction"),
        ("Be brief: one word.\n#a: b c\n#d: e f\n#g:", "opens otherwise"),
        ("a\nb\nc\n\n\nd\ne\n\n\nf\ng\nh\ni\n\n\nj\nk\n", "its example's last line"),
        ("Japan\n-> Tokyo\nPeru\n-> Lima\nKenya\n-> Nairobi", "its example's last line"),
        ("Go.\n\na\nb\nA: c\n\nd\nA: e\n\nf\ng\nA:", "where the first example starts"),
    ],
)
def test_a_field_that_may_hold_the_frame_gets_a_warning(prompt, warning):
    assert warning in "\n".join(read(prompt).warnings)


@pytest.mark.parametrize(
    "form",
    [
        "{} → {}",
        "{} // {}",
        "{}\nAnswer: {}",
        "{}\n\nAnswer: {}\n",
        "{}\nAnswer: {}\n",
        "Q: {}\nA: {}\n###",
    ],
)
def test_a_last_label_that_recurs_is_no_delimiter(form):
    rows = [form.format(*row) for row in [("ice", "B"), ("fire", "C"), ("snow", "B")]]
    found = read("\n".join(rows).removesuffix("\n###"))
    assert ([y for _, y in found.examples], found.query) == (["B", "C", "B"], None)


@pytest.mark.parametrize("labels", [*product(("good", "bad"), repeat=5)][1:-1])
def test_a_last_label_is_no_part_of_a_name_in_any_order_of_the_labels(labels):
    texts = ["I loved this film.", "It was dull.", "A real treat.", "Never again.", "Simply great."]
    found = read("\n".join(map("{}\nSentiment: {}".format, texts, labels)))
    assert (found.examples, found.query) == ([*zip(texts, labels, strict=True)], None)


@pytest.mark.parametrize("form", ["- {}\n- {}", "name: {}, town: {}", "Step 1: {}\nStep 2: {}"])
def test_a_list_or_a_record_keeps_its_first_marker(form):
    rows = [("Who sang?", "Ann", "Rome"), ("Name a cook.", "Bo", "Oslo"), ("And you?", "Di", "Rio")]
    examples = tuple((x, form.format(*parts)) for x, *parts in rows)
    assert without_delimiter_in_labels(Parse("\n", "\n\n", examples, "Why?")).examples == examples


def test_rules_with_no_table_give_a_reading_or_an_error():
    for prompt in ("|---|\n|---|\n-y-y-y|---|\ny", "::xyyy|---|\n|---|\ny\nQ: |---|\n"):
        with suppress(InputError):
            assert all(all(map(all, parse.examples)) for parse in feasible_parses(prompt)[0])


def test_a_missing_label_holds_no_text():
    parses, _ = feasible_parses("a\nb\nc: No", lsep=[":"], esep=["\n"], objective="literal")
    assert "'No'" not in "".join(conclude([(parses[0], 0.0)], []).warnings)
