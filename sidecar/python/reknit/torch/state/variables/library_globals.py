"""State in the modules and classes of installed packages, one of which may be the user's own.

Their flags, handles and registries say what this process has set up, and must start afresh. So of
what a package changes by itself, only numbers, tensors, arrays and generators are kept.
"""

import itertools
import re
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, MutableMapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ..adapters import GENERATORS
from . import handles, numeric
from .assignments import CountedNames, Members, Names, held_by
from .bytecode import names_of, stores_of
from .cached_functions import Cache, CachedFunction, draws
from .fingerprints import SCALARS, hides_class
from .frames import FRAMEWORKS, Script
from .items import Items
from .library_attributes import HARMLESS_PACKAGES, has_only_attributes
from .watched import ABSENT, DATA_BYTES, Watched

if TYPE_CHECKING:
    from .reachable import Watch

# Their globals belong to the process, even if the script assigns them, as it may `sys.stdout`.
_OF_THE_PROCESS = {*sys.stdlib_module_names, *HARMLESS_PACKAGES} - {"builtins", *FRAMEWORKS}
# Their code is long, and has no training state in its globals.
_UNREAD = {*_OF_THE_PROCESS, *FRAMEWORKS, "builtins", "numpy", "pandas", "scipy", "sklearn"}
_UNREAD |= {"PIL", "pyarrow", "sympy", "torchdata", "torchmetrics", "torchvision", "yaml"}
_CONTAINERS = (dict, list, deque, set)
_SHORT = 128  # a longer collection from set-up is a table of constants
_DEEPEST = 2
# Code that names one of these has descriptors, addresses, or the ids of processes or threads.
_PROCESS_IDS = re.compile(
    r"O_[A-Z]+|fileno|mkstemp|dup|id|data_ptr|cuda_stream|ctypes|(get)?pid|fork|get_ident|ident"
)


def _module_of(owner: ModuleType | type) -> str:
    return str(vars(owner).get("__name__") if isinstance(owner, ModuleType) else owner.__module__)


def _title_of(owner: ModuleType | type) -> str:
    return _module_of(owner) + (f".{owner.__qualname__}" if isinstance(owner, type) else "")


def _values_of(owner: ModuleType | type, keys: Iterable[str]) -> MutableMapping[str, Any]:
    return vars(owner) if isinstance(owner, ModuleType) else Members(owner, keys)


def watch_assigned(watch: "Watch") -> None:
    """What the loop itself stores in a module or class is kept as a variable is."""
    found: dict[str, tuple[ModuleType | type, str]] = {}
    for root, *path in sorted(each for each in watch.uses.targets if len(each) > 1):
        for owner in watch.named({root}):
            for key in path if isinstance(owner, ModuleType | type) else ():
                if not issubclass(type(value := vars(owner).get(key)), ModuleType | type):
                    is_method = isinstance(value, classmethod | staticmethod | property)
                    if not is_method and _module_of(owner).partition(".")[0] not in _OF_THE_PROCESS:
                        found[f"{_title_of(owner)}.{key}"] = owner, key
                    break
                owner = value
    for name, (owner, key) in found.items():
        watch.watched[f"assigned {name}"] = names = Names(_values_of(owner, [key]), set())
        names.add(key)
        watch.add(name, vars(owner).get(key))


def _has_numbers(items: Any) -> bool:
    """Or may come to. A registry of classes or names does not."""
    parts = items.values() if isinstance(items, dict) and items else [items]
    return any(map(numeric.is_numeric, parts))


class _Code:
    """What the libraries' functions do with each name."""

    def __init__(self) -> None:
        self.stored: set[str] = set()
        self.settings: set[str] = set()  # set by a function that the script calls
        self.counters: set[str] = set()
        self.near_process_ids: set[str] = set()
        self.stored_with: defaultdict[str, set[str]] = defaultdict(set)  # by the same function

    def add(self, code: CodeType, *, is_called_by_script: bool) -> None:
        stores, names = stores_of(code), names_of(code)
        stored = {each.name for each in stores}
        self.stored |= stored
        self.counters |= {each.name for each in stores if each.is_count}
        if is_called_by_script:
            self.settings |= {each.name for each in stores if each.name not in each.read_before}
        if any(map(_PROCESS_IDS.fullmatch, names)):
            self.near_process_ids |= names
        for name in stored if code.co_name != "__init__" else ():
            self.stored_with[name] |= stored


