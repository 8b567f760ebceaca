"""Checks users' arguments, and puts them as libreknit takes them."""

import operator
from collections.abc import Mapping, Set
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._errors import UsageError

Array = NDArray[Any]

# In the order of reknit_type and reknit_op.
_INTEGERS = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u"))
_TYPES = ("bool", *_INTEGERS, "float16", "bfloat16", "float32", "float64")
_OPS = ("sum", "avg", "prod", "min", "max", "and", "or", "xor")

_type_codes: dict[np.dtype[Any], int] = {}  # a cache, as dtype.name is slow


def type_code(dtype: np.dtype[Any]) -> int:
    code = _type_codes.get(dtype)
    if code is None:
        if dtype.name not in _TYPES:
            raise UsageError(f"arrays of {dtype} are not supported, only {', '.join(_TYPES)}")
        code = _type_codes[dtype] = _TYPES.index(dtype.name)
    return code


def op_code(op: str) -> int:
    try:
        return _OPS.index(op.lower())
    except (AttributeError, ValueError):
        raise UsageError(f"unknown operator {op!r}: use one of {', '.join(_OPS)}") from None


def index_below(limit: int, value: SupportsIndex, what: str) -> int:
    try:
        if 0 <= (number := operator.index(value)) < limit:
            return number
    except TypeError:
        pass
    raise UsageError(f"{what} must be an integer from 0 to {limit - 1}, not {value!r}")


def plain(array: ArrayLike) -> Array:
    """The array in C order and this machine's byte order: itself, or else a copy."""
    if not isinstance(array, np.ndarray):
        array = np.asarray(array)
    if array.flags.c_contiguous and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def check_writable(array: object, call: str) -> None:
    if not isinstance(array, np.ndarray):
        kind = type(array).__name__
        raise UsageError(f"{call} works in place, so it needs a NumPy array, not a {kind}")
    if not array.flags.writeable:
        raise UsageError(f"{call} works in place, and this array is read-only: pass a copy")


def describe(value: object) -> str:
    """A must_match value as text that is whole, and does not depend on the order of hashing."""
    if isinstance(value, np.ndarray):
        return describe(value.tolist())
    if isinstance(value, Mapping):
        return describe({f"{describe(key)}: {describe(item)}" for key, item in value.items()})
    if isinstance(value, Set):
        return "{" + ", ".join(sorted(map(describe, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(describe, value)) + "]"
    return str(value)
