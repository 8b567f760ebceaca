"""Usage: reknit|gloo cpu|cuda WIDTH STEPS. Times steps of a model with distilgpt2's layers.

Its weights are random, as a benchmark has no network. With a width of 768 it has distilgpt2's size.
"""

import sys
import time

import network
import torch
import torch.distributed as dist
from rank import emit
from support.faults import strike
from transformers import GPT2Config, GPT2LMHeadModel


def main(transport, device, width, count):
    torch.manual_seed(0)
    gpt = GPT2LMHeadModel(GPT2Config(n_layer=6, n_embd=width)).to(device)
    wrap = torch.nn.parallel.DistributedDataParallel
    if transport == "reknit":
        import reknit.torch

        reknit.torch.init()
        wrap = reknit.torch.DDP
    else:
        dist.init_process_group("gloo")
    rank, model = dist.get_rank(), wrap(gpt)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    steps = reknit.torch.State(model, optimizer).steps if transport == "reknit" else range
    torch.manual_seed(rank)
    for step in steps(count):
        emit("step", rank=rank, step=step, at=time.monotonic())
        batch = torch.randint(gpt.config.vocab_size, (2, 64)).to(device)
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        if transport == "reknit":
            strike(step, "stepped")
    parameters = sum(parameter.numel() for parameter in gpt.parameters())
    emit("trained", rank=rank, model=network.digest(gpt.cpu()), parameters=parameters)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
