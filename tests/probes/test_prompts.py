import random
import re
from contextlib import suppress
from itertools import product, starmap
from math import fsum

import pytest
import templates
from byte_model import save_byte_model

from iclprobe.probes.segment.feasible import MAX_CHARACTERS, feasible_parses
from iclprobe.probes.segment.language_model import LanguageModel
from iclprobe.probes.segment.parses import Span
from iclprobe.probes.segment.prompts import (
    DEFAULT_LM,
    conclude,
    segment,
)
from iclprobe.trained_models.base.errors import InputError

PAIRS = [("crème brûlée", "dessert"), ("борщ", "soup"), ("寿司", "fish dish")]
PLAYS = (
    "Out, out, brief candle: / Macbeth; Words, - words, - words. / Hamlet; "
    "Nothing will come of nothing: speak again / King Lear; Put out the light /"
)


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return LanguageModel(save_byte_model(tmp_path_factory.mktemp("lm")), "cpu")


def only(prompt, **options):
    (parse,), _ = feasible_parses(prompt, **options)
    return parse


def read(prompt):
    """What `segment` says where one pair is left, and no model has a say."""
    (parse,), doubts = feasible_parses(prompt)
    return conclude([(parse, 0.0)], doubts)


def written(lsep, esep, pairs=PAIRS):
    return "".join(f"{x}{lsep}{y}{esep}" for x, y in pairs) + f"tea{lsep}"


@pytest.mark.parametrize("esep", ["\n", "\n\n", "; ", ",", " / ", " | ", " but ", "\n###\n", ". "])
@pytest.mark.parametrize("lsep", [": ", "\t", "=", " - ", " => ", "->", " is ", " is not ", " ~> "])
def test_the_usual_delimiters_are_found_under_any_instruction(lsep, esep):
    for above in (
        "",
        "Name the dish.\n",
        "Name each dish; be brief, please:\n\n",
        "Hello.\nGo on.\n",
    ):
        parse = only(above + written(lsep, esep))
        assert (parse.lsep, parse.esep) == (lsep.strip() or lsep, esep.strip() or esep)
        assert (list(parse.examples), parse.query) == (PAIRS, "tea")
        assert parse.instruction == (above.strip() or None)


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"\ufeff{text}\n",
        lambda text: f"\n\n{text} \n\n",
        lambda text: text.replace("\n\n", "\n  \n\n"),
        lambda text: text.replace(" -> ", "\xa0->  "),
    ],
)
def test_white_space_does_not_change_the_parse(retyped):
    prompt = written(" -> ", "\n\n")
    assert only(retyped(prompt)) == only(prompt)


@pytest.mark.parametrize(
    ("prompt", "lsep", "esep", "first"),
    [
        (PLAYS, "/", ";", ("Out, out, brief candle:", "Macbeth")),
        ("Tunis is this but butter is island but Minsk is", "is", "but", ("Tunis", "this")),
        ("e\u0301is is a but b is", "is", "but", ("e\u0301is", "a")),
        ("12:30: lunch\n7:00:", ":", "\n", ("12:30", "lunch")),
        ("x-ray - scan\nup-beat -", "-", "\n", ("x-ray", "scan")),
        ("Paris is French.\nRome is Italian.\nOslo is", "is", "\n", ("Paris", "French.")),
        ("Q: a: b?\nA: c\n\nQ: d?\nA:", "\nA:", "\n\n", ("Q: a: b?", "c")),
        ("In: a Out: b\nIn: c Out:", "Out:", "\n", ("In: a", "b")),
        ("Peru: Lima\nCuba: Havana\nChad: N'Djamena\nCuba:", ":", "\n", ("Peru", "Lima")),
        ("Task: name the capital\nPeru: Lima\nCuba:", ":", "\n", ("Peru", "Lima")),
        ("Goal: capitals\n\nPeru: Lima\nCuba:", ":", "\n", ("Peru", "Lima")),
        ("a\nb -> c\n\nd\ne -> f\n\ng\nh ->", "->", "\n\n", ("a\nb", "c")),
    ],
)
def test_a_delimiter_is_told_from_what_looks_like_it(prompt, lsep, esep, first):
    parse = only(prompt)
    assert (parse.lsep, parse.esep, parse.examples[0]) == (lsep, esep, first)


