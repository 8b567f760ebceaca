"""An own loop that begins with its imports, and says what each of its processes began with."""

import hashlib
import importlib
import json
import os
import sys
import time

os.environ["OMP_NUM_THREADS"] = "2"

import reknit.torch
import torch
from support.faults import strike


def say(event, **fields):
    os.write(1, f"\n{json.dumps({'event': event, 'pid': os.getpid(), **fields})}\n".encode())


began = {"seed": torch.initial_seed(), "has_dynamo": "torch._dynamo" in sys.modules}
os.environ["TORCHDYNAMO_VERBOSE"] = "1"  # which is read as the optimizer imports torch._dynamo
rank = reknit.torch.init().rank
torch.manual_seed(0)
model = reknit.torch.DDP(torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Dropout()))
optimizer = torch.optim.Adam(model.parameters())
variables = hashlib.sha256(repr(sorted(os.environ.items())).encode()).hexdigest()
same = [torch.get_num_threads(), torch._dynamo.config.verbose, variables]
began["process_start"] = importlib.import_module(
    "reknit.integrations.runs.file_changes"
).process_start()
say("began", rank=rank, same=same, now=time.time_ns(), **began)
for step in reknit.torch.State(model, optimizer).steps(6):
    strike(step, "begin")
    optimizer.zero_grad()
    model(torch.randn(256, 256) + rank).square().mean().backward()
    optimizer.step()
say("result", model=hashlib.sha256(model.module[0].weight.detach().numpy()).hexdigest())
