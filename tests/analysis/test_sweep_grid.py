import pytest

from iclprobe.analysis.cli import main
from iclprobe.analysis.papers.retrieval import universality
from iclprobe.analysis.sweep import grid as grid_module
from iclprobe.analysis.sweep.grid import read_grid
from iclprobe.trained_models import zoo
from iclprobe.trained_models.base.settings import read_toml
from iclprobe.trained_models.training.recipe import Recipe, read_recipe

BASE = 'base = "retrieval-mixed"\n'


@pytest.fixture
def grid(tmp_path):
    def write(text):
        (tmp_path / "grid.toml").write_text(text)
        return tmp_path / "grid.toml"

    return write


def test_the_universality_grid_is_five_seeds_and_three_other_shapes():
    runs = read_grid(universality.SHIPPED.with_suffix(".toml"))
    default = zoo.recipes()["retrieval-mixed"]
    expected = [read_recipe(default).replacing(seed) for seed in range(5)]
    for layers, heads in (4, 1), (6, 2), (4, 4):
        shape = {"n_layers": layers, "n_heads": heads, "d_model": 32}
        expected.append(Recipe.parse(read_toml(default) | {"model": shape}, "expected"))
    assert [run.recipe for run in runs] == expected
    assert {run.prompts for run in runs} == {1024}


def test_a_block_is_the_product_of_its_lists_and_duplicates_collapse(grid):
    blocks = """
        [[grid]]
        tasks = [{ m = 5 }, { m = 7, inputs = "gaussian" }]
        shapes = [{ n_heads = 2 }, { n_heads = 2, d_head = 16 }, { n_heads = 2, d_head = 32 }]
        [[grid]]
        shapes = [{ n_heads = 2 }]
        seeds = [0, 3, 3]
    """
    runs = read_grid(grid(BASE + blocks))
    assert [run.name for run in runs] == [
        "L8H2D32-seed0",
        "L8H2D32-d_head=32-seed0",
        "L8H2D32-m=7-inputs=gaussian-seed0",
        "L8H2D32-m=7-inputs=gaussian-d_head=32-seed0",
        "L8H2D32-seed3",
    ]
    assert [run.recipe.model.n_ctx for run in runs] == [30, 30, 40, 40, 30]
    assert [run.recipe.model.d_head for run in runs] == [16, 32, 16, 32, 16]


def test_a_run_that_unsets_a_setting_of_the_base_has_its_own_name(grid):
    text = 'base = "regression-noise-mixture"\n[task]\nmiddle_noise = [0.3]\n[[grid]]\n'
    base, unset = read_grid(grid(text + "tasks = [{}, { middle_noise = [] }]"))
    assert base.recipe.task.middle_noise and not unset.recipe.task.middle_noise
    assert "middle_noise" in unset.name and "middle_noise" not in base.name


def test_a_base_is_found_beside_the_grid_and_can_be_amended(grid, tmp_path):
    recipe = zoo.recipes()["retrieval-mixed"].read_text().replace("seed = 0", "seed = 9")
    (tmp_path / "mine.toml").write_text(recipe)
    (run,) = read_grid(grid('base = "mine.toml"\n[training]\nsteps = 7\n[[grid]]'))
    assert run.name == "L8H1D32-seed9"
    assert run.recipe == read_recipe(tmp_path / "mine.toml").replacing(steps=7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE, "has no [[grid]] block"),
        (BASE + "[grid]\nseeds = [0]", "has no [[grid]] block"),
        ('base = "retrieval-mixd"\n[[grid]]', "did you mean 'retrieval-mixed'"),
        ("[[grid]]", "has no recipe"),
        (BASE + "prompts = 3\n[[grid]]", "prompts: input should be greater than or equal to 16"),
        (BASE + "[[grid]]\nseed = [0]", "did you mean 'seeds'"),
        (BASE + "[[grid]]\nseeds = 5", "[[grid]] 1: seeds: input should be a valid list"),
        (BASE + "[[grid]]\nseeds = []", "at least 1 item"),
        (BASE + "[[grid]]\nseeds = [true]", "valid integer"),
        (BASE + "[[grid]]\nseeds = [0, -1]", "greater than or equal to 0"),
        (BASE + "[[grid]]\nshapes = [{ n_layer = 2 }]", "did you mean 'n_layers'"),
        (
            BASE + "[[grid]]\n[[grid]]\nshapes = [{}, { n_heads = 3 }]",
            "[[grid]] 2 with n_heads = 3",
        ),
        (BASE + "[[grid]]\ntasks = [{ sparsity = 6 }]", "sparsity 6 is above m = 5"),
        (BASE + "[[grid]]\ntasks = [{ examples = 1 }]", "no context to probe"),
    ],
)
def test_a_bad_grid_is_refused_in_one_line_before_anything_is_written(
    grid, tmp_path, capsys, text, message
):
    assert main(["sweep", str(grid(text)), "--out", str(tmp_path / "out")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_a_grid_past_the_limit_is_refused_before_it_is_expanded(grid, monkeypatch, capsys):
    monkeypatch.delattr(grid_module, "_recipes")
    tables = f"[{'{}, ' * 1000}]"
    path = grid(f"{BASE}[[grid]]\ntasks = {tables}\nshapes = {tables}\nseeds = {[0] * 1000}")
    assert main(["sweep", str(path), "--dry-run"]) == 2
    assert "1,000,000,000 runs, past the limit of 1,000" in capsys.readouterr().err


def test_a_dry_run_lists_the_grid_and_writes_nothing(grid, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    path = grid(BASE + "[[grid]]\nseeds = [1, 2]")
    assert main(["sweep", str(path), "--dry-run"]) == 0
    listed = capsys.readouterr().out
    assert all(part in listed for part in ("L8H1D32-seed1", "L8H1D32-seed2", "2 of 2 to do"))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--workers", "0"], "--workers must be 1 or more"),
        (["--workers", "2", "--scheduler", "tcp://127.0.0.1:1"], "pass one"),
        (["--scheduler", ""], "--scheduler is empty"),
        (["--device", "tpu"], "unknown device"),
    ],
)
def test_bad_options_are_refused(grid, capsys, options, message):
    assert main(["sweep", str(grid(BASE + "[[grid]]")), "--dry-run", *options]) == 2
    assert message in capsys.readouterr().err
