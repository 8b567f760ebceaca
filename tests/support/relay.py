"""A relay on loopback for a job's data links, which records them and can alter a byte."""

import contextlib
import socket
import struct
import threading

from support.harness import BUILD

ADDRESS = struct.Struct("!2xH4s8x")  # struct sockaddr_in


class Relay(contextlib.AbstractContextManager):
    """A sidecar uses it if `wrapper` goes before its command."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        self.wrapper = ["env", f"LD_PRELOAD={BUILD}/tests/via_relay.so", f"RELAY_PORT={port}"]
        self.captures = []  # one for each direction of each link
        self._alterations = threading.Semaphore(0)
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def alter_a_byte(self):
        """Of the next large frame."""
        self._alterations.release()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                sender, _ = self._listener.accept()
                threading.Thread(target=self._link, args=[sender], daemon=True).start()

    def _link(self, sender):
        with sender, contextlib.suppress(OSError, struct.error):
            port, host = ADDRESS.unpack(sender.recv(ADDRESS.size, socket.MSG_WAITALL))
            assert host[0] == 127
            with socket.create_connection((socket.inet_ntoa(host), port)) as receiver:
                back = threading.Thread(target=self._pass, args=[receiver, sender], daemon=True)
                back.start()
                self._pass(sender, receiver)
                back.join()

    def _pass(self, source, target):
        capture = bytearray()
        self.captures.append(capture)
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while piece := bytearray(source.recv(1 << 16)):
                if len(piece) > 10_000 and self._alterations.acquire(blocking=False):
                    piece[5000] ^= 1
                capture += piece
                target.sendall(piece)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
