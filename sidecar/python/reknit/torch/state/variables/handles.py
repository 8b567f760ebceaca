"""A library's objects that cannot be pickled, and so cannot be restored.

Training depends on one that is a simulator, and not on one that is a logger. So a script is refused
only if its loop uses values from one that may have changed. In doubt, only a recovery fails.
"""

import builtins
import contextlib
import ctypes
import hashlib
import io
import os
import re
import subprocess
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Container
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

import numpy as np

from ...._core.errors import UsageError
from ...._launch import reports
from . import input_files
from .by_pickle import Summarizer, has_partial_pickle
from .iterators import is_iterator
from .library_attributes import has_only_attributes, is_harmless
from .uses import Uses
from .watched import Watched

_T = TypeVar("_T")

_CHANNELS = ("queue", "_queue", "socket", "multiprocessing", "concurrent", "cv2", "tarfile")
_RECEIVING = {"get", "get_nowait", "result", "read", "recv", "recv_bytes", "recv_into", "makefile"}
_RECEIVING |= {"next"}
_ACCUMULATING = ("digest", "compress", "decompress")  # as Python's own classes with a state have
_HASH = type(hashlib.sha256())
_POINTERS = (ctypes._Pointer, ctypes.c_void_p, ctypes.CDLL, ctypes._CFuncPtr)  # type: ignore[attr-defined]
_SYSTEM_LIBRARIES = re.compile(r"$|lib(c|m|dl|gomp|numa)\.|lib(cuda|nv)")
_INERT = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, io.IOBase, np.ufunc)
_PYTHONS_TYPES = {
    *(k for module in (types, builtins) for k in vars(module).values() if type(k) is type)
}

_stateless: dict[int, object] = {}


def stateless(value: _T) -> _T:
    """Says that the loop does not change `value` in a way that training depends on, and returns it.

    State then neither compares nor saves it, and a restarted rank has it as the script makes it.
    """
    _stateless[id(value)] = value  # so that no other object gets its id
    with contextlib.suppress(TypeError):
        identity = id(value)
        _stateless[identity] = weakref.ref(value, lambda _: _stateless.pop(identity, None))
    return value


def is_stateless(value: object) -> bool:
    return id(value) in _stateless


def is_channel(value: object) -> bool:
    """Whether what is read from it comes from elsewhere, such as a thread that fetches ahead."""
    packages = (str(kind.__module__).partition(".")[0] for kind in type(value).__mro__)
    return any(each in _CHANNELS for each in packages) and bool(_RECEIVING & {*dir(type(value))})


def _is_read(value: object, uses: Uses) -> bool:
    """Whether the loop uses a member's value, on this object or on another with such a member."""
    members = {name for name in object.__dir__(value) if not name.startswith("_")}
    members -= {"poll"} if isinstance(value, subprocess.Popen) else set()  # which only waits
    return not uses.read_members.isdisjoint(members & _RECEIVING if is_channel(value) else members)


def has_native_base(kind: type) -> bool:
    """Whether a class of the script's extends a library's that is written in C."""
    bases = (each for each in kind.__mro__ if "__new__" in vars(each))
    native = (each for each in bases if isinstance(each.__new__, types.BuiltinFunctionType))
    return str(next(native).__module__).partition(".")[0] not in (*sys.stdlib_module_names, "torch")


def _is_native(value: object) -> bool:
    """Of one that cannot be pickled: whether it has memory of its own that Python does not see."""
    if isinstance(value, _POINTERS):
        library = value if isinstance(value, ctypes.CDLL) else getattr(value, "_objects", None)
        library = library.get("0") if isinstance(library, dict) else library
        if not isinstance(library, ctypes.CDLL):
            return True
        return not _SYSTEM_LIBRARIES.match(os.path.basename(library._name or ""))
    kind = type(value)
    if kind.__module__ == "builtins":  # as a capsule has, and many a class in C or Rust
        is_pythons = kind in _PYTHONS_TYPES or kind.__name__.startswith("dict_")
        return kind.__name__ == "PyCapsule" or not (is_pythons or is_iterator(value))
    return str(kind.__module__).partition(".")[0] not in sys.stdlib_module_names


