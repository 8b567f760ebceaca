"""Watches the objects that a loop can reach at its start, for those that it changes in place.

A restarted rank's set-up makes them all again. So one that has not changed needs no saving, however
large it is, and a new job's settings are not overwritten by a stored checkpoint.
"""

import argparse
import copy
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..adapters import GENERATORS, Adapter, adapter_for
from .bytecode import globals_of, may_write_unseen
from .fingerprints import (
    COLLECTIONS,
    SCALARS,
    digest_of,
    fingerprint,
    has_own_memory,
    sampled_digest_of,
    spread,
    version_of,
)
from .frames import Script
from .iterators import is_iterator

# `batches` restores these, and a data set's caches change nothing.
DATA = (DataLoader, Dataset, Sampler)

_MOST_ENTERED = 128  # a longer collection is taken for data, and watched as a whole
_MOST_TENSORS = 4096  # in a collection, that are saved one by one
_MOST_NESTED = (
    1 << 17
)  # objects inside a long collection's items; of more, only a sample is watched
_ITEM_BYTES = 512  # take as long to hash as an item to compare
_DEEPEST = 12
_ABSENT = object()


class Watched:
    changed = False  # for good, as the next restart begins from set-up again

    @property
    def cost(self) -> int:
        """Of a `look`, in bytes that take as long to hash."""
        return 0

    def look(self) -> None:
        """Sets `changed` if it has."""

    def take(self) -> Any:
        raise NotImplementedError

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        """`settle` makes the value to store from a saved one and the present one."""
        raise NotImplementedError


class Names(Watched):
    """An object's attributes, or a module's globals. Only those that were set anew are saved."""

    def __init__(self, values: dict[str, Any], names: set[str] | None = None) -> None:
        self.values, self.names = values, names
        self._initial = dict(values) if names is None else {}
        self._set: set[str] = set()

    def add(self, name: str) -> None:
        assert self.names is not None
        self.names.add(name)
        self._initial[name] = self.values.get(name, _ABSENT)

    def look(self) -> None:
        for name in list(self.values) if self.names is None else self.names:
            if self.values.get(name, _ABSENT) is not self._initial.get(name, _ABSENT):
                self._set.add(name)
                self._initial.pop(name, None)

    @property
    def changed(self) -> bool:  # type: ignore[override]
        return bool(self._set)

    def take(self) -> Any:
        return {name: self.values[name] for name in sorted(self._set) if name in self.values}

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        self.values.update(settle(saved, self.values))
        self._set.update(saved)


class Cell(Watched):
    """A variable that a nested function shares."""

    def __init__(self, cell: CellType) -> None:
        self._cell, self._initial = cell, _held_by(cell)

    def look(self) -> None:
        self.changed |= _held_by(self._cell) is not self._initial

    def take(self) -> Any:
        return {} if (value := _held_by(self._cell)) is _ABSENT else {"value": value}

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        self.changed = True
        for value in settle(saved, self.take()).values():
            self._cell.cell_contents = value


