"""Keeps what changes in a data set, transform or collator, such as a curriculum's level.

It can also go back to an earlier state, in which a batch was loaded or a loader's workers began.
Small values are compared whole each time. Large ones from set-up are left to the watch of the
script's variables, so the data itself costs nothing.
"""

import copy
import itertools
import os
from collections.abc import Callable, Collection, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..._launch import reports
from ..state.adapters import GENERATORS, adapter_for
from ..state.variables.fingerprints import hides_class
from .loading_code import Uses, counters_beside_caches, uses_of
from .pickles import ARRAYS, COLLECTIONS, checksum_of, pickled, pickled_data, unpickled
from .places import Place, Reach, Values, owner_of

_SMALL_BYTES = 1 << 14
MEDIUM_BYTES = 1 << 20
MOST_BYTES = 1 << 24  # more is a data set's next shard, and too much for each checkpoint

_PLAIN = (int, float, str, np.number, np.bool_, type(None))
_DATA = (*ARRAYS, *COLLECTIONS)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_ABSENT = object()

# How an attribute differs from set-up's, and what goes with that.
_VALUE = "value"
_PID = "pid"  # this process's, by which a collator tells that it has made its generator
_NAME = "name"  # of another object that set-up makes
_NEW, _IN_PLACE = "new", "in place"  # a pickle
_LOST = "lost"  # a checksum, or None
_CACHE = "cache"
Changes = dict[str, tuple[str, Any]]


class Surroundings(Protocol):
    """The objects that a restarted rank's set-up makes too, and those of them that are watched."""

    names: dict[int, str]
    known: dict[str, Any]

    def has_changed(self, value: object, *, look: bool = False) -> bool | None:
        """None if it is not watched."""

    def generators(self) -> list[object]:
        """Those that are restored with the variables."""


class Nothing:
    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self.known: dict[str, Any] = {}

    def has_changed(self, value: object, *, look: bool = False) -> bool | None:
        return None

    def generators(self) -> list[object]:
        return []


