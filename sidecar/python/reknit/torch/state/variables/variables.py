"""What a checkpoint holds of the loop's variables.

A variable carries over if the code may read it before it sets it. Of those, a checkpoint has the
ones that were set since the loop began, and the objects that have changed in place.
"""

import warnings
from collections.abc import Mapping
from types import FrameType
from typing import Any

from torch import Tensor

from ...._core.errors import UsageError
from ...backend.regions import is_lendable
from . import frames
from .bytecode import globals_of, is_function, live_after
from .fingerprints import SCALARS
from .iterators import Iterators, is_iterator
from .pickling import Pickled, Pickler, Settler, unpickle
from .watch import ByAdapter, Names, Tensors, Watch

_ABSENT = object()
_LENT_BYTES = 1 << 20  # less is cheap to copy at each boundary


class Variables:
    """Make it as the loop begins, before anything is restored."""

    def __init__(self, objects: Mapping[str, object], *, enabled: bool) -> None:
        self._enabled = enabled
        self._script = frames.Script()
        self._watch = Watch(self._script, objects if enabled else {})
        self._iterators = Iterators(objects.values())
        self._enumerations = frames.Enumerations()
        self._offsets: dict[str, int] = {}  # of each loop's `enumerate` from its own count
        self._picklable: dict[type, bool] = {}
        self._initial: dict[tuple[str, str], object] = {}
        self._at_epochs_start: dict[str, dict[str, Any]] = {}
        self._told: set[str] = set()
        self._loop_ends = [False]  # the ways in which the code may go on
        for place, frame in self._frames().items():
            for name, value in self._live(frame).items():
                self._initial[place, name] = value
                self._watch.add(name, value)
            if is_function(frame.f_code):
                self._watch.add_globals(frame.f_globals, globals_of(frame.f_code))
        self._watch.explore()
        self.check_iterators(refuse=False)

    def follow(self, code: Mapping[str, object], known: Mapping[str, object]) -> None:
        """For a framework's loop: watches what the script's `code` can reach, but for `known`."""
        self._script.disown_caller()
        self._watch = Watch(self._script, known)
        for name, value in code.items():
            self._watch.add(name, value)
        self._watch.explore()

    def close(self) -> None:
        """Lets go of the script's objects. A framework's are needed after its loop too."""
        if self._enabled:
            self._watch = Watch(self._script, {})
        self._initial.clear()

    def count_from(self, loop: str, number: int, *, resumes: bool) -> None:
        """Has an `enumerate` around the loop go on where it was. The next iteration is `number`."""
        offset = self._offsets.pop(loop, None)
        if self._enabled and (counter := self._enumerations.find()):
            if resumes and offset is not None:
                frames.set_count(counter, number + offset)
            self._offsets[loop] = frames.count_of(counter) - number

    def begin_epoch(self) -> None:
        """A rank that resumes inside the epoch runs its first lines again, from these numbers."""
        self._at_epochs_start = {
            place: {name: value for name, value in values.items() if isinstance(value, SCALARS)}
            for place, values in self._assigned().items()
        }

    def look(self) -> None:
        """Before `take` and `lendable`."""
        for watched in self._watch.watched.values():
            watched.look()

    def tensors(self) -> dict[str, Tensor]:
        """All that may come to be lent."""
        return {name: t for each in self._families() for name, t in each.tensors.items()}

    def lendable(self) -> dict[str, Tensor]:
        """Large tensors that the loop changes in place, such as a weight average."""
        changed = (each.written for each in self._families() if each.has_new_contents)
        found = {name: t for each in changed for name, t in each.items() if is_lendable(t)}
        return found if sum(tensor.nbytes for tensor in found.values()) > _LENT_BYTES else {}

    def generators(self) -> list[object]:
        watched = self._watch.watched.values()
        return [each.value for each in watched if isinstance(each, ByAdapter)]

    def end_loop(self) -> bool:
        """Returns whether a checkpoint can hold all the variables that the code after it needs."""
        self._loop_ends = [True]
        pickler = Pickler(self._watch, self._picklable)
        try:
            pickler.pickled(self._assigned())
        except Exception:
            return False
        finally:
            self._loop_ends = [False, True]  # as a new job may train on
        return pickler.is_whole

    def take(self) -> Pickled:
        assigned = self._assigned()
        changed = {name: each.take() for name, each in self._watch.watched.items() if each.changed}
        try:
            return self._pickled((assigned, changed, self._offsets, self._at_epochs_start))
        except Exception:
            for values in (*assigned.values(), changed):
                self._refuse_unpicklable(values)
            raise

    def put(self, pickled: Pickled, *, before_epoch: bool, is_newcomer: bool) -> None:
        """It passes over what this rank lacks: it may have another's, or a newer script."""
        assigned, changed, self._offsets, self._at_epochs_start = unpickle(pickled, self._watch)
        settle = Settler(self._watch)
        for name, saved in changed.items():
            watched = self._watch.watched.get(name)
            is_random = isinstance(watched, ByAdapter) and watched.adapter.is_random
            if watched and not (is_newcomer and is_random):
                watched.put(saved, settle)
        for place, frame in self._frames().items():
            saved = assigned.get(place, {})
            values = settle(saved, frames.read(frame, saved))
            if before_epoch:
                first = {k: v for (at, k), v in self._initial.items() if at == place}
                values |= {k: v for k, v in first.items() if isinstance(v, SCALARS) and k in values}
                values |= self._at_epochs_start.get(place, {})
            frames.write(frame, values)
        self._iterators.moved({})

    def check_iterators(self, *, refuse: bool) -> None:
        """A job that is well under way is only warned, as to end it would lose more."""
        found = dict(self._watch.iterators)
        for values in self._assigned().values():
            found |= {name: value for name, value in values.items() if self._is_bare(value)}
        for owner, watched in self._watch.watched.items():
            if isinstance(watched, Names) and watched.changed:
                found |= {f"{owner}.{k}": v for k, v in watched.take().items() if self._is_bare(v)}
        if not (moved := sorted(set(self._iterators.moved(found)) - self._told)):
            return
        message = (
            f"the loop reads the iterator {', '.join(f'`{name}`' for name in moved)} across "
            "iterations, and a restarted rank would read it from its start: loop over "
            "state.batches(loader), or read a StatefulDataLoader that you pass to State, or index "
            "the data by the step"
        )
        if refuse:
            raise UsageError(message)
        self._told.update(moved)
        warnings.warn(message, stacklevel=2)

    def _is_bare(self, value: object) -> bool:
        return is_iterator(value) and not self._watch.is_open(value)

    def _frames(self) -> dict[str, FrameType]:
        return self._script.frames() if self._enabled else {}

    def _families(self) -> list[Tensors]:
        return [each for each in self._watch.watched.values() if isinstance(each, Tensors)]

    def _live(self, frame: FrameType) -> dict[str, Any]:
        ways = (live_after(frame.f_code, frame.f_lasti, loop_ends=end) for end in self._loop_ends)
        return frames.read(frame, set().union(*ways))

    def _assigned(self) -> dict[str, dict[str, Any]]:
        return {
            place: {
                name: value
                for name, value in self._live(frame).items()
                if value is not self._initial.get((place, name), _ABSENT)
            }
            for place, frame in self._frames().items()
        }

    def _pickled(self, value: object) -> Pickled:
        return Pickler(self._watch, self._picklable).pickled(value)

    def _refuse_unpicklable(self, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            try:
                self._pickled(value)
            except Exception as error:
                raise UsageError(
                    f"the loop carries `{name}` from one iteration to the next, and a restarted "
                    f"rank would lose it, as it cannot be pickled: {error}"
                ) from error
