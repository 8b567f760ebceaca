"""Packs what each rank has into one array that is equal on all, so that any rank can lend it."""

import os
import pickle
import tempfile
from typing import Any

import numpy as np

from ..._core import pickling
from ..._core.arguments import Array
from ..._core.lending import Region
from ..._core.world import World

_SMALL = 1 << 10
_DIFFERS = "a restarted rank has ended a training in another state"


def allocate(size: int) -> Array:
    """In a file, as it is as large as a model and its optimizer, and seldom read."""
    with tempfile.TemporaryFile() as file:
        os.posix_fallocate(file.fileno(), 0, size)
        return np.asarray(np.memmap(file, np.uint8, "r+", shape=size))


def pack(world: World, value: object) -> Array:
    """A collective. An array that all ranks have is in the record once, and is not sent."""
    arrays: list[Array] = []

    def set_aside(buffer: pickle.PickleBuffer) -> bool:
        array = np.frombuffer(buffer.raw(), np.uint8)
        if len(array) > _SMALL:
            arrays.append(array)
        return len(array) <= _SMALL

    pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=set_aside)
    regions = [
        Region(str(n), each.ctypes.data, each.size, 0, each) for n, each in enumerate(arrays)
    ]
    digests = [*world._lending.digests(regions).values()]
    ranks: list[Any] = world.allgather_object((pickled, digests))
    common = set.intersection(*(set(each[1]) for each in ranks))
    by_digest = dict(zip(digests, arrays, strict=True))
    if not common <= by_digest.keys():
        world._lending.roll_back(_DIFFERS)
    pool = {digest: by_digest[digest] for digest in common}
    # A restarted rank gets the results of before, and its own arrays may differ from those.
    for sent in world.allgather_object({k: v for k, v in by_digest.items() if k not in common}):
        pool |= sent or {}
    if not all(digest in pool for each in ranks for digest in each[1]):
        world._lending.roll_back(_DIFFERS)
    order = sorted(pool)
    index = pickle.dumps((ranks, order))
    # A read-only buffer has another pickle.
    buffers = [pickle.PickleBuffer(np.require(pool[digest], requirements="W")) for digest in order]
    return pickling.pack((index, buffers), allocate)


def unpack(record: Array, rank: int) -> Any:
    index, arrays = pickling.unpack(record)
    ranks, order = pickle.loads(index)
    pool = dict(zip(order, arrays, strict=True))
    pickled, digests = ranks[rank]
    return pickle.loads(pickled, buffers=[pool[digest] for digest in digests])
