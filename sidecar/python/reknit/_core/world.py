"""Joining the job, and what only the world as a whole can do."""

from __future__ import annotations

import ctypes
import math
import os
import socket
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

from . import digest, errors, pickling
from .arguments import Array, describe, index_below, indices_below, type_code
from .group import Group
from .lazy_numpy import np
from .lending import FROZEN, LAST_BOUNDARY, PREVIOUS, Lending, Region
from .library import State, c_string
from .memory import Memory
from .session import Session, Work

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_ANY_SIZE = 4  # a load's flag
_FINAL_STATE = 16  # a checkpoint's

_current: World | None = None
# The must_match of a join that was made on the script's behalf, until an `init` takes it over.
_joined_early: dict[bytes, bytes] | None = None


@dataclass(frozen=True)
class Checkpoint:
    """What `World.load_checkpoint` returns. On a fresh start: step 0, and None for both parts."""

    step: int
    shared: Any
    local: Any
    inherited_size: int = 0  # of the earlier job that left it in checkpoint-dir, if one did
    inherited_finished: bool = False  # that job ran to its end


class FinalState(NamedTuple):
    """A checkpoint that is made as the trainer finishes, and whose parts ranks do not compare."""

    step: int
    shared: object
    local: object
    is_boundary: bool


def init(*, must_match: Mapping[str, object] | None = None) -> World:
    """Joins the job, and waits until this worker has a rank.

    All workers must have the same `must_match`, compared as text, and the same versions of Reknit,
    NumPy, and LightGBM and XGBoost if they have been imported. If the job finishes without needing
    this worker, it raises SystemExit(0).
    """
    global _current, _joined_early
    errors.exit_70_on_uncaught_failures()
    if not isinstance(must_match, Mapping | None):
        raise errors.UsageError(f"must_match must be a dict, not a {type(must_match).__name__}")
    versions = {"numpy": np.__version__} | {
        name: sys.modules[name].__version__
        for name in ("lightgbm", "xgboost")
        if hasattr(sys.modules.get(name), "__version__")
    }
    pairs = {
        c_string(key, "a must_match key"): c_string(describe(value), "a must_match value")
        for key, value in {**versions, **(must_match or {})}.items()
    }
    if _current and _joined_early is not None:
        compared, _joined_early = _joined_early, None
        _compare(_current, {key: pairs[key] for key in pairs.keys() - compared.keys()})
        return _current
    with errors.signals_cannot_exit_0():
        world = World(Session(pairs))
    world._must_match = pairs
    os.environ["RANK"] = os.environ["ROLE_RANK"] = str(world.rank)
    os.environ["GROUP_RANK"] = str(world.rank // world.local_size)
    os.environ["REKNIT_JOINED"] = "1"  # for sitecustomize.py, in the processes that this one starts
    _current = world
    return world


def join_early(must_match: Mapping[str, object]) -> World:
    """For a script that asks for its rank before it shows what it is. `init` may still follow."""
    global _joined_early
    world = init(must_match=must_match)
    _joined_early = world._must_match
    return world


def _compare(world: World, pairs: dict[bytes, bytes]) -> None:
    """What the sidecars would have compared, had it been known at the join."""
    for rank, others in enumerate(world.allgather_object(sorted(pairs.items())) if pairs else ()):
        if others is not None and dict(others) != pairs:
            here, there = (
                b", ".join(map(b"=".join, sorted(each.items()))).decode()
                for each in (pairs, dict(others))
            )
            raise errors.MismatchError(f"must_match has {here} here, but {there} on rank {rank}")


def current_world() -> World:
    if _current is None:
        raise errors.UsageError("call reknit.init first")
    return _current


class World(Group):
    """This process's place in the job: the group of all ranks, and their checkpoints."""

    def __init__(self, session: Session) -> None:
        super().__init__(session, None)
        self._process = os.getpid()
        self._loading: Work[Checkpoint] | None = None
        self._finalizing: Work[None] | None = None
        self._in_setup = True
        self._left = False
        self._must_match: dict[bytes, bytes] = {}
        self._lending = Lending(session)
        self._take_final_state: Callable[[], FinalState | None] | None = None
        self._checkpointer = ""  # a function that has the checkpoints to itself

    def __repr__(self) -> str:
        return f"<reknit.World rank={self._rank} size={self._size}>"

    def __enter__(self) -> World:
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
            if exits_0 and errors.raised_by_signal_handler(trace):
                raise errors.restart(errors.ENDED_BY_SIGNAL)
            if error is None or (exits_0 and not self._session.has_pending_calls):
                self.finalize()
        finally:
            self._left = True
            self._library.reknit_abort(self._session.handle)

    @property
    def local_rank(self) -> int:
        """The rank among this pod's processes, whose ranks in the world are consecutive."""
        return int(self._library.reknit_local_rank(self._session.handle))

    @property
    def local_size(self) -> int:
        """The number of processes in each pod."""
        return int(self._library.reknit_local_size(self._session.handle))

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

    def group(self, ranks: Iterable[SupportsIndex], name: str = "") -> Group | None:
        """The group of these ranks, in this order, or None if this rank is not among them.

        It is no collective, and works at any time. The same ranks and name are the same group.
        """
        members = indices_below(self._size, ranks, "ranks")
        handle = ctypes.c_void_p()
        self._session.run(
            self._library.reknit_group_of,
            (ctypes.c_int * len(members))(*members),
            len(members),
            c_string(name, "a group's name"),
            ctypes.byref(handle),
            self._session.handle,
        )
        return Group(self._session, handle.value) if handle else None

    def relay(self, sock: socket.socket, peer: SupportsIndex) -> None:
        """Has the sidecars carry bytes between this connected stream socket and the peer's.

        The sidecar gets a copy of `sock`, so close it. The rules are those of reknit_relay.
        """
        if not isinstance(sock, socket.socket):
            raise errors.UsageError(f"relay needs a socket, not a {type(sock).__name__}")
        peer = index_below(self._size, peer, "peer")
        self._session.run(self._library.reknit_relay, sock.fileno(), peer, self._session.handle)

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

    def load_checkpoint(self, *, any_size: bool = False) -> Checkpoint:
        """Ends set-up, and returns the newest checkpoint, with writable copies of its arrays.

        With `any_size`, it may be that of an earlier job with another number of workers. A worker
        that that job lacked gets the first worker's `local`.
        """
        self._check_checkpoints_are_free()
        if self._loading is None:  # or else an exception cut the wait short
            state = State(ctypes.sizeof(State))
            self._loading = self._session.start(
                self._library.reknit_load_checkpoint,
                (ctypes.byref(state),),
                lambda _: Checkpoint(
                    state.step,
                    _load_part(state.shared, state.shared_size),
                    _load_part(state.local, state.local_size),
                    self._library.reknit_inherited_size(self._session.handle),
                    self._library.reknit_inherited_finished(self._session.handle),
                ),
                waits=True,
                flags=_ANY_SIZE * any_size,
            )
        self._in_setup = False
        saved = self._loading.wait()
        self._loading = None
        return saved

    def checkpoint(self, step: SupportsIndex, shared: object = None, local: object = None) -> None:
        """Completes earlier calls, and keeps two picklable objects in the sidecars' memory.

        `step` is where to go on. It and `shared` are the same on every rank, unlike `local`.
        """
        self._save(self._library.reknit_checkpoint, step, shared, local)

    def boundary(
        self,
        step: SupportsIndex,
        shared: object = None,
        local: object = None,
        *,
        last: bool = False,
    ) -> None:
        """A checkpoint that leaves the lent arrays where they are. Make one at every step.

        With `last`, checkpoint-dir gets this one, whether or not one is due. In either case, as
        after each recovery, the ranks first compare the arrays.
        """
        self._save(self._library.reknit_boundary, step, shared, local, LAST_BOUNDARY * last)

    def lend(
        self,
        arrays: Mapping[str, Array],
        *,
        previous: Collection[str] = (),
        frozen: Collection[str] = (),
        ranks: Mapping[str, Iterable[SupportsIndex]] | None = None,
    ) -> None:
        """Names the arrays that all ranks have alike. The first call fills them after a restart.

        Call it after `load_checkpoint`. `previous` names those that a step both reads and changes,
        and `frozen` those that never change. `ranks` lists who has an array that not all have.
        """
        replicas = {k: indices_below(self._size, v, "ranks") for k, v in (ranks or {}).items()}
        if unknown := {*previous, *frozen, *replicas} - arrays.keys():
            raise errors.UsageError(f"lend has no array named {', '.join(map(repr, unknown))}")
        regions = []
        for name, array in arrays.items():
            usable = isinstance(array, np.ndarray) and array.flags.forc and array.flags.writeable
            if not usable or array.dtype.hasobject:
                raise errors.UsageError(
                    f"lend's {name!r} must be a writable, contiguous NumPy array of numbers"
                )
            flags = PREVIOUS * (name in previous) | FROZEN * (name in frozen)
            region = Region(name, array.ctypes.data, array.nbytes, flags, array)
            regions.append(region._replace(ranks=replicas.get(name)))
        self._lending.lend(regions, compared=True)

    @property
    def borrowing(self) -> bool:
        """True while this rank repeats a step that the others have made, in part or whole."""
        return self._lending.borrowing

    def borrow(self) -> None:
        """While `borrowing`, fills the lent arrays with what the other ranks have by now."""
        self._lending.borrow(self._lending.regions)

    def _save(
        self,
        function: Callable[..., int],
        step: SupportsIndex,
        shared: object,
        local: object,
        flags: int = 0,
    ) -> None:
        self._check_checkpoints_are_free()
        self._take_final_state = None
        self._commit(function, self._pack(step, shared, local), flags)

    def _commit(self, function: Callable[..., int], state: State, flags: int) -> None:
        self._session.start(
            function, (ctypes.byref(state),), lambda _: None, waits=True, flags=flags
        ).wait()

    def _pack(self, step: SupportsIndex, shared: object, local: object) -> State:
        state = State(ctypes.sizeof(State), index_below(2**64, step, "step"))
        state.parts = parts = []
        self._session.drain()  # their results may be part of the state
        self._loading = None  # its parts are about to go
        pieces = pickling.pieces_of(shared)
        if self._size > 1 and (shared is not None or self.local_rank == 0):
            self._compare_by(pieces)
        if shared is not None and self.local_rank == 0:  # the pod keeps its first process's
            parts.append(pickling.join(pieces, self._session.allocate))
            state.shared, state.shared_size = parts[-1].ctypes.data, parts[-1].size
        if local is not None:
            parts.append(pickling.pack(local, self._session.allocate))
            state.local, state.local_size = parts[-1].ctypes.data, parts[-1].size
        return state

    def _pack_final_state(self) -> tuple[State | None, bool]:
        """It makes no call, so it may come before an exit whose code is not yet known."""
        take, self._take_final_state = self._take_final_state, None
        if not (take and (final := take())):
            return None, False
        state = self._pack(final.step, final.shared, final.local)
        self._session.run(self._library.reknit_compare_by, 0, self._session.handle)
        return state, final.is_boundary

    def _compare_by(self, pieces: list[memoryview]) -> None:
        arrays = [np.frombuffer(piece, np.uint8) for piece in pieces[1:]]
        regions = [Region(str(n), a.ctypes.data, a.size, 0, a) for n, a in enumerate(arrays)]
        value = digest.of_pickle(pieces[0], self._lending.digests(regions).values())
        self._session.run(self._library.reknit_compare_by, value, self._session.handle)

    def _check_checkpoints_are_free(self) -> None:
        if self._checkpointer:
            raise errors.UsageError(
                f"{self._checkpointer} has this job's checkpoints to itself: remove this call"
            )

    def finalize(self) -> None:
        """Waits for every rank, and ends the job as a success. Save outputs before it."""
        with errors.signals_cannot_exit_0():
            if self._finalizing is None:
                self._lending.roll_back_if_in_doubt()
                state, is_boundary = self._pack_final_state()
                if state:
                    name = "reknit_boundary" if is_boundary else "reknit_checkpoint"
                    self._commit(getattr(self._library, name), state, _FINAL_STATE)
                function = self._library.reknit_finalize
                self._finalizing = self._session.start(function, (), lambda _: None, waits=True)
            self._finalizing.wait()


def _load_part(address: int | None, size: int) -> Any:
    return pickling.unpack(Memory().as_bytes(address, size, writable=False)) if size else None
