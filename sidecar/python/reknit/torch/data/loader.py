"""Loads the batches that a batch sampler names, through a copy of the user's DataLoader."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..._core.errors import UsageError
from ..._sampler import ElasticSampler
from .augmentation import InitsWorker
from .batch_sampler import ResumableBatchSampler
from .generators import SeedsWorker, derived_seed
from .stateful import is_stateful

_NO_BATCH = object()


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
        # A generator of its own, so that starting the workers again draws from no other.
        changes = {"generator": torch.Generator(), "in_order": True}
        if seeds_all:
            changes["worker_init_fn"] = InitsWorker(loader.worker_init_fn, loader.collate_fn)
        changes["sampler" if loader.batch_sampler is None else "batch_sampler"] = self._plan
        vars(self._loader).update(changes, _iterator=None)
        self.stop()

    def stop(self) -> None:
        self._expected: Iterator[Any] = iter(())
        self._loaded: Iterator[Any] = iter(())

    def begin(
        self,
        starting_workers: Callable[[], contextlib.AbstractContextManager[None]],
        earlier: list[Any],
    ) -> None:
        """A pass. The workers first load its `earlier` batches again, for what that leaves."""
        self._starting_workers, self._earlier = starting_workers, earlier

    def fetch(self, sampler: ResumableBatchSampler, label: str, number: int) -> Any:
        """Batch `number` of the pass that `label` names. Workers read ahead of it."""
        upcoming = sampler.upcoming()
        indices = sampler.next_batch()
        expected = next(self._expected, _NO_BATCH)
        if expected is _NO_BATCH or (self._may_be_empty and expected != indices):
            self._expected, planned = itertools.tee(upcoming)
            next(self._expected)
            earlier, self._earlier = self._earlier, []
            batches = itertools.chain(earlier, planned)
            self._plan.batches = self._seeded(batches, label, number - len(earlier))
            with contextlib.nullcontext() if self._has_workers() else self._starting_workers():
                self._loaded = itertools.islice(self._loader, len(earlier), None)
        batch = next(self._loaded)
        return _emptied(batch) if self._may_be_empty and not indices else batch

    def _has_workers(self) -> bool:
        """Persistent ones, from an earlier pass."""
        return self._loader._iterator is not None

    def _seeded(self, batches: Iterator[Any], label: str, first: int) -> Iterator[Any]:
        seed = self._seeds.initial_seed()
        for number, indices in enumerate(batches, first):
            if self._may_be_empty:
                indices = indices * 2 if self._doubles and len(indices) == 1 else indices or [0]
            if self._loader.num_workers > 0:
                indices = SeedsWorker(derived_seed(seed, label, number), indices)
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
