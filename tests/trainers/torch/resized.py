"""Usage: resized.py KIND. Two epochs, which a job of another size may go on with.

With $STOP, the job ends before that step.
"""

import os
import sys

import reknit
import torch
import torch.distributed as dist
from support.faults import strike
from support.torch_common import digest, report
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

SAMPLES = 60
kind = sys.argv[1]
world = reknit.torch.init()
torch.manual_seed(0)
network = nn.Sequential(nn.Linear(1, 600), nn.Linear(600, 600), nn.Linear(600, 1))
network[1].requires_grad_(False)
torch.manual_seed(int(os.environ.get("SEED", 0)) + world.rank)
if kind == "sharded":
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network)
else:
    model = reknit.torch.DDP(network)
optimizer = torch.optim.Adam(model.parameters(), float(os.environ.get("RATE", 0.01)))
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
data = torch.arange(SAMPLES)
samplers = {"elastic": reknit.ElasticSampler(data), "shuffled": None}
sampler = samplers.get(kind, DistributedSampler(data))
loader = DataLoader(data, int(os.environ.get("BATCH", 4)), sampler is None, sampler)
state = reknit.torch.State(model, optimizer, scheduler)


def describe():
    tensors = [*model.parameters()]
    tensors += [value for each in optimizer.state.values() for value in each.values()]
    return digest(getattr(tensor, "_local_tensor", tensor) for tensor in tensors)


stop = int(os.environ.get("STOP", -1))
# So that checkpoint-dir gets that very boundary.
save = state._loop._save
state._loop._save = lambda *a, last, **k: save(*a, last=last or state.step == stop, **k)
made = 0
for epoch in state.epochs(2, 1):
    for number, batch in enumerate(state.batches(loader)):
        report(
            "trainer_at", step=state.step, state=describe(), made=made, draw=torch.rand(()).item()
        )
        if state.step == stop:
            world._take_final_state = None  # or a new job would first pass over that
            world.finalize()
            os._exit(0)
        strike(state.step, "start")
        optimizer.zero_grad()
        model(batch[:, None] / SAMPLES).square().mean().backward()
        optimizer.step()
        scheduler.step()
        made += 1
        left = len(loader) - 1 - number
        report("trainer_step", epoch=epoch, step=state.step, samples=batch.tolist(), left=left)
    if kind == "remade":
        loader = DataLoader(data, 5, sampler=DistributedSampler(data))
report("trainer_result", state=describe(), rate=scheduler.get_last_lr()[0], made=made)
dist.destroy_process_group()
