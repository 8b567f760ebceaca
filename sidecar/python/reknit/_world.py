"""The Python API."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal, SupportsIndex, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _collectives, _errors, _pickling
from ._arguments import Array, check_writable, describe, index_below, op_code, plain, type_code
from ._library import State, c_string
from ._memory import Memory
from ._session import Session, Work

T = TypeVar("T")

_current: "World | None" = None


@dataclass(frozen=True)
class Checkpoint:
    """What `World.load_checkpoint` returns. On a fresh start: step 0, and None for both parts."""

    step: int
    shared: Any
    local: Any


def init(*, must_match: Mapping[str, object] | None = None) -> "World":
    """Joins the job, and waits until this worker has a rank.

    All workers must have the same `must_match`, compared as text, and the same versions of Reknit
    and NumPy. If the job finishes without needing this worker, it raises SystemExit(0).
    """
    global _current
    _errors.exit_70_on_uncaught_failures()
    if not isinstance(must_match, Mapping | None):
        raise _errors.UsageError(f"must_match must be a dict, not a {type(must_match).__name__}")
    pairs = {
        c_string(key, "a must_match key"): c_string(describe(value), "a must_match value")
        for key, value in {"numpy": np.__version__, **(must_match or {})}.items()
    }
    with _errors.signals_cannot_exit_0():
        world = World(Session(pairs))
    os.environ["RANK"] = str(world.rank)
    _current = world
    return world


def current_world() -> "World":
    if _current is None:
        raise _errors.UsageError("call reknit.init first")
    return _current


class World:
    """This process's place in the job. Every rank makes the same calls in the same order.

    With `async_op=True` a collective returns a `Work` at once. Before `load_checkpoint`, its `name`
    is how a restarted rank finds the result, and may be used once. A call that a signal handler's
    exception cuts short goes on as if it were asynchronous.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._library = session.library
        self._rank: int = self._library.reknit_rank(session.handle)
        self._size: int = session.size
        self._elastic: bool = self._library.reknit_is_elastic(session.handle)
        self._process = os.getpid()
        self._loading: Work[Checkpoint] | None = None
        self._finalizing: Work[None] | None = None

    def __repr__(self) -> str:
        return f"<reknit.World rank={self._rank} size={self._size}>"

    def __enter__(self) -> "World":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        """Finalizes on a clean end. The job takes any other end for a crash."""
        if os.getpid() != self._process:
            return
        exits_0 = isinstance(error, SystemExit) and error.code in (0, None)
        try:
            if exits_0 and _errors.raised_by_signal_handler(trace):
                raise _errors.restart(_errors.ENDED_BY_SIGNAL)
            if error is None or (exits_0 and not self._session.has_pending_calls):
                self.finalize()
        finally:
            self._library.reknit_abort(self._session.handle)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def local_rank(self) -> int:
        """The rank within this pod, which has one trainer."""
        return 0

    @property
    def active(self) -> tuple[int, ...]:
        """The ranks that went on from the last checkpoint. In set-up, the contributors."""
        return self._session.active()

    @property
    def contributors(self) -> tuple[int, ...]:
        """The ranks in the latest call that was waited for. After a checkpoint, the active ones."""
        return self._session.contributors()

    @property
    def is_chief(self) -> bool:
        """True on the lowest active rank."""
        return bool(self._library.reknit_is_chief(self._session.handle))

    @property
    def _waited(self) -> int:
        """Grows when a later call is waited for."""
        return self._session.waited

    @property
    def replaying(self) -> bool:
        """True while calls are answered from the journal. It differs between ranks."""
        return bool(self._library.reknit_replaying(self._session.handle))

    @property
    def checkpoint_due(self) -> bool:
        """True when it is time for a checkpoint. Ranks that wait alike see the same value."""
        return bool(self._library.reknit_checkpoint_due(self._session.handle))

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
        if view:
            work = _collectives.allreduce_view(self._session, plain(array), op_code(op), name)
        else:
            check_writable(array, "allreduce")
            function = self._library.reknit_allreduce
            work = _collectives.in_place(self._session, function, array, op_code(op), name)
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
        check_writable(array, "broadcast")
        root = index_below(self._size, root, "root")
        function = self._library.reknit_broadcast
        work = _collectives.in_place(self._session, function, array, root, name)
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
        send = plain(array)
        if send.ndim == 0:
            work = _collectives.allgather_scalar(self._session, send, name)
        else:
            by_rank = functools.partial(_collectives.by_rank, self._size)
            work = _collectives.allgather_rows(self._session, send, name, by_rank)
        return work if async_op else work.wait()

    @overload
    def barrier(self, *, name: str | None = None, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, name: str | None = None, async_op: Literal[True]) -> Work[None]: ...
    def barrier(self, *, name: str | None = None, async_op: bool = False) -> Work[None] | None:
        """Waits until every rank has called it."""
        work = self._session.start(self._library.reknit_barrier, (), lambda _: None, name=name)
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
        work: Work[T] = _collectives.exchange_objects(self._session, sent, 1 + root, name)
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
        work: Work[list[T | None]] = _collectives.exchange_objects(
            self._session, value, _collectives.ALL_RANKS, name
        )
        return work if async_op else work.wait()

    def empty(
        self, shape: SupportsIndex | Sequence[SupportsIndex], dtype: DTypeLike = float
    ) -> Array:
        """An uninitialized array in shared memory, which saves a collective the copy in."""
        dtype = np.dtype(dtype)
        type_code(dtype)
        lengths = shape if isinstance(shape, Sequence) else (shape,)
        checked = [index_below(sys.maxsize, length, "a dimension") for length in lengths]
        size = index_below(sys.maxsize, math.prod(checked) * dtype.itemsize, "the size in bytes")
        return self._session.allocate(size).view(dtype).reshape(checked)

    def load_checkpoint(self) -> Checkpoint:
        """Ends set-up, and returns the newest checkpoint, with writable copies of its arrays."""
        if self._loading is None:  # or else an exception cut the wait short
            state = State(ctypes.sizeof(State))
            self._loading = self._session.start(
                self._library.reknit_load_checkpoint,
                (ctypes.byref(state),),
                lambda _: Checkpoint(
                    state.step,
                    _load_part(state.shared, state.shared_size),
                    _load_part(state.local, state.local_size),
                ),
            )
        saved = self._loading.wait()
        self._loading = None
        return saved

    def checkpoint(self, step: SupportsIndex, shared: object = None, local: object = None) -> None:
        """Completes earlier calls, and keeps two picklable objects in the sidecars' memory.

        `step` is where to go on. It and `shared` are the same on every rank, unlike `local`.
        """
        state = State(ctypes.sizeof(State), index_below(2**64, step, "step"))
        self._session.drain()  # their results may be part of the state
        self._loading = None  # its parts are about to go
        if shared is not None:
            shared_part = _pickling.pack(shared, self._session.allocate)
            state.shared, state.shared_size = shared_part.ctypes.data, shared_part.size
        if local is not None:
            local_part = _pickling.pack(local, self._session.allocate)
            state.local, state.local_size = local_part.ctypes.data, local_part.size
        function = self._library.reknit_checkpoint
        self._session.start(function, (ctypes.byref(state),), lambda _: None).wait()

    def finalize(self) -> None:
        """Waits for every rank, and ends the job as a success. Save outputs before it."""
        with _errors.signals_cannot_exit_0():
            if self._finalizing is None:
                function = self._library.reknit_finalize
                self._finalizing = self._session.start(function, (), lambda _: None)
            self._finalizing.wait()


def _load_part(address: int | None, size: int) -> Any:
    return _pickling.unpack(Memory().as_bytes(address, size, writable=False)) if size else None
