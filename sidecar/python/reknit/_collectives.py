"""Starts each collective on NumPy arrays or on objects."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from . import _pickling
from ._arguments import Array, plain, type_code
from ._errors import MismatchError, UsageError
from ._memory import Memory
from ._session import Session, Work

T = TypeVar("T")

# An object's tag is ALL_RANKS in allgather_object, and 1 + the root in broadcast_object.
ALL_RANKS = 0


def in_place(
    session: Session, function: Callable[..., int], array: Array, code: int, name: str | None
) -> Work[Array]:
    """An allreduce or a broadcast, whose `code` is the operator or the root."""
    buffer = plain(array)
    address = buffer.ctypes.data
    return session.start(
        function,
        (address, address, buffer.size, type_code(buffer.dtype), code),
        lambda _: array,
        name=name,
        outputs=buffer,
        on_completion=None if buffer is array else lambda: np.copyto(array, buffer),
    )


def allreduce_view(session: Session, send: Array, op: int, name: str | None) -> Work[Array]:
    view = ctypes.c_void_p()
    size, dtype, shape = send.nbytes, send.dtype, send.shape

    def produce(_: int) -> Array:
        return Memory().as_bytes(view.value, size, writable=False).view(dtype).reshape(shape)

    arguments = (send.ctypes.data, None, send.size, type_code(dtype), op)
    return session.start(session.library.reknit_allreduce, arguments, produce, name=name, view=view)


def by_rank(size: int, values: Mapping[int, T]) -> list[T | None]:
    """None marks an absent rank."""
    return [values.get(rank) for rank in range(size)]


def allgather_scalar(session: Session, send: Array, name: str | None) -> Work[list[Array | None]]:
    recv = np.empty(session.size, send.dtype)

    def produce(ticket: int) -> list[Array | None]:
        return by_rank(len(recv), {rank: recv[rank, ...] for rank in session.contributors(ticket)})

    return session.start(
        session.library.reknit_allgather,
        (send.ctypes.data, recv.ctypes.data, 1, type_code(send.dtype)),
        produce,
        name=name,
        outputs=recv,
    )


def allgather_rows(
    session: Session, send: Array, name: str | None, convert: Callable[[dict[int, Array]], T]
) -> Work[T]:
    """`convert` gets each contributor's rows."""
    dtype, row_shape = send.dtype, send.shape[1:]
    code, columns = type_code(dtype), math.prod(row_shape)
    if columns == 0:
        raise UsageError(f"in an allgather only the first dimension may be 0, not in {send.shape}")
    address = ctypes.c_void_p()
    rows = (ctypes.c_size_t * session.size)()
    memory = Memory(functools.partial(session.library.free, address))

    def produce(ticket: int) -> T:
        edges = [0, *itertools.accumulate(rows)]
        data = memory.as_bytes(address.value, edges[-1] * columns * dtype.itemsize, writable=True)
        gathered = data.view(dtype).reshape(edges[-1], *row_shape)
        ranks = session.contributors(ticket)
        return convert({rank: gathered[edges[rank] : edges[rank + 1]] for rank in ranks})

    arguments = (send.ctypes.data, ctypes.byref(address), rows, len(send), columns, code)
    function = session.library.reknit_allgatherv
    return session.start(function, arguments, produce, name=name, outputs=memory)


def _describe_tag(tag: int | None) -> str:
    if tag is None:
        return "allgather(uint8[*, 1])"
    return "allgather_object()" if tag == ALL_RANKS else f"broadcast_object(root={tag - 1})"


def exchange_objects(session: Session, value: object, tag: int, name: str | None) -> Work[Any]:
    """Both calls on objects are one allgather of bytes. The tags show whether the ranks agree."""

    def unpack(blocks: dict[int, Array]) -> Any:
        tags = {rank: _pickling.tag_of(block) for rank, block in blocks.items()}
        lowest = min(tags)
        for rank, other in tags.items():
            if other != tags[lowest]:
                raise MismatchError(
                    f"calls disagree: rank {lowest} called {_describe_tag(tags[lowest])}, "
                    f"but rank {rank} called {_describe_tag(other)}"
                )
        if tag == ALL_RANKS:
            return by_rank(session.size, {rank: _pickling.unpack(blocks[rank]) for rank in blocks})
        return _pickling.unpack(blocks.get(tag - 1, blocks[lowest]))

    packed = _pickling.pack(value, session.allocate, tag)
    return allgather_rows(session, packed, name, unpack)
