"""What import-linter cannot see: cycles through a package's own module, and names in text."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

from iclprobe.analysis.theory import BUILT_IN
from iclprobe.trained_models.tasks import TASKS

ROOT = Path(__file__).parents[1]
FLOORS = ("analysis", "probes", "circuits", "trained_models")
ORDINARY_WORDS = {"word", "ambiguous"}


def sources(pattern):
    return [path.relative_to(ROOT) for floor in FLOORS for path in (ROOT / floor).rglob(pattern)]


def module(path):
    return ".".join(("iclprobe", *path.with_suffix("").parts)).removesuffix(".__init__")


def test_no_module_imports_itself_by_any_route():
    modules = {module(path): path for path in sources("*.py")}
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse((ROOT / path).read_text())):
            if isinstance(node, ast.ImportFrom):
                home = resolve_name("." * node.level + (node.module or ""), module(path.parent))
                children = (f"{home}.{alias.name}" for alias in node.names)
                graph[name] |= {child if child in modules else home for child in children}
    TopologicalSorter(graph).prepare()


def words(path):
    """A template's text, or a module's strings apart from its docstrings and annotations."""
    text = (ROOT / path).read_text()
    if path.suffix != ".py":
        return text
    nodes = list(ast.walk(ast.parse(text)))
    documentation = {node.value for node in nodes if isinstance(node, ast.Expr)}
    documentation |= {getattr(node, "annotation", None) for node in nodes}
    constants = (n for n in nodes if isinstance(n, ast.Constant) and n not in documentation)
    return "\n".join(node.value for node in constants if isinstance(node.value, str))


def test_the_core_names_no_task_and_no_condition():
    names = {*TASKS, *(c for task in TASKS.values() for c in task.conditions)} - ORDINARY_WORDS
    found = {}
    for path in (path for kind in ("py", "html", "js") for path in sources(f"*.{kind}")):
        if not BUILT_IN.keys() & set(path.with_suffix("").parts):
            spelt = set(re.findall(r"\w[\w-]*", words(path).lower())) & names
            found[path.as_posix()] = spelt
    assert len(found) > 100
    assert {path: spelt for path, spelt in found.items() if spelt} == {}
