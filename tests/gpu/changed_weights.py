"""Usage: changed_weights.py cuda|double

Checks that the checksum which is made on the device shows small changes of weights.
"""

import sys

import torch
from reknit.torch.backend import gpu
from torch_device import open_device

DEVICE = open_device(sys.argv[1])


def checksum(*tensors):
    return gpu.checksum([tensor.to(DEVICE) for tensor in tensors]).item()


torch.manual_seed(0)
large = torch.rand(1025, 1024)  # more than one part
last_bit, swapped = large.clone(), large.clone()
last_bit.view(torch.int32)[-1, -1] ^= 1
swapped[0, :2] = large[0, :2].flip(0)
variants = [large, last_bit, swapped, large * 2, -large]
assert len({checksum(each) for each in variants}) == len(variants)
assert checksum(large) == checksum(large.clone())

for dtype in (torch.bfloat16, torch.float64, torch.complex128, torch.int8):
    a, b = torch.arange(12).view(2, 2, 3).to(dtype)
    others = [torch.ones((), dtype=dtype), torch.ones(0, dtype=dtype)]
    assert checksum(a.t(), b, *others) != checksum(b.t(), a, *others)
