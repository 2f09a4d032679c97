"""Builds the optional C accelerator. Everything else is in pyproject.toml."""

import hashlib
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("circuits/engine/native.c")
# One build for each width of vector. Not -march=native: a wheel moves between machines.
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
FLAGS_BY_LANES = {8: ["-mavx2", "-mfma"], 16: ["-mavx512f"]} if IS_X86 else {8: []}


class BuildWithDigests(build_ext):
    """`native.py` loads a library only if it matches the digest that is written here."""

    def run(self) -> None:
        self.force, self.built = True, []  # An earlier build must not be vouched for.
        super().run()
        for name in self.built:
            library = Path(self.get_ext_fullpath(name))
            digest = hashlib.sha256(SOURCE.read_bytes() + library.read_bytes()).hexdigest()
            record = library.with_name(f"{name.rpartition('.')[2]}.sha256")
            record.write_text(f"{digest}  {library.name}\n")

    def build_extension(self, extension: Extension) -> None:
        super().build_extension(extension)
        self.built.append(extension.name)


setup(
    ext_modules=[
        Extension(
            f"iclprobe.circuits.engine._native{lanes}",
            [str(SOURCE)],
            extra_compile_args=["-O3", "-fno-math-errno", "-g0", f"-DLANES={lanes}", *flags],
            optional=True,
        )
        for lanes, flags in FLAGS_BY_LANES.items()
    ],
    cmdclass={"build_ext": BuildWithDigests},
)
