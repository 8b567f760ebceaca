"""Finds the values that loading uses outside a data set's own attributes.

They are in the helper objects, classes, globals and closures of the script that its code can reach.
"""

import functools
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, Dataset

from ..state.variables.fingerprints import hides_class
from ..state.variables.frames import is_users
from ..state.variables.handles import is_stateless
from .loading_code import ENTRIES, VARIABLE, Uses, uses_in, uses_of
from .pickles import ARRAYS, COLLECTIONS

WRAPPED = ("base_dataloader", "dataset", "data_collator", "collate_fn", "transform")
_MOST_ITEMS = 128  # a longer collection is data
_STORED = (int, float, str, np.generic, type(None), *ARRAYS, *COLLECTIONS)

Place = tuple[object, str]  # an object, and the name of its attribute


class _Globals:
    def __init__(self, function: FunctionType) -> None:
        self.__dict__ = function.__globals__


class Reach:
    """What the loading code of a holder can reach, going by names alone, short of other holders."""

    def __init__(self, holder: object) -> None:
        kind: type = type(holder)
        self._holder, own = holder, vars(holder)
        self._uses = Uses(set(), {*ENTRIES})
        self._owners: list[tuple[str, object]] = []  # whose attributes the code may name
        self._transforms: list[tuple[str, object]] = []  # of libraries
        self._variables: dict[tuple[int, str], tuple[str, str, Place]] = {}
        self.values = {id(v): v for k, v in own.items() if k in WRAPPED and callable(v)}
        parts = [("", holder), *_attributes("", holder, uses_of(kind).read)]
        while pending := deque(part for part in parts if id(part[1]) not in self.values):
            while pending:
                path, value = pending.popleft()
                if id(value) not in self.values:
                    self.values[id(value)] = value
                    pending += ((path + step, each) for step, each in self._parts_of(path, value))
            names = self._uses.changed | self._uses.read
            parts = [part for each in self._owners for part in _attributes(*each, names)]

    def stores(self) -> dict[str, Place]:
        """The places that the code both changes and reads, by a path from the holder."""
        return self._places(self._uses.changed & self._uses.read)

    def settings(self) -> dict[str, Place]:
        """Those that it only reads. A library's transform is taken to read all that it has."""
        found = self._places(self._uses.read - self._uses.changed)
        for path, owner in self._transforms:
            found |= {f"{path}.{name}".removeprefix("."): (owner, name) for name in vars(owner)}
        return {path: at for path, at in found.items() if _is_setting(_held(at, None))}

    def _places(self, names: set[str]) -> dict[str, Place]:
        found = {path: place for name, path, place in self._variables.values() if name in names}
        for path, owner in self._owners:
            for name in sorted(each for each in names if not each.startswith(VARIABLE)):
                may_gain = not (isinstance(owner, type) or name in vars(self._holder))
                if owner is not self._holder and (may_gain or name in vars(owner)):
                    found[f"{path}.{name}".removeprefix(".")] = owner, name
        return {path: at for path, at in found.items() if isinstance(_held(at, None), _STORED)}

    def _parts_of(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if hides_class(value):
            return
        is_other_data = isinstance(value, Dataset | DataLoader) and value is not self._holder
        if is_other_data or is_model(value) or is_stateless(value):
            return
        if isinstance(value, list | tuple | dict):
            yield from ((f"[{number}]", each) for number, each in enumerate(_items_of(value)))
        elif isinstance(value, FunctionType):
            yield from self._variables_of(value) if is_users(value.__module__) else ()
            yield "", vars(value).get("__wrapped__")
        elif isinstance(value, MethodType):
            yield from (("", value.__self__), ("", value.__func__))
        elif isinstance(value, staticmethod | classmethod | property):
            yield "", value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, functools.partial):
            yield from (("", value.func), (".args", value.args), (".keywords", value.keywords))
        elif isinstance(value, type | ModuleType):
            if is_users(value.__module__ if isinstance(value, type) else value.__name__):
                self._owners.append((path, value))
                yield from ((".__base__", each) for each in getattr(value, "__bases__", ()))
        elif _is_open(value) or callable(value):
            yield ".__class__", type(value)
            if not type(value).__dictoffset__:
                return
            if _is_open(value):
                self._owners.append((path, value))
            elif value is not self._holder:
                self._transforms.append((path, value))
            # A library's transform may call the script's.
            for key, each in vars(value).items() if callable(value) else ():
                if any(map(callable, [each, *_items_of(each)])):
                    yield f".{key}", each

    def _variables_of(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        uses = uses_in(function.__code__)
        self._uses.changed.update(uses.changed)
        self._uses.read.update(uses.read)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for marked in sorted(each for each in uses.changed | uses.read if each[0] == VARIABLE):
            cell = cells.get(name := marked[1:])
            place = (cell, "cell_contents") if cell else (_Globals(function), name)
            if cell or name in function.__globals__:
                key = id(cell or function.__globals__), name
                self._variables.setdefault(key, (marked, f"{function.__name__}'s {name}", place))
                yield f"'s {name}", _held(place, None)


def owner_of(place: Place) -> int:
    """A number that is the same for the places of one object, of one module, or of closures."""
    return (
        0
        if isinstance(place[0], CellType)
        else id(vars(place[0]) if isinstance(place[0], _Globals) else place[0])
    )


def is_model(value: object) -> bool:
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def _is_open(value: object) -> bool:
    return is_users(type(value).__module__) or isinstance(value, SimpleNamespace | Namespace)


def _is_setting(value: object) -> bool:
    return value is not None and isinstance(value, _STORED)


def _attributes(path: str, owner: object, names: set[str]) -> list[tuple[str, Any]]:
    return [(f"{path}.{name}", vars(owner)[name]) for name in sorted(names & vars(owner).keys())]


def _items_of(value: object) -> Iterable[Any]:
    if not (isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS):
        return ()
    return value.values() if isinstance(value, dict) else value


def _held(place: Place, default: object) -> Any:
    """With no call of the script's code, such as a `__getattr__`."""
    owner, name = place
    if not isinstance(owner, CellType):
        return vars(owner).get(name, default)
    return default if owner == CellType() else owner.cell_contents


class Values(MutableMapping[str, Any]):
    """A holder's attributes, and what is in its `places`."""

    def __init__(self, holder: object, places: dict[str, Place]) -> None:
        self._holder, self._places = holder, places

    def __getitem__(self, key: str) -> Any:
        if (value := _held(self._places.get(key, (self._holder, key)), self)) is self:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        owner, name = self._places.get(key, (self._holder, key))
        if isinstance(owner, type | CellType):
            setattr(owner, name, value)
        else:
            vars(owner)[name] = value

    def __delitem__(self, key: str) -> None:
        delattr(*self._places.get(key, (self._holder, key)))

    def __iter__(self) -> Iterator[str]:
        return iter([*vars(self._holder), *filter(self.__contains__, self._places)])

    def __len__(self) -> int:
        return sum(1 for _ in self)
