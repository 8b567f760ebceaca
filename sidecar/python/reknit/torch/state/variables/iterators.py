"""Notices an iterator that is read across iterations. A restarted rank would begin it again."""

import gc
import io
import itertools
import operator
from collections.abc import Collection, Container, Iterator, Mapping
from types import GeneratorType
from typing import Any, NamedTuple, NoReturn

from torch.utils.data import Dataset, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...._launch import reports
from ...data.carried import pickled
from ..adapters import GENERATORS
from . import frames, input_files
from .bytecode import live_after, set_after
from .fingerprints import fingerprint, hides_class

_DEEPEST = 8


class _Mark(NamedTuple):
    """A part of an iterator's position."""

    value: Any
    counts: bool  # it is known to change with reading, so it shows a read by being new


_Position = dict[tuple[int, str], _Mark]


def is_iterator(value: object) -> bool:
    kind = type(value)  # a proxy has every special method
    return issubclass(kind, Iterator) and not (hides_class(value) or isinstance(value, io.IOBase))


def shows_position(iterator: object) -> bool:
    """One that a library has written in C, such as a database's cursor, may hide it."""
    is_pythons = type(iterator).__module__ in ("builtins", "itertools", "collections", "_csv")
    return is_pythons or hasattr(iterator, "__dict__") or operator.length_hint(iterator, -1) >= 0


def describe_loss(names: Collection[str]) -> str:
    return (
        f"the loop reads the iterator {', '.join(f'`{name}`' for name in sorted(names))} across "
        "iterations, and a restarted rank would read it from its start: loop over "
        "state.batches(loader), or read a StatefulDataLoader that you pass to State, or index "
        "the data by the step"
    )


class Lost:
    """On a restarted rank, stands for an iterator that the loop made, until it makes another."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __iter__(self) -> "Lost":
        return self

    def __next__(self) -> NoReturn:
        reports.fail_job(describe_loss([self.name]))


class Iterators:
    def __init__(self, objects: Collection[object], known: Container[int]) -> None:
        """State restores `objects`, and the random generators whose ids are `known`."""
        self._sources = [each for each in objects if hasattr(each, "load_state_dict")]
        self.known = known
        self._positions: dict[str, tuple[int, _Position]] = {}
        self._remade: set[int] = set()  # by the epoch's first lines, and not read since

    def moved(self, iterators: Mapping[str, object], *, after_head: bool = False) -> list[str]:
        """The names of those that have been read since the last call."""
        before = self._positions
        self._positions = {name: (id(it), self._position(it)) for name, it in iterators.items()}
        moved = [
            name
            for name, (identity, position) in self._positions.items()
            if name in before and before[name][0] == identity and _differ(before[name][1], position)
        ]
        unread = {identity for name, (identity, _) in self._positions.items() if name not in moved}
        if after_head:
            self._remade |= unread - {identity for identity, _ in before.values()}
        self._remade &= unread
        return moved

    def distrust(self, source: object) -> None:
        self._sources = [each for each in self._sources if each is not source]
        self._positions = {}

    def end_epoch(self) -> None:
        self._remade.clear()

    def name_if_lost(self, iterator: Any) -> str | None:
        """For one that the loop has made."""
        if isinstance(iterator, Lost):
            return iterator.name
        if id(iterator) in self._remade or any(map(self._is_restored, self._within(iterator))):
            return None
        names = (name for name, (each, _) in self._positions.items() if each == id(iterator))
        return next(names, getattr(iterator, "__name__", type(iterator).__name__))

    def _is_restored(self, value: Any) -> bool:
        if any(value is each or value is getattr(each, "_iterator", 0) for each in self._sources):
            return True
        frame = value.gi_frame if isinstance(value, GeneratorType) else None
        if frame is None:
            return False
        owner = frame.f_locals.get("self")
        return frames.is_ours(frame.f_code) or any(owner is each for each in self._sources)

    def _within(self, iterator: Any, depth: int = 0) -> Iterator[Any]:
        """Itself, and the iterators and objects of State's that it reads."""
        yield iterator
        if depth == _DEEPEST or isinstance(iterator, _BaseDataLoaderIter):
            return
        if self._is_restored(iterator):
            return
        for part in _parts_of(iterator):
            if input_files.is_input(part) and not input_files.is_input(iterator):
                yield part
            elif is_iterator(part):
                yield from self._within(part, depth + 1)
            elif hasattr(type(part), "__iter__") and any(part is each for each in self._sources):
                yield part

    def _position(self, iterator: Any) -> _Position:
        if isinstance(iterator, input_files.FILES) and not (
            input_files.is_input(iterator) and input_files.position_of(iterator) is None
        ):
            return {}  # its position is kept
        parts = (each for each in self._within(iterator) if not self._is_restored(each))
        return {(id(each), key): mark for each in parts for key, mark in self._marks(each)}

    def _marks(self, iterator: Any) -> Iterator[tuple[str, _Mark]]:
        """Without those of the iterators that it reads."""
        if isinstance(iterator, _BaseDataLoaderIter):
            yield "read", _Mark(iterator._num_yielded, True)
        elif input_files.is_input(iterator):
            # With no position, there is no telling that it is idle.
            position = input_files.position_of(iterator)
            yield "read", _Mark(object() if position is None else position, True)
        elif isinstance(iterator, itertools.count):
            yield "read", _Mark(repr(iterator), True)
        elif isinstance(iterator, GeneratorType):
            yield from self._generators_marks(iterator)
        elif (left := operator.length_hint(iterator, -1)) >= 0:
            yield "left", _Mark(left, True)
        else:  # a library's class, such as pandas' reader of chunks
            for name, value in getattr(iterator, "__dict__", {}).items():
                if type(value) is int:
                    yield name, _Mark(value, False)

    def _generators_marks(self, generator: Any) -> Iterator[tuple[str, _Mark]]:
        """One that only draws from the global generators has none that changes."""
        if (frame := generator.gi_frame) is None:
            yield " ended", _Mark(True, True)
            return
        if generator.gi_running:
            return
        has_begun = getattr(generator, "gi_suspended", frame.f_lasti >= 0)
        code, offset = frame.f_code, frame.f_lasti
        if has_begun:
            yield " line", _Mark(frame.f_lineno, False)
            owner = frames.read(frame, ["self"]).get("self")
            if isinstance(owner, IterableDataset) and hasattr(owner, "state_dict"):
                yield " state", _Mark(pickled(owner.state_dict()), False)
        for name, value in frames.read(frame, live_after(code, offset)).items():
            if hides_class(value) or any(value is each for each in self._sources):
                continue
            if isinstance(value, Dataset):
                yield name, _Mark([fingerprint(each) for each in vars(value).values()], False)
            elif is_iterator(value) or not has_begun:
                continue
            elif isinstance(value, GENERATORS) and id(value) not in self.known:
                yield name, _Mark(pickled(value), True)
            else:
                yield name, _Mark(fingerprint(value), name in set_after(code, offset))


def _parts_of(iterator: Any) -> list[Any]:
    parts = gc.get_referents(iterator)
    if isinstance(iterator, GeneratorType):
        if iterator.gi_frame is None or iterator.gi_running:
            return []
        parts += gc.get_referents(iterator.gi_frame)
    parts += [each for part in parts if type(part) is tuple for each in part[:_DEEPEST]]
    parts += getattr(iterator, "__dict__", {}).values()
    return list({id(part): part for part in parts if not hides_class(part)}.values())


def _differ(before: _Position, now: _Position) -> bool:
    return any(
        mark.value != before[key].value if key in before else mark.counts
        for key, mark in now.items()
    )
