import random
import re
from itertools import product, starmap
from math import fsum

import pytest
from byte_model import save_byte_model
from readings import PAIRS, only, read

from iclprobe.probes.segment.feasible import MAX_CHARACTERS, feasible_parses
from iclprobe.probes.segment.language_model import LanguageModel
from iclprobe.probes.segment.parses import Span
from iclprobe.probes.segment.prompts import (
    DEFAULT_LM,
    conclude,
    segment,
)
from iclprobe.trained_models.base.errors import InputError

PLAYS = (
    "Out, out, brief candle: / Macbeth; Words, - words, - words. / Hamlet; "
    "Nothing will come of nothing: speak again / King Lear; Put out the light /"
)


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return LanguageModel(save_byte_model(tmp_path_factory.mktemp("lm")), "cpu")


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
        ("Heat: Two : 1995\nJaws : 1975\nUp: Go : 2009", ":", "\n", ("Heat: Two", "1995")),
        ("<s>hot -> cold</s>up ->", "->", "</s>", ("<s>hot", "cold")),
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
