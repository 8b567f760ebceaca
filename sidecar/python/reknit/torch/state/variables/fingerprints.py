"""Values that differ once an object has changed."""

import itertools
import zlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._core.lending import Region
from ...._core.world import current_world
from ...backend.regions import is_lendable, region_of

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
COLLECTIONS = (list, tuple, dict, set, deque)

_WHOLE_BYTES = 1 << 16  # of a larger tensor, a sample has only some elements
_SAMPLED_ELEMENTS = 256
_SAMPLED_ITEMS = 8


def spread(items: Sequence[Any], count: int = _SAMPLED_ITEMS) -> list[Any]:
    return [*items[:: len(items) // count + 1], *items[-1:]]


def version_of(tensor: Tensor) -> int:
    """It misses a change that is made through `.data` or NumPy."""
    return 0 if tensor.is_inference() else tensor._version


def digest_of(value: Any) -> int:
    """Of all of an array or a tensor. It is 0 for a tensor whose elements do not lie together."""
    if not isinstance(value, Tensor):
        if value.nbytes <= _WHOLE_BYTES:
            return zlib.crc32(value.tobytes())
        array = value if value.flags.forc else np.ascontiguousarray(value)
        region = Region("watched", array.ctypes.data, array.nbytes, 0, array)
    elif not is_lendable(value) or value.untyped_storage().nbytes() < value.nbytes:
        return 0
    elif value.is_cpu:
        region = region_of("watched", value)
    else:  # where it is, as a copy to the host would take far longer
        flat = value.detach().as_strided([value.numel()], [1])
        kind = {1: torch.uint8, 2: torch.int16}.get(flat.itemsize, torch.int32)
        return int(flat.view(kind).sum(dtype=kind))
    return current_world()._lending.digests([region])["watched"]


def has_own_memory(tensor: Tensor) -> bool:
    """Another's may be a mapped file, far too large to read."""
    is_plain = is_lendable(tensor) and not (tensor.is_nested or tensor.is_meta)
    return is_plain and tensor.untyped_storage().resizable()


def sampled_digest_of(tensor: Tensor) -> int:
    tensor = getattr(tensor, "_local_tensor", tensor).detach()
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
    if not is_plain or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return 0
    if not (tensor.is_contiguous() and tensor.untyped_storage().nbytes()):
        return 0
    tensor = tensor.view(-1)
    if tensor.nbytes > _WHOLE_BYTES:
        tensor = tensor[:: len(tensor) // _SAMPLED_ELEMENTS]
    copy = tensor.cpu().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(copy.view(torch.uint8).numpy().data) if len(copy) else 0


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
