"""A script that exits with 0 has finished, whether or not it says so."""

import atexit
import ctypes
import functools
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from .._core import errors, session
from .._core import world as core
from . import reports, variables, warm

_process = 0  # the one that is to finalize
_temporary: Callable[[], tuple[Path, Path]] | None = None


@functools.cache
def finalize_at_exit() -> None:
    warm.on_restart(_adopt_process)
    _adopt_process()
    atexit.register(_on_exit)


def remove_when_finished(close: Callable[[], tuple[Path, Path]]) -> None:
    """`close` is called at exit. It returns two folders that a restarted rank may still need."""
    global _temporary
    _temporary = close


def _adopt_process() -> None:
    global _process
    _process = os.getpid()


def _on_exit() -> None:
    if os.getpid() != _process:
        return
    folders = [*map(os.fsencode, _temporary())] if _temporary else [b"", b""]
    if hasattr(sys, "last_value"):
        return
    try:
        world = core._current or variables.join()
        if world._finalizing and world._finalizing._result:
            for folder in filter(None, folders):
                shutil.rmtree(folder, ignore_errors=True)
        if world._finalizing or world._left:
            return
        world._session.drain()
        world._lending.roll_back_if_in_doubt()
        reports.send(reports.SCRIPT_ENDS)
        state, is_boundary = world._pack_final_state()
    except SystemExit:
        return  # the sidecar knows why, and tells reknit-exec what to do
    # The library sees the exit code, after the interpreter has closed the script's files. What it
    # reads then must outlive the interpreter.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((state, world._lending.regions)))
    last = state and ctypes.byref(state), is_boundary
    if not world._library.reknit_finalize_at_exit(world._session.handle, *last, *folders):
        raise errors.Error("cannot finalize at exit")
    session._on_gpu.discard(world._session)  # it stops NCCL too