class DataAttributes:
    def __init__(
        self,
        name: str,
        holder: object,
        most: int,
        *,
        is_late: bool = False,
        settings: dict[str, Place] | None = None,
    ) -> None:
        """It saves assigned values of up to `most` bytes. All the data of a holder that `is_late`
        counts as assigned, since the loop has made it, and may make it otherwise after a restart.
        """
        self.name, self.holder, self._most, self.is_late = name, holder, most, is_late
        self.around: Surroundings = Nothing()
        reach = Reach(holder)
        stores = reach.stores()
        places = stores | (settings or {})
        self.values: MutableMapping[str, Any] = Values(holder, places) if places else vars(holder)
        # The loop's variables have those too, but not as they were when the workers began.
        self.settings: DataAttributes | None = None
        if found := reach.settings():
            self.settings = DataAttributes(name, SimpleNamespace(), _SMALL_BYTES, settings=found)
        self._owners = {key: owner_of(place) for key, place in places.items()}
        self._skipped = _OF_EVERY_MODULE if isinstance(holder, nn.Module) else ()
        kind: type = type(holder)
        self.uses = Uses(uses_of(kind).changed | stores.keys(), uses_of(kind).read | places.keys())
        self._loaded = set(self.uses.changed)
        counters = counters_beside_caches(kind)
        self._counters = {key for key in counters if type(getattr(holder, key, None)) is int}
        self._first = {
            key: value for key, value in self.values.items() if not (is_late and _is_data(value))
        }
        self._small = {
            key: stored
            for key, value in self._first.items()
            if issubclass(type(value), _DATA)
            and (stored := pickled_data(value, self._limit(key, value)))
        }
        self._large: dict[str, bytes | None] = {}  # as set-up has made them, on a restarted rank
        self._assigned: dict[str, tuple[Any, Any, tuple[str, Any]]] = {}  # as last described
        self._let_go: set[str] = set()
        self._lacked: set[str] = set()  # caches, of which this restarted rank has only a part
        self._owed: Changes = {}

    def take(self, *, large: bool = False, look: bool = False) -> Changes:
        """With `large`, also of the watched values that have changed, if loading reads them.

        What loading sets in one object is kept only as a whole, as a flag must not come back
        without the handle or the cache that it marks.
        """
        changes = {}
        for key, value in self.values.items():
            if key in self._skipped or hides_class(value):
                continue
            if value is not self._first.get(key, _ABSENT):
                change: Any = self._describe_assigned(key, value)
                is_stale = look and change[0] == _LOST and key in self.uses.read
                if is_stale and self.around.has_changed(value, look=True):
                    change = _LOST, checksum_of(value, self.around.names)
            elif isinstance(value, GENERATORS):  # which set-up may not have seeded
                change = (stored := pickled(value)) and (_IN_PLACE, stored)
            elif key in self._small:
                change = self._describe_small(key, value)
            elif isinstance(value, _DATA):
                change = self._describe_large(key, value, large, look)
            else:
                continue
            if change:
                changes[key] = change
        left_out = (
            key for key in self._loaded & changes.keys() if changes[key][0] in (_LOST, _CACHE)
        )
        if owners := {self._owners.get(key) for key in (*left_out, *self._lacked)}:
            for key in (self._loaded - self._counters) & self.values.keys():
                if self._owners.get(key) in owners and not isinstance(self.values[key], GENERATORS):
                    changes[key] = _CACHE, None
        return changes

    def caches(self) -> list[str]:
        return [key for key, (how, _) in self.take().items() if how == _CACHE]

    def loaded(self) -> set[str]:
        """What loading changes and reads."""
        return {*self.caches(), *self._loaded} & self.uses.read & self.values.keys()

    def among_variables(self) -> set[str]:
        """Those of its caches that a checkpoint has all the same, as the script's variables."""
        return {key for key in self.caches() if self.around.has_changed(self.values[key])}

    def checksums(self) -> dict[str, int | None]:
        """Of what has changed, but for caches."""
        changes = self.take(large=True, look=True).items()
        return {key: checksum_of(change) for key, change in changes if change[0] != _CACHE}

    def _limit(self, key: str, value: object) -> int:
        is_quick = key in self._loaded and isinstance(value, ARRAYS)
        return MEDIUM_BYTES if is_quick else _SMALL_BYTES

    def _describe_small(self, key: str, value: Any) -> Any:
        if stored := pickled_data(value, self._limit(key, value)):
            return None if stored == self._small.get(key) else (_IN_PLACE, stored)
        self._large[key] = self._small.pop(key)
        if self.around.has_changed(value, look=True) is None:  # so only loading reaches it
            self._loaded.add(key)
        return self._describe_large(key, value, False, False)

    def _describe_large(self, key: str, value: Any, wanted: bool, look: bool) -> Any:
        if key in self._loaded:
            return _CACHE, None
        if not (wanted and key in self.uses.read and self.around.has_changed(value, look=look)):
            return None
        if stored := pickled_data(value, MOST_BYTES):
            return _IN_PLACE, stored
        return (_LOST, checksum_of(value)) if look else (_CACHE, None)

    def _describe_assigned(self, key: str, value: Any) -> tuple[str, Any]:
        if type(value) is int and "pid" in key.lower() and value == os.getpid():
            return _PID, None
        is_long = isinstance(value, str) and len(value) > _SMALL_BYTES  # as a whole corpus is
        if isinstance(value, _PLAIN) and not is_long:
            return _VALUE, value
        if name := self.around.names.get(id(value)):
            return _NAME, name
        before, items, change = self._assigned.get(key, (_ABSENT, None, ("", None)))
        if value is before and (change[0] == _LOST or (items is not None and items == value)):
            return change
        is_flat = type(value) is list and all(map(_is_constant, value))
        most = self._most
        if key in self._loaded or (self.is_late and not (is_flat or _is_arrays(value))):
            most = self._limit(key, value)
        if stored := pickled(value, most, self.around.names):
            change = _NEW, stored
        else:
            change = _LOST, None if key in self._loaded else checksum_of(value, self.around.names)
            if key in self._first and key not in self._small:  # or a shard would never be freed
                self._let_go.add(key)
                del self._first[key]
        self._assigned[key] = value, copy.copy(value) if is_flat and stored else None, change
        return change

    def put(self, changes: Changes, *, large: bool = False, look: bool = False) -> None:
        """Call `check_set_again` once the script has had its chance."""
        for key in self.uses.read & self._first.keys() - self._small.keys() - self._large.keys():
            first = self._first[key]
            if issubclass(type(first), _DATA) and self.around.has_changed(first) is False:
                self._large[key] = pickled_data(first, MOST_BYTES)  # before it is restored
        if not large:
            caches = {key for key, (how, _) in changes.items() if how == _CACHE}
            self._lacked |= {k for k in caches if not isinstance(self.values.get(k), GENERATORS)}
            self._loaded |= self._lacked
        now, self._owed = self.take(large=large, look=look), {}
        for key in sorted(changes.keys() | now.keys()):
            how, saved = changes.get(key, ("", None))
            present = now.get(key, ("", None))
            if _CACHE in (how, present[0]):
                continue
            if how == _LOST:
                self._owed[key] = how, saved
            elif how in (_VALUE, _PID):
                self.values[key] = saved if how == _VALUE else os.getpid()
            elif present[0] != _VALUE and (how, saved) == present:
                continue
            elif how == _NAME and saved in self.around.known:
                self.values[key] = self.around.known[saved]
            elif how == _NEW:
                self.values[key] = unpickled(saved, self.around.known)
            elif key in self._first:
                self._put_first(key, saved, is_changed=present[0] in (_IN_PLACE, _LOST))
            elif how or key in self._let_go:
                self._owed[key] = "", None
            elif not isinstance(self.values[key], GENERATORS):
                del self.values[key]
            else:
                self.values[key] = None  # as a class has it that makes one at its first use

    def _put_first(self, key: str, saved: bytes | None, *, is_changed: bool) -> None:
        first, is_in_use = self._first[key], self.values.get(key) is self._first[key]
        if stored := saved or self._small.get(key) or (is_in_use and self._large.get(key)):
            self.values[key] = filled(first, unpickled(stored))
        elif is_in_use and is_changed:
            self._owed[key] = "", None
        else:
            self.values[key] = first

    def check_set_again(self, cure: str, *, to_the_same: bool = True, look: bool = False) -> None:
        """Fails the job unless the script itself has set what could not be saved."""
        owed, self._owed = self._owed, {}
        now = self.take(large=look, look=look) if owed else {}
        if lost := [
            f"`{self.name}.{key}`"
            for key, change in owed.items()
            if not (change[0] and key in now and (now[key] == change or not to_the_same))
        ]:
            reports.fail_job(
                f"the loop has set {', '.join(lost)}, which a restarted rank has lost, as that is "
                f"too large to save or cannot be pickled: {cure}"
            )

    def keeping_objects(self) -> Callable[[], None]:
        """Returns what puts back the present state, with the very objects that it has."""
        values, changes, owed = dict(self.values), self.take(large=True, look=True), self._owed

        def put_back() -> None:
            earlier = values | {key: self.values[key] for key in self.caches()}
            for key in self.values.keys() - earlier.keys():
                del self.values[key]
            self.values.update(earlier)
            self.put(changes, large=True, look=True)
            self._owed = owed

        return put_back

    def take_among_variables(self, shared: Collection[int]) -> Changes:
        """Their pickle has the `shared` objects anyway, and set-up's generators."""
        changes = self.take()
        for key, (how, _) in [*changes.items()]:
            value = self.values[key]
            if how in (_NEW, _LOST) and id(value) in shared and isinstance(value, _DATA):
                changes[key] = _VALUE, value
            elif how == _IN_PLACE and isinstance(value, GENERATORS):
                changes[key] = _CACHE, None
        return changes


