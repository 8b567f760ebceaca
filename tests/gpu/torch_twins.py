"""Usage: torch_twins.py cuda|double DIRECTORY

On two ranks, makes each call and trains a model both on the device and on the CPU, and compares
the two. Rank 1 kills itself once, between two checkpoints.
"""

import copy
import os
import signal
import sys
from pathlib import Path

import reknit.torch
import torch
import torch.distributed as dist
from support.torch_common import digest, refused, report
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch_device import open_device

STEPS, CHECKPOINT_EVERY, FATAL_STEP = 6, 3, 4

kind, directory = sys.argv[1:]
DEVICE = open_device(kind)
runtime = getattr(torch, DEVICE.type)
world = reknit.torch.init()
rank, other = world.rank, 1 - world.rank
# In the usual order it would be the world, and before torch 2.12 dist.new_group knows no other.
group = dist.group.WORLD.new_group([1, 0], "reversed")


def results_of_calls(device, gaps):
    """No input is kept, and no result is read before all the calls have started."""
    works, results = [], {}

    def own(rows=4):
        values = torch.arange(rows * 2.0).view(rows, 2) + 10 * rank + len(works)
        return torch.empty(rows, 2 + gaps, device=device)[:, :2].copy_(values)

    def start(function, output, *arguments, **options):
        works.append(function(output, *arguments, **options, async_op=True))
        results[function.__name__] = output

    start(dist.all_reduce, own(), dist.ReduceOp.AVG)
    for dtype in (torch.bfloat16, torch.float16):
        results[dtype] = own().to(dtype)
        works.append(dist.all_reduce(results[dtype], dist.ReduceOp.AVG, async_op=True))
    start(dist.broadcast, own(), 1)
    start(dist.reduce, own(), 0)
    start(dist.all_gather, [own(), own()], own())
    start(dist.all_gather_single, own(8), own())
    start(dist.reduce_scatter_single, own(2), own())
    start(dist.reduce_scatter, own(rank + 1), [own(1), own(2)])
    start(dist.scatter, own(), [own(), -own()] if rank == 0 else None, 0)
    start(dist.all_to_all_single, own(2 + 4 * rank), own(), [1 + 2 * rank] * 2, [1, 3])
    start(dist.all_to_all, [own(), own()], [own(), -own()])
    for function, *arguments in [
        (dist.all_reduce, own()),
        (dist.all_gather_single, own(8), own()),
        (dist.reduce_scatter_single, own(2), own()),
    ]:
        works.append(function(*arguments, group=group, async_op=True))
        results[f"{function.__name__} in a group"] = arguments[0]
    results["gather"] = [own(), own()]
    works.append(dist.gather(own(), results["gather"] if rank else None, 1, async_op=True))
    results["recv"] = own()
    works += [dist.isend(own(), other), dist.irecv(results["recv"], other)]
    future = dist.all_reduce(own(), async_op=True).get_future()
    results["future"] = future.wait()
    for work in works:
        work.wait()
    return results


def check_calls():
    for gaps in (0, 1):
        expected = results_of_calls("cpu", gaps)
        with runtime.stream(runtime.Stream()):
            got = results_of_calls(DEVICE, gaps)
        torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)
    with refused("must be on one device"):
        dist.all_gather_single(torch.empty(2), torch.zeros(1, device=DEVICE))
    if kind == "cuda":
        dist.all_reduce(sparse := torch.eye(2, device=DEVICE)[[rank, 0]].to_sparse())
        assert sparse.to_dense().tolist() == [[1, 1], [2, 0]]


def make_models():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    twins = [network, copy.deepcopy(network).to(DEVICE)]
    models = [reknit.torch.DDP(twin, bucket_cap_mb=1e-5) for twin in twins]
    return [*models, fully_shard(copy.deepcopy(network).to(DEVICE))]


def weights_of(model):
    return [getattr(p, "full_tensor", p.detach)().cpu() for p in model.parameters()]


def train():
    models = make_models()
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in models]
    torch.manual_seed(1 + rank)
    state = reknit.torch.State(models, optimizers, total=0)
    died = Path(directory, "died")
    for step in state.steps(STEPS, CHECKPOINT_EVERY):
        inputs = torch.empty(5, 4, device=DEVICE).uniform_()
        state.total = state.total + inputs.t()  # which needs it back on the device
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(inputs.to(next(model.parameters()).device)).square().mean().backward()
            optimizer.step()
        expected, *others = map(weights_of, models)
        for weights in others:
            torch.testing.assert_close(weights, expected)
        dist.all_reduce(count := torch.ones(1, device=DEVICE), group=group)
        assert count.item() == 2 and state.total.device == DEVICE
        own = digest([inputs.cpu(), state.total.cpu()])
        report("trainer_step", step=step, model=digest(others[0]), own=own)
        if (rank, step) == (1, FATAL_STEP) and not died.exists():
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)


report("trainer_started")
check_calls()
train()
dist.destroy_process_group()
