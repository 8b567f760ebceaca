"""Cheap, exact records of what dicts hold, and of how tensors are laid out.

They are taken at every step, while a GPU may be idle, so their loops are left to the built-ins.
"""

import operator
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

_DICTS = frozenset({dict, OrderedDict, defaultdict})
_VALUES = operator.methodcaller("values")
_FORM = operator.attrgetter("shape", "dtype", "requires_grad", "is_cpu")


def are_dicts(values: Iterable[object]) -> bool:
    """Another kind of mapping may make up its items."""
    return _DICTS.issuperset(map(type, values))


class Snapshot:
    """Two are equal if their dicts held the very same keys and values, and `others` were the same.

    It keeps those alive, so that no new object can be taken for one of them.
    """

    def __init__(self, dicts: Sequence[Any], others: Iterable[object] = ()) -> None:
        self._lengths = [*map(len, dicts)]
        filled = [*filter(None, dicts)]
        self.values = [*chain.from_iterable(map(_VALUES, filled))]
        self._objects = [*others, *chain.from_iterable(filled), *self.values]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Snapshot)
            and self._lengths == other._lengths
            and len(self._objects) == len(other._objects)
            and all(map(operator.is_, self._objects, other._objects))
        )


class Forms:
    """All that a checkpoint says of ordinary tensors, but for their contents."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [*tensors]
        self._forms = [*self._now()]

    def are_unchanged(self) -> bool:
        return all(map(operator.eq, self._now(), self._forms))

    def _now(self) -> Iterator[object]:
        return chain(map(_FORM, self._tensors), map(Tensor.stride, self._tensors))
