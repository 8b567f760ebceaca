"""Usage: torch_elastic.py DIRECTORY. Three ranks, of which the first dies and later comes back.

Each rank's gradient is known, so the average shows its scale. The others keep a slow pace while
they are two, and stop once they have made a whole epoch with the newcomer.
"""

import os
import signal
import sys
import time
from pathlib import Path

import reknit
import torch
import torch.distributed as dist
from support.torch_common import digest, refused, report
from torch import nn
from torch.utils.data import DataLoader

SAMPLES = 25  # four to a rank leave a single one for the last step


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(()))
        self.register_buffer("forwards", torch.tensor(0))
        self.normalization = nn.BatchNorm1d(1, affine=False)  # for which a lone sample is doubled

    def forward(self, slope):
        self.forwards += 1
        return self.weight * slope


world = reknit.torch.init()
report("trainer_started")
model = reknit.torch.DDP(Net())
with refused("divides by the full size"):
    nn.parallel.DistributedDataParallel(Net())
with refused("divides by the full size"):
    model.register_comm_hook(None, lambda state, bucket: None)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
samples = torch.arange(SAMPLES)
sampler = reknit.ElasticSampler(samples)
loader = DataLoader(samples, batch_size=4, sampler=sampler, num_workers=1, persistent_workers=True)
few = DataLoader(samples[:1], batch_size=2, sampler=reknit.ElasticSampler(1))
state = reknit.torch.State(
    model, optimizer, scheduler, forwards=0, has_shrunk=False, whole_epochs=0
)
died = Path(sys.argv[1], "died")

for epoch in state.epochs(10_000):
    for batch in state.batches(loader):
        optimizer.zero_grad()
        loss = model(6.0 * (world.rank + 1))
        if state.step == 4 and world.rank == 0 and not died.exists():
            died.touch()
            os.killpg(0, signal.SIGKILL)
        loss.backward()
        ranks = world.contributors
        assert model.module.weight.grad == 6 * sum(rank + 1 for rank in ranks) / len(ranks)
        state.forwards += 1
        assert model.module.forwards == state.forwards
        optimizer.step()
        scheduler.step()
        report("trainer_step", epoch=epoch, step=state.step, samples=batch.tolist(), ranks=ranks)
        dist.all_gather_object(names := ["?"] * 3, f"rank {world.rank}")
        assert names == [f"rank {r}" if r in world.contributors else None for r in range(3)]
        state.has_shrunk |= len(ranks) < 3
        time.sleep(0.1 * (len(ranks) < 3))
    for batch in state.batches(few):
        assert batch.tolist() == ([0, 0] if world.rank == world.contributors[0] else [])
    with refused("would drop a lost rank's samples"):
        next(state.batches(DataLoader(samples)))
    state.whole_epochs += state.has_shrunk and len(world.active) == 3
    if state.whole_epochs == 2:
        break

report("trainer_result", model=digest(model.state_dict().values()), epochs=epoch + 1)
dist.destroy_process_group()
