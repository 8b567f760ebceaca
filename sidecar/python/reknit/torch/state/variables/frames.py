"""Finds the frames that run State's loops, and reads and writes their variables."""

import ctypes
import functools
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from .bytecode import is_function

_OURS = f"{Path(__file__).parents[3]}{os.sep}"
_INSTALLED = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_LIBRARIES = (_OURS, "<frozen", *(f"{path}{os.sep}" for path in _INSTALLED))
# These are libraries wherever they lie, as after `pip install -e` or `pip install --target`.
FRAMEWORKS = {"torch", "transformers", "accelerate", "peft"}
FRAMEWORKS |= {"lightning", "lightning_fabric", "pytorch_lightning"}
# Before Python 3.13, a function's f_locals is a copy.
_LOCALS_ARE_COPIED = sys.version_info < (3, 13)


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS)


def is_users(module: str | None) -> bool:
    """Whether it is the script, or a module that is not installed."""
    path = getattr(sys.modules.get(module or ""), "__file__", None)
    is_local = bool(path and not path.startswith(_LIBRARIES) and "site-packages" not in path)
    return module == "__main__" or (is_local and str(module).partition(".")[0] not in FRAMEWORKS)


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _is_caller(frame: FrameType) -> bool:
    """A generator, such as a progress bar's, only passes the iterations on."""
    code = frame.f_code
    if code.co_flags & inspect.CO_GENERATOR or is_ours(code):
        return False
    return frame.f_globals.get("__name__") != "contextlib"


class Script:
    """The code that has just begun a loop. It holds no frame, which would keep the loop open."""

    def __init__(self) -> None:
        frame = next(filter(_is_caller, _stack()))
        self._outermost = id(frame), frame.f_code
        package = frame.f_globals.get("__package__") or frame.f_globals.get("__name__", "")
        self._packages = {"__main__", package.partition(".")[0]}
        self.initial: dict[tuple[str, str], object] = {}  # by a frame's place and a variable's name
        self.has_module = functools.cache(self._has_module)

    def is_assigned(self, place: str, name: str, value: object) -> bool:
        """Whether the loop has set that variable of a frame."""
        return (place, name) not in self.initial or value is not self.initial[place, name]

    def disown_caller(self) -> None:
        """The loop is a framework's."""
        self._packages = {"__main__"}
        self.has_module.cache_clear()

    def _has_module(self, name: str | None) -> bool:
        """Whether it is the user's: not installed, or in the package that has the loop."""
        package = (name or "").partition(".")[0]
        return package in self._packages or is_users(name)

    def frames(self) -> dict[str, FrameType]:
        """From that of the outer loop inwards, by names that a restarted rank gives them too."""
        stack = list(_stack())
        outermost = (each for each in stack if (id(each), each.f_code) == self._outermost)
        last = next(outermost, None) or next(filter(_is_caller, stack))
        inwards = stack[stack.index(last) :: -1]
        own = [each for each in inwards if self.has_module(each.f_globals.get("__name__"))]
        return {f"{depth} {each.f_code.co_name}": each for depth, each in enumerate(own)}


def read(frame: FrameType, names: Iterable[str]) -> dict[str, Any]:
    variables = frame.f_locals
    values = {name: variables[name] for name in sorted(names) if name in variables}
    if _LOCALS_ARE_COPIED and is_function(frame.f_code):
        # The copy would keep this step's outputs in memory through the next.
        for name in [name for name, each in variables.items() if issubclass(type(each), Tensor)]:
            del variables[name]
    return values


def write(frame: FrameType, values: Mapping[str, object]) -> None:
    frame.f_locals.update(values)
    if _LOCALS_ARE_COPIED and is_function(frame.f_code):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def reader() -> FrameType:
    """The frame that asks for a loop's next iteration, through any wrappers."""
    return next(each for each in _stack() if _is_caller(each) and each.f_code.co_name != "__next__")


def stack_to_caller() -> tuple[list[FrameType], FrameType]:
    """The frames that pass on a loop's iterations, from the innermost, and the one that runs it."""
    stack = list(_stack())
    caller = next(filter(_is_caller, stack))
    return stack[: stack.index(caller)], caller
