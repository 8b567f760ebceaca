"""Starts each call on NumPy arrays."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import SupportsIndex, TypeVar

from .arguments import Array, Blocks, block_rows, joined, plain, type_code
from .errors import UsageError
from .lazy_numpy import np
from .memory import Memory
from .session import Session, Work

T = TypeVar("T")


@dataclass(slots=True)
class Caller:
    """Among whom one call is made, and with which options."""

    session: Session
    group: int | None
    rank: int
    size: int
    name: str | None
    waits: bool

    def start(
        self,
        function: Callable[..., int],
        arguments: tuple[object, ...],
        produce: Callable[[int], T],
        *,
        view: ctypes.c_void_p | None = None,
        outputs: object = None,
        on_completion: Callable[[], None] | None = None,
    ) -> Work[T]:
        return self.session.start(
            function,
            arguments,
            produce,
            name=self.name,
            group=self.group,
            waits=self.waits,
            view=view,
            outputs=outputs,
            on_completion=on_completion,
        )

    def contributors(self, ticket: int) -> Iterable[int]:
        return range(self.size) if self.group else self.session.contributors(ticket)


def _fill(
    caller: Caller,
    function: Callable[..., int],
    array: Array,
    sources: Callable[[int], tuple[int | None, ...]],
    *codes: int,
) -> Work[Array]:
    """Overwrites `array`. Given the address of `recv`, `sources` gives the arguments before it."""
    buffer = plain(array)
    address = buffer.ctypes.data
    return caller.start(
        function,
        (*sources(address), address, buffer.size, type_code(buffer.dtype), *codes),
        lambda _: array,
        outputs=buffer,
        on_completion=None if buffer is array else lambda: np.copyto(array, buffer),
    )


def in_place(
    caller: Caller, function: Callable[..., int], array: Array, *codes: int
) -> Work[Array]:
    """`codes` are the operator, the root, or both."""
    return _fill(caller, function, array, lambda address: (address,), *codes)


def allreduce_view(caller: Caller, array: Array, op: int) -> Work[Array]:
    view = ctypes.c_void_p()
    size, dtype, shape = array.nbytes, array.dtype, array.shape

    def produce(_: int) -> Array:
        return Memory().as_bytes(view.value, size, writable=False).view(dtype).reshape(shape)

    arguments = (array.ctypes.data, None, array.size, type_code(dtype), op)
    return caller.start(caller.session.library.reknit_allreduce, arguments, produce, view=view)


def send(caller: Caller, array: Array, to: int) -> Work[None]:
    arguments = (array.ctypes.data, array.size, type_code(array.dtype), to)
    return caller.start(caller.session.library.reknit_send, arguments, lambda _: None)


def recv(caller: Caller, array: Array, source: int) -> Work[Array]:
    return _fill(caller, caller.session.library.reknit_recv, array, lambda _: (), source)


def reduce(caller: Caller, array: Array, op: int, root: int) -> Work[Array]:
    function = caller.session.library.reknit_reduce
    if root == caller.rank:
        return in_place(caller, function, array, op, root)
    sent = plain(array)
    arguments = (sent.ctypes.data, None, sent.size, type_code(sent.dtype), op, root)
    return caller.start(function, arguments, lambda _: array)


def _sizes(values: Sequence[int]) -> ctypes.Array[ctypes.c_size_t]:
    return (ctypes.c_size_t * len(values))(*values)


def reduce_scatter(
    caller: Caller, array: Array, op: int, counts: Iterable[SupportsIndex] | None
) -> Work[Array]:
    rows = block_rows(array, caller.size, "reduce_scatter", counts)
    columns = math.prod(array.shape[1:])
    block = np.empty((rows[caller.rank], *array.shape[1:]), array.dtype)
    elements = _sizes([count * columns for count in rows])
    arguments = (array.ctypes.data, block.ctypes.data, elements, type_code(array.dtype), op)
    function = caller.session.library.reknit_reduce_scatterv
    return caller.start(function, arguments, lambda _: block, outputs=block)


def scatter_into(caller: Caller, blocks: Blocks | None, root: int, out: Array) -> Work[Array]:
    function = caller.session.library.reknit_scatter
    if root != caller.rank:
        return _fill(caller, function, out, lambda _: (None,), root)
    whole, rows = joined(blocks, caller.size, "scatter")
    sizes = sorted({count * math.prod(whole.shape[1:]) for count in rows})
    if sizes != [out.size] or type_code(whole.dtype) != type_code(out.dtype):
        raise UsageError(
            f"each block of scatter must fill `out`, which has {out.size} elements of {out.dtype}, "
            f"but they have {' or '.join(map(str, sizes))} of {whole.dtype}"
        )
    return _fill(caller, function, out, lambda _: (whole.ctypes.data,), root)


class _Rows:
    """Receives rows like those of `array`, as many from each rank as it sends."""

    def __init__(self, caller: Caller, array: Array, call: str) -> None:
        self._dtype, self._shape = array.dtype, array.shape[1:]
        self.layout = (math.prod(self._shape), type_code(array.dtype))
        if 0 in self._shape:
            raise UsageError(f"in {call} only the first dimension may be 0, not in {array.shape}")
        self._address = ctypes.c_void_p()
        self._counts = (ctypes.c_size_t * caller.size)()
        self._memory = Memory(functools.partial(caller.session.library.free, self._address))
        self.pointers = (ctypes.byref(self._address), self._counts)

    def blocks(self) -> list[Array]:
        edges = [0, *itertools.accumulate(self._counts)]
        size = edges[-1] * math.prod(self._shape) * self._dtype.itemsize
        data = self._memory.as_bytes(self._address.value, size, writable=True)
        rows = data.view(self._dtype).reshape(edges[-1], *self._shape)
        return [rows[start:end] for start, end in itertools.pairwise(edges)]


def by_rank(size: int, values: Mapping[int, T]) -> list[T | None]:
    """None marks an absent rank."""
    return [values.get(rank) for rank in range(size)]


def gather(
    caller: Caller, array: Array, root: int | None, convert: Callable[[dict[int, Array]], T]
) -> Work[T]:
    """With no root, an allgather. `convert` gets the contributors' arrays, if this rank does."""
    library = caller.session.library
    rooted = () if root is None else (root,)
    arguments: tuple[object, ...]
    if array.ndim == 0:
        scalars = np.empty(caller.size, array.dtype)
        function = library.reknit_gather if rooted else library.reknit_allgather
        arguments = (scalars.ctypes.data, 1, type_code(array.dtype))
        rows = None
    else:
        rows = _Rows(caller, array, "a gather" if rooted else "an allgather")
        function = library.reknit_gatherv if rooted else library.reknit_allgatherv
        arguments = (*rows.pointers, len(array), *rows.layout)

    def produce(ticket: int) -> T:
        if root not in (None, caller.rank):
            return convert({})
        blocks = rows.blocks() if rows else [scalars[rank, ...] for rank in range(caller.size)]
        return convert({rank: blocks[rank] for rank in caller.contributors(ticket)})

    arguments = (array.ctypes.data, *arguments, *rooted)
    return caller.start(function, arguments, produce, outputs=rows or scalars)


def exchange_rows(
    caller: Caller, array: Array, counts: Sequence[int], convert: Callable[[list[Array]], T]
) -> Work[T]:
    """An alltoall, with `counts[r]` of the array's rows for rank r."""
    rows = _Rows(caller, array, "an alltoall")
    arguments = (array.ctypes.data, _sizes(counts), *rows.pointers, *rows.layout)
    function = caller.session.library.reknit_alltoallv
    return caller.start(function, arguments, lambda _: convert(rows.blocks()), outputs=rows)


def alltoall(caller: Caller, blocks: Blocks) -> Work[list[Array]]:
    return exchange_rows(caller, *joined(blocks, caller.size, "alltoall"), list)
