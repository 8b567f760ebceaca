"""Warm restarts: keeps a template of the trainer, as it was at the end of its preamble.

A restarted trainer goes on from the fork, so its variables, arguments, hooks and stack are those
that a new process would have there. docs/internals/programs.md has the conditions.
"""

import functools
import importlib
import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import preamble
from .lazy_imports import namespace
from .template import Templates

_WORTH_A_FORK = 50  # modules since the last one

woken_at: int | None = None  # in nanoseconds. The kernel knows only when a warm trainer was forked
_on_restart: list[Callable[[], None]] = []


def on_restart(function: Callable[[], None]) -> Callable[[], None]:
    """Has it called in a template that has become the trainer."""
    _on_restart.append(function)
    return function


def before_import() -> None:
    if trainer := _trainer():
        trainer.check_preamble()


def after_import() -> None:
    if trainer := _trainer():
        trainer.renew_template()


def before_join() -> None:
    """A library may ask for the rank while it is imported."""
    if "torch" in sys.modules and (trainer := _trainer()):
        with trainer.watcher.inside_library():  # or a template's lazy imports would fork it again
            trainer.renew_template()
        trainer.end_preamble()


@functools.cache
def _trainer() -> "_Trainer | None":
    """None unless sitecustomize.py has found that reknit-exec started this very Python."""
    watchers = [each for each in sys.meta_path if type(each).__name__ == "ImportWatcher"]
    return _Trainer(watchers[0]) if watchers else None


class _Trainer:
    def __init__(self, watcher: Any) -> None:
        self.watcher = watcher
        self._templates = Templates(watcher.parent, watcher.descriptors, self._is_current)
        self._sources: dict[str, tuple[bytes, float]] = {}  # the user's, with their preambles' ends
        self._modules = 0

    def end_preamble(self) -> None:
        self.watcher.on_import = self._templates.notes.add

    def check_preamble(self) -> None:
        if not self.watcher.on_import and not self._is_in_preamble():
            self.end_preamble()

    def renew_template(self) -> None:
        self.check_preamble()
        if not self.watcher.on_import and len(sys.modules) >= self._modules + _WORTH_A_FORK:
            self._modules = len(sys.modules)
            if self._templates.renew():
                _start_afresh()

    def _is_in_preamble(self) -> bool:
        if os.getppid() != self.watcher.parent or not threading.main_thread().is_alive():
            return False
        if threading.active_count() > 1 or sys.gettrace() or sys.getprofile():
            return False
        lines, frame = {}, sys._getframe()
        while frame := frame.f_back:  # type: ignore[assignment]
            if frame.f_code.co_name == "<module>":
                lines[frame.f_globals.get("__name__")] = frame.f_lineno
        try:
            return all(self._may_skip(name, lines.get(name)) for name in self.watcher.others)
        except (OSError, SyntaxError, ValueError, RecursionError):
            return False

    def _may_skip(self, name: str, line: int | None) -> bool:
        """What the module has run so far. It is at `line`, or else has run to its end."""
        file = namespace(sys.modules.get(name)).get("__file__")
        if not file:  # built in, a bare folder, or not imported after all; or else `python -c`
            return line is None
        if _is_stock(file):
            return name != "__main__"
        if file not in self._sources:
            source = Path(file).read_bytes()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python has given them
                self._sources[file] = source, preamble.end_of(source, name == "__main__")
        end = self._sources[file][1]
        return end == math.inf or (line is not None and line < end)

    def _is_current(self) -> bool:
        """Whether a new process would load the same code."""
        if any(Path(file).read_bytes() != source for file, (source, _) in self._sources.items()):
            return False
        files = [namespace(module).get("__file__") for module in list(sys.modules.values())]
        installed = [str(each) for each in files if "-packages/" in str(each)]
        # For new packages. Their folder's own time also changes as Python caches bytecode there.
        folders = [Path(each) for each in sys.path if "-packages" in str(each)]
        installed += [str(each) for folder in folders for each in folder.glob("*.dist-info")]
        installed = list(filter(os.path.lexists, installed))  # or else it lies in an archive
        began = self.watcher.began
        return all(os.stat(each).st_ctime < began for each in [*installed, *self._sources])


def _is_stock(file: str) -> bool:
    """Of Python's own library, or Reknit's sitecustomize.py."""
    in_python = file.startswith(os.path.dirname(os.__file__) + os.sep) and "-packages/" not in file
    return in_python or file.endswith("/reknit-python/sitecustomize.py")


def _start_afresh() -> None:
    """Python's own `random` takes a new seed at each fork."""
    global woken_at
    woken_at = time.time_ns()
    sys.modules["torch"].default_generator.seed()
    if generator := sys.modules.get("numpy.random"):
        generator.seed()
    importlib.invalidate_caches()
    for function in _on_restart:
        function()
