"""A plain Accelerate script, with State under Reknit: accelerate_loop.py FOLDER FEATURE"""

import hashlib
import json
import os
import sys
from pathlib import Path

import reknit.torch
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from support.faults import strike
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

os.write(1, b'\n{"event": "trainer_started"}\n')
on_reknit = "REKNIT_DIR" in os.environ
if on_reknit:
    reknit.torch.init()
accelerator = Accelerator(
    cpu=True,
    gradient_accumulation_steps=2,
    dataloader_config=DataLoaderConfiguration(use_seedable_sampler=sys.argv[2] == "seedable"),
)
torch.manual_seed(0)
points = torch.randn(54, 4)
if sys.argv[2] != "seedable":
    torch.manual_seed(accelerator.process_index)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 3))
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
loader = DataLoader(TensorDataset(points, points[:, :3].argmax(1)), 4, shuffle=True)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
state = reknit.torch.State(model, optimizer, scheduler) if on_reknit else None

for _ in state.epochs(3) if state else range(3):
    for inputs, labels in state.batches(loader) if state else loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(inputs), labels))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if state:
            strike(state.step, "stepped")

Path(sys.argv[1]).mkdir(exist_ok=True)
weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
result = hashlib.sha256(weights).hexdigest()
event = {"event": "result", "rank": accelerator.process_index, "result": result}
os.write(1, f"\n{json.dumps(event)}\n".encode())
