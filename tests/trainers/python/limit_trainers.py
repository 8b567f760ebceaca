"""The trainers of test_limits.py, which cap their own memory. The first argument names one."""

import os
import socket
import struct
import sys
import threading
from pathlib import Path

import numpy as np
import reknit
from python_api_trainers import say
from reknit.xgboost import wire
from support.harness import poll_until
from support.outsiders import cap_memory


def must_match():
    for excess in [{"text": "x" * (1 << 20)}, dict.fromkeys(map(str, range(5000)), 0)]:
        try:
            reknit.init(must_match=excess)
        except (reknit.Error, ValueError) as error:
            say("refused", text=str(error))
    with reknit.init(must_match={"text": "x" * 4000}) as world:
        world.load_checkpoint()


def runs_ahead(signal_file):
    with reknit.init() as world:
        world.load_checkpoint()
        if world.rank == 1:
            poll_until(Path(signal_file).exists, "the test")
        for number in range(1, 1001):
            work = world.allreduce(np.full(1, number), async_op=True)
            if world.rank == 0 and number in (256, 257):
                say("started", calls=number, pid=os.getpid(), let_go=Path(signal_file).exists())
        assert work.wait() == 2000


def tracker():
    def gush():
        worker.sendall(struct.pack("=ii", 0xFF99, 1 << 30))
        while True:
            worker.sendall(block)

    worker, adapter = socket.socketpair()
    block = bytes(1 << 16)
    threading.Thread(target=gush, daemon=True).start()
    try:
        wire.read_request(adapter)
    except reknit.Error as error:
        say("refused", text=str(error))
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    threading.stack_size(1 << 20)
    cap_memory(os.getpid(), 16 << 20)
    globals()[sys.argv[1]](*sys.argv[2:])