class _Numbers(CountedNames):
    """Those of a module's globals, a class's or an object's attributes, or a dict's items."""

    def __init__(
        self,
        values: MutableMapping[Any, Any],
        keys: Collection[str] | None = None,
        code: _Code | None = None,
        owner: object = None,
    ) -> None:
        """The collections of an `owner` may depend on each other, so all of it must be numeric."""
        super().__init__(values, None if keys is None else set())
        for key in keys or ():
            self.add(key)
        self._code, self._owner = code or _Code(), owner
        self._were_numbers = {key for key, each in self._initial.items() if type(each) is int}

    def _is_cache(self) -> bool:
        return self.names is None and len(self.values) > numeric.MOST_PARTS

    def look(self) -> None:
        if not self._is_cache():
            super().look()
            for key in [key for key in self.assigned if key not in self.values]:
                self.assigned.remove(key)  # or keys that come and go would pile up
                del self.times[key]

    def take(self) -> Any:
        if self._is_cache() or not (self._owner is None or numeric.is_numeric(self._owner)):
            return {}
        now = {key: self.values.get(key, ABSENT) for key in self.assigned}
        taken = {key: value for key, value in now.items() if self._is_state(key, value)}
        tables = {key for key in now.keys() - taken if not issubclass(type(now[key]), SCALARS)}
        taken = {k: v for k, v in taken.items() if not self._is_of_process(k, v, tables)}
        once = {key for key in taken if self.times[key] < 2}
        is_large = sum(numeric.size_of(taken[key]) for key in once) > DATA_BYTES
        return {key: value for key, value in taken.items() if not (is_large and key in once)}

    def _is_of_process(self, key: Any, value: object, tables: set[str]) -> bool:
        """As a descriptor is, or the size of one of `tables`, which are left out."""
        code = self._code
        if type(value) is not int or key in code.counters or key in code.settings:
            return False
        return key in code.near_process_ids or not tables.isdisjoint(code.stored_with.get(key, ()))

    def _is_state(self, key: Any, value: object) -> bool:
        if key in self._code.settings and issubclass(type(value), SCALARS):
            return True
        if not (numeric.is_numeric(value) and numeric.is_numeric([0, key])):
            return False
        has_counted = self.times[key] > 1 or key in self._were_numbers
        return has_counted or not numeric.may_describe_process(value)


class _NumbersAmongIds(_Numbers):
    """The items of a dict in which an integer may be an address, or the id of a process."""

    def _is_of_process(self, key: Any, value: object, tables: set[str]) -> bool:
        return numeric.is_numeric(key) or numeric.has_only_integers(value)


class _NumericItems(Items):
    def __init__(self, name: str, items: object, owner: object, *, has_ids: bool) -> None:
        super().__init__(name, items, None)
        self._whole = items if owner is None else owner
        self._has_ids = has_ids

    def take(self) -> Any:
        if self._has_ids and numeric.has_only_integers(self._collection):
            return None
        return super().take() if numeric.is_numeric(self._whole) else None

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        if saved is not None:
            super().put(saved, settle)


class _Count(Watched):
    """An `itertools.count`, which tells its position only as text."""

    def __init__(self, count: "itertools.count[Any]") -> None:
        self._count, self._initial = count, repr(count)

    def look(self) -> None:
        self.changed = repr(self._count) != self._initial

    def take(self) -> Any:
        return self._next()

    def _next(self) -> int:
        return int(repr(self._count).removeprefix("count(").removesuffix(")"))

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        deque(itertools.islice(self._count, max(0, saved - self._next())), maxlen=0)


