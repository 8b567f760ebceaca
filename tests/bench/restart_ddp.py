"""A DDP loop that says when it has joined and when it has made a step, until it is killed."""

import os
import time

import network
import reknit.torch
import torch
from rank import emit

WIDTH = 64


def main():
    rank = reknit.torch.init().rank
    emit("joined", rank=rank, pid=os.getpid(), at=time.monotonic())
    model = reknit.torch.DDP(network.build(WIDTH))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in reknit.torch.State(model, optimizer).steps(1 << 20):
        optimizer.zero_grad()
        network.loss_of(model, WIDTH, step, rank).backward()
        optimizer.step()
        emit("step", pid=os.getpid(), at=time.monotonic())
        time.sleep(0.05)


if __name__ == "__main__":
    main()
