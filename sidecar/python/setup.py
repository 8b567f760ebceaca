"""Compiles libreknit into the package. It needs a C compiler, and the sources around this file."""

import os
import shlex
import subprocess
from pathlib import Path

from setuptools import Distribution, setup  # type: ignore[import-untyped]
from setuptools.command.build_py import build_py  # type: ignore[import-untyped]

HERE = Path(__file__).resolve().parent
SIDECAR = HERE.parent
FLAGS = "-std=c11 -D_GNU_SOURCE -O2 -pthread -shared -fPIC -fvisibility=hidden -I. -Iinclude"


def compile_library(output: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    sources = (SIDECAR / "client" / "sources.txt").read_text().split()
    command = [*compiler, *FLAGS.split(), *sources, "-o", str(output)]
    try:
        subprocess.run(command, cwd=SIDECAR, check=True)
    except FileNotFoundError:
        raise SystemExit(f"reknit needs a C compiler, and there is no {compiler[0]}") from None


class BuildWithLibrary(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        root = HERE if self.editable_mode else Path(self.build_lib).resolve()
        compile_library(root / "reknit" / "libreknit.so")


class PlatformDistribution(Distribution):  # type: ignore[misc]
    def has_ext_modules(self) -> bool:
        return True


setup(cmdclass={"build_py": BuildWithLibrary}, distclass=PlatformDistribution)
