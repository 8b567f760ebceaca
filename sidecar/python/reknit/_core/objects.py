"""Starts the calls whose receivers know no shapes in advance, and which therefore send pickles.

To the sidecars they are all uneven exchanges of bytes. Each pickle has a tag, which shows whether
the ranks agree on the call and its root.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import numpy_calls, pickling
from .arguments import Array, Blocks, as_list, type_code
from .errors import MismatchError
from .lazy_numpy import np
from .numpy_calls import Caller
from .session import Work

# A tag is one of these, plus the root.
_ALLGATHER, _BROADCAST, _SCATTER = 0, 1, 2**32


def _describe(tag: int | None, plain_call: str) -> str:
    if tag is None:
        return f"{plain_call}(uint8[*, 1])"
    if tag >= _SCATTER:
        return f"scatter(root={tag - _SCATTER})"
    return f"broadcast_object(root={tag - _BROADCAST})" if tag else "allgather_object()"


def _check_agreement(blocks: Mapping[int, Array], plain_call: str) -> None:
    tags = {rank: pickling.tag_of(block) for rank, block in blocks.items()}
    lowest = min(tags)
    for rank, other in tags.items():
        if other != tags[lowest]:
            raise MismatchError(
                f"calls disagree: rank {lowest} called {_describe(tags[lowest], plain_call)}, "
                f"but rank {rank} called {_describe(other, plain_call)}"
            )


def allgather(caller: Caller, value: object) -> Work[list[Any]]:
    def unpack(blocks: dict[int, Array]) -> list[Any]:
        _check_agreement(blocks, "allgather")
        values = {rank: pickling.unpack(block) for rank, block in blocks.items()}
        return numpy_calls.by_rank(caller.size, values)

    packed = pickling.pack(value, caller.session.allocate, _ALLGATHER)
    return numpy_calls.gather(caller, packed, None, unpack)


def broadcast(caller: Caller, value: object, root: int) -> Work[Any]:
    def unpack(blocks: dict[int, Array]) -> Any:
        _check_agreement(blocks, "allgather")
        return pickling.unpack(blocks[root if root in blocks else min(blocks)])

    packed = pickling.pack(value, caller.session.allocate, _BROADCAST + root)
    return numpy_calls.gather(caller, packed, None, unpack)


def scatter(caller: Caller, blocks: Blocks | None, root: int) -> Work[Array]:
    def unpack(received: list[Array]) -> Any:
        _check_agreement(dict(enumerate(received)), "alltoall")
        return pickling.unpack(received[root])

    def pack(value: object) -> Array:
        return pickling.pack(value, lambda size: np.empty(size, np.uint8), _SCATTER + root)

    if root == caller.rank:
        arrays = as_list(blocks, caller.size, "scatter")
        for array in arrays:
            type_code(array.dtype)
        packed = [pack(array) for array in arrays]
    else:
        packed = [pack(None)] * caller.size
    return numpy_calls.exchange_rows(
        caller, np.concatenate(packed), [len(each) for each in packed], unpack
    )
