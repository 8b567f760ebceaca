"""Usage: torch_shuffled.py DIRECTORY [STEP...]. Rank 1's worker is killed once at each step.

The first epochs read a shuffled loader with a generator of its own, and the last ones a stream.
"""

import os
import random
import signal
import sys
from pathlib import Path

import reknit
import torch
import torch.distributed as dist
from support.torch_common import digest, report
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __iter__(self):
        return (row * random.random() for row in rows[torch.randperm(len(rows))])


world = reknit.torch.init()
report("trainer_started")
torch.manual_seed(world.rank)
random.seed(world.rank)
rows = torch.randn(16, 3)
shuffled = DataLoader(rows, 4, shuffle=True, generator=torch.Generator().manual_seed(world.rank))
stream = DataLoader(Stream(), 4)
model = reknit.torch.DDP(nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 1)))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
state = reknit.torch.State(model, optimizer)

for size in range(1, 40):  # `len(loader)` is the number of steps, on every rank
    for batch_size, drop_last in [(2, False), (4, False), (4, True)]:
        sampler = reknit.ElasticSampler(size)
        loader = DataLoader(range(size), batch_size, sampler=sampler, drop_last=drop_last)
        steps = size / (2 * batch_size)
        assert len(loader) == (int(steps) if drop_last else -int(-steps // 1))
elastic = DataLoader(rows[:15], 4, sampler=reknit.ElasticSampler(15))

for epoch in state.epochs(5, checkpoint_every=2):
    for batch in state.batches(shuffled if epoch < 3 else stream):
        struck = Path(sys.argv[1], str(state.step))
        if world.rank == 1 and struck.name in sys.argv[2:] and not struck.exists():
            struck.touch()
            os.killpg(0, signal.SIGKILL)
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    if epoch == 4:
        assert [len(elastic) for _ in state.batches(elastic)] == [2, 2] and len(elastic) == 2

report("trainer_result", model=digest(model.state_dict().values()))
dist.destroy_process_group()
