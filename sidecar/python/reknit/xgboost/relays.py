"""Hands XGBoost's links to the sidecar, and breaks them when the sidecar restarts this process.

XGBoost must not see an end of file: it may take that read for a success, and then wait for ever in
the next. A reset makes it raise. So this process keeps the sidecar's end of each link open too.
"""

import atexit
import contextlib
import functools
import itertools
import os
import select
import socket
import threading
from collections.abc import Callable, Iterator

from .._core.errors import Error
from .._core.world import World
from .own_sockets import own_sockets

_BUFFER_BYTES = 256 * 1024
_FOR_EVER_S = (
    2_000_000  # with a timeout, Python can wait on a socket that XGBoost made non-blocking
)


class Relays:
    """Two ranks have one relay for as long as they run, so each training uses the same ones."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._sidecar = _connection_to_sidecar()
        self._own: dict[int, socket.socket] = {}  # all three are by peer
        self._relayed: dict[int, socket.socket] = {}  # the sidecar's ends
        self._links: dict[int, int] = {}  # XGBoost's descriptors, in this training

    def add(self, fd: int, peer: int) -> None:
        """Swaps XGBoost's idle link for a Unix socket, which is cheaper and delivers at once."""
        if peer not in self._own:
            self._own[peer], self._relayed[peer] = socket.socketpair()
            for end in (self._own[peer], self._relayed[peer]):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
                atexit.register(end.close)
            self._own[peer].settimeout(_FOR_EVER_S)
            self._world.relay(self._relayed[peer], peer)
        self._links[peer] = fd
        _put_in_place(self._own[peer], fd)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Leave this before XGBoost shuts its links down, which must not reach the relays."""
        stop, stopped = socket.socketpair()
        with stop, stopped:
            watcher = _started(self._watch, stopped.fileno())
            try:
                yield
            finally:
                stop.shutdown(socket.SHUT_RDWR)
                watcher.join()
                self._break_links()
                self._links.clear()

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[int, list[bytes]]]:
        """Passes XGBoost's traffic through threads. Yields what each peer has sent."""
        received: dict[int, list[bytes]] = {peer: [] for peer in self._links}
        stop, stopped = socket.socketpair()
        with stop, stopped, self._diverted() as (ends, threads):
            for peer, end in ends.items():
                threads.append(_started(_copy, end, self._own[peer]))
                threads.append(_started(_receive, self._own[peer], end, stopped, received[peer]))
            try:
                yield received
            finally:
                stop.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def replaying(self, received: dict[int, bytes]) -> Iterator[None]:
        """XGBoost reads what was recorded, and what it writes is dropped."""
        with self._diverted() as (ends, threads):
            for peer, end in ends.items():
                threads += _started(_copy, end, None), _started(end.sendall, received[peer])
            yield

    @contextlib.contextmanager
    def _diverted(self) -> Iterator[tuple[dict[int, socket.socket], list[threading.Thread]]]:
        """Yields the far ends of XGBoost's links, and a list for the threads that serve them."""
        pairs = {peer: socket.socketpair() for peer in self._links}
        threads: list[threading.Thread] = []
        for peer, (near, _) in pairs.items():
            _put_in_place(near, self._links[peer])
        try:
            yield {peer: far for peer, (_, far) in pairs.items()}, threads
        finally:
            for peer, (near, _) in pairs.items():
                _put_in_place(self._own[peer], self._links[peer])
                near.shutdown(socket.SHUT_RDWR)
            for thread in threads:
                thread.join()
            for end in itertools.chain(*pairs.values()):
                end.close()

    def sidecar_hung_up(self) -> bool:
        return bool(_await_hang_up([self._sidecar], timeout_ms=0))

    def _watch(self, stopped: int) -> None:
        if self._sidecar not in _await_hang_up([self._sidecar, stopped], timeout_ms=None):
            return
        self._break_links()
        for relayed in self._relayed.values():
            relayed.shutdown(socket.SHUT_RDWR)  # wakes XGBoost's poll, which looks its link up anew

    def _break_links(self) -> None:
        for fd in self._links.values():
            broken, other = socket.socketpair()
            with broken:
                with other:
                    broken.send(b"\0")  # closing with this unread resets the connection
                _put_in_place(broken, fd)


relays_of = functools.cache(Relays)


def _started(function: Callable[..., object], *arguments: object) -> threading.Thread:
    def run() -> None:
        with contextlib.suppress(OSError):  # a socket was shut down
            function(*arguments)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def _copy(source: socket.socket, sink: socket.socket | None) -> None:
    while data := source.recv(_BUFFER_BYTES):
        if sink:
            sink.sendall(data)


def _receive(
    source: socket.socket, sink: socket.socket, stopped: socket.socket, log: list[bytes]
) -> None:
    poll = select.poll()
    for each in (source, stopped):
        poll.register(each, select.POLLIN)
    while stopped.fileno() not in dict(poll.poll()):
        if not (data := source.recv(_BUFFER_BYTES)):
            sink.shutdown(socket.SHUT_RDWR)  # the links are broken, and this wakes XGBoost
            return
        log.append(data)
        sink.sendall(data)


def _put_in_place(replacement: socket.socket, fd: int) -> None:
    os.set_blocking(replacement.fileno(), os.get_blocking(fd))
    os.dup2(replacement.fileno(), fd, inheritable=False)


def _await_hang_up(fds: list[int], timeout_ms: int | None) -> list[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLRDHUP)
    return [fd for fd, _ in poll.poll(timeout_ms)]


def _connection_to_sidecar() -> int:
    """libreknit keeps it open for as long as the process lives."""
    for fd, _, peer in own_sockets(socket.AF_UNIX):
        # An address keeps the name that it was bound to, which the sidecar then shortens.
        if isinstance(peer, str) and os.path.basename(peer).startswith("sidecar.sock"):
            return fd
    raise Error("this process has no connection to its sidecar")
