"""The trainer of test_replaying.py. Its steps make no call that the whole world takes part in."""

import os
import sys
from pathlib import Path

import numpy as np
import reknit
from python_api_trainers import say, wait_for_file

folder, kind, held_at = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])


def make_calls(world, pair):
    value = np.ones(4)
    if pair is None:
        return
    if kind == "allreduce":
        pair.allreduce(value)
    elif pair.rank == 0:
        pair.send(value, 1)
    else:
        pair.recv(value, 0)


with reknit.init() as world:
    pair = world.group([1, 2])
    for step in range(world.load_checkpoint().step, 7):
        say("step", rank=world.rank, step=step, replaying=world.replaying, pid=os.getpid())
        if step == held_at:
            wait_for_file(folder / "go")
        make_calls(world, pair)
        if step == 1:
            world.checkpoint(step + 1, shared=b"state")
say("passed")
