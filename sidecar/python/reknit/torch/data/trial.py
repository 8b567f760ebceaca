"""Tells a cache from state, among what loading leaves behind and no checkpoint has.

A restarted rank has neither. With a cache, a batch does not depend on what was loaded before it.
"""

import contextlib
import copy
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, _DatasetKind
from torch.utils.data._utils import worker

from ..state.adapters import GENERATORS
from . import forks, generators
from .attributes import DataAttributes, filled
from .batch_checksums import batch_checksum
from .pickles import ARRAYS, COLLECTIONS, checksum_of
from .sources import Sources

_PART = 4  # samples of a batch that are loaded together
_SECONDS = 0.5  # of first loads, if something may be a cache of samples
_MOST_PARTS = 1024
_LOADS = 32  # after which two runs with unseeded random numbers are all but sure to differ


class _Run(NamedTuple):
    first: list[int]  # the checksum of each part, as it was first loaded
    again: list[int]
    counts: dict[str, int | None]  # what changes even if one sample is loaded over and over


class Trial:
    def __init__(
        self,
        loader: DataLoader[Any],
        sources: Sources,
        batches: Callable[[], Iterable[Any]],
        *,
        by_state_dict: bool = False,
    ) -> None:
        """It loads the first of `batches`, which are indices. What the data set's own `state_dict`
        brings back is kept `by_state_dict`. Nothing else is kept in workers.
        """
        self._loader, self._batches = loader, batches
        self._sources = Sources(sources.attributes)
        if not loader.num_workers:
            self._sources.add_generators(sources.around.generators())
        self._by_state_dict = by_state_dict and hasattr(loader.dataset, "state_dict")
        self._rewind: Callable[[], None] = lambda: None

    def unkept(self) -> dict[str, Any]:
        """The values that loading changes and reads, by name."""
        return {
            f"`{each.name}.{key}`": each.values[key]
            for each in self._sources.attributes
            for key in self._unkept_keys(each)
        }

    def find_state(self) -> list[str] | None:
        """Its names. None if a loader's workers may have some, and no fork can load a sample."""
        has_data = any(isinstance(each, (*ARRAYS, *COLLECTIONS)) for each in self.unkept().values())
        run = forks.result(lambda: self._run(self._parts(_MOST_PARTS if has_data else 2), _SECONDS))
        if run is None:
            if not self.unkept():
                return []
            return None if self._loader.num_workers else self._find_here()
        count = len(run.first)
        is_alike = run.first == run.again
        if is_alike:
            other = forks.result(lambda: self._after_other_loads([*self._parts(count)]))
            is_alike = other in (None, run.again)
        if is_alike and not run.counts:
            return []
        # What differs from one fork to the next has no one right value, as a timer has not.
        runs = forks.results(*[lambda: self._run(_repeated([*self._parts(count)]))] * 2)
        first, second = (run, run) if None in runs else filter(None, runs)
        counts = [name for name in run.counts if first.counts.get(name) == second.counts.get(name)]
        return counts or ([] if is_alike or first[:2] != second[:2] else self._suspects())

    def _find_here(self) -> list[str]:
        """A cache takes no harm from that, and other state fails the job. It reads one batch, as a
        sampler must not be drawn ahead.
        """
        kept = self._sources.preserved(for_workers=False)
        with contextlib.suppress(Exception), generators.preserved(), kept:
            run = self._run(batches := [*itertools.islice(self._batches(), 1)])
            if run.counts or run.first == run.again:
                return [*run.counts]
            is_seeded = all(self._load(0, each) in run.again for each in _repeated(batches))
            return self._suspects() if is_seeded else []
        return []

    def _suspects(self) -> list[str]:
        return [*self.unkept()] or [f"something inside this {type(self._loader.dataset).__name__}"]

    def _unkept_keys(self, attributes: DataAttributes) -> list[str]:
        keys = attributes.loaded()
        if not self._loader.num_workers:
            keys &= {*attributes.caches()} - attributes.among_variables()
        return sorted(key for key in keys if not isinstance(attributes.values[key], GENERATORS))

    def _parts(self, most: int) -> Iterator[Any]:
        parts = self._batches()
        if self._loader._auto_collation:
            parts = (each[at : at + _PART] for each in parts for at in range(0, len(each), _PART))
        return itertools.islice(parts, most)

    def _run(self, parts: Iterable[Any], seconds: float = math.inf) -> _Run:
        self._begin()
        deadline, loaded, first = time.monotonic() + seconds, [], []
        for number, part in enumerate(parts):
            loaded.append(part)
            first.append(self._load(number, part))
            if number and time.monotonic() > deadline:
                break
        again = [self._load(*each) for each in enumerate(loaded)]
        # Several samples might take turns in a bounded cache.
        one = [loaded[0][0]] * len(loaded[0]) if self._loader._auto_collation else loaded[0]
        before, after = (self._checksums_after(one) for _ in range(2))
        return _Run(first, again, {k: v for k, v in after.items() if v != before.get(k)})

    def _after_other_loads(self, parts: list[Any]) -> list[int]:
        """Of the same parts, in another order and with other random numbers."""
        self._begin()
        generators.seed_worker(len(parts), parts[0])
        for part in reversed(parts):
            self._fetch(part)
        return [self._load(*each) for each in enumerate(parts)]

    def _checksums_after(self, part: Any) -> dict[str, int | None]:
        self._load(0, part)
        self._rewind()
        return {name: checksum_of(value) for name, value in self.unkept().items()}

    def _begin(self) -> None:
        """Each load will start from the present state, as far as a checkpoint has that."""
        loader = self._loader
        data: Any = loader.dataset
        if not loader.num_workers:
            self._rewind = _rewinding(self._sources.attributes)
            return
        count = loader.num_workers
        worker._worker_info = worker.WorkerInfo(id=0, num_workers=count, seed=0, dataset=data)
        if loader.worker_init_fn:
            loader.worker_init_fn(0)
        if self._by_state_dict:
            state = copy.deepcopy(data.state_dict())
            self._rewind = lambda: data.load_state_dict(copy.deepcopy(state))

    def _load(self, seed: int, part: Any) -> int:
        """Without workers, training goes on with the generators as loading leaves them."""
        self._rewind()
        generators.seed_worker(seed, part)
        checksum = batch_checksum(self._fetch(part))
        if self._loader.num_workers:
            return checksum
        values = (value for each in self._sources.attributes for value in each.values.values())
        own = [each for each in values if isinstance(each, GENERATORS)]
        return checksum_of((checksum, generators.states(), own)) or checksum

    def _fetch(self, part: Any) -> Any:
        loader = self._loader
        how = loader.dataset, loader._auto_collation, loader.collate_fn, False
        return _DatasetKind.create_fetcher(_DatasetKind.Map, *how).fetch(part)  # type: ignore[no-untyped-call]


def _repeated(items: list[Any]) -> list[Any]:
    return items * -(-_LOADS // len(items))


def _rewinding(attributes: list[DataAttributes]) -> Callable[[], None]:
    saved = [
        (each, each.take(), copy.deepcopy({k: each.values[k] for k in each.among_variables()}))
        for each in attributes
    ]

    def rewind() -> None:
        for each, changes, variables in saved:
            each.put(changes)
            for key, value in variables.items():
                each.values[key] = filled(each.values.get(key), copy.deepcopy(value))

    return rewind
