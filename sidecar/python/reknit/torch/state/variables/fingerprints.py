"""Values that differ once an object has changed, and are cheap enough to take at every step."""

import itertools
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
COLLECTIONS = (list, tuple, dict, set, deque)

_WHOLE_BYTES = 1 << 16  # of a larger array, only a sample is read
_SAMPLED_ELEMENTS = 256
_SAMPLED_ITEMS = 8


def spread(items: Sequence[Any], count: int = _SAMPLED_ITEMS) -> list[Any]:
    return [*items[:: len(items) // count + 1], *items[-1:]]


def version_of(tensor: Tensor) -> int:
    """It misses a change that is made through `.data` or NumPy."""
    return 0 if tensor.is_inference() else tensor._version


def contents_of(value: Any) -> int:
    """Of an array or a tensor."""
    if isinstance(value, Tensor):
        value = getattr(value, "_local_tensor", value).detach()
        is_plain = type(value) is Tensor and value.layout is torch.strided
        if not is_plain or value.is_quantized or value.is_nested or value.is_meta:
            return 0
        if not (value.is_contiguous() and value.untyped_storage().nbytes()):
            return 0
        value = value.view(-1)
        if value.nbytes > _WHOLE_BYTES:
            value = value[:: len(value) // _SAMPLED_ELEMENTS]
        copy = value.cpu().clone(memory_format=torch.contiguous_format)
        return zlib.crc32(copy.view(torch.uint8).numpy().data) if len(copy) else 0
    if value.nbytes > _WHOLE_BYTES:
        value = value.flat[:: value.size // _SAMPLED_ELEMENTS + 1]
    return zlib.crc32(value.tobytes())


def fingerprint(value: Any, depth: int = 2) -> Any:
    if isinstance(value, SCALARS):
        return hash(value) if value == value else None  # each NaN has a hash of its own
    if isinstance(value, Tensor):
        return id(value), version_of(value)
    if not isinstance(value, COLLECTIONS) or depth == 0:
        return id(value)
    if isinstance(value, list | tuple):
        items = spread(value)
    else:
        each = value.values() if isinstance(value, dict) else value
        items = list(itertools.islice(each, _SAMPLED_ITEMS))
    return len(value), [fingerprint(item, depth - 1) for item in items]
