"""Usage: BYTES. Rank 0 sends them over a plain socket, and rank 1 takes them into new memory."""

import os
import socket
import sys
import time

import numpy
from rank import emit, place
from support.harness import poll_until

(rank, _), size = place(), int(sys.argv[1])
address = "127.0.0.1", int(os.environ["MASTER_PORT"])
if rank == 0:
    state = numpy.ones(size, numpy.uint8)
    with socket.create_server(address) as server, server.accept()[0] as link:
        link.sendall(state)
else:
    with socket.socket() as link:
        poll_until(lambda: link.connect_ex(address) == 0, "the sender")
        began = time.monotonic()
        # NumPy asks for huge pages, as a replacement does.
        assert link.recv_into(numpy.empty(size, numpy.uint8), size, socket.MSG_WAITALL) == size
        emit("received", ms=1000 * (time.monotonic() - began))
