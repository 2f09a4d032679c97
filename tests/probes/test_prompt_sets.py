"""How often `segment` is right on whole sets of written and generated prompts."""

import blind_templates
import fresh_templates
import held_out_templates
import latest_templates
import more_templates
import pytest
import templates
import unseen_templates
import wild_templates
from written_prompts import HELD_OUT, VARIED, unmarked

from iclprobe.probes.segment.feasible import feasible_parses
from iclprobe.probes.segment.language_model import LanguageModel
from iclprobe.probes.segment.prompts import (
    DEFAULT_LM,
    conclude,
    segment,
)
from iclprobe.trained_models.base.errors import InputError


@pytest.fixture(scope="module")
def gpt2():
    return LanguageModel(DEFAULT_LM, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("marked", "expected"), [(VARIED, 58), (HELD_OUT, 29)])
def test_written_prompts_are_read_right_or_with_a_message(marked, expected, gpt2):
    right = 0
    for prompt, examples, query in map(unmarked, marked):
        try:
            found = segment(prompt, gpt2)
        except InputError:
            continue
        right += (is_right := (found.examples, found.query) == (examples, query))
        assert is_right or any("no open query" not in one for one in found.warnings), prompt
    assert right == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("Country -> Capital", "France -> Paris\nPeru -> Lima\nKenya -> Nairobi\nJapan ->"),
        ("english: french", "cat: chat\ndog: chien\nhouse: maison\nbird:"),
        ("• Country = Capital", "• France = Paris\n• Peru = Lima\n• Kenya = Nairobi\n• Japan ="),
        ("Film = Year", "Jaws = 1975\nHeat = 1995\nAlien = 1979\nRocky ="),
    ],
)
def test_a_header_in_the_examples_own_frame_is_named(header, rows, gpt2):
    assert "reads like a header" in segment(f"{header}\n{rows}", gpt2).warnings[0]
    plain, apart = segment(rows, gpt2), segment(f"{header}\n\n{rows}", gpt2)
    assert (plain.warnings, apart.examples, apart.instruction) == ([], plain.examples, header)


@pytest.mark.parametrize("seed", range(0, 200, 50))
def test_the_true_reading_of_a_generated_template_is_feasible(seed):
    for prompt, examples, query in map(templates.drawn, range(seed, seed + 50)):
        parses, _ = feasible_parses(prompt)
        assert any(templates.is_right(one, examples, query) for one in parses), prompt


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "missed"),
    [
        (more_templates, set()),
        (held_out_templates, set()),
        (unseen_templates, set()),
        (blind_templates, {"schema comments", "before and after"}),
        (fresh_templates, {"triple quotes", "cheat sheet"}),
        (latest_templates, {"spider", "minimax", "owner replies", "samsum"}),
    ],
)
def test_templates_of_other_kinds_are_read_right_or_with_a_warning(kinds, missed, gpt2):
    for style, prompt, examples, query in map(kinds.drawn, range(3 * len(kinds.STYLES))):
        parses, doubts = feasible_parses(prompt)
        found = conclude([(parses[0], 0.0)], doubts) if len(parses) == 1 else segment(prompt, gpt2)
        if not templates.is_right(found, examples, query):
            assert style in missed, prompt
            assert any("no open query" not in one for one in found.warnings), prompt


@pytest.mark.parametrize("first", [0, len(wild_templates.STYLES)])
def test_a_template_with_one_reading_is_read_right_or_with_a_warning(first):
    drawn = [*map(wild_templates.drawn, range(first, first + len(wild_templates.STYLES)))]
    found_right = 0
    for _, prompt, examples, query in drawn:
        try:
            parses, doubts = feasible_parses(prompt)
        except InputError:
            continue
        readings = [conclude([(parse, 0.0)], doubts) for parse in parses]
        right = [templates.is_right(one, examples, query) for one in readings]
        found_right += any(right)
        if right == [False]:
            assert any("no open query" not in one for one in readings[0].warnings), prompt
    assert found_right >= 0.99 * len(drawn)
