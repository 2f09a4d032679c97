"""`make` mends an environment that was cut short or moved. Stand-ins play Python, pip and uv."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STAND_IN = """#!/bin/sh
case "$*" in
  "-m venv --without-pip .venv")
    mkdir -p .venv/bin
    for tool in python iclprobe; do cp "$0" .venv/bin/$tool; done ;;
  "-m venv .venv") cp "$0" .venv/bin/pip ;;
  "-c import pip"*) [ -z "$NO_PIP" ] ;;
  "-m pip --python .venv install "*) [ -z "$NO_PIP" ] && cp "$0" .venv/bin/uv ;;
  "--python .venv install "*) cp "$0" .venv/bin/uv ;;
  "pip install "*)
    [ -z "$OFFLINE" ] || exit 2
    [ -z "$STOPPED" ] || { touch .venv/half-written; kill $$; }
    pwd -P >>.venv/installs ;;
esac
"""


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "a clone"
    (folder / "circuits/engine").mkdir(parents=True)
    for name in ("Makefile", "install.sh", "pyproject.toml", "uv.lock", "setup.py"):
        shutil.copy(ROOT / name, folder)
    (folder / "circuits/engine/native.c").touch()
    (folder / "python").write_text(STAND_IN)
    (folder / "python").chmod(0o755)
    return folder


def succeeds(folder, *words):
    command = ["make", "PYTHON=./python", *words]
    return not subprocess.run(command, cwd=folder, capture_output=True).returncode


def installs(folder):
    return (folder / ".venv/installs").read_text().splitlines()


@pytest.mark.parametrize("is_first", [True, False])
def test_an_install_that_was_stopped_is_made_again(clone, is_first):
    assert is_first or succeeds(clone, "probe")
    assert not succeeds(clone, "bench", "STOPPED=1") and (clone / ".venv/half-written").exists()
    assert succeeds(clone, "probe") and not (clone / ".venv/half-written").exists()


@pytest.mark.parametrize("lacks_pip", ["", "1"])
def test_pip_is_set_up_only_for_a_python_that_has_none(clone, lacks_pip):
    assert succeeds(clone, "probe", f"NO_PIP={lacks_pip}") and installs(clone) == [str(clone)]
    assert (clone / ".venv/bin/pip").exists() == bool(lacks_pip)


def test_a_copied_clone_does_not_run_the_originals_code(clone):
    assert succeeds(clone, "probe")
    copy = shutil.copytree(clone, clone.with_name("a copy"))
    assert succeeds(copy, "probe") and installs(copy) == [str(copy)]


def test_a_failed_download_leaves_a_sound_environment_as_it_is(clone):
    assert succeeds(clone, "probe") and not succeeds(clone, "bench", "OFFLINE=1")
    assert succeeds(clone, "probe", "OFFLINE=1") and installs(clone) == [str(clone)]


def test_an_environment_of_the_users_own_is_never_removed(clone):
    (clone / ".venv").mkdir()
    (clone / ".venv/mine").touch()
    assert not succeeds(clone, "probe", "STOPPED=1")
    assert succeeds(clone, "probe") and (clone / ".venv/mine").exists()
