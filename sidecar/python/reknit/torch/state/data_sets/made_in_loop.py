"""The data of State's passes that set-up has not made, or that no variable leads to.

A restarted rank runs the epoch's first lines again, which make it anew. It must come out the same.
"""

import dataclasses
import functools
import pickle
import warnings
import weakref
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ...._launch import reports
from ...data import generators
from ...data.attributes import DataAttributes
from ...data.batch_checksums import batch_checksum
from ...data.carried import FRESH, LASTING, UNKNOWN, Carried, samplers_of
from ...data.pickles import checksum_of
from ...data.places import is_model
from ...data.sources import Sources, holders_of
from ..variables.assignments import held_by
from ..variables.fingerprints import digests_of
from ..variables.made_functions import frame_around
from ..variables.variables import Variables
from .replaced import CURE, Replaced, loss_of

_COMPARED_SAMPLES = 16


@dataclasses.dataclass
class _Late:
    """The data of one pass in each epoch."""

    first: "weakref.ref[Any]"  # holder
    checksums: list[dict[str, int | None]]  # when they were last seen
    is_new_each_epoch: bool = False
    has_changed: bool = False

    def look(self, attributes: list[DataAttributes]) -> None:
        before, self.checksums = self.checksums, [each.checksums() for each in attributes]
        self.has_changed |= _differ(before, self.checksums)


def _differ(before: list[dict[str, Any]], now: list[dict[str, Any]]) -> bool:
    """What is a cache on one side is left out."""
    pairs = zip(before, now, strict=False)
    return len(before) != len(now) or any(a[k] != b[k] for a, b in pairs for k in a.keys() & b)


def _by_kind(data: Iterable[object], named: Mapping[int, str]) -> Mapping[str, object]:
    """Names the loaders and samplers that no variable leads to, if each is the only one so made."""
    found: defaultdict[str, dict[int, object]] = defaultdict(dict)
    for each in data:
        parts = [each]
        if isinstance(each, DataLoader) and "sampler" in vars(each):
            parts += samplers_of(each)
        kinds = [
            type(part).__name__ for part in (*parts, getattr(each, "__dict__", {}).get("dataset"))
        ]
        for number, part in enumerate(parts):
            if id(part) not in named and type(part).__weakrefoffset__:
                found[f"part {number} of {kinds}"][id(part)] = part
    alone = {
        name: part for name, parts in found.items() if len(parts) == 1 for part in parts.values()
    }
    return weakref.WeakValueDictionary(alone)


