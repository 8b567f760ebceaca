"""Tensors as the regions of memory that libreknit lends."""

import numpy as np
import torch
from torch import Tensor

from ..._core.arguments import Array
from ..._core.lending import FROZEN, ON_DEVICE, ON_REQUEST, Region
from . import gpu


def is_lendable(value: object) -> bool:
    """True for an ordinary tensor whose elements lie together, in whichever order."""
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    assert isinstance(value, Tensor)
    if value.layout is not torch.strided or value.is_quantized:
        return False
    if value.is_contiguous():
        return True
    return value.permute(sorted(range(value.dim()), key=value.stride, reverse=True)).is_contiguous()


def region_of(name: str, tensor: Tensor, flags: int = 0) -> Region:
    """It holds the storage, which `tensor.data = ...` would otherwise free while it is lent."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu:
        return Region(name, tensor.data_ptr(), tensor.nbytes, flags, storage)
    gpu.check_device(tensor)
    stream = gpu.current_stream().cuda_stream
    return Region(name, tensor.data_ptr(), tensor.nbytes, flags | ON_DEVICE, storage, stream)


def regions_of_runs(records: list[Array]) -> list[Region]:
    """For `Context.earlier_runs`."""
    return [
        Region(f"earlier runs {number}", each.ctypes.data, each.nbytes, FROZEN, each)
        for number, each in enumerate(records)
    ]


def _region_on_request(name: str, array: Array) -> Region:
    return Region(name, array.ctypes.data, array.nbytes, ON_REQUEST, array)


class LentBytes:
    """Bytes whose length changes. A borrower learns the length first, from a region of its own."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._length = np.zeros(1, np.uint64)
        self._bytes = np.zeros(0, np.uint8)

    def set(self, data: bytes) -> None:
        self._length[0] = len(data)
        self.make_room()
        self._bytes[: len(data)] = np.frombuffer(data, np.uint8)
        self._bytes[len(data) :] = 0

    def make_room(self) -> None:
        """In powers of two, so that the region seldom moves."""
        size = 1 << int(self._length[0]).bit_length()
        if size != len(self._bytes):
            self._bytes = np.zeros(size, np.uint8)

    def get(self) -> bytes:
        return self._bytes[: int(self._length[0])].tobytes()

    @property
    def address(self) -> int:
        return self._bytes.ctypes.data

    def regions(self) -> list[Region]:
        return [
            _region_on_request(f"{self._name} length", self._length),
            _region_on_request(self._name, self._bytes),
        ]
