"""Stands in for the training DataLoader, so that a restarted rank goes on at the same batch.

A framework may hold batches that it has read ahead. They are not copied into each checkpoint: a
restarted rank loads them again, from a mark that has the position and the generators of that time.
"""

import collections
import contextlib
import copy
import pickle
import warnings
import zlib
from collections.abc import Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .._launch import reports
from ..torch.data import generators
from ..torch.data.carried import Carried
from ..torch.data.passes import Pass, Passes
from ..torch.data.stream import sample_of
from ..torch.state.variables.variables import Variables
from .attributes import GENERATORS, is_scripts, put
from .data_attributes import DataAttributes

_DEPTH = 5  # as in loader.base_dataloader.dataset.dataset.transform


class Feed:
    def __init__(
        self,
        passes: Passes,
        loader: DataLoader[Any],
        own: "DataState",
        epoch: int,
        number: int,
        count: int,
    ) -> None:
        """It is loader `number` of `count`, which are read side by side."""
        self._passes = passes
        self._loader = self._source = loader
        self._first_turn, self._count = number + 1, count
        self.epoch, self._turn, self._is_spent = epoch, self._first_turn, False
        self.marks_each_batch = True
        self._own = own
        self._open = contextlib.ExitStack()
        self._pass: Pass | None = None
        self._resuming: tuple[Any, bool] | None = None
        self._again: collections.deque[Any] = collections.deque()
        self._number = 0  # of the next batch
        self._start: Any = None  # the pass's first position
        self._forked = b""  # the data's state when the pass's workers got their copies
        self._mark: tuple[int, Any, bytes] = (0, None, b"")
        self._checksum = 0  # of the batches since the mark

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self.close()
        resuming, self._resuming = self._resuming, None
        if resuming:
            self._resume(*resuming)
        else:
            self._turn += self._count * self._is_spent  # it begins again, as another is longer
            self._is_spent = False
            self._forked = b""
            self._start = self._begin(0, None).position()
            self.mark()
        return self._batches()

    def begin_epoch(self, epoch: int) -> None:
        self.epoch, self._turn, self._is_spent = epoch, self._first_turn, False

    def read_nothing(self) -> None:
        """For a rank that opens the loader, which draws a seed, but gets its batches elsewhere."""
        self._source = DataLoader([], generator=self._loader.generator)  # type: ignore[arg-type]
        vars(self._source)["persistent_workers"] = self._loader.persistent_workers

    def close(self) -> None:
        self._open.close()
        self._pass = None

    def state(self) -> Any:
        place = (self._start, self._mark, self._number, self._checksum, self._turn, self._is_spent)
        return self._pass and (*place, self._forked)

    def restore(self, state: Any, *, read_ahead: bool) -> None:
        """With `read_ahead`, the next pass begins with the batches since the mark."""
        self._resuming = state and (state, read_ahead)

    def mark(self) -> None:
        assert self._pass
        if not self._again:
            drawn = pickle.dumps((generators.states(), self._own.state_dict()))
            self._mark, self._checksum = (self._number, self._pass.position(), drawn), 0

    def _batches(self) -> Iterator[Any]:
        while self._again:
            yield self._again.popleft()
        while self._pass and self._pass.has_more():
            if self.marks_each_batch:
                self.mark()
            yield self._fetch()
        self._is_spent = self._count > 1

    def _begin(self, number: int, position: Any) -> Pass:
        opening = self._passes.open(self._source, (), self.epoch, self._turn, (number, position))
        self._pass, self._number = self._open.enter_context(opening), number
        return self._pass

    def _fetch(self) -> Any:
        assert self._pass
        if self._number == 0 and self._source.num_workers:
            self._forked = self._own.state_dict()
        self._pass.has_more()
        batch = self._pass.fetch()
        self._number += 1
        self._checksum = zlib.crc32(repr(sample_of(batch)).encode(), self._checksum)
        return batch

    def _resume(self, place: Any, read_ahead: bool) -> None:
        self._start, self._mark, end, checksum, self._turn, self._is_spent, self._forked = place
        entries = copy.deepcopy(self._passes.carried.entries)
        own = self._own.state_dict()
        samplers = Carried().begin(self._source, 1, resuming=False)

        def load_from(number: int, position: Any) -> list[Any]:
            self.close()
            samplers.rewind()
            self._passes.clear()
            self._passes.carried = Carried(copy.deepcopy(entries))
            return self._load_again(number, position, end)

        with generators.preserved():
            start = self._mark[0], self._mark[1]
            batches = self._load_again(*start, end)
            is_indexed = not isinstance(self._loader.dataset, IterableDataset)
            if self._checksum != checksum and self._loader.num_workers and is_indexed:
                # The workers have a state of their own, which only the earlier batches can make.
                batches = load_from(*(start := (0, self._start)))
            if (found := self._checksum) != checksum:
                batches = load_from(*start)
                _report_other_batch(end, is_repeatable=self._checksum == found)
        self._own.load_state_dict(own)
        self._again.extend(batches if read_ahead and not self._is_spent else ())

    def _load_again(self, number: int, position: Any, end: int) -> list[Any]:
        marked, _, drawn = self._mark
        if self._forked:
            self._own.load_state_dict(self._forked)
        self._begin(number, position)
        while self._number < marked:
            self._fetch()
        states, own = pickle.loads(drawn)
        generators.set_states(states)
        if not self._forked:  # workers start at the first fetch
            self._own.load_state_dict(own)
        self._checksum = 0
        return [self._fetch() for _ in range(marked, end)]


