"""Adds data sets, samplers and collators to the watch of a script's variables."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ...data.attributes import MEDIUM_BYTES, MOST_BYTES, DataAttributes
from ...data.augmentation import generators_of
from ...data.carried import samplers_of
from ...data.sources import parts_of
from ..variables.frames import Script
from ..variables.reachable import DATA_BYTES, Watch
from ..variables.watched import OfDataSet, Watched

_HOOK = re.compile("^on_|^log|step|loss|metric|eval")  # what a framework calls as it trains
_MOST_ARRAYS = 128  # in a tuple, as a TensorDataset has


class DataWatch(Watch):
    def __init__(
        self, script: Script, objects: Mapping[str, object], *, is_own_loop: bool = False
    ) -> None:
        super().__init__(script, objects, is_own_loop=is_own_loop)
        self.late_watched: set[str] = set()  # the data of this epoch's passes, if it is new
        self._late: dict[str, Any] = {}  # as `known`, for that
        self._is_late = False
        self._keys: set[str] = set()  # of the data sets' attributes that are watched
        self._watchers_of: dict[int, list[Watched]] = {}
        for name, value in objects.items() if is_own_loop else ():
            if isinstance(value, DataLoader):  # whose `state_dict` has only its position
                self.add(f"State's {name}.dataset", value.dataset)

    def explore_hooks(self, data: Iterable[DataAttributes]) -> None:
        """For a framework's loop, which keeps the attributes of `data` itself."""
        for each in data:
            self.attributes[id(each.holder)], each.around = each, self
        owners = [*self.known.items()]
        self._explore_pending()
        holders = [each.holder for each in self.attributes.values()]
        kinds = {base for each in holders for base in type(each).__mro__}
        loading = {id(member) for kind in kinds for member in vars(kind).values()}
        self._functions = {each for each in self._functions if id(each) not in loading}
        self.loops = [(each.__code__, 0) for each in self._functions if _HOOK.search(each.__name__)]
        self._attribute_names &= self.uses.named
        held = {id(value) for each in holders for value in vars(each).values()}
        for name, owner in owners:  # as a data module holds an array under another name
            values = getattr(owner, "__dict__", {})
            for key in sorted(key for key in values if f".{key}" in self.uses.written):
                if id(values[key]) in held:
                    self.add(f"{name}.{key}", values[key])
        self._explore_pending()
        self._explore_data()

    def add_late(self, name: str, loader: DataLoader[Any], holders: Iterable[object]) -> None:
        """What is new in a pass's loader. No pickle may refer to it, as set-up does not make it."""
        known, watched, self._is_late = set(self.known), set(self.watched), True
        if id(loader) not in self.names:
            self.add(name, loader)
            self._explore_pending()
        for number, each in enumerate(holders):  # one that a known data set has been given
            if id(each) not in self.attributes:
                self._keep_attributes(f"{name}'s part {number}", each)
        self._explore_data()
        self._is_late = False
        self.late_watched |= self.watched.keys() - watched
        for each in self.known.keys() - known:
            self._late[each] = self.known.pop(each)
            self.names.pop(id(self._late[each]), None)

    def forget_late(self) -> None:
        for name in self.late_watched:
            if isinstance(watched := self.watched.pop(name), OfDataSet):
                del self.attributes[id(watched.attributes.holder)]
        for name in self._late:
            self._opaque.pop(name, None)
            self.iterators.pop(name, None)
        for each in (self._late, self.late_watched, self._watchers_of):
            each.clear()

    def has_changed(self, value: object, *, look: bool = False) -> bool | None:
        """In place. None if it is not watched."""
        if id(value) not in self._watchers_of:
            parts = {id(value), *map(id, value[:_MOST_ARRAYS] if type(value) is tuple else ())}
            names = [name for name, each in (self.known | self._late).items() if id(each) in parts]
            starts = tuple(name + mark for name in names for mark in "[.")
            self._watchers_of[id(value)] = [
                each
                for name, each in self.watched.items()
                if f"{name.removeprefix('tensors of ')}.".startswith(starts)
            ]
        watchers = self._watchers_of[id(value)]
        for each in watchers if look else ():
            each.look()
        return any(each.changed for each in watchers) if watchers else None

    def _watch_data(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        """A stream is restored with its pass."""
        is_loader = isinstance(value, DataLoader)
        if isinstance(value, IterableDataset):
            return ()
        if is_loader and (base := vars(value).get("base_dataloader")) is not None:  # Accelerate's
            return [(".base_dataloader", base)]
        if is_loader and isinstance(value.dataset, IterableDataset):
            return [(".dataset", value.dataset)]
        parts = []
        if is_loader:
            self._watch_loader(name, value)
            if self._is_own_loop and not self._is_late:
                parts.append((".dataset", value.dataset))
        else:
            self._keep_attributes(name, value)
        for path, each in parts_of(value):
            if isinstance(each, DataLoader | Dataset):
                parts.append((path, each))
            elif all(each is not other for other in self._parts.values()):
                parts += [(path + key, part) for key, part in self._watch_data(name + path, each)]
        if not self._is_own_loop:
            return parts
        generators = generators_of(value.collate_fn if is_loader else value)
        return parts + [(f"'s generator {n}", each) for n, each in enumerate(generators)]

    def _watch_loader(self, name: str, loader: DataLoader[Any]) -> None:
        self._parts[name] = loader
        for number, each in enumerate(samplers_of(loader)):
            if id(each) not in self.names and not type(each).__module__.startswith("reknit."):
                self._parts[self._know(f"{name}'s sampler {number}", each)] = each

    def _note_if_costly(self, data: Watched, labels: set[str], *, is_variable: bool) -> None:
        if is_variable or not labels <= self._keys:
            super()._note_if_costly(data, labels, is_variable=is_variable)
        elif data.cost > DATA_BYTES:  # a batch's variable often has the attribute's name
            attributes = {f".{each}" for each in labels}
            data.is_costly = attributes.isdisjoint(self.uses.written)
            data.is_only_loaded = attributes.isdisjoint(self.uses.named_outside_loading)

    def _without_caches(self, keys: set[str], data: DataAttributes) -> set[str]:
        """All that loading fills is left out or none, as a flag must not outlast its cache."""
        filled, values = keys & data.uses.changed & data.uses.read, vars(data.holder)
        is_cache = any(_has_gaps(values[key]) for key in filled)
        if is_cache and self.uses.named_outside_loading.isdisjoint(f".{key}" for key in filled):
            return keys - filled
        return keys

    def _named_attributes(self, owner: Any) -> set[str]:
        if data := self.attributes.get(id(owner)):
            keys = self._without_caches(super()._named_attributes(owner), data)
            self._keys |= keys
            return keys
        if not isinstance(owner, DataLoader):
            return super()._named_attributes(owner)
        keys = self._attribute_names & {"collate_fn"}
        is_named = not self._attribute_names.isdisjoint(["dataset", "train_dataset"])
        if is_named and isinstance(owner.dataset, list | Tensor):
            keys.add("dataset")
        return keys

    def _keep_attributes(self, name: str, holder: object) -> None:
        self._parts[name] = holder
        if id(holder) not in self.attributes and hasattr(holder, "__dict__"):
            most = MEDIUM_BYTES if self._is_late else MOST_BYTES
            attributes = DataAttributes(name, holder, most, is_late=self._is_late)
            self.attributes[id(holder)], attributes.around = attributes, self
            self.watched[f"data set {name}"] = OfDataSet(attributes)


def _has_gaps(value: object) -> bool:
    return isinstance(value, dict) or (type(value) is list and any(each is None for each in value))
