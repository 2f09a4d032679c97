import json

import pandas as pd
import pytest

import iclprobe
from iclprobe import InputError
from iclprobe.analysis.report.page import Page, provenance, report_folder

RECIPE = {
    "task": {"name": "sparse-retrieval", "m": 2, "examples": 2},
    "model": {"n_layers": 1, "d_model": 4},
    "training": {"steps": 3, "batch_size": 2, "snapshot_every": 2},
}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"model": "mine"}')


def are_intact(folder, *names):
    return all((folder / name).read_text() == '{"model": "mine"}' for name in names)


def report(folder, *tables):
    template = folder.with_name("page.html")
    template.write_text("a page")
    page = Page(template, provenance("probe", {}), dict.fromkeys(tables, pd.DataFrame([1])), {})
    with report_folder(folder, overwrite=True) as stage:
        page.write(stage)


@pytest.mark.parametrize("has_a_list", [True, False])
def test_a_new_report_keeps_the_users_files_among_its_own(has_a_list, tmp_path):
    out, mine = tmp_path / "out", ("figures/mine.png", "tables/drafts/a.csv", "notes.txt")
    report(out, "a", "stale")
    if not has_a_list:
        run = json.loads((out / "run.json").read_text())
        (out / "run.json").write_text(json.dumps({k: v for k, v in run.items() if k != "files"}))
    put(out, *mine)
    for _ in range(2):
        report(out, "a", "b")
        assert are_intact(out, *mine) and (out / "tables/b.csv").exists()
        assert (out / "tables/stale.csv").exists() != has_a_list


def test_a_users_file_with_the_name_of_a_new_table_is_not_replaced(tmp_path):
    report(tmp_path / "out", "a")
    put(tmp_path / "out", "tables/b.csv")
    with pytest.raises(InputError, match=r"b\.csv was not written by iclprobe"):
        report(tmp_path / "out", "b")
    assert are_intact(tmp_path / "out", "tables/b.csv") and (tmp_path / "out/tables/a.csv").exists()


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "curve.csv", "snapshots/step-000000/config.json"]
)
def test_training_never_replaces_a_file_from_elsewhere(name, tmp_path):
    put(tmp_path, name)
    with pytest.raises(InputError, match="was not written by iclprobe"):
        iclprobe.train(RECIPE, tmp_path, overwrite=True)
    assert are_intact(tmp_path, name) and not (tmp_path / "resume.pt").exists()


def test_training_again_clears_only_its_own_snapshots(tmp_path):
    iclprobe.train(RECIPE, tmp_path)
    mine = (
        "snapshots/holiday.jpg",
        "snapshots/step-000000/notes.txt",
        "snapshots/best/config.json",
    )
    put(tmp_path, *mine)
    iclprobe.train(RECIPE | {"training": {"steps": 1}}, tmp_path, overwrite=True)
    assert are_intact(tmp_path, *mine) and not list(tmp_path.glob("snapshots/*/*.safetensors"))
    assert not (tmp_path / "snapshots/step-000002").exists()


def test_saving_never_replaces_another_librarys_model(random_model, tmp_path):
    put(tmp_path, "config.json", "model.safetensors")
    with pytest.raises(InputError, match="was not written by iclprobe"):
        iclprobe.save(random_model(), tmp_path, overwrite=True)
    assert are_intact(tmp_path, "config.json", "model.safetensors")
