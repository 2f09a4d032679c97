import pytest

from iclprobe.trained_models.base.errors import InputError
from iclprobe.trained_models.base.files import claimed, staged, unused_folder


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_an_interrupted_run_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "a" / "b", ["page"]) as stage:
        (stage / "page").write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


def test_overwriting_replaces_the_result_and_keeps_other_files(tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables" / "old").write_text("old")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"), staged(tmp_path, ["tables"]):
        pass
    with pytest.raises(ZeroDivisionError), staged(tmp_path, ["tables"], overwrite=True):
        raise ZeroDivisionError
    assert contents(tmp_path) == {"tables/old": "old", "notes": "mine"}
    with staged(tmp_path, ["tables"], overwrite=True) as stage:
        (stage / "tables").mkdir()
        (stage / "tables" / "new").write_text("new")
    assert contents(tmp_path) == {"tables/new": "new", "notes": "mine"}


def test_two_runs_cannot_share_a_folder(tmp_path):
    with claimed(tmp_path), pytest.raises(InputError, match="another run"), claimed(tmp_path):
        pass


@pytest.mark.parametrize("name", ["file", "file/below", "x" * 300])
def test_an_unwritable_folder_is_refused(tmp_path, name):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(InputError, match="cannot write"), claimed(tmp_path / name):
        pass
    assert contents(tmp_path) == {"file": "mine"}


def test_a_taken_default_folder_gets_a_number(tmp_path):
    assert unused_folder(tmp_path / "run") == tmp_path / "run"
    for name in ("run", "run-2"):
        (tmp_path / name).mkdir()
    assert unused_folder(tmp_path / "run") == tmp_path / "run-3"
