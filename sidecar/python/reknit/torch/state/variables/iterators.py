"""Notices an iterator that is read across iterations. A restarted rank would begin it again."""

import gc
import io
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping
from types import FrameType, GeneratorType
from typing import Any

from torch.utils.data import Dataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import frames
from .bytecode import live_after
from .fingerprints import fingerprint

_DEEPEST = 8


def is_iterator(value: object) -> bool:
    return issubclass(type(value), Iterator) and not isinstance(value, io.IOBase)


class Iterators:
    def __init__(self, objects: Collection[object]) -> None:
        """An iterator over one of `objects`, which State restores, goes on where it was."""
        self._sources = [each for each in objects if hasattr(each, "load_state_dict")]
        self._positions: dict[str, tuple[int, Any]] = {}

    def moved(self, iterators: Mapping[str, object]) -> list[str]:
        """The names of those that have been read since the last call."""
        before = self._positions
        self._positions = {name: (id(it), self._position(it, 0)) for name, it in iterators.items()}
        return [
            name
            for name, (identity, position) in self._positions.items()
            if name in before and before[name][0] == identity and _differ(before[name][1], position)
        ]

    def _position(self, iterator: Any, depth: int) -> Any:
        """None where there is none to lose, or none yet."""
        if depth > _DEEPEST or any(iterator is each for each in self._sources):
            return None
        if isinstance(iterator, _BaseDataLoaderIter):
            kept = any(getattr(each, "_iterator", None) is iterator for each in self._sources)
            return None if kept else iterator._num_yielded
        if isinstance(iterator, itertools.count):
            return repr(iterator)
        parts = gc.get_referents(iterator)
        own: Any = None
        if isinstance(iterator, GeneratorType):
            frame: FrameType | None = iterator.gi_frame
            if frame is None:
                return "ended"
            if iterator.gi_running or frames.is_ours(frame.f_code):
                return None
            if any(frame.f_locals.get("self") is each for each in self._sources):
                return None
            # One that only draws random numbers has no variable that lives past its `yield`.
            if getattr(iterator, "gi_suspended", frame.f_lasti >= 0):
                live = frames.read(frame, live_after(frame.f_code, frame.f_lasti))
                own = [_state_of(value) for value in live.values()]
            parts = [*parts, *gc.get_referents(frame)]
        elif not any(map(is_iterator, parts)):
            own = operator.length_hint(iterator)
        parts += [each for part in parts if type(part) is tuple for each in part[:_DEEPEST]]
        parts += getattr(iterator, "__dict__", {}).values()
        inner = {id(part): part for part in parts if is_iterator(part)}
        return own, *(self._position(part, depth + 1) for part in inner.values())


def _state_of(value: object) -> Any:
    if isinstance(value, Dataset):
        return [fingerprint(each) for each in vars(value).values()]
    return None if is_iterator(value) else fingerprint(value)


def _differ(before: Any, now: Any) -> bool:
    if isinstance(before, tuple) and isinstance(now, tuple):
        return any(map(_differ, before, now))
    return before is not None and now is not None and bool(before != now)
