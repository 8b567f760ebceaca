"""What a pass over a loader leaves behind for the next, which a restarted rank would lack.

That is the state of `generator=`, a sampler's count of epochs, a list that is shuffled in place,
and the like. They are found by comparing attributes before and after each pass.
"""

import hashlib
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ..._launch import reports
from ..state.adapters import GENERATORS, adapter_for
from . import pickles

_SCALARS = (bool, int, float, str, type(None), np.generic)
_SAMPLERS = ("sampler", "batch_sampler")

# What is known of an object that set-up has not given a name, before a second pass has shown more.
FRESH, LASTING, UNKNOWN = "fresh", "lasting", "unknown"

# Plain data, for the checkpoint. By an attribute's name, "changed" has its pickled value, "initial"
# the digests of values that the script gave it, and "reset" says whether the script does so again.
# "at start" has the values that only a rank needs that resumes inside the pass. Outside all passes,
# "between" has the owner's name from set-up and the value, or else how long the owner lives.
_Entry = dict[str, Any]


class Carried:
    """For all of a loop's loaders. A restarted rank knows each by its kind and turn in an epoch."""

    def __init__(self, entries: dict[str, _Entry] | None = None) -> None:
        self.entries = entries or {}
        self._restored = {id(each): each.get("between", {}) for each in self.entries.values()}
        self._known: weakref.WeakKeyDictionary[Any, _Entry] = weakref.WeakKeyDictionary()
        self._passes: dict[int, Attributes] = {}  # by the entry's id

    def find_position(self) -> str | None:
        """An attribute that holds a place in this rank's data, as a sampler's count does not."""
        for entry in self.entries.values():
            for name, stored in entry["changed"].items():
                harmless = (*GENERATORS, *_SCALARS) if name.startswith("/") else GENERATORS
                if not isinstance(pickle.loads(stored), harmless):
                    return str(name.rpartition("/")[2])
        return None

    def look(self, names: Mapping[int, str], life_of: Callable[..., str]) -> None:
        """Before a checkpoint. `names` are those of the objects that set-up makes."""
        if all(each.has_ended for each in self._passes.values()):
            for each in self._passes.values():
                each.note_between(names, life_of)

    def begin_epoch(self) -> None:
        """Lets go of the last one's loaders."""
        self._passes.clear()

    def restore_between(self, known: Mapping[str, object]) -> None:
        """Before the epoch's first lines, which may set an attribute back to its first value."""
        for between in self._restored.values():
            for name, (owner, stored) in between.items():
                if stored and owner in known:
                    _put(known[owner], name.rpartition(".")[2], stored)
                elif stored:
                    between[name] = LASTING, None

    def begin(self, loader: DataLoader[Any], turn: int, resuming: bool) -> "Attributes":
        dataset = loader.dataset
        has_size = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        size = len(cast(Sized, dataset)) if has_size else None
        key = f"{turn} {type(dataset).__name__} {size} {type(loader.sampler).__name__}"
        is_new = loader not in self._known
        entry = self.entries.get(key) if is_new else self._known[loader]
        entry = entry or {"changed": {}, "initial": {}, "reset": {}}
        self.entries[key] = self._known[loader] = entry
        for each in self.entries.values():
            each.pop("between", None)
        attributes = self._passes[id(entry)] = Attributes(loader, entry)
        if (between := self._restored.pop(id(entry), None)) is not None:
            attributes.restore(resuming, between)
        else:
            attributes.learn(is_new)
        attributes.begin()
        return attributes


