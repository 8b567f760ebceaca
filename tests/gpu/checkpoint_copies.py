"""Usage: checkpoint_copies.py cuda|double DIRECTORY

Trains with full checkpoints, as its optimizer steps twice, and reports the bytes that they took
off the device. Rank 1 kills itself once.
"""

import os
import signal
import sys
from pathlib import Path

import reknit.torch
import torch
from reknit.torch.state import codec
from support.torch_common import digest, report
from torch_device import open_device

kind, directory = sys.argv[1:]
DEVICE = open_device(kind)

copied = []
bytes_of = codec.bytes_of


def counted(tensor):
    copied.append(0 if tensor.is_cpu else tensor.nbytes)
    return bytes_of(tensor)


codec.bytes_of = counted
world = reknit.torch.init()
torch.manual_seed(0)
model = reknit.torch.DDP(torch.nn.Linear(64, 64).to(DEVICE))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
state = reknit.torch.State(model, optimizer)
marker = Path(directory, "killed")
for step in state.steps(4, 1):
    if step == 3 and world.rank == 1 and not marker.exists():
        report("copied", bytes=sum(copied))
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    model(torch.full((1, 64), step + world.rank + 1.0).to(DEVICE)).sum().backward()
    optimizer.step()
    optimizer.step()
report("copied", bytes=sum(copied))
report("trainer_result", model=digest(model.parameters()))
