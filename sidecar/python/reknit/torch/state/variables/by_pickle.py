"""The last resort, for what has no `state_dict` and is more than plain data: its pickle."""

import array
import io
import math
import pickle
import warnings
import zlib
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...._core.errors import UsageError
from ...._launch import reports
from ...data.carried import pickled
from ..adapters import GENERATORS
from .fingerprints import bytes_in, cost_of, digest_of, digests_of, lies_in_file
from .watched import Watched

IN_MEMORY = (io.StringIO, io.BytesIO)

_PICKLE_SLOWDOWN = 16  # against a hash of as many bytes


class _Summary(NamedTuple):
    checksum: int
    size: int


class Summarizer(pickle.Pickler):
    """It is its own file, so that no copy of the data is made. Others watch what is `known`."""

    def __init__(self, root: object, known: Container[int], most: float = math.inf) -> None:
        """It stops after `most` bytes."""
        self._root, self._known, self._most = root, known, most
        self._checksum = self._size = self.cost = 0
        super().__init__(self, 5, buffer_callback=self._add_buffer)

    def summary(self) -> _Summary | None:
        """None if it has no pickle."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.dump(self._root)
        except Exception:
            if self._size <= self._most:
                return None
        return _Summary(self._checksum, self._size)

    def write(self, data: Any) -> None:
        size = memoryview(data).nbytes
        self._checksum = zlib.crc32(data, self._checksum)
        self._size += size
        self.cost += size * _PICKLE_SLOWDOWN
        if self._size > self._most:
            raise pickle.PicklingError

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        data = np.frombuffer(buffer.raw(), np.uint8)
        self._checksum = zlib.crc32(str(digest_of(data)).encode(), self._checksum)
        self._size += data.nbytes
        self.cost += cost_of(data)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            return NotImplemented
        if value is not self._root and (id(value) in self._known or isinstance(value, np.memmap)):
            return tuple, ()
        if isinstance(value, GENERATORS):
            return bytes, (pickled(value),)
        if isinstance(value, Tensor):  # whose own pickle holds its address
            digests = [] if lies_in_file(value) else digests_of([value])
            self._size += bytes_in(value)
            self.cost += cost_of(value) if digests else 0
            return tuple, (digests,)
        if has_partial_pickle(value):
            raise pickle.PicklingError
        return NotImplemented


def has_partial_pickle(value: object) -> bool:
    """That of Gym's simulators has only the arguments of their constructors."""
    return "_ezpickle_args" in getattr(value, "__dict__", ())


def _summary_of(value: object, known: Container[int]) -> _Summary | None:
    return Summarizer(value, known).summary()


class Opaque(Watched):
    """A library's object, such as a pandas frame. It is restored in place, as others hold it."""

    def __init__(self, name: str, value: Any, known: Container[int]) -> None:
        self._name, self._value, self._known = name, value, known
        self._cost = 0
        self.initial = self._summary()
        self._made_by = self._constructor() if self.initial else None
        self._loss = ""  # why it cannot be restored, once it has changed

    @property
    def cost(self) -> int:
        return 0 if self.changed else self._cost

    def _compared(self) -> object:
        return self._value.getvalue() if _is_open_buffer(self._value) else self._value

    def _summary(self) -> _Summary | None:
        summarizer = Summarizer(self._compared(), self._known)
        summary, self._cost = summarizer.summary(), summarizer.cost
        return summary

    def _constructor(self) -> object:
        """All of its pickle but the state, which is the only part that can be set again."""
        if isinstance(self._value, (bytearray, array.array, *IN_MEMORY)):
            return None
        try:
            parts = self._value.__reduce_ex__(5)
        except Exception:  # its pickle is made by `copyreg`
            return self._summary()
        return _summary_of((parts[:2], [list(each or ()) for each in parts[3:5]]), self._known)

    def look(self) -> None:
        if not self.changed:
            now = self._summary()
            # One that tells the time has another pickle each time.
            self.changed = now not in (None, self.initial) and now == self._summary()
        if self.changed and not self._loss and self._constructor() != self._made_by:
            self._loss = self._describe_loss()
            warnings.warn(f"{self._loss}. Until then, a fault fails the job", stacklevel=1)

    def end_iteration(self, *, is_early: bool) -> None:
        if is_early and not self.is_costly:
            self.look()
        if is_early and self._loss:
            raise UsageError(self._loss)

    def _describe_loss(self) -> str:
        return (
            f"the loop changes `{self._name}`, a {type(self._value).__name__} that cannot be "
            "restored in place, and a restarted rank would lose that: make it an attribute of State"
        )

    def take(self) -> Any:
        value = self._value
        if self._loss or (isinstance(value, IN_MEMORY) and value.closed):
            return self._loss, None
        if isinstance(value, bytearray | array.array):
            return "", bytes(value)
        return "", (*value.__reduce_ex__(5), None)[2]

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        (loss, state), value = saved, self._value
        if loss:
            reports.fail_job(loss)
        self.changed = True
        if state is None:
            return
        if isinstance(value, bytearray):
            value[:] = state
        elif isinstance(value, array.array):
            value[:] = array.array(value.typecode, state)
        elif hasattr(value, "__setstate__"):
            before = _summary_of([self.take()[1]], self._known)
            wanted = _summary_of([state], self._known)
            value.__setstate__(state)
            # pybind11 ignores the call on an object that exists already.
            if wanted != before == _summary_of([self.take()[1]], self._known) and not hasattr(
                value, "__dict__"
            ):
                reports.fail_job(self._describe_loss())
        else:
            for part in state if isinstance(state, tuple) else [state]:  # the second has slots
                for key, each in (part or {}).items():
                    object.__setattr__(value, key, settle(each, getattr(value, key, None)))


def _is_open_buffer(value: object) -> bool:
    return isinstance(value, IN_MEMORY) and not value.closed
