"""Objects as bytes, with each contiguous array copied once in each direction.

The format is little-endian uint64s, and then the pieces with no gaps: the format's version, a tag
for the caller, the number of pieces, and the length of each. The first piece is a pickle, and the
others are its out-of-band buffers.
"""

from __future__ import annotations

import io
import itertools
import pickle
import struct
from collections.abc import Callable
from typing import Any

from .arguments import Array
from .errors import Error
from .lazy_numpy import np

_VERSION = 1
_PROTOCOL = 5
_HEADING = struct.Struct("<3Q")

# Stored checkpoints name classes by the modules that had them then.
_MOVED_MODULES = {
    "reknit._errors": "reknit._core.errors",
    "reknit._lightgbm_shortcut": "reknit.lightgbm.restore",
    "reknit._world": "reknit._core.world",
}
_RENAMED_CLASSES = {("reknit._lightgbm_shortcut", "Landmark"): "RestorePoint"}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        name = _RENAMED_CLASSES.get((module, name), name)
        return super().find_class(_MOVED_MODULES.get(module, module), name)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """A read-only array, such as a view of a result, would otherwise load as read-only.

        A strided one would be pickled in another way than the equal array that a load gives.
        """
        if type(value) is np.ndarray and not (value.flags.writeable and value.flags.forc):
            return value.copy(order="A").__reduce_ex__(_PROTOCOL)
        return NotImplemented


def pieces_of(value: object) -> list[memoryview]:
    """Copies no contiguous array."""
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(stream, _PROTOCOL, buffer_callback=buffers.append).dump(value)
    return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]


def pack(value: object, allocate: Callable[[int], Array], tag: int = 0) -> Array:
    return join(pieces_of(value), allocate, tag)


def join(pieces: list[memoryview], allocate: Callable[[int], Array], tag: int = 0) -> Array:
    lengths = struct.pack(f"<{len(pieces)}Q", *map(len, pieces))
    pieces = [memoryview(_HEADING.pack(_VERSION, tag, len(pieces)) + lengths), *pieces]
    packed = allocate(sum(map(len, pieces)))
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces], out=packed)


def tag_of(packed: Array) -> int | None:
    """None for bytes that `pack` did not make."""
    if len(packed) < _HEADING.size:
        return None
    version, tag, _ = _HEADING.unpack_from(packed.data)
    return int(tag) if version == _VERSION else None


def unpack(packed: Array) -> Any:
    if tag_of(packed) is None:
        raise Error("this object was not written by this version of the reknit package")
    data = packed.data
    _, _, count = _HEADING.unpack_from(data)
    lengths = struct.unpack_from(f"<{count}Q", data, _HEADING.size)
    edges = itertools.accumulate(lengths, initial=_HEADING.size + 8 * count)
    stream, *buffers = (data[start:end] for start, end in itertools.pairwise(edges))
    return Unpickler(io.BytesIO(stream), buffers=map(bytearray, buffers)).load()
