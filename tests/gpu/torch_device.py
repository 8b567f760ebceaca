"""The device of a script that is given `cuda` or `double`."""

import os

import torch


def open_device(kind):
    if kind == "double":
        import torch_double

        return torch_double.install()
    os.environ["NCCL_HOSTID"] = str(os.getpid())  # or NCCL would refuse two ranks on one card
    return torch.device(kind, 0)
