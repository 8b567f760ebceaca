"""Clients with no right to be there, for servers that a test has started on loopback."""

import contextlib
import re
import resource
import select
import socket
import ssl
from pathlib import Path

from support.harness import PATIENCE

ELSEWHERE = "127.0.0.2"
UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: reknit\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Protocol: reknit.v2\r\n\r\n"
)
# The start of a TLS ClientHello that claims 128 KiB, for which OpenSSL makes room at once.
VAST_HELLO = bytes.fromhex("160301000801020000") + b"\3\3\0\0"


def cap_memory(pid, more):
    """The process may take only `more` bytes of private memory beyond what it has."""
    held = int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    resource.prlimit(pid, resource.RLIMIT_DATA, (held + more, held + more))


def dial(address, source="127.0.0.1"):
    assert address[0].startswith("127.")
    return socket.create_connection(address, PATIENCE, (source, 0))


def secure(connection, credentials=None, server_name=None):
    """TLS, with a job's certificate or with none. An outsider does not care who answers."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if credentials:
        context.load_cert_chain(credentials / "tls.crt", credentials / "tls.key")
    return context.wrap_socket(connection, server_hostname=server_name)


def answer_to(connection, request):
    """The first bytes of the answer, or none if the server hangs up."""
    with connection, contextlib.suppress(ConnectionError, ssl.SSLError):
        connection.sendall(request)
        return connection.recv(4096)
    return b""


class Crowd(contextlib.AbstractContextManager):
    """Connections from one address, each of which sends its opening and then nothing."""

    def __init__(self, addresses, openings):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._members = {}
        self._poll = select.poll()
        for address in addresses:
            for opening in openings:
                self._add(address, opening)

    def _add(self, address, opening):
        connection = dial(address, ELSEWHERE)
        with contextlib.suppress(ConnectionError):
            connection.sendall(opening)
        self._members[connection.fileno()] = (connection, address, opening)
        self._poll.register(connection, select.POLLRDHUP)

    def come_back(self):
        """Replaces those that were sent away, and returns their number."""
        gone = self._poll.poll(0)
        for descriptor, _ in gone:
            self._poll.unregister(descriptor)
            connection, *rest = self._members.pop(descriptor)
            connection.close()
            self._add(*rest)
        return len(gone)

    def __exit__(self, *_):
        for connection, *_ in self._members.values():
            connection.close()
