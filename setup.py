"""Builds the optional C accelerator. Everything else is in pyproject.toml."""

import hashlib
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NAME, SOURCE = "iclprobe.circuits.engine._native", Path("circuits/engine/native.c")
# Not -march=native: a wheel moves between machines, and so does a cluster's home folder.
VECTORS = ["-mavx2", "-mfma"] if platform.machine().lower() in ("x86_64", "amd64") else []


class BuildWithDigest(build_ext):
    """`native.py` loads the library only if it matches this digest."""

    def run(self) -> None:
        super().run()
        if (library := Path(self.get_ext_fullpath(NAME))).exists() and not self.failed:
            digest = hashlib.sha256(SOURCE.read_bytes() + library.read_bytes()).hexdigest()
            library.with_name("native.sha256").write_text(f"{digest}  {library.name}\n")

    def build_extension(self, extension: Extension) -> None:
        # An earlier build may be lying there, and must not be vouched for.
        self.force = self.failed = True
        super().build_extension(extension)
        self.failed = False


setup(
    ext_modules=[
        Extension(
            NAME,
            [str(SOURCE)],
            extra_compile_args=["-O3", "-fno-math-errno", "-g0", *VECTORS],
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildWithDigest},
)
