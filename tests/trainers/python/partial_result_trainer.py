"""Rank 0 kills the last worker once its result begins to arrive.

Should the call end first, the victim comes back at a checkpoint, and it is tried again.
"""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import reknit
from python_api_trainers import say

COUNT = 8 << 20


def kill_at_first_sight(array, group):
    while (seen := int(array[0])) == 1:
        time.sleep(0.0002)
    os.killpg(group, signal.SIGKILL)
    return seen


def is_caught(world, array, watcher):
    victim = world.allgather(os.getpgid(0))[-1]
    array[:] = 1 << world.rank
    strikes = world.rank == 0 and victim is not None
    sight = watcher.submit(kill_at_first_sight, array, int(victim)) if strikes else None
    world.allreduce(array)
    total = sum(1 << rank for rank in world.contributors)
    assert (array == total).all(), f"{np.unique(array)} in place of {total}"
    caught = sight is not None and sight.result() != total
    if caught:
        say("caught", seen=sight.result(), total=total)
    return world.allreduce(np.array([caught]), "or")[0]


with reknit.init() as world, ThreadPoolExecutor(1) as watcher:
    # Rank 1's array is also the sidecar's input, which the second attempt needs intact.
    array = (world.empty if world.rank == 1 else np.empty)(COUNT, np.int32)
    step = world.load_checkpoint().step
    while not is_caught(world, array, watcher):
        step += 1
        world.checkpoint(step)
say("passed")
