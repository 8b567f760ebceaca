"""Loads the batches that a batch sampler names, through a copy of the user's DataLoader."""

import copy
import hashlib
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..._core.errors import UsageError
from ..._sampler import ElasticSampler
from .batch_sampler import ResumableBatchSampler


def _seed_worker(seed: int, indices: list[int]) -> list[int]:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    return indices


class _SeededBatch(list[int]):
    """Seeds the worker that unpickles it, just before it loads the batch.

    A worker's generators otherwise run on from batch to batch, which a restart could not repeat.
    """

    seed = 0

    def __reduce__(self) -> Any:
        return _seed_worker, (self.seed, list(self))


class _Plan:
    """The copy's batch sampler."""

    is_restored_by_state = True

    def __init__(self) -> None:
        self.batches: Iterator[list[int]] = iter(())

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches


class Loader:
    def __init__(self, loader: DataLoader[Any], models: Iterable[nn.Module]) -> None:
        # BatchNorm cannot train on one sample. The same one twice has the same mean gradient.
        normalizes = any(isinstance(m, nn.BatchNorm1d) for model in models for m in model.modules())
        elastic = isinstance(getattr(loader.batch_sampler, "sampler", None), ElasticSampler)
        self._doubles = normalizes and elastic and loader.batch_size != 1
        self._plan = _Plan()
        self._seeds = loader.generator or torch.default_generator
        self._loader = copy.copy(loader)
        # A generator of its own, so that starting the workers again draws from no other.
        changes = {"batch_sampler": self._plan, "generator": torch.Generator(), "in_order": True}
        vars(self._loader).update(changes, _iterator=None)
        self.stop()

    def stop(self) -> None:
        self._expected: Iterator[list[int]] = iter(())
        self._loaded: Iterator[Any] = iter(())

    def draw_as_stock(self, epoch: int) -> None:
        """A DataLoader draws a seed for each pass. Doing so keeps dropout as it is with Gloo."""
        persistent = self._loader.persistent_workers and self._loader.num_workers > 0
        if self._seeds is torch.default_generator and (epoch == 0 or not persistent):
            torch.empty((), dtype=torch.int64, device="cpu").random_()

    def fetch(self, sampler: ResumableBatchSampler, label: str, number: int) -> Any:
        """Batch `number` of the pass that `label` names. Workers read ahead of it."""
        upcoming = sampler.upcoming()
        indices = sampler.next_batch()
        if next(self._expected, None) != indices:
            self._expected, planned = itertools.tee(upcoming)
            next(self._expected)
            self._plan.batches = self._seeded(planned, label, number)
            self._loaded = iter(self._loader)
        batch = next(self._loaded)
        return batch if indices else _emptied(batch)

    def _seeded(self, batches: Iterator[list[int]], label: str, first: int) -> Iterator[list[int]]:
        seed = self._seeds.initial_seed()
        for number, indices in enumerate(batches, first):
            batch = _SeededBatch(
                indices * 2 if self._doubles and len(indices) == 1 else indices or [0]
            )
            digest = hashlib.sha256(f"{seed} {label} {number}".encode()).digest()
            batch.seed = int.from_bytes(digest[:8], "little")
            yield batch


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
