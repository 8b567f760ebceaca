"""The trainers of test_pressure.py. The first argument names one, and the second a folder."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import reknit
from python_api_trainers import equal, first_time, say, wait_for_file


def mebibytes(count, value=0):
    return np.full(count << 20, value, "uint8")


def dies_in_a_call(folder):
    """The call's result needs room only once its caller is dead, and the journal is full."""
    if (folder / "died").exists() and first_time(folder / "restarted"):
        wait_for_file(folder / "gathered")
    with reknit.init() as world:
        world.load_checkpoint()
        for _ in range(32):
            world.allreduce(mebibytes(1))
        if world.rank == 0:
            wait_for_file(folder / "restarted")
        work = world.allgather(mebibytes(1 if world.rank else 6), async_op=True)
        if world.rank == 1 and first_time(folder / "died"):
            time.sleep(0.1)
            os._exit(3)
        work.wait()
        (folder / "gathered").touch()
    say("passed")


def neighbours_swap(folder):
    """Together, the two messages are more than a sender may be ahead by."""
    with reknit.init() as world:
        world.load_checkpoint()
        peer = 1 - world.rank
        world.send(mebibytes(4, world.rank), peer)
        equal(world.recv(mebibytes(4), peer), mebibytes(4, peer))
    say("passed")


def outruns(folder, late):
    """Rank 0 sends more than it can keep. Rank 1 is late for it "once", or "always"."""
    with reknit.init() as world:
        world.load_checkpoint()
        if world.rank == 1 and (late == "always" or first_time(folder / "late")):
            world.barrier()
        for number in range(20):
            if world.rank == 0:
                world.send(mebibytes(2, number), 1)
            else:
                equal(world.recv(mebibytes(2), 0), mebibytes(2, number))
    say("passed")


def waits_through_a_rollback(folder):
    """Rank 0 comes for a result only after the journal that held it was dropped."""
    with reknit.init() as world:
        world.load_checkpoint()
        for _ in range(32):
            world.allreduce(mebibytes(1))
        work = world.allreduce(mebibytes(1, 1), async_op=True)
        if world.rank == 0:
            wait_for_file(folder / "rolled_back")
        equal(work.wait(), mebibytes(1, 2))
        if world.rank == 1 and first_time(folder / "died"):
            os._exit(3)
        say("result", rank=world.rank)
    say("passed")


def bursts(folder):
    """Rank 0 starts more calls than fit at once, before rank 1 has made the first."""
    with reknit.init() as world:
        world.load_checkpoint()
        if world.rank == 1:
            wait_for_file(folder / "go")
            sums = [world.allreduce(mebibytes(4, number)) for number in range(10)]
        else:
            works = []
            for number in range(10):
                works.append(world.allreduce(mebibytes(4, number), async_op=True))
                say("started", number=number, pid=os.getpid())
            sums = [work.wait() for work in works]
        for number, total in enumerate(sums):
            equal(total, mebibytes(4, 2 * number))
    say("passed")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
