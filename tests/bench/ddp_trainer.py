"""Usage: reknit|gloo WIDTH WARM_STEPS TIMED_STEPS. Times DDP steps with no faults."""

import sys
import time

import network
import torch
import torch.distributed as dist
from rank import emit


def main(transport, width, warm, timed):
    world, wrap = None, torch.nn.parallel.DistributedDataParallel
    if transport == "reknit":
        import reknit.torch

        world, wrap = reknit.torch.init(), reknit.torch.DDP
    else:
        dist.init_process_group("gloo")
    model = wrap(network.build(width), gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    steps = reknit.torch.State(model, optimizer).steps if world else range
    rank = dist.get_rank()
    for step in steps(warm + timed):
        if step == warm:
            began = time.perf_counter()
        optimizer.zero_grad()
        loss = network.loss_of(model, width, step, rank)
        loss.backward()
        optimizer.step()
    seconds = (time.perf_counter() - began) / timed
    result = {"model": network.digest(model), "loss": loss.item()}
    emit("trained", rank=rank, seconds=seconds, **result)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
