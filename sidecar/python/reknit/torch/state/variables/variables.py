"""What a checkpoint holds of the loop's variables.

A variable carries over if the code may read it before it sets it. Of those, a checkpoint has the
ones that were set since the loop began, and the objects that have changed in place.
"""

import contextlib
import warnings
from collections.abc import Hashable, Iterable, Mapping
from types import FrameType
from typing import Any

from torch import Tensor

from ...._core.errors import UsageError
from ...._launch import reports
from ...backend.regions import is_lendable
from ...data.attributes import DataAttributes
from . import frames, input_files
from .assignments import Cell, Names
from .bytecode import globals_of, is_function, live_after
from .epoch_start import can_go_back, snapshot_of
from .fingerprints import SCALARS
from .handles import Handle
from .hooks import Hooks
from .items import Items
from .iterators import Iterators, describe_loss, is_iterator
from .pickling import Kinds, Pickled, Pickler, Settler, unpickle
from .process import Settings
from .reachable import Watch
from .tensors import Tensors
from .watched import ABSENT, DATA_BYTES, ByAdapter, OfDataSet, Watched
from .wrappers import Wrappers

_LENT_BYTES = 1 << 20  # less is cheap to copy at each boundary


def _describe_loss(moved: set[str], iterators: Mapping[str, object]) -> str:
    if unplaced := sorted(name for name in moved if input_files.is_input(iterators[name])):
        return (
            f"the loop reads the file {', '.join(f'`{name}`' for name in unplaced)} "
            "across iterations, and a restarted rank could not find its place in it: read a "
            "file that can seek, and a text file by readline() and not by next() or `for`"
        )
    return describe_loss(moved)


def _is_table(value: object) -> bool:
    """A data set of Hugging Face's. It never changes, as `shuffle` and the like return another."""
    return type(value).__module__ == "datasets.arrow_dataset"


def _is_constant(value: object) -> bool:
    return issubclass(type(value), SCALARS) or _is_table(value)


