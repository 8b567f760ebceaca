"""The variables as an epoch's first lines found them.

A rank that resumes inside the epoch runs those lines again. A second restore undoes their effects,
but not what they have put into a loader that they make, so they must read what they first did.
"""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import Tensor

from ...data.attributes import MOST_BYTES
from .assignments import Cell, LayerAttributes, Names
from .items import Items
from .pickling import Pickled, Pickler
from .tensors import Tensors
from .watched import ABSENT, DATA, ByAdapter, OfDataSet, Position, Watched

_PLAIN = (Names, LayerAttributes, Cell, Items, ByAdapter, OfDataSet, Position, Tensors)


def can_go_back(watched: Watched) -> bool:
    """Whether it is cheap to look at, and `put` takes an older value as well as a newer."""
    return type(watched) in _PLAIN and not watched.is_costly


def snapshot_of(values: Mapping[Hashable, Any], new_pickler: Callable[[], Pickler]) -> Pickled:
    """It has the smallest that fit, and ABSENT for the others."""
    sizes = {key: _size_of(value, new_pickler()) for key, value in values.items()}
    kept, room = dict.fromkeys(values, ABSENT), MOST_BYTES
    for key in sorted(sizes, key=sizes.__getitem__):
        if (room := room - sizes[key]) >= 0:
            kept[key] = values[key]
    data, outside = new_pickler().pickled(kept)
    return data, [k.detach().clone() if isinstance(k, Tensor) else copy.copy(k) for k in outside]


def _size_of(value: object, pickler: Pickler) -> int:
    """A loader always fits, as a restarted rank would otherwise read the one from set-up."""
    try:
        data, outside = pickler.pickled(value)
        size = len(data) + sum(len(k) if isinstance(k, bytes) else k.nbytes for k in outside)
    except Exception:
        return MOST_BYTES + 1
    return 0 if issubclass(type(value), DATA) else size
