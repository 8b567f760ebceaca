"""Attributes, globals and closures that a loop may assign anew."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from types import CellType
from typing import Any

from torch import Tensor

from .watched import ABSENT, Watched

_GROWING = (list, dict, set, deque, defaultdict, OrderedDict, Counter)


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


class LayerAttributes(Names):
    """Of a library's layer: those that are added, and any of `named` that it gains."""

    def __init__(self, values: MutableMapping[str, Any], named: Collection[str]) -> None:
        super().__init__(values, set())
        self._named, self._from_set_up = named, set(values)

    def look(self) -> None:
        if len(self.values) != len(self._from_set_up):
            self.assigned.update(
                k for k in self.values.keys() - self._from_set_up if k in self._named
            )
        super().look()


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
