"""Pickles of a data set's values that are equal if the values are."""

import collections
import io
import pickle
import zlib
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..._core.pickling import Unpickler

ARRAYS = (np.ndarray, Tensor)
COLLECTIONS = (list, tuple, dict, set, collections.deque)

_CONSTRUCTORS = (type, FunctionType, BuiltinFunctionType)
_PARTS_OF_DATA = (*ARRAYS, *COLLECTIONS, *_CONSTRUCTORS, np.generic, np.dtype, torch.dtype)


def pickled(value: Any, most: int | None = None, names: Mapping[int, str] = {}) -> bytes | None:
    """None if it has no pickle, or one of over `most` bytes. `names` stand for their objects."""
    return _pickled_by(_Pickler, value, most, names)


def pickled_data(value: Any, most: int) -> bytes | None:
    """None also if it holds objects, which others may refer to."""
    return _pickled_by(_DataPickler, value, most, {})


def _pickled_by(kind: Any, value: Any, most: int | None, names: Mapping[int, str]) -> bytes | None:
    stream = _Bounded(most)
    try:
        kind(stream, names, most).dump(value)
    except Exception:
        return None
    return stream.getvalue()


def unpickled(stored: bytes, known: Mapping[str, object] = {}) -> Any:
    return _Unpickler(stored, known).load()


def checksum_of(value: Any, names: Mapping[int, str] = {}) -> int | None:
    """Of all of it, with no copy. None if it has no pickle, or holds itself."""
    pickler = _Pickler(summed := _Summed(), names, None)
    pickler.fast = True  # or it would depend on which of its equal parts are the same object
    try:
        # The order of a set of strings differs from one process to the next.
        pickler.dump(sorted(value, key=repr) if isinstance(value, set) else value)
    except Exception:
        return None
    return summed.checksum


def bytes_of(tensor: Tensor) -> Any:
    flat = tensor.detach().cpu().reshape(-1)
    flat = flat if flat.stride(0) == 1 else flat.new_empty(len(flat)).copy_(flat)
    return flat.view(torch.uint8).numpy()


def _tensor_from(data: Any, dtype: torch.dtype, shape: tuple[int, ...], device: str) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    bytes_of(tensor)[:] = data
    return tensor.to(device)


def _named(name: str) -> Any:
    """Stands in a pickle for an object that `_Unpickler` is given."""
    raise NotImplementedError


class _Bounded(io.BytesIO):
    def __init__(self, most: int | None) -> None:
        self._most = most

    def write(self, data: Any) -> int:
        if self._most and self.tell() + memoryview(data).nbytes > self._most:
            raise pickle.PicklingError
        return super().write(data)


class _Summed:
    checksum = 0

    def write(self, data: Any) -> None:
        raw = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.checksum = zlib.crc32(raw, self.checksum)


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, names: Mapping[int, str], most: int | None) -> None:
        super().__init__(file, protocol=5)
        self._names, self._most = names, most

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._names and not isinstance(value, type):
            return _named, (self._names[id(value)],)
        if isinstance(value, nn.Parameter | Optimizer | DataLoader):
            raise pickle.PicklingError
        if isinstance(value, torch.Generator):
            state, setter = value.get_state(), torch.Generator.set_state
            return torch.Generator, (str(value.device),), state, None, None, setter
        if not isinstance(value, ARRAYS):
            return NotImplemented
        if self._most and (value.nbytes > self._most or isinstance(value, np.memmap)):
            raise pickle.PicklingError
        if isinstance(value, Tensor):  # whose own pickle has all of its storage, and its address
            return _tensor_from, (bytes_of(value), value.dtype, (*value.shape,), value.device.type)
        if isinstance(value, np.memmap):  # in a checksum, which must not read a whole file
            return tuple, ([value.shape, value.offset],)
        return NotImplemented


class _DataPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, _PARTS_OF_DATA):
            raise pickle.PicklingError
        return super().reducer_override(value)


class _Unpickler(Unpickler):
    def __init__(self, stored: bytes, known: Mapping[str, object]) -> None:
        super().__init__(io.BytesIO(stored))
        self._known = known

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _named.__name__):
            return self._known.__getitem__
        return super().find_class(module, name)
