"""Finds sockets that native libraries in this process hold."""

import contextlib
import os
import socket
from typing import Any, NamedTuple


class OwnSocket(NamedTuple):
    fd: int
    address: Any
    peer: Any  # None if it listens


def own_sockets(family: socket.AddressFamily) -> list[OwnSocket]:
    """Those that listen or are connected."""
    found = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            wrapper = wrap(fd, family)
            try:
                if wrapper.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == family:
                    listens = wrapper.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    peer = None if listens else wrapper.getpeername()
                    found.append(OwnSocket(fd, wrapper.getsockname(), peer))
            finally:
                wrapper.detach()
    return found


def wrap(fd: int, family: socket.AddressFamily) -> socket.socket:
    """With SOCK_NONBLOCK, Python leaves the descriptor's mode alone, whatever its default."""
    return socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, fd)