class Libraries:
    """Follows the script's functions, classes and modules into the packages that they are from."""

    def __init__(self, script: Script, watch: "Watch") -> None:
        self._script, self._watch = script, watch
        self._pending: list[tuple[Any, frozenset[str]]] = []  # and the attributes used on each
        self._seen: set[object] = set()
        self._globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._classes: list[type] = []
        self._code = _Code()

    def explore(self, roots: Iterable[object]) -> None:
        named = frozenset(self._watch.code.attribute_names)
        self._pending = [(each, named) for each in roots]
        for value, names in self._pending:  # which grows
            key = (id(value), names) if issubclass(type(value), ModuleType) else id(value)
            if key not in self._seen and not handles.is_stateless(value):
                self._seen.add(key)
                self._follow(value, names)
        for owner, keys in self._globals.values():
            self._watch_all(str(owner.get("__name__")), owner, {k: owner[k] for k in sorted(keys)})
        for kind in self._classes:
            data = {k: v for k, v in vars(kind).items() if not hasattr(type(v), "__get__")}
            data = {key: data[key] for key in sorted(data) if not key.startswith("__")}
            self._watch_all(_title_of(kind), Members(kind, data.keys() & self._code.stored), data)

    def _is_read(self, module: object) -> bool:
        package = str(module).partition(".")[0]
        return package not in _UNREAD and not self._script.has_module(str(module))

    def _follow(self, value: Any, names: frozenset[str]) -> None:
        kind, parts = type(value), []
        if issubclass(kind, ModuleType):
            self._reach(vars(value), names)
        elif kind is FunctionType:
            parts = [held_by(each) for each in value.__closure__ or ()]
            if self._is_read(value.__globals__.get("__name__")):
                self._follow_function(value)
        elif issubclass(kind, type):
            parts = [*value.__bases__]
            if self._is_read(value.__module__):
                self._classes.append(value)
                parts += vars(value).values()
        elif kind in (MethodType, classmethod, staticmethod, property):
            parts = [value.fget if kind is property else value.__func__]
        elif kind is CachedFunction and type(inner := value.__wrapped__) is FunctionType:
            parts = [inner]
            if self._is_read(inner.__globals__.get("__name__")):
                is_random = draws(names_of(inner.__code__))
                cache = Cache(value, self._watch, lambda: is_random)
                self._add(f"cache of {inner.__module__}.{inner.__qualname__}", cache)
        else:
            parts = [kind]
        self._pending += [(each, names) for each in parts]

    def _follow_function(self, function: FunctionType) -> None:
        code = function.__code__
        self._reach(function.__globals__, names_of(code))
        self._code.add(code, is_called_by_script=code.co_name in self._watch.uses.named)
        cells: Iterable[CellType] = function.__closure__ or ()
        for key, cell in zip(code.co_freevars, cells, strict=True):
            if any(each.name == key for each in stores_of(code)):
                contents = Members(cell, ["cell_contents"])
                name = f"{function.__module__}.{function.__qualname__}'s {key}"
                self._add(name, _Numbers(contents, ["cell_contents"]))

    def _reach(self, values: dict[str, Any], names: frozenset[str]) -> None:
        keys = sorted(names & values.keys())
        if self._is_read(values.get("__name__")):
            self._globals.setdefault(id(values), (values, set()))[1].update(keys)
            self._pending += [(values[key], names) for key in keys]

    def _watch_all(self, title: str, owner: MutableMapping[str, Any], used: dict[str, Any]) -> None:
        if stored := used.keys() & self._code.stored:
            self._add(title, _Numbers(owner, stored, self._code))
        for key, value in used.items():
            self._watch_inside(f"{title}.{key}", value, _DEEPEST)

    def _watch_inside(self, name: str, value: Any, depth: int, owner: object = None) -> None:
        kind, parts = type(value), {}
        if id(value) in self._watch.names or handles.is_stateless(value) or hides_class(value):
            return
        if issubclass(kind, (*GENERATORS, Tensor, np.ndarray)):
            if not isinstance(value, np.ndarray) or not value.dtype.hasobject:
                self._watch.add(name, value)
        elif kind is itertools.count and re.fullmatch(r"count\(\d+\)", repr(value)):
            self._add(name, _Count(value))
        elif issubclass(kind, _CONTAINERS):
            if len(value) > _SHORT or not _has_numbers(value):
                return
            has_ids = name.rpartition(".")[2] in self._code.near_process_ids
            if isinstance(value, dict):
                parts = value
                self._add(name, (_NumbersAmongIds if has_ids else _Numbers)(value, owner=owner))
            else:
                self._add(name, _NumericItems(name, value, owner, has_ids=has_ids))
        elif self._is_read(kind.__module__) and has_only_attributes(value):
            parts, owner = vars(value), value
            if stored := self._code.stored & parts.keys():
                self._add(name, _Numbers(parts, stored, self._code))
        for key, each in [*parts.items()] if depth else ():
            if type(key) is str:
                self._watch_inside(f"{name}.{key}", each, depth - 1, owner)

    def _add(self, name: str, watched: Watched) -> None:
        name = f"library's {name}"
        while name in self._watch.watched:
            name += "'"
        self._watch.watched[name] = watched
