"""Finds the data sets, samplers and collators among a script's variables, to watch them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ...data.attributes import MEDIUM_BYTES, MOST_BYTES, DataAttributes
from ...data.augmentation import generators_of, transform_of
from ...data.carried import samplers_of
from ...data.sources import parts_of
from ..variables.watched import OfDataSet, Watched
from .lasting import Lasting

if TYPE_CHECKING:
    from ..variables.reachable import Watch

_MOST_ARRAYS = 128  # in a tuple, as a TensorDataset has


class DataWatch:
    """The part of a Watch that knows data sets. For their attributes it is the `Surroundings`."""

    def __init__(self, watch: "Watch") -> None:
        self._watch, self.names, self.known = watch, watch.names, watch.known
        self.attributes: dict[int, DataAttributes] = {}  # by the id of a data set or the like
        self.watched_keys: set[str] = set()  # of those attributes
        self.replaced: set[int] = set()  # data from set-up, where a checkpoint had other data
        self.lasting = Lasting(self.names)
        self.late_watched: set[str] = set()  # the data of this epoch's passes, if it is new
        self._late: dict[str, Any] = {}  # as `known`, for that
        self._is_late = False
        self._watchers_of: dict[int, list[Watched]] = {}

    def adopt(self, data: Iterable[DataAttributes]) -> None:
        for each in data:
            self.attributes[id(each.holder)], each.around = each, self

    def generators(self) -> list[object]:
        return self._watch.generators()

    def add_late(self, name: str, loader: DataLoader[Any], holders: Iterable[object]) -> None:
        """What is new in a pass's loader. No pickle may refer to it, as set-up does not make it."""
        known, watched, self._is_late = set(self.known), set(self._watch.watched), True
        if id(loader) not in self.names:
            self._watch.add(name, loader)
            self._watch.explore_added()
        for number, each in enumerate(holders):  # one that a known data set has been given
            if id(each) not in self.attributes:
                self._keep_attributes(f"{name}'s part {number}", each)
        self._watch.explore_owners()
        self._is_late = False
        self.late_watched |= self._watch.watched.keys() - watched
        for each in self.known.keys() - known:
            self._late[each] = self.known.pop(each)
            self.names.pop(id(self._late[each]), None)

    def forget_late(self) -> None:
        for name in {*self.late_watched, *self._late}:
            if isinstance(watched := self._watch.watched.get(name), OfDataSet):
                del self.attributes[id(watched.attributes.holder)]
            self._watch.forget(name)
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
                for name, each in self._watch.watched.items()
                if f"{name.removeprefix('tensors of ')}.".startswith(starts)
            ]
        watchers = self._watchers_of[id(value)]
        for each in watchers if look else ():
            each.look()
        return any(each.changed for each in watchers) if watchers else None

    def watch(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        """Returns the parts to go on with. A stream is restored with its pass."""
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
            if self._watch.is_own_loop and not self._is_late:
                parts.append((".dataset", value.dataset))
        else:
            self._keep_attributes(name, value)
        for path, each in parts_of(value):
            if isinstance(each, DataLoader | Dataset):
                parts.append((path, each))
            elif all(each is not other for other in self._watch.owners.values()):
                parts += [(path + key, part) for key, part in self.watch(name + path, each)]
        if not self._watch.is_own_loop:
            return parts
        code = (value.collate_fn, transform_of(value.dataset)) if is_loader else (value,)
        generators = generators_of(*code)
        return parts + [(f"'s generator {n}", each) for n, each in enumerate(generators)]

    def _watch_loader(self, name: str, loader: DataLoader[Any]) -> None:
        self._watch.owners[name] = loader
        for number, each in enumerate(samplers_of(loader)):
            if id(each) not in self.names and not type(each).__module__.startswith("reknit."):
                self._watch.owners[self._watch.know(f"{name}'s sampler {number}", each)] = each

    def keys_to_watch(self, owner: object, named: set[str]) -> set[str]:
        """All that loading fills is left out or none, as a flag must not outlast its cache."""
        if not (data := self.attributes.get(id(owner))):
            return named
        filled, values = named & data.uses.changed & data.uses.read, vars(owner)
        if any(_has_gaps(values[key]) for key in filled):
            elsewhere = self._watch.uses.named_outside_loading
            named = named - filled if elsewhere.isdisjoint(f".{key}" for key in filled) else named
        self.watched_keys |= named
        return named

    def keys_of_loader(self, loader: DataLoader[Any]) -> set[str]:
        named = self._watch.code.attribute_names
        keys = named & {"collate_fn"}
        if named & {"dataset", "train_dataset"} and isinstance(loader.dataset, list | Tensor):
            keys.add("dataset")
        return keys

    def _keep_attributes(self, name: str, holder: object) -> None:
        self._watch.owners[name] = holder
        if id(holder) not in self.attributes and hasattr(holder, "__dict__"):
            most = MEDIUM_BYTES if self._is_late else MOST_BYTES
            attributes = DataAttributes(name, holder, most, is_late=self._is_late)
            self.adopt([attributes])
            self._watch.watched[f"data set {name}"] = OfDataSet(attributes)


def _has_gaps(value: object) -> bool:
    return isinstance(value, dict) or (type(value) is list and any(each is None for each in value))
