"""Starts the programs that were built into the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _become(name: str) -> NoReturn:
    program = Path(__file__).resolve().parent / "bin" / name
    if not program.exists():
        note = program.parents[1] / "no-commands.txt"
        obstacle = note.read_text() if note.exists() else "it is used from its source directory"
        sys.exit(
            f"{name}: this package has no commands, as {obstacle}\n"
            "Mend that and install it again with `pip install --force-reinstall --no-cache-dir`, "
            "or run `make install`."
        )
    # Python ignores these, which every trainer would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [name, *sys.argv[1:]])


def reknit() -> NoReturn:
    _become("reknit")


def reknit_exec() -> NoReturn:
    _become("reknit-exec")
