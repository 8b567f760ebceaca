"""Trains a network with DDP, through Reknit or, as a stock script, through one of torch's backends.

It reports the model's hash. Through Reknit, rank 1 can kill itself
once in a backward pass, with gradients in flight. A stock rank needs RANK set.
"""

import argparse
import os
import signal
from pathlib import Path

import reknit.torch
import torch
import torch.distributed as dist
from support.torch_common import digest, report
from torch import nn

LAYERS = 6


def die_once(mark):
    if not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def train(device, backend, directory, width, steps, fatal_step, bfloat16, compiled):
    through_reknit = backend == "reknit"
    os.environ["NCCL_HOSTID"] = str(os.getpid())  # or NCCL would refuse two ranks on one card
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    if through_reknit:
        reknit.torch.init()
    else:
        store = dist.FileStore(str(directory / "store"), 2)
        dist.init_process_group(backend, store=store, rank=int(os.environ["RANK"]), world_size=2)
    report("trainer_started")

    rank = dist.get_rank()
    torch.manual_seed(rank)
    dtype = torch.bfloat16 if bfloat16 else torch.float32
    blocks = [(nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1)) for _ in range(LAYERS)]
    network = nn.Sequential(*(layer for block in blocks for layer in block)).to(device, dtype)
    wrapper = reknit.torch.DDP if through_reknit else nn.parallel.DistributedDataParallel
    model = wrapper(network, bucket_cap_mb=width * width * 4 / 2**20)  # a bucket for each layer
    optimizer = torch.optim.AdamW(model.parameters())
    loop = reknit.torch.State(model, optimizer).steps(steps, 10) if through_reknit else range(steps)

    forward = torch.compile(model) if compiled else model
    for step in loop:
        report("trainer_step", step=step)
        if (rank, step) == (1, fatal_step):
            network[0].weight.register_hook(lambda _: die_once(directory / "died"))
        inputs = torch.randn(64, width, device=device, dtype=dtype)
        optimizer.zero_grad()
        (forward(inputs) - inputs.tanh()).square().mean().backward()
        optimizer.step()
    weights = digest(parameter.cpu() for parameter in network.parameters())
    report("trainer_result", model=weights)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("backend", choices=["reknit", "nccl", "gloo"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--fatal-step", type=int)
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--compiled", action="store_true")
    train(**vars(parser.parse_args()))