def _held_by(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


class _Nested(NamedTuple):
    parts: list[Any]
    marks: list[int]
    cost: int


def _items_of(collection: Any) -> list[Any]:
    return [*collection, *collection.values()] if isinstance(collection, dict) else [*collection]


def _differ(before: list[Any], now: list[Any]) -> bool:
    return len(before) != len(now) or any(map(operator.is_not, before, now))


def _is_writable_array(value: object) -> bool:
    is_array = isinstance(value, np.ndarray) and not isinstance(value, np.memmap)
    return is_array and value.flags.writeable  # type: ignore[attr-defined]


class Items(Watched):
    """A list, dict, set or deque."""

    def __init__(self, collection: Any, is_open: Callable[[object], bool]) -> None:
        """What is inside the items of a short one is watched by others."""
        self._collection, self._is_open = collection, is_open
        self._items = _items_of(collection)
        kinds = {*map(type, self._items)} if len(collection) > _MOST_ENTERED else ()
        is_flat = all(issubclass(kind, SCALARS) for kind in kinds)
        self._nested = None if is_flat else self._look_inside()
        self._sample = None if is_flat or self._nested else fingerprint(collection)

    @property
    def cost(self) -> int:
        nested = self._nested.cost if self._nested else 0
        return 0 if self.changed else len(self._items) * _ITEM_BYTES + nested

    def look(self) -> None:
        if self.changed:
            return
        self.changed = _differ(self._items, _items_of(self._collection))
        if self._nested and not self.changed:
            now = self._look_inside()
            self.changed = (
                not now or now.marks != self._nested.marks or _differ(now.parts, self._nested.parts)
            )
        elif self._sample is not None:
            self.changed |= fingerprint(self._collection) != self._sample

    def _look_inside(self) -> "_Nested | None":
        """None if there is too much."""
        parts, marks, size = list(self._items), [], 0
        entered: set[int] = set()
        for each in parts:  # which grows
            if len(parts) > _MOST_NESTED:
                return None
            if isinstance(each, SCALARS) or id(each) in entered:
                continue
            entered.add(id(each))
            if isinstance(each, Tensor):
                marks.append(version_of(each))
            elif _is_writable_array(each):
                marks.append(digest_of(each))
                size += each.nbytes
            elif isinstance(each, COLLECTIONS) or (
                not isinstance(each, (*DATA, nn.Module, type)) and self._is_open(each)
            ):
                parts += _items_of(each if isinstance(each, COLLECTIONS) else vars(each))
                marks.append(len(parts))
        return _Nested(parts, marks, size + (len(parts) + 8 * len(marks)) * 8 * _ITEM_BYTES)

    def take(self) -> Any:
        return dict(self._collection) if isinstance(self._collection, dict) else [*self._collection]

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        items, saved = self._collection, settle(saved, self.take())
        self.changed = True
        items.clear()
        if isinstance(items, dict):
            for key, value in saved.items():
                items[key] = value
        else:
            (items.update if isinstance(items, set) else items.extend)(saved)


class ByAdapter(Watched):
    """A random generator, or an array."""

    def __init__(self, value: Any, adapter: Adapter) -> None:
        self.value, self.adapter = value, adapter
        self.changed = adapter.is_random
        self._initial = None if self.changed else digest_of(value)

    @property
    def cost(self) -> int:
        return 0 if self.changed else int(self.value.nbytes)

    def look(self) -> None:
        self.changed = self.changed or digest_of(self.value) != self._initial

    def take(self) -> Any:
        return self.adapter.take(self.value)

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        self.changed = True
        self.adapter.put(self.value, saved)


class Tensors(Watched):
    """Those of one model or collection. A few stand for all, where no version shows a change."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self.written: dict[str, Tensor] = {}
        self.has_new_contents = False
        self._versions = {name: version_of(tensor) for name, tensor in tensors.items()}
        self._contents = {name: sampled_digest_of(tensors[name]) for name in spread([*tensors], 3)}
        self._digests: dict[str, int] = {}

    def watch_every_element(self) -> None:
        self._digests = {
            name: digest_of(t) for name, t in self.tensors.items() if has_own_memory(t)
        }

    @property
    def cost(self) -> int:
        return sum(self.tensors[name].nbytes for name in self._digests if name not in self.written)

    def look(self) -> None:
        if self.has_new_contents and len(self.written) == len(self.tensors):
            return
        for name, version in self._versions.items():
            if version_of(self.tensors[name]) != version:
                self.written[name] = self.tensors[name]
        for name, contents in self._contents.items():
            is_known = self.has_new_contents and name in self.written
            if not is_known and sampled_digest_of(self.tensors[name]) != contents:
                self.has_new_contents = True
                if name not in self.written:
                    self.written = dict(self.tensors)
        for name, digest in self._digests.items():
            if name not in self.written and digest_of(self.tensors[name]) != digest:
                self.written[name], self.has_new_contents = self.tensors[name], True
        self.changed = bool(self.written)

    def take(self) -> Any:
        return self.has_new_contents, [(name, Contents(t)) for name, t in self.written.items()]

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        self.changed, self.has_new_contents = True, saved[0]
        for name, value in saved[1]:
            if (tensor := self.tensors.get(name)) is None:
                continue
            self.written[name] = tensor
            if value is not tensor:  # which it is if it will be borrowed
                adapter = adapter_for(tensor)
                assert adapter
                with torch.no_grad():
                    adapter.put(tensor, value)


class Contents:
    """Has a tensor saved, where it would otherwise be referred to by name."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Watch:
    def __init__(self, script: Script, objects: Mapping[str, object]) -> None:
        """State restores `objects` itself."""
        self._script = script
        self.watched: dict[str, Watched] = {}
        self.iterators: dict[str, object] = {}
        self.known: dict[str, Any] = {}  # all that a restarted rank has too, by name
        self.names: dict[int, str] = {}
        self._globals: dict[int, Names] = {}
        self._pending: deque[tuple[str, Any, int]] = deque()
        self._storages: set[int] = set()
        self._writes_unseen = False
        self._know("sys.stdout", sys.stdout)
        self._know("sys.stderr", sys.stderr)
        for name, value in objects.items():
            self._know_states(f"State's {name}", value)

    def add(self, name: str, value: object) -> None:
        self._pending.append((name, value, 0))

    def add_code(self, code: CodeType) -> None:
        self._writes_unseen |= may_write_unseen(code)

    def add_globals(self, values: dict[str, Any], names: Iterable[str], depth: int = 0) -> None:
        module = values.get("__name__")
        if id(values) not in self._globals:
            self.watched[f"globals of {module}"] = self._globals[id(values)] = Names(values, set())
        watched = self._globals[id(values)]
        for name in sorted(set(names).difference(watched.names or ())):
            watched.add(name)
            path = name if module == "__main__" else f"{module}.{name}"
            self._pending.append((path, values.get(name), depth))

    def explore(self) -> None:
        """Breadth first, so that an object has its shortest name."""
        while self._pending:
            name, value, depth = self._pending.popleft()
            if depth < _DEEPEST and not isinstance(value, SCALARS) and id(value) not in self.names:
                name = self._know(name, value)
                parts = self._watch(name, value, depth + 1)
                self._pending += [(name + path, part, depth + 1) for path, part in parts]
        for each in self.watched.values():
            if self._writes_unseen and isinstance(each, Tensors):
                each.watch_every_element()

    def _know(self, name: str, value: object) -> str:
        while name in self.known:
            name += "'"
        self.known[name] = value
        self.names.setdefault(id(value), name)
        return name

    def _know_states(self, name: str, value: object) -> None:
        self._know(name, value)
        tensors = {name: value} if isinstance(value, Tensor) else {}
        if isinstance(value, nn.Module):
            tensors = _tensors_of(name, value)
            for path, part in value.named_modules(prefix=name):
                self._know(path, part)
            for path, parameter in value.named_parameters(prefix=name):
                self._know(path, parameter)
        self._storages.update(map(_storage_of, tensors.values()))

    def _watch(self, name: str, value: Any, depth: int) -> Iterable[tuple[str, Any]]:
        """Returns the parts to go on with."""
        if isinstance(value, Tensor):
            self._watch_tensors(name, {name: value})
        elif isinstance(value, nn.Module):
            self._watch_tensors(name, _tensors_of(name, value))
            public = Names(vars(value), set())
            self.watched[f"attributes of {name}"] = public
            for key in [key for key in vars(value) if not key.startswith("_")]:
                public.add(key)
            return [(f".{key}", vars(value)[key]) for key in sorted(public.names or ())]
        elif isinstance(value, COLLECTIONS):
            return self._watch_collection(name, value)
        elif isinstance(value, np.ndarray):
            if _is_writable_array(value):
                self.watched[name] = ByAdapter(value, Adapter(copy.copy, np.copyto))
        elif isinstance(value, MethodType):
            return [(".__self__", value.__self__), (".__func__", value.__func__)]
        elif isinstance(value, FunctionType):
            return self._watch_function(name, value, depth)
        elif isinstance(value, type):
            if self._script.has_module(value.__module__):
                members = [(f".{key}", each) for key, each in vars(value).items()]
                return [*members, *((".__base__", base) for base in value.__bases__)]
        elif isinstance(value, (*DATA, Optimizer, ModuleType)):
            pass
        elif self.is_open(value):
            self.watched[name] = Names(vars(value))
            attributes = [(f".{key}", each) for key, each in vars(value).items()]
            return [*attributes, (".__class__", type(value))]
        elif is_iterator(value):
            self.iterators[name] = value
        elif isinstance(value, GENERATORS) and (adapter := adapter_for(value)):
            self.watched[name] = ByAdapter(value, adapter)
        return ()

    def is_open(self, value: object) -> bool:
        """Whether its attributes are its state. Those of a progress bar or a logger are not."""
        kind = type(value)
        if issubclass(kind, _BaseDataLoaderIter):  # wherever its package is installed
            return False
        is_plain = issubclass(kind, SimpleNamespace | argparse.Namespace)
        has_state = hasattr(kind, "load_state_dict") and not kind.__module__.startswith("reknit.")
        has_state &= not is_iterator(value)  # whose position lies deeper than its attributes
        if not (is_plain or has_state or self._script.has_module(kind.__module__)):
            return False
        return type(getattr(value, "__dict__", None)) is dict

    def _watch_function(
        self, name: str, function: FunctionType, depth: int
    ) -> Iterable[tuple[str, Any]]:
        if self._script.has_module(function.__globals__.get("__name__")):
            self.add_code(function.__code__)
            self.add_globals(function.__globals__, globals_of(function.__code__), depth)
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            for key, cell in cells:
                self.watched[f"{name}'s {key}"] = Cell(cell)
                if (value := _held_by(cell)) is not _ABSENT:
                    yield f"'s {key}", value
        if wrapped := vars(function).get("__wrapped__"):  # as by torch.no_grad()
            yield ".__wrapped__", wrapped

    def _watch_collection(self, name: str, items: Any) -> Collection[tuple[str, Any]]:
        if not isinstance(items, tuple):
            self.watched[name] = Items(items, self.is_open)
        if isinstance(items, set) or len(items) > _MOST_TENSORS:
            return ()
        pairs = items.items() if isinstance(items, dict) else enumerate(items)
        parts = [
            (f"[{key!r}]" if isinstance(key, SCALARS) else f"[{number}]", item)
            for number, (key, item) in enumerate(pairs)
        ]
        tensors = {name + path: item for path, item in parts if isinstance(item, Tensor)}
        self._watch_tensors(name, {k: t for k, t in tensors.items() if id(t) not in self.names})
        return parts if len(parts) <= _MOST_ENTERED else ()

    def _watch_tensors(self, name: str, tensors: dict[str, Tensor]) -> None:
        """But for those that State has, and views of them."""
        own = {k: t for k, t in tensors.items() if _storage_of(t) not in self._storages}
        for path, tensor in tensors.items():
            if id(tensor) not in self.names:
                self._know(path, tensor)
        if own:
            self.watched[f"tensors of {name}"] = Tensors(own)


def _tensors_of(name: str, module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(name), *module.named_buffers(name)])


def _storage_of(tensor: Tensor) -> int:
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return id(tensor)
    return tensor.untyped_storage().data_ptr() or id(tensor)
