"""Usage: stock | state, DIRECTORY

`stock` is an ordinary script for torchrun, which resumes from its own file. Neither destroys its
process group. A file `ACTION-RANK-STEP` in DIRECTORY makes that rank act there, once.
"""

import importlib
import json
import os
import signal
import sys
from pathlib import Path

RANK = int(os.environ.get("RANK", -1))

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

*flags, kind, directory = sys.argv[1:]
directory = Path(directory)
STEPS = 6
NAMES = (
    "RANK GROUP_RANK ROLE_RANK LOCAL_RANK ROLE_NAME WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE "
    "ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS "
    "TORCHELASTIC_RUN_ID"
)


def say(event, **fields):
    fields |= {"rank": RANK, "worker": int(os.environ["REKNIT_DIR"].rpartition("-")[2])}
    os.write(1, f"\n{json.dumps({'event': event, **fields})}\n".encode())


def is_told(action, step):
    order = directory / f"{action}-{RANK}-{step}"
    return order.exists() and not order.unlink()


def obey(step):
    if is_told("exit", step) or (directory / f"always-{RANK}").exists():
        raise SystemExit(3)
    if is_told("wait", step):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(say("terminated")))
        say("waiting")
        while True:
            signal.pause()


def train(model, step):
    obey(step)
    gradient = torch.full((1, 1), (RANK + 1.0) * step)
    dist.all_reduce(gradient)
    model.weight.data += gradient


model = torch.nn.Linear(1, 1, bias=False)
model.weight.data.zero_()
if kind == "stock":
    dist.init_process_group("gloo", rank=RANK, world_size=int(os.environ["WORLD_SIZE"]))
else:
    api = importlib.import_module("reknit.torch")  # so that `stock` never names it
    api.init(must_match={"kind": kind})
say("began", flags=flags, env={name: os.environ[name] for name in NAMES.split()})

if kind == "stock":
    saved, first = directory / "saved", 0
    if saved.exists():
        first, model.weight.data = torch.load(saved)
    for step in range(first, STEPS):
        train(model, step)
        if RANK == 0:
            torch.save((step + 1, model.weight.data), directory / "draft")
            os.replace(directory / "draft", saved)
        dist.barrier()
else:
    for step in api.State(model=model).steps(STEPS):
        train(model, step)
obey(STEPS)
say("result", weight=model.weight.item(), backend=dist.get_backend())
