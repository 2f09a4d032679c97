import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import iclprobe

ROOT = Path(__file__).parents[1]
PACKAGES = ("iclprobe", "analysis", "probes", "circuits", "trained_models")


def run(*command, cwd=None, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_public_name_resolves():
    assert all(getattr(iclprobe, name).__name__ == name for name in iclprobe.__all__)
    with pytest.raises(AttributeError):
        iclprobe.nothing  # noqa: B018


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "-q", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, clone)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_holds_every_source_file_and_is_small(clone, wheel):
    tracked = run("git", "ls-files", *PACKAGES, ":!analysis/notebooks", cwd=clone).splitlines()
    expected = {f"iclprobe/{path.removeprefix('iclprobe/')}" for path in tracked}
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    built = {name for name in held if "/_native" in name}
    assert held - built == expected and bool(built) == bool(shutil.which("cc"))
    assert wheel.stat().st_size < 25e6


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_probes_outside_the_checkout(clone, wheel, tmp_path, kind):
    environment = tmp_path / "environment"
    venv.create(environment)
    python = environment / "bin" / "python"
    source = wheel if kind == "wheel" else f"git+{clone.as_uri()}"
    # From git it is built here, and must install even though the compiler fails.
    install = sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source
    run(*install, env=os.environ | {"CC": "false"})
    # Borrow the libraries. A path in a .pth file does not bring the editable install with it.
    site = next(environment.glob("lib/*/site-packages"))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    where = run(python, "-c", "import iclprobe.probes as p; print(p.__file__)", cwd=tmp_path)
    assert where.startswith(str(site))
    # A user's own modules of these names must not get in the way.
    for name in ("probes.py", "analysis.py"):
        (tmp_path / name).write_text("raise SystemExit(1)")
    run(environment / "bin/iclprobe", "probe", "retrieval-mixed", "--prompts", "32", cwd=tmp_path)
    assert (tmp_path / "reports/retrieval-mixed/report.html").exists()
    record = json.loads((tmp_path / "reports/retrieval-mixed/run.json").read_text())["accelerator"]
    assert record["ran"] if kind == "wheel" and shutil.which("cc") else "built" in record["reason"]