class PartSummarizer(Summarizer):
    """Sums up the parts that have a pickle, and notes what the others are."""

    is_native = has_source = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            return NotImplemented if value is tuple or value is bytes else (tuple, ())
        if is_stateless(value):
            return tuple, ()
        if is_channel(value) or input_files.is_input(value):
            self.has_source = True
            return tuple, ()
        if type(value) is _HASH:
            return bytes, (value.digest(),)
        if has_partial_pickle(value):
            self.is_native = True
            return tuple, ()
        if (summed := super().reducer_override(value)) is not NotImplemented:
            return summed
        if isinstance(value, _INERT) or is_harmless(value):
            return tuple, ()
        try:
            if isinstance(value, _POINTERS):
                raise TypeError
            parts = value.__reduce_ex__(5)
        except Exception:
            if has_only_attributes(value):
                return tuple, (), vars(value)
            self.has_source |= is_iterator(value) or any(hasattr(value, k) for k in _ACCUMULATING)
            self.is_native |= _is_native(value)
            return tuple, ()
        if isinstance(parts, str):
            return tuple, ()
        # As the state of a tuple, which is never loaded: so its class needs no name.
        state = [*parts[1:3], *(list(each or ()) for each in parts[3:5])]
        return tuple, (), state


def _describe_loss(name: str, kind: type) -> str:
    return (
        f"the loop uses {name}, a {kind.__name__} that may change and cannot be pickled, so a "
        "restarted rank would lose its state: give State an object of yours whose state_dict and "
        "load_state_dict save and restore it. If it has no state that training depends on, or that "
        "object restores it, pass it to reknit.torch.stateless()"
    )


class Handle(Watched):
    """One from set-up. It has `changed` once it may have."""

    def __init__(self, name: str, value: object, known: Container[int]) -> None:
        self._name, self._value, self._known = name, value, known
        parts = PartSummarizer(value, known)
        self._initial = parts.summary()
        self.is_native = parts.is_native
        self._has_warned = False
        self.is_read = False  # the loop uses its values
        self._is_unseen = parts.is_native or parts.has_source or not self._initial
        self._cost = 0 if self._is_unseen else parts.cost

    @property
    def cost(self) -> int:
        return 0 if self.changed else self._cost

    def matters(self, labels: set[str], uses: Uses) -> bool:
        """Whether training may depend on it, given that the loop has it by one of `labels`."""
        is_idle = is_channel(self._value) and not _is_read(self._value, uses)
        self.is_read = not (is_idle or labels.isdisjoint(uses.read))
        return self.is_read or self.is_native  # which may put its results in a shared buffer

    def end_iteration(self, *, is_early: bool) -> None:
        if is_early and not self.is_costly:
            self.look()
        self.changed |= self._is_unseen
        if self.changed and is_early and self.is_read:
            raise UsageError(self.take())
        if self.changed and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{self.take()}. Until then, a fault fails the job", stacklevel=1)

    def look(self) -> None:
        if not (self.changed or self._is_unseen):
            self.changed = PartSummarizer(self._value, self._known).summary() != self._initial

    def take(self) -> Any:
        return _describe_loss(f"`{self._name}`", type(self._value))

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        reports.fail_job(saved)


def loss_of(value: object, known: Container[int], uses: Uses) -> str:
    """For one that the loop has made, and carries over. Empty if nothing depends on it."""
    if isinstance(value, io.IOBase | np.ufunc) or (is_harmless(value) and not is_channel(value)):
        return ""
    if not (Handle("", value, known).is_native or _is_read(value, uses)):
        return ""
    loss = _describe_loss("an object that it has made", type(value))
    warnings.warn(f"{loss}. Until then, a fault may fail the job", stacklevel=1)
    return loss


def is_background_work(value: object) -> bool:
    return isinstance(value, Future | threading.Thread | subprocess.Popen)


class Finished(Future[None]):
    """On a restarted rank, stands for background work that the loop only waits for."""

    returncode = 0

    def __init__(self) -> None:
        super().__init__()
        self.set_result(None)

    def is_alive(self) -> bool:
        return False

    def wait(self, timeout: float | None = None) -> int:
        return self.returncode

    join = poll = wait


class LostHandle:
    """On a restarted rank, stands for one that the loop made, until it makes another."""

    def __init__(self, loss: str) -> None:
        self._loss = loss

    def close(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._fail()

    def _fail(self, *_: object, **__: object) -> NoReturn:
        reports.fail_job(self._loss)

    __call__ = __getitem__ = __iter__ = __len__ = _fail

    def __bool__(self) -> bool:
        return True