class Attributes:
    """Of one loader, during one pass."""

    def __init__(self, loader: DataLoader[Any], entry: _Entry) -> None:
        self._loader, self._entry, self.has_ended = loader, entry, False
        self._changed: dict[str, bytes] = entry["changed"]
        self._initial: dict[str, list[bytes]] = entry["initial"]
        self._reset: dict[str, bool] = entry["reset"]
        self._start = self._take()

    def learn(self, is_new: bool) -> None:
        """Notes what the script has done since the last pass."""
        for name, value in self._start.items():
            if self._changed.get(name) == value:
                self._reset.setdefault(name, False)
            elif self._is_initial(name):
                self._reset |= {name: True} if name in self._changed else {}
            elif is_new:  # a few will do, where each epoch makes its own loader
                self._initial[name] = [*self._initial.get(name, ())[:7], _digest(value)]

    def restore(self, resuming: bool, between: Mapping[str, tuple[str, Any]]) -> None:
        """At an epoch's start, what the script has set since the checkpoint stands."""
        for name, value in self._changed.items():
            if resuming or self._is_missing(name, *between.get(name, ("", None))):
                self._start[name] = value
        self._start |= self._entry.get("at start", {}) if resuming else {}
        self.rewind()

    def _is_missing(self, name: str, life: str, stored: bytes | None) -> bool:
        """Whether it lacks what the last pass has left, rather than having been set anew."""
        if stored is not None or (name in self._start and not self._is_initial(name)):
            return False
        if name in self._reset and life != LASTING:
            return not self._reset[name]
        if life in (LASTING, UNKNOWN) and self._start.get(name) != self._changed[name]:
            reports.fail_job(
                f"a restarted rank cannot tell whether {name.rpartition('/')[2]} goes on from the "
                "last epoch: make it before the loop and hold it in a variable, or make it anew in "
                "each epoch"
            )
        return not life

    def note_between(self, names: Mapping[int, str], life_of: Callable[..., str]) -> None:
        between = self._entry["between"] = {}
        for name, owner, key in self._places():
            value = getattr(owner, key)
            stored = pickled(value)
            if isinstance(value, GENERATORS) and id(value) in names:  # restored as a variable
                between[name] = "", b""
            elif name in self._changed or _digest(stored) not in self._initial.get(name, ()):
                if id(owner) in names:
                    between[name] = names[id(owner)], stored
                elif name in self._changed:
                    between[name] = life_of(self._loader, owner, value), None

    def note_first_draw(self) -> None:
        """The script's variables may lead to a sampler, and bring it back as it is later."""
        now, unchanged = self._take(), self._start.keys() - self._changed.keys()
        moved = (name for name in unchanged if self._start[name] != now.get(name))
        self._entry["at start"] |= {name: self._start[name] for name in moved}

    def begin(self) -> None:
        """A generator is kept from the first pass on, as the script may not have seeded it."""
        for name, owner, key in self._places():
            if name in self._changed or isinstance(getattr(owner, key), GENERATORS):
                self._changed[name] = self._start[name]
        unchanged = self._start.keys() - self._changed.keys()
        self._entry["at start"] = {k: self._start[k] for k in unchanged if not self._is_initial(k)}

    def _is_initial(self, name: str) -> bool:
        return _digest(self._start[name]) in self._initial.get(name, ())

    def rewind(self) -> None:
        """To the start of the pass."""
        now = self._take()
        owners = dict(self._owners())
        for name, stored in self._start.items():
            path, _, key = name.rpartition(".")
            if stored and stored != now.get(name) and path in owners:
                _put(owners[path], key, stored)

    def end(self) -> None:
        now, self.has_ended = self._take(), True
        self._changed |= {name: v for name, v in now.items() if v != self._start.get(name)}

    def _owners(self) -> Iterator[tuple[str, Any]]:
        """A data set that is indexed has no passes."""
        dataset = self._loader.dataset
        yield "loader", self._loader
        if isinstance(dataset, IterableDataset):
            yield type(dataset).__name__, dataset
            return
        path = ""
        for owner in samplers_of(self._loader):
            path += f"/{type(owner).__name__}"
            yield path, owner

    def _places(self) -> Iterator[tuple[str, Any, str]]:
        for path, owner in self._owners():
            for key, value in vars(owner).items():
                # A stream's lists of lists are its samples.
                is_kept = is_carried(value, nested=path.startswith("/"))
                if isinstance(value, GENERATORS) or (owner is not self._loader and is_kept):
                    yield f"{path}.{key}", owner, key

    def _take(self) -> dict[str, bytes]:
        values = {name: getattr(owner, key) for name, owner, key in self._places()}
        return {name: pickled(value) for name, value in values.items()}


def samplers_of(loader: DataLoader[Any]) -> Iterator[Any]:
    """From the outermost."""
    owner = loader._index_sampler
    while hasattr(owner, "__dict__"):
        yield owner
        owner = next((vars(owner)[key] for key in _SAMPLERS if key in vars(owner)), None)


def _put(owner: object, key: str, stored: bytes) -> None:
    value, current = pickle.loads(stored), getattr(owner, key, None)
    same_kind = isinstance(
        current, dict if type(value) is dict else type(value)
    ) and not isinstance(value, np.ndarray)
    if same_kind and (adapter := adapter_for(current)):
        adapter.put(current, adapter.take(value))  # others may refer to it
    else:
        setattr(owner, key, value)


def is_carried(value: object, *, nested: bool = True) -> bool:
    """Numbers, generators, flat lists and, if `nested`, the buckets that a sampler may shuffle."""
    if isinstance(value, torch.Tensor):
        return value.ndim == 1 and value.dtype is torch.int64 and value.is_cpu
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iuU" and not isinstance(value, np.memmap)
    if not (isinstance(value, list) or (nested and isinstance(value, dict))):
        return isinstance(value, (*_SCALARS, *GENERATORS))
    items = value.values() if isinstance(value, dict) else value
    kinds = set(map(type, items))
    if nested and kinds == {np.ndarray}:
        return all(map(is_carried, items))
    if nested and kinds == {list}:
        kinds = set(map(type, itertools.chain.from_iterable(items)))
    return all(issubclass(kind, _SCALARS) for kind in kinds)


def pickled(value: Any) -> bytes:
    """Empty if it has none. A defaultdict's factory is often a lambda."""
    return pickles.pickled(dict(value) if isinstance(value, dict) else value) or b""


def _digest(stored: bytes) -> bytes:
    return hashlib.sha256(stored).digest()[:8]
