"""Hands XGBoost's links to the sidecar, and breaks them when the sidecar restarts this process.

XGBoost must not see an end of file: it may take that read for a success, and then wait for ever in
the next. A reset makes it raise. So this process keeps the sidecar's end of each link open too.
"""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Iterator

from .._core.errors import Error
from .._core.world import World
from .own_sockets import own_sockets

_BUFFER_BYTES = 256 * 1024


class Relays:
    def __init__(self, world: World, sockets: contextlib.ExitStack) -> None:
        """`sockets` closes what this opens."""
        self._world = world
        self._sockets = sockets
        self._sidecar = _connection_to_sidecar()
        self._relayed: dict[int, socket.socket] = {}  # by XGBoost's descriptor for the other end

    def add(self, fd: int, peer: int) -> None:
        """Swaps XGBoost's idle link for a Unix socket, which is cheaper and delivers at once."""
        own, relayed = socket.socketpair()
        self._relayed[fd] = self._sockets.enter_context(relayed)
        with own:
            for end in (own, relayed):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            self._world.relay(relayed, peer)
            _put_in_place(own, fd)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Leave this before XGBoost closes its descriptors."""
        stop, stopped = socket.socketpair()
        with stop, stopped:
            watcher = threading.Thread(target=self._watch, args=[stopped.fileno()], daemon=True)
            watcher.start()
            try:
                yield
            finally:
                stop.shutdown(socket.SHUT_RDWR)
                watcher.join()

    def sidecar_hung_up(self) -> bool:
        return bool(_await_hang_up([self._sidecar], timeout_ms=0))

    def _watch(self, stopped: int) -> None:
        if self._sidecar not in _await_hang_up([self._sidecar, stopped], timeout_ms=None):
            return
        for fd in self._relayed:
            broken, other = socket.socketpair()
            with broken:
                with other:
                    broken.send(b"\0")  # closing with this unread resets the connection
                _put_in_place(broken, fd)
        for relayed in self._relayed.values():
            relayed.shutdown(socket.SHUT_RDWR)  # wakes XGBoost's poll, which looks `fd` up anew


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
