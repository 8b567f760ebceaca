"""Checksums that tell batches apart, and cost little however large those are."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .pickles import bytes_of

_SAMPLED_ITEMS = 64  # of a list or a text, in a batch's checksum
_SAMPLED_VALUES = 1 << 14  # of a tensor


def batch_checksum(batch: Any, before: int = 0) -> int:
    return zlib.crc32(repr(sample_of(batch)).encode(), before)


def sample_of(value: Any) -> Any:
    if isinstance(value, Tensor) and _is_dense(value):
        value = bytes_of(_thinned(value.reshape(-1), _SAMPLED_VALUES))
        return zlib.crc32(value)
    if isinstance(value, np.ndarray):
        value = _thinned(value.reshape(-1), _SAMPLED_VALUES)
        return sample_of(value.tolist()) if value.dtype.hasobject else zlib.crc32(value.tobytes())
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [sample_of(item) for item in _thinned(value, _SAMPLED_ITEMS)]
    if isinstance(value, str | bytes):
        return _thinned(value, _SAMPLED_ITEMS)
    return value if isinstance(value, int | float) else None


def _thinned(values: Any, most: int) -> Any:
    return values[:: len(values) // most + 1]


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested
