"""An ordinary script for torchrun that shards with FSDP2. It keeps no checkpoints."""

import json
import os

import torch
import torch.distributed as dist
from support.faults import strike
from torch import nn
from torch.distributed.fsdp import fully_shard


def say(event, **fields):
    fields |= {"event": event, "rank": dist.get_rank()}
    os.write(1, f"\n{json.dumps(fields)}\n".encode())


device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
say("trainer_started", backend=dist.get_backend())
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
fully_shard(model, mesh=dist.init_device_mesh(device, (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
losses = []
for step in range(4):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 8, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    strike(step, "step_end")
weights = [each.full_tensor().tolist() for each in model.parameters()]
say("trainer_result", model=weights, losses=losses, sharded=True)
dist.destroy_process_group()
