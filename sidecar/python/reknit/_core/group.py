"""The collectives, which the world and its groups share."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, SupportsIndex, TypeVar, cast, overload

from . import numpy_calls, objects
from .arguments import (
    Array,
    Blocks,
    check_writable,
    index_below,
    int32,
    is_on_device,
    op_code,
    plain,
)
from .device_calls import DeviceCalls, stream_handle
from .numpy_calls import Caller
from .session import Session, Work

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

T = TypeVar("T")


class Group:
    """Ranks that make the same calls in the same order. Roots, peers and lists count among them.

    With `async_op=True` a call returns a `Work` at once. Before `load_checkpoint`, a collective's
    `name` is how a restarted rank finds the result, and may be used once. A call that a signal
    handler's exception cuts short goes on as if it were asynchronous.
    """

    def __init__(self, session: Session, handle: int | None) -> None:
        """`handle` is a reknit_group, or None for the world."""
        self._session = session
        self._library = session.library
        self._handle = handle
        self._rank: int = self._library.reknit_rank(session.handle)
        self._ranks = tuple(range(session.size))
        if handle:
            ranks = (ctypes.c_int * session.size)()
            self._ranks = tuple(ranks[: self._library.reknit_group_ranks(ranks, handle)])
            self._rank = self._library.reknit_group_rank(handle)
        self._size = len(self._ranks)
        self._elastic: bool = self._library.reknit_is_elastic(session.handle)
        self._on_device = DeviceCalls(self._caller, self._size, None)

    def __repr__(self) -> str:
        return f"<reknit.Group rank={self._rank} ranks={self._ranks}>"

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' ranks in the world."""
        return self._ranks

    @overload
    def allreduce(
        self,
        array: Array,
        op: str = "sum",
        *,
        name: str | None = None,
        async_op: Literal[False] = False,
        view: bool = False,
    ) -> Array: ...
    @overload
    def allreduce(
        self,
        array: Array,
        op: str = "sum",
        *,
        name: str | None = None,
        async_op: Literal[True],
        view: bool = False,
    ) -> Work[Array]: ...
    def allreduce(
        self,
        array: Array,
        op: str = "sum",
        *,
        name: str | None = None,
        async_op: bool = False,
        view: bool = False,
    ) -> Array | Work[Array]:
        """Combines the ranks' arrays in place, and returns `array`.

        `op` is sum, avg, prod, min, max, and, or, or xor. With `view=True` it leaves `array` alone
        and returns a read-only view of the result, which is valid until the next checkpoint.
        """
        if is_on_device(array) and not view:
            return cast("Array", self._on_device.allreduce(array, op, name=name, async_op=async_op))
        caller = self._caller(name, async_op)
        if view:
            work = numpy_calls.allreduce_view(caller, plain(array), op_code(op))
        else:
            check_writable(array, "allreduce")
            work = numpy_calls.in_place(caller, self._library.reknit_allreduce, array, op_code(op))
        return work if async_op else work.wait()

    @overload
    def broadcast(
        self,
        array: Array,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: Literal[False] = False,
    ) -> Array: ...
    @overload
    def broadcast(
        self,
        array: Array,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: Literal[True],
    ) -> Work[Array]: ...
    def broadcast(
        self,
        array: Array,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: bool = False,
    ) -> Array | Work[Array]:
        """Overwrites `array` with the root's, or if it is absent the lowest contributor's."""
        if is_on_device(array):
            return cast(
                "Array", self._on_device.broadcast(array, root, name=name, async_op=async_op)
            )
        check_writable(array, "broadcast")
        root = index_below(self._size, root, "root")
        function = self._library.reknit_broadcast
        work = numpy_calls.in_place(self._caller(name, async_op), function, array, root)
        return work if async_op else work.wait()

    @overload
    def allgather(
        self, array: ArrayLike, *, name: str | None = None, async_op: Literal[False] = False
    ) -> list[Array | None]: ...
    @overload
    def allgather(
        self, array: ArrayLike, *, name: str | None = None, async_op: Literal[True]
    ) -> Work[list[Array | None]]: ...
    def allgather(
        self, array: ArrayLike, *, name: str | None = None, async_op: bool = False
    ) -> list[Array | None] | Work[list[Array | None]]:
        """Returns every rank's array, or None for an absent rank. First dimensions may differ."""
        by_rank = functools.partial(numpy_calls.by_rank, self._size)
        work = numpy_calls.gather(self._caller(name, async_op), plain(array), None, by_rank)
        return work if async_op else work.wait()

    @overload
    def barrier(self, *, name: str | None = None, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, name: str | None = None, async_op: Literal[True]) -> Work[None]: ...
    def barrier(self, *, name: str | None = None, async_op: bool = False) -> Work[None] | None:
        """Waits until every rank has called it."""
        work = self._caller(name, async_op).start(self._library.reknit_barrier, (), lambda _: None)
        return work if async_op else work.wait()

    @overload
    def send(
        self,
        array: ArrayLike,
        to: SupportsIndex,
        *,
        name: str | None = None,
        async_op: Literal[False] = False,
    ) -> None: ...
    @overload
    def send(
        self,
        array: ArrayLike,
        to: SupportsIndex,
        *,
        name: str | None = None,
        async_op: Literal[True],
    ) -> Work[None]: ...
    def send(
        self,
        array: ArrayLike,
        to: SupportsIndex,
        *,
        name: str | None = None,
        async_op: bool = False,
    ) -> Work[None] | None:
        """Completes once the sidecar has the array. It must be received before the next checkpoint.

        Two ranks' sends and recvs pair up in order, separately for each `name`.
        """
        if is_on_device(array):
            return cast("None", self._on_device.send(array, to, name=name, async_op=async_op))
        to = index_below(self._size, to, "to")
        work = numpy_calls.send(self._caller(name, async_op), plain(array), to)
        return work if async_op else work.wait()

    @overload
    def recv(
        self,
        array: Array,
        source: SupportsIndex,
        *,
        name: str | None = None,
        async_op: Literal[False] = False,
    ) -> Array: ...
    @overload
    def recv(
        self,
        array: Array,
        source: SupportsIndex,
        *,
        name: str | None = None,
        async_op: Literal[True],
    ) -> Work[Array]: ...
    def recv(
        self,
        array: Array,
        source: SupportsIndex,
        *,
        name: str | None = None,
        async_op: bool = False,
    ) -> Array | Work[Array]:
        """Overwrites `array` with the one that `source` sends, which has the same size and type."""
        if is_on_device(array):
            return cast("Array", self._on_device.recv(array, source, name=name, async_op=async_op))
        check_writable(array, "recv")
        source = index_below(self._size, source, "source")
        work = numpy_calls.recv(self._caller(name, async_op), array, source)
        return work if async_op else work.wait()

    @overload
    def reduce(
        self,
        array: Array,
        op: str = "sum",
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: Literal[False] = False,
    ) -> Array: ...
    @overload
    def reduce(
        self,
        array: Array,
        op: str = "sum",
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: Literal[True],
    ) -> Work[Array]: ...
    def reduce(
        self,
        array: Array,
        op: str = "sum",
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: bool = False,
    ) -> Array | Work[Array]:
        """An allreduce that changes only the root's `array`. Returns `array`."""
        if is_on_device(array):
            return cast(
                "Array", self._on_device.reduce(array, op, root, name=name, async_op=async_op)
            )
        root = index_below(self._size, root, "root")
        if root == self._rank:
            check_writable(array, "reduce")
        work = numpy_calls.reduce(self._caller(name, async_op), array, op_code(op), root)
        return work if async_op else work.wait()

    @overload
    def reduce_scatter(
        self,
        array: ArrayLike,
        op: str = "sum",
        counts: Iterable[SupportsIndex] | None = None,
        *,
        name: str | None = None,
        async_op: Literal[False] = False,
    ) -> Array: ...
    @overload
    def reduce_scatter(
        self,
        array: ArrayLike,
        op: str = "sum",
        counts: Iterable[SupportsIndex] | None = None,
        *,
        name: str | None = None,
        async_op: Literal[True],
    ) -> Work[Array]: ...
    def reduce_scatter(
        self,
        array: ArrayLike,
        op: str = "sum",
        counts: Iterable[SupportsIndex] | None = None,
        *,
        name: str | None = None,
        async_op: bool = False,
    ) -> Array | Work[Array]:
        """Combines the ranks' arrays, and returns this rank's block of the result.

        `counts` gives each rank's length along axis 0. By default it is as in `numpy.array_split`.
        """
        work = numpy_calls.reduce_scatter(
            self._caller(name, async_op), plain(array), op_code(op), counts
        )
        return work if async_op else work.wait()

    @overload
    def alltoall(
        self, blocks: Blocks, *, name: str | None = None, async_op: Literal[False] = False
    ) -> list[Array]: ...
    @overload
    def alltoall(
        self, blocks: Blocks, *, name: str | None = None, async_op: Literal[True]
    ) -> Work[list[Array]]: ...
    def alltoall(
        self, blocks: Blocks, *, name: str | None = None, async_op: bool = False
    ) -> list[Array] | Work[list[Array]]:
        """Sends each rank its block, and returns the block from each. First dimensions may differ.

        `blocks` is a list by rank, or one array to divide as `numpy.array_split` does.
        """
        work = numpy_calls.alltoall(self._caller(name, async_op), blocks)
        return work if async_op else work.wait()

    @overload
    def gather(
        self,
        array: ArrayLike,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: Literal[False] = False,
    ) -> list[Array] | None: ...
    @overload
    def gather(
        self,
        array: ArrayLike,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: Literal[True],
    ) -> Work[list[Array] | None]: ...
    def gather(
        self,
        array: ArrayLike,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: bool = False,
    ) -> list[Array] | Work[list[Array] | None] | None:
        """Returns every rank's array on the root, and else None. First dimensions may differ."""
        root = index_below(self._size, root, "root")
        work = numpy_calls.gather(
            self._caller(name, async_op),
            plain(array),
            root,
            lambda blocks: list(blocks.values()) or None,
        )
        return work if async_op else work.wait()

    @overload
    def scatter(
        self,
        blocks: Blocks | None,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: Literal[False] = False,
        out: Array | None = None,
    ) -> Array: ...
    @overload
    def scatter(
        self,
        blocks: Blocks | None,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: Literal[True],
        out: Array | None = None,
    ) -> Work[Array]: ...
    def scatter(
        self,
        blocks: Blocks | None,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: bool = False,
        out: Array | None = None,
    ) -> Array | Work[Array]:
        """Returns this rank's block of the root's `blocks`, which are as in `alltoall`.

        If the blocks are all alike, it is cheaper for every rank to give `out`, an array to fill.
        """
        root = index_below(self._size, root, "root")
        caller = self._caller(name, async_op)
        if out is None:
            work = objects.scatter(caller, blocks, root)
        else:
            check_writable(out, "scatter with `out`")
            work = numpy_calls.scatter_into(caller, blocks, root, out)
        return work if async_op else work.wait()

    @overload
    def broadcast_object(
        self,
        value: T,
        root: SupportsIndex = 0,
        *,
        name: str | None = None,
        async_op: Literal[False] = False,
    ) -> T: ...
    @overload
    def broadcast_object(
        self, value: T, root: SupportsIndex = 0, *, name: str | None = None, async_op: Literal[True]
    ) -> Work[T]: ...
    def broadcast_object(
        self, value: T, root: SupportsIndex = 0, *, name: str | None = None, async_op: bool = False
    ) -> T | Work[T]:
        """Returns a copy of the root's picklable `value`.

        In an elastic job every rank's is sent, as the lowest contributor replaces an absent root.
        """
        root = index_below(self._size, root, "root")
        sent = value if root == self._rank or self._elastic else None
        work: Work[T] = objects.broadcast(self._caller(name, async_op), sent, root)
        return work if async_op else work.wait()

    @overload
    def allgather_object(
        self, value: T, *, name: str | None = None, async_op: Literal[False] = False
    ) -> list[T | None]: ...
    @overload
    def allgather_object(
        self, value: T, *, name: str | None = None, async_op: Literal[True]
    ) -> Work[list[T | None]]: ...
    def allgather_object(
        self, value: T, *, name: str | None = None, async_op: bool = False
    ) -> list[T | None] | Work[list[T | None]]:
        """Returns a copy of every rank's picklable `value`, or None for an absent rank."""
        work = objects.allgather(self._caller(name, async_op), value)
        return work if async_op else work.wait()

    def split(
        self, color: SupportsIndex | None, key: SupportsIndex = 0, *, name: str | None = None
    ) -> Group | None:
        """Returns the group of the ranks that give this `color`, ordered by `key` and then by rank.

        A color that is None or negative gives None. It is a collective, and belongs in set-up.
        """
        handle = ctypes.c_void_p()
        arguments = (
            -1 if color is None else int32(color, "color"),
            int32(key, "key"),
            ctypes.byref(handle),
        )
        caller = self._caller(name, async_op=False)
        caller.start(self._library.reknit_split, arguments, lambda _: None).wait()
        return Group(self._session, handle.value) if handle else None

    def on_stream(self, stream: object) -> DeviceCalls:
        """The calls for arrays in a GPU's memory, ordered behind this CUDA stream's work."""
        return DeviceCalls(self._caller, self._size, stream_handle(stream))

    def _caller(self, name: str | None, async_op: bool) -> Caller:
        return Caller(self._session, self._handle, self._rank, self._size, name, not async_op)
