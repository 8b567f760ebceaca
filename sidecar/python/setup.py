"""Compiles Reknit into the package, from the sources around this file.

A trainer's image needs no commands, so without their system libraries the package gets libreknit
alone, and `reknit` says what was missing.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Distribution, setup  # type: ignore[import-untyped]
from setuptools.command.build_py import build_py  # type: ignore[import-untyped]

HERE = Path(__file__).resolve().parent
SIDECAR = HERE.parent
FLAGS = "-std=c11 -D_GNU_SOURCE -O2 -pthread -shared -fPIC -fvisibility=hidden -I. -Iinclude"
# `make dist` names its build directory here, so that nothing is compiled again.
PREBUILT = os.environ.get("REKNIT_PREBUILT")
COMMANDS = ["reknit = reknit._commands:reknit", "reknit-exec = reknit._commands:reknit_exec"]
PROGRAMS = ("bin/reknit", "bin/reknit-exec", "lib/libreknit.so")
# Debian's and Ubuntu's, by pkg-config's name.
PACKAGES = {
    "libcurl": "libcurl4-openssl-dev",
    "libcjson": "libcjson-dev",
    "libwebsockets": "libwebsockets-dev",
    "openssl": "libssl-dev",
    "libxxhash": "libxxhash-dev",
}


def find_obstacle() -> str:
    """Why the commands cannot be built, or nothing."""
    missing = [tool for tool in ("make", "pkg-config") if not shutil.which(tool)]
    missing += [
        package
        for name, package in PACKAGES.items()
        if "pkg-config" in missing or subprocess.run(["pkg-config", "--exists", name]).returncode
    ]
    if missing:
        return f"these Debian or Ubuntu packages, or their like, were missing: {' '.join(missing)}"
    return "" if (SIDECAR.parent / "Makefile").exists() else "the checkout had no Makefile"


def build_programs(package: Path) -> str:
    """Returns why that failed, or nothing."""
    with tempfile.TemporaryDirectory() as built:
        jobs = len(os.sched_getaffinity(0))
        command = ["make", "-s", f"-j{jobs}", f"BUILD={built}", "CFLAGS=-O2", "WARNINGS="]
        command += [f"{built}/{name}" for name in PROGRAMS]
        made = subprocess.run(command, cwd=SIDECAR.parent, stderr=subprocess.PIPE, text=True)
        if made.returncode:
            return f"their build failed:\n{made.stderr[-2000:]}"
        copy_programs(Path(built), package)
        return ""


def copy_programs(built: Path, package: Path) -> None:
    """In the layout of `make install`, where `reknit` looks for the rest."""
    for name in PROGRAMS:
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
        package = (HERE if self.editable_mode else Path(self.build_lib).resolve()) / "reknit"
        if PREBUILT:
            copy_programs(Path(PREBUILT), package)
        elif self.editable_mode:
            compile_library(package / "libreknit.so")
        elif obstacle := find_obstacle() or build_programs(package):
            print(f"reknit: building the library without the commands, as {obstacle}")
            (package / "no-commands.txt").write_text(obstacle)
            compile_library(package / "libreknit.so")


class PlatformDistribution(Distribution):  # type: ignore[misc]
    def has_ext_modules(self) -> bool:
        return True


# With no programs, the scripts would hide or overwrite those of `make install`.
would_hide = not PREBUILT and shutil.which("reknit") and find_obstacle()
setup(
    cmdclass={"build_py": BuildWithLibrary},
    distclass=PlatformDistribution,
    entry_points={"console_scripts": [] if would_hide else COMMANDS},
)
