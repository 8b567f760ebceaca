"""A connection to the sidecar, and its calls in flight.

Every call is started with a ticket and then waited for, and libreknit returns from a wait when a
signal comes. A handler's exception can therefore strike anywhere: the call goes on, and the session
keeps alive whatever the library may still write to.
"""

import atexit
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from . import library
from .arguments import Array
from .errors import INTERRUPTED, INVALID, exception_for
from .library import MAX_IN_FLIGHT, OPTIONS_SIZE, Call, InitOptions, Pair, c_string
from .memory import Memory

T = TypeVar("T")

# A traced call's site is the innermost line whose file starts with none of these.
LIBRARY_PATHS = [os.path.dirname(os.path.dirname(__file__)) + os.sep]

_ADDRESSED = {
    f"reknit_{name}"
    for name in (
        *("send", "recv", "reduce", "reduce_scatter", "reduce_scatterv"),
        *("alltoall", "alltoallv", "gather", "gatherv", "scatter"),
    )
}


_on_gpu: set["Session"] = set()


@atexit.register
def _stop_nccl() -> None:
    """NCCL's threads may crash a process in which CUDA's exit handlers run meanwhile."""
    for session in _on_gpu:
        session.library.reknit_abort(session.handle)


class Work(Generic[T]):
    """An asynchronous call. Leave its array alone until it is complete."""

    __slots__ = ("_call", "_produce", "_result", "_session")

    def __init__(self, session: "Session", call: Call, produce: Callable[[int], T]) -> None:
        self._session = session
        self._call = call
        self._produce = produce
        self._result: tuple[T] | None = None

    def wait(self) -> T:
        """Waits for this call, and returns what its blocking form does."""
        self._session.wait(self._call.ticket)
        if self._result is None:
            self._result = (self._produce(self._call.ticket),)
        return self._result[0]

    def is_completed(self) -> bool:
        """Never waits."""
        return self._session.test(self._call.ticket)

    @property
    def contributors(self) -> tuple[int, ...]:
        """Waits for this call, and gives the ranks that took part in it."""
        self._session.wait(self._call.ticket)
        return self._session.contributors(self._call.ticket)


class Session:
    """The handle is never closed once it has joined, so that no array outlives its memory."""

    def __init__(self, must_match: dict[bytes, bytes]) -> None:
        self.library = library.load()
        library.point_to_pips_nccl()
        self.handle = ctypes.c_void_p()
        # By the call's address, oldest first: the call, its outputs, and its last step.
        self._pending: dict[int, tuple[Call, object, Callable[[], None] | None]] = {}
        self._cut_short: object = None
        self._settling = threading.RLock()
        pairs = (Pair * len(must_match))(*(Pair(*pair) for pair in must_match.items()))
        options = InitOptions(ctypes.sizeof(InitOptions), pairs, len(pairs), True)
        try:
            status = self.library.reknit_init(ctypes.byref(self.handle), ctypes.byref(options))
            if status == INTERRUPTED:
                self.run(self.library.reknit_init_resume, self.handle)
            elif status:
                raise self._exception(status)
        except BaseException:
            self.library.reknit_close(self.handle)
            raise
        self.size: int = self.library.reknit_size(self.handle)
        self.waited = 0  # the latest ticket that was waited for
        self.started = 0  # calls
        self.addressed_calls = 0  # of those, counting the calls in a group
        self.before_call: dict[object, Callable[[], None]] = {}  # by their owners
        self._traced: bool = self.library.reknit_is_traced(self.handle)

    @property
    def has_pending_calls(self) -> bool:
        return bool(self._pending)

    def start(
        self,
        function: Callable[..., int],
        arguments: tuple[object, ...],
        produce: Callable[[int], T],
        *,
        name: str | None = None,
        group: int | None = None,
        waits: bool = False,
        view: ctypes.c_void_p | None = None,
        outputs: object = None,
        on_completion: Callable[[], None] | None = None,
        stream: int | None = None,
        flags: int = 0,
    ) -> Work[T]:
        """`arguments` are those before the world. `produce` makes the result, given the ticket.

        With a `stream`, the buffers are on the device.
        """
        for check in [*self.before_call.values()] if self.before_call else ():
            check()
        call = Call(OPTIONS_SIZE, None if name is None else c_string(name, "a name"))
        address = ctypes.addressof(call)
        call.ticket_address = address + OPTIONS_SIZE
        call.group, call.waits, call.flags = group, waits, flags
        self.started += 1
        self.addressed_calls += group is not None or function.__name__ in _ADDRESSED
        if stream is not None:
            call.stream, call.on_device = stream, True
            _on_gpu.add(self)
        if self._traced:
            call.site = _users_line()
        if view is not None:
            call.view_address = ctypes.addressof(view)
        self._pending[address] = (call, (arguments, view, outputs), on_completion)
        try:
            self.run(function, *arguments, self.handle, address)
        finally:
            if not call.ticket:
                # A large call goes in chunks, and those that have started may still be written.
                self._cut_short = self._pending.pop(address)
        if len(self._pending) > 2 * MAX_IN_FLIGHT:
            self._settle(call.ticket - MAX_IN_FLIGHT)
        return Work(self, call, produce)

    def wait(self, ticket: int) -> None:
        self.run(self.library.reknit_wait, ticket, self.handle)
        self.waited = max(self.waited, ticket)
        self._settle(ticket)

    def test(self, ticket: int) -> bool:
        complete = ctypes.c_bool()
        self.run(self.library.reknit_test, ticket, ctypes.byref(complete), self.handle)
        if complete.value:
            self._settle(ticket)
        return complete.value

    def drain(self) -> None:
        if latest := max((call.ticket for call, _, _ in list(self._pending.values())), default=0):
            self.wait(latest)

    def active(self) -> tuple[int, ...]:
        return self._ranks(self.library.reknit_active)

    def contributors(self, ticket: int = 0) -> tuple[int, ...]:
        return self._ranks(self.library.reknit_contributors, ticket)

    def allocate(self, size: int) -> Array:
        """Bytes of shared memory."""
        address = ctypes.c_void_p()
        memory = Memory(functools.partial(self.library.reknit_free, address, self.handle))
        self.run(self.library.reknit_alloc, ctypes.byref(address), size, self.handle)
        return memory.as_bytes(address.value, size, writable=True)

    def run(self, function: Callable[..., int], *arguments: object) -> None:
        """Calls a function of the library until it is not interrupted, and raises its error."""
        while (status := function(*arguments)) == INTERRUPTED:
            pass  # Python runs its signal handlers here
        if status:
            raise self._exception(status)

    def _ranks(self, function: Callable[..., int], *arguments: int) -> tuple[int, ...]:
        ranks = (ctypes.c_int * self.size)()
        count = function(ranks, *arguments, self.handle)
        if count < 0:
            raise self._exception(INVALID)
        return tuple(ranks[:count])

    def _settle(self, completed: int) -> None:
        with self._settling:
            for address, (call, _, on_completion) in list(self._pending.items()):
                if 0 < call.ticket <= completed:
                    if on_completion:
                        on_completion()
                    self._pending.pop(address, None)

    def _exception(self, status: int) -> BaseException:
        text = self.library.reknit_error(self.handle)
        return exception_for(status, text.decode(errors="replace"))


def _users_line() -> bytes:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(tuple(LIBRARY_PATHS)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}".encode(errors="backslashreplace")
