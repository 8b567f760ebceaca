"""Each kind of object that a loop may change in place: how that is found, saved and put back."""

import operator
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from types import CellType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from ...._core.errors import UsageError
from ...data.carried import pickled
from ..adapters import GENERATORS, Adapter, adapter_for
from . import input_files
from .fingerprints import (
    COLLECTIONS,
    SCALARS,
    cost_of,
    digest_of,
    digests_of,
    digests_of_arrays,
    fingerprint,
    hides_class,
    lies_in_file,
    version_of,
)
from .iterators import is_iterator

if TYPE_CHECKING:
    from ...data.attributes import DataAttributes

# `batches` restores these, and a data set's caches change nothing.
DATA = (DataLoader, Dataset, Sampler)

DATA_BYTES = 1 << 20  # of costly data are read in an iteration, on average
_GROWING = (list, dict, set, deque, defaultdict, OrderedDict, Counter)
_ITEM_BYTES = 512  # take as long to hash as an item to compare


class ABSENT:
    """The value of what has none. A class is itself again after a pickle."""


class Watched:
    changed = False  # for good, as the next restart begins from set-up again
    is_costly = False  # data that the loop's code only reads, which not each boundary compares
    is_only_loaded = False  # such data that only a data set's loading names

    def sample(self) -> object:
        """It costs next to nothing, and differs after a change to most of the data."""

    @property
    def cost(self) -> int:
        """Of a `look`, in bytes that take as long to hash."""
        return 0

    def look(self) -> None:
        """Sets `changed` if it has."""

    def end_iteration(self, *, is_early: bool) -> None:
        """In an early one it may refuse the script."""

    def take(self) -> Any:
        raise NotImplementedError

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        """`settle` makes the value to store from a saved one and the present one."""
        raise NotImplementedError


class Members(MutableMapping[str, Any]):
    """The attributes of a class, or of an object with slots, as `vars` gives those of others."""

    def __init__(self, owner: object, names: Iterable[str]) -> None:
        self._owner, self._names = owner, dict.fromkeys(names)

    def __getitem__(self, name: str) -> Any:
        if (value := getattr(self._owner, name, ABSENT)) is ABSENT:
            raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class TensorAttributes(MutableMapping[str, Any]):
    """Those of many tensors that the script's code names, as `vars` gives one object's. Libraries
    set others, for this process alone.
    """

    def __init__(self, tensors: dict[str, Tensor], named: Collection[str]) -> None:
        self._tensors, self._named = tensors, named

    def _place(self, path: str) -> tuple[Tensor, str]:
        name, _, key = path.rpartition(".")
        return self._tensors[name], key

    def __getitem__(self, path: str) -> Any:
        value = getattr(*self._place(path), ABSENT)
        if value is ABSENT or (value is None and path.endswith(".grad")):
            raise KeyError(path)
        return value

    def __setitem__(self, path: str, value: Any) -> None:
        setattr(*self._place(path), value)

    def __delitem__(self, path: str) -> None:
        delattr(*self._place(path))

    def __iter__(self) -> Iterator[str]:
        for name, tensor in self._tensors.items():
            for key in vars(tensor):
                if key in self._named:
                    yield f"{name}.{key}"
            if "grad" in self._named and tensor.is_leaf and tensor.grad is not None:
                yield f"{name}.grad"

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Names(Watched):
    """An object's attributes, or a module's globals. Only those that were set anew are saved."""

    def __init__(
        self,
        values: MutableMapping[str, Any],
        names: set[str] | None = None,
        skipped: Collection[str] = (),
    ) -> None:
        """Without `names`, all but those that are `skipped`."""
        self.values, self.names, self._skipped = values, names, skipped
        self._initial = dict(values) if names is None else {}
        self.assigned: set[str] = set()

    def add(self, name: str) -> None:
        assert self.names is not None
        self.names.add(name)
        self._initial[name] = self.values.get(name, ABSENT)

    def look(self) -> None:
        names = self.names
        if names is None:
            names = {*self.values, *self._initial}.difference(self._skipped)
        for name in names:
            if self.values.get(name, ABSENT) is not self._initial.get(name, ABSENT):
                self.assigned.add(name)
                self._initial.pop(name, None)

    @property
    def changed(self) -> bool:  # type: ignore[override]
        return bool(self.assigned)

    def take(self) -> Any:
        return {name: self.values.get(name, ABSENT) for name in sorted(self.assigned)}

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        for name, value in settle(saved, dict(self.values)).items():
            if value is ABSENT:
                self.values.pop(name, None)
            else:
                self.values[name] = value
        self.assigned.update(saved)