class Variables:
    """Make it as the loop begins, before anything is restored."""

    def __init__(self, objects: Mapping[str, object], *, enabled: bool) -> None:
        self._enabled = enabled
        self._script = frames.Script()
        self._watch = Watch(self._script, objects if enabled else {}, is_own_loop=enabled)
        self._iterators = Iterators(objects.values(), self._watch.names)
        self._wrappers = Wrappers(self._script)
        self._kinds = Kinds()
        self._initial = self._script.initial
        self._at_epochs_start: dict[str, dict[str, Any]] = {}
        self._snapshot: Pickled | None = None  # from then too, of what is no constant
        self._moved: set[str] = set()  # iterators that were first read too late to refuse
        self._iterations = 0
        self._looked_at: dict[Watched, tuple[int, object]] = {}  # the iteration, and a sample
        self._passed_over: set[Watched] = set()  # by a boundary since then
        self.found_late = ""  # the name of costly data whose change a boundary may have missed
        self._is_inside_epoch = False  # the checkpoint that was loaded
        self._loop_ends = [False]  # the ways in which the code may go on
        self.left_head: int | None = None  # the offset of a `for` that the script has broken out of
        for place, frame in self._frames().items():
            for name, value in self._live(frame).items():
                self._initial[place, name] = value
                self._watch.add(name, value)
            self._watch.code.add_code(frame.f_code)
            self._watch.loops.append((frame.f_code, frame.f_lineno))
            if is_function(frame.f_code):
                self._watch.code.add_globals(frame.f_globals, globals_of(frame.f_code))
        self._watch.explore()
        self.check_iterators(refuse=False)

    @property
    def watch(self) -> Watch:
        return self._watch

    def follow(
        self,
        code: Mapping[str, object],
        known: Mapping[str, object],
        data: Iterable[DataAttributes] = (),
        data_modules: Mapping[str, object] = {},
    ) -> None:
        """For a framework's loop: watches what the script's `code` can reach, but for `known`,
        and for the attributes of `data`, which the loop keeps itself.
        """
        self._script.disown_caller()
        self._watch = Watch(self._script, known)
        self._iterators.known = self._watch.names
        for name, value in code.items():
            self._watch.add(name, value)
        self._watch.explore_hooks(data, data_modules)

    def close(self) -> None:
        """Lets go of the script's objects. A framework's are needed after its loop too."""
        if self._enabled:
            self._watch = Watch(self._script, {})
        self._initial.clear()
        self._at_epochs_start, self._snapshot = {}, None
        self._looked_at.clear()
        self._passed_over.clear()
        self._wrappers.zipped.clear()

    def begin_loop(self, loop: str, number: int, start: int | None = None) -> None:
        """Its next iteration is `number`. An inner loop has no `start`."""
        if self._enabled:
            self._wrappers.begin(loop, number, start)
            self._looked_at.clear()
            self._passed_over &= set(self._watch.watched.values())  # without last epoch's data
            if start is None:  # the pass may undo what the epoch's first lines have changed
                self.look(at_all=False)
            if self._is_inside_epoch and start is None:
                self._check_data_sets(to_the_same=True)
            self.check_iterators(refuse=False, after_head=start is None)

    def end_iteration(self, loop: str, *, is_early: bool) -> None:
        """A job that is well under way is not refused, as it may never meet a fault."""
        self._wrappers.end_iteration(loop)
        if loop == "epochs":
            self._iterators.end_epoch()
        self.check_iterators(refuse=is_early)
        self._iterations += 1
        if loop == "epochs" or self._iterations.bit_count() == 1:
            self._looked_at.clear()
        if self._iterations == 1:
            self._check_data_sets(to_the_same=False)
        for watched in self._watch.watched.values():
            watched.end_iteration(is_early=is_early)

    def _check_data_sets(self, *, to_the_same: bool) -> None:
        cure = "set it at the start of every epoch, from the epoch's number and seeds"
        for each in self._watch.data.attributes.values():
            each.check_set_again(cure, to_the_same=to_the_same)

    def begin_epoch(self, of_state: Mapping[Hashable, Any]) -> None:
        """A rank that resumes inside the epoch runs its first lines again, from these values. For
        one that is ABSENT it takes the snapshot's, or else the checkpoint's.
        """
        assigned = self._assigned()
        self._at_epochs_start = {
            place: {name: each if self._is_cheap(each) else ABSENT for name, each in values.items()}
            for place, values in assigned.items()
        }
        others: dict[Hashable, Any] = {
            (place, name): each
            for place, values in assigned.items()
            for name, each in values.items()
            if not self._is_cheap(each)
        }
        for name, watched in self._watch.watched.items():
            if isinstance(watched, Settings | Hooks):  # which those lines may change by a `with`
                self._at_epochs_start[name] = watched.take()
            elif can_go_back(watched) and name not in self._watch.data.late_watched:
                watched.look()
                others |= {name: watched.take()} if watched.changed else {}
        self._snapshot = snapshot_of({**of_state, **others}, self._new_pickler)

    def _is_cheap(self, value: object) -> bool:
        return _is_constant(value) or id(value) in self._watch.names

    def snapshot(self) -> dict[Hashable, Any]:
        return unpickle(self._snapshot, self._watch) if self._snapshot else {}

    def drop_snapshot(self) -> None:
        """For an epoch that makes no loader, as each of its checkpoints would have to copy it."""
        self._snapshot = None

    def look(self, *, at_all: bool = True) -> None:
        """Before `take` and `lendable`. Unless `at_all`, costly data waits for its turn.

        What only loading names always does, as a change by that would come in the first steps.
        """
        for name, watched in self._watch.watched.items():
            if not watched.is_costly or watched.changed:
                watched.look()
            elif (at_all and not watched.is_only_loaded) or self._is_due(watched):
                watched.look()
                if watched.changed and watched in self._passed_over:
                    self.found_late = name.removeprefix("pickle of ").removeprefix("tensors of ")
                self._looked_at[watched] = self._iterations, watched.sample()
                self._passed_over.discard(watched)
            else:
                self._passed_over.add(watched)

    def _is_due(self, data: Watched) -> bool:
        if data not in self._looked_at:
            return True
        last, sample = self._looked_at[data]
        return (self._iterations - last + 1) * DATA_BYTES > data.cost or data.sample() != sample

    def held(self) -> dict[int, object]:
        """By their ids, the objects that the variables which carry over lead to."""
        holders = [k for k in self._watch.watched.values() if type(k) in (Names, Cell, Items)]
        for each in holders:
            if not each.is_costly:
                each.look()
        pickler = self._new_pickler()
        changed = [each.take() for each in holders if each.changed]
        with contextlib.suppress(Exception):  # for which `take` names the variable
            pickler.pickled((self._assigned(), self._names_set(), changed))
        return pickler.met()

    def _names_set(self) -> list[dict[str, Any]]:
        return [each.take() for each in self._watch.watched.values() if isinstance(each, Names)]

    def watched_bytes(self) -> int:
        """What a `look` has to read, to find that nothing more has changed."""
        return sum(each.cost for each in self._watch.watched.values() if not each.is_costly)

    def costliest(self) -> str:
        costs = {
            name: each.cost for name, each in self._watch.watched.items() if not each.is_costly
        }
        return max(costs, key=costs.__getitem__)

    def tensors(self) -> dict[str, Tensor]:
        """All that may come to be lent."""
        return {name: t for each in self._families() for name, t in each.tensors.items()}

    def lendable(self) -> dict[str, Tensor]:
        """Large tensors that the loop changes in place, such as a weight average."""
        changed = (each.written for each in self._families() if each.has_new_contents)
        found = {name: t for each in changed for name, t in each.items() if is_lendable(t)}
        return found if sum(tensor.nbytes for tensor in found.values()) > _LENT_BYTES else {}

    def generators(self) -> list[object]:
        return self._watch.generators()

    def end_loop(self) -> bool:
        """Returns whether a checkpoint can hold all the variables that the code after it needs."""
        self._loop_ends = [True]
        pickler = self._new_pickler()
        try:
            pickler.pickled(self._assigned())
        except Exception:
            return False
        finally:
            self._loop_ends = [False, True]  # as a new job may train on
        return pickler.is_whole

    def take(self) -> Pickled:
        assigned = self._assigned()
        if self._watch.data.attributes:
            owners = (*assigned.values(), *self._names_set())
            shared = {id(each) for values in owners for each in values.values()}
            for watched in self._watch.watched.values():
                if isinstance(watched, OfDataSet):
                    watched.shared = shared
        changed = {name: each.take() for name, each in self._watch.watched.items() if each.changed}
        loops = {"wrappers": self._wrappers.origins, "moved": sorted(self._moved)}
        at_start = dict(self._at_epochs_start)
        for place in at_start.keys() & assigned.keys():  # a table that nothing reads may be large
            items = at_start[place].items()
            at_start[place] = {k: v for k, v in items if k in assigned[place] or not _is_table(v)}
        try:
            return self._pickled((assigned, changed, loops, at_start, self._snapshot))
        except Exception:
            for values in (*assigned.values(), changed):
                self._refuse_unpicklable(values)
            raise

    def put(
        self, pickled: Pickled, *, before_epoch: bool, is_newcomer: bool, is_resized: bool = False
    ) -> None:
        """It passes over what this rank lacks: it may have another's, or a newer script."""
        assigned, changed, loops, *at_start = unpickle(pickled, self._watch)
        self._at_epochs_start, self._snapshot = at_start
        if lost := self._watch.iterators.keys() & loops.get("moved", ()):
            reports.fail_job(_describe_loss(lost, self._watch.iterators))
        self._wrappers.origins = loops.get("wrappers", {})
        self._is_inside_epoch |= before_epoch
        settle = Settler(
            self._watch, is_newcomer=is_newcomer, is_resized=is_resized, before_epoch=before_epoch
        )
        if before_epoch:
            assigned, changed = self._as_at_epochs_start(assigned, changed)
        # Data sets come first, as they may have to copy what the others overwrite.
        for name, saved in sorted(changed.items(), key=lambda k: not k[0].startswith("data set ")):
            is_anothers = is_newcomer and name in self._watch.data.late_watched
            watched = None if is_anothers else self._watch.watched.get(name)
            is_random = isinstance(watched, ByAdapter) and watched.adapter.is_random
            if watched and not (is_newcomer and (is_random or isinstance(watched, Handle))):
                watched.put(saved, settle)
        for place, frame in self._frames().items():
            saved = assigned.get(place, {})
            # A checkpoint lacks one that has its first value again, as a count that is back at 0.
            first = {name: self._initial.get((place, name), ABSENT) for name in self._live(frame)}
            first = {name: value for name, value in first.items() if value is not ABSENT}
            frames.write(frame, first | settle(saved, frames.read(frame, saved)))
        self._iterators.moved({})
        self.check_iterators(refuse=False, after_head=not before_epoch)

    def _as_at_epochs_start(
        self, assigned: dict[str, dict[str, Any]], changed: dict[str, Any]
    ) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
        snapshot = self.snapshot()
        variables: dict[str, dict[str, Any]] = {}
        for place, now in assigned.items():
            variables[place] = {}
            for name, constant in self._at_epochs_start.get(place, {}).items():
                found = constant, snapshot.get((place, name), ABSENT), now.get(name, ABSENT)
                if there := [each for each in found if each is not ABSENT]:
                    variables[place][name] = there[0]
        objects = {}
        for name, now in changed.items():
            watched = self._watch.watched.get(name)
            is_lent = isinstance(watched, Tensors) and watched.is_lent(now)
            if is_lent or not (self._snapshot and watched and can_go_back(watched)):
                objects[name] = self._at_epochs_start.get(name, now)
            elif name in snapshot:  # or else it was as set-up has left it
                objects[name] = now if snapshot[name] is ABSENT else snapshot[name]
        return variables, objects

    def distrust(self, stream: object) -> None:
        """Its `state_dict` is incomplete, so an iterator that reads it is like any other."""
        self._iterators.distrust(stream)
        self.check_iterators(refuse=False)

    def check_iterators(self, *, refuse: bool, after_head: bool = False) -> None:
        found = self._watch.iterators | self._wrappers.zipped
        for values in self._assigned().values():
            found |= {name: value for name, value in values.items() if self._is_bare(value)}
        for owner, watched in self._watch.watched.items():
            if isinstance(watched, Names) and watched.changed:
                found |= {f"{owner}.{k}": v for k, v in watched.take().items() if self._is_bare(v)}
        moved = set(self._iterators.moved(found, after_head=after_head))
        if not (moved if refuse else moved - self._moved):
            return
        loss = _describe_loss(moved, found)
        if refuse or moved & self._wrappers.zipped.keys():
            raise UsageError(loss)
        self._moved |= moved
        warnings.warn(f"{loss}. Until then, a fault fails the job", stacklevel=2)

    def _is_bare(self, value: object) -> bool:
        has_position = is_iterator(value) or input_files.is_input(value)
        return has_position and not self._watch.is_open(value)

    def _frames(self) -> dict[str, FrameType]:
        return self._script.frames() if self._enabled else {}

    def _families(self) -> list[Tensors]:
        late = self._watch.data.late_watched  # which a restarted rank has too late to borrow
        watched = (each for name, each in self._watch.watched.items() if name not in late)
        return [each for each in watched if isinstance(each, Tensors)]

    def _live(self, frame: FrameType) -> dict[str, Any]:
        offset = frame.f_lasti if self.left_head is None else self.left_head
        ways = (live_after(frame.f_code, offset, loop_ends=end) for end in self._loop_ends)
        return frames.read(frame, set().union(*ways))

    def _assigned(self) -> dict[str, dict[str, Any]]:
        return {
            place: {
                name: value
                for name, value in self._live(frame).items()
                if self._script.is_assigned(place, name, value)
            }
            for place, frame in self._frames().items()
        }

    def _pickled(self, value: object) -> Pickled:
        return self._new_pickler().pickled(value)

    def _new_pickler(self) -> Pickler:
        return Pickler(self._watch, self._iterators, self._kinds)

    def _refuse_unpicklable(self, values: Mapping[str, object]) -> None:
        for name, value in values.items():
            try:
                self._pickled(value)
            except Exception as error:
                raise UsageError(
                    f"the loop carries `{name}` from one iteration to the next, and a restarted "
                    f"rank would lose it, as it cannot be pickled: {error}"
                ) from error
