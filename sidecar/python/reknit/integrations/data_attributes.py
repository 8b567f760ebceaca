"""Keeps what changes in a data set or collator, such as a curriculum's level or a list of indices.

It is taken for each batch, so the data itself must cost next to nothing.
"""

import collections
import io
import pickle
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._launch import reports
from ..torch.data.stream import sample_of
from ..torch.state.variables.fingerprints import fingerprint
from ..torch.state.variables.library_attributes import set_by_loading
from .attributes import GENERATORS

_PLAIN = (int, float, str, np.number, type(None))
_ARRAYS = (np.ndarray, Tensor)
_COLLECTIONS = (list, tuple, dict, set, collections.deque)
_PARTS = (*_COLLECTIONS, np.generic, np.dtype, type, type(len))
_SAMPLED = 8
_MOST_BYTES = 1 << 20
_SMALL_BYTES = 1 << 14  # a larger collection is pickled again only if a sample of it has changed


class _Copy(NamedTuple):
    """Of a collection or an array."""

    pickled: bytes
    is_first_object: bool  # so that it is restored in place, as others may refer to it


_KEPT = (*_PLAIN, _Copy)


class _NotKept(NamedTuple):
    is_data: bool  # a collection or an array
    checksum: int | None = None  # of a sample, once it has changed


class DataAttributes:
    def __init__(self, holder: object) -> None:
        self._holder = holder
        kind: type = type(holder)
        self._loaded = set_by_loading(kind)
        self._known: dict[str, tuple[object, Any]] = {}  # a sample, and what was taken then
        self._objects = dict(vars(holder))
        self._has_begun = False  # constant data gets no checksum
        self._first = self._read()
        self._has_begun = True
        self._first_samples = {key: each[0] for key, each in self._known.items()}
        self._objects = {
            k: v for k, v in self._objects.items() if isinstance(self._first.get(k), _Copy)
        }

    def take(self) -> tuple[dict[str, Any], list[str]]:
        """What has changed, and the names of what to leave alone. What loading sets is kept only
        as a whole, as one attribute may describe another, such as an open file or a cache.
        """
        now = self._read()
        changed = {key: value for key, value in now.items() if self._has_changed(key, value)}
        left = sorted(self._loaded & now.keys())
        if not any(isinstance(changed.get(key), _NotKept) for key in left):
            is_partial = any(self._is_sampled(key, now[key]) for key in left)
            left = [key for key in left if is_partial and not isinstance(now[key], _PLAIN)]
        return {key: value for key, value in changed.items() if key not in left}, left

    def put(self, taken: tuple[dict[str, Any], list[str]]) -> None:
        changed, now = taken[0], self._read()
        left = {*taken[1], *self.take()[1]}
        for key, value in (self._first | changed).items():
            # An object that is not kept could not be put back afterwards.
            is_lasting = key in vars(self._holder) and not isinstance(now.get(key, ()), _KEPT)
            if (
                key in left
                or _equal(value, now.get(key, ()))
                or (is_lasting and key not in changed)
            ):
                continue
            if isinstance(value, _Copy):
                self._restore(key, value)
            elif not isinstance(value, _NotKept):
                vars(self._holder)[key] = value
            elif value.checksum not in (None, _checksum(vars(self._holder).get(key))):
                reports.fail_job(
                    f"a restarted rank would lack the changes to {type(self._holder).__name__}."
                    f"{key}, which is over {_MOST_BYTES >> 20} MiB or holds other objects than "
                    "numbers, text and arrays: derive it from a number, such as the epoch"
                )

    def _has_changed(self, key: str, value: Any) -> bool:
        if isinstance(value, _NotKept):
            return self._known[key][0] != self._first_samples.get(key)
        return not _equal(value, self._first.get(key, ()))

    def _is_sampled(self, key: str, taken: Any) -> bool:
        """Whether a change to it is found by a sample."""
        if isinstance(taken, _Copy):
            is_array = isinstance(vars(self._holder)[key], _ARRAYS)
            return len(taken.pickled) > _SMALL_BYTES and not is_array
        return isinstance(taken, _NotKept) and taken.is_data

    def _read(self) -> dict[str, Any]:
        return {
            key: value if isinstance(value, _PLAIN) else self._copy(key, value)
            for key, value in vars(self._holder).items()
            if not isinstance(value, GENERATORS)
        }

    def _copy(self, key: str, value: Any) -> Any:
        is_data = isinstance(value, _ARRAYS + _COLLECTIONS)
        sample = id(value), _sample(value) if is_data else None
        before, taken = self._known.get(key, (None, None))
        if sample == before and self._is_sampled(key, taken):
            return taken
        is_full_cache = key in self._loaded and taken == _NotKept(is_data=True)
        if is_data and not is_full_cache and (pickled := _pickled(value)):
            taken = _Copy(pickled, value is self._objects.get(key))
        else:
            is_compared = is_data and key not in self._loaded and self._has_begun
            taken = _NotKept(is_data, _checksum(value) if is_compared else None)
        self._known[key] = sample, taken
        return taken

    def _restore(self, key: str, copy: _Copy) -> None:
        value, first = pickle.loads(copy.pickled), self._objects.get(key)
        if copy.is_first_object and type(first) is type(value):
            value = _filled(first, value)
        vars(self._holder)[key] = value
        self._known.pop(key, None)


def _sample(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.flat[:: value.size // _SAMPLED + 1].tobytes()
    return fingerprint(value, depth=1)


def _checksum(value: Any) -> int | None:
    """Of a sample. A dict or a set that is not kept is most often a cache, so it has none."""
    if not isinstance(value, (list, tuple, *_ARRAYS)):
        return None
    size = tuple(value.shape) if isinstance(value, _ARRAYS) else len(value)
    try:
        return zlib.crc32(repr((size, sample_of(value))).encode())
    except RuntimeError:  # as for a list that holds itself
        return None


def _equal(a: object, b: object) -> bool:
    return type(a) is type(b) and a == b


def _filled(target: Any, value: Any) -> Any:
    if isinstance(value, _ARRAYS):
        if (target.shape, target.dtype) != (value.shape, value.dtype):
            return value
        if not np.array_equal(target, value):  # it may be read-only
            target[...] = value
    elif isinstance(value, tuple):
        return target if _pickled(target) == _pickled(value) else value
    else:
        target.clear()
        (target.update if isinstance(target, dict | set) else target.extend)(value)
    return target


def _pickled(value: Any) -> bytes | None:
    """None if it is large, or holds more than data."""
    stream = _Bounded()
    try:
        _Pickler(stream, protocol=4).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
        return None
    return stream.getvalue()


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > _MOST_BYTES:
            raise pickle.PicklingError
        return super().write(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor:  # whose own pickle has all of its storage, and its address
            return torch.from_numpy, (value.numpy(),)
        is_small_array = type(value) is np.ndarray and value.nbytes <= _MOST_BYTES
        if is_small_array or isinstance(value, _PARTS):
            return NotImplemented
        raise pickle.PicklingError
