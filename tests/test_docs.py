import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest
from typer.main import get_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.stem)
def test_a_pages_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})


def test_the_documented_recipe_and_config_are_the_default_models(tmp_path):
    from iclprobe.trained_models import zoo
    from iclprobe.trained_models.loading.checkpoint import read_config
    from iclprobe.trained_models.training.recipe import read_recipe

    (tmp_path / "recipe.toml").write_text(blocks(ROOT / "docs/how-to/train.md", "toml")[0])
    assert read_recipe(tmp_path / "recipe.toml") == read_recipe(zoo.recipes()["retrieval-mixed"])
    (tmp_path / "config.json").write_text(blocks(ROOT / "docs/reference/checkpoints.md", "json")[0])
    shipped = read_config(zoo.checkpoints()["retrieval-mixed"])
    assert read_config(tmp_path).model.shapes() == shipped.model.shapes()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name
            assert target.exists(), f"{page.name}: {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}
                assert anchor in slugs, f"{page.name}: {name}#{anchor}"


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/reference/api.md").read_text()
    for module in ("iclprobe", "iclprobe.tasks", "iclprobe.weights"):
        assert [n for n in import_module(module).__all__ if not re.search(rf"`{n}\b", page)] == []


def test_the_reference_has_every_command_and_option():
    from iclprobe.analysis.cli import _app

    page, commands = (ROOT / "docs/reference/commands.md").read_text(), get_command(_app()).commands
    assert set(re.findall(r"^\| `iclprobe (\w+)", page, re.MULTILINE)) == set(commands)
    options = {o for c in commands.values() for p in c.params for o in p.opts if o[:2] == "--"}
    assert set(re.findall(r"`(--[\w-]+)", page)) == options


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_command_line_in_a_page_parses(page):
    from iclprobe.analysis.cli import _app

    commands = get_command(_app()).commands
    for line in re.findall(
        r"^(?:\$ |\.venv/bin/)?iclprobe ([a-z]+ .*)",
        "".join(blocks(page, "(?:ba)?sh")).replace("\\\n", ""),
        re.MULTILINE,
    ):
        name, *words = shlex.split(line, comments=True)
        commands[name].make_context(name, words)
