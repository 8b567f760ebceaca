"""Chooses, for each kind of DataLoader, how a pass over it can be resumed."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from ..._core.errors import UsageError
from ..._sampler import ElasticSampler
from ..backend.context import Context
from .batch_sampler import Distributed, Elastic, Fixed, Redrawn, ResumableBatchSampler
from .carried import Carried
from .loader import Loader
from .sources import Sources, Workers
from .stream import Stream

_USE_OURS = "give the DataLoader a batch_size and sampler=reknit.ElasticSampler(dataset, seed=0)"


class Pass(Protocol):
    """One pass over a loader. All but `fetch` are as in ResumableBatchSampler."""

    def has_more(self) -> bool: ...
    def has_some_for_newcomers(self) -> bool: ...
    def fetch(self) -> Any: ...
    def mark_used(self, contributors: Iterable[int] | None) -> None: ...
    def position(self) -> Any: ...


class Passes:
    """Those of one training loop."""

    def __init__(self, context: Context, *, is_own_loop: bool = True) -> None:
        """A framework's loop has a way of its own to restore a data set's generators."""
        self._context, self._is_own_loop = context, is_own_loop
        self._persistent: dict[DataLoader[Any], Loader] = {}
        self.carried = Carried()
        self.in_workers: dict[str, Workers] = {}  # by the pass, or the loader that keeps them
        self._is_restored = False
        self._first_epoch: int | None = None  # since then

    def restore(self, entries: Any, in_workers: dict[str, Workers]) -> None:
        self.carried, self.in_workers = Carried(entries), in_workers
        self._is_restored, self._first_epoch = True, None

    def clear(self) -> None:
        """Ends persistent workers."""
        self._persistent.clear()

    @contextlib.contextmanager
    def open(
        self,
        loader: DataLoader[Any],
        models: Iterable[nn.Module],
        epoch: int,
        turn: int,
        place: tuple[int, Any],
        sources: Sources,
        name: str | None = None,
    ) -> Iterator[Pass]:
        """Pass `turn` of the epoch, from `place`: a batch's number, and a position or None.

        A loader has a `name` if set-up makes it.
        """
        self._check(loader)
        first, position = place
        self._first_epoch = epoch if self._first_epoch is None else self._first_epoch
        is_stream = isinstance(loader.dataset, IterableDataset)
        key = name if loader.persistent_workers and not is_stream else None
        if position is None:
            self.in_workers.pop(str(turn), None)
        workers = self.in_workers.setdefault(key or str(turn), Workers())
        sampler = self._simple_sampler(loader, epoch, position)
        known = len(self.carried.entries)
        with contextlib.ExitStack() as ending:
            if sampler is None:
                attributes = self.carried.begin(loader, turn, resuming=position is not None)
                ending.callback(attributes.end)
            _draw_as_stock(loader, epoch, first, own_generator=sampler is None)
            if is_stream:
                is_new = len(self.carried.entries) > known
                label = f"{epoch} {turn}"
                starting: Any = contextlib.nullcontext
                if loader.num_workers:
                    starting = functools.partial(workers.starting, sources)
                stream = Stream(
                    loader, attributes, label, position, is_new=is_new, starting_workers=starting
                )
                yield ending.enter_context(contextlib.closing(stream))
                return
            if sampler is None:
                sampler = Redrawn(loader, f"{epoch} {turn}", position)
                attributes.note_first_draw()
            reader = self._persistent.pop(loader, None)
            reader = reader or Loader(loader, models, seeds_all=self._is_own_loop)
            if loader.persistent_workers:
                self._persistent[loader] = reader
            ending.callback(reader.stop)
            reader.begin(sources, workers, f"{self._context.world.rank} {epoch} {turn}")
            if self._is_restored and epoch == self._first_epoch and (first or epoch):
                reader.catch_up(sampler, workers_last=bool(key and epoch))
            yield _Indexed(sampler, reader, first)

    def redeal(
        self, loader: DataLoader[Any], epoch: int, position: Any, saved_size: int
    ) -> tuple[int, Any] | None:
        """The place for a position that `saved_size` ranks had, or None if there is no telling.

        The batches are numbered so that the last is still number `len(loader) - 1`.
        """
        self._check(loader)
        sampler, batcher = _sampler_of(loader), loader._index_sampler
        if isinstance(sampler, ElasticSampler) and not sampler.partitioned:
            position = {**position, "ranks": self._context.world.size}
        elif type(batcher) is not BatchSampler or type(sampler) is not DistributedSampler:
            return None
        elif isinstance(position, int):  # as in format 1
            position = position * batcher.batch_size * saved_size, None
        rest = self._simple_sampler(loader, epoch, position)
        assert rest
        return max(0, len(loader) - sum(1 for _ in rest.upcoming())), position

    def _check(self, loader: DataLoader[Any]) -> None:
        if not isinstance(loader, DataLoader):
            raise UsageError(f"state.batches takes a DataLoader, not a {type(loader).__name__}")
        sampler = _sampler_of(loader)
        if isinstance(sampler, ElasticSampler):
            if not _batches_plainly(loader):
                raise UsageError(f"state.batches must form this sampler's batches: {_USE_OURS}")
        elif self._context.elastic:
            source = loader.dataset if isinstance(loader.dataset, IterableDataset) else sampler
            raise UsageError(
                f"a {type(source).__name__} would drop a lost rank's samples when the job shrinks: "
                f"{_USE_OURS}"
            )

    def _simple_sampler(
        self, loader: DataLoader[Any], epoch: int, position: Any
    ) -> ResumableBatchSampler | None:
        """For a sampler whose order is known without drawing it."""
        sampler, batcher = _sampler_of(loader), loader._index_sampler
        if isinstance(sampler, ElasticSampler):
            return Elastic(self._context.world, batcher, sampler, epoch, position)
        if isinstance(sampler, DistributedSampler):
            sampler.set_epoch(epoch)
        if type(batcher) is BatchSampler and type(sampler) is DistributedSampler:
            return Distributed(batcher, position)
        if type(batcher) is BatchSampler and type(sampler) is SequentialSampler:
            return Fixed(batcher, position or 0)
        return None


class _Indexed:
    def __init__(self, sampler: ResumableBatchSampler, reader: Loader, first: int):
        self._sampler, self._reader, self._number = sampler, reader, first

    def has_more(self) -> bool:
        return self._sampler.has_more()

    def has_some_for_newcomers(self) -> bool:
        return self._sampler.has_some_for_newcomers()

    def fetch(self) -> Any:
        self._number += 1
        return self._reader.fetch(self._sampler, self._number - 1)

    def mark_used(self, contributors: Iterable[int] | None) -> None:
        self._sampler.mark_used(contributors)

    def position(self) -> Any:
        return self._sampler.position()


def _sampler_of(loader: DataLoader[Any]) -> Any:
    return getattr(loader._index_sampler, "sampler", loader._index_sampler)


def _batches_plainly(loader: DataLoader[Any]) -> bool:
    """With a `batch_size`, torchdata's loader has a BatchSampler of its own."""
    return loader.batch_size is not None or type(loader.batch_sampler) is BatchSampler


def _draw_as_stock(loader: DataLoader[Any], epoch: int, first: int, own_generator: bool) -> None:
    """A DataLoader draws a seed for each pass. Doing so keeps dropout and shuffles as with Gloo.

    In the middle of a pass, the global generator is past that draw, and the loader's own is not.
    """
    if epoch > 0 and loader.persistent_workers:
        return
    draws = own_generator if loader.generator else first == 0
    if draws:
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
