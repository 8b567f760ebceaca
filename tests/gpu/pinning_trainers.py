"""Trainers that tell how much host memory the library has pinned. They need the doubles."""

import ctypes
import os

import numpy as np
from device_trainers import check, main, mark, pass_point
from driver import Buffer, cuda

COUNT = 1 << 20


def tell(world, point):
    *_, pinned, pinnings = (ctypes.c_uint64 * 5).in_dll(cuda, "double_counted")
    with open("/proc/self/smaps") as maps:
        after = maps.read().partition("memfd:reknit-input")[2]
    mark(
        "trainer_pinned",
        point=point,
        rank=world.rank,
        mib=pinned >> 20,
        pinnings=pinnings,
        shared_mib=int(after.partition("Rss:")[2].split()[0]) >> 10,
    )


def of_the_world(world, stream):
    """Each of the four calls that NCCL has, at 4 MiB."""
    calls, ranks = world.on_stream(stream), np.arange(world.size)
    whole, part = Buffer(stream, COUNT), Buffer(stream, COUNT // world.size)
    world.load_checkpoint()
    for step in range(2):
        pass_point(f"step-{step}")
        check(calls.allreduce(whole.put(world.rank + step)), (ranks + step).sum())
        check(calls.broadcast(whole.put(np.arange(COUNT) + world.rank), 1), np.arange(COUNT) + 1)
        calls.allgather(part.put(world.rank), whole)
        check(whole, ranks.repeat(COUNT // world.size))
        check(calls.reduce_scatter(whole, part), world.rank * world.size)
    tell(world, "end")


def with_one_peak(world, stream):
    """Its set-up has 32 MiB in flight, and each step 1 MiB and a checkpoint."""
    large, small = Buffer(stream, 8 * COUNT), Buffer(stream, COUNT // 4)
    check(world.allreduce(large.put(1)), world.size)
    world.load_checkpoint()
    tell(world, "set-up")
    state = np.zeros(int(os.environ["STATE_MIB"]) << 20, np.uint8)
    for step in range(12):
        check(world.allreduce(small.put(step)), step * world.size)
        world.checkpoint(step + 1, shared=state)
        tell(world, step)
    check(world.allreduce(large.put(1)), world.size)


if __name__ == "__main__":
    main(globals())