def _is_data(value: Any) -> bool:
    """By its first items. A list of transforms is not."""
    if not isinstance(value, COLLECTIONS):
        return isinstance(value, (*_PLAIN, *ARRAYS))
    items = itertools.islice(value.values() if isinstance(value, dict) else value, 16)
    return all(isinstance(each, (*_PLAIN, *_DATA)) for each in items)


def _is_constant(value: object) -> bool:
    return isinstance(value, _PLAIN) or (type(value) is tuple and all(map(_is_constant, value)))


def _is_arrays(value: Any) -> bool:
    """As a TensorDataset has."""
    return isinstance(value, ARRAYS) or (type(value) is tuple and all(map(_is_arrays, value)))


def filled(target: Any, value: Any) -> Any:
    """In place where it can be, as others may refer to it."""
    if type(target) is not type(value):
        return value
    if isinstance(value, GENERATORS) and (adapter := adapter_for(target)):
        adapter.put(target, adapter.take(value))
    elif isinstance(value, ARRAYS):
        if (target.shape, target.dtype) != (value.shape, value.dtype):
            return value
        is_equal = torch.equal if isinstance(value, Tensor) else np.array_equal
        if not is_equal(target, value):  # type: ignore[arg-type]  # it may be read-only
            (target.detach() if isinstance(value, Tensor) else target)[...] = value
    elif isinstance(value, tuple):
        items = [*map(filled, target, value)]
        is_same = [*map(id, items)] == [*map(id, target)] or pickled(target) == pickled(value)
        return target if is_same else value
    elif isinstance(value, Mapping):
        target.clear()
        for key, each in value.items():  # a Counter's `update` adds
            target[key] = each
    elif isinstance(value, COLLECTIONS):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(value)
    else:
        return value
    return target
