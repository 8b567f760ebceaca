"""Usage: example_with_faults.py reknit|gloo SCRIPT ARGUMENT...

Runs an example as it is, with support.faults striking inside it. With "gloo", stock PyTorch stands
in for each of its lines that name Reknit.
"""

import runpy
import sys
import types

import reknit.torch
import torch
import torch.distributed as dist
from support.faults import strike

STOCK_DDP = torch.nn.parallel.DistributedDataParallel


def state_with_faults(model, optimizer, make=reknit.torch.State):
    state = make(model, optimizer)

    def at(point):
        return lambda *_: strike(state.step, point)

    middle = model.module.transformer.h[3]
    middle.register_forward_hook(at("forward"))
    middle.ln_1.weight.register_post_accumulate_grad_hook(at("backward"))
    optimizer.register_step_pre_hook(at("step"))
    all_reduce = dist.all_reduce

    def log(tensor):
        work = all_reduce(tensor, async_op=True)
        at("logging")()
        work.wait()

    dist.all_reduce = log
    return state


if __name__ == "__main__":
    if sys.argv[1] == "gloo":
        reknit.torch.init = lambda: dist.init_process_group("gloo")
        reknit.torch.DDP = STOCK_DDP
        reknit.torch.State = lambda *_: types.SimpleNamespace(steps=range)
    else:
        reknit.torch.State = state_with_faults
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
