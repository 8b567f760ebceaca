"""XGBoost's tracker protocol, as the tracker and the peers of one worker speak it.

Integers are native int32. A message is its length, then a JSON object. Whatever the bytes, these
functions return or raise ProtocolError, and they never read beyond what they need.
"""

import json
import struct
from dataclasses import dataclass
from typing import Any, Protocol

from .._core.errors import Error

HOST = "127.0.0.1"
NO_ERROR = 0  # on the worker's error port, it ends the thread that listens there

_INT = struct.Struct("=i")
_MAGIC = 0xFF99
_START, _SHUTDOWN, _ERROR, _PRINT = 1, 2, 3, 4
_LONGEST_MESSAGE = 16 * 1024 * 1024
_HOST_BYTES = 64  # HOST_NAME_MAX


class ProtocolError(Error):
    """XGBoost did not say what the adapter expected."""


class Stream(Protocol):
    """A blocking socket."""

    def recv(self, size: int, /) -> bytes: ...
    def sendall(self, data: bytes, /) -> None: ...


@dataclass(frozen=True)
class Start:
    port: int
    error_port: int


@dataclass(frozen=True)
class Report:
    text: str
    is_error: bool


def read_request(stream: Stream) -> Start | Report | None:
    """All that a worker says on one connection to its tracker. None is its shutdown."""
    if read_int(stream) != _MAGIC:
        raise ProtocolError("the connection does not begin with XGBoost's magic number")
    write_int(stream, _MAGIC)
    _read_message(stream)  # who it is, which the adapter knows
    message = _read_message(stream)
    command = _field(message, "cmd", int)
    if command == _START:
        return Start(_port(message, "port"), _port(message, "error_port"))
    if command in (_PRINT, _ERROR):
        return Report(_field(message, "msg", str), command == _ERROR)
    if command != _SHUTDOWN:
        raise ProtocolError("the command is unknown")
    return None


def answer_start(stream: Stream, rank: int, size: int, peers_port: int) -> None:
    """The worker derives its own rank from that of the next in the ring."""
    next_peer = {"rank": (rank + 1) % size, "host": HOST, "port": peers_port}
    for message in ({"world_size": size}, next_peer):
        text = json.dumps(message).encode()
        stream.sendall(_INT.pack(len(text)) + text)


def pass_addresses(previous: Stream, following: Stream, rank: int, ports: list[int]) -> None:
    """The worker's two allgathers around the ring: of hosts, and of `ports`, which is by rank."""
    size = len(ports)
    hosts = [HOST.encode().ljust(_HOST_BYTES, b"\0")] * size
    for by_rank in (hosts, [_INT.pack(port) for port in ports]):
        for hop in range(size):  # each rank tells of the next one's address
            previous.sendall(by_rank[(rank - hop) % size])
            expected = by_rank[(rank - hop + 1) % size]
            if _read_exactly(following, len(expected)) != expected:
                raise ProtocolError("the worker passed on an address that it was not given")


def tree_peers(rank: int, size: int) -> set[int]:
    """The parent and the children in a binomial tree whose root is rank 0."""
    return {
        peer
        for peer in range(size)
        if peer != rank and max(peer, rank) & (max(peer, rank) - 1) == min(peer, rank)
    }


def read_int(stream: Stream) -> int:
    return int(_INT.unpack(_read_exactly(stream, _INT.size))[0])


def write_int(stream: Stream, value: int) -> None:
    stream.sendall(_INT.pack(value))


def _read_exactly(stream: Stream, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (piece := stream.recv(min(size - len(data), 65536))):
            raise ProtocolError(f"the connection ended after {len(data)} of {size} bytes")
        data += piece
    return bytes(data)


def _read_message(stream: Stream) -> dict[str, Any]:
    size = read_int(stream)
    if not 0 < size <= _LONGEST_MESSAGE:
        raise ProtocolError(f"a message cannot have {size} bytes")
    text = _read_exactly(stream, size).decode(errors="replace")
    try:
        message = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise ProtocolError("a message is not JSON") from None
    if not isinstance(message, dict):
        raise ProtocolError("a message is not a JSON object")
    return message


def _field(message: dict[str, Any], key: str, kind: type) -> Any:
    if type(message.get(key)) is not kind:
        raise ProtocolError(f"a message lacks the {kind.__name__} {key!r}")
    return message[key]


def _port(message: dict[str, Any], key: str) -> int:
    port: int = _field(message, key, int)
    if not 0 < port < 65536:
        raise ProtocolError(f"{key!r} is not a port")
    return port