class DataSets:
    def __init__(self, variables: Variables, from_set_up: Mapping[int, object]) -> None:
        self._variables, self._from_set_up = variables, from_set_up
        self._unnamed = _by_kind(from_set_up.values(), variables.watch.names)
        self._at_head = b""  # the global generators, if the epoch's first lines draw from them
        self._outline: list[Any] = []  # of the first pass's data
        self._is_earlier_jobs = False
        self._late: dict[int, _Late] = {}  # by turn, as are the next two
        self._in_epoch: dict[int, tuple[DataLoader[Any], list[DataAttributes]]] = {}
        self._expected: dict[int, Any] = {}  # of data that outlasts an epoch, and has changed

    def state(self, carried: Carried, *, is_inside_pass: bool) -> Any:
        held = functools.cache(self._variables.held)

        def life_of(*objects: object) -> str:
            if any(id(each) in self._from_set_up for each in objects):
                return LASTING
            return FRESH if held().keys().isdisjoint(map(id, objects)) else UNKNOWN

        names: Any = {id(each): name for name, each in self._unnamed.items()}
        carried.look(ChainMap(self._variables.watch.names, names), life_of)
        expected = dict(self._expected)
        for turn, (loader, attributes) in () if is_inside_pass else self._in_epoch.items():
            late = self._late[turn]
            if not late.is_new_each_epoch and life_of(loader, late.first()) != FRESH:
                late.look(attributes)
                expected |= {turn: late.checksums} if late.has_changed else {}
        return self._at_head, self._outline, expected

    def restore(self, state: Any, *, is_own: bool, is_earlier_jobs: bool) -> None:
        """Another rank's data is not for comparing, nor is an earlier job's batch size."""
        self._at_head, self._outline, self._expected = state if is_own else (b"", [], {})
        self._is_earlier_jobs = is_earlier_jobs

    def restore_samplers(self, carried: Carried) -> None:
        carried.restore_between({**self._unnamed, **self._variables.watch.known})

    def begin_epoch(self, *, resuming: bool) -> None:
        if not resuming:
            self._at_head, self._outline = pickle.dumps(generators.states()), []
        elif self._at_head:
            generators.set_states(pickle.loads(self._at_head))
        self._in_epoch.clear()
        self._variables.watch.data.forget_late()

    def end_epoch(self) -> None:
        self._at_head, self._outline, self._expected = b"", [], {}
        self._variables.drop_snapshot()
        data = self._variables.watch.data
        data.replaced.clear()
        data.lasting.add(self._variables.held().values())

    def begin_pass(self, loader: DataLoader[Any], turn: int, *, resuming: bool) -> Sources:
        """Before the checkpoint is restored again."""
        watch = self._variables.watch
        for each in holders_of(loader):
            if isinstance(each, Replaced):
                each.fail()
        if not isinstance(loader, DataLoader):
            return Sources()  # the pass refuses it
        for each in (loader, loader.dataset):
            if id(each) in watch.data.replaced:
                reports.fail_job(loss_of(watch.names[id(each)], type(each).__name__))
            is_lost = each in watch.data.lasting and not watch.data.lasting.can_be_saved(each)
            if is_lost and id(each) not in self._from_set_up:
                warnings.warn(
                    f"an earlier epoch has made this {type(each).__name__}, which a restarted rank "
                    f"would lack: {CURE}. Until then, a fault fails the job",
                    stacklevel=1,
                )
        if turn == 1 and not resuming and self._at_head == pickle.dumps(generators.states()):
            self._at_head = b""
        if turn == 1 and id(loader) in watch.names:
            self._variables.drop_snapshot()
        if isinstance(loader.dataset, IterableDataset):
            return Sources()
        holders = holders_of(loader)
        watch.data.add_late(f"pass {turn}: loader", loader, holders)
        sources = Sources((watch.data.attributes[id(each)] for each in holders), watch.data)
        is_same = True
        if attributes := [each for each in sources.attributes if each.is_late]:
            checksums = self._note(turn, attributes)
            self._in_epoch[turn] = loader, attributes
            is_same = not _differ(self._expected.pop(turn, checksums), checksums)
        if turn == 1:
            which = loader.batch_size, watch.names.get(id(loader))
            outline = [which, *map(self._outline_of, (loader, *holders))]
            if id(loader) not in watch.names and loader not in watch.data.lasting:
                outline += _shuffle_of(loader), self._derived_in(loader, holders)
            first = 1 if self._is_earlier_jobs else 0
            is_same &= not (resuming and self._outline) or outline[first:] == self._outline[first:]
            self._outline = outline
        if not is_same:
            reports.fail_job(
                f"this {type(loader.dataset).__name__} is not as it was before the restart: {CURE}"
            )
        return sources

    def _note(self, turn: int, attributes: list[DataAttributes]) -> list[dict[str, int | None]]:
        holder, late = attributes[0].holder, self._late.get(turn)
        if late and late.first() is holder:
            late.is_new_each_epoch = False
            late.look(attributes)
        else:
            checksums = [each.checksums() for each in attributes]
            late = self._late[turn] = _Late(weakref.ref(holder), checksums, bool(late))
        return late.checksums

    def _derived_in(self, loader: DataLoader[Any], holders: list[object]) -> list[int | None]:
        """Checksums of what the epoch may have made from the weights, and no checkpoint restores:
        a data set's teacher, and the closure of a collator.
        """
        watch, collate = self._variables.watch, loader.collate_fn
        parts = (
            part for each in holders if id(each) not in watch.names for part in vars(each).values()
        )
        models = (each for each in parts if is_model(each) and id(each) not in watch.names)
        found = [hash((*digests_of([*each.parameters()]),)) for each in models]
        if type(collate) is not FunctionType or id(collate) in watch.names:
            return [*found]
        cells = () if frame_around(collate, watch.script.frames()) else collate.__closure__ or ()
        values = [k for k in map(held_by, cells) if isinstance(k, float | int | Tensor)]
        return [*found, checksum_of(values, watch.names)]

    def _outline_of(self, holder: object) -> Any:
        """With some samples of a data set in it whose attributes do not tell, such as a list."""
        data, watch = vars(holder).get("dataset"), self._variables.watch
        kind = type(holder).__name__
        if data is None or id(data) in watch.names or id(data) in watch.data.attributes:
            return kind
        first, second = (_checksum_of_samples(data) for _ in range(2))
        return kind, first if first == second else None


def _shuffle_of(loader: DataLoader[Any]) -> object:
    """A DistributedSampler fixes it as it is made. Other samplers' indices have a checksum."""
    found = (each for each in samplers_of(loader) if isinstance(each, DistributedSampler))
    return [(each.total_size, each.seed, each.shuffle) for each in found]


def _checksum_of_samples(data: Any) -> int | None:
    try:
        with generators.seeded([0, 0, 0], 0):
            indices = range(0, len(data), len(data) // _COMPARED_SAMPLES + 1)
            return batch_checksum([data[each] for each in indices], len(data))
    except Exception:  # it has keys of another kind
        return None
