"""Usage: reknit|gloo WIDTH TURNS STEPS OWN_PIPE NEXT_PIPE. Times DDP steps with no faults.

Several jobs run at once and take turns of STEPS steps. A byte in a rank's pipe gives it the turn.
"""

import sys
import time

import network
import torch
import torch._dynamo  # or a template for warm restarts would import it during the timed steps
import torch.distributed as dist
from rank import emit


def await_turn(pipe):
    with open(pipe, "r+b", buffering=0) as stream:
        stream.read(1)


def give_turn(pipe):
    with open(pipe, "r+b", buffering=0) as stream:
        stream.write(b".")


def main(transport, width, turns, length, pipes):
    world, wrap = None, torch.nn.parallel.DistributedDataParallel
    if transport == "reknit":
        import reknit.torch

        world, wrap = reknit.torch.init(), reknit.torch.DDP
    else:
        dist.init_process_group("gloo")
    model = wrap(network.build(width), gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    steps = reknit.torch.State(model, optimizer).steps if world else range
    rank, began = dist.get_rank(), 0
    own_pipe, next_pipe = (f"{pipe}.{rank}" for pipe in pipes)
    await_turn(own_pipe)
    for step in steps(turns * length + 1):
        if step % length == 1:  # a turn's first step finds the caches cold, and the ranks apart
            began = time.perf_counter()
        elif step % length == 0 and step > 0:
            emit("turn", rank=rank, seconds=(time.perf_counter() - began) / (length - 1))
            give_turn(next_pipe)
            await_turn(own_pipe)
        optimizer.zero_grad()
        loss = network.loss_of(model, width, step, rank)
        loss.backward()
        optimizer.step()
    give_turn(next_pipe)
    emit("trained", rank=rank, model=network.digest(model), loss=loss.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:5]), sys.argv[5:])
