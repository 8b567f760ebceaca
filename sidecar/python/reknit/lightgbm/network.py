"""LightGBM's external collective functions, and a log of splits to repeat a round alone.

Histograms are nearly all of LightGBM's traffic, but they serve only to choose splits. So a rank
that is told the results of a round's allgathers builds the same trees, and draws the same random
numbers, with no histogram from anyone.
"""

import contextlib
import ctypes
import math
import os
import pickle
import struct
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from lightgbm.basic import _LIB, _safe_call

from .._core import errors
from .._core.session import _users_line
from .._core.world import World

_INT = ctypes.c_int32
_BYTES = ctypes.c_void_p
_ON_STATUS = ctypes.CFUNCTYPE(None, ctypes.c_int)
_ANSWER = ctypes.CFUNCTYPE(None, _BYTES, _INT, _BYTES, _INT, ctypes.c_bool)

_LOGGED = struct.Struct("<I??")  # an allgather's size, if after histograms, and if in place
# A SplitInfo's feature, gain and number of categories. The categories follow, then stale bytes.
_SPLIT = struct.Struct("=i8xd70xi")

# Is given this rank's part, the result's size, and whether histograms came just before.
_Answers = Callable[[bytes, int, bool], bytes]


class _Hooks(ctypes.Structure):
    """A reknit_lightgbm."""

    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("site", ctypes.c_char_p),
        ("on_status", _ON_STATUS),
        ("answer", _ANSWER),
        ("calls", ctypes.c_uint64),
        ("log", _BYTES),
        ("log_size", ctypes.c_size_t),
    )


class Network:
    """Live, and all in libreknit, unless it is inside `playing` or `idle`."""

    _answers: _Answers

    def __init__(self, world: World, voting: bool) -> None:
        self.size = world.size
        self._rank = world.rank
        self._session = world._session
        self._voting = voting
        self._hooks = _Hooks(ctypes.sizeof(_Hooks), _users_line(), _ON_STATUS(self._on_status))
        self._answerer = _ANSWER(self._answer)

    def calls(self) -> int:
        return int(self._hooks.calls)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """For this thread, as LightGBM's network is thread-local."""
        session, library = self._session, self._session.library
        functions = library.reknit_lightgbm_reduce_scatter, library.reknit_lightgbm_allgather
        previous = sys.unraisablehook

        # Not a `try` in each function: a signal handler's exception can strike before it begins.
        def hook(unraisable: Any) -> None:
            trace = unraisable.exc_traceback
            if trace and trace.tb_frame.f_code in _CALLED_FROM_C:
                _end_process(unraisable.exc_value)
            previous(unraisable)

        try:
            session.run(library.reknit_lightgbm_attach, ctypes.byref(self._hooks), session.handle)
            _safe_call(_LIB.LGBM_NetworkInitWithFunctions(self.size, self._rank, *functions))
            sys.unraisablehook = hook
            yield
        finally:
            sys.unraisablehook = previous
            _safe_call(_LIB.LGBM_NetworkFree())
            session.run(library.reknit_lightgbm_attach, None, session.handle)

    def take_split_log(self) -> bytes:
        """The allgathers since the last call."""
        log = ctypes.string_at(self._hooks.log, self._hooks.log_size)
        self._hooks.log_size = 0
        recorded: list[bytes] = []
        end, after_plain_gather = 0, False
        while end < len(log):
            size, after_histograms, in_place = _LOGGED.unpack_from(log, end)
            end += _LOGGED.size + size
            result = log[end - size : end]
            if self._voting and after_histograms and after_plain_gather:
                recorded[-1] = b""  # the votes only chose histograms, so any will do in replay
            # In place, it is the second half of a large allreduce.
            are_splits = after_histograms and not in_place
            recorded.append(_best_splits(result, self.size) if are_splits else result)
            after_plain_gather = not after_histograms
        return zlib.compress(pickle.dumps(recorded), 1)

    @contextlib.contextmanager
    def playing(self, split_log: bytes, skip: int = 0) -> Iterator[None]:
        """Answers allgathers from the log, whose first `skip` are left out."""
        entries = pickle.loads(zlib.decompress(split_log))[skip:][::-1]

        def answer(mine: bytes, size: int, _: bool) -> bytes:
            entry: bytes = (entries.pop() or mine) if entries else b""
            if len(entry) == size:
                return entry
            if len(entry) * self.size != size:
                raise _diverged()
            return entry * self.size

        with self._answering(answer):
            yield
        if entries:
            raise _diverged()

    @contextlib.contextmanager
    def idle(self) -> Iterator[list[int]]:
        """Says that no rank has any rows, so that a round draws its samples and adds no tree.

        Yields a list that gains an item for each tree that was tried.
        """
        trees: list[int] = []

        def answer(_: bytes, size: int, after_histograms: bool) -> bytes:
            if not after_histograms:
                trees.append(size)
            return bytes(size)

        with self._answering(answer):
            yield trees

    @contextlib.contextmanager
    def _answering(self, answers: _Answers) -> Iterator[None]:
        self._answers, self._hooks.answer = answers, self._answerer
        try:
            yield
        finally:
            self._hooks.answer = _ANSWER()

    def _answer(self, send: int, length: int, recv: int, size: int, after_histograms: bool) -> None:
        result = self._answers(ctypes.string_at(send, length), size, after_histograms)
        ctypes.memmove(recv, result, size)

    def _on_status(self, status: int) -> None:
        """Python runs its signal handlers here."""
        if status != errors.INTERRUPTED:
            raise self._session._exception(status)


_CALLED_FROM_C = (Network._answer.__code__, Network._on_status.__code__)


def _best_splits(gathered: bytes, ranks: int) -> bytes:
    """Each rank proposes a split for each of two leaves. Only the winners are logged."""
    width, whole = len(gathered) // ranks // 2, memoryview(gathered)
    winners = []
    for start in (0, width):
        best = max((whole[at:] for at in range(start, len(whole), 2 * width)), key=_merit)
        used = _SPLIT.size + 4 * _SPLIT.unpack_from(best)[2]
        winners.append(best[:used].tobytes().ljust(width, b"\0"))
    return b"".join(winners)


def _merit(split: memoryview) -> tuple[float, float]:
    feature, gain, _ = _SPLIT.unpack_from(split)
    return gain, -feature if feature >= 0 else -math.inf


def _diverged() -> errors.MismatchError:
    return errors.MismatchError(
        "this rank cannot repeat the rounds before the checkpoint: its data, objective and "
        "callbacks must be the same after each restart"
    )


def _end_process(error: BaseException) -> NoReturn:
    """As Python would have. LightGBM cannot be told of a failure, and would train on garbage."""
    code = 1
    try:
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
            if isinstance(error, errors.JobFailedError | errors.NoMemoryError):
                code = errors.EXIT_FAILED
            elif isinstance(error, KeyboardInterrupt):
                code = 130
        elif error.code in (0, None):
            code = errors.EXIT_RESTART
            errors.restart(errors.ENDED_BY_SIGNAL)
        elif isinstance(error.code, int):
            code = error.code
        else:
            print(error.code, file=sys.stderr)
        sys.stderr.flush()
        sys.stdout.flush()
    finally:
        os._exit(code)
