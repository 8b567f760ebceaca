"""Stands in for the training DataLoader, so that a restarted rank goes on at the same batch.

A framework may hold batches that it has read ahead. They are not copied into each checkpoint: a
restarted rank loads them again, from a mark that has the position and the generators of that time.
"""

import collections
import contextlib
import pickle
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch.utils.data import DataLoader

from .._launch import reports
from ..torch.data import generators
from ..torch.data.augmentation import generators_of
from ..torch.data.batch_checksums import batch_checksum
from ..torch.data.passes import Pass, Passes
from ..torch.data.sources import Sources, holders_of, is_unseeded
from ..torch.state.variables.variables import Variables


class Feed:
    def __init__(
        self,
        passes: Passes,
        loader: DataLoader[Any],
        sources: Sources,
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
        self._sources, self._name = sources, f"loader {number}"
        self._open = contextlib.ExitStack()
        self._pass: Pass | None = None
        self._resuming: tuple[Any, bool] | None = None
        self._again: collections.deque[Any] = collections.deque()
        self._number = 0  # of the next batch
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
            self._begin(0, None)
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
        place = (self._mark, self._number, self._checksum, self._turn, self._is_spent)
        return self._pass and place

    def restore(self, state: Any, *, read_ahead: bool) -> None:
        """With `read_ahead`, the next pass begins with the batches since the mark."""
        self._resuming = state and (state, read_ahead)

    def mark(self) -> None:
        assert self._pass
        if not self._again:
            drawn = pickle.dumps((generators.states(), self._sources.snapshot(for_workers=False)))
            self._mark, self._checksum = (self._number, self._pass.position(), drawn), 0

    def _batches(self) -> Iterator[Any]:
        while self._again:
            yield self._again.popleft()
        while self._pass and self._pass.has_more():
            if self.marks_each_batch:
                self.mark()
            yield self._fetch()
        self._is_spent = self._count > 1

    def _begin(self, number: int, position: Any) -> None:
        where = self.epoch, self._turn, (number, position)
        opening = self._passes.open(self._source, (), *where, self._sources, self._name)
        self._pass, self._number = self._open.enter_context(opening), number

    def _fetch(self) -> Any:
        assert self._pass
        self._pass.has_more()
        batch = self._pass.fetch()
        self._number += 1
        self._checksum = batch_checksum(batch, self._checksum)
        return batch

    def _resume(self, place: Any, read_ahead: bool) -> None:
        self._mark, end, checksum, self._turn, self._is_spent = place
        with generators.preserved():
            batches = self._load_again(end)
            if self._checksum != checksum:
                _report_other_batch(end, self._source)
        self._again.extend(batches if read_ahead and not self._is_spent else ())

    def _load_again(self, end: int) -> list[Any]:
        marked, position, drawn = self._mark
        self._begin(marked, position)
        states, snapshot = pickle.loads(drawn)
        generators.set_states(states)
        self._checksum = 0
        with self._sources.as_in(snapshot, for_workers=False):
            return [self._fetch() for _ in range(marked, end)]


def _report_other_batch(number: int, loader: DataLoader[Any]) -> None:
    """Its indices are right. If no two runs make the same of them, any result is as right."""
    fault = f"batch {number} of this epoch is not what it was before the restart"
    cure = "have the data set and the collator draw from the global generators"
    if not is_unseeded(loader):
        reports.fail_job(f"{fault}: {cure}, keep their state in attributes, and read the same data")
    warnings.warn(
        f"{fault}, as it would differ in any other run: to repeat runs, {cure}", stacklevel=1
    )


def follow(sources: Sources, *roots: object) -> None:
    """Adds loaders, data sets or collators, and the generators that their code can reach."""
    loaders = [getattr(each, "base_dataloader", each) for each in roots]
    parts = [getattr(each, key, each) for each in loaders for key in ("dataset", "collate_fn")]
    holders = holders_of(*roots)
    sources.add(holders)
    code = [each if isinstance(each, FunctionType) else type(each) for each in (*holders, *parts)]
    variables = Variables({}, enabled=False)
    variables.follow({f"data {number}": each for number, each in enumerate(code)}, {})
    sources.add_generators([*variables.generators(), *generators_of(*parts)])