class CountedNames(Names):
    """It also counts how often each has changed. What changes only once may be a cache."""

    def __init__(self, values: MutableMapping[str, Any], names: set[str] | None = None) -> None:
        super().__init__(values, names)
        self.times: Counter[str] = Counter()
        self.just_changed: set[str] = set()  # as the last look found
        self._last: dict[str, tuple[object, int]] = {}  # each one's value, and its length

    def look(self) -> None:
        super().look()
        before, self._last = self._last, {name: self._now(name) for name in self.assigned}
        self.just_changed = {
            name
            for name, (value, length) in self._last.items()
            if name not in before or before[name][0] is not value or before[name][1] != length
        }
        self.times.update(self.just_changed)

    def _now(self, name: str) -> tuple[object, int]:
        value = self.values.get(name, ABSENT)
        return value, len(value) if type(value) in _GROWING else 0

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        super().put(saved, settle)
        self._last |= {name: self._now(name) for name in saved}
        self.times.update(dict.fromkeys(saved, 2))


class OfDataSet(Watched):
    """The attributes of a data set, a transform or a collator."""

    changed = True

    def __init__(self, attributes: "DataAttributes") -> None:
        self.attributes = attributes
        self.shared: Collection[int] = ()  # the ids of the values that variables have

    def take(self) -> Any:
        return self.attributes.take_among_variables(self.shared)

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        self.attributes.put(saved)


class Cell(Watched):
    """A variable that a nested function shares."""

    def __init__(self, cell: CellType) -> None:
        self._cell, self._initial = cell, held_by(cell)

    def look(self) -> None:
        self.changed |= held_by(self._cell) is not self._initial

    def take(self) -> Any:
        return {} if (value := held_by(self._cell)) is ABSENT else {"value": value}

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        self.changed = True
        for value in settle(saved, self.take()).values():
            self._cell.cell_contents = value


def held_by(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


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


class ByAdapter(Watched):
    """A random generator, or an array."""

    def __init__(self, value: Any, adapter: Adapter) -> None:
        self.value, self.adapter = value, adapter
        self.changed = adapter.is_random
        self._initial = None if self.changed else digest_of(value)

    @property
    def cost(self) -> int:
        return 0 if self.changed else cost_of(self.value)

    def sample(self) -> object:
        return fingerprint(self.value, samples=True)

    def look(self) -> None:
        self.changed = self.changed or digest_of(self.value) != self._initial

    def take(self) -> Any:
        return self.adapter.take(self.value)

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        self.changed = True
        self.adapter.put(self.value, saved)


class Position(Watched):
    """In an open file. One that is written at its end is a log, which a restart begins anew."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._initial = self._position = input_files.position_of(file)
        self._size = input_files.size_of(file)

    def look(self) -> None:
        if (
            input_files.is_readable(self._file)
            and (at := input_files.position_of(self._file)) is not None
        ):
            is_log = at == input_files.size_of(self._file) != self._size
            self._position, self.changed = at, at != self._initial and not is_log

    def take(self) -> Any:
        return self._position

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        if input_files.is_readable(self._file):
            self._file.seek(saved)


class Tensors(Watched):
    """Those of one model or collection. Each is hashed until it has changed, since any code may
    write through `.data` or NumPy.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self.written: dict[str, Tensor] = {}
        self.has_new_contents = False
        self._versions = {name: version_of(tensor) for name, tensor in tensors.items()}
        hashed = {name: tensor for name, tensor in tensors.items() if not lies_in_file(tensor)}
        self._digests = dict(zip(hashed, digests_of([*hashed.values()]), strict=True))
        self._costs = {name: cost_of(tensor) for name, tensor in hashed.items()}

    @property
    def cost(self) -> int:
        return sum(self._costs[name] for name in self._to_hash())

    def sample(self) -> object:
        tensors = [*self.tensors.values()]
        return [*map(version_of, tensors)], fingerprint(tensors, samples=True)

    def _to_hash(self) -> list[str]:
        return [n for n in self._digests if not (self.has_new_contents and n in self.written)]

    def look(self) -> None:
        if self.has_new_contents and len(self.written) == len(self.tensors):
            return
        for name, version in self._versions.items():
            if version_of(self.tensors[name]) != version:
                self.written[name] = self.tensors[name]
        names = self._to_hash()
        for name, digest in zip(names, digests_of([self.tensors[n] for n in names]), strict=True):
            if digest != self._digests[name]:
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
