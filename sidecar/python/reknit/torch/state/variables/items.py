"""Collections whose items a loop may change, at any depth."""

import operator
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ...._core.errors import UsageError
from ...data.carried import pickled
from ..adapters import GENERATORS
from . import input_files
from .fingerprints import (
    COLLECTIONS,
    SCALARS,
    cost_of,
    digests_of,
    digests_of_arrays,
    fingerprint,
    hides_class,
    lies_in_file,
    version_of,
)
from .iterators import is_iterator
from .watched import DATA, Watched

_ITEM_BYTES = 512  # take as long to hash as an item to compare


class _Nested(NamedTuple):
    parts: list[Any]
    marks: list[Any]
    cost: int
    iterators: list[object]


def _other_than_scalars(items: list[Any]) -> list[Any]:
    kinds = {kind for kind in set(map(type, items)) if not issubclass(kind, SCALARS)}
    return [each for each in items if type(each) in kinds] if kinds else []


def holds_objects(value: object) -> bool:
    """Whether it is an array with items that can change, such as lists."""
    is_array = isinstance(value, np.ndarray) and value.dtype == object
    return is_array and bool(_other_than_scalars(_items_of(value)))


def _items_of(collection: Any) -> list[Any]:
    if isinstance(collection, np.ndarray):
        return [*collection.flat]
    return [*collection, *collection.values()] if isinstance(collection, dict) else [*collection]


def _differ(before: list[Any], now: list[Any]) -> bool:
    return len(before) != len(now) or any(map(operator.is_not, before, now))


def is_writable_array(value: object) -> bool:
    is_array = isinstance(value, np.ndarray) and not isinstance(value, np.memmap)
    return is_array and value.flags.writeable  # type: ignore[attr-defined]


class Items(Watched):
    """A list, tuple, dict, set or deque, or an array of objects."""

    def __init__(
        self, name: str, collection: Any, attributes_of: Callable[[Any], Any] | None
    ) -> None:
        """Without `attributes_of`, what is inside its items is watched by others."""
        self._name, self._collection, self._attributes_of = name, collection, attributes_of
        self._in_files: dict[int, bool] = {}
        self._initial = self._look_inside()

    def can_change(self) -> bool:
        return bool(self._initial.marks) or not isinstance(self._collection, tuple)

    def iterators(self) -> list[object]:
        return self._initial.iterators

    @property
    def cost(self) -> int:
        return 0 if self.changed else self._initial.cost

    def sample(self) -> object:
        return fingerprint(self._collection, samples=True)

    def look(self) -> None:
        if self.changed:
            return
        if self._initial.marks:
            now = self._look_inside()
            self.changed = now.marks != self._initial.marks or _differ(
                now.parts, self._initial.parts
            )
        else:
            self.changed = _differ(self._initial.parts, _items_of(self._collection))
        if self.changed and isinstance(self._collection, tuple):
            raise UsageError(
                f"the loop changes something inside the long tuple `{self._name}`, and a "
                "restarted rank would lose that: make it a list"
            )

    def _look_inside(self) -> _Nested:
        parts = _items_of(self._collection)
        marks: list[Any] = []
        tensors, arrays, iterators, entered = [], [], [], set()
        pending = _other_than_scalars(parts) if self._attributes_of else []
        for each in pending:  # which grows
            if id(each) in entered or hides_class(each):
                continue
            entered.add(id(each))
            if (inner := self._parts_of(each)) is not None:
                parts += inner
                pending += _other_than_scalars(inner)
                marks.append(len(parts))
            elif isinstance(each, Tensor):
                marks.append(version_of(each))
                if id(each) not in self._in_files:
                    self._in_files[id(each)] = lies_in_file(each)
                tensors += [] if self._in_files[id(each)] else [each]
            elif is_writable_array(each):
                arrays.append(each)
            elif isinstance(each, GENERATORS):
                marks.append(zlib.crc32(pickled(each)))
            elif is_iterator(each) or input_files.is_input(each):
                iterators.append(each)
                marks.append(None if is_iterator(each) else input_files.position_of(each))
        marks += digests_of_arrays(arrays)
        digests = digests_of(tensors)
        size = sum(map(cost_of, tensors + arrays)) + (len(parts) + 16 * len(marks)) * _ITEM_BYTES
        return _Nested(parts, marks + digests, size, iterators)

    def _parts_of(self, value: Any) -> list[Any] | None:
        if isinstance(value, COLLECTIONS) or holds_objects(value):
            return _items_of(value)
        if isinstance(value, nn.Module):
            return [*value.parameters(), *value.buffers()]
        if isinstance(value, (*DATA, Tensor, type)) or not self._attributes_of:
            return None
        attributes = self._attributes_of(value)
        return None if attributes is None else [*attributes.values()]

    def take(self) -> Any:
        items = self._collection
        return dict(items) if isinstance(items, dict) else _items_of(items)

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        items, saved = self._collection, settle(saved, self.take())
        self.changed = True
        if isinstance(items, np.ndarray):
            was_writable, items.flags.writeable = items.flags.writeable, True  # as pandas' is not
            for place, item in zip(np.ndindex(items.shape), saved, strict=True):
                items[place] = item
            items.flags.writeable = was_writable
            return
        items.clear()
        if isinstance(items, dict):
            for key, value in saved.items():
                items[key] = value
        else:
            (items.update if isinstance(items, set) else items.extend)(saved)
