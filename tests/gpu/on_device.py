"""Usage: on_device.py cuda|double|cpu SCRIPT ARGUMENT...

Runs an unchanged script as one of several ranks on a card. With no card, Accelerate is made to
take the stand-in or the CPU for one, so that it runs the code that it has for GPUs.
"""

import os
import runpy
import sys

kind, *command = sys.argv[1:]
if kind == "cuda":
    os.environ["NCCL_HOSTID"] = str(os.getpid())  # or NCCL would refuse two ranks on one card
    os.execv(sys.executable, [sys.executable, *command])

import torch  # noqa: E402
from accelerate import DistributedDataParallelKwargs, DistributedType, PartialState  # noqa: E402

device = "cpu"
if kind == "double":
    import torch_double

    device = torch_double.install()
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.Tensor.pin_memory = lambda tensor, *_: tensor
    os.environ["PYTORCH_DDP_USE_SIDE_STREAM"] = "0"
    # Trainer asks for find_unused_parameters, which needs pinned memory.
    DistributedDataParallelKwargs.to_kwargs = lambda _: {}
else:
    torch._C._get_accelerator = lambda: torch.device("cpu")  # a build with CUDA would name that
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
sys.argv = command
runpy.run_path(command[0], run_name="__main__")
