"""Checks users' arguments, and puts them as libreknit takes them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, SupportsIndex

from .errors import UsageError
from .lazy_numpy import np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    Array = NDArray[Any]
    Blocks = Sequence[ArrayLike] | Array  # a list by rank, or one array to divide
else:
    Array = Blocks = Any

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


def indices_below(limit: int, values: Iterable[SupportsIndex], what: str) -> list[int]:
    if not isinstance(values, Iterable):
        raise UsageError(f"{what} must be a list of integers, not {values!r}")
    return [index_below(limit, value, f"each of {what}") for value in values]


def int32(value: SupportsIndex, what: str) -> int:
    try:
        if -(2**31) <= (number := operator.index(value)) < 2**31:
            return number
    except TypeError:
        pass
    raise UsageError(f"{what} must be an integer of at most 32 bits, not {value!r}")


def is_on_device(array: object) -> bool:
    return not isinstance(array, np.ndarray) and hasattr(array, "__cuda_array_interface__")


def plain(array: ArrayLike) -> Array:
    """The array in C order and this machine's byte order: itself, or else a copy."""
    if not isinstance(array, np.ndarray):
        if is_on_device(array):
            raise UsageError(
                "on the device this call has no view and makes no array: use on_stream(stream), "
                "whose calls fill `out`"
            )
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


def block_rows(
    array: Array, size: int, call: str, counts: Iterable[SupportsIndex] | None = None
) -> list[int]:
    """The length of each rank's block along axis 0. By default, as in numpy.array_split."""
    if array.ndim == 0:
        raise UsageError(f"{call} divides an array along axis 0, and a scalar has none")
    if counts is None:
        return [len(array) // size + (rank < len(array) % size) for rank in range(size)]
    rows = indices_below(len(array) + 1, counts, "counts")
    if len(rows) != size or sum(rows) != len(array):
        raise UsageError(f"{call} needs {size} counts that add up to {len(array)}, not {rows}")
    return rows


def as_list(blocks: Blocks | None, size: int, call: str) -> list[Array]:
    if isinstance(blocks, np.ndarray):
        return np.split(blocks, np.cumsum(block_rows(blocks, size, call))[:-1])
    if not isinstance(blocks, Sequence):
        raise UsageError(
            f"{call} needs a list of arrays or an array, not a {type(blocks).__name__}"
        )
    if len(blocks) != size:
        raise UsageError(f"{call} needs a block for each of the {size} ranks, not {len(blocks)}")
    return [plain(block) for block in blocks]


def joined(blocks: Blocks | None, size: int, call: str) -> tuple[Array, list[int]]:
    """The blocks in one plain array, and the length of each. A scalar counts as one row."""
    if isinstance(blocks, np.ndarray):
        return plain(blocks), block_rows(blocks, size, call)
    arrays = [np.atleast_1d(block) for block in as_list(blocks, size, call)]
    for rank, array in enumerate(arrays):
        if (array.dtype, array.shape[1:]) != (arrays[0].dtype, arrays[0].shape[1:]):
            raise UsageError(
                f"the blocks of {call} may differ only in their first dimension, but rank 0's is "
                f"{arrays[0].dtype}{list(arrays[0].shape)} and rank {rank}'s is "
                f"{array.dtype}{list(array.shape)}"
            )
    return plain(np.concatenate(arrays)), [len(array) for array in arrays]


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