@pytest.mark.parametrize("esep", ["\n", "\n\n"])
@pytest.mark.parametrize(
    ("asks", "answers"),
    [
        ("Question :", "Réponse :"),
        ("Question\u202f:", "Réponse\u202f:"),
        ("प्रश्न:", "उत्तर:"),
        ("Question:", "Re\u0301ponse:"),
        ("Q{n}:", "A{n}:"),
        ("Q{n} -", "A{n} -"),
        ("**Q:**", "**A:**"),
        ("n:", "g(n):"),
        ("Input {n}:", "Output {n}:"),
        ("Sentence 1:", "Sentence 2:"),
        ("input_text:", "output_text:"),
        ("Premise: p\nHypothesis:", "Label:"),
    ],
)
def test_the_names_of_fields_are_not_inputs(asks, answers, esep):
    inputs = [f"{asks.format(n=n)} {x}" for n, x in enumerate("ace", 9)]
    names = [answers.format(n=n) for n in (9, 10, 11)]
    body = f"{inputs[0]}\n{names[0]} b{esep}{inputs[1]}\n{names[1]} d{esep}{inputs[2]}"
    for above, is_open in product(("", "Task: answer\n"), (True, False)):
        found = read(above + body + f"\n{names[2]}" * is_open)
        assert (found.examples, found.query) == ([(inputs[0], "b"), (inputs[1], "d")], inputs[2])
        assert ["not followed by" in one for one in found.warnings] == [True] * (not is_open)


@pytest.mark.parametrize(
    ("prompt", "warning"),
    [
        ("Q: a\nA: b\nQ: c\nQ: e\nA: f\nQ: g\nA:", r"'Q: c' \(line 3\) has no '\\nA:'"),
        ("Q: a\nA: b\n\nQ: c\n\nQ: e\nA: f\n\nQ: g\nA:", r"'Q: c' \(line 4\) has no"),
        ("Q: a\nQ: c\nA: d\nQ: e\nA: f\nQ: g\nA:", r"'Q: a' \(line 1\) has no"),
        ("Q: a\nA: b\nQ: c\na: d\nQ: e\nA: f\nQ: g\nA:", r"'Q: c' \(line 3\) has no"),
        ("Q: a\nA: b\n\nq: c\na: d\n\nQ: e\nA: f\n\nQ: g\nA:", "may run on"),
        ("Q: a\nA: b\nQ: c", r"repeat a few names \(q\)"),
        ("cat: animal\nrose: plant\noak: tree\nrose: flower\noak:", "the form of examples"),
        ("cat\tanimal\n\nrose\tplant\noak\ttree\ndog\t", "was read as an instruction"),
        ("cat-->animal\nrose->plant\noak->tree\ndog->", "was read as an instruction"),
    ],
)
def test_a_doubtful_reading_names_its_cause(prompt, warning):
    assert re.search(warning, "\n".join(read(prompt).warnings))


@pytest.mark.parametrize(
    ("prompt", "lsep", "warns"),
    [
        ("cat: animal\nrose: plant\noak: tree\nrose: plant\noak:", ": ", True),
        ("good: positive\nbad: negative\ngood: positive\nbad:", ": ", True),
        ("f(1) = 2\ng(1) = 5\nf(2) = 4\ng(2) = 10\nf(3) =", " = ", True),
        ("<div> -> block\n<span> -> inline\n<b> ->", " -> ", False),
        ("Room 1: red\nRoom 2: blue\nRoom 3:", ": ", False),
        ("task\ttâche\nhouse\tmaison\ndog\tchien\ncat\t", "\t", False),
        *((f"cat{a}animal\nrose{a}plant\noak{a}", a, False) for a in ("-->", "==>", "<->", "->>")),
    ],
)
def test_each_line_stays_an_example(prompt, lsep, warns):
    *lines, last = prompt.split("\n")
    found = read(prompt)
    assert found.examples == [tuple(line.split(lsep)) for line in lines]
    assert found.query == last.removesuffix(lsep.strip(" ")).strip()
    assert ["repeat a few names" in one for one in found.warnings] == [True] * warns


@pytest.mark.parametrize(
    "form", ["[{}TIVE]", "<{}>", "**{}**", "<b>{}</b>", "{}++", "SELECT {};", r"$\frac{{{}}}{{2}}$"]
)
def test_a_label_keeps_its_own_signs(form):
    labels = [form.format(word) for word in ("POSI", "NEGA")]
    body = "".join(f"Q: {x}\nA: {y}\n\n" for x, y in zip("bc", labels, strict=True))
    found = read(f"Use the form Q: text A: class.\n\n{body}Q: d\nA:")
    assert found.examples == [("Q: b", labels[0]), ("Q: c", labels[1])]


