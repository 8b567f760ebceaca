"""A digest of a pickle that is the same for equal objects.

The bytes are not. They depend on which strings and dtypes are one object, which a load changes, and
on the order of sets and dicts.
"""

import functools
import hashlib
import io
import pickle
from collections.abc import Iterable
from typing import Any

# Beyond this many objects only the arrays are compared, as the walk would slow a checkpoint down.
_MOST_OBJECTS = 20_000


class _TooLargeError(Exception):
    pass


class _Record:
    """Stands in for any class or function, and notes what unpickling does to it."""

    def __new__(cls, *arguments: object, **keywords: object) -> Any:
        self = super().__new__(cls)
        vars(self).update(made_from=(arguments, keywords), state=None, items=[], entries=[])
        return self

    def __call__(self, *arguments: object) -> Any:
        return _Record(self, *arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        vars(self)["entries"].append((key, value))

    def extend(self, items: Iterable[object]) -> None:
        vars(self)["items"].extend(items)


@functools.cache
def _record_class(module: str, name: str) -> type:
    return type(f"{module}.{name}", (_Record,), {})


class _Reader(pickle.Unpickler):
    """Runs none of the objects' own code."""

    def find_class(self, module: str, name: str) -> Any:
        return _record_class(module, name)


class _Walk:
    def __init__(self) -> None:
        self._left = _MOST_OBJECTS
        self._path: list[int] = []

    def digest(self, value: object) -> bytes:
        self._left -= 1
        if self._left < 0:
            raise _TooLargeError
        if id(value) in self._path:
            return b"cycle %d" % self._path.index(id(value))
        self._path.append(id(value))
        summary = hashlib.blake2b(type(value).__name__.encode(), digest_size=8)
        summary.update(self._contents(value))
        self._path.pop()
        return summary.digest()

    def _contents(self, value: object) -> bytes | bytearray:
        if isinstance(value, _Record):
            return self.digest(tuple(vars(value).values()))
        if isinstance(value, list | tuple):
            return b"".join(map(self.digest, value))
        if isinstance(value, dict | set | frozenset):
            members = value.items() if isinstance(value, dict) else value
            return b"".join(sorted(map(self.digest, members)))
        if isinstance(value, bytes | bytearray):
            return value
        if isinstance(value, str):
            return value.encode(errors="surrogatepass")
        return (hex(value) if isinstance(value, int) else repr(value)).encode()


def of_pickle(stream: memoryview, buffer_digests: Iterable[int]) -> int:
    """`buffer_digests` has one for each out-of-band buffer. The result has 64 bits."""
    buffers = [digest.to_bytes(8, "little") for digest in buffer_digests]
    try:
        digest = _Walk().digest(_Reader(io.BytesIO(stream), buffers=buffers).load())
    except (_TooLargeError, RecursionError, TypeError, AttributeError, pickle.UnpicklingError):
        digest = _Walk().digest(b"".join(sorted(buffers)))
    return int.from_bytes(digest, "little")
