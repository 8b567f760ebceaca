"""The state of all that a loader makes its batches from: data sets, transforms and a collator."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..state.adapters import GENERATORS
from ..state.variables.handles import is_stateless
from . import forks, generators
from .attributes import MEDIUM_BYTES, Changes, DataAttributes
from .augmentation import generators_of
from .batch_checksums import batch_checksum
from .pickles import checksum_of

_WRAPPED = ("base_dataloader", "dataset", "data_collator", "collate_fn", "transform")
_MOST_JOINED = 16  # data sets in a list, as each costs some time in every step
_TRIALS = 32  # loads, after which two runs with unseeded random numbers are all but sure to differ

Snapshot = list[Changes]


def parts_of(holder: object) -> Iterator[tuple[str, Any]]:
    """The data sets, transforms and collators in its attributes."""
    for key, value in getattr(holder, "__dict__", {}).items():
        if (isinstance(value, Dataset) or key in _WRAPPED) and _has_attributes(value):
            yield f".{key}", value
        elif type(value) in (list, tuple) and len(value) <= _MOST_JOINED:
            joined = ((f".{key}[{number}]", each) for number, each in enumerate(value))
            yield from (
                (path, each)
                for path, each in joined
                if isinstance(each, Dataset) and _has_attributes(each)
            )


def _has_attributes(value: object) -> bool:
    """Hugging Face's data set is constant, and a model is restored as such."""
    if isinstance(value, FunctionType | MethodType | type) or is_stateless(value):
        return False
    if isinstance(value, nn.Module) and next(value.parameters(), None) is not None:
        return False
    is_constant = type(value).__module__.startswith("datasets.")
    return type(getattr(value, "__dict__", None)) is dict and not is_constant


def holders_of(*sources: object, with_streams: bool = False) -> list[Any]:
    """But for loaders and streams, whose attributes are part of their passes."""
    found = {id(each): each for each in sources if _has_attributes(each)}
    for holder in (pending := [*found.values()]):  # which grows
        pending += [
            found.setdefault(id(part), part)
            for _, part in parts_of(holder)
            if id(part) not in found
        ]
    left_out = DataLoader if with_streams else DataLoader | IterableDataset
    return [each for each in pending if not isinstance(each, left_out)]


class Trial(NamedTuple):
    """What a load of the same sample leaves behind each time, as it would not in a cache."""

    kept: list[str]
    lost: list[str]


class Sources:
    def __init__(self, attributes: Iterable[DataAttributes] = ()) -> None:
        self.attributes = [*attributes]

    def add(self, holders: Iterable[object]) -> None:
        known = {id(each.holder) for each in self.attributes}
        self.attributes += [
            DataAttributes(type(each).__name__, each, MEDIUM_BYTES)
            for each in holders
            if id(each) not in known
        ]

    def add_generators(self, found: Iterable[object]) -> None:
        """Those that are no holder's attribute, as in a list of transforms or in a global."""
        known = {id(each) for kept in self.attributes for each in vars(kept.holder).values()}
        others = {id(each): each for each in found if id(each) not in known}
        if others:
            self.add([SimpleNamespace(**{str(n): v for n, v in enumerate(others.values())})])

    def state_dict(self) -> Snapshot:
        return [each.take() for each in self.attributes]

    def load_state_dict(self, saved: Snapshot) -> None:
        for each, changes in zip(self.attributes, saved, strict=False):
            each.put(changes)
            each.check_set_again("derive it from a number, such as the epoch")

    def snapshot(self, *, for_workers: bool) -> Snapshot:
        """One for a batch must be quick, so it has only what was known to have changed."""
        return [each.take(large=True, look=for_workers) for each in self.attributes]

    @contextlib.contextmanager
    def as_in(self, snapshot: Snapshot, *, for_workers: bool) -> Iterator[None]:
        put_backs = [each.keeping_objects() for each in self.attributes]
        for each, changes in zip(self.attributes, snapshot, strict=False):
            each.put(changes, large=True, look=for_workers)
            each.check_set_again("change it only between epochs", look=for_workers)
        yield
        for put_back in put_backs:
            put_back()

    def try_loading(self, loader: DataLoader[Any], *, by_state_dict: bool = False) -> Trial:
        """In a fork. If it cannot load a sample there, it finds nothing.

        With `by_state_dict`, it leaves out what the data set's own `state_dict` brings back.
        """
        data: Any = loader.dataset
        states = generators.states()

        def load() -> int:
            generators.set_states(states)
            sample = data[0]
            return batch_checksum(loader.collate_fn([sample] if loader._auto_collation else sample))

        def attempt(count: int) -> tuple[Trial, list[int]]:
            load()
            self.add_generators(generators_of(loader.dataset, loader.collate_fn))
            if self.attributes and not loader.num_workers:
                self.add_generators(self.attributes[0].around.generators())
            own = by_state_dict and hasattr(data, "state_dict") and copy.deepcopy(data.state_dict())
            before, start, checksums = self._checksums(), self.state_dict(), [load()]
            if own:
                data.load_state_dict(own)
            changed = [key for key, now in self._checksums().items() if now != before.get(key)]
            for _ in range(count - 1):
                for each, changes in zip(self.attributes, start, strict=True):
                    each.put(changes)
                checksums.append(load())
            kept = [name for name, is_kept in changed if is_kept]
            return Trial(kept, [name for name, is_kept in changed if not is_kept]), checksums

        (result,) = forks.results(lambda: attempt(2))
        trial, checksums = result or (Trial([], []), [])
        if len(set(checksums)) > 1 and not trial.lost:
            first, second = forks.results(*[lambda: attempt(_TRIALS)] * 2)
            if first and first == second:  # so it is no unseeded random number
                trial.lost.append(f"something inside this {type(loader.dataset).__name__}")
        return trial

    def _checksums(self) -> dict[tuple[str, bool], int | None]:
        """Of what loading changes and reads, by its name and whether it is kept."""
        return {
            (f"`{each.name}.{key}`", key not in caches): checksum_of(value)
            for each in self.attributes
            for caches in [each.caches()]
            for key, value in vars(each.holder).items()
            if key in each.uses.read and (key in each.uses.changed or key in caches)
            if not isinstance(value, GENERATORS)
        }


def is_unseeded(loader: DataLoader[Any]) -> bool:
    """Whether its batches differ from run to run, as they do with numbers from the system."""
    states = generators.states()

    def first_batches() -> int:
        generators.set_states(states)
        vars(loader).update(persistent_workers=False, _iterator=None, parked=loader._iterator)
        count = max(2, _TRIALS // (loader.batch_size or 4))
        return batch_checksum([*itertools.islice(loader, count)])

    return forks.varies(first_batches)
