"""Usage: job_events.py LOOP [FILE]

Loops that show what a restart, a join and the end of a job leave.
"""

import itertools
import os
import random
import sys
import time

import numpy as np
import reknit
import torch
import torch.distributed as dist
from support.loop_steps import STEPS, finish, set_up, update
from support.torch_common import report
from torch import nn


class Meter:
    """A class that the export cannot import."""


def unseeded():
    """It also starts late, and logs as the manual says."""
    split = torch.randperm(1000)[0].item(), random.random(), np.random.rand()
    report("trainer_split", split=split)
    model, optimizer, state = set_up()
    for step in state.steps(STEPS, 4, start=2):
        update(model, optimizer, state, torch.randn(8, 4))
        if not world.replaying:
            report("trainer_logged", step=step)
    finish(model)


def joiner():
    """It goes on until the job has shrunk and grown again."""
    model, optimizer, state = set_up()
    random.seed(world.rank)
    np.random.seed(world.rank)
    own, sizes = np.random.default_rng(world.rank), []
    for _ in state.steps(10_000):
        draws = [torch.rand(1, dtype=torch.double).item(), random.random(), np.random.rand()]
        report("trainer_drew", draws=[*draws, own.random()])
        update(model, optimizer, state, torch.ones(8, 4))
        sizes.append(len(world.contributors))
        time.sleep(0.1 * (sizes[-1] == 1))
        if 1 in sizes and sizes[-3:] == [2, 2, 2]:
            break
    finish(model)


def exported():
    """Saves what reknit.export should find. Its tensors span blocks, are tied, or are frozen."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 601), *(nn.Linear(601, 601) for _ in range(3)))
    network.extend([nn.BatchNorm1d(601), nn.Linear(601, 1)])
    network[1].requires_grad_(False)
    network[3].weight = network[2].weight
    if "SHARDED" in os.environ:
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(network)
    else:
        model = reknit.torch.DDP(network)
    other = nn.Conv2d(2, 3, 2).to(torch.bfloat16, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    state = reknit.torch.State(model, optimizer, other=other, meter=Meter())
    for _ in itertools.islice(state.steps(9), 3) if "SLICED" in os.environ else state.steps(3):
        update(model, optimizer, state, torch.randn(8, 4))
    whole = {k: getattr(t, "full_tensor", t.detach)() for k, t in network.state_dict().items()}
    if world.rank == 0:
        torch.save([whole, other.state_dict()], sys.argv[2])


if __name__ == "__main__":
    world = reknit.torch.init()
    globals()[sys.argv[1]]()
    dist.destroy_process_group()
