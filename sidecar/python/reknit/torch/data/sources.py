"""The state of all that a loader makes its batches from: data sets, transforms and a collator."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from multiprocessing.managers import BaseProxy
from multiprocessing.sharedctypes import SynchronizedBase
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..state.variables.fingerprints import hides_class
from ..state.variables.handles import is_stateless
from . import forks, generators
from .attributes import MEDIUM_BYTES, Changes, DataAttributes, Nothing, Surroundings
from .augmentation import transform_of
from .batch_checksums import batch_checksum
from .places import WRAPPED, Reach, is_model

_MOST_JOINED = 16  # data sets in a list, as each costs some time in every step
_TRIALS = 32  # loads, after which two runs with unseeded random numbers are all but sure to differ

Snapshot = list[Changes]


def parts_of(holder: object) -> Iterator[tuple[str, Any]]:
    """The data sets, transforms and collators in its attributes."""
    for key, value in getattr(holder, "__dict__", {}).items():
        if hides_class(value):
            continue
        if key == "dataset" and (transform := transform_of(value)) and _has_attributes(transform):
            yield ".dataset's transform", transform
        if (isinstance(value, Dataset) or key in WRAPPED) and _has_attributes(value):
            yield f".{key}", value
        elif type(value) in (list, tuple) and len(value) <= _MOST_JOINED:
            joined = ((f".{key}[{number}]", each) for number, each in enumerate(value))
            yield from (
                (path, each)
                for path, each in joined
                if issubclass(type(each), Dataset) and _has_attributes(each)
            )


def _has_attributes(value: object) -> bool:
    """Hugging Face's data set is constant, and a model is restored as such."""
    if isinstance(value, type) or is_stateless(value) or is_model(value):
        return False
    if isinstance(value, FunctionType | MethodType):
        return bool((reach := Reach(value)).stores() or reach.settings())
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


class Sources:
    def __init__(
        self, attributes: Iterable[DataAttributes] = (), around: Surroundings | None = None
    ) -> None:
        self.attributes, self.around = [*attributes], around or Nothing()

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
        return [each.take(large=True, look=for_workers) for each in self._parts(for_workers)]

    @contextlib.contextmanager
    def as_in(self, snapshot: Snapshot, *, for_workers: bool) -> Iterator[None]:
        with self.preserved(for_workers=for_workers):
            for each, changes in zip(self._parts(for_workers), snapshot, strict=False):
                each.put(changes, large=True, look=for_workers)
                each.check_set_again("change it only between epochs", look=for_workers)
            yield

    @contextlib.contextmanager
    def preserved(self, *, for_workers: bool) -> Iterator[None]:
        put_backs = [each.keeping_objects() for each in self._parts(for_workers)]
        try:
            yield
        finally:
            for put_back in put_backs:
                put_back()

    def _parts(self, for_workers: bool) -> Iterator[DataAttributes]:
        for each in self.attributes:
            yield each
            if for_workers and each.settings:
                each.settings.around = each.around
                yield each.settings


class Loaded(NamedTuple):
    """A batch that a worker has loaded."""

    label: str  # of its pass
    seed: int  # of its pass
    number: int
    indices: Any
    checksum: int


@dataclasses.dataclass
class Workers:
    """What a checkpoint has of a loader's workers."""

    snapshot: Snapshot | None = None  # of the data, as they began
    last: Loaded | None = None

    @contextlib.contextmanager
    def starting(self, sources: Sources) -> Iterator[None]:
        """They see no later change to the data, so a restarted rank's must not either."""
        if self.snapshot is not None:
            with sources.as_in(self.snapshot, for_workers=True):
                yield
        else:
            self.snapshot = sources.snapshot(for_workers=True)
            yield


def shares_memory(loader: DataLoader[Any]) -> bool:
    """With its workers, which then see the script's changes at no certain batch."""
    holders = holders_of(loader) if loader.num_workers else ()
    return any(
        isinstance(value, SynchronizedBase | BaseProxy)
        or (isinstance(value, Tensor) and value.is_cpu and _is_shared(value))
        for holder in holders
        for value in Reach(holder).values.values()
    )


def _is_shared(tensor: Any) -> bool:
    return bool(tensor.layout is torch.strided and tensor.is_shared())


def is_unseeded(loader: DataLoader[Any]) -> bool:
    """Whether its batches differ from run to run, as they do with numbers from the system."""
    states = generators.states()

    def first_batches() -> int:
        generators.set_states(states)
        vars(loader).update(persistent_workers=False, _iterator=None, parked=loader._iterator)
        loader.pin_memory = False  # as a fork cannot use the GPU
        count = max(2, _TRIALS // (loader.batch_size or 4))
        return batch_checksum([*itertools.islice(loader, count)])

    return shares_memory(loader) or forks.varies(first_batches)
