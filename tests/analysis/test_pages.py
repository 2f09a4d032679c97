"""The reports as a reader meets them, in a browser."""

import re
from dataclasses import replace
from io import BytesIO

import pandas as pd
import pytest
from PIL import Image

from iclprobe import Theory, compare, load, probe, roles_for
from iclprobe.analysis.report import page as writing
from iclprobe.analysis.report.circuit_page import circuit_page
from iclprobe.analysis.verdicts.circuit_study import study_circuit
from iclprobe.analysis.verdicts.rule import REASONS

SIZE = "m=3,examples=3"
AWKWARD = "<img src=x onerror=alert(1)>"
PHONE = {"width": 390, "height": 844}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Writes a page and gives its address. Its figures are blank, as saving them is slow."""
    Image.new("1", (1500, 500)).save(blank := BytesIO(), "png")

    def write(page):
        with pytest.MonkeyPatch.context() as patch:
            files = {"png": blank.getvalue()}
            patch.setattr(writing, "as_files", lambda figures, *_, **__: [files] * len(figures))
            page.write(folder := tmp_path_factory.mktemp("page"))
        return (folder / "report.html").as_uri()

    return write


@pytest.fixture(scope="module")
def findings():
    return probe(load(f"construction:one-sparse,{SIZE}"), prompts=256)


@pytest.fixture(scope="module")
def address(findings, written):
    return written(findings._page())


@pytest.fixture
def report(tab, address):
    tab.goto(address)
    return tab


def texts(tab, selector):
    return [" ".join(text.split()) for text in tab.locator(selector).all_text_contents()]


def marks(tab, panel):
    """From the first layer up: each mark's layers, label, kind and tokens."""
    return tab.locator(f"#{panel} .mark").evaluate_all(
        """marks => marks.reverse().map(mark => [
            mark.querySelector(".layer").textContent, mark.querySelector("b").textContent,
            mark.classList[1], mark.querySelector("svg").ariaLabel])"""
    )


def bottom_of_the_first_screen(tab):
    return tab.locator("#glance").evaluate("part => part.getBoundingClientRect().bottom")


def test_the_first_screen_answers_the_questions(report):
    assert bottom_of_the_first_screen(report) <= 768
    assert "Abernethy et al. (2023)" in report.inner_text("#paper")
    assert report.inner_text("#opening").startswith("This model has learned the task")
    assert "it runs running-set, with fidelity 1.00" in report.inner_text("#program")
    assert "cannot be told apart on Gaussian prompts" in report.inner_text("#program")
    assert report.inner_text("#score") == "Which of the construction's own steps hold? 4 of 4."
    rows = texts(report, "#steps tr > :first-child")
    assert rows[5:] == [
        "Only observed in the paper",
        "label-aggregation (inputs)",
        "label-aggregation (prediction)",
    ]
    assert report.locator("#key").bounding_box()["height"] < 20


def test_the_constructions_diagram_is_the_theorys(report):
    steps = [
        ["0", "label-match", "is-played", "context-labels reads context-inputs"],
        ["1", "label-aggregation", "is-played", "context-labels reads context-labels"],
        ["2", "hypothesis-broadcast", "is-played", "query-inputs reads context-labels"],
        ["3", "consistent-set", "is-played", "query-prediction reads query-inputs"],
    ]
    read = ["2", "reads consistent set", "is-program", "query-inputs reads context-labels"]
    assert marks(report, "in-theory") == steps
    assert marks(report, "in-model") == [*steps[:2], read, *steps[2:]]


def test_the_contents_lead_to_every_section_and_the_detail_is_folded(report):
    links = report.locator("#contents a").evaluate_all("links => links.map(a => a.hash.slice(1))")
    assert links == ["glance", *report.locator("h2").evaluate_all("all => all.map(h => h.id)")]
    assert report.locator("#heads").is_hidden()
    report.get_by_text("The heads one by one", exact=True).click()
    assert report.locator("#heads").is_visible()


def test_a_users_theory_is_cited_and_its_words_stay_text(findings, written, tab):
    mine = replace(findings.roles[0], claim=AWKWARD, source=AWKWARD)
    theory = Theory("mine", citation=AWKWARD, roles=lambda task: [mine])
    head = {"condition": "gaussian", "layer": 1, "head": 0, "queries": "context-inputs", "keys": ""}
    described = pd.DataFrame([head | {"label": AWKWARD, "sentence": AWKWARD, "effect": 0.5}])
    described = described.assign(described=True, counterfactual="move", together=float("nan"))
    theirs = replace(
        findings,
        roles=[mine, *findings.roles[1:]],
        programs=[replace(program, claim=AWKWARD) for program in findings.programs],
        tables=findings.tables | {"descriptions": described},
        theories=theory,
    )
    tab.goto(written(theirs._page()))
    for part in ("#paper", "#program", "#in-theory", "#fidelities", ".descriptions"):
        assert AWKWARD in tab.inner_text(part)
    assert ["1", AWKWARD, "is-other", "context-inputs"] in marks(tab, "in-model")
    assert not tab.locator("img[src=x]").count()


