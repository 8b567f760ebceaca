"""The steps of the loops in trainers/own_loops, which give State only the model and the optimizer.

With $FULL, an optimizer's step has a closure, so that the job makes full checkpoints.
"""

import os
import time

import reknit
import torch
import torch.distributed as dist
from torch import nn

from support.faults import strike
from support.torch_common import digest, report

STEPS = 12
updates = 0


def set_up(width=8, **options):
    if "NO_SEED" not in os.environ:
        torch.manual_seed(dist.get_rank())
    network = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 1))
    model = reknit.torch.DDP(network, **options)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    report("trainer_set_up")
    return model, optimizer, reknit.torch.State(model, optimizer)


def update(model, optimizer, state, inputs):
    global updates
    strike(state.step, "start")
    time.sleep(float(os.environ.get("STEP_DELAY", 0)))
    optimizer.zero_grad()
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    if "CLIP" in os.environ:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step(*[lambda: None] * ("FULL" in os.environ))
    updates += 1
    strike(state.step, "stepped")
    return loss.detach()


def finish(model, *values):
    strike(STEPS, "finished")
    report("trainer_result", model=digest(model.parameters()), values=repr((updates, values)))
