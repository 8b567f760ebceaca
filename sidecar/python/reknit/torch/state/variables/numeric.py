"""Which of a library's values are numeric, and so may be put back in another process."""

import numbers
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..adapters import GENERATORS
from .fingerprints import COLLECTIONS, SCALARS, bytes_in, hides_class
from .library_attributes import has_only_attributes, is_harmless

MOST_PARTS = 1 << 12


def _numbers_in(value: object) -> list[Any] | None:
    """Numbers, tensors, arrays and generators. None if it has more than those, flags and text."""
    pending: list[Any] = [value]
    found = []
    for each in pending:  # which grows
        if hides_class(each) or len(pending) > MOST_PARTS:
            return None
        if isinstance(each, np.ndarray) and each.dtype.hasobject:
            return None
        if isinstance(each, (numbers.Number, Tensor, np.ndarray, *GENERATORS)):
            found += [] if type(each) is bool else [each]
        elif isinstance(each, nn.Module):
            pending += [*each.parameters(), *each.buffers()]
        elif isinstance(each, COLLECTIONS) and len(each) <= MOST_PARTS:
            found += [] if each else [0]
            pending += [*each, *each.values()] if isinstance(each, dict) else each
        elif not callable(each) and not is_harmless(each) and has_only_attributes(each):
            pending += vars(each).values()
        elif not isinstance(each, SCALARS):
            return None
    return found


def is_numeric(value: object) -> bool:
    return bool(_numbers_in(value))


def size_of(value: object) -> int:
    """Of its tensors and arrays, in bytes."""
    parts = _numbers_in(value) or ()
    return sum(bytes_in(k) if isinstance(k, Tensor) else getattr(k, "nbytes", 0) for k in parts)


def has_only_integers(value: object) -> bool:
    return all(type(each) is int for each in _numbers_in(value) or ())


def may_describe_process(value: object) -> bool:
    """As a descriptor, a rank or a version does: it has only integers, and is no list or dict."""
    is_mutable = isinstance(value, COLLECTIONS) and not isinstance(value, tuple)
    return not is_mutable and has_only_integers(value)