def test_a_pair_that_fits_by_accident_is_set_aside():
    parse = only("a: it is\nb: 2\nc: 3, 4\nd: 5\ne: it is 6\nf: 7")
    assert (parse.lsep, len(parse.examples)) == (":", 6)


def test_own_candidates_replace_the_defaults():
    assert only("cat chat\ndog chien\ncow", lsep=[" "]).examples[1] == ("dog", "chien")
    assert only("cat chat\tdog chien\tcow ", lsep=[" "], esep=["\t"]).labels == ["chat", "chien"]
    assert only("猫是cat。狗是", lsep="是", esep=["。"]).examples == (("猫", "cat"),)
    with pytest.raises(InputError):  # One kind of white space does not stand for another.
        feasible_parses("Q: a b\nA: c\n\nQ: d\nA: e\n\nQ: f\nA:", lsep=["\t"], esep=["\n"])
    assert only("a .* b, c; d .*", lsep=[" .* "], esep=[";"]).examples == (("a", "b, c"),)


@pytest.mark.parametrize("above", ["", "Answer each one:\n", "Do the task.\n\n"])
@pytest.mark.parametrize("has_query", [False, True])
@pytest.mark.parametrize(
    ("form", "between"),
    [("{} -> {}", "\n"), ("{}\t{}", "\n"), ("{} => {}", "\n\n"), ("Q: {}\nA: {}", "\n\n")],
)
@pytest.mark.parametrize(
    "pairs",
    [
        [("Japan", "Tokyo"), ("Peru", "Lima"), ("Kenya", "Nairobi"), ("Chad", "N'Djamena")],
        [("Is ice cold?", "Yes."), ("Who sang?", "Ann did."), ("Why?", "Luck."), ("Is it?", "No.")],
        [("5", "10"), ("3", "6"), ("13", "26"), ("8", "16")],
    ],
)
def test_a_prompt_need_not_end_at_the_label_delimiter(pairs, form, between, has_query, above):
    opener, answered = form.partition("{")[0], pairs[: len(pairs) - has_query]
    query = opener + pairs[-1][0] if has_query else None
    prompt = above + between.join([*starmap(form.format, answered), *[query] * has_query])
    parses, _ = feasible_parses(prompt)
    assert (tuple((opener + x, y) for x, y in answered), query) in [
        (own.examples, own.query) for own in parses
    ]
    assert not any(own.lsep == "\n" for own in parses)


def test_labels_that_open_alike_after_mere_white_space_get_a_warning():
    found = read("<ann> Who sang?\n<bot> Bo\n<ann> What is tofu?\n<bot> soy\n<ann> Where is Etna?")
    assert any("every label starts with '<bot>'" in one for one in found.warnings)


