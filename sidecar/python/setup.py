"""Compiles libreknit into the package. It needs a C compiler, and the sources around this file."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup  # type: ignore[import-untyped]
from setuptools.command.build_py import build_py  # type: ignore[import-untyped]

HERE = Path(__file__).resolve().parent
SIDECAR = HERE.parent
FLAGS = "-std=c11 -D_GNU_SOURCE -O2 -pthread -shared -fPIC -fvisibility=hidden -I. -Iinclude"
# `make dist` names its build directory here, and the wheel then holds the command too.
PREBUILT = os.environ.get("REKNIT_PREBUILT")
COMMANDS = ["reknit = reknit._commands:reknit", "reknit-exec = reknit._commands:reknit_exec"]


def copy_programs(built: Path, package: Path) -> None:
    """In the layout of `make install`, where `reknit` looks for the rest."""
    for name in ("bin/reknit", "bin/reknit-exec", "lib/libreknit.so"):
        (package / name).parent.mkdir(exist_ok=True)
        shutil.copy(built / name, package / name)
    shutil.copy(built / "lib/libreknit.so", package)
    supplied = "lib/reknit-python"
    unwanted = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(built / supplied, package / supplied, ignore=unwanted, dirs_exist_ok=True)


def compile_library(output: Path) -> None:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    sources = (SIDECAR / "client" / "sources.txt").read_text().split()
    command = [*compiler, *FLAGS.split(), *sources, "-ldl", "-o", str(output)]
    try:
        subprocess.run(command, cwd=SIDECAR, check=True)
    except FileNotFoundError:
        raise SystemExit(f"reknit needs a C compiler, and there is no {compiler[0]}") from None


class BuildWithLibrary(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        root = HERE if self.editable_mode else Path(self.build_lib).resolve()
        if PREBUILT:
            copy_programs(Path(PREBUILT), root / "reknit")
        else:
            print("reknit: building the library alone; `make install` gives the commands")
            compile_library(root / "reknit" / "libreknit.so")


class PlatformDistribution(Distribution):  # type: ignore[misc]
    def has_ext_modules(self) -> bool:
        return True


setup(
    cmdclass={"build_py": BuildWithLibrary},
    distclass=PlatformDistribution,
    # With no programs, these would hide or overwrite those of `make install`.
    entry_points={"console_scripts": COMMANDS if PREBUILT else []},
)
