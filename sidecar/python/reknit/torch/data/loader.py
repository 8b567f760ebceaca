"""Loads the batches that a batch sampler names, through a copy of the user's DataLoader."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..._core.errors import UsageError
from ..._launch import reports
from ..._sampler import ElasticSampler
from .augmentation import InitsWorker
from .batch_checksums import batch_checksum
from .batch_sampler import ResumableBatchSampler
from .generators import SeedsWorker, derived_seed
from .sources import Loaded, Sources, Workers, shares_memory
from .stateful import is_stateful
from .trial import Trial

_NO_BATCH = object()
_REPEATS = 32  # loads of a batch, in which unseeded random numbers are all but sure to show


class _Plan:
    """The copy's batch sampler."""

    is_restored_by_state = True

    def __init__(self) -> None:
        self.batches: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.batches


class Loader:
    def __init__(
        self, loader: DataLoader[Any], models: Iterable[nn.Module], *, seeds_all: bool
    ) -> None:
        """With `seeds_all`, workers also seed the data set's own generators for each batch."""
        # BatchNorm cannot train on one sample. The same one twice has the same mean gradient.
        normalizes = any(isinstance(m, nn.BatchNorm1d) for model in models for m in model.modules())
        elastic = isinstance(getattr(loader.batch_sampler, "sampler", None), ElasticSampler)
        self._may_be_empty = elastic
        self._doubles = normalizes and elastic and loader.batch_size != 1
        self._plan = _Plan()
        self._seeds = loader.generator or torch.default_generator
        self._loader = copy.copy(loader)
        if is_stateful(loader):  # the position is kept here
            self._loader.__class__ = DataLoader
        changes: dict[str, Any] = {"in_order": True}
        if seeds_all:
            changes["worker_init_fn"] = InitsWorker(loader.worker_init_fn, loader.collate_fn)
        changes["sampler" if loader.batch_sampler is None else "batch_sampler"] = self._plan
        vars(self._loader).update(changes, _iterator=None)
        self.stop()

    def stop(self) -> None:
        self._expected: Iterator[Any] = iter(())
        self._loaded: Iterator[Any] = iter(())

    def begin(self, sources: Sources, workers: Workers, label: str) -> None:
        """The pass that `label` names."""
        self._sources, self._workers, self._label = sources, workers, label
        if workers.last and workers.last.label != label:
            workers.last = None
        # The script may have seeded the generator again since the pass began.
        self._seed = workers.last.seed if workers.last else self._seeds.initial_seed()
        self._earlier: list[Any] | None = None  # its batches, which can give workers their state
        self._is_behind = self._has_state = False

    def catch_up(self, sampler: ResumableBatchSampler, *, workers_last: bool) -> None:
        """On a restarted rank, after `begin`. If `workers_last`, they began in an earlier epoch."""
        earlier = sampler.earlier()
        self._earlier = earlier if self._loader.num_workers and not workers_last else None
        trial = Trial(
            self._loader, self._sources, lambda: itertools.chain(sampler.upcoming(), earlier or ())
        )
        state = [] if self._earlier == [] else trial.find_state()
        if state and self._earlier is None:
            reports.fail_job(
                f"loading a sample changes {', '.join(state)}, which a restarted rank has lost: "
                "keep it in numbers or small collections, and load without persistent workers"
            )
        self._is_behind, self._has_state = True, state != []

    def fetch(self, sampler: ResumableBatchSampler, number: int) -> Any:
        """Batch `number` of the pass. Workers read ahead of it."""
        upcoming = sampler.upcoming()
        indices = sampler.next_batch()
        expected = next(self._expected, _NO_BATCH)
        if expected is _NO_BATCH or (self._may_be_empty and expected != indices):
            self._expected, planned = itertools.tee(upcoming)
            next(self._expected)
            (self._resume if self._is_behind else self._open)(planned, number)
            self._is_behind = False
        batch = next(self._loaded)
        if self._loader.num_workers:
            checksum = batch_checksum(batch)
            self._workers.last = Loaded(self._label, self._seed, number, indices, checksum)
        return _emptied(batch) if self._may_be_empty and not indices else batch

    def _resume(self, planned: Iterator[Any], first: int) -> None:
        """New workers must make of the last batch what the lost ones did."""
        workers, earlier, last = self._loader.num_workers, self._earlier, self._workers.last
        # A worker's first batch shows none of its state.
        if earlier is None or not (self._has_state or len(earlier) <= 2 * workers):
            # Each worker loads it, and the pass then goes on with the one whose turn it is.
            copies = [(last.number, last.indices)] * (workers + first % workers) if last else []
            checksums = self._open(planned, first, copies)
            if not last or last.checksum in checksums or self._varies(last):
                return
        if earlier is not None:
            self._loader._iterator = None
            checksums = self._open(planned, first, [*enumerate(earlier, first - len(earlier))])
            # A later batch was read ahead by a framework, whose Feed compares it.
            if not last or last.number >= first or checksums[-1:] == [last.checksum]:
                return
        if last and not (shares_memory(self._loader) or self._varies(last)):
            reports.fail_job(
                f"batch {last.number + 1} of this epoch is not what it was before the restart: "
                f"have this {type(self._loader.dataset).__name__} read the same files, keep what "
                "the loop or loading changes in its own attributes, and load without persistent "
                "workers"
            )

    def _open(
        self, planned: Iterator[Any], first: int, before: Sequence[tuple[int, Any]] = ()
    ) -> list[int]:
        """Returns the checksums of the batches that it loads `before`, by number and indices."""
        batches = itertools.chain(before, enumerate(copy.copy(planned), first))
        self._loaded = iter(())  # which ends its workers
        self._loaded = self._read(self._loader, batches)
        return [*map(batch_checksum, itertools.islice(self._loaded, len(before)))]

    def _varies(self, batch: Loaded) -> bool:
        """Whether new workers differ in that batch, as they do with numbers from the system."""
        runs = []
        for loader in (copy.copy(self._loader) for _ in range(2)):
            vars(loader).update(persistent_workers=False, _iterator=None)
            runs.append(self._read(loader, [(batch.number, batch.indices)] * _REPEATS))
        return any(batch_checksum(a) != batch_checksum(b) for a, b in zip(*runs, strict=True))

    def _read(self, loader: DataLoader[Any], batches: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        # A generator of its own, so that starting the workers again draws from no other.
        loader.generator = torch.Generator()
        self._plan.batches = self._seeded(batches)
        starts_workers = loader.num_workers and loader._iterator is None
        with self._workers.starting(self._sources) if starts_workers else contextlib.nullcontext():
            return iter(loader)

    def _seeded(self, batches: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        for number, indices in batches:
            if self._may_be_empty:
                indices = indices * 2 if self._doubles and len(indices) == 1 else indices or [0]
            if self._loader.num_workers > 0:
                indices = SeedsWorker(derived_seed(self._seed, self._label, number), indices)
            yield indices


def _emptied(batch: Any) -> Any:
    """A batch of no samples, from a batch of one."""
    if isinstance(batch, Tensor | np.ndarray) and batch.shape[:1] == (1,):
        return batch[:0]
    if isinstance(batch, Mapping):
        return {key: _emptied(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        if all(isinstance(value, str | bytes | int | float) for value in batch):
            return type(batch)()
        values = map(_emptied, batch)
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    raise UsageError(
        "no sample is left for this rank in this step, and an empty batch cannot be made of a "
        f"{type(batch).__name__} of this shape: set drop_last=True"
    )