def test_any_text_gives_an_error_or_parses_that_lose_no_word():
    draw = random.Random(0)
    pieces = [*'猫:;,/-=."#\t \n', "\n\n", " is ", " is not ", "->", "\nA:"]
    parsed = 0
    for _ in range(150):
        text = "".join(draw.choices([*draw.sample(pieces, 3), "x", "y"], k=draw.randint(1, 14)))
        try:
            parses, _ = feasible_parses(text)
        except InputError:
            continue
        for parse in (parse for parse in parses if not re.search("[xy]", parse.lsep)):
            kept = "".join(span.text for span in parse.spans)
            assert re.findall("[xy]", kept) == re.findall("[xy]", text)
            parsed += 1
    assert parsed > 5


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (" \n\t", {}, "is empty"),
        ("just one sentence", {}, "no pair of delimiters fits"),
        ("a: 1\nb: 2\nc: 3: 4\nd: 5", {}, r"'c: 3: 4' \(line 3\) has ':' 2 times"),
        ("Do it.\na -> 1\nb -> 2\nc 3\nd -> 4\ne ->", {}, r"\(line 4\) has no '->'"),
        ("a: 1\nb: 2\nc:\nd: 4\ne:", {}, r"\(line 3\) has no label"),
        ("a:b:c", {"lsep": [":"], "objective": "literal"}, "two label delimiters"),
        ("a\0: b\nc:", {}, "NUL"),
        pytest.param("x" * (MAX_CHARACTERS + 1), {}, "limit of 50,000 characters", id="long"),
        ("a: b\nc:", {"esep": [""]}, "empty candidate"),
        ("a: b\nc:", {"objective": "litteral"}, "did you mean 'literal'"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(prompt, options, message):
    with pytest.raises(InputError, match=message):
        segment(prompt, "./no-such-model", **options)


@pytest.mark.slow
def test_the_literal_objective_is_equation_4_over_all_feasible_pairs(lm):
    prompt, candidates = "a, b / c; d, e / f; g /", [",", "/", ";", "|"]
    expected = {}
    for lsep, esep in ((a, b) for a in candidates for b in candidates if a != b):
        chunks = [chunk.split(lsep) for chunk in prompt.split(esep)]
        if all(len(chunk) <= 2 for chunk in chunks):
            texts = [text.strip() for chunk in chunks for text in chunk]
            *closed, query = texts[:-1] if prompt.endswith(lsep) else texts
            has_a_label = len(chunks[-1]) == 2 and not prompt.endswith(lsep)
            spans = [*(Span(text, True) for text in closed), Span(query, has_a_label)]
            expected[lsep, esep] = fsum(lm.log_likelihoods([span])[span] for span in spans)
    found = segment(prompt, lm, lsep=candidates, esep=candidates, objective="literal")
    scores = found.ranking.set_index(["lsep", "esep"])["log_likelihood"]
    assert scores.to_dict() == pytest.approx(expected, abs=1e-3)
    assert scores.is_monotonic_decreasing and (found.lsep, found.esep) == scores.index[0]
    assert found.margin == scores.iloc[0] - scores.iloc[1]


@pytest.mark.parametrize(("margin", "ambiguous"), [(8.9, True), (9.1, False)])
def test_a_margin_under_three_nats_an_example_is_ambiguous(margin, ambiguous):
    (best, rival), _ = feasible_parses("a = b; c, d = e; f, g =")
    found = conclude([(best, 0.0), (rival, -margin)])
    assert (found.ambiguous, len(found.warnings)) == (ambiguous, ambiguous)


@pytest.mark.parametrize(
    ("prompt", "query", "warning"),
    [
        ("a: b\nc: d", None, "no open query"),
        ("a: b; c: d;", None, "no open query"),
        ("a: b\nc: d\ne", "e", "not followed by ':'"),
        ("Up: Down: 2\na: b\nc:", "c", "cut in other places"),
        ("Aim: say the next letter\na: b\nc: d\ne:", "e", "much longer than the others"),
    ],
)
def test_an_odd_prompt_is_read_with_a_warning(prompt, query, warning, lm):
    found = segment(prompt, lm, lsep=[":"])
    assert found.query == query
    assert [warning in one for one in found.warnings] == [True]


def test_a_first_field_with_no_name_is_not_taken_for_the_label_before_it():
    body = "{}\nA. yes\nB. no\nAnswer:"
    prompt = " A\n\n".join(map(body.format, ("Is it wet?", "Is it far?", "Is it late?")))
    assert only(prompt).examples[1] == ("Is it far?\nA. yes\nB. no", "A")
    paragraphs = re.sub(r"Is it (\w+)", r"So \1\n\nor not \1", prompt)
    assert read(paragraphs).examples[1] == ("So far\n\nor not far?\nA. yes\nB. no", "A")


@pytest.mark.parametrize(
    ("prompt", "second"),
    [
        ("Up.\nQ: a\nA: b\nFar.\nQ: c\nA: d\nDry.\nQ: e\nA:", {"Q: c", "Far.\nQ: c"}),
        ("a: 1\nc: 3: 4\nd: 5\ne:", {"c", "c: 3"}),
        ("a\nb\n\n\nc\nd\ne\n\n\nf\ng\n\n\nh\n", {"c", "c\nd"}),
    ],
)
def test_the_likelihood_decides_where_the_layout_cannot(prompt, second, lm):
    assert {parse.inputs[1] for parse in feasible_parses(prompt)[0]} == second
    assert len(segment(prompt, lm).ranking) == 2


@pytest.mark.slow
def test_the_literal_objective_prefers_delimiters_that_do_not_occur():
    gpt2, candidates = LanguageModel(DEFAULT_LM, "cpu"), list("\n:;,/|-=")
    found = segment(PLAYS, gpt2, lsep=candidates, esep=candidates, objective="literal")
    assert (found.examples, found.query, found.ambiguous) == ([], PLAYS, True)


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


def test_rules_with_no_table_give_a_reading_or_an_error():
    for prompt in ("|---|\n|---|\n-y-y-y|---|\ny", "::xyyy|---|\n|---|\ny\nQ: |---|\n"):
        with suppress(InputError):
            assert all(all(map(all, parse.examples)) for parse in feasible_parses(prompt)[0])


def test_a_missing_label_holds_no_text():
    parses, _ = feasible_parses("a\nb\nc: No", lsep=[":"], esep=["\n"], objective="literal")
    assert "'No'" not in "".join(conclude([(parses[0], 0.0)], []).warnings)