def _report_other_batch(number: int, *, is_repeatable: bool) -> None:
    """Data that differs each time that it is loaded has no one right result, so the job goes on."""
    fault = f"batch {number} of this epoch is not what it was before the restart"
    cure = "have the data set and the collator draw from the global generators"
    if is_repeatable:
        reports.fail_job(f"{fault}: {cure}, keep their state in attributes, and read the same data")
    warnings.warn(f"{fault}, and differs each time that it is loaded: {cure}", stacklevel=1)


class DataState:
    """The attributes of data sets and collators, and their generators. Some make those at their
    first use, or have them in the globals and closures of their code.
    """

    def __init__(self, known: dict[int, DataAttributes], *sources: object) -> None:
        """It adds to `known`, which is by the holder's id."""
        self._holders = [holder for source in sources for holder in _holders(source, _DEPTH)]
        loaders = [getattr(source, "base_dataloader", source) for source in sources]
        # Persistent workers see no change, and a stream's attributes are part of its pass.
        is_copied = any(getattr(each, "persistent_workers", False) for each in loaders)
        self._attributes = [
            known.get(id(each)) or known.setdefault(id(each), DataAttributes(each))
            for each in self._holders
            if is_scripts(type(each).__module__)
            and not (is_copied or isinstance(each, IterableDataset))
        ]
        code = [each if isinstance(each, FunctionType) else type(each) for each in self._holders]
        variables = Variables({}, enabled=False)
        variables.follow({f"data {number}": each for number, each in enumerate(code)}, {})
        outside = [each for each in variables.generators() if isinstance(each, GENERATORS)]
        self._holders.append(SimpleNamespace(**{str(n): each for n, each in enumerate(outside)}))

    def state_dict(self) -> bytes:
        found = {
            (number, key): value
            for number, holder in enumerate(self._holders)
            for key, value in vars(holder).items()
            if isinstance(value, GENERATORS)
        }
        return pickle.dumps((found, [each.take() for each in self._attributes]))

    def load_state_dict(self, saved: bytes) -> None:
        found, changes = pickle.loads(saved)
        for attributes, changed in zip(self._attributes, changes, strict=False):
            attributes.put(changed)
        for (number, key), value in found.items():
            put(self._holders[number], key, value)


def _holders(value: object, depth: int) -> Iterator[object]:
    """A loader, data set or collator, and what it wraps. Any of them may have a generator."""
    if depth and isinstance(getattr(value, "__dict__", None), dict):
        if not isinstance(value, DataLoader):  # whose own is part of the pass
            yield value
        for key in ("base_dataloader", "dataset", "data_collator", "collate_fn", "transform"):
            yield from _holders(vars(value).get(key), depth - 1)