def test_the_pickers_read_out_follows_its_controls(report):
    report.select_option("#pick-head", "L1H0")
    report.select_option("#pick-role", "label-aggregation (labels)")
    canvas = report.locator("#map-observed")
    scale, cell = canvas.bounding_box()["width"] / 960, 760 / 12
    canvas.hover(position={"x": (190 + 3.5 * cell) * scale, "y": (60 + 7.5 * cell) * scale})
    seen = report.inner_text("#pick-cell")
    assert re.fullmatch(r"y1.* → y0.* in L1H0: observed 0.50, predicted 0.50", seen)
    report.get_by_label("previous head").click()
    assert "in L0H0: observed 0.00, predicted 0.50" in report.inner_text("#pick-cell")


def drawing(tab):
    return tab.evaluate("[...document.querySelectorAll('canvas')].map(map => map.toDataURL()) + ''")


def test_each_control_changes_the_maps_and_they_agree_after_back(report, tmp_path):
    seen = {drawing(report)}
    for name in ("head", "prompt", "condition", "role"):
        report.get_by_label(f"next {name}").click()
        seen.add(drawing(report))
    assert len(seen) == 5
    (tmp_path / "elsewhere.html").write_text("<p>elsewhere")
    report.goto((tmp_path / "elsewhere.html").as_uri())
    report.go_back()
    report.wait_for_timeout(200)  # The controls are put back some time after the page loads.
    shown = drawing(report)
    report.dispatch_event("#pick-head", "change")
    assert drawing(report) == shown


def test_the_pickers_maps_have_axis_titles_and_a_scale(report):
    drawn = report.evaluate(
        """() => {
            const drawn = {};
            CanvasRenderingContext2D.prototype.fillText = function (text) {
                (drawn[this.canvas.id] ??= []).push(text);
            };
            document.getElementById("pick-head").onchange();
            return drawn;
        }"""
    )
    for name, lowest in {"predicted": "0.00", "observed": "0.00", "difference": "-1.00"}.items():
        assert {"query", "key", lowest, "1.00"} <= set(drawn[f"map-{name}"])


def assert_fits_a_phone(tab):
    """Whatever is cut off says so, and nothing else does."""
    tab.set_viewport_size(PHONE)
    tab.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    tab.wait_for_function(
        """() => [...document.querySelectorAll(".scroll")].every(box =>
            box.scrollWidth > box.clientWidth + 1
            === getComputedStyle(box, "::before").content.includes("Scroll sideways"))"""
    )
    assert tab.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_phone_shows_every_verdict_and_marks_what_is_cut_off(report):
    assert_fits_a_phone(report)
    assert report.locator(".cut > #heads").count() == 1
    assert not report.locator(".cut > :is(#steps, #verdicts, #fidelities)").count()


def test_the_method_defines_every_verdict_of_the_table(findings, report):
    for row in findings.verdicts.query("verdict in ('refuted', 'inconclusive')").itertuples():
        assert REASONS[row.reason] in report.text_content(f"#if-{row.verdict}")
    assert "refuted beside a high plain lift" in report.text_content("#if-refuted")
    assert "uniformity is refuted if" in report.text_content("#if-refuted")


def test_no_sentence_runs_into_the_next(report):
    assert "No swap changed" in (text := report.inner_text("main"))
    assert not re.findall(r"\w\.[A-Z][a-z]+", text)


def test_the_two_losses_name_their_samples(report):
    assert "over 1,024 prompts, the loss is" in report.text_content("#behaviour + p")
    assert re.search("256 prompts.*1,024 others", report.text_content("#two-losses"))


def test_a_comparison_has_programs_and_a_reason_for_each_refutation(written, tab):
    models = [load(f"construction:{name},{SIZE}") for name in ("one-sparse", "one-sparse-argmax")]
    found = compare(models, prompts=256)
    tab.goto(written(page := found._page()))
    assert page.tables["programs"].equals(found.table("programs"))
    assert "runs" in texts(tab, "#fidelities tr:has-text('running-set') .badge")
    refuted = (found.table("verdicts")["verdict"] == "refuted").sum()
    assert len(reasons := texts(tab, "#verdicts .refuted ~ .why")) == refuted
    assert any("overlaps the predicted shares" in reason for reason in reasons)
    assert_fits_a_phone(tab)


def test_a_model_that_reads_the_hypothesis_is_said_to(written, tab):
    model = load(f"construction:s-sparse,{SIZE}")
    tab.goto(written(probe(model, prompts=32)._page()))
    for words in ("through its encoding", "ignores the values of its label tokens", "preview"):
        assert words in tab.inner_text("#caveats")
    assert bottom_of_the_first_screen(tab) <= 768


def test_an_untrained_model_of_a_users_roles_gets_no_mechanism(random_model, written, tab):
    model = random_model()
    found = probe(model, [replace(roles_for(model.task)[0], name="mine")], prompts=32)
    tables = {k: v for k, v in found.tables.items() if k not in ("programs", "descriptions")}
    tab.goto(written(replace(found, tables=tables)._page()))
    assert tab.inner_text("#paper") == "Tested against roles of your own."
    assert tab.inner_text("#score") == "Which of the theory's roles hold? 0 of 1."
    assert not tab.locator("#program, #programs, .mark.is-played").count()


def test_a_circuit_from_few_prompts_is_called_a_preview(written, tab):
    found = study_circuit(load(f"construction:one-sparse,{SIZE}"), None, 32, 0, print)
    tab.goto(written(page := circuit_page(found)))
    assert "take this as a preview" in tab.inner_text("#opening")
    assert {f.get_suptitle() for f in page.figures.values()} == {"Gaussian and Rademacher prompts"}
    assert_fits_a_phone(tab)
