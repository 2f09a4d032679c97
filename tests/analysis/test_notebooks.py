import ast
import json
import re
from pathlib import Path

import pytest

import iclprobe
import iclprobe.tasks
import iclprobe.weights

FOLDER = Path(__file__).parents[2] / "analysis" / "notebooks"
PUBLIC = {m.__name__: m.__all__ for m in (iclprobe, iclprobe.tasks, iclprobe.weights)}
each_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda p: p.stem
)


def code_cells(path):
    return [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]


@each_notebook
def test_a_notebook_uses_the_public_api_only(path):
    source = "\n".join("".join(cell["source"]) for cell in code_cells(path))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("iclprobe"):
            assert {name.name for name in node.names} <= set(PUBLIC[node.module])
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            assert getattr(node.value, "id", "") != "iclprobe" or node.attr in iclprobe.__all__


@each_notebook
def test_a_notebook_is_stored_with_tables_and_figures_and_no_warnings(path):
    cells = code_cells(path)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert {"image/png", "text/html"} <= {kind for o in outputs for kind in o.get("data", ())}
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]


@each_notebook
def test_a_notebook_asks_a_question_and_answers_it_first_and_last(path):
    title, answer, *_ = "".join(json.loads(path.read_text())["cells"][0]["source"]).split("\n\n")
    assert re.fullmatch(r"# .+\?", title)
    assert answer.startswith("**")
    (output,) = code_cells(path)[-1]["outputs"]
    assert "".join(output["data"]["text/markdown"]).strip().startswith("**")


@each_notebook
def test_a_notebook_shows_few_and_rounded_columns(path):
    for output in (output for cell in code_cells(path) for output in cell["outputs"]):
        table = "".join(output.get("data", {}).get("text/html", ""))
        assert table.partition("</thead>")[0].count("<th>") <= 8
        assert not re.search(r"\.\d{3}|NaN", table)


@each_notebook
def test_a_notebook_is_small_and_its_paths_work_in_any_clone(path):
    text = path.read_text()
    assert len(text) < 300_000
    assert not re.search(r"[\s\"'(]/(home|Users|root|tmp|work)/", text)
    for link in re.findall(r"\]\(([\w./-]+\.(?:md|py|ipynb))[#)]", text):
        assert (FOLDER / link).is_file()


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs(path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": FOLDER}}).execute()
    assert any(
        "image/png" in o.get("data", ()) for c in notebook.cells for o in c.get("outputs", ())
    )
