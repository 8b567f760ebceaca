"""What a pass over a loader leaves behind for the next, which a restarted rank would lack.

That is the state of `generator=`, a sampler's count of epochs, a list that is shuffled in place,
and the like. They are found by comparing attributes before and after each pass.
"""

import hashlib
import io
import pickle
import weakref
from collections.abc import Iterator, Mapping, Sized
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ..state.adapters import GENERATORS, adapter_for

_SCALARS = (bool, int, float, str, type(None), np.generic)
_SAMPLERS = ("sampler", "batch_sampler")


# Plain data, for the checkpoint. By an attribute's name, "changed" has its pickled value, "initial"
# the digests of values that the script gave it, and "reset" says that the script does so again.
# From an epoch's end to the next pass, "between" has the loader's name and the values at that end.
_Entry = dict[str, Any]


class Carried:
    """For all of a loop's loaders. A restarted rank knows each by its kind and turn in an epoch."""

    def __init__(self, entries: dict[str, _Entry] | None = None) -> None:
        self.entries = entries or {}
        self._restored = list(self.entries.values())
        self._known: weakref.WeakKeyDictionary[Any, _Entry] = weakref.WeakKeyDictionary()

    def find_position(self) -> str | None:
        """An attribute that holds a place in this rank's data, as a sampler's count does not."""
        for entry in self.entries.values():
            for name, stored in entry["changed"].items():
                harmless = (*GENERATORS, *_SCALARS) if name.startswith("/") else GENERATORS
                if not isinstance(pickle.loads(stored), harmless):
                    return str(name.rpartition("/")[2])
        return None

    def end_epoch(self, loaders: Mapping[str, DataLoader[Any]]) -> None:
        for name, loader in loaders.items():
            if entry := self._known.get(loader):
                entry["between"] = name, Attributes(loader, entry).changed_since_set_up()

    def restore_between_epochs(self, loaders: Mapping[str, DataLoader[Any]]) -> None:
        """Before the epoch's first lines, which may set an attribute back to its first value."""
        for entry in self.entries.values():
            name, values = entry.get("between", ("", {}))
            if name in loaders:
                Attributes(loaders[name], entry).set(values)
                self._known[loaders[name]] = entry
                self._restored = [each for each in self._restored if each is not entry]

    def begin(self, loader: DataLoader[Any], turn: int, resuming: bool) -> "Attributes":
        dataset = loader.dataset
        has_size = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        size = len(cast(Sized, dataset)) if has_size else None
        key = f"{turn} {type(dataset).__name__} {size} {type(loader.sampler).__name__}"
        is_new = loader not in self._known
        entry = self.entries.get(key) if is_new else self._known[loader]
        entry = entry or {"changed": {}, "initial": {}, "reset": {}}
        self.entries[key] = self._known[loader] = entry
        entry.pop("between", None)
        attributes = Attributes(loader, entry)
        if any(each is entry for each in self._restored):
            self._restored = [each for each in self._restored if each is not entry]
            attributes.restore(resuming)
        else:
            attributes.learn(is_new)
        attributes.begin()
        return attributes


class Attributes:
    """Of one loader, during one pass."""

    def __init__(self, loader: DataLoader[Any], entry: _Entry) -> None:
        self._loader = loader
        self._changed: dict[str, bytes] = entry["changed"]
        self._initial: dict[str, list[bytes]] = entry["initial"]
        self._reset: dict[str, bool] = entry["reset"]
        self._start = self._take()

    def learn(self, is_new: bool) -> None:
        """Notes what the script has done since the last pass."""
        for name, value in self._start.items():
            if self._changed.get(name) == value:
                continue
            if self._is_initial(name):
                self._reset[name] = name in self._changed
            elif is_new:  # a few will do, where each epoch makes its own loader
                self._initial[name] = [*self._initial.get(name, ())[:7], _digest(value)]

    def restore(self, resuming: bool) -> None:
        """At an epoch's start, what the script has set since the checkpoint stands."""
        for name, value in self._changed.items():
            untouched = name not in self._start or self._is_initial(name)
            if resuming or (untouched and not self._reset.get(name)):
                self._start[name] = value
        self.rewind()

    def changed_since_set_up(self) -> dict[str, bytes]:
        return {
            k: v for k, v in self._start.items() if k in self._changed or not self._is_initial(k)
        }

    def set(self, values: Mapping[str, bytes]) -> None:
        self._start.update(values)
        self.rewind()

    def begin(self) -> None:
        """A generator is kept from the first pass on, as the script may not have seeded it."""
        for name, owner, key in self._places():
            if name in self._changed or isinstance(getattr(owner, key), GENERATORS):
                self._changed[name] = self._start[name]

    def _is_initial(self, name: str) -> bool:
        return _digest(self._start[name]) in self._initial.get(name, ())

    def rewind(self) -> None:
        """To the start of the pass."""
        now = self._take()
        owners = dict(self._owners())
        for name, stored in self._start.items():
            path, _, key = name.rpartition(".")
            if stored != now.get(name) and path in owners:
                value, current = pickle.loads(stored), getattr(owners[path], key, None)
                same_kind = type(value) is type(current) and not isinstance(value, np.ndarray)
                if same_kind and (adapter := adapter_for(current)):
                    adapter.put(current, adapter.take(value))  # others may refer to it
                else:
                    setattr(owners[path], key, value)

    def end(self) -> None:
        now = self._take()
        self._changed |= {name: v for name, v in now.items() if v != self._start.get(name)}

    def _owners(self) -> Iterator[tuple[str, Any]]:
        """A data set that is indexed has no passes."""
        dataset = self._loader.dataset
        yield "loader", self._loader
        if isinstance(dataset, IterableDataset):
            yield type(dataset).__name__, dataset
            return
        path, owner = "", self._loader._index_sampler
        while hasattr(owner, "__dict__"):
            path += f"/{type(owner).__name__}"
            yield path, owner
            owner = next((vars(owner)[key] for key in _SAMPLERS if key in vars(owner)), None)

    def _places(self) -> Iterator[tuple[str, Any, str]]:
        for path, owner in self._owners():
            for key, value in vars(owner).items():
                if isinstance(value, GENERATORS) or (
                    owner is not self._loader and is_carried(value)
                ):
                    yield f"{path}.{key}", owner, key

    def _take(self) -> dict[str, bytes]:
        values = {name: getattr(owner, key) for name, owner, key in self._places()}
        return {name: pickled(value) for name, value in values.items()}


def is_carried(value: object) -> bool:
    return isinstance(value, (*_SCALARS, *GENERATORS)) or _is_list_of_scalars(value)


def _is_list_of_scalars(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim == 1 and value.dtype is torch.int64 and value.is_cpu
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iuU" and not isinstance(value, np.memmap)
    return isinstance(value, list) and all(isinstance(item, _SCALARS) for item in value)


def pickled(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor's own pickle holds its address, so equal ones would not compare as equal."""
        if isinstance(value, torch.Generator):
            state, setter = value.get_state(), torch.Generator.set_state
            return torch.Generator, (str(value.device),), state, None, None, setter
        if isinstance(value, torch.Tensor):
            return torch.tensor, (value.numpy(),)
        return NotImplemented


def _digest(stored: bytes) -> bytes:
    return hashlib.sha256(stored).digest()[:8]
